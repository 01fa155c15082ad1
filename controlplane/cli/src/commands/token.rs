//! `tandem token`.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::json;
use tandem_core::access::Role;
use tandem_proto::v1 as api;
use tandem_wire::Wire;

use crate::args::Terms;
use crate::output::{Output, table};
use crate::remote::Remote;
use crate::show::{self, outcome};

#[derive(clap::Subcommand)]
pub(crate) enum Token {
    /// Create a token and print it. It cannot be shown again
    Create {
        /// Its name, which the history shows for each change made with it
        name: String,
        /// admin: everything. operator: reads and orders. viewer: reads. edge: directions and reports.
        /// requester: requests and keys, for the applications given
        #[arg(long, value_parser = PossibleValuesParser::new(Role::ALL.iter().map(|role| role.word())).try_map(|word| word.parse::<Role>()))]
        role: Role,
        /// An application that a requester may act for. Give it once for each
        #[arg(long, required_if_eq("role", "requester"))]
        app: Vec<String>,
        #[command(flatten)]
        terms: Terms,
    },
    /// Show the tokens' names and roles
    List,
    /// Revoke a token, and end its streams
    Revoke {
        /// Its name
        name: String,
        #[command(flatten)]
        terms: Terms,
    },
}

/// The prefix lets secret scanners find one that has leaked.
pub(crate) fn new_secret() -> String {
    format!("tdm_{}", hex::encode(rand::random::<[u8; 32]>()))
}

pub(crate) async fn run(remote: &Remote, command: Token, out: Output) -> anyhow::Result<()> {
    match command {
        Token::Create { name, role, app, terms } => {
            anyhow::ensure!(
                terms.request_id.is_none(),
                "--request-id cannot repeat this, as each run makes a new secret; revoke the token and create it again"
            );
            let secret = new_secret();
            let secret_sha256 = tandem_server::token_hash(&secret).to_vec();
            let request = api::CreateTokenRequest {
                options: terms.options(),
                name,
                role: role.to_wire(),
                secret_sha256,
                applications: app,
            };
            remote.call(async |node| node.admin().create_token(request.clone()).await).await?;
            out.print(
                json!({ "name": request.name, "role": role.word(), "token": secret }),
                &secret,
            )
        }
        Token::List => {
            let tokens = remote
                .call(async |node| node.admin().list_tokens(api::ListTokensRequest {}).await)
                .await?
                .tokens;
            let role = |token: &api::Token| show::word::<Role>(token.role);
            let json = tokens.iter().map(|token| json!({ "name": token.name, "role": role(token), "applications": token.applications, "created": show::order_json(&token.created) }));
            let rows = tokens.iter().map(|token| {
                [
                    token.name.clone(),
                    role(token),
                    token.applications.join(" "),
                    token.created.iter().map(show::order).collect(),
                ]
            });
            out.print(
                json!({ "tokens": json.collect::<Vec<_>>() }),
                table(["NAME", "ROLE", "FOR", "CREATED"], rows),
            )
        }
        Token::Revoke { name, terms } => {
            let request = api::RevokeTokenRequest { options: terms.options(), name };
            let answer =
                remote.call(async |node| node.admin().revoke_token(request.clone()).await).await?;
            outcome::print(&answer.outcome.unwrap_or_default(), out)
        }
    }
}

//! `tandem token`: the tokens that authenticate calls to the control plane.

use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::{Value, json};
use strum::VariantArray;
use tandem_core::base::Word;
use tandem_core::tokens::Role;
use tandem_proto::v1 as api;
use tandem_wire::Wire;

use crate::flags::ChangeFlags;
use crate::output::Output;
use crate::random::new_secret;
use crate::render::{self, outcome};
use crate::rpc::{Remote, check_knows_expiry};

#[derive(clap::Subcommand)]
pub(crate) enum Token {
    /// Create a token and print it. It cannot be shown again
    Create {
        /// The token's name. The history shows it for each change made with the token
        name: String,
        /// What the token may do. admin: everything. operator: read, and run operations such as switch,
        /// maintenance, freeze, approve, limit and move. viewer: only read. edge: follow directions and
        /// report, as a proxy or the SDK does. requester: request access and manage keys for the
        /// applications given with --app
        #[arg(long, value_parser = PossibleValuesParser::new(Role::VARIANTS.iter().map(|role| role.word())).try_map(|word| word.parse::<Role>()))]
        role: Role,
        /// An application that a requester may act for. Repeat for each application
        #[arg(long, required_if_eq("role", "requester"))]
        app: Vec<String>,
        /// How long the token works, such as 90d [default: for ever]
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        expires_in: Option<Duration>,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// List the tokens and the people who are signed in, each with its expiry and last use
    List,
    /// Revoke a token, and end the streams that were opened with it
    Revoke {
        /// The token's name. sso:PERSON ends all the sessions of that person
        name: String,
        #[command(flatten)]
        flags: ChangeFlags,
    },
}

pub(crate) async fn run(remote: &Remote, command: Token, out: Output) -> anyhow::Result<()> {
    match command {
        Token::Create { name, role, app, expires_in, flags } => {
            anyhow::ensure!(
                flags.request_id.is_none(),
                "--request-id cannot be used here, because each run makes a new secret; to retry, revoke the token and create it again"
            );
            let secret = new_secret();
            let secret_sha256 = tandem_server::token_hash(&secret).to_vec();
            let request = api::CreateTokenRequest {
                options: flags.options(),
                name,
                role: role.to_wire(),
                secret_sha256,
                applications: app,
                lifetime_ms: expires_in.to_wire(),
            };
            if expires_in.is_some() {
                check_knows_expiry(remote).await?;
            }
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
            let json = Value::from_iter(tokens.iter().map(render::tokens::json));
            out.print(json!({ "tokens": json }), render::tokens::list(&tokens))
        }
        Token::Revoke { name, flags } => {
            let request = api::RevokeTokenRequest { options: flags.options(), name };
            let answer =
                remote.call(async |node| node.admin().revoke_token(request.clone()).await).await?;
            outcome::print(&answer.outcome.unwrap_or_default(), out)
        }
    }
}

//! Reads one cluster, from its management API or from an exported definitions file.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use tandem_core::base::{check_site_name, short_list};
use tandem_core::spec::DEFAULT_VHOST;
use tandem_credentials::ClientCertificate;
use tandem_rabbitmq::{
    Account, BrokerAccess, BrokerAddresses, Definitions, Endpoint, ManagementClient,
    ManagementError,
};
use tandem_textfile::TextFile;
use url::Url;

use super::args::Import;

const API_TIMEOUT: Duration = Duration::from_secs(30);

/// What was read about one cluster.
pub(super) struct SourceCluster {
    pub(super) site: String,
    /// The URL or the file that it was read from.
    pub(super) source: String,
    pub(super) definitions: Definitions,
    pub(super) vhosts: BTreeSet<String>,
    pub(super) addresses: BrokerAddresses,
}

pub(super) async fn read(
    argument: &str,
    command: &Import,
    ca_pem: &str,
) -> anyhow::Result<SourceCluster> {
    // Errors must not quote the argument, since a URL may hold a password.
    let (site, rest) =
        argument.split_once('=').context("give each cluster as SITE=URL or SITE=FILE")?;
    check_site_name(site).map_err(|message| anyhow!("a site's name {message}"))?;
    let mut parts = rest.split(',').map(str::trim);
    let source = parts.next().unwrap_or_default();
    let hosts: Vec<&str> = parts.filter(|host| !host.is_empty()).collect();
    ensure!(
        !rest.contains('@') || Path::new(source).exists(),
        "{site} names no file that exists, and a URL must not hold a user or password: use --username and --password-env"
    );
    let endpoints: Option<Vec<Endpoint>> = hosts.iter().map(|host| Endpoint::parse(host)).collect();
    let endpoints = endpoints.with_context(|| {
        format!("give each broker of {site} as HOST, HOST:PORT or amqps://HOST:PORT")
    })?;
    let (source, (definitions, addresses)) = if source.contains("://") {
        let url = management_url(source)
            .with_context(|| format!("the URL for {site} must look like http://HOST:15672"))?;
        let answer = read_api(&url, &hosts, command, ca_pem).await.with_context(|| url.clone())?;
        (url, answer)
    } else {
        let definitions = read_export(Path::new(source))?;
        // Do not guess the brokers from an upstream or the cluster's name. That could be anybody's host,
        // and `apply` would send it the password.
        ensure!(
            !endpoints.is_empty(),
            "{source} does not say where its brokers are; give them as {site}={source},HOST,HOST"
        );
        (source.to_owned(), (definitions, BrokerAddresses::at(endpoints)))
    };
    let mut vhosts: BTreeSet<String> = definitions.vhosts().into_iter().map(Into::into).collect();
    if definitions.lacks_vhost_name() {
        vhosts.insert(command.vhost.clone().with_context(|| {
            format!("{source} is the export of one vhost, but does not contain the vhost's name; name it with --vhost, or export the whole cluster")
        })?);
    }
    let found = SourceCluster { site: site.to_owned(), source, definitions, vhosts, addresses };
    found.addresses.warnings.iter().for_each(|warning| found.warn(warning));
    found.check_user(&command.username);
    Ok(found)
}

/// Returns the base of a management URL. People paste the address of the page that they are on, or of the
/// API.
fn management_url(text: &str) -> Option<String> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
    let path = url.path().trim_end_matches('/');
    Some(format!("{}{}", &url[..url::Position::BeforePath], path.trim_end_matches("/api")))
}

async fn read_api(
    url: &str,
    hosts: &[&str],
    command: &Import,
    ca_pem: &str,
) -> anyhow::Result<(Definitions, BrokerAddresses)> {
    let password = std::env::var(&command.password_env).map_err(|_| {
        anyhow!(
            "the variable that --password-env names is not set; by default it is RABBIT_PASSWORD"
        )
    })?;
    let user = &command.username;
    let certificate = command.broker_cert.clone().zip(command.broker_key.clone());
    let access = BrokerAccess {
        certificate: certificate
            .map(|(chain, key)| ClientCertificate::follow(chain, key))
            .transpose()?,
        management: url.to_owned(),
        username: user.clone(),
        password,
        ca_pem: ca_pem.to_owned(),
        ..BrokerAccess::default()
    };
    match ManagementClient::new(&access, API_TIMEOUT).await?.describe(hosts).await {
        Err(denied @ ManagementError::Denied(_)) => bail!(
            "{denied}. {user} must exist, have the password that --password-env points to, and be an administrator (rabbitmqctl set_user_tags {user} administrator); or name another with --username"
        ),
        described => Ok(described?),
    }
}

fn read_export(path: &Path) -> anyhow::Result<Definitions> {
    // Only syntax errors can occur here, and their messages quote nothing from the file.
    let json = serde_json::from_str(TextFile::read(path)?.text())
        .map_err(|error| anyhow!("{}: it is not JSON: {error}", path.display()))?;
    Definitions::from_json(json).map_err(|cause| anyhow!("{}: {cause}", path.display()))
}

impl SourceCluster {
    pub(super) fn warn(&self, message: &str) {
        eprintln!("warning: {}: {message}", self.source);
    }

    /// Warns if `user` is missing or lacks rights. It is no error, since the export may be older than the
    /// user, or the user may come from LDAP.
    fn check_user(&self, user: &str) {
        let tag = format!("rabbitmqctl set_user_tags {user} administrator");
        let rights = self.definitions.vhosts_of(user);
        let lacks = |vhost: &str| rights.as_ref().is_some_and(|rights| !rights.contains(vhost));
        match self.definitions.account(user) {
            None => self.warn(&format!("the export lists no users, so check that {user} is an administrator")),
            Some(Account::Missing) => self.warn(&format!(
                "it has no user {user}, so Tandem could not log in. Make it (rabbitmqctl add_user {user}; {tag}), or name another with --username"
            )),
            Some(Account::Ordinary) => {
                let probe = format!(", and has no rights in {DEFAULT_VHOST}, where its probe would be");
                let probe = if lacks(DEFAULT_VHOST) { probe.as_str() } else { "" };
                self.warn(&format!(
                    "{user} lacks the administrator tag, which Tandem needs to compare the clusters{probe}. Give it the tag ({tag}), or name another with --username"
                ));
            }
            Some(Account::Administrator) => {
                let closed = self.vhosts.iter().filter(|vhost| lacks(vhost));
                let closed: Vec<String> = closed.map(|vhost| format!("{vhost:?}")).collect();
                if !closed.is_empty() {
                    eprintln!(
                        "note: {}: {user} has no rights in {}. The probe needs none, and under sync = \"full\" Tandem grants them",
                        self.source,
                        short_list(&closed)
                    );
                }
            }
        }
    }
}

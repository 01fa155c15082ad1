//! The arguments of `tandem import`.

use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tandem import dc1=http://mq1.dc1:15672 dc2=http://mq1.dc2:15672 --username admin -f fleet.toml
  tandem import dc1=https://mq.dc1,amqps://mq.dc1:5671 dc2=https://mq.dc2,amqps://mq.dc2:5671
  tandem import dc1=dc1.json,mq1.dc1,mq2.dc1,mq3.dc1 dc2=dc2.json,mq1.dc2,mq2.dc2,mq3.dc2

The first cluster of one site is paired with the first of the other, and so on. Each vhost becomes a
route. The pairs start as report-only: Tandem reports differences between their clusters, and does
not fix them. This command changes nothing on the brokers, and needs no control plane.")]
pub(crate) struct Import {
    /// A cluster to read: SITE=URL of a broker's management API, or SITE=FILE of an exported
    /// definitions.json. The brokers' AMQP addresses may follow, separated by commas, each as HOST,
    /// HOST:PORT or amqps://HOST:PORT. After a file they are required
    #[arg(required = true, value_name = "SITE=SOURCE")]
    pub(super) clusters: Vec<String>,
    /// The RabbitMQ user that Tandem logs in as. It needs the administrator tag
    #[arg(long, default_value = "tandem")]
    pub(super) username: String,
    /// The environment variable that holds that user's password
    #[arg(long, value_name = "NAME", default_value = "RABBIT_PASSWORD")]
    pub(super) password_env: String,
    /// A PEM file with the CA of the brokers' certificates
    #[arg(long, value_name = "FILE")]
    pub(super) ca_file: Option<PathBuf>,
    /// A PEM file with a certificate chain, for management APIs that ask for one
    #[arg(long, value_name = "FILE", requires = "broker_key")]
    pub(super) broker_cert: Option<PathBuf>,
    /// A PEM file with the private key for --broker-cert
    #[arg(long, value_name = "FILE", requires = "broker_cert")]
    pub(super) broker_key: Option<PathBuf>,
    /// The vhost that a definitions file describes, if it was exported from one vhost and does not name it
    #[arg(long, value_name = "NAME")]
    pub(super) vhost: Option<String>,
    /// Write the fleet to this file, which must not exist yet [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    pub(super) file: Option<PathBuf>,
}

//! Against real RabbitMQ, of the release that the variable RABBITMQ names.

pub(crate) mod apps;
pub(crate) mod configuration;
pub(crate) mod console;
pub(crate) mod day_two;
mod demo;
pub(crate) mod drills;
pub(crate) mod edges;
pub(crate) mod estate;
pub(crate) mod failover;
pub(crate) mod federation;
mod helpers;
pub(crate) mod identity;
mod lost_site;
mod pool;
pub(crate) mod protected;
mod python;
pub(crate) mod single_active;
pub(crate) mod single_sign_on;
pub(crate) mod three_brokers;
pub(crate) mod upgrade;

use tandem_lab::Release;

const QUICK_RETURN: &str = r#"failback_after = "1s""#;

fn release() -> Release {
    Release::from_env().unwrap()
}

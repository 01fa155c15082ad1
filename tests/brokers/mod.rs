//! Against real RabbitMQ, of the release that the variable RABBITMQ names.

mod apps;
mod console;
mod demo;
mod drills;
mod edges;
mod estate;
mod failover;
mod federation;
mod lost_site;
mod pool;
mod python;
mod set_up;
mod single_active;
mod three_brokers;
mod tools;
mod upgrade;

use tandem_lab::Release;

const QUICK_RETURN: &str = r#"failback_after = "1s""#;

fn release() -> Release {
    Release::from_env().unwrap()
}

//! Carries out the core's plans.

use reqwest::Method;
use serde_json::{Value, json};
use tandem_core::topology::{Client, Key, Kind, LinkStatus, Step};

use crate::api::{Api, Trouble, pick, text};

impl Api {
    /// Takes one step. It is safe to repeat.
    pub async fn take(&self, step: &Step) -> Result<(), Trouble> {
        let Key { kind, vhost, name } = &step.key;
        let settings = step.settings.as_ref().unwrap_or(&Value::Null);
        let path: Vec<&str> = match kind {
            Kind::Vhost => vec!["vhosts", vhost],
            Kind::User => vec!["users", name],
            Kind::Permission => vec!["permissions", vhost, name],
            Kind::TopicPermission => vec!["topic-permissions", vhost, text(settings, "user")],
            Kind::Upstream => vec!["parameters", "federation-upstream", vhost, name],
            Kind::Policy => vec!["policies", vhost, name],
            Kind::OperatorPolicy => vec!["operator-policies", vhost, name],
            Kind::VhostLimit => vec!["vhost-limits", vhost, name],
            Kind::UserLimit => vec!["user-limits", text(settings, "user"), text(settings, "limit")],
            Kind::Shovel => vec!["parameters", "shovel", vhost, name],
            Kind::Exchange => vec!["exchanges", vhost, name],
            Kind::Queue => vec!["queues", vhost, name],
            Kind::Binding => {
                let to = if settings["destination_type"] == "queue" { "q" } else { "e" };
                vec![
                    "bindings",
                    vhost,
                    "e",
                    text(settings, "source"),
                    to,
                    text(settings, "destination"),
                ]
            }
        };
        let (method, body) = match (&step.settings, kind) {
            (None, _) => (Method::DELETE, None),
            (_, Kind::Binding) => {
                (Method::POST, Some(pick(settings, &["routing_key", "arguments"]).into()))
            }
            (settings, _) => (Method::PUT, settings.clone()),
        };
        match self.call(method, &path, "", body.as_ref()).await {
            // It has gone with something else.
            Err(Trouble::Refused(reason)) if body.is_none() && reason == "Not Found" => Ok(()),
            answer => answer.map(drop),
        }
    }

    /// Sets what all the cluster's brokers call it.
    pub async fn name_cluster(&self, name: &str) -> Result<(), Trouble> {
        self.call(Method::PUT, &["cluster-name"], "", Some(&json!({ "name": name })))
            .await
            .map(drop)
    }

    /// Stops a federation link, and starts it again.
    pub async fn restart_link(&self, link: &LinkStatus) -> Result<(), Trouble> {
        let path =
            ["federation-links", "vhost", &link.object.vhost, &link.id, &link.node, "restart"];
        self.call(Method::DELETE, &path, "", None).await.map(drop)
    }

    /// Closes the connections that `goes` picks.
    pub async fn disconnect(&self, goes: impl Fn(&Client) -> bool) -> Result<(), Trouble> {
        let mut clients = self.all_clients().await?;
        clients.retain(goes);
        for client in clients {
            match self
                .call(
                    Method::DELETE,
                    &["connections", &client.connection],
                    "disable_stats=true",
                    None,
                )
                .await
            {
                // It has gone by itself.
                Ok(_) | Err(Trouble::Refused(_)) => {}
                Err(trouble) => return Err(trouble),
            }
        }
        Ok(())
    }

    /// Asks the cluster to spread its queue leaders, which it does in the background.
    pub async fn rebalance(&self) -> Result<(), Trouble> {
        self.call(Method::POST, &["rebalance", "queues"], "", Some(&json!({}))).await.map(drop)
    }
}

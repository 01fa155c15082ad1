//! The management API calls that change a cluster.

use reqwest::Method;
use serde_json::{Value, json};
use tandem_core::objects::{Key, Kind};
use tandem_core::topology::{ClientConnection, LinkStatus, Step};

use crate::management_client::{ManagementClient, ManagementError, pick, text};

impl ManagementClient {
    /// Carries out one step of a plan, by creating, changing or deleting one object. Safe to repeat.
    pub async fn apply_step(&self, step: &Step) -> Result<(), ManagementError> {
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
            // The object is already gone, for example with its vhost.
            Err(ManagementError::Refused(reason)) if body.is_none() && reason == "Not Found" => {
                Ok(())
            }
            answer => answer.map(drop),
        }
    }

    /// Sets the cluster's name.
    pub async fn name_cluster(&self, name: &str) -> Result<(), ManagementError> {
        self.call(Method::PUT, &["cluster-name"], "", Some(&json!({ "name": name })))
            .await
            .map(drop)
    }

    /// Stops a federation link, and starts it again.
    pub async fn restart_link(&self, link: &LinkStatus) -> Result<(), ManagementError> {
        let path =
            ["federation-links", "vhost", &link.object.vhost, &link.id, &link.node, "restart"];
        self.call(Method::DELETE, &path, "", None).await.map(drop)
    }

    /// Closes the connections for which `should_close` returns true.
    pub async fn disconnect(
        &self,
        should_close: impl Fn(&ClientConnection) -> bool,
    ) -> Result<(), ManagementError> {
        let mut clients = self.all_clients().await?;
        clients.retain(should_close);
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
                // A refusal means that the connection has already closed.
                Ok(_) | Err(ManagementError::Refused(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Asks the cluster to spread its queue leaders, which it does in the background.
    pub async fn rebalance(&self) -> Result<(), ManagementError> {
        self.call(Method::POST, &["rebalance", "queues"], "", Some(&json!({}))).await.map(drop)
    }
}

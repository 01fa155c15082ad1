//! The management API calls that change a cluster.

use reqwest::Method;
use serde_json::{Value, json};
use tandem_core::objects::{Key, Kind};
use tandem_core::topology::{ClientConnection, Guard, LinkStatus, QueueCondition, Step};

use crate::management_client::{ManagementClient, ManagementError, pick, text};
use crate::objects::{objects_in, path_of};

impl ManagementClient {
    /// Carries out one step of a plan, by creating, changing or deleting one object. Safe to repeat.
    pub async fn apply_step(&self, step: &Step) -> Result<(), ManagementError> {
        if let Some(guard) = &step.guard {
            return self.apply_guarded(step, guard).await;
        }
        match &step.settings {
            Some(settings) => self.put(&step.key, settings).await,
            None => self.delete_object(&step.key).await,
        }
    }

    /// Deletes an object that has a name of its own, if it exists.
    pub async fn delete_object(&self, key: &Key) -> Result<(), ManagementError> {
        self.delete(&path_of(key, &Value::Null), "").await
    }

    async fn apply_guarded(&self, step: &Step, guard: &Guard) -> Result<(), ManagementError> {
        let (key, withheld) =
            (&step.key, |why: &str| Err(ManagementError::Withheld(why.to_owned())));
        let item = match self.read_object(key, &guard.expected).await? {
            Some((settings, item)) if settings == guard.expected => item,
            None if step.settings.is_none() => return Ok(()),
            _ => return withheld("it has just been changed"),
        };
        if step.settings.is_none() || step.remakes() {
            let mut path = path_of(key, &guard.expected);
            path.extend(match key.kind {
                Kind::Binding => Some(text(&item, "properties_key")),
                Kind::TopicPermission => Some(text(&item, "exchange")),
                _ => None,
            });
            let is_classic = guard.expected["arguments"]["x-queue-type"] == "classic";
            let query = match guard.queue {
                QueueCondition::Unused if key.kind == Kind::Queue => "if-empty=true&if-unused=true",
                QueueCondition::Empty if is_classic => "if-empty=true",
                _ => "",
            };
            match self.delete(&path, query).await {
                Err(ManagementError::Refused(_)) if !query.is_empty() => {
                    return withheld("the queue is in use");
                }
                deleted => deleted?,
            }
        }
        let own = step.settings.iter().map(|settings| (key, settings));
        for (key, settings) in own.chain(guard.bindings.iter().map(|(key, it)| (key, it))) {
            match self.put(key, settings).await {
                // The binding's other end has gone since the survey.
                Err(ManagementError::Refused(_)) if key.kind == Kind::Binding => {}
                written => written?,
            }
        }
        Ok(())
    }

    /// Succeeds if the cluster lacks the object that has this `key`, and these `settings` on another cluster. A list may
    /// leave out an object that exists.
    pub async fn confirm_absence(
        &self,
        key: &Key,
        settings: &Value,
    ) -> Result<(), ManagementError> {
        match self.read_object(key, settings).await? {
            None => Ok(()),
            Some(_) => Err(ManagementError::Withheld("the other cluster has it again".into())),
        }
    }

    /// Returns one object's settings, and the item that the API gives for it.
    async fn read_object(
        &self,
        key: &Key,
        like: &Value,
    ) -> Result<Option<(Value, Value)>, ManagementError> {
        let mut path = path_of(key, like);
        if matches!(key.kind, Kind::VhostLimit | Kind::UserLimit) {
            path.pop();
        }
        let items = match self.get(&path, "disable_stats=true").await {
            Ok(Value::Array(items)) => items,
            Err(error) if error.is_not_found() => Vec::new(),
            item => vec![item?],
        };
        Ok(items.into_iter().find_map(|item| {
            let mut objects = objects_in(key.kind, &key.vhost, &item).into_iter();
            Some((objects.find(|(own, _)| own == key)?.1, item))
        }))
    }

    async fn put(&self, key: &Key, settings: &Value) -> Result<(), ManagementError> {
        let (method, body) = match key.kind {
            Kind::Binding => (Method::POST, &pick(settings, &["routing_key", "arguments"]).into()),
            _ => (Method::PUT, settings),
        };
        self.call(method, &path_of(key, settings), "", Some(body)).await.map(drop)
    }

    async fn delete(&self, path: &[&str], query: &str) -> Result<(), ManagementError> {
        match self.call(Method::DELETE, path, query, None).await {
            // The object is already gone, for example with its vhost.
            Err(error) if error.is_not_found() => Ok(()),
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

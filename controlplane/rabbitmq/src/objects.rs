//! How the management API names and describes each kind of object.

use serde_json::{Value, json};
use tandem_core::objects::{Key, Kind};

use crate::management_client::{pick, text};

/// Returns the fields of an object that are compared and copied.
fn fields(kind: Kind) -> &'static [&'static str] {
    match kind {
        Kind::Vhost => &["description", "default_queue_type"],
        Kind::User => &["password_hash", "hashing_algorithm"],
        Kind::Permission => &["configure", "write", "read"],
        Kind::TopicPermission => &["user", "exchange", "write", "read"],
        Kind::Policy | Kind::OperatorPolicy => &["pattern", "apply-to", "priority", "definition"],
        Kind::Exchange => &["type", "durable", "auto_delete", "internal", "arguments"],
        Kind::Queue => &["durable", "arguments"],
        Kind::Binding => &["source", "destination", "destination_type", "routing_key", "arguments"],
        Kind::Upstream | Kind::Shovel | Kind::Parameter | Kind::VhostLimit | Kind::UserLimit => {
            &["value"]
        }
    }
}

/// Returns the objects in one `item` of the API. That is one, except for limits: the API lists all those of a vhost or
/// a user together, but sets them one by one.
pub(crate) fn objects_in(kind: Kind, vhost: &str, item: &Value) -> Vec<(Key, Value)> {
    let (name, mut settings) = (text(item, "name"), pick(item, fields(kind)));
    settings.retain(|field, value| field != "default_queue_type" || value != "undefined");
    let mut settings = Value::from(settings);
    let key = match kind {
        Kind::Vhost => Key::new(kind, name, ""),
        Kind::User => {
            let tags = item["tags"].as_array().into_iter().flatten().filter_map(Value::as_str);
            settings["tags"] = tags.collect::<Vec<_>>().join(",").into();
            Key::new(kind, "", name)
        }
        Kind::Permission => Key::new(kind, vhost, text(item, "user")),
        Kind::TopicPermission => Key::of_topic_permission(vhost, &settings),
        Kind::Binding => Key::of_binding(vhost, &settings),
        Kind::Queue => {
            // Only some versions add this argument by themselves, so always set it.
            let mut arguments = item["arguments"].as_object().cloned().unwrap_or_default();
            arguments.insert("x-queue-type".into(), item["type"].clone());
            settings["arguments"] = arguments.into();
            Key::new(kind, vhost, name)
        }
        Kind::VhostLimit | Kind::UserLimit => {
            let limits = item["value"].as_object().into_iter().flatten().map(|(limit, value)| {
                let mut settings = json!({ "limit": limit, "value": value });
                if kind == Kind::VhostLimit {
                    return (Key::new(kind, vhost, limit), settings);
                }
                settings["user"] = item["user"].clone();
                (Key::of_user_limit(&settings), settings)
            });
            return limits.collect();
        }
        _ => Key::new(kind, vhost, name),
    };
    vec![(key, settings)]
}

/// Returns the path at which an object is written. Some kinds have their names only in their `settings`.
pub(crate) fn path_of<'a>(Key { kind, vhost, name }: &'a Key, settings: &'a Value) -> Vec<&'a str> {
    match kind {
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
        Kind::Parameter => vec!["global-parameters", name],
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
    }
}

//! Classifies a request to the management API by its method and the segments of its path after `/api`.

use tandem_names::{GENERATED_QUEUE_PREFIX, OWN_PREFIX, is_own_vhost};

/// What a request reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    /// The overview.
    Overview,
    /// Exported definitions.
    Definitions,
    /// Queues.
    Queues,
    /// Exchanges.
    Exchanges,
    /// Vhosts.
    Vhosts,
    /// Users.
    Users,
    /// Bindings.
    Bindings,
    /// Policies, permissions, parameters or limits.
    Settings,
    /// What is on only one cluster: nodes, connections, channels, consumers, shovels and links.
    Running,
}

/// What to do with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handling {
    /// Ask every cluster, and merge the answers.
    Read(Resource),
    /// Ask the clusters in turn, until one succeeds.
    ReadOne,
    /// Write to one cluster of each pair. The sync passes the change on, unless [`is_repeated`] holds.
    WriteOne,
    /// Write to every cluster.
    WriteAll,
    /// Publish on the cluster that the directions name.
    Publish,
    /// Get messages from one cluster after another.
    GetMessages,
    /// Answer that there is no such object.
    Hide,
    /// Refuse it, for this reason.
    Refuse(&'static str),
}

/// Whether `name` is that of one of Tandem's own objects.
pub(super) fn is_own(name: &str) -> bool {
    let name = name.strip_prefix("federation: ").unwrap_or(name);
    name.starts_with(OWN_PREFIX) && !name.starts_with(GENERATED_QUEUE_PREFIX)
}

/// Returns the vhost that a path names, if it names one.
pub fn vhost_in<'a>(path: &[&'a str]) -> Option<&'a str> {
    match path {
        ["queues", "detailed"] => None,
        ["parameters", _, vhost, ..] => Some(vhost),
        [
            "aliveness-test" | "bindings" | "consumers" | "definitions" | "exchanges"
            | "federation-links" | "operator-policies" | "permissions" | "policies" | "queues"
            | "shovels" | "topic-permissions" | "vhost-limits" | "vhosts",
            vhost,
            ..,
        ] => Some(vhost),
        _ => None,
    }
}

fn resource(path: &[&str]) -> Option<Resource> {
    let listed = match path {
        ["queues", "quorum", _, _, _, ..] | ["nodes", _, _, ..] => return None,
        ["queues" | "exchanges", _, _, part, ..] | ["vhosts" | "users", _, part] | [part, ..] => {
            *part
        }
        [] => return None,
    };
    Some(match listed {
        "overview" => Resource::Overview,
        "definitions" => Resource::Definitions,
        "queues" => Resource::Queues,
        "exchanges" => Resource::Exchanges,
        "vhosts" => Resource::Vhosts,
        "users" => Resource::Users,
        "bindings" => Resource::Bindings,
        "policies" | "operator-policies" | "permissions" | "topic-permissions" | "parameters"
        | "global-parameters" | "vhost-limits" | "user-limits" => Resource::Settings,
        "nodes" | "connections" | "channels" | "consumers" | "shovels" | "federation-links" => {
            Resource::Running
        }
        _ => return None,
    })
}

/// Decides what to do with a request. `is_routed` says whether the path's vhost, if it has one, is a route's. The sync
/// does not look at any other.
pub fn handling(method: &str, path: &[&str], is_routed: bool) -> Handling {
    const ONE_CLUSTER: &str =
        "Tandem's proxy does not serve this request; send it to the cluster that it is for";

    // A key's connections are an application's, and the last part of a binding's path is its routing key.
    let names = match path {
        ["connections", ..] => &[],
        ["bindings", ..] => &path[..path.len().min(6)],
        _ => path,
    };
    let is_hidden =
        vhost_in(path).is_some_and(is_own_vhost) || names.iter().any(|name| is_own(name));
    let read = resource(path);
    match (method, path) {
        ("GET" | "HEAD" | "DELETE", _) if is_hidden => Handling::Hide,
        _ if is_hidden => Handling::Refuse("names that start with `tandem.` belong to Tandem"),
        (
            "GET" | "HEAD",
            [
                "aliveness-test"
                | "auth"
                | "cluster-name"
                | "deprecated-features"
                | "extensions"
                | "feature-flags"
                | "health"
                | "healthchecks"
                | "version"
                | "whoami",
                ..,
            ],
        ) => Handling::ReadOne,
        ("GET" | "HEAD", _) => read.map_or(Handling::Refuse(ONE_CLUSTER), Handling::Read),
        ("POST", ["exchanges", _, _, "publish"]) => Handling::Publish,
        ("POST", ["queues", _, _, "get"]) => Handling::GetMessages,
        ("DELETE", ["vhosts", _]) if is_routed => Handling::Refuse(
            "a route uses this vhost, so Tandem would make it again; remove the route first",
        ),
        ("DELETE", ["queues", _, _, "contents"] | ["connections", ..])
        | ("POST", ["users", "bulk-delete"])
        | ("PUT", ["vhosts" | "global-parameters", _]) => Handling::WriteAll,
        _ if matches!(read, None | Some(Resource::Overview | Resource::Running)) => {
            Handling::Refuse(ONE_CLUSTER)
        }
        (_, ["vhosts", _, _, ..]) => Handling::Refuse(ONE_CLUSTER),
        // A shovel is made again on one cluster only, where the sync would delete it if it had gone from both.
        ("DELETE", ["parameters", "shovel", ..]) if is_routed => Handling::WriteOne,
        ("PUT", ["parameters", ..]) => Handling::WriteOne,
        // The sync would leave a queue that holds messages, and the caller would still see it.
        ("DELETE", _) => Handling::WriteAll,
        ("PUT" | "POST", _) if is_routed || vhost_in(path).is_none() => Handling::WriteOne,
        ("PUT" | "POST", _) => Handling::WriteAll,
        _ => Handling::Refuse(ONE_CLUSTER),
    }
}

/// Whether a write that one cluster has answered with `status` is repeated on the other at once.
///
/// An object may have just been deleted from both, and the sync would take its absence from one for a deletion. A user may
/// be needed in a vhost that the sync does not look at. But a shovel or an upstream on both could take messages twice.
pub fn is_repeated(path: &[&str], status: u16) -> bool {
    match path {
        ["parameters", ..] => false,
        ["users", _] | ["definitions", ..] => (200..300).contains(&status),
        _ => status == 201,
    }
}

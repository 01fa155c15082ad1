//! What goes only one way: from the core to a caller.

use tandem_core::access::Token;
use tandem_core::command::Outcome;
use tandem_core::directions::{ClusterView, Directions, Heading, Leg, Target};
use tandem_core::event::Event;
use tandem_core::fleet::{Change, Problem};
use tandem_core::overlay::Overlay;
use tandem_core::readiness::Finding;
use tandem_core::state::{Cluster, Pair, State};
use tandem_core::time::Epoch;
use tandem_proto::v1 as api;

use crate::{Wire, name_or_empty};

/// Directions, as an edge gets them.
pub fn directions(directions: &Directions<'_>, epoch: &Epoch, quorum: bool) -> api::Directions {
    let targets = |pick: fn(&Heading) -> &[Target]| -> Vec<api::Target> {
        let legs = directions.legs.iter();
        legs.flat_map(|leg| pick(leg.heading).iter().map(move |to| target(leg, to))).collect()
    };
    let clusters = directions
        .legs
        .iter()
        .flat_map(|leg| leg.heading.clusters.iter().map(move |seen| view(leg, seen)));
    let exchange_links = directions.legs.iter().filter_map(|leg| {
        let (carried, route) = (leg.exchange_links?, directions.route.name.as_str());
        // A topic is one exchange.
        let [linked, changing] =
            [&carried.linked, &carried.changing].map(|all| match directions.is_topic {
                true => all.get(route).into_iter().cloned().collect(),
                false => all.to_wire(),
            });
        Some(api::ExchangeLinks { pair: leg.pair.to_string(), linked, changing })
    });
    api::Directions {
        route: directions.route.name.to_string(),
        site: directions.site.to_string(),
        vhost: directions.route.vhost.clone(),
        publish: targets(|heading| heading.publish.as_slice()),
        fallback: targets(|heading| &heading.fallback),
        consume: targets(|heading| &heading.consume),
        consume_uncopied: targets(|heading| &heading.consume_uncopied),
        clusters: clusters.collect(),
        epoch: epoch.number,
        epoch_id: epoch.id.clone(),
        revision: directions.revision,
        quorum,
        reason: directions.reason(),
        overlay: directions.overlay.is_some(),
        topic: directions.is_topic,
        weights: directions.route.pairs.to_wire(),
        spread: directions.route.spread.to_wire(),
        kind: directions.legs.first().map(|leg| leg.heading.kind).unwrap_or_default().to_wire(),
        rocketmq_topic: directions.route.only_topic.clone().unwrap_or_default(),
        exchange_links: exchange_links.collect(),
    }
}

fn target(leg: &Leg<'_>, target: &Target) -> api::Target {
    api::Target {
        cluster: target.cluster.to_string(),
        pair: leg.pair.to_string(),
        weight: leg.weight,
        endpoints: target.endpoints.clone(),
        leased: leg.heading.leased,
        brokers: target.brokers.to_wire(),
    }
}

fn view(leg: &Leg<'_>, view: &ClusterView) -> api::ClusterView {
    let brokers = view.brokers.iter().map(|broker| api::BrokerView {
        name: broker.name.to_string(),
        endpoint: broker.endpoint.clone(),
        state: broker.state.to_wire(),
        maintenance: broker.maintenance,
        rocketmq: broker.member.as_ref().map(crate::member_view),
    });
    api::ClusterView {
        name: view.name.to_string(),
        pair: leg.pair.to_string(),
        site: view.site.to_string(),
        health: view.health.to_wire(),
        maintenance: view.maintenance,
        name_servers: view.name_servers.clone(),
        unchecked: view.unchecked,
        incomplete: view.incomplete,
        brokers: brokers.collect(),
    }
}

/// What `login` may do, without a version.
pub fn key_access(state: &State, login: &str) -> api::KeyAccess {
    let blank = api::KeyAccess { login: login.to_owned(), ..Default::default() };
    let Some((id, key, secret)) = state.login(login) else {
        return api::KeyAccess { revoked: true, ..blank };
    };
    let grants =
        state.apps.applications.get(&key.application).into_iter().flat_map(|it| &it.grants);
    let topics = grants.filter(|(_, grant)| grant.has_rights()).filter_map(|(name, grant)| {
        let topic = state.routes.get(name)?.topic.as_ref()?;
        Some(api::TopicAccess {
            topic: name.to_string(),
            exchange_type: topic.exchange_type.clone(),
            queues: topic.queues.clone(),
            bindings: topic.bindings.to_wire(),
            produces: grant.produces,
            consumes: grant.queues.clone(),
            limit: Some(grant.limit.to_wire()),
        })
    });
    let (application, broker_user) = (key.application.to_string(), secret.user(&id));
    api::KeyAccess { application, broker_user, topics: topics.collect(), ..blank }
}

/// What a change did.
pub fn outcome(outcome: &Outcome) -> api::Outcome {
    let warning = |problem: &Problem| api::Problem {
        field: problem.field.clone(),
        message: problem.message.clone(),
    };
    api::Outcome {
        revision: outcome.revision,
        repeated: outcome.repeated,
        changes: outcome.changes.iter().map(change).collect(),
        warnings: outcome.warnings.iter().map(warning).collect(),
        events: outcome.events.iter().map(event).collect(),
    }
}

fn change(change: &Change) -> api::Change {
    let fields = change.fields.iter().cloned();
    api::Change {
        action: change.action.to_string(),
        kind: change.kind.to_string(),
        name: change.name.clone(),
        fields: fields
            .map(|field| api::FieldChange { field: field.field, from: field.from, to: field.to })
            .collect(),
    }
}

/// An event that has no place in the history yet.
pub fn event(event: &Event) -> api::Event {
    api::Event {
        sequence: 0,
        revision: event.revision,
        unix_ms: event.at.0,
        actor: event.actor.clone(),
        kind: event.kind.to_string(),
        message: event.message.clone(),
        site: name_or_empty(event.subject.site.as_ref()),
        cluster: name_or_empty(event.subject.cluster.as_ref()),
        pair: name_or_empty(event.subject.pair.as_ref()),
        route: name_or_empty(event.subject.route.as_ref()),
        drill: event.drill.as_deref().map(Wire::to_wire),
    }
}

/// A cluster's row in the status.
pub fn cluster_status(cluster: &Cluster) -> api::ClusterStatus {
    let verdicts = cluster
        .verdicts
        .iter()
        .map(|(site, committed)| (site.to_string(), committed.verdict.to_wire()));
    api::ClusterStatus {
        name: cluster.spec.name.to_string(),
        site: cluster.spec.site.to_string(),
        verdict: Some(cluster.headline().to_wire()),
        verdicts: verdicts.collect(),
        maintenance: cluster.maintenance.to_wire(),
        broker_maintenance: cluster.broker_maintenance.to_wire(),
        split_brain: cluster.spec.split_brain.to_wire(),
        kind: cluster.spec.kind.to_wire(),
        username: cluster.spec.username.clone(),
        census_trouble: cluster.roll.trouble.clone().unwrap_or_default(),
    }
}

/// A pair's row in the status.
pub fn pair_status(state: &State, overlay: &Overlay, pair: &Pair) -> api::PairStatus {
    let obstacles = state.obstacles(pair);
    let traffic = pair.steering.iter().map(|(site, steering)| {
        let heading = overlay.heading(&pair.spec.name, site).unwrap_or(&steering.heading);
        api::SiteTraffic {
            site: site.to_string(),
            cluster: name_or_empty(heading.publish.as_ref().map(|target| &target.cluster)),
            reason: heading.reason.clone(),
            switched_to: name_or_empty(steering.switch.as_ref().map(|switch| &switch.to)),
        }
    });
    api::PairStatus {
        name: pair.spec.name.to_string(),
        clusters: pair.spec.clusters.iter().map(ToString::to_string).collect(),
        mode: pair.spec.mode.to_wire(),
        ready: obstacles.is_empty(),
        obstacles,
        traffic: traffic.collect(),
        freeze: pair.freeze.to_wire(),
        links: pair.readiness.links.to_wire(),
        sync: pair.spec.sync.to_wire(),
        drill: pair.drill.as_ref().map_or(0, |drill| drill.id),
        next_drill_unix_ms: pair.next_drill.map(|at| at.0),
        detached: pair.detached.to_wire(),
        unfilled: pair.readiness.unfilled.to_wire(),
        awaits_fencing: pair.gate.closing.as_ref().is_some_and(|closing| closing.needs_operator),
    }
}

/// A finding, with its remedy.
pub fn check_finding(finding: &Finding) -> api::CheckFinding {
    api::CheckFinding {
        kind: finding.kind.to_string(),
        cluster: finding.cluster.to_string(),
        blocking: finding.kind.blocks(),
        message: finding.to_string(),
        remedy: finding.kind.remedy().to_owned(),
    }
}

/// A token, without its hash.
pub fn token(token: &Token) -> api::Token {
    api::Token {
        name: token.spec.name.to_string(),
        role: token.spec.role.to_wire(),
        created: Some(token.created.to_wire()),
        applications: token.spec.applications.to_wire(),
    }
}

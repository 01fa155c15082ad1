//! Converts applications, their access requests, grants and keys, and the commands that change them.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use tandem_core::apps::{
    AccessRequest, AccessSpec, Adoption, AppCommand, AppKey, Application, Applications, Approval,
    Decision, Grant, IssueKey, KeyId, LimitChange, RateLimit, Secret, StoredApplications, Webhook,
};
use tandem_core::base::{AppName, PairName, RouteName};
use tandem_core::fleet::{Binding, PairLoad, Route, Topic};
use tandem_proto::v1 as api;

use crate::primitives::wire_struct;
use crate::store::app_order::Order as Stored;
use crate::{Wire, WireError, name_or_empty, optional_name, required, store};

wire_struct!(Binding as api::TopicBinding: queue, routing_key);
wire_struct!(RateLimit as api::RateLimit: rate, warn_only, stopped);
wire_struct!(Decision as api::Decision: approved, placement; attribution = order);
wire_struct!(
    AccessSpec as api::Wish:
    topic, pair, vhost, exchange_type, queues, bindings, producers, consumers, rate, adopt
);
wire_struct!(Topic as store::Topic: exchange_type, queues, bindings, adopted, rate, known_on);
wire_struct!(Application as store::Application: owner, grants; created);
wire_struct!(Grant as store::Grant: produces, queues, declared_rate = promised, key, granted_at = granted, last_used = used; limit);
wire_struct!(AccessRequest as store::Request: revision, notified, decision; spec = wish, asked);
wire_struct!(AppKey as store::AppKey: application, topic, secrets, issued, changed, last_used = used, lifetime, expires_at = until);
wire_struct!(Secret as store::Secret: number, hash, expires_at = until);
wire_struct!(Webhook as store::Webhook: url, sealed_url, secret);
wire_struct!(Approval as store::Approval: id, pair, placement, loads, adoption);
wire_struct!(PairLoad as store::Measured: rate, topic_rate, queues);
wire_struct!(Adoption as store::Adoption: exchange_type, bindings, outside_dependencies = leaks);
wire_struct!(IssueKey as store::Issue: application, topic, id, hash, overlap, lifetime);

impl Wire for KeyId {
    type Form = Vec<u8>;

    fn to_wire(&self) -> Vec<u8> {
        self.0.to_wire()
    }

    fn from_wire(bytes: Vec<u8>) -> Result<Self, WireError> {
        Wire::from_wire(bytes).map(Self)
    }
}

impl Wire for (AppName, RouteName) {
    type Form = store::GrantName;

    fn to_wire(&self) -> Self::Form {
        store::GrantName { application: self.0.to_string(), topic: self.1.to_string() }
    }

    fn from_wire(form: Self::Form) -> Result<Self, WireError> {
        Ok((form.application.into(), form.topic.into()))
    }
}

/// Converts the applications into messages that give the whole when they are merged. They also store the fleet's
/// `closed` pairs.
pub(crate) fn apps_in_parts(
    apps: &Applications,
    closed: &BTreeSet<PairName>,
) -> impl Iterator<Item = store::Apps> {
    let applications = apps.applications().iter().map(|(name, application)| store::Apps {
        applications: [(name.to_wire(), crate::to_bytes(application))].into(),
        ..Default::default()
    });
    let keys = apps.keys().iter().map(|(id, key)| {
        let entry = store::KeyEntry { id: id.to_wire(), key: Some(key.to_wire()) };
        store::Apps { keys: vec![entry.encode_to_vec().into()], ..Default::default() }
    });
    let rest = store::Apps {
        requests: apps.requests().iter().map(|(id, request)| (*id, request.to_wire())).collect(),
        last_request: apps.last_request_id(),
        webhook: apps.webhook().map(Wire::to_wire),
        callbacks: apps.callbacks().to_wire(),
        logins_changed: apps.logins_changed().to_wire(),
        logins_settled: apps.logins_synced().to_wire(),
        closed: closed.iter().map(Wire::to_wire).collect(),
        ..Default::default()
    };
    applications.chain(keys).chain([rest])
}

/// Returns the copy of `name` that `known` has, so that the two share their memory.
fn shared<N: Ord + Clone, T>(known: &BTreeMap<N, T>, name: N) -> N {
    known.get_key_value(&name).map_or(name, |(name, _)| name.clone())
}

/// Returns the applications, and the fleet's closed pairs.
pub(crate) fn apps_from_wire(
    form: store::Apps,
    routes: &BTreeMap<RouteName, Route>,
) -> Result<(Applications, BTreeSet<PairName>), WireError> {
    let requests = form.requests.into_iter().map(|(id, form)| Ok((id, Wire::from_wire(form)?)));
    let applications = form.applications.into_iter().map(|(name, bytes)| {
        let application: Application = crate::from_bytes(&bytes)?;
        let grants = application.grants.into_iter().map(|(topic, it)| (shared(routes, topic), it));
        Ok((name.into(), Application { grants: grants.collect(), ..application }))
    });
    let applications: BTreeMap<AppName, _> = applications.collect::<Result<_, WireError>>()?;
    let keys = form.keys.into_iter().map(|bytes| {
        let entry = store::KeyEntry::decode(bytes)?;
        let key: AppKey = required(entry.key, "a key")?;
        let (application, topic) =
            (shared(&applications, key.application), shared(routes, key.topic));
        Ok((Wire::from_wire(entry.id)?, AppKey { application, topic, ..key }))
    });
    let keys = keys.collect::<Result<_, WireError>>()?;
    let stored = StoredApplications {
        applications,
        requests: requests.collect::<Result<_, WireError>>()?,
        last_request_id: form.last_request,
        keys,
        webhook: Wire::from_wire(form.webhook)?,
        callbacks: Wire::from_wire(form.callbacks)?,
        logins_changed: Wire::from_wire(form.logins_changed)?,
        logins_synced: Wire::from_wire(form.logins_settled)?,
    };
    Ok((stored.into(), form.closed.into_iter().map(Into::into).collect()))
}

/// Returns the command that a request to set a rate limit asks for.
pub fn limit_command(request: api::SetLimitRequest) -> AppCommand {
    let api::SetLimitRequest { application, topic, rate, warn_only, stop, .. } = request;
    let change = stop.map_or(LimitChange::Rate { rate, warn_only }, LimitChange::Stop);
    AppCommand::SetLimit(application.into(), optional_name(topic), change)
}

impl Wire for AppCommand {
    type Form = store::AppOrder;

    fn to_wire(&self) -> store::AppOrder {
        let grant = |name: &AppName, topic: &RouteName| (name.clone(), topic.clone()).to_wire();
        let command = match self {
            Self::Create(name, owner) => Stored::Create(api::CreateApplicationRequest {
                options: None,
                name: name.to_wire(),
                owner: owner.clone(),
            }),
            Self::Delete(name) => Stored::Delete(name.to_wire()),
            Self::RequestAccess(spec) => Stored::Ask(spec.to_wire()),
            Self::Approve(approval) => Stored::Approve(approval.to_wire()),
            Self::Reject(id) => Stored::Reject(*id),
            Self::Withdraw(name, topic) => Stored::Withdraw(grant(name, topic)),
            Self::SetWebhook(webhook) => {
                Stored::SetWebhook(store::SetWebhook { webhook: webhook.to_wire() })
            }
            Self::MarkNotified(id) => Stored::Notified(*id),
            Self::RecordCallback(id) => Stored::Callback(id.clone()),
            Self::IssueKey(issue) => Stored::Issue(issue.to_wire()),
            Self::RevokeKey(name, topic) => Stored::Revoke(grant(name, topic)),
            Self::RevokeKeys(name) => Stored::RevokeAll(name.to_string()),
            Self::RecordKeyUse(ids) => Stored::KeysUsed(store::KeyIds { ids: ids.to_wire() }),
            Self::ExpireSecrets(ids) => Stored::Expire(store::KeyIds { ids: ids.to_wire() }),
            Self::MarkLoginsSynced(cluster, as_of) => {
                Stored::Settled(store::Settled { cluster: cluster.to_string(), as_of: *as_of })
            }
            Self::SetLimit(name, topic, change) => {
                let (rate, warn_only, stop) = match *change {
                    LimitChange::Rate { rate, warn_only } => (rate, warn_only, None),
                    LimitChange::Stop(stop) => (None, false, Some(stop)),
                };
                let (application, topic) = (name.to_wire(), name_or_empty(topic.as_ref()));
                Stored::Limit(api::SetLimitRequest {
                    options: None,
                    application,
                    topic,
                    rate,
                    warn_only,
                    stop,
                })
            }
            Self::RecordUse(grants) => Stored::Used(store::GrantNames { grants: grants.to_wire() }),
        };
        store::AppOrder { order: Some(command) }
    }

    fn from_wire(form: store::AppOrder) -> Result<Self, WireError> {
        Ok(match form.order.ok_or(WireError::Field("an application command"))? {
            Stored::Create(form) => Self::Create(form.name.into(), form.owner),
            Stored::Delete(name) => Self::Delete(name.into()),
            Stored::Ask(form) => Self::RequestAccess(Wire::from_wire(form)?),
            Stored::Approve(form) => Self::Approve(Wire::from_wire(form)?),
            Stored::Reject(id) => Self::Reject(id),
            Stored::Withdraw(form) => Self::Withdraw(form.application.into(), form.topic.into()),
            Stored::SetWebhook(form) => Self::SetWebhook(Wire::from_wire(form.webhook)?),
            Stored::Notified(id) => Self::MarkNotified(id),
            Stored::Callback(id) => Self::RecordCallback(id),
            Stored::Issue(form) => Self::IssueKey(Wire::from_wire(form)?),
            Stored::Revoke(form) => Self::RevokeKey(form.application.into(), form.topic.into()),
            Stored::RevokeAll(name) => Self::RevokeKeys(name.into()),
            Stored::KeysUsed(form) => Self::RecordKeyUse(Wire::from_wire(form.ids)?),
            Stored::Expire(form) => Self::ExpireSecrets(Wire::from_wire(form.ids)?),
            Stored::Settled(form) => Self::MarkLoginsSynced(form.cluster.into(), form.as_of),
            Stored::Limit(form) => limit_command(form),
            Stored::Used(form) => Self::RecordUse(Wire::from_wire(form.grants)?),
        })
    }
}

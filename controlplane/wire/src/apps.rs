//! Applications, their access and their keys.

use prost::Message;
use tandem_core::apps::{
    Adoption, AppKey, AppOrder, Application, Approval, Apps, Binding, Decision, Grant, Issue,
    KeyId, Limit, LimitChange, Measured, Request, Secret, Topic, Webhook, Wish,
};
use tandem_core::names::{AppName, RouteName};
use tandem_proto::v1 as api;

use crate::plain::wire_struct;
use crate::store::app_order::Order as Stored;
use crate::{Wire, WireError, name_or_empty, optional_name, required, store};

wire_struct!(Binding as api::TopicBinding: queue, routing_key);
wire_struct!(Limit as api::RateLimit: rate, warn_only, stopped);
wire_struct!(Decision as api::Decision: approved, placement; order);
wire_struct!(
    Wish as api::Wish:
    topic, pair, vhost, exchange_type, queues, bindings, producers, consumers, rate, adopt
);
wire_struct!(Topic as store::Topic: exchange_type, queues, bindings, adopted, rate, known_on);
wire_struct!(Application as store::Application: owner, grants; created);
wire_struct!(Grant as store::Grant: produces, queues, promised, key, granted, used; limit);
wire_struct!(Request as store::Request: revision, notified, decision; wish, asked);
wire_struct!(AppKey as store::AppKey: application, topic, secrets, issued, changed);
wire_struct!(Secret as store::Secret: number, hash, until);
wire_struct!(Webhook as store::Webhook: url, sealed_url, secret);
wire_struct!(Approval as store::Approval: id, pair, placement, loads, adoption);
wire_struct!(Measured as store::Measured: rate, topic_rate, queues);
wire_struct!(Adoption as store::Adoption: exchange_type, bindings, leaks);
wire_struct!(Issue as store::Issue: application, topic, id, hash, overlap);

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

impl Wire for Apps {
    type Form = store::Apps;

    fn to_wire(&self) -> store::Apps {
        let entry = |(id, key): (&KeyId, &AppKey)| store::KeyEntry {
            id: id.to_wire(),
            key: Some(key.to_wire()),
        };
        store::Apps {
            applications: self
                .applications
                .iter()
                .map(|(name, one)| (name.to_wire(), crate::packed(one)))
                .collect(),
            requests: self.requests.iter().map(|(id, request)| (*id, request.to_wire())).collect(),
            last_request: self.last_request,
            keys: self.keys.iter().map(|one| entry(one).encode_to_vec()).collect(),
            webhook: self.webhook.to_wire(),
            callbacks: self.callbacks.to_wire(),
            logins_changed: self.logins_changed.to_wire(),
            logins_settled: self.logins_settled.to_wire(),
            closed: self.closed.iter().map(Wire::to_wire).collect(),
        }
    }

    fn from_wire(form: store::Apps) -> Result<Self, WireError> {
        let requests = form.requests.into_iter().map(|(id, one)| Ok((id, Wire::from_wire(one)?)));
        let keys = form.keys.into_iter().map(|bytes| {
            let entry = store::KeyEntry::decode(bytes.as_slice())?;
            Ok((Wire::from_wire(entry.id)?, required(entry.key, "a key")?))
        });
        let applications = form
            .applications
            .into_iter()
            .map(|(name, bytes)| Ok((name.into(), crate::unpacked(bytes)?)));
        Ok(Self {
            applications: applications.collect::<Result<_, WireError>>()?,
            requests: requests.collect::<Result<_, WireError>>()?,
            last_request: form.last_request,
            keys: keys.collect::<Result<_, WireError>>()?,
            webhook: Wire::from_wire(form.webhook)?,
            callbacks: Wire::from_wire(form.callbacks)?,
            logins_changed: Wire::from_wire(form.logins_changed)?,
            logins_settled: Wire::from_wire(form.logins_settled)?,
            closed: form.closed.into_iter().map(Into::into).collect(),
            index: Default::default(),
        })
    }
}

/// The order that a request gives.
pub fn limit_order(request: api::SetLimitRequest) -> AppOrder {
    let api::SetLimitRequest { application, topic, rate, warn_only, stop, .. } = request;
    let change = stop.map_or(LimitChange::Rate { rate, warn_only }, LimitChange::Stop);
    AppOrder::Limit(application.into(), optional_name(topic), change)
}

impl Wire for AppOrder {
    type Form = store::AppOrder;

    fn to_wire(&self) -> store::AppOrder {
        let grant = |name: &AppName, topic: &RouteName| (name.clone(), topic.clone()).to_wire();
        let order = match self {
            Self::Create(name, owner) => Stored::Create(api::CreateApplicationRequest {
                options: None,
                name: name.to_wire(),
                owner: owner.clone(),
            }),
            Self::Delete(name) => Stored::Delete(name.to_wire()),
            Self::Ask(wish) => Stored::Ask(wish.to_wire()),
            Self::Approve(approval) => Stored::Approve(approval.to_wire()),
            Self::Reject(id) => Stored::Reject(*id),
            Self::Withdraw(name, topic) => Stored::Withdraw(grant(name, topic)),
            Self::SetWebhook(webhook) => {
                Stored::SetWebhook(store::SetWebhook { webhook: webhook.to_wire() })
            }
            Self::Notified(id) => Stored::Notified(*id),
            Self::Callback(id) => Stored::Callback(id.clone()),
            Self::Issue(issue) => Stored::Issue(issue.to_wire()),
            Self::Revoke(name, topic) => Stored::Revoke(grant(name, topic)),
            Self::Expire(ids) => Stored::Expire(store::KeyIds { ids: ids.to_wire() }),
            Self::Settled(cluster, as_of) => {
                Stored::Settled(store::Settled { cluster: cluster.to_string(), as_of: *as_of })
            }
            Self::Limit(name, topic, change) => {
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
            Self::Used(grants) => Stored::Used(store::GrantNames { grants: grants.to_wire() }),
        };
        store::AppOrder { order: Some(order) }
    }

    fn from_wire(form: store::AppOrder) -> Result<Self, WireError> {
        Ok(match form.order.ok_or(WireError::Field("an order"))? {
            Stored::Create(form) => Self::Create(form.name.into(), form.owner),
            Stored::Delete(name) => Self::Delete(name.into()),
            Stored::Ask(form) => Self::Ask(Wire::from_wire(form)?),
            Stored::Approve(form) => Self::Approve(Wire::from_wire(form)?),
            Stored::Reject(id) => Self::Reject(id),
            Stored::Withdraw(form) => Self::Withdraw(form.application.into(), form.topic.into()),
            Stored::SetWebhook(form) => Self::SetWebhook(Wire::from_wire(form.webhook)?),
            Stored::Notified(id) => Self::Notified(id),
            Stored::Callback(id) => Self::Callback(id),
            Stored::Issue(form) => Self::Issue(Wire::from_wire(form)?),
            Stored::Revoke(form) => Self::Revoke(form.application.into(), form.topic.into()),
            Stored::Expire(form) => Self::Expire(Wire::from_wire(form.ids)?),
            Stored::Settled(form) => Self::Settled(form.cluster.into(), form.as_of),
            Stored::Limit(form) => limit_order(form),
            Stored::Used(form) => Self::Used(Wire::from_wire(form.grants)?),
        })
    }
}

//! What an application's key allows a session to do. The brokers enforce the same rules through their
//! permissions.

use std::collections::BTreeMap;

use amq_protocol::protocol::{AMQPClass, basic, exchange, queue};

use crate::{Refusal, TrafficSplit};

/// The grants of one application.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Access {
    /// The application's name.
    pub application: String,
    /// The topics that it may use, by exchange name.
    pub topics: BTreeMap<String, Topic>,
}

/// A topic (an exchange and its queues), and what one application may do with it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Topic {
    /// The pairs that hold the topic. Empty until its directions have arrived.
    pub split: TrafficSplit,
    /// The exchange's type.
    pub exchange_type: String,
    /// All of the topic's queues.
    pub queues: Vec<String>,
    /// Each binding's queue and routing key.
    pub bindings: Vec<(String, String)>,
    /// Whether the application may publish.
    pub produces: bool,
    /// The queues that the application may consume.
    pub consumes: Vec<String>,
    /// Whether an operator has stopped the application's publishes to this topic.
    pub is_stopped: bool,
}

impl Access {
    pub(crate) fn topic_of(&self, queue: &str) -> Option<(&String, &Topic)> {
        self.topics.iter().find(|(_, topic)| topic.queues.iter().any(|own| own == queue))
    }

    fn require(&self, is_granted: bool, what: impl FnOnce() -> String) -> Result<(), Refusal> {
        let text =
            || format!("ACCESS_REFUSED - application '{}' may not {}", self.application, what());
        if is_granted { Ok(()) } else { Err(Refusal::new(403, text())) }
    }

    pub(crate) fn check_publish(&self, exchange: &str) -> Result<(), Refusal> {
        let is_granted = self.topics.get(exchange).is_some_and(|topic| topic.produces);
        self.require(is_granted, || format!("publish to exchange '{exchange}'"))
    }

    pub(crate) fn check_consume(&self, queue: &str) -> Result<(), Refusal> {
        let mut granted = self.topics.values().flat_map(|topic| &topic.consumes);
        self.require(granted.any(|own| own == queue), || format!("consume from queue '{queue}'"))
    }

    /// Refuses a method that is not granted.
    ///
    /// Tandem has already created the topic's exchange, queues and bindings, so a declaration that agrees
    /// with them changes nothing. For such a declaration, returns the reply to give the client.
    pub(crate) fn check(&self, method: &AMQPClass) -> Result<Option<AMQPClass>, Refusal> {
        use AMQPClass::{Basic, Exchange, Queue};
        use {basic::AMQPMethod as B, exchange::AMQPMethod as E, queue::AMQPMethod as Q};
        let change = |what: String| self.require(false, || what).map(|()| None);
        let answer = match method {
            Basic(B::Publish(publish)) => {
                self.check_publish(publish.exchange.as_str()).map(|()| None)
            }
            Basic(B::Consume(basic::Consume { queue, .. }) | B::Get(basic::Get { queue, .. }))
            | Queue(Q::Purge(queue::Purge { queue, .. })) => {
                self.check_consume(queue.as_str()).map(|()| None)
            }
            Exchange(E::Declare(declare)) => self
                .check_exchange(declare)
                .map(|()| Some(Exchange(E::DeclareOk(exchange::DeclareOk {})))),
            Queue(Q::Declare(queue::Declare { queue, .. })) => {
                let ok = queue::DeclareOk { queue: queue.clone(), ..Default::default() };
                self.require(self.topic_of(queue.as_str()).is_some(), || {
                    format!("declare queue '{queue}'")
                })
                .map(|()| Some(Queue(Q::DeclareOk(ok))))
            }
            Queue(Q::Bind(bind)) => {
                self.check_binding(bind).map(|()| Some(Queue(Q::BindOk(queue::BindOk {}))))
            }
            Queue(Q::Unbind(unbind)) => change(format!("unbind queue '{}'", unbind.queue)),
            Queue(Q::Delete(delete)) => change(format!("delete queue '{}'", delete.queue)),
            Exchange(E::Delete(delete)) => change(format!("delete exchange '{}'", delete.exchange)),
            Exchange(
                E::Bind(exchange::Bind { source, .. }) | E::Unbind(exchange::Unbind { source, .. }),
            ) => change(format!("change the bindings of exchange '{source}'")),
            _ => Ok(None),
        };
        answer.map_err(|refusal| refusal.caused_by(method))
    }

    fn check_exchange(&self, declare: &exchange::Declare) -> Result<(), Refusal> {
        let (name, wanted) = (declare.exchange.as_str(), declare.kind.as_str());
        let Some(Topic { exchange_type: kind, .. }) = self.topics.get(name) else {
            return self.require(false, || format!("declare exchange '{name}'"));
        };
        // Direct and topic exchanges route alike when the binding keys have no wildcards.
        let by_key = |kind: &str| ["direct", "topic"].contains(&kind);
        if declare.passive || wanted == kind || by_key(wanted) && by_key(kind) {
            return Ok(());
        }
        Err(Refusal::new(
            406,
            format!("PRECONDITION_FAILED - exchange '{name}' is of type {kind}, not {wanted}"),
        ))
    }

    fn check_binding(
        &self,
        queue::Bind { queue, exchange, routing_key, .. }: &queue::Bind,
    ) -> Result<(), Refusal> {
        let is_there = self.topics.get(exchange.as_str()).is_some_and(|topic| {
            let has_keys = ["direct", "topic"].contains(&topic.exchange_type.as_str());
            topic.bindings.iter().any(|(own, key)| {
                own == queue.as_str() && (!has_keys || key == routing_key.as_str())
            })
        });
        self.require(is_there, || {
            format!("bind queue '{queue}' to exchange '{exchange}' by '{routing_key}'")
        })
    }
}

//! Helpers for scripted tests. The client uses channel 1, and its preferred cluster is a.

use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};
use rand::prelude::*;
use tandem_edge::{Content, Frame, Refusal, RouteTable};

use crate::client::id;
use crate::methods::method;
use crate::simulation::{World, routes};

pub(crate) const SECOND: Duration = Duration::from_secs(1);

/// Returns a world with an active-active pair of RabbitMQ 3.10.
pub(crate) fn world() -> World {
    World::scripted(false, (3, 10), true)
}

pub(crate) fn message(id: u64) -> Content {
    Content { properties: vec![0, 0].into(), body: id.to_be_bytes().to_vec().into() }
}

impl World {
    pub(crate) fn scripted(is_leased: bool, version: (u32, u32), notify_cancel: bool) -> Self {
        let mut this = Self::of(StdRng::seed_from_u64(0), is_leased, version, notify_cancel);
        this.lease = Some(0);
        this.set_routes(routes(0, is_leased));
        for broker in &mut this.brokers {
            broker.queues = ["q", "inner", "inner2"].map(|name| (name.into(), [].into())).into();
        }
        this.call(method!(Channel channel::Open));
        this.take_received();
        this
    }

    pub(crate) fn set_routes(&mut self, routes: RouteTable) {
        self.with(|session| session.handle_routes(routes)).and_then(|()| self.flush()).unwrap();
    }

    pub(crate) fn call(&mut self, method: AMQPClass) {
        self.send(Frame::new(1, method)).and_then(|()| self.flush()).unwrap();
    }

    /// Lets that much time pass, in small steps.
    pub(crate) fn advance(&mut self, time: Duration) {
        for _ in 0..20 {
            self.flush().and_then(|()| self.wait(time / 20)).unwrap();
        }
        self.flush().unwrap();
    }

    /// Returns the methods that the client has been sent since the last call.
    pub(crate) fn take_received(&mut self) -> Vec<AMQPClass> {
        self.received.drain(..).map(|frame| frame.method).collect()
    }

    pub(crate) fn consume(&mut self, prefetch_count: u16) {
        self.call(method!(Basic basic::Qos { prefetch_count }));
        self.call(method!(Basic basic::Consume { queue: "q".into(), consumer_tag: "t".into() }));
    }

    /// Returns the tag and the number of each message delivered since the last call.
    pub(crate) fn delivered(&mut self) -> Vec<(u64, usize)> {
        let deliveries = self.received.drain(..).filter_map(|frame| match frame.method {
            AMQPClass::Basic(basic::AMQPMethod::Deliver(it)) => {
                Some((it.delivery_tag, id(&frame.content?)))
            }
            _ => None,
        });
        deliveries.collect()
    }

    pub(crate) fn codes(&mut self) -> Vec<u16> {
        self.take_received()
            .iter()
            .filter_map(|method| Some(Refusal::in_close(method)?.code))
            .collect()
    }

    pub(crate) fn fill(&mut self, at: usize, messages: impl IntoIterator<Item = Content>) {
        self.brokers[at].queues.get_mut("q").unwrap().extend(messages);
    }

    /// Returns the messages that wait in that queue, on each cluster.
    pub(crate) fn ready(&self, queue: &str) -> [Vec<usize>; 2] {
        [0, 1].map(|at| self.brokers[at].queues.get(queue).into_iter().flatten().map(id).collect())
    }
}

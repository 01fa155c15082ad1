//! Steps for tests that follow a script. The client has channel 1, and its own cluster is a.

use std::time::Duration;

use amq_protocol::protocol::AMQPClass;
use rand::prelude::*;
use tandem_edge::{Content, Frame, RouteTable};

use crate::client::id;
use crate::methods::method;
use crate::world::{World, routes};

pub(crate) fn message(id: u64) -> Content {
    Content { properties: vec![0, 0].into(), body: id.to_be_bytes().to_vec().into() }
}

impl World {
    pub(crate) fn scripted(is_leased: bool, version: (u32, u32), notify_cancel: bool) -> Self {
        let mut this = Self::of(StdRng::seed_from_u64(0), is_leased, version, notify_cancel);
        this.lease = Some(0);
        this.direct(routes(0, is_leased));
        for broker in &mut this.brokers {
            broker.queues = ["q", "inner", "inner2"].map(|name| (name.into(), [].into())).into();
        }
        this.say(method!(Channel channel::Open));
        this.told();
        this
    }

    pub(crate) fn direct(&mut self, routes: RouteTable) {
        self.with(|session| session.handle_routes(routes)).and_then(|()| self.flush()).unwrap();
    }

    pub(crate) fn say(&mut self, method: AMQPClass) {
        self.send(Frame::new(1, method)).and_then(|()| self.flush()).unwrap();
    }

    /// Lets that much time pass, in small steps.
    pub(crate) fn pass(&mut self, time: Duration) {
        for _ in 0..20 {
            self.flush().and_then(|()| self.wait(time / 20)).unwrap();
        }
        self.flush().unwrap();
    }

    /// What the client has been told since the last call.
    pub(crate) fn told(&mut self) -> Vec<AMQPClass> {
        self.heard.drain(..).map(|frame| frame.method).collect()
    }

    pub(crate) fn fill(&mut self, at: usize, messages: impl IntoIterator<Item = Content>) {
        self.brokers[at].queues.get_mut("q").unwrap().extend(messages);
    }

    /// The messages that wait in that queue, on each cluster.
    pub(crate) fn ready(&self, queue: &str) -> [Vec<usize>; 2] {
        [0, 1].map(|at| self.brokers[at].queues.get(queue).into_iter().flatten().map(id).collect())
    }
}

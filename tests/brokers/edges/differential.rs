//! Seeded random methods go to a broker directly and through the proxy. The client must see the same.

use std::collections::BTreeSet;

use amq_protocol::protocol::{AMQPClass, basic, queue, tx};
use rand::prelude::*;
use tandem_edge::{Frame, Refusal};
use tandem_lab::eventually;

use super::ProxiedPair;
use crate::raw_client::{RawClient, message, method};

const SEEDS: u64 = 8;
const STEPS: usize = 120;
/// The channel that only inspects queues. Channels 1 and 2 get the random methods, and channel 1 begins with
/// confirms.
const INSPECTION_CHANNEL: u16 = 9;

fn random_frame(rng: &mut StdRng, prefix: &str, step: usize) -> Frame {
    let (channel, [a, b, c]) = (rng.random_range(1..3), rng.random::<[bool; 3]>());
    // Each queue has one channel and one consumer tag, since a broker's choice among several is its own.
    let tag = format!("{channel}{}", rng.random_range(0..2));
    let (name, own) = (format!("{prefix}.{tag}"), format!("{prefix}.x"));
    let (queue, consumer_tag, exchange) =
        (name.as_str().into(), tag.as_str().into(), own.as_str().into());
    let (delivery_tag, multiple) =
        if rng.random_ratio(2, 3) { (0, true) } else { (rng.random_range(1..4), a) };
    let method = match rng.random_range(0..64) {
        0..20 => {
            let exchange = if rng.random_ratio(1, 5) { own.as_str() } else { "" };
            let method = method!(Basic basic::Publish { exchange: exchange.into(), routing_key: queue, mandatory: a });
            return Frame { channel, method, ..message("", "", vec![step as u8]) };
        }
        20..29 => method!(Queue queue::Declare { queue, durable: true, passive: a && b && c }),
        29..33 => {
            method!(Exchange exchange::Declare { exchange, kind: if a && b && c { "topic" } else { "direct" }.into() })
        }
        33..36 => method!(Queue queue::Bind { queue, exchange, routing_key: name.as_str().into() }),
        36 => method!(Queue queue::Unbind { queue, exchange, routing_key: name.as_str().into() }),
        37 => method!(Queue queue::Purge { queue }),
        38 => method!(Queue queue::Delete { queue, if_empty: a }),
        39 => method!(Exchange exchange::Delete { exchange, if_unused: a }),
        40..44 => method!(Basic basic::Get { queue, no_ack: a }),
        44..48 => method!(Basic basic::Consume { queue, consumer_tag, no_ack: a && b }),
        48..50 => method!(Basic basic::Cancel { consumer_tag }),
        50..54 => method!(Basic basic::Ack { delivery_tag, multiple }),
        54 => method!(Basic basic::Nack { delivery_tag, multiple, requeue: false }),
        55 => method!(Basic basic::Reject { delivery_tag: delivery_tag.max(1), requeue: b }),
        56..59 => method!(Basic basic::Qos { prefetch_count: rng.random_range(0..3) }),
        59 => method!(Tx tx::Select),
        60 | 61 => method!(Tx tx::Commit),
        62 => method!(Tx tx::Rollback),
        _ => method!(Channel channel::Close),
    };
    Frame::new(channel, method)
}

struct Client {
    raw_client: RawClient,
    prefix: String,
    /// The consumer tags in use. Using one again would close the connection.
    consumers: Vec<String>,
    transactional: BTreeSet<u16>,
    seen: Vec<String>,
}

impl Client {
    async fn open(address: &str, prefix: String) -> Self {
        let mut raw_client = RawClient::open(address).await;
        for channel in [2, INSPECTION_CHANNEL] {
            raw_client.call(channel, method!(Channel channel::Open)).await.unwrap();
        }
        Self {
            raw_client,
            prefix,
            consumers: Vec::new(),
            transactional: BTreeSet::new(),
            seen: Vec::new(),
        }
    }

    /// Records the next frame, and reopens its channel if that has closed. Returns the frame's method if it
    /// answers [`Self::inspect`].
    async fn read(&mut self) -> Option<AMQPClass> {
        use amq_protocol::protocol::channel::AMQPMethod::{CloseOk, FlowOk, OpenOk};

        let Frame { channel, mut method, content } = self.raw_client.next_frame().await;
        let refusal = Refusal::in_close(&method);
        if refusal.is_some() {
            assert_ne!(channel, 0, "{refusal:?}");
            self.raw_client.send(Frame::new(channel, method!(Channel channel::CloseOk))).await;
        }
        if refusal.is_some() || matches!(method, AMQPClass::Channel(CloseOk(_))) {
            self.transactional.remove(&channel);
            self.consumers.retain(|tag| !tag.starts_with(&channel.to_string()));
            self.raw_client.send(Frame::new(channel, method!(Channel channel::Open))).await;
            // The broker has dropped any `channel.flow` that was on its way, so send another.
            self.raw_client
                .send(Frame::new(channel, method!(Channel channel::Flow { active: true })))
                .await;
        }
        match &mut method {
            AMQPClass::Channel(OpenOk(_)) => return None,
            AMQPClass::Channel(FlowOk(_)) => return Some(method),
            AMQPClass::Queue(queue::AMQPMethod::DeclareOk(_)) if channel == INSPECTION_CHANNEL => {
                return Some(method);
            }
            _ if channel == INSPECTION_CHANNEL => return None,
            AMQPClass::Tx(_) => _ = self.transactional.insert(channel),
            AMQPClass::Basic(basic::AMQPMethod::ConsumeOk(ok)) => {
                self.consumers.push(ok.consumer_tag.to_string())
            }
            AMQPClass::Basic(
                basic::AMQPMethod::CancelOk(basic::CancelOk { consumer_tag })
                | basic::AMQPMethod::Cancel(basic::Cancel { consumer_tag, .. }),
            ) => self.consumers.retain(|tag| tag != consumer_tag.as_str()),
            _ => {}
        }
        let said =
            refusal.map_or(format!("{method:?}"), |it| format!("{} {:?}", it.code, it.cause));
        self.seen.push(format!("{channel} {} {content:?}", said.replace(&self.prefix, "")));
        None
    }

    async fn send(&mut self, frame: Frame) {
        match frame.method {
            AMQPClass::Channel(_) => drop(self.ask(frame.channel, frame.method).await),
            // An edge holds a transaction, so its publishes are routed and refused only at the commit.
            _ if frame.content.is_some() && self.transactional.contains(&frame.channel) => {
                let channel = frame.channel;
                self.raw_client.send(frame).await;
                self.commit(channel).await;
            }
            AMQPClass::Tx(tx::AMQPMethod::Commit(_)) => self.commit(frame.channel).await,
            _ => self.raw_client.send(frame).await,
        }
    }

    /// Commits and waits for the answer, since a broker takes no other method until then.
    async fn commit(&mut self, channel: u16) {
        self.raw_client.send(Frame::new(channel, method!(Tx tx::Commit))).await;
        while self.read().await.is_none() && !self.seen.iter().any(|it| it.contains("CommitOk")) {}
    }

    async fn ask(&mut self, channel: u16, method: AMQPClass) -> AMQPClass {
        self.raw_client.send(Frame::new(channel, method)).await;
        loop {
            if let Some(answer) = self.read().await {
                return answer;
            }
        }
    }

    /// Returns the depth of each of the channel's queues. On a broker, all that the channel's last method
    /// caused has arrived by then.
    async fn inspect(&mut self, channel: u16) -> Vec<Option<u32>> {
        let flow = method!(Channel channel::Flow { active: true });
        self.ask(channel, flow.clone()).await;
        let mut depths = Vec::new();
        for number in 0..2 {
            let queue = format!("{}.{channel}{number}", self.prefix).as_str().into();
            depths.push(
                match self
                    .ask(INSPECTION_CHANNEL, method!(Queue queue::Declare { queue, passive: true }))
                    .await
                {
                    AMQPClass::Queue(queue::AMQPMethod::DeclareOk(ok)) => Some(ok.message_count),
                    _ => None,
                },
            );
        }
        self.ask(channel, flow).await;
        depths
    }
}

pub(super) async fn random_methods_get_the_same_answers_as_from_a_broker(pair: &ProxiedPair) {
    let (testbed, proxy) = (&pair.testbed, &pair.proxies[0]);
    for seed in 0..SEEDS {
        let mut direct = Client::open(&testbed.a.brokers[0].name(), format!("direct{seed}")).await;
        let mut proxied = Client::open(&proxy.address(), format!("proxied{seed}")).await;
        let (mut rng, mut history) = (StdRng::seed_from_u64(seed), Vec::new());
        for step in 0..STEPS {
            let own = random_frame(&mut rng.clone(), &proxied.prefix, step);
            let frame = random_frame(&mut rng, &direct.prefix, step);
            if let AMQPClass::Basic(basic::AMQPMethod::Consume(consume)) = &frame.method
                && direct.consumers.contains(&consume.consumer_tag.to_string())
            {
                continue;
            }
            let channel = frame.channel;
            history.push(format!("{channel} {:?}", own.method));
            direct.send(frame).await;
            proxied.send(own).await;
            // The second inspection includes the messages that a closed channel has requeued.
            direct.inspect(channel).await;
            let depths = direct.inspect(channel).await;
            let is_alike = async || {
                let own = proxied.inspect(channel).await;
                let (mut seen, mut wanted) = (proxied.seen.clone(), direct.seen.clone());
                [&mut seen, &mut wanted].into_iter().for_each(|all| all.sort());
                let last = &history[history.len().saturating_sub(12)..];
                anyhow::ensure!(
                    (&own, &seen) == (&depths, &wanted),
                    "after {last:#?}: {own:?} {seen:#?}, and not {depths:?} {wanted:#?}"
                );
                Ok(())
            };
            eventually(&format!("step {step} of seed {seed} is alike"), is_alike).await.unwrap();
            [&mut direct, &mut proxied].into_iter().for_each(|client| client.seen.clear());
        }
    }
}

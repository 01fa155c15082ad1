//! The calls of `tandem.v1.Routing` that only RocketMQ proxies make.

use std::net::IpAddr;

use tandem_core::base::check_text;
use tandem_core::base::limits::{ORDERED_TOPICS, TEXT_BYTES};
use tandem_core::scaling::read_offset;
use tandem_proto::v1 as api;
use tonic::Status;

use super::validate::{check_count, check_name, invalid, refuse};
use crate::node::Node;
use crate::store::proxies::Announcement;

const PRODUCERS: usize = 50_000;
const TOPIC_BYTES: usize = 255;

pub(super) async fn announce(
    node: &Node,
    proxy: api::AnnounceRequest,
    source: IpAddr,
) -> Result<api::AnnounceResponse, Status> {
    check_name("edge", &proxy.edge)?;
    check_name("route", &proxy.route)?;
    check_name("site", &proxy.site)?;
    check_count("producers", proxy.producers.len(), PRODUCERS)?;
    check_count("ordered_topics", proxy.ordered_topics.len(), ORDERED_TOPICS)?;
    check_text(&proxy.address, TEXT_BYTES).map_err(|message| invalid("address", message))?;
    let mut topics = proxy.ordered_topics.iter();
    topics
        .try_for_each(|it| check_text(it, TOPIC_BYTES))
        .map_err(|it| invalid("ordered_topics", it))?;
    node.store.state().fleet().route(&proxy.route).map_err(refuse)?;
    let answer = node.announce(&Announcement::new(proxy, source)).await;
    answer.ok_or_else(|| {
        Status::unavailable("the leader does not answer, and only it knows the proxies")
    })
}

pub(super) async fn queue_progress(
    node: &Node,
    api::GetQueueProgressRequest { cluster, broker, topic }: api::GetQueueProgressRequest,
) -> Result<api::GetQueueProgressResponse, Status> {
    check_name("cluster", &cluster)?;
    check_name("broker", &broker)?;
    check_text(&topic, TOPIC_BYTES).map_err(|message| invalid("topic", message))?;
    let (cluster, name, waivers) = {
        let state = node.store.state();
        let (name, registered) =
            state.fleet().rocketmq_broker(&cluster, &broker).map_err(refuse)?;
        let waivers =
            registered.operation.as_ref().map(|it| it.waivers.clone()).unwrap_or_default();
        (state.fleet().cluster(&cluster).map_err(refuse)?.clone(), name.clone(), waivers)
    };
    let read = async { node.connect_rocketmq(&cluster, &name).await?.topic_progress(&topic).await };
    let (queues, readers) =
        read.await.map_err(|error| Status::unavailable(format!("{name}: {error}")))?;
    let queues = queues.iter().map(|(id, queue)| {
        let (read, group) = read_offset(&readers, (&topic, *id, queue), &waivers);
        (
            *id,
            api::QueueProgress {
                end: queue.end,
                read,
                slowest_group: group.cloned().unwrap_or_default(),
            },
        )
    });
    Ok(api::GetQueueProgressResponse { queues: queues.collect() })
}

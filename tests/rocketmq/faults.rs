//! Brokers that answer, but store nothing. These are scenes of the group in `clients`.

use tandem_lab::rocketmq::Broker;

use super::clients::Pair;
use super::*;
use crate::support::*;

/// Makes the store refuse every send as busy, as it does when it has no write buffer left.
pub(super) async fn set_busy(broker: &Broker, is_busy: bool) {
    let setting = format!("transientStorePoolEnable={is_busy}\n");
    broker.call(Command::request(code::SET_CONFIG).with_body(setting)).await.unwrap();
}

pub(super) async fn a_full_disk_and_a_busy_store_are_blocked_and_no_send_fails(pair: &Pair) {
    let Pair { lab, plane, proxy, a, b } = pair;
    pair.switch_to(a).await;
    let addresses = [&*proxy.address(), &a.name_server];
    let mut loads = Loads::start(lab, Client::Remoting5, addresses, "full", "plain,async").await;
    for cause in ["disk full", "store busy"] {
        let set_fault = async |is_on| match cause {
            "disk full" => a.brokers[0].fill_disk(is_on).unwrap(),
            _ => set_busy(&a.brokers[0], is_on).await,
        };
        let failed = loads.direct.errors().len();
        set_fault(true).await;
        assert_contains(plane.wait_for_health("a", "blocked").await.unwrap().to_string(), &[cause]);
        wait_for_sends_to(&loads.proxied, b).await;
        assert!(loads.direct.errors().len() > failed, "the direct client must meet the fault");
        set_fault(false).await;
        plane.wait_for_health("a", "healthy").await.unwrap();
    }
    assert_nothing_is_lost(&mut loads.proxied).await;
}

//! Tests which callers are admitted as members, and in which epoch.

use prost::Message;
use tonic::metadata::MetadataValue;
use tonic::{Request, Status};

use super::group::{TestGroup, until};
use crate::MemberChange;
use crate::pb::peer_client::PeerClient;
use crate::pb::{Header, NextEpoch, Payload};
use crate::peer::client::{TrafficClass, endpoint};

/// Proposes to node `to` with the certificate of node `from`, under any header.
fn propose(group: &TestGroup, from: usize, to: usize, header: &Header) -> Result<(), Status> {
    let mut request = Request::new(Payload { data: "forged".into() });
    let header = MetadataValue::from_bytes(&header.encode_to_vec());
    request.metadata_mut().insert_bin("tandem-peer-bin", header);
    let endpoint =
        endpoint(&group.settings[to].me, &group.settings[from].tls.get(), TrafficClass::Control)?;
    group
        .on(to, async |_| PeerClient::new(endpoint.connect_lazy()).propose(request).await)
        .map(drop)
}

#[test]
fn the_certificate_of_a_node_that_was_removed_or_replaced_changes_nothing_and_fences_nobody() {
    for change in [MemberChange::Remove("n3".into()), MemberChange::Replace("n3".into())] {
        let mut group = TestGroup::started(4, None);
        group.write(0, "a");
        group.change(0, &MemberChange::Lead("n0".into()));
        let incarnation = group.node(3).consensus.peers.admission.incarnation();
        group.change(0, &change);
        group.kill(3);
        if matches!(change, MemberChange::Replace(_)) {
            std::fs::remove_dir_all(&group.settings[3].dir).unwrap();
            group.start(3);
            group.applied(&[3], "a");
        }
        group.write(0, "b");

        let ids = group.node(0).consensus.all_peers().into_iter().map(|peer| peer.id);
        for from_id in ids.chain([4, 77]) {
            let own = Header {
                format: 1,
                control_plane: "plane".into(),
                epoch: 1,
                epoch_id: "e".into(),
                from_id,
                from_name: "n3".into(),
                from_incarnation: incarnation,
                to_id: 1,
                ..Header::default()
            };
            for header in [
                Header { member_at: Some(u64::MAX), ..own.clone() },
                Header { epoch: u64::MAX, ..own.clone() },
                Header { to_incarnation: 7, ..own.clone() },
                own,
            ] {
                assert!(propose(&group, 3, 0, &header).is_err(), "{header:?}");
                assert_eq!(
                    group.node(0).consensus.peers.admission.identity().fenced,
                    0,
                    "{header:?}"
                );
            }
        }
        group.write(0, "c");
        group.applied(&[0, 1, 2], "abc");
    }
}

#[test]
fn a_node_that_lags_or_joins_catches_up_from_a_leader_that_it_has_never_heard_of() {
    let mut group = TestGroup::founded_by(3, 5);
    group.write(0, "a");
    group.applied(&[2], "a");
    group.kill(2);
    group.change(0, &MemberChange::Add(group.settings[3].me.clone()));
    group.start(3);
    group.change(0, &MemberChange::Lead("n3".into()));
    group.change(0, &MemberChange::Add(group.settings[4].me.clone()));
    group.write(0, "b");

    group.start(2);
    group.start(4);
    group.applied(&[2, 4], "ab");
    assert!(group.node(3).consensus.is_leader());
}

#[test]
fn a_node_that_joins_does_not_believe_a_founder_that_has_been_removed() {
    let mut group = TestGroup::founded_by(3, 4);
    group.write(0, "a");
    group.change(0, &MemberChange::Remove("n2".into()));
    group.kill(2);
    group.change(0, &MemberChange::Add(group.settings[3].me.clone()));
    let added = group.node(0).consensus.all_peers().into_iter().find(|it| it.member.name == "n3");
    // Cut it off from the members, so that its log stays empty.
    group.cut(&[3], &[0, 1]);
    group.start(3);
    let header = Header {
        format: 1,
        control_plane: "plane".into(),
        epoch: u64::MAX,
        from_id: 3,
        from_name: "n2".into(),
        to_id: added.unwrap().id,
        ..Header::default()
    };
    assert!(propose(&group, 2, 3, &header).is_err());
    assert_eq!(group.node(3).consensus.peers.admission.identity().fenced, 0);
    group.heal();
    group.applied(&[3], "a");
}

#[test]
fn restores_that_overlap_fence_nobody() {
    let group = TestGroup::started(3, None);
    group.write(0, "a");
    for round in 0..8 {
        let (one, other) = (&group.node(0).consensus, &group.node(1).consensus);
        // In even rounds both restores want the same epoch number, and in odd rounds different ones.
        let above = (round + 1) << 40;
        let both = async |_: &_| {
            let [first, second] = [(one, above), (other, above + round % 2)]
                .map(|(node, above)| node.begin_epoch(above));
            // In the later rounds, the second starts before its node has heard that the first has begun.
            if round < 4 { tokio::join!(first, second) } else { (first.await, second.await) }
        };
        let _ = group.on(0, both);
        until("all are in one epoch", || {
            let all = [0, 1, 2].map(|i| group.node(i).consensus.peers.admission.identity());
            assert!(all.iter().all(|identity| identity.fenced == 0));
            all.iter().all(|identity| identity.epoch_id == all[0].epoch_id).then_some(())
        });
    }
    group.write(2, "b");
    group.applied(&[0, 1, 2], "ab");
}

#[test]
fn a_node_never_begins_an_epoch_below_its_own() {
    let group = TestGroup::started(1, None);
    let node = &group.node(group.leader(&[0])).consensus;
    let next = |epoch| NextEpoch { epoch, epoch_id: "x".into(), begin: true, ..Default::default() };
    assert!(node.accept_epoch(next(9)).is_ok() && node.accept_epoch(next(8)).is_err());
    assert_eq!(node.epoch().0, 9);
}

//! Encodes and decodes snapshots and backups, which hold the whole state and the history.

use std::collections::BTreeMap;

use prost::Message;
use prost::bytes::Bytes;
use tandem_core::base::{Epoch, Timestamp};
use tandem_core::failover::{
    ActiveCluster, Failover, ManualSwitch, PairFailover, SiteFailover, StablePeriod, Switchover,
};
use tandem_core::fleet::{Cleanup, Cluster, Fleet, Pair, Route, StoredFleet};
use tandem_core::state::{AppliedRequest, AppliedRequests, LostNode, State, StoredState};
use tandem_core::tokens::{Revoked, Tokens};
use tandem_proto::v1 as api;

use crate::apps::{apps_from_wire, apps_in_parts};
use crate::primitives::wire_struct;
use crate::protection::{protection_from_wire, protection_to_wire};
use crate::{Wire, WireError, check_format, required, store};

/// An event in its stored form. Taking a snapshot uses these, so that the whole history is never in
/// memory in decoded form.
pub struct EncodedEvent(Vec<u8>);

impl From<api::Event> for EncodedEvent {
    fn from(event: api::Event) -> Self {
        Self(event.encode_to_vec())
    }
}

/// Encodes a snapshot's payload.
pub fn encode_snapshot(state: &State, history: Vec<EncodedEvent>) -> Vec<u8> {
    let (fleet, failover) = (state.fleet(), state.failover());
    let form = store::Snapshot {
        format: fleet.machine_version().max(1),
        cleanups: fleet.cleanups().to_wire(),
        epoch: Some(state.epoch().to_wire()),
        revision: state.revision(),
        sites: fleet.sites().to_wire(),
        clusters: fleet.clusters().values().map(Wire::to_wire).collect(),
        pairs: fleet
            .pairs()
            .values()
            .map(|pair| pair_to_wire(pair, failover.for_pair(pair)))
            .collect(),
        tokens: state.tokens().iter().map(Wire::to_wire).collect(),
        revoked: state.tokens().revoked().0.iter().copied().collect(),
        sealing: Some(state.sealing()).filter(|it| it.key_id != 0).map(Wire::to_wire),
        freeze: failover.freeze().map(Wire::to_wire),
        lost_nodes: state.lost_nodes().iter().map(Wire::to_wire).collect(),
        receipts: state.applied_requests().iter().map(Wire::to_wire).collect(),
        records: fleet.sync_records().to_wire(),
        moves: fleet.moves().to_wire(),
        resets: state
            .resets()
            .iter()
            .map(|(revision, scope)| (*revision, scope.to_wire()))
            .collect(),
        ..Default::default()
    };
    // Protobuf merges messages that follow each other. So the long lists are added an entry at a time, and no
    // second copy of them is built.
    let routes = fleet.routes().values().map(|route| store::Snapshot {
        routes: vec![crate::to_bytes(route).into()],
        ..Default::default()
    });
    let history = history
        .into_iter()
        .map(|event| store::Snapshot { history: vec![event.0.into()], ..Default::default() });
    let apps = apps_in_parts(state.apps(), fleet.closed_pairs())
        .map(|part| store::Snapshot { apps: Some(part), ..Default::default() });
    let mut bytes = form.encode_to_vec();
    // Encoding fails only for lack of room, and a Vec grows as needed.
    routes.chain(history).chain(apps).for_each(|part| _ = part.encode(&mut bytes));
    bytes
}

/// Decodes what [`encode_snapshot`] wrote.
pub fn decode_snapshot(bytes: Bytes) -> Result<(State, Vec<api::Event>), WireError> {
    let form = store::Snapshot::decode(bytes)?;
    check_format(form.format)?;
    let mut receipts = AppliedRequests::default();
    for receipt in form.receipts {
        receipts.push(Wire::from_wire(receipt)?);
    }
    // A map that is collected has full nodes. One that is filled in order has them half empty.
    let routes = form.routes.into_iter().map(|bytes| crate::from_bytes::<Route>(&bytes));
    let routes = routes.map(|route| route.map(|it| (it.spec.name.clone(), it)));
    let routes: BTreeMap<_, _> = routes.collect::<Result<_, _>>()?;
    let epoch: Epoch = required(form.epoch, "epoch")?;
    let (apps, closed) = apps_from_wire(form.apps.unwrap_or_default(), &routes)?;
    let (mut pairs, mut failovers) = (BTreeMap::new(), BTreeMap::new());
    for form in form.pairs {
        let (pair, failover) = pair_from_wire(form)?;
        failovers.insert(pair.spec.name.clone(), failover);
        pairs.insert(pair.spec.name.clone(), pair);
    }
    let clusters: Vec<Cluster> = Wire::from_wire(form.clusters)?;
    let fleet = Fleet::from(StoredFleet {
        machine_version: if epoch.number == 0 { 0 } else { form.format },
        sites: Wire::from_wire(form.sites)?,
        clusters: clusters
            .into_iter()
            .map(|cluster| (cluster.spec.name.clone(), cluster))
            .collect(),
        pairs,
        routes,
        moves: Wire::from_wire(form.moves)?,
        closed_pairs: closed,
        sync_records: Wire::from_wire(form.records)?,
        cleanups: Wire::from_wire(form.cleanups)?,
    });
    let resets =
        form.resets.into_iter().map(|(revision, scope)| Ok((revision, Wire::from_wire(scope)?)));
    let state = State::from(StoredState {
        epoch,
        revision: form.revision,
        failover: Failover::from_stored(&fleet, Wire::from_wire(form.freeze)?, failovers),
        fleet,
        apps,
        tokens: Tokens::from_stored(Wire::from_wire(form.tokens)?, Revoked(form.revoked.into())),
        sealing: Wire::from_wire(form.sealing.unwrap_or_default())?,
        resets: resets.collect::<Result<_, WireError>>()?,
        lost_nodes: Wire::from_wire(form.lost_nodes)?,
        applied_requests: receipts,
    });
    let history = form.history.into_iter().map(api::Event::decode);
    Ok((state, history.collect::<Result<_, _>>()?))
}

/// The first bytes of a backup file. They are followed by the snapshot's CRC-32 in 4 bytes, and then by
/// the snapshot, which contains the format version.
const BACKUP_MAGIC: &[u8] = b"TANDEMBACKUP";

/// Encodes a backup file.
pub fn encode_backup(state: &State, history: Vec<EncodedEvent>) -> Vec<u8> {
    let snapshot = encode_snapshot(state, history);
    [BACKUP_MAGIC, &crc32fast::hash(&snapshot).to_be_bytes(), &snapshot].concat()
}

/// Decodes what [`encode_backup`] wrote.
pub fn decode_backup(bytes: &[u8]) -> Result<(State, Vec<api::Event>), WireError> {
    match bytes.strip_prefix(BACKUP_MAGIC).and_then(<[u8]>::split_first_chunk) {
        Some((checksum, snapshot))
            if u32::from_be_bytes(*checksum) == crc32fast::hash(snapshot) =>
        {
            decode_snapshot(Bytes::copy_from_slice(snapshot))
        }
        _ => Err(WireError::InvalidBackup),
    }
}

impl Wire for Cluster {
    type Form = store::Cluster;

    fn to_wire(&self) -> store::Cluster {
        store::Cluster {
            spec: Some(self.spec.to_wire()),
            sealed_password: self.password.to_wire(),
            maintenance: self.maintenance.to_wire(),
            broker_maintenance: self.broker_maintenance.to_wire(),
            verdicts: self.verdicts.to_wire(),
            backlog_move: self.backlog_move.to_wire(),
            roll: Some(self.registry.to_wire()),
        }
    }

    fn from_wire(form: store::Cluster) -> Result<Self, WireError> {
        Ok(Self {
            spec: required(form.spec, "a cluster's spec")?,
            password: Wire::from_wire(form.sealed_password)?,
            maintenance: Wire::from_wire(form.maintenance)?,
            broker_maintenance: Wire::from_wire(form.broker_maintenance)?,
            verdicts: Wire::from_wire(form.verdicts)?,
            backlog_move: Wire::from_wire(form.backlog_move)?,
            registry: std::sync::Arc::new(Wire::from_wire(form.roll.unwrap_or_default())?),
        })
    }
}

wire_struct!(LostNode as api::NewNode: name, site, address, witness);
wire_struct!(Cleanup as store::Cleanup: since, at, clusters);

/// A pair and its failover state are stored as one message.
fn pair_to_wire(pair: &Pair, failover: &PairFailover) -> store::Pair {
    store::Pair {
        spec: Some(pair.spec.to_wire()),
        readiness: Some(pair.readiness.to_wire()),
        aliases: pair.aliases.to_wire(),
        exchange_links: Some(crate::topology::links_to_wire(&pair.exchange_links)),
        protection: Some(protection_to_wire(&pair.protection)).filter(|it| !it.queues.is_empty()),
        copies: pair.copies.to_wire(),
        detached: pair.detached.to_wire(),
        freeze: failover.freeze.to_wire(),
        steering: failover.sites.to_wire(),
        open: failover.active.open.as_ref().map(ToString::to_string),
        closing: failover.active.switchover.to_wire(),
        drill: failover.drill.to_wire(),
        next_drill_unix_ms: failover.next_drill.map(|at| at.0),
    }
}

fn pair_from_wire(form: store::Pair) -> Result<(Pair, PairFailover), WireError> {
    let pair = Pair {
        spec: required(form.spec, "a pair's spec")?,
        readiness: required(form.readiness, "a pair's readiness")?,
        aliases: Wire::from_wire(form.aliases)?,
        exchange_links: crate::topology::links_from_wire(form.exchange_links.unwrap_or_default())
            .into(),
        protection: protection_from_wire(form.protection.unwrap_or_default())?.into(),
        copies: Wire::from_wire(form.copies)?,
        detached: Wire::from_wire(form.detached)?,
    };
    let failover = PairFailover {
        freeze: Wire::from_wire(form.freeze)?,
        sites: Wire::from_wire(form.steering)?,
        active: ActiveCluster {
            open: form.open.map(Into::into),
            switchover: Wire::from_wire(form.closing)?,
        },
        drill: Wire::from_wire(form.drill)?,
        next_drill: form.next_drill_unix_ms.map(Timestamp),
    };
    Ok((pair, failover))
}

impl Wire for Switchover {
    type Form = store::Closing;

    fn to_wire(&self) -> store::Closing {
        store::Closing {
            from: self.from.to_string(),
            since: self.since,
            drain: self.should_drain,
            holder_unknown: self.leases_on_either_cluster,
            needs_operator: self.needs_operator,
        }
    }

    fn from_wire(
        store::Closing { from, since, drain, holder_unknown, needs_operator }: store::Closing,
    ) -> Result<Self, WireError> {
        Ok(Self {
            from: from.into(),
            since,
            should_drain: drain,
            leases_on_either_cluster: holder_unknown,
            needs_operator,
        })
    }
}

impl Wire for SiteFailover {
    type Form = store::Steering;

    fn to_wire(&self) -> store::Steering {
        store::Steering {
            target: self.target.as_ref().map(ToString::to_string),
            switch: self.switch.to_wire(),
            stable: self.stable.to_wire(),
            failures: self.failures,
            revision: self.revision,
        }
    }

    fn from_wire(form: store::Steering) -> Result<Self, WireError> {
        Ok(Self {
            target: form.target.map(Into::into),
            switch: Wire::from_wire(form.switch)?,
            stable: Wire::from_wire(form.stable)?,
            failures: form.failures,
            revision: form.revision,
            directions: Default::default(),
        })
    }
}

impl Wire for ManualSwitch {
    type Form = store::Switch;

    fn to_wire(&self) -> store::Switch {
        store::Switch {
            to: self.to.to_string(),
            forced: self.is_forced,
            order: Some(self.attribution.to_wire()),
        }
    }

    fn from_wire(form: store::Switch) -> Result<Self, WireError> {
        Ok(Self {
            to: form.to.into(),
            is_forced: form.forced,
            attribution: required(form.order, "a switch's attribution")?,
        })
    }
}

impl Wire for StablePeriod {
    type Form = store::Stable;

    fn to_wire(&self) -> store::Stable {
        store::Stable {
            cluster: self.cluster.to_string(),
            revision: self.revision,
            unix_ms: self.at.0,
        }
    }

    fn from_wire(form: store::Stable) -> Result<Self, WireError> {
        Ok(Self {
            cluster: form.cluster.into(),
            revision: form.revision,
            at: Timestamp(form.unix_ms),
        })
    }
}

impl Wire for Route {
    type Form = store::Route;

    fn to_wire(&self) -> store::Route {
        store::Route {
            spec: Some(self.spec.to_wire()),
            revision: self.revision,
            from_file: self.from_file,
            live_change: self.live_change.to_wire(),
            topic: self.topic.as_deref().map(Wire::to_wire),
        }
    }

    fn from_wire(form: store::Route) -> Result<Self, WireError> {
        Ok(Self {
            spec: required(form.spec, "a route's spec")?,
            revision: form.revision,
            from_file: form.from_file,
            live_change: Wire::from_wire(form.live_change)?,
            topic: form.topic.map(Wire::from_wire).transpose()?.map(std::sync::Arc::new),
        })
    }
}

impl Wire for AppliedRequest {
    type Form = store::Receipt;

    fn to_wire(&self) -> store::Receipt {
        store::Receipt { ticket: Some(self.request_id.to_wire()), revision: self.revision }
    }

    fn from_wire(form: store::Receipt) -> Result<Self, WireError> {
        Ok(Self {
            request_id: required(form.ticket, "an applied request's id")?,
            revision: form.revision,
        })
    }
}

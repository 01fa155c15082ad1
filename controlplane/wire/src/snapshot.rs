//! Snapshots: the whole state, and the history.

use prost::Message;
use tandem_core::access::Token;
use tandem_core::detach::Cleanup;
use tandem_core::failover::{Stable, Steering, Switch};
use tandem_core::gate::{Closing, Gate};
use tandem_core::receipts::{Receipt, Receipts};
use tandem_core::revoked::Revoked;
use tandem_core::state::{Cluster, LostNode, Pair, Route, State};
use tandem_core::time::{Epoch, Timestamp};
use tandem_proto::v1 as api;

use crate::plain::wire_struct;
use crate::{Wire, WireError, check_format, required, store};

/// An event as it is stored, so that a snapshot never holds the whole history decoded.
pub struct PackedEvent(Vec<u8>);

impl From<api::Event> for PackedEvent {
    fn from(event: api::Event) -> Self {
        Self(event.encode_to_vec())
    }
}

/// Encodes a snapshot's payload.
pub fn encode_snapshot(state: &State, history: Vec<PackedEvent>) -> Vec<u8> {
    // Spelt out, so that a new field of the state cannot be forgotten here.
    let State {
        epoch,
        machine_version,
        cleanups,
        revision,
        sites,
        clusters,
        pairs,
        routes,
        moves,
        apps,
        records,
        resets,
        tokens,
        revoked,
        freeze,
        lost_nodes,
        receipts,
    } = state;
    let form = store::Snapshot {
        format: (*machine_version).max(1),
        cleanups: cleanups.to_wire(),
        epoch: Some(epoch.to_wire()),
        revision: *revision,
        sites: sites.to_wire(),
        clusters: clusters.values().map(Wire::to_wire).collect(),
        pairs: pairs.values().map(Wire::to_wire).collect(),
        routes: routes.values().map(crate::packed).collect(),
        tokens: tokens.values().map(Wire::to_wire).collect(),
        revoked: revoked.0.iter().copied().collect(),
        freeze: freeze.to_wire(),
        lost_nodes: lost_nodes.to_wire(),
        receipts: receipts.iter().map(Wire::to_wire).collect(),
        history: history.into_iter().map(|event| event.0).collect(),
        records: records.to_wire(),
        moves: moves.to_wire(),
        apps: Some(apps.to_wire()),
        resets: resets.iter().map(|(revision, scope)| (*revision, scope.to_wire())).collect(),
    };
    form.encode_to_vec()
}

/// The reverse of [`encode_snapshot`].
pub fn decode_snapshot(bytes: &[u8]) -> Result<(State, Vec<api::Event>), WireError> {
    let form = store::Snapshot::decode(bytes)?;
    check_format(form.format)?;
    let mut receipts = Receipts::default();
    for receipt in form.receipts {
        receipts.push(Wire::from_wire(receipt)?);
    }
    let mut routes = std::collections::BTreeMap::new();
    for bytes in form.routes {
        let route: Route = crate::unpacked(bytes)?;
        routes.insert(route.spec.name.clone(), route);
    }
    let epoch: Epoch = required(form.epoch, "epoch")?;
    let mut state = State {
        machine_version: if epoch.number == 0 { 0 } else { form.format },
        epoch,
        cleanups: Wire::from_wire(form.cleanups)?,
        revision: form.revision,
        sites: Wire::from_wire(form.sites)?,
        clusters: keyed(form.clusters, |cluster: &Cluster| cluster.spec.name.clone())?,
        pairs: keyed(form.pairs, |pair: &Pair| pair.spec.name.clone())?,
        routes,
        tokens: keyed(form.tokens, |token: &Token| token.spec.hash)?,
        revoked: Revoked(form.revoked.into()),
        freeze: Wire::from_wire(form.freeze)?,
        lost_nodes: Wire::from_wire(form.lost_nodes)?,
        receipts,
        records: Wire::from_wire(form.records)?,
        moves: Wire::from_wire(form.moves)?,
        apps: Wire::from_wire(form.apps.unwrap_or_default())?,
        resets: form
            .resets
            .into_iter()
            .map(|(revision, scope)| Ok((revision, Wire::from_wire(scope)?)))
            .collect::<Result<_, WireError>>()?,
    };
    state.rebuild();
    let history = form.history.into_iter().map(|bytes| api::Event::decode(bytes.as_slice()));
    Ok((state, history.collect::<Result<_, _>>()?))
}

/// A backup is this, the CRC-32 of the rest in 4 bytes, and a snapshot, which has the version.
const BACKUP_MAGIC: &[u8] = b"TANDEMBACKUP";

/// Encodes a backup file.
pub fn encode_backup(state: &State, history: Vec<PackedEvent>) -> Vec<u8> {
    let snapshot = encode_snapshot(state, history);
    [BACKUP_MAGIC, &crc32fast::hash(&snapshot).to_be_bytes(), &snapshot].concat()
}

/// The reverse of [`encode_backup`].
pub fn decode_backup(bytes: &[u8]) -> Result<(State, Vec<api::Event>), WireError> {
    match bytes.strip_prefix(BACKUP_MAGIC).and_then(<[u8]>::split_first_chunk) {
        Some((checksum, snapshot))
            if u32::from_be_bytes(*checksum) == crc32fast::hash(snapshot) =>
        {
            decode_snapshot(snapshot)
        }
        _ => Err(WireError::NoBackup),
    }
}

fn keyed<K: Ord, T: Wire>(
    forms: Vec<T::Form>,
    key: impl Fn(&T) -> K,
) -> Result<std::collections::BTreeMap<K, T>, WireError> {
    forms.into_iter().map(|form| T::from_wire(form).map(|value| (key(&value), value))).collect()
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
            roll: Some(self.roll.to_wire()),
        }
    }

    fn from_wire(form: store::Cluster) -> Result<Self, WireError> {
        Ok(Self {
            spec: required(form.spec, "a cluster's spec")?,
            password: Wire::from_wire(form.sealed_password)?,
            maintenance: Wire::from_wire(form.maintenance)?,
            broker_maintenance: Wire::from_wire(form.broker_maintenance)?,
            verdicts: Wire::from_wire(form.verdicts)?,
            roll: std::sync::Arc::new(Wire::from_wire(form.roll.unwrap_or_default())?),
        })
    }
}

wire_struct!(LostNode as api::NewNode: name, site, address, witness);
wire_struct!(Cleanup as store::Cleanup: since, at, clusters);

impl Wire for Pair {
    type Form = store::Pair;

    fn to_wire(&self) -> store::Pair {
        store::Pair {
            spec: Some(self.spec.to_wire()),
            freeze: self.freeze.to_wire(),
            steering: self.steering.to_wire(),
            open: self.gate.open.as_ref().map(ToString::to_string),
            closing: self.gate.closing.to_wire(),
            drill: self.drill.to_wire(),
            readiness: Some(self.readiness.to_wire()),
            next_drill_unix_ms: self.next_drill.map(|at| at.0),
            aliases: self.aliases.to_wire(),
            exchange_links: Some(crate::readiness::links_to_wire(&self.exchange_links)),
            detached: self.detached.to_wire(),
        }
    }

    fn from_wire(form: store::Pair) -> Result<Self, WireError> {
        Ok(Self {
            spec: required(form.spec, "a pair's spec")?,
            freeze: Wire::from_wire(form.freeze)?,
            steering: Wire::from_wire(form.steering)?,
            gate: Gate { open: form.open.map(Into::into), closing: Wire::from_wire(form.closing)? },
            drill: Wire::from_wire(form.drill)?,
            readiness: required(form.readiness, "a pair's readiness")?,
            next_drill: form.next_drill_unix_ms.map(Timestamp),
            aliases: Wire::from_wire(form.aliases)?,
            exchange_links: crate::readiness::links_from_wire(
                form.exchange_links.unwrap_or_default(),
            )
            .into(),
            detached: Wire::from_wire(form.detached)?,
        })
    }
}

impl Wire for Closing {
    type Form = store::Closing;

    fn to_wire(&self) -> store::Closing {
        store::Closing {
            from: self.from.to_string(),
            since: self.since,
            drain: self.drain,
            holder_unknown: self.holder_unknown,
            needs_operator: self.needs_operator,
        }
    }

    fn from_wire(
        store::Closing { from, since, drain, holder_unknown, needs_operator }: store::Closing,
    ) -> Result<Self, WireError> {
        Ok(Self { from: from.into(), since, drain, holder_unknown, needs_operator })
    }
}

impl Wire for Steering {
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
            heading: Default::default(),
        })
    }
}

impl Wire for Switch {
    type Form = store::Switch;

    fn to_wire(&self) -> store::Switch {
        store::Switch {
            to: self.to.to_string(),
            forced: self.forced,
            order: Some(self.order.to_wire()),
        }
    }

    fn from_wire(form: store::Switch) -> Result<Self, WireError> {
        Ok(Self {
            to: form.to.into(),
            forced: form.forced,
            order: required(form.order, "a switch's order")?,
        })
    }
}

impl Wire for Stable {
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

impl Wire for Token {
    type Form = store::Token;

    fn to_wire(&self) -> store::Token {
        let (created, sign_outs) = (Some(self.created.to_wire()), self.sign_outs);
        store::Token { created, sign_outs, ..self.spec.to_wire() }
    }

    fn from_wire(mut form: store::Token) -> Result<Self, WireError> {
        Ok(Self {
            created: required(form.created.take(), "a token's creation")?,
            sign_outs: form.sign_outs,
            spec: Wire::from_wire(form)?,
        })
    }
}

impl Wire for Receipt {
    type Form = store::Receipt;

    fn to_wire(&self) -> store::Receipt {
        store::Receipt { ticket: Some(self.ticket.to_wire()), revision: self.revision }
    }

    fn from_wire(form: store::Receipt) -> Result<Self, WireError> {
        Ok(Self { ticket: required(form.ticket, "a receipt's ticket")?, revision: form.revision })
    }
}

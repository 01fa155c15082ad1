//! Encodes and decodes proposals, which are the payloads of the Raft log's entries.

use prost::Message;
use tandem_core::base::{Attribution, Epoch, Timestamp};
use tandem_core::failover::{EndSwitchover, FreezeCommand, Return, SwitchCommand};
use tandem_core::fleet::MaintenanceCommand;
use tandem_core::health::VerdictChange;
use tandem_core::history::{Event, Subject};
use tandem_core::spec::{ApplyOptions, FleetSpec};
use tandem_core::state::{Bootstrap, Command, Proposal, RequestId, ResetScope, Restore};
use tandem_proto::v1 as api;

use crate::store::proposal::Command as Stored;
use crate::{Wire, WireError, check_format, name_or_empty, optional_name, required, store};

/// Encodes a log entry's payload.
pub fn encode_proposal(proposal: &Proposal) -> Vec<u8> {
    let attribution = api::Order {
        by: proposal.actor.clone(),
        unix_ms: proposal.at.0,
        note: proposal.note.clone(),
    };
    let form = store::Proposal {
        format: proposal.command.machine_version(),
        order: Some(attribution),
        ticket: proposal.request_id.to_wire(),
        if_revision: proposal.if_revision,
        command: Some(proposal.command.to_wire()),
    };
    form.encode_to_vec()
}

/// Decodes what [`encode_proposal`] wrote.
pub fn decode_proposal(bytes: &[u8]) -> Result<Proposal, WireError> {
    let form = store::Proposal::decode(bytes)?;
    check_format(form.format)?;
    let Attribution { by, at, note } = required(form.order, "a proposal's attribution")?;
    let (request_id, command) = (Wire::from_wire(form.ticket)?, required(form.command, "command")?);
    Ok(Proposal { actor: by, at, note, request_id, if_revision: form.if_revision, command })
}

/// Encodes a command without its proposal. Equal commands produce equal bytes on every node.
pub fn encode_command(command: &Command) -> Vec<u8> {
    let mut bytes = Vec::new();
    command.to_wire().encode(&mut bytes);
    bytes
}

impl Wire for Command {
    type Form = Stored;

    fn to_wire(&self) -> Stored {
        match self {
            Self::Bootstrap(bootstrap) => Stored::Found(store::Founding {
                epoch: Some(bootstrap.epoch.to_wire()),
                sites: bootstrap.sites.to_wire(),
                tokens: bootstrap.tokens.to_wire(),
                machine_version: bootstrap.machine_version,
            }),
            Self::Apply(fleet, options) => Stored::Apply(store::Apply {
                fleet: Some(fleet.to_wire()),
                sealed_passwords: fleet.passwords.to_wire(),
                prune: options.prune,
                overwrite: options.overwrite,
            }),
            Self::SetRoute { spec, keep_vhost, keep_spread, as_move } => {
                Stored::SetRoute(store::SetRoute {
                    spec: Some(spec.to_wire()),
                    keep_vhost: *keep_vhost,
                    keep_spread: *keep_spread,
                    as_move: *as_move,
                })
            }
            Self::DeleteRoute(name) => Stored::DeleteRoute(name.to_string()),
            Self::RecordVerdicts(verdicts) => {
                Stored::Judge(store::Rulings { rulings: verdicts.to_wire() })
            }
            Self::Return(due) => Stored::Return(store::Return {
                pair: due.pair.to_string(),
                site: due.site.to_string(),
                stable_since: due.stable_since,
            }),
            Self::EndSwitchover(end) => Stored::Open(store::Opening {
                pair: end.pair.to_string(),
                since: end.since,
                drained: end.is_drained,
            }),
            Self::Switch(command) => Stored::Switch(command.to_wire()),
            Self::Maintenance(command) => Stored::Maintenance(command.to_wire()),
            Self::Freeze(command) => Stored::Freeze(command.to_wire()),
            Self::Drill(command) => Stored::Drill(command.to_wire()),
            Self::Pass(pass) => Stored::Pass(pass.to_wire()),
            Self::Rebalance(cluster) => Stored::Rebalance(cluster.to_string()),
            Self::Reset(scope) => Stored::Reset(scope.to_wire()),
            Self::Apps(command) => Stored::Apps(command.to_wire()),
            Self::Move(command) => Stored::Move(command.to_wire()),
            Self::Scale(command) => Stored::Scale(command.to_wire()),
            Self::CreateToken(spec) => Stored::CreateToken(spec.to_wire()),
            Self::RevokeToken(name) => Stored::RevokeToken(name.to_string()),
            Self::SetLostNodes(nodes) => {
                Stored::SetLostNodes(store::LostNodes { nodes: nodes.to_wire() })
            }
            Self::BeginEpoch(epoch) => Stored::BeginEpoch(epoch.to_wire()),
            Self::Restore(restore) => Stored::Restore(store::Restore {
                epoch: Some(restore.epoch.to_wire()),
                snapshot: crate::encode_snapshot(
                    &restore.state,
                    restore.history.iter().map(|event| event.to_wire().into()).collect(),
                ),
            }),
            Self::RaiseVersion(version) => Stored::RaiseVersion(*version),
            Self::SignOut(hash) => Stored::SignOut(hash.to_wire()),
            Self::RecordTokenUse(hashes) => {
                Stored::TokensUsed(store::TokenHashes { hashes: hashes.to_wire() })
            }
            Self::Reseal(reseal) => Stored::Reseal(reseal.to_wire()),
            Self::Backlog(cluster, step) => {
                Stored::Backlog(crate::backlog::order_to_wire(cluster, step))
            }
            Self::Copies(cluster, step) => {
                Stored::Copies(crate::protection::order_to_wire(cluster, step))
            }
            Self::Detach(pair) => Stored::Detach(pair.to_string()),
            Self::EndCleanup { pair, since, abandon_reason: left } => {
                let (pair, since, left) = (pair.to_string(), *since, left.clone());
                Stored::EndCleanup(store::EndCleanup { pair, since, left })
            }
            Self::RecordEvents(events) => {
                Stored::Record(store::Events { events: events.to_wire() })
            }
        }
    }

    fn from_wire(form: Stored) -> Result<Self, WireError> {
        Ok(match form {
            Stored::Found(form) => Self::Bootstrap(Bootstrap {
                epoch: required(form.epoch, "epoch")?,
                sites: Wire::from_wire(form.sites)?,
                tokens: Wire::from_wire(form.tokens)?,
                machine_version: form.machine_version.max(1),
            }),
            Stored::Apply(form) => Self::Apply(
                FleetSpec {
                    passwords: Wire::from_wire(form.sealed_passwords)?,
                    ..required(form.fleet, "fleet")?
                },
                ApplyOptions { prune: form.prune, overwrite: form.overwrite },
            ),
            Stored::SetRoute(form) => Self::SetRoute {
                spec: required(form.spec, "route")?,
                keep_vhost: form.keep_vhost,
                keep_spread: form.keep_spread,
                as_move: form.as_move,
            },
            Stored::DeleteRoute(name) => Self::DeleteRoute(name.into()),
            Stored::Judge(form) => Self::RecordVerdicts(Wire::from_wire(form.rulings)?),
            Stored::Return(store::Return { pair, site, stable_since }) => {
                Self::Return(Return { pair: pair.into(), site: site.into(), stable_since })
            }
            Stored::Open(store::Opening { pair, since, drained }) => {
                Self::EndSwitchover(EndSwitchover { pair: pair.into(), since, is_drained: drained })
            }
            Stored::Switch(form) => Self::Switch(Wire::from_wire(form)?),
            Stored::Maintenance(form) => Self::Maintenance(Wire::from_wire(form)?),
            Stored::Freeze(form) => Self::Freeze(Wire::from_wire(form)?),
            Stored::Drill(form) => Self::Drill(Wire::from_wire(form)?),
            Stored::Pass(form) => Self::Pass(Wire::from_wire(form)?),
            Stored::Rebalance(cluster) => Self::Rebalance(cluster.into()),
            Stored::Reset(form) => Self::Reset(Wire::from_wire(form)?),
            Stored::Apps(form) => Self::Apps(Wire::from_wire(form)?),
            Stored::Move(form) => Self::Move(Wire::from_wire(form)?),
            Stored::Scale(form) => Self::Scale(Box::new(Wire::from_wire(form)?)),
            Stored::CreateToken(form) => Self::CreateToken(Wire::from_wire(form)?),
            Stored::RevokeToken(name) => Self::RevokeToken(name.into()),
            Stored::SetLostNodes(form) => Self::SetLostNodes(Wire::from_wire(form.nodes)?),
            Stored::BeginEpoch(form) => Self::BeginEpoch(Wire::from_wire(form)?),
            Stored::Restore(form) => {
                let (state, history) = crate::decode_snapshot(form.snapshot.into())?;
                Self::Restore(Box::new(Restore {
                    epoch: required(form.epoch, "epoch")?,
                    state,
                    history: Wire::from_wire(history)?,
                }))
            }
            Stored::RaiseVersion(version) => Self::RaiseVersion(version),
            Stored::SignOut(hash) => Self::SignOut(Wire::from_wire(hash)?),
            Stored::TokensUsed(form) => Self::RecordTokenUse(Wire::from_wire(form.hashes)?),
            Stored::Reseal(form) => Self::Reseal(Wire::from_wire(form)?),
            Stored::Backlog(store::BacklogOrder { cluster, step }) => {
                Self::Backlog(cluster.into(), crate::backlog::step_from_wire(step)?)
            }
            Stored::Copies(store::CopyOrder { cluster, step }) => {
                Self::Copies(cluster.into(), crate::protection::step_from_wire(step)?)
            }
            Stored::Detach(pair) => Self::Detach(pair.into()),
            Stored::EndCleanup(store::EndCleanup { pair, since, left }) => {
                Self::EndCleanup { pair: pair.into(), since, abandon_reason: left }
            }
            Stored::Record(form) => Self::RecordEvents(Wire::from_wire(form.events)?),
        })
    }
}

impl Wire for SwitchCommand {
    type Form = api::SwitchRequest;

    fn to_wire(&self) -> Self::Form {
        let (to, site) = (name_or_empty(self.to.as_ref()), name_or_empty(self.site.as_ref()));
        api::SwitchRequest {
            options: None,
            pair: self.pair.to_string(),
            to,
            site,
            force: self.force,
            old_side_fenced: self.old_side_fenced,
        }
    }

    fn from_wire(form: Self::Form) -> Result<Self, WireError> {
        Ok(Self {
            pair: form.pair.into(),
            site: optional_name(form.site),
            to: optional_name(form.to),
            force: form.force,
            old_side_fenced: form.old_side_fenced,
        })
    }
}

impl Wire for MaintenanceCommand {
    type Form = api::SetMaintenanceRequest;

    fn to_wire(&self) -> Self::Form {
        let (cluster, broker) = (self.cluster.to_string(), name_or_empty(self.broker.as_ref()));
        api::SetMaintenanceRequest {
            options: None,
            cluster,
            broker,
            on: self.on,
            force: self.force,
        }
    }

    fn from_wire(form: Self::Form) -> Result<Self, WireError> {
        Ok(Self {
            cluster: form.cluster.into(),
            broker: optional_name(form.broker),
            on: form.on,
            force: form.force,
        })
    }
}

impl Wire for FreezeCommand {
    type Form = api::SetFreezeRequest;

    fn to_wire(&self) -> Self::Form {
        api::SetFreezeRequest {
            options: None,
            pair: name_or_empty(self.pair.as_ref()),
            on: self.frozen,
        }
    }

    fn from_wire(form: Self::Form) -> Result<Self, WireError> {
        Ok(Self { pair: optional_name(form.pair), frozen: form.on })
    }
}

impl Wire for ResetScope {
    type Form = api::ResetRequest;

    fn to_wire(&self) -> Self::Form {
        let [application, edge] =
            [&self.application, &self.edge].map(|name| name_or_empty(name.as_ref()));
        api::ResetRequest {
            options: None,
            route: name_or_empty(self.route.as_ref()),
            application,
            edge,
        }
    }

    fn from_wire(form: Self::Form) -> Result<Self, WireError> {
        let [application, edge] = [form.application, form.edge].map(optional_name);
        Ok(Self { route: optional_name(form.route), application, edge })
    }
}

impl Wire for VerdictChange {
    type Form = store::Ruling;

    fn to_wire(&self) -> store::Ruling {
        let verdict = Some(self.verdict.to_wire());
        store::Ruling { cluster: self.cluster.to_string(), site: self.site.to_string(), verdict }
    }

    fn from_wire(form: store::Ruling) -> Result<Self, WireError> {
        Ok(Self {
            cluster: form.cluster.into(),
            site: form.site.into(),
            verdict: required(form.verdict, "verdict")?,
        })
    }
}

impl Wire for RequestId {
    type Form = store::Ticket;

    fn to_wire(&self) -> store::Ticket {
        store::Ticket {
            key_high: (self.key >> 64) as u64,
            key_low: self.key as u64,
            fingerprint: self.fingerprint,
        }
    }

    fn from_wire(form: store::Ticket) -> Result<Self, WireError> {
        let key = u128::from(form.key_high) << 64 | u128::from(form.key_low);
        Ok(Self { key, fingerprint: form.fingerprint })
    }
}

impl Wire for Epoch {
    type Form = store::Epoch;

    fn to_wire(&self) -> store::Epoch {
        store::Epoch { number: self.number, id: self.id.clone() }
    }

    fn from_wire(store::Epoch { number, id }: store::Epoch) -> Result<Self, WireError> {
        Ok(Self { number, id })
    }
}

impl Wire for Attribution {
    type Form = api::Order;

    fn to_wire(&self) -> api::Order {
        api::Order { by: self.by.clone(), unix_ms: self.at.0, note: self.note.clone() }
    }

    fn from_wire(api::Order { by, unix_ms, note }: api::Order) -> Result<Self, WireError> {
        Ok(Self { by, at: Timestamp(unix_ms), note })
    }
}

impl Wire for Event {
    type Form = api::Event;

    fn to_wire(&self) -> api::Event {
        crate::event(self)
    }

    fn from_wire(form: api::Event) -> Result<Self, WireError> {
        let subject = Subject {
            site: optional_name(form.site),
            cluster: optional_name(form.cluster),
            pair: optional_name(form.pair),
            route: optional_name(form.route),
        };
        let kind = tandem_core::base::parse_word(&form.kind)
            .map_err(|_| WireError::Field("an event's kind"))?;
        Ok(Self {
            revision: form.revision,
            at: Timestamp(form.unix_ms),
            actor: form.actor,
            kind,
            subject,
            message: form.message,
            drill: form.drill.map(Wire::from_wire).transpose()?.map(Box::new),
        })
    }
}

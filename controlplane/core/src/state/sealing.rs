//! Records which seal key is in use, and replaces the sealed secrets when that changes. The state machine has no key,
//! so a node supplies each secret in its old and its new form.

use super::State;
use crate::history::{EventKind, Journal, Subject};
use crate::spec::Sealed;

/// The seal key in use. It is the default until the first rotation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sealing {
    /// The key's id, which is not secret. Zero stands for the first key in each node's file.
    pub key_id: u64,
    /// The key of the sync record's digests. It outlasts a rotation, or every object would look changed.
    pub digest_key: Sealed,
}

/// One secret, under an old key and under the new one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resealed {
    /// What is stored now.
    pub old: Sealed,
    /// What takes its place.
    pub new: Sealed,
}

/// The command to use another seal key. A secret that has changed since it was planned is left as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reseal {
    /// The new key.
    pub sealing: Sealing,
    /// The secrets that are under another key.
    pub secrets: Vec<Resealed>,
}

impl State {
    /// Returns the seal key in use.
    pub fn sealing(&self) -> &Sealing {
        &self.sealing
    }

    /// Returns a backup's state under another seal key.
    pub fn resealed(mut self, reseal: Reseal) -> Self {
        self.reseal(reseal, &mut Journal::default());
        self
    }

    pub(super) fn reseal(&mut self, Reseal { sealing, secrets }: Reseal, journal: &mut Journal) {
        for sealed in self.fleet.passwords_mut().chain(self.apps.sealed_mut()) {
            if let Some(secret) = secrets.iter().find(|it| it.old == *sealed) {
                (*sealed, journal.has_changed) = (secret.new.clone(), true);
            }
        }
        if std::mem::replace(&mut self.sealing, sealing) != self.sealing {
            let message = format!("began to use the seal key {:016x}", self.sealing.key_id);
            journal.record_with_note(EventKind::ControlPlane, Subject::default(), message);
        }
    }
}

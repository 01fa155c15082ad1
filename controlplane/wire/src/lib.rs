//! Converts the core's types to and from protobuf, for the API, the Raft log and snapshots.
//!
//! The stored formats are written out in `store.proto` instead of being derived from the core's types,
//! so that a refactoring cannot change what is on disk. For the same reason, many messages have other
//! names than their Rust types. Each [`Wire`] implementation shows which message belongs to which type.

mod apps;
mod backlog;
mod credentials;
mod drill;
mod enums;
mod fleet;
mod moves;
mod observations;
mod primitives;
mod proposal;
mod protection;
mod refusal;
mod responses;
mod scaling;
mod snapshot;
mod topology;

#[allow(unreachable_pub, clippy::enum_variant_names, clippy::large_enum_variant)]
mod store {
    include!(concat!(env!("OUT_DIR"), "/tandem.store.rs"));
}

pub use apps::limit_command;
pub use observations::{decode_observations, encode_observations};
pub use proposal::{decode_proposal, encode_command, encode_proposal};
pub use protection::backlog_recovery;
pub use refusal::{decode_reply, encode_reply, problems_of, refusal_status};
pub use responses::{
    DirectionsShape, check_finding, cluster_status, directions, event, key_access, outcome,
    pair_status, token,
};
pub use scaling::registered_broker_view;
pub use snapshot::{EncodedEvent, decode_backup, decode_snapshot, encode_backup, encode_snapshot};

use tandem_core::fleet::MACHINE_VERSION;

/// A type of the core that has a protobuf form.
pub trait Wire: Sized {
    /// The protobuf message or scalar that represents this type.
    type Form;

    /// Converts this value to its protobuf form.
    fn to_wire(&self) -> Self::Form;

    /// Converts a protobuf form to a value, and fills in defaults for the fields that are not set.
    fn from_wire(form: Self::Form) -> Result<Self, WireError>;
}

/// Why bytes or a message could not be read.
#[derive(Debug, thiserror::Error)]
pub enum WireError {
    /// The bytes are not a protobuf message of the expected type.
    #[error(transparent)]
    Decode(#[from] prost::DecodeError),
    /// A later release wrote the data, in a format that this release cannot read.
    #[error(
        "the data has format {0}, and this release reads up to format {MACHINE_VERSION}: upgrade this node"
    )]
    Format(u32),
    /// A backup file starts with the wrong bytes, or has the wrong checksum.
    #[error("the file is not a backup, or is damaged")]
    InvalidBackup,
    /// A field is missing, or has a value that this release does not know.
    #[error("{0} is missing or not valid")]
    Field(&'static str),
}

fn check_format(format: u32) -> Result<(), WireError> {
    if (1..=MACHINE_VERSION).contains(&format) { Ok(()) } else { Err(WireError::Format(format)) }
}

/// Converts a message field that must be set. `field` names it in the error.
fn required<T: Wire>(form: Option<T::Form>, field: &'static str) -> Result<T, WireError> {
    T::from_wire(form.ok_or(WireError::Field(field))?)
}

/// Encodes one value on its own. Large collections are stored this way, so that they are never all in
/// memory in both forms.
fn to_bytes<T: Wire<Form: prost::Message>>(value: &T) -> Vec<u8> {
    prost::Message::encode_to_vec(&value.to_wire())
}

fn from_bytes<T: Wire<Form: prost::Message + Default>>(bytes: &[u8]) -> Result<T, WireError> {
    T::from_wire(prost::Message::decode(bytes)?)
}

/// Returns `None` for an empty name, which is how protobuf represents a name that was not given.
pub fn optional_name<N: From<String>>(name: String) -> Option<N> {
    (!name.is_empty()).then(|| name.into())
}

fn vhost_or_default(vhost: String) -> String {
    if vhost.is_empty() { tandem_core::spec::DEFAULT_VHOST.to_owned() } else { vhost }
}

fn name_or_empty<N: ToString>(name: Option<&N>) -> String {
    name.map(N::to_string).unwrap_or_default()
}

impl<T: Wire> Wire for Option<T> {
    type Form = Option<T::Form>;

    fn to_wire(&self) -> Self::Form {
        self.as_ref().map(T::to_wire)
    }

    fn from_wire(form: Self::Form) -> Result<Self, WireError> {
        form.map(T::from_wire).transpose()
    }
}

impl<T: Wire> Wire for Vec<T> {
    type Form = Vec<T::Form>;

    fn to_wire(&self) -> Self::Form {
        self.iter().map(T::to_wire).collect()
    }

    fn from_wire(form: Self::Form) -> Result<Self, WireError> {
        let mut all: Self = form.into_iter().map(T::from_wire).collect::<Result<_, _>>()?;
        // Most lists in the state have one entry, and would keep room for four.
        all.shrink_to_fit();
        Ok(all)
    }
}

impl<N: Ord + ToString + From<String>, T: Wire> Wire for std::collections::BTreeMap<N, T> {
    type Form = std::collections::BTreeMap<String, T::Form>;

    fn to_wire(&self) -> Self::Form {
        self.iter().map(|(name, value)| (name.to_string(), value.to_wire())).collect()
    }

    fn from_wire(form: Self::Form) -> Result<Self, WireError> {
        form.into_iter().map(|(name, value)| Ok((name.into(), T::from_wire(value)?))).collect()
    }
}

/// A duration is stored in milliseconds.
impl Wire for std::time::Duration {
    type Form = u64;

    fn to_wire(&self) -> u64 {
        self.as_millis().try_into().unwrap_or(u64::MAX)
    }

    fn from_wire(millis: u64) -> Result<Self, WireError> {
        Ok(Self::from_millis(millis))
    }
}

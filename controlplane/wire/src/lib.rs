//! The core's types as protobuf: for the API, the log and snapshots.
//!
//! The stored formats are spelt out in `store.proto` rather than derived from the core's types, so
//! that no refactoring can change what is on disk.

mod answers;
mod apps;
mod drill;
mod enums;
mod fleet;
mod moves;
mod observations;
mod plain;
mod proposal;
mod readiness;
mod refusal;
mod scaling;
mod snapshot;

#[allow(unreachable_pub, clippy::enum_variant_names, clippy::large_enum_variant)]
mod store {
    include!(concat!(env!("OUT_DIR"), "/tandem.store.rs"));
}

pub use answers::{
    check_finding, cluster_status, directions, event, key_access, outcome, pair_status, token,
};
pub use apps::limit_order;
pub use observations::{decode_observations, encode_observations};
pub use proposal::{decode_proposal, encode_command, encode_proposal};
pub use refusal::{decode_reply, encode_reply, problems_of, status};
pub use scaling::member_view;
pub use snapshot::{PackedEvent, decode_backup, decode_snapshot, encode_backup, encode_snapshot};

use tandem_core::upgrade::MACHINE_VERSION;

/// A type of the core that has a protobuf form.
pub trait Wire: Sized {
    /// That form.
    type Form;

    /// To protobuf.
    fn to_wire(&self) -> Self::Form;

    /// From protobuf, with defaults filled in.
    fn from_wire(form: Self::Form) -> Result<Self, WireError>;
}

/// Why bytes or a message could not be read.
#[derive(Debug, thiserror::Error)]
pub enum WireError {
    /// It is not protobuf of the expected type.
    #[error(transparent)]
    Decode(#[from] prost::DecodeError),
    /// A later release wrote it.
    #[error(
        "it has format {0}, and this release reads up to format {MACHINE_VERSION}: upgrade this node"
    )]
    Format(u32),
    /// Its start or its checksum is wrong.
    #[error("it is not a backup, or is damaged")]
    NoBackup,
    /// A field is missing, or has a value that this release does not know.
    #[error("{0} is missing or not valid")]
    Field(&'static str),
}

fn check_format(format: u32) -> Result<(), WireError> {
    if (1..=MACHINE_VERSION).contains(&format) { Ok(()) } else { Err(WireError::Format(format)) }
}

fn required<T: Wire>(form: Option<T::Form>, field: &'static str) -> Result<T, WireError> {
    T::from_wire(form.ok_or(WireError::Field(field))?)
}

/// For what is stored in great numbers.
fn packed<T: Wire<Form: prost::Message>>(value: &T) -> Vec<u8> {
    prost::Message::encode_to_vec(&value.to_wire())
}

fn unpacked<T: Wire<Form: prost::Message + Default>>(bytes: Vec<u8>) -> Result<T, WireError> {
    T::from_wire(prost::Message::decode(bytes.as_slice())?)
}

/// A name that is empty when it is not given.
pub fn optional_name<N: From<String>>(name: String) -> Option<N> {
    (!name.is_empty()).then(|| name.into())
}

fn vhost_or_default(vhost: String) -> String {
    if vhost.is_empty() { tandem_core::fleet::DEFAULT_VHOST.to_owned() } else { vhost }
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
        form.into_iter().map(T::from_wire).collect()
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

/// In milliseconds.
impl Wire for std::time::Duration {
    type Form = u64;

    fn to_wire(&self) -> u64 {
        self.as_millis().try_into().unwrap_or(u64::MAX)
    }

    fn from_wire(millis: u64) -> Result<Self, WireError> {
        Ok(Self::from_millis(millis))
    }
}

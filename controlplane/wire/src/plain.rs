//! Values that are stored as they are, and structs that are stored field for field.

use tandem_core::names::{AppName, BrokerName, ClusterName, PairName, RouteName};
use tandem_core::time::Timestamp;

use crate::{Wire, WireError};

macro_rules! wire_value {
    ($($core:ty),+ as $form:ty: $to:expr, $from:expr) => {$(
        impl Wire for $core {
            type Form = $form;

            fn to_wire(&self) -> $form {
                $to(self)
            }

            fn from_wire(form: $form) -> Result<Self, WireError> {
                Ok($from(form))
            }
        }
    )+};
}

wire_value!(bool as bool: Clone::clone, Self::from);
wire_value!(u32 as u32: Clone::clone, Self::from);
wire_value!(u64 as u64: Clone::clone, Self::from);
wire_value!(String, AppName, BrokerName, ClusterName, PairName, RouteName as String: ToString::to_string, Self::from);
wire_value!(Timestamp as u64: |at: &Self| at.0, Self);

impl<const N: usize> Wire for [u8; N] {
    type Form = Vec<u8>;

    fn to_wire(&self) -> Vec<u8> {
        self.to_vec()
    }

    fn from_wire(bytes: Vec<u8>) -> Result<Self, WireError> {
        bytes.try_into().map_err(|_| WireError::Field("a hash"))
    }
}

/// Names every field of both, so that none can be forgotten. Those after a `;` are messages that
/// must be there.
macro_rules! wire_struct {
    ($core:ty as $form:ty: $($field:ident),+ $(; $($message:ident),+)?) => {
        impl $crate::Wire for $core {
            type Form = $form;

            fn to_wire(&self) -> $form {
                Self::Form {
                    $($field: self.$field.to_wire(),)+
                    $($($message: Some(self.$message.to_wire()),)+)?
                }
            }

            fn from_wire(form: $form) -> Result<Self, $crate::WireError> {
                Ok(Self {
                    $($field: $crate::Wire::from_wire(form.$field)?,)+
                    $($($message: $crate::required(form.$message, stringify!($message))?,)+)?
                })
            }
        }
    };
}

pub(crate) use wire_struct;

/// An enum that is stored as its word.
macro_rules! wire_word {
    ($core:ty, $field:literal) => {
        impl $crate::Wire for $core {
            type Form = String;

            fn to_wire(&self) -> String {
                self.to_string()
            }

            fn from_wire(word: String) -> Result<Self, $crate::WireError> {
                word.parse().map_err(|_| $crate::WireError::Field($field))
            }
        }
    };
}
pub(crate) use wire_word;

impl<T: Wire + Ord> Wire for std::collections::BTreeSet<T> {
    type Form = Vec<T::Form>;

    fn to_wire(&self) -> Self::Form {
        self.iter().map(Wire::to_wire).collect()
    }

    fn from_wire(form: Self::Form) -> Result<Self, WireError> {
        form.into_iter().map(T::from_wire).collect()
    }
}

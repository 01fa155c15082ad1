//! Conversions for scalars, names and sets, and the macros that convert simple structs and enums.

use tandem_core::base::{AppName, BrokerName, ClusterName, PairName, RouteName, Timestamp};

use crate::{Wire, WireError};

/// Implements [`Wire`] for types that are stored as one scalar, given a function for each direction.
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

/// Implements [`Wire`] for a struct that has the same fields as its message.
///
/// Every field must be listed, or the result does not compile. Write `field = name` where the message
/// has another name for it. The fields after a `;` are nested messages, and decoding fails if one of
/// them is missing.
macro_rules! wire_struct {
    (
        $core:ty as $form:ty:
        $($field:ident $(= $name:ident)?),+ $(; $($message:ident $(= $message_name:ident)?),+)?
    ) => {
        $crate::primitives::wire_struct!(
            $core, $form: $($field [$($name)? $field])+;
            $($($message [$($message_name)? $message])+)?
        );
    };
    // The first name in each pair of brackets is the message's.
    (
        $core:ty, $form:ty: $($field:ident [$name:ident $($_field:ident)?])+;
        $($message:ident [$message_name:ident $($_message:ident)?])*
    ) => {
        impl $crate::Wire for $core {
            type Form = $form;

            fn to_wire(&self) -> $form {
                Self::Form {
                    $($name: self.$field.to_wire(),)+
                    $($message_name: Some(self.$message.to_wire()),)*
                }
            }

            fn from_wire(form: $form) -> Result<Self, $crate::WireError> {
                Ok(Self {
                    $($field: $crate::Wire::from_wire(form.$name)?,)+
                    $($message: $crate::required(form.$message_name, stringify!($message_name))?,)*
                })
            }
        }
    };
}

pub(crate) use wire_struct;

/// Implements [`Wire`] for an enum that is stored as the name of its variant. `$field` names the value
/// in errors.
macro_rules! wire_string_enum {
    ($core:ty, $field:literal) => {
        impl $crate::Wire for $core {
            type Form = String;

            fn to_wire(&self) -> String {
                self.to_string()
            }

            fn from_wire(word: String) -> Result<Self, $crate::WireError> {
                tandem_core::base::parse_word(&word).map_err(|_| $crate::WireError::Field($field))
            }
        }
    };
}
pub(crate) use wire_string_enum;

impl<T: Wire + Ord> Wire for std::collections::BTreeSet<T> {
    type Form = Vec<T::Form>;

    fn to_wire(&self) -> Self::Form {
        self.iter().map(Wire::to_wire).collect()
    }

    fn from_wire(form: Self::Form) -> Result<Self, WireError> {
        form.into_iter().map(T::from_wire).collect()
    }
}

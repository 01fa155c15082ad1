//! Converts the enums that are stored as numbers.
//!
//! A number that this release does not know is an error. It never falls back to a default.

use tandem_core::fleet::{LinkState, SiteRole};
use tandem_core::health::{BrokerState, Health};
use tandem_core::spec::{
    ClusterKind, CopyMode, Federation, Mode, QueueKind, SplitBrain, Spread, Sync, TlsMode,
};
use tandem_core::tokens::Role;
use tandem_proto::v1 as api;

use crate::{Wire, WireError, store};

/// Implements [`Wire`] for an enum whose variants have the same names as those of a protobuf enum.
///
/// `unspecified` is the value to use when the field is not set. `None` makes that an error.
macro_rules! wire_enum {
    ($core:ident as $form:ty, $field:literal, unspecified: $unspecified:expr, $($variant:ident),+) => {
        impl Wire for $core {
            type Form = i32;

            fn to_wire(&self) -> i32 {
                match self { $(Self::$variant => <$form>::$variant.into(),)+ }
            }

            fn from_wire(number: i32) -> Result<Self, WireError> {
                type Form = $form;
                let value = Form::try_from(number).ok().and_then(|form| match form {
                    Form::Unspecified => $unspecified,
                    $(Form::$variant => Some(Self::$variant),)+
                });
                value.ok_or(WireError::Field($field))
            }
        }
    };
}

wire_enum!(ClusterKind as api::ClusterKind, "kind", unspecified: Some(Self::default()), Rabbitmq, Rocketmq);
wire_enum!(
    TlsMode as api::TlsMode, "tls", unspecified: Some(Self::default()),
    Off, VerifyFull, VerifyCa, Unverified
);
wire_enum!(
    SplitBrain as api::SplitBrain, "split_brain", unspecified: Some(Self::default()),
    PauseMinority, Autoheal, Ignore
);
wire_enum!(
    Mode as api::Mode, "mode", unspecified: Some(Self::default()),
    ActiveActive, SingleActive
);
wire_enum!(
    Federation as api::Federation, "federation", unspecified: Some(Self::default()),
    Queue, Exchange, None
);
wire_enum!(Sync as api::Sync, "sync", unspecified: Some(Self::default()), Full, ReportOnly, Off);
wire_enum!(CopyMode as api::CopyMode, "copy", unspecified: Some(Self::default()), Async, Sync, Strict);
wire_enum!(QueueKind as api::QueueType, "type", unspecified: Some(Self::default()), Quorum, Mirrored);
wire_enum!(LinkState as api::LinkState, "a link's state", unspecified: None, Up, Broken, Unknown);
wire_enum!(Role as api::Role, "role", unspecified: None, Admin, Operator, Viewer, Edge, Requester);
wire_enum!(Spread as api::Spread, "spread", unspecified: Some(Self::default()), Message, RoutingKey);
wire_enum!(SiteRole as store::SiteRole, "a site's role", unspecified: None, Nodes, Witness, Declared);
wire_enum!(
    Health as api::Health, "health", unspecified: None,
    Healthy, Degraded, Blocked, Partitioned, Down, Unknown
);
wire_enum!(
    BrokerState as api::BrokerState, "a broker's state", unspecified: None,
    Blocked, Confirming, Stalled, Stopped, Silent, Unknown
);

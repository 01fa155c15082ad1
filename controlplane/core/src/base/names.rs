//! A separate type for each kind of name, and the checks for names and text that users type.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use super::limits;

macro_rules! name {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub struct $name(Arc<str>);

        impl $name {
            /// Returns the name as text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl From<&str> for $name {
            fn from(name: &str) -> Self {
                Self(name.into())
            }
        }

        impl From<String> for $name {
            fn from(name: String) -> Self {
                Self(name.into())
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

name!(
    /// The name of a site, which is a data centre.
    SiteName
);
name!(
    /// The name of a node, which is one control-plane process.
    NodeName
);
name!(
    /// The name of a RabbitMQ or RocketMQ cluster in one site.
    ClusterName
);
name!(
    /// The name of a broker, which is one server of a cluster.
    BrokerName
);
name!(
    /// The name of a pair, which is two equivalent clusters in different sites.
    PairName
);
name!(
    /// The name of a route, which is what a client asks for.
    RouteName
);
name!(
    /// The name of an application, which is a program that publishes or consumes.
    AppName
);
name!(
    /// The name of a token. The history uses it to say who made a change.
    TokenName
);

// Names are checked when a user supplies them, not in the constructors. A name that is already in the
// log must still load if a rule is tightened later.

/// Checks any kind of name except a site's. The error does not repeat the name, because it may be a
/// secret that was pasted by mistake.
pub fn check_name(name: &str) -> Result<(), String> {
    check_length(name, limits::NAME_BYTES)?;
    let allowed = |c: char| c.is_alphanumeric() || "._-:@/[]".contains(c);
    if name.starts_with('-') || !name.chars().all(allowed) {
        return Err(
            "may hold only letters, digits and . _ - : @ / [ ], and not start with -".into()
        );
    }
    Ok(())
}

/// Checks a site's name, which must also be valid as part of a DNS name.
pub fn check_site_name(name: &str) -> Result<(), String> {
    check_length(name, limits::SITE_NAME_BYTES)?;
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    if name.starts_with('-') || !name.chars().all(allowed) {
        return Err("may hold only ASCII letters, digits, - and _, and not start with -".into());
    }
    Ok(())
}

/// Checks free text that will be shown in terminals and logs. It may be empty.
pub fn check_text(text: &str, limit: usize) -> Result<(), String> {
    if text.chars().any(char::is_control) {
        return Err("must not hold control characters".into());
    }
    if text.is_empty() { Ok(()) } else { check_length(text, limit) }
}

/// Checks that `text` has from 1 to `limit` bytes.
pub fn check_length(text: &str, limit: usize) -> Result<(), String> {
    match text.len() {
        0 => Err("must not be empty".into()),
        bytes if bytes > limit => Err(format!("has {bytes} bytes; the limit is {limit}")),
        _ => Ok(()),
    }
}

//! Names, each kind with its own type.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use crate::limits;

macro_rules! name {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub struct $name(Arc<str>);

        impl $name {
            /// The name as text.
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
    /// A data centre.
    SiteName
);
name!(
    /// A control-plane process.
    NodeName
);
name!(
    /// A broker cluster in one site.
    ClusterName
);
name!(
    /// One server of a cluster.
    BrokerName
);
name!(
    /// Two equivalent clusters.
    PairName
);
name!(
    /// What a client asks for.
    RouteName
);
name!(
    /// A program that publishes or consumes.
    AppName
);
name!(
    /// A token, and so who made a change.
    TokenName
);

// Names are checked where they enter, not where they are built: what is in the log must still
// load if a rule is tightened.

/// Checks any name but a site's. The message does not repeat it, since it may be a pasted secret.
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

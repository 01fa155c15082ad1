//! The names, time types, limits and errors that every other module uses.

mod attribution;
pub mod limits;
mod names;
mod refusal;
mod text;
mod time;

pub use attribution::Attribution;
pub use names::{
    AppName, BrokerName, ClusterName, NodeName, PairName, RouteName, SiteName, TokenName,
    check_length, check_name, check_site_name, check_text,
};
pub use refusal::{Problem, Refusal};
pub use strum::VariantArray;
pub use text::{Word, parse_word, short_list};
pub(crate) use text::{deserialize_rabbitmq_word, impl_from_word, list, matches_word};
pub use time::{Epoch, Revision, Tick, Timestamp};

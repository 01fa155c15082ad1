//! The commands. Each module has a command's arguments, whose doc comments are its help, and its code.

pub(crate) mod access;
pub(crate) mod app;
pub(crate) mod backup;
pub(crate) mod broker;
pub(crate) mod broker_conf;
pub(crate) mod check;
pub(crate) mod detach;
pub(crate) mod drill;
pub(crate) mod events;
pub(crate) mod explain;
pub(crate) mod fleet;
pub(crate) mod freeze;
pub(crate) mod import;
pub(crate) mod init;
pub(crate) mod key;
pub(crate) mod limit;
pub(crate) mod maintenance;
pub(crate) mod moves;
pub(crate) mod node;
pub(crate) mod proxy;
pub(crate) mod reset;
pub(crate) mod route;
pub(crate) mod serve;
pub(crate) mod status;
pub(crate) mod switch;
pub(crate) mod token;

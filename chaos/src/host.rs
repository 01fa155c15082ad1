//! A place to run processes.

use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};

/// An address of its own.
#[derive(Clone, Debug)]
pub struct Host {
    /// The address.
    pub ip: Ipv4Addr,
}

impl Host {
    /// A command that runs on this host, and is killed if the lab itself is.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL"]).arg(program).stdin(Stdio::null());
        command
    }
}

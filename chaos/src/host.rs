//! A place to run processes.

use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::process::{Command, Stdio};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

/// An imitated machine: an address on loopback, or in a network namespace of its own.
#[derive(Clone, Debug)]
pub struct Host {
    /// The address.
    pub ip: Ipv4Addr,
    pub(crate) namespace: Option<String>,
}

impl Host {
    /// Returns a command that runs on this host. Its process is killed when the thread that started it ends.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL"]).stdin(Stdio::null());
        if let Some(namespace) = &self.namespace {
            command.args(["nsenter", &format!("--net=/run/netns/{namespace}")]);
        }
        command.arg(program);
        command
    }

    /// Starts a runtime whose sockets belong to this host. It runs until the process ends.
    pub fn runtime(&self) -> anyhow::Result<tokio::runtime::Handle> {
        let namespace = self
            .namespace
            .as_ref()
            .map(|name| std::fs::File::open(format!("/run/netns/{name}")))
            .transpose()?;
        let (done, handle) = std::sync::mpsc::channel();
        // Threads that this one starts inherit its namespace.
        std::thread::spawn(move || {
            let entered = namespace.map_or(Ok(()), |file| {
                move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network))
            });
            let runtime = entered
                .map_err(Into::into)
                .and_then(|()| tokio::runtime::Builder::new_current_thread().enable_all().build());
            let _ = done.send(
                runtime
                    .as_ref()
                    .map(|runtime| runtime.handle().clone())
                    .map_err(ToString::to_string),
            );
            runtime.iter().for_each(|runtime| runtime.block_on(std::future::pending()));
        });
        handle.recv()?.map_err(anyhow::Error::msg)
    }
}

//! A child process that does not outlive its handle.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use crate::eventually;

/// A child process, with its output in a log file. It is killed when this handle is dropped.
pub struct Process {
    child: Child,
    log: PathBuf,
    /// Where this run's output starts in the file, which earlier runs share.
    log_start: usize,
}

impl Process {
    /// Starts `command` in a process group of its own, so that Ctrl-C reaches only the lab.
    pub fn spawn(mut command: Command, log: &Path) -> anyhow::Result<Self> {
        let file = File::options().create(true).append(true).open(log)?;
        let log_start = file.metadata()?.len() as usize;
        let child = command.stdout(file.try_clone()?).stderr(file).process_group(0).spawn();
        Ok(Self {
            child: child.with_context(|| format!("cannot start {:?}", command.get_program()))?,
            log: log.to_owned(),
            log_start,
        })
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Returns all that the process has printed.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(
            std::fs::read(&self.log).unwrap_or_default().get(self.log_start..).unwrap_or_default(),
        )
        .into_owned()
    }

    /// Whether the process is still running.
    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Waits until the process has printed `text`. Fails at once if it exits first.
    pub async fn wait_for_output(&mut self, text: &str) -> anyhow::Result<()> {
        let what = format!("{} shows {text:?}", self.log.display());
        let printed = eventually(&what, async || {
            let (running, printed) = (self.is_running(), self.output().contains(text));
            ensure!(printed || !running, "it printed:\n{}", self.output());
            Ok(printed)
        });
        ensure!(printed.await?, "it ended before it printed {text:?}:\n{}", self.output());
        Ok(())
    }

    fn signal(&mut self, signal: Signal) {
        // Once the process has been reaped, its id may belong to another.
        if self.is_running() {
            let _ = kill_process(Pid::from_child(&self.child), signal);
        }
    }

    /// Suspends the process with SIGSTOP. Its sockets stay open.
    pub fn freeze(&mut self) {
        self.signal(Signal::STOP);
        // Its other threads keep running until the one that takes the signal is scheduled, so wait for that.
        let stopped = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        if self.is_running() {
            let _ = waitid(WaitId::Pid(Pid::from_child(&self.child)), stopped);
        }
    }

    /// Resumes a frozen process.
    pub fn thaw(&mut self) {
        self.signal(Signal::CONT);
    }

    /// Kills the process with SIGKILL, and waits for it.
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        let _ = self.child.wait();
    }

    /// Sends SIGTERM, and does not wait.
    pub fn ask_to_stop(&mut self) {
        self.signal(Signal::TERM);
    }

    /// Sends SIGTERM, and waits until the process has exited.
    pub async fn terminate(&mut self) -> anyhow::Result<ExitStatus> {
        self.ask_to_stop();
        self.wait_for_exit().await
    }

    /// Waits until the process exits.
    pub async fn wait_for_exit(&mut self) -> anyhow::Result<ExitStatus> {
        eventually("a process ends", async || self.child.try_wait()?.with_context(|| self.output()))
            .await
    }

    /// Its resident memory, in MiB.
    pub fn resident_mib(&self) -> anyhow::Result<f64> {
        self.memory("VmRSS:")
    }

    /// Its peak resident memory, in MiB.
    pub fn peak_mib(&self) -> anyhow::Result<f64> {
        self.memory("VmHWM:")
    }

    /// Returns its peak resident memory in MiB, and resets the peak.
    pub fn take_peak_mib(&self) -> anyhow::Result<f64> {
        let peak = self.peak_mib()?;
        std::fs::write(format!("/proc/{}/clear_refs", self.id()), "5")?;
        Ok(peak)
    }

    /// The processor time that it has used.
    pub fn processor_time(&self) -> anyhow::Result<Duration> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.id()))?;
        // The process's name may contain spaces. The user and system times are the 12th and 13th fields after
        // it.
        let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(2);
        let ticks = fields.map(str::parse::<u32>).sum::<Result<u32, _>>()?;
        Ok(Duration::from_secs(ticks.into()) / rustix::param::clock_ticks_per_second() as u32)
    }

    /// How many file descriptors it has open.
    pub fn descriptors(&self) -> anyhow::Result<usize> {
        Ok(std::fs::read_dir(format!("/proc/{}/fd", self.id()))?.count())
    }

    /// What waits in the kernel's buffers of its TCP sockets, in MiB.
    pub fn socket_mib(&self) -> anyhow::Result<f64> {
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", self.id()))?;
        let own = BTreeSet::from_iter(descriptors.flatten().flat_map(|it| it.path().read_link()));
        let mut bytes = 0;
        for line in std::fs::read_to_string(format!("/proc/{}/net/tcp", self.id()))?.lines() {
            if let [_, _, _, _, queues, _, _, _, _, inode, ..] =
                Vec::from_iter(line.split_whitespace())[..]
                && own.contains(Path::new(&format!("socket:[{inode}]")))
            {
                bytes += queues.split(':').flat_map(|it| u64::from_str_radix(it, 16)).sum::<u64>();
            }
        }
        Ok(bytes as f64 / f64::from(1 << 20))
    }

    fn memory(&self, field: &str) -> anyhow::Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id()))?;
        let line =
            status.lines().find_map(|line| line.strip_prefix(field)).context("it has ended")?;
        Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

//! A child process that does not outlive its handle.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use crate::eventually;

/// A running process, with its output in a file.
pub struct Process {
    child: Child,
    log: PathBuf,
    /// Where this run's output starts in the file, which earlier runs share.
    log_start: usize,
}

impl Process {
    /// Starts it in a process group of its own, so that Ctrl-C reaches only the lab.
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

    /// What it has printed.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(
            std::fs::read(&self.log).unwrap_or_default().get(self.log_start..).unwrap_or_default(),
        )
        .into_owned()
    }

    /// Whether it has not ended.
    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Waits until it has printed `text`. Fails at once if it ends first.
    pub async fn prints(&mut self, text: &str) -> anyhow::Result<()> {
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
        // Once it has been waited for, its id may be another's.
        if self.is_running() {
            let _ = kill_process(Pid::from_child(&self.child), signal);
        }
    }

    /// Stops it where it is, with its sockets open.
    pub fn freeze(&mut self) {
        self.signal(Signal::STOP);
        // Its other threads go on until the one that takes the signal has had its turn.
        let stopped = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        if self.is_running() {
            let _ = waitid(WaitId::Pid(Pid::from_child(&self.child)), stopped);
        }
    }

    /// Lets it go on.
    pub fn thaw(&mut self) {
        self.signal(Signal::CONT);
    }

    /// Ends it at once.
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        let _ = self.child.wait();
    }

    /// Sends it SIGTERM.
    pub fn ask_to_stop(&mut self) {
        self.signal(Signal::TERM);
    }

    /// Asks it to stop, and waits until it has.
    pub async fn terminate(&mut self) -> anyhow::Result<ExitStatus> {
        self.ask_to_stop();
        self.ended().await
    }

    /// Waits until it ends.
    pub async fn ended(&mut self) -> anyhow::Result<ExitStatus> {
        eventually("a process ends", async || self.child.try_wait()?.with_context(|| self.output()))
            .await
    }

    /// Its resident memory, in MiB.
    pub fn resident_mib(&self) -> anyhow::Result<f64> {
        self.memory("VmRSS:")
    }

    /// The most that it has been.
    pub fn peak_mib(&self) -> anyhow::Result<f64> {
        self.memory("VmHWM:")
    }

    /// The most that it has been since the last such call.
    pub fn take_peak_mib(&self) -> anyhow::Result<f64> {
        let peak = self.peak_mib()?;
        std::fs::write(format!("/proc/{}/clear_refs", self.id()), "5")?;
        Ok(peak)
    }

    /// The processor time that it has used.
    pub fn processor_time(&self) -> anyhow::Result<Duration> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.id()))?;
        // Its name may hold spaces. The user and system times are the 12th and 13th fields after it.
        let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(2);
        let ticks = fields.map(str::parse::<u32>).sum::<Result<u32, _>>()?;
        Ok(Duration::from_secs(ticks.into()) / rustix::param::clock_ticks_per_second() as u32)
    }

    /// How many file descriptors it has open.
    pub fn descriptors(&self) -> anyhow::Result<usize> {
        Ok(std::fs::read_dir(format!("/proc/{}/fd", self.id()))?.count())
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

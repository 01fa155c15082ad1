//! A control group of the lab's own, under either version of the kernel's interface.

use std::path::{Path, PathBuf};

use anyhow::Context;

const ROOT: &str = "/sys/fs/cgroup";

/// The control group is removed when this is dropped, so end its processes first.
pub(crate) struct Cgroup(Vec<PathBuf>);

impl Cgroup {
    /// Makes a control group. Under version 1 it is made in each of `hierarchies` that is mounted, below this
    /// process's own group.
    pub(crate) fn new(hierarchies: &[&str]) -> anyhow::Result<Self> {
        let (name, root) = (format!("tandem-lab-{:x}", rand::random::<u64>()), Path::new(ROOT));
        let own = std::fs::read_to_string("/proc/self/cgroup")?;
        let parent = |hierarchy: &&str| {
            let mut lines = own.lines().filter_map(|line| line.split_once(":/"));
            let path = lines.find(|(controllers, _)| controllers.ends_with(hierarchy));
            root.join(hierarchy).join(path.map_or("", |(_, path)| path))
        };
        let parents = match root.join("cgroup.controllers").exists() {
            true => vec![root.to_owned()],
            false => hierarchies.iter().map(parent).filter(|it| it.exists()).collect(),
        };
        let this = Self(parents.iter().map(|parent| parent.join(&name)).collect());
        this.0.iter().try_for_each(std::fs::create_dir).context("cannot make a control group")?;
        Ok(this)
    }

    /// Returns the `cgroup.procs` files. A process joins the group when its id is written to each.
    pub(crate) fn procs_files(&self) -> impl Iterator<Item = PathBuf> {
        self.0.iter().map(|dir| dir.join("cgroup.procs"))
    }

    pub(crate) fn limit_memory(&self, bytes: u64) -> anyhow::Result<()> {
        let files = self
            .0
            .iter()
            .flat_map(|dir| ["memory.max", "memory.limit_in_bytes"].map(|it| dir.join(it)));
        let file = files
            .into_iter()
            .find(|file| file.exists())
            .context("memory cannot be limited here")?;
        Ok(std::fs::write(file, bytes.to_string())?)
    }
}

fn remove(dir: &Path) -> std::io::Result<()> {
    for entry in std::fs::read_dir(dir)?.flatten().filter(|entry| entry.path().is_dir()) {
        remove(&entry.path())?;
    }
    std::fs::remove_dir(dir)
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // Processes that have been killed take a moment to leave.
        for _ in 0..100 {
            self.0.retain(|dir| dir.exists() && remove(dir).is_err());
            if self.0.is_empty() {
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
    }
}

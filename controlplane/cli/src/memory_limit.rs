//! Finds out how much memory this process may use.

use std::path::Path;

/// Returns the lowest memory limit of this process's control group and of those above it, or else the
/// machine's memory.
pub(crate) fn of_this_process() -> u64 {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    limits(Path::new("/sys/fs/cgroup"), &groups).into_iter().fold(of_the_machine(), u64::min)
}

pub(crate) fn of_the_machine() -> u64 {
    let machine = rustix::system::sysinfo();
    machine.totalram.saturating_mul(machine.mem_unit.into())
}

/// `groups` has a line `ID:CONTROLLERS:PATH` for each hierarchy. That of version 2 names no controller. A
/// container may see only the end of its path, mounted as the root.
fn limits(root: &Path, groups: &str) -> Vec<u64> {
    let mut limits = Vec::new();
    for line in groups.lines() {
        let [_, controllers, path] = Vec::from_iter(line.splitn(3, ':'))[..] else { continue };
        let files: &[&str] = match controllers {
            "" => &["memory.max", "memory.high"],
            _ if controllers.split(',').any(|it| it == "memory") => &["memory.limit_in_bytes"],
            _ => continue,
        };
        for group in Path::new(path.trim_start_matches('/')).ancestors() {
            let read =
                |file| std::fs::read_to_string(root.join(controllers).join(group).join(file));
            // A group without a limit says "max".
            limits.extend(files.iter().filter_map(|it| read(it).ok()?.trim().parse::<u64>().ok()));
        }
    }
    limits
}

#[test]
fn limits_are_read_from_each_group_up_to_the_root_under_both_versions() {
    let root = tempfile::tempdir().unwrap();
    for (file, text) in [
        ("system.slice/proxy.service/memory.max", "max\n"),
        ("system.slice/proxy.service/memory.high", "300\n"),
        ("system.slice/memory.max", "200\n"),
        ("other.slice/memory.max", "1\n"),
        ("memory/memory.limit_in_bytes", "400\n"),
    ] {
        let file = root.path().join(file);
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(file, text).unwrap();
    }
    assert_eq!(limits(root.path(), "0::/system.slice/proxy.service\n"), [300, 200]);
    assert_eq!(limits(root.path(), "5:cpu:/other.slice\n4:memory:/docker/abc\n"), [400]);
}

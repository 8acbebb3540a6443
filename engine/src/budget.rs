//! How much memory the process may use.

use std::fs::read_to_string;
use std::path::Path;

use deltafin_storage::Size;
use sysinfo::System;

use crate::{EngineError, Result};

/// What is asked for, unless the machine or a cgroup has less. By default, nine tenths of what is free: a machine that
/// pages is many times slower than one with a smaller cache.
pub fn budget(asked: Option<u64>) -> Result<u64> {
    let mut system =
        System::new().map_err(|cause| EngineError::Setup(format!("can't measure free memory: {cause}")))?;
    system.refresh_memory();
    let (limit, room) =
        cgroup_room(&read_to_string("/proc/self/cgroup").unwrap_or_default(), Path::new("/sys/fs/cgroup"));
    let limit = limit.min(system.total_memory());
    // On a Mac, "available" includes what other programs are using.
    let available = if cfg!(target_os = "macos") {
        system.total_memory().saturating_sub(system.used_memory())
    } else {
        system.available_memory()
    };
    let zfs = zfs_cache(&read_to_string("/proc/spl/kstat/zfs/arcstats").unwrap_or_default());
    let free = room.min(available + zfs) / 10 * 9;
    match asked {
        Some(asked) if asked > limit => {
            tracing::warn!(
                "--memory is more than the {} that the machine or its cgroup allows; using {}",
                Size(limit),
                Size(free)
            );
            Ok(free)
        }
        asked => Ok(asked.unwrap_or(free)),
    }
}

/// What ZFS's cache would give back. Linux counts it as used.
fn zfs_cache(statistics: &str) -> u64 {
    let figure = |name: &str| {
        let line = statistics.lines().find(|line| line.split_whitespace().next() == Some(name))?;
        line.split_whitespace().last()?.parse::<u64>().ok()
    };
    figure("size").zip(figure("c_min")).map_or(0, |(size, least)| size.saturating_sub(least))
}

/// The lowest limit of the process's cgroups and their parents, and the least that one has left. The page cache counts as
/// free. sysinfo isn't asked, as it overlooks `memory.high`, past which a process crawls.
fn cgroup_room(memberships: &str, mount: &Path) -> (u64, u64) {
    let mut least = (u64::MAX, u64::MAX);
    for (controllers, group) in memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')) {
        let (root, limits, usage) = match controllers {
            "" => (mount.to_owned(), &["memory.max", "memory.high"][..], ["anon ", "shmem "]),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (mount.join("memory"), &["memory.limit_in_bytes"][..], ["total_rss ", "total_shmem "])
            }
            _ => continue,
        };
        for folder in Path::new(group.trim_start_matches('/')).ancestors().map(|group| root.join(group)) {
            let read = |name: &str| read_to_string(folder.join(name)).unwrap_or_default();
            let Some(limit) = limits.iter().filter_map(|name| read(name).trim().parse::<u64>().ok()).min() else {
                continue;
            };
            let used = read("memory.stat")
                .lines()
                .filter_map(|line| usage.iter().find_map(|name| line.strip_prefix(name)?.parse::<u64>().ok()))
                .sum();
            least = (least.0.min(limit), least.1.min(limit.saturating_sub(used)));
        }
    }
    least
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zfs_gives_back_its_cache_down_to_its_least() {
        let statistics = "9 1 0x01 147 39984\nname  type data\nc_min   4    100\ndata_size 4 7\nsize    4    900\n";
        assert_eq!([zfs_cache(statistics), zfs_cache("")], [800, 0]);
    }

    #[test]
    fn a_parents_limit_counts_and_the_page_cache_is_free() {
        let mount = tempfile::tempdir().unwrap();
        let files = [
            ("a/b/memory.max", "max\n"),
            ("a/b/memory.high", "900\n"),
            ("a/memory.max", "1000\n"),
            ("a/memory.stat", "anon 300\nfile 690\nanon_thp 200\n"),
            ("memory/c/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/memory.limit_in_bytes", "500\n"),
            ("memory/memory.stat", "rss 7\ntotal_cache 400\ntotal_rss 50\n"),
        ];
        for (name, content) in files.map(|(name, content)| (mount.path().join(name), content)) {
            std::fs::create_dir_all(name.parent().unwrap()).unwrap();
            std::fs::write(name, content).unwrap();
        }
        assert_eq!(cgroup_room("0::/a/b\n", mount.path()), (900, 700));
        assert_eq!(cgroup_room("5:cpu:/a\n4:memory:/c\n", mount.path()), (500, 450));
        assert_eq!(cgroup_room("0::/\n", mount.path()), (u64::MAX, u64::MAX));
    }
}

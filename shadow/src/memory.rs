//! How much memory this process can still have, by the machine's count and by its cgroup's.
//!
//! File cache counts as free: the kernel gives it up, and it may be these very weights.

use std::fs;
use std::path::Path;

/// The bytes that are free, and who has no more than that. Without `/proc` it is unknown.
pub fn free() -> Option<(u64, &'static str)> {
    least_free(Path::new("/"))
}

fn least_free(root: &Path) -> Option<(u64, &'static str)> {
    let machine = field(&root.join("proc/meminfo"), "MemAvailable:").map(|kib| kib << 10);
    let machine = machine.map(|free| (free, "this machine"));
    machine.into_iter().chain(cgroup_free(root).map(|free| (free, "its cgroup"))).min()
}

/// The least that our cgroup or any above it has left, in either version of cgroups.
fn cgroup_free(root: &Path) -> Option<u64> {
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    let free = memberships.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (mount, limit, used) = match controllers {
            "" => ("sys/fs/cgroup", "memory.max", ["anon", "shmem"]),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("sys/fs/cgroup/memory", "memory.limit_in_bytes", ["total_rss", "total_shmem"])
            }
            _ => return None,
        };
        let free = Path::new(group).ancestors().filter_map(|group| {
            let folder = root.join(mount).join(group);
            let limit: u64 = fs::read_to_string(folder.join(limit)).ok()?.trim().parse().ok()?;
            let used = used.iter().filter_map(|name| field(&folder.join("memory.stat"), name));
            Some(limit.saturating_sub(used.sum()))
        });
        free.min()
    });
    free.min()
}

/// The number after `name`, in a file with a name at the start of each line.
fn field(path: &Path, name: &str) -> Option<u64> {
    fs::read_to_string(path).ok()?.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|&word| word == name).and(words.next()?.parse().ok())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free(files: &[(&str, &str)]) -> Option<(u64, &'static str)> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        least_free(root.path())
    }

    const MACHINE: (&str, &str) = ("proc/meminfo", "MemTotal: 99 kB\nMemAvailable:   8 kB\n");

    #[test]
    fn the_machine_decides_without_a_limit() {
        let unlimited =
            [MACHINE, ("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.max", "max\n")];
        assert_eq!(free(&unlimited), Some((8192, "this machine")));
        assert_eq!(free(&[]), None);
    }

    #[test]
    fn a_parent_cgroup_limits_too_and_its_file_cache_is_free() {
        let files = [
            MACHINE,
            ("proc/self/cgroup", "0::/pod/sidecar\n"),
            ("sys/fs/cgroup/pod/sidecar/memory.max", "5000\n"),
            ("sys/fs/cgroup/pod/memory.max", "6000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon_thp 7\nanon 2000\nfile 3000\nshmem 100\n"),
        ];
        assert_eq!(free(&files), Some((3900, "its cgroup")));
    }

    #[test]
    fn a_version_1_container_sees_its_limit_at_the_mount() {
        let files = [
            MACHINE,
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "4096\n"),
            ("sys/fs/cgroup/memory/memory.stat", "total_rss 96\n"),
        ];
        assert_eq!(free(&files), Some((4000, "its cgroup")));
    }
}

//! What this machine has and allows, as `/proc` and `/sys` tell it.

use std::fs;
use std::io::{BufRead, BufReader};
use std::num::NonZeroUsize;
use std::path::Path;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use procfs::process::Process;
use procfs::{Current, Meminfo, ProcessCGroup};

use crate::{Bytes, Error, ErrorKind};

/// The kernel's default for `vm.max_map_count`.
pub(crate) const USUAL_MAX_MAP_COUNT: usize = 65_530;

/// The processors that this process may use.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZeroUsize::get)
}

/// The size of the processor's cache line.
pub fn cache_line() -> usize {
    number("/sys/devices/system/cpu/cpu0/cache/index0/coherency_line_size")
        .filter(|line| line.is_power_of_two())
        .unwrap_or(64)
}

/// The setting of transparent huge pages (`always`, `madvise` or `never`), if the kernel has them.
pub fn huge_page_mode() -> Option<String> {
    let modes = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").ok()?;
    Some(modes.split_once('[')?.1.split_once(']')?.0.to_owned())
}

/// The bytes of this process's anonymous memory that are in huge pages.
pub fn huge_page_bytes() -> Option<usize> {
    let totals = Process::myself().ok()?.smaps_rollup().ok()?.memory_map_rollup;
    Some(*totals.iter().next()?.extension.map.get("AnonHugePages")? as usize)
}

/// The most mappings that a process may have.
pub fn max_map_count() -> Option<usize> {
    procfs::sys::vm::max_map_count().ok().map(|count| count as usize)
}

/// The memory that this process could still take, within the machine and its cgroups.
pub fn available_memory() -> usize {
    let free = |info: Meminfo| Some((info.mem_available? + info.swap_free) as usize);
    let machine = Meminfo::current().ok().and_then(free);
    let groups = Process::myself().and_then(|process| process.cgroups()).into_iter().flatten();
    let rooms = groups.filter_map(|group| cgroup_room(Path::new("/sys/fs/cgroup"), &group));
    rooms.chain(machine).min().unwrap_or(usize::MAX)
}

/// The least room for more memory in `group` and in its ancestors.
fn cgroup_room(mount: &Path, group: &ProcessCGroup) -> Option<usize> {
    let (controller, path) = (group.controllers.join(","), &group.pathname);
    let (limit, usage, prefix) = match controller.as_str() {
        "" => ("memory.max", "memory.current", ""),
        "memory" => ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        _ => return None,
    };
    let room = |group: &Path| {
        let group = mount.join(&controller).join(group);
        // The kernel gives up cached files for the group's own memory, however lately they were read.
        let cached = |list| field(group.join("memory.stat"), &format!("{prefix}{list}_file"));
        let reclaimable: usize = ["active", "inactive"].into_iter().filter_map(cached).sum();
        let used = number(group.join(usage))?.saturating_sub(reclaimable);
        Some(number(group.join(limit))?.saturating_sub(used))
    };
    Path::new(path.trim_start_matches('/')).ancestors().filter_map(room).min()
}

/// Works out which limit made a call fail with `ENOMEM`.
pub(crate) fn exhausted_limit() -> Error {
    if let Some(limit) = reached_mapping_limit() {
        return ErrorKind::OutOfResources.error(format_args!(
            "the process has reached its limit of {limit} mappings: \
             raise it with `sysctl vm.max_map_count=1048576`"
        ));
    }
    for (resource, flag) in [(Resource::RLIMIT_AS, 'v'), (Resource::RLIMIT_DATA, 'd')] {
        if let Ok((limit, _)) = getrlimit(resource)
            && limit != RLIM_INFINITY
        {
            return ErrorKind::OutOfResources.error(format_args!(
                "addresses are limited to {}: run `ulimit -{flag} unlimited`, \
                 or reserve fewer with UVM_SPAN",
                Bytes(limit as usize)
            ));
        }
    }
    ErrorKind::OutOfHostMemory.error(match number("/proc/sys/vm/overcommit_memory") {
        Some(2) => "strict overcommit refuses it: run `sysctl vm.overcommit_memory=0`",
        _ => "the machine is out of memory",
    })
}

/// The limit on mappings, if the process is at it or within a few mappings of it.
pub(crate) fn reached_mapping_limit() -> Option<usize> {
    max_map_count().filter(|&limit| mappings().is_some_and(|mappings| mappings + 16 >= limit))
}

/// Counts this process's mappings. `procfs` would collect them all, and so large an allocation
/// needs a mapping itself.
pub(crate) fn mappings() -> Option<usize> {
    let mut maps = BufReader::new(fs::File::open("/proc/self/maps").ok()?);
    Some(std::iter::from_fn(|| maps.skip_until(b'\n').ok().filter(|&bytes| bytes > 0)).count())
}

fn number(path: impl AsRef<Path>) -> Option<usize> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The number that follows `name` on its line of a file.
fn field(path: impl AsRef<Path>, name: &str) -> Option<usize> {
    fs::read_to_string(path).ok()?.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use procfs::{FromRead, ProcessCGroups};

    use super::*;

    #[test]
    fn the_tightest_ancestor_limits_a_cgroup() {
        let mount = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| fs::write(mount.path().join(path), text).unwrap();
        fs::create_dir_all(mount.path().join("outer/inner")).unwrap();
        write("outer/memory.max", "1000\n");
        write("outer/memory.current", "700\n");
        write("outer/memory.stat", "anon 500\ninactive_file 50\nactive_file 150\n");
        write("outer/inner/memory.max", "max\n");
        write("outer/inner/memory.current", "100\n");
        let groups = ProcessCGroups::from_read(&b"0::/outer/inner\n3:cpu:/outer\n"[..]).unwrap();
        let rooms: Vec<_> = groups.0.iter().map(|group| cgroup_room(mount.path(), group)).collect();
        assert_eq!(rooms, [Some(500), None]);
    }
}

//! What this machine has and allows, as `/proc` and `/sys` tell it.

use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use crate::{Bytes, Error, ErrorKind, KIB};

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
    Some(field("/proc/self/smaps_rollup", "AnonHugePages:")? * KIB)
}

/// A userfaultfd of the caller's own, opened in a way that ordinary users are allowed to.
pub fn open_userfaultfd() -> crate::Result<userfaultfd::Uffd> {
    crate::sys::uffd::Userfault::open(true).map(crate::sys::uffd::Userfault::into_inner)
}

/// The most mappings that a process may have.
pub fn max_map_count() -> Option<usize> {
    number("/proc/sys/vm/max_map_count")
}

/// The memory that this process could still take, within the machine and its cgroups.
pub fn available_memory() -> usize {
    let meminfo = |name| field("/proc/meminfo", name).map(|kib| kib * KIB);
    let machine = meminfo("MemAvailable:").map(|free| free + meminfo("SwapFree:").unwrap_or(0));
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let rooms = groups.lines().filter_map(|line| cgroup_room(Path::new("/sys/fs/cgroup"), line));
    rooms.chain(machine).min().unwrap_or(usize::MAX)
}

/// The least room in the cgroup that a line of `/proc/self/cgroup` names, and in its ancestors.
fn cgroup_room(mount: &Path, line: &str) -> Option<usize> {
    let (controller, path) = line.split_once(':')?.1.split_once(':')?;
    let (limit, usage, cache) = match controller {
        "" => ("memory.max", "memory.current", "inactive_file"),
        "memory" => ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        _ => return None,
    };
    let room = |group: &Path| {
        let group = mount.join(controller).join(group);
        let reclaimable = field(group.join("memory.stat"), cache).unwrap_or(0);
        let used = number(group.join(usage))?.saturating_sub(reclaimable);
        Some(number(group.join(limit))?.saturating_sub(used))
    };
    Path::new(path.trim_start_matches('/')).ancestors().filter_map(room).min()
}

/// Works out which limit made a call fail with `ENOMEM`.
pub(crate) fn exhausted_limit() -> Error {
    if let Some(limit) = max_map_count().filter(|limit| mappings() + 16 >= *limit) {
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

/// Counts this process's mappings through a small buffer: a large one would need another mapping.
fn mappings() -> usize {
    use std::io::{BufRead, BufReader};
    fs::File::open("/proc/self/maps").map_or(0, |maps| BufReader::new(maps).split(b'\n').count())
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
    use super::*;

    #[test]
    fn the_tightest_ancestor_limits_a_cgroup() {
        let mount = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| fs::write(mount.path().join(path), text).unwrap();
        fs::create_dir_all(mount.path().join("outer/inner")).unwrap();
        write("outer/memory.max", "1000\n");
        write("outer/memory.current", "700\n");
        write("outer/memory.stat", "anon 500\ninactive_file 200\n");
        write("outer/inner/memory.max", "max\n");
        write("outer/inner/memory.current", "100\n");
        assert_eq!(cgroup_room(mount.path(), "0::/outer/inner"), Some(500));
        assert_eq!(cgroup_room(mount.path(), "3:cpu:/outer"), None);
    }
}

//! What the process is using.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fs, thread};

struct Counting(AtomicUsize);

#[global_allocator]
static HEAP: Counting = Counting(AtomicUsize::new(0));

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: passed on to the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Sizes are in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Usage {
    pub(crate) heap: usize,
    /// Anonymous memory and page tables.
    pub(crate) memory: usize,
    /// Memory in frames: the mappings that are kept out of forks.
    pub(crate) frames: usize,
    /// Of `frames`, what is not in huge pages.
    pub(crate) small_frames: usize,
    /// The number of mappings that are kept out of forks, as the space and the pools are.
    pub(crate) mappings: usize,
    pub(crate) descriptors: usize,
}

impl Usage {
    pub(crate) fn now() -> Self {
        let heap = HEAP.0.load(Relaxed);
        let read = |name| fs::read_to_string(format!("/proc/self/{name}")).unwrap();
        let (status, smaps) = (read("status"), read("smaps"));
        let ours = |mapping: &&str| mapping.lines().last().unwrap().contains(" dc");
        let ours: Vec<&str> = mappings(&smaps).into_iter().filter(ours).collect();
        let total = |name| ours.iter().map(|sizes| field(sizes, name) << 10).sum::<usize>();
        Self {
            heap,
            memory: (field(&status, "RssAnon:") + field(&status, "VmPTE:")) << 10,
            frames: total("Anonymous:"),
            small_frames: total("Anonymous:") - total("AnonHugePages:"),
            mappings: ours.len(),
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
        }
    }
}

/// Whether the mapping that begins at `address` has been advised against huge pages.
pub(crate) fn shuns_huge_pages(address: usize) -> bool {
    let (smaps, start) = (fs::read_to_string("/proc/self/smaps").unwrap(), format!("{address:x}-"));
    let is_it = |mapping: &str| mapping.starts_with(&start) && mapping.contains(" nh");
    mappings(&smaps).into_iter().any(is_it)
}

/// The lines of each mapping in `smaps`. The kernel writes that file a page at a time, and lists a
/// mapping again, whole, if it has merged with earlier ones meanwhile. Those are then left out.
fn mappings(smaps: &str) -> Vec<&str> {
    let hex = |text| usize::from_str_radix(text, 16).unwrap();
    let (mut listed, mut rest) = (Vec::<(usize, &str)>::new(), smaps);
    // Each mapping's addresses come first, and its flags last.
    while let Some(flags) = rest.find("VmFlags:") {
        let mapping;
        (mapping, rest) = rest.split_at(flags + rest[flags..].find('\n').unwrap() + 1);
        let (start, end) = mapping.split_once(' ').unwrap().0.split_once('-').unwrap();
        listed.truncate(listed.partition_point(|&(end, _)| end <= hex(start)));
        listed.push((hex(end), mapping));
    }
    listed.into_iter().map(|(_, mapping)| mapping).collect()
}

#[test]
fn mappings_that_merge_while_they_are_listed_count_once() {
    let [first, second, third, merged] =
        ["10-20", "20-30", "30-40", "20-50"].map(|range| format!("{range} rw-p\nVmFlags: dc\n"));
    assert_eq!(mappings(&format!("{first}{second}{third}{merged}")), [first, merged]);
}

/// The number that follows `name` at the start of a line of `text`.
pub(crate) fn field(text: &str, name: &str) -> usize {
    let line = text.lines().find_map(|line| line.strip_prefix(name)).expect(name);
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// The contents of the file `name` in `/proc` for each thread.
pub(crate) fn threads(name: &str) -> Vec<String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join(name)).ok()).collect()
}

/// Waits until `condition` holds. If it never does, the watchdog fails the test.
pub(crate) fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    println!("waiting until {what}");
    while !condition() {
        thread::sleep(Duration::from_millis(2));
    }
}

/// Waits until every thread but this one is asleep, so that each has gone as far as it can.
pub(crate) fn settle() {
    let awake = |status: &&String| !status.contains("State:\tS") && !status.contains("State:\tD");
    let mut quiet = 0;
    eventually("the other threads sleep", || {
        quiet = if threads("status").iter().filter(awake).count() == 1 { quiet + 1 } else { 0 };
        quiet == 3
    });
}

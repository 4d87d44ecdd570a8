//! Linked lists of raw pointers, which the host builds and a kernel follows unchanged.

#![allow(unsafe_code)]

use std::ptr;

use anyhow::Result;
use bytemuck::Zeroable;
use uvm_runtime::{Launch, Stream};

use super::{Demo, Outcome, items_in};

/// The nodes of one list. They lie together, in random order, and some lists span two chunks.
const LENGTH: usize = 3000;

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub(super) struct Node {
    value: u64,
    next: *const Node,
}

// SAFETY: a node is plain data. Whoever follows its pointer answers for that.
unsafe impl Send for Node {}
// SAFETY: as above.
unsafe impl Sync for Node {}

/// Folds a value into a digest that depends on the order of the values.
fn mix(digest: u64, value: u64) -> u64 {
    digest.wrapping_mul(31).wrapping_add(value)
}

/// Walks `size` bytes of lists. The kernel is given only their heads, and reaches the rest through
/// the stored pointers. The result is a checksum.
pub fn list(demo: &Demo<'_>, size: usize) -> Result<Outcome> {
    let len = items_in(size, size_of::<Node>())?;
    let mut nodes = demo.runtime.zeroed::<Node>(len)?;
    // Each head points to its list, and gets the list's digest as its value.
    let mut heads = demo.runtime.host_buffer::<Node>(len.div_ceil(LENGTH))?;
    demo.runtime.set_name(&nodes, "nodes")?;
    demo.runtime.set_name(&heads, "heads")?;

    let mut random = fastrand::Rng::with_seed(1);
    let mut expected = Vec::new();
    let first = nodes.as_mut_ptr();
    for (head, start) in heads.iter_mut().zip((0..).step_by(LENGTH)) {
        let mut path: Vec<(usize, u64)> =
            (start..len.min(start + LENGTH)).map(|index| (index, random.u64(..))).collect();
        random.shuffle(&mut path);
        expected.push(path.iter().map(|&(_, value)| value).fold(0, mix));
        // SAFETY: every index is below `len`, and nothing else uses the nodes yet.
        head.next = path.iter().rfold(ptr::null(), |next, &(index, value)| unsafe {
            first.add(index).write(Node { value, next });
            first.add(index)
        });
    }

    // SAFETY: each head leads through its own nodes to null, and they outlive the call.
    let time = demo.timed("running the kernel", || unsafe {
        match &demo.gpu {
            Some(gpu) => gpu.list(&mut heads),
            None => on_threads(&demo.stream, &mut heads),
        }
    })?;

    let digests = heads.iter().map(|head| head.value);
    let size = len * size_of::<Node>();
    let outcome = Outcome {
        result: (digests.clone().fold(0, mix) as u32).into(),
        verified: digests.eq(expected),
        size,
        bytes_processed: size,
        time,
        ..Outcome::default()
    };
    Ok(outcome.with("nodes", len))
}

/// # Safety
///
/// Each head leads through live nodes to null.
unsafe fn on_threads(stream: &Stream, heads: &mut [Node]) -> Result<()> {
    Ok(stream.scope(|s| {
        s.launch_with(Launch::named("list"), s.lend(heads).tiles(1), |_, head| {
            let head = &mut head[0];
            let mut next = head.next;
            // SAFETY: passed on to the caller.
            while let Some(node) = unsafe { next.as_ref() } {
                (head.value, next) = (mix(head.value, node.value), node.next);
            }
        });
    })?)
}

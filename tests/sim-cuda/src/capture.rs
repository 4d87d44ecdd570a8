//! Capturing a stream's kernels into a graph, and what is forbidden meanwhile.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::bus::Bus;
use crate::{Result, Status, require};

/// `CU_STREAM_CAPTURE_MODE_GLOBAL`, which is the default.
const GLOBAL: u32 = 0;

/// A kernel with its parameters.
#[derive(Clone)]
pub(crate) struct Node {
    pub(crate) name: &'static str,
    pub(crate) work: Arc<dyn Fn(&mut Bus) -> Result + Send + Sync>,
}

struct Capture {
    mode: u32,
    /// None once a forbidden call has spoilt it.
    nodes: Option<Vec<Node>>,
}

/// By the number of the stream.
static CAPTURES: Mutex<BTreeMap<u64, Capture>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// How this thread's calls interact with captures.
    pub(crate) static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

pub(crate) fn begin(stream: u64, mode: u32) -> Result {
    require(CAPTURES.lock().insert(stream, Capture { mode, nodes: Some(Vec::new()) }).is_none())
}

pub(crate) fn end(stream: u64) -> Result<Vec<Node>> {
    let capture = CAPTURES.lock().remove(&stream).ok_or(Status::CUDA_ERROR_INVALID_VALUE)?;
    capture.nodes.ok_or(Status::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
}

pub(crate) fn is_active(stream: u64) -> bool {
    CAPTURES.lock().contains_key(&stream)
}

/// Adds `node` to the capture of `stream`, or gives it back if there is none.
pub(crate) fn add(stream: u64, node: Node) -> Option<Node> {
    let mut captures = CAPTURES.lock();
    let Some(capture) = captures.get_mut(&stream) else { return Some(node) };
    capture.nodes.iter_mut().for_each(|nodes| nodes.push(node.clone()));
    None
}

/// Spoils every capture, as a wait for the whole GPU does in any mode.
pub(crate) fn check_synchronizing() -> Result {
    spoil(|_| true)
}

/// Spoils the captures that forbid this thread to ask about other work.
pub(crate) fn check_asking() -> Result {
    spoil(|capture| capture.mode == GLOBAL && MODE.get() == GLOBAL)
}

fn spoil(forbids: impl Fn(&Capture) -> bool) -> Result {
    let mut captures = CAPTURES.lock();
    let spoilt = captures.values_mut().filter(|it| forbids(it)).map(|it| it.nodes = None).count();
    if spoilt == 0 { Ok(()) } else { Err(Status::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) }
}

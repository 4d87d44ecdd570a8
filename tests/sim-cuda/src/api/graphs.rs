//! Graphs of kernels. A graph and its executable form are the same thing here.

use super::Out;
use super::streams::stream;
use crate::bus::Footprint;
use crate::capture::{self, Node};
use crate::driver::Handles;
use crate::stream::Stream;
use crate::table;

static GRAPHS: Handles<Vec<Node>> = Handles::new();

/// Queues `node` on `stream`, or adds it to that stream's capture.
pub(super) fn launch(stream: &Stream, node: Node) {
    if let Some(Node { name, work }) = capture::add(stream.id, node) {
        let footprint = Footprint::new(name, &table::lock());
        stream.run(footprint, move |bus| work(bus));
    }
}

entry_points! { Context:
    fn cuStreamBeginCapture_v2(handle: usize, mode: u32) {
        capture::begin(stream(handle)?.id, mode)
    }

    fn cuStreamEndCapture(handle: usize, graph: Out<usize>) {
        graph.set(GRAPHS.add(capture::end(stream(handle)?.id)?))
    }

    fn cuStreamIsCapturing(handle: usize, status: Out<u32>) {
        status.set(capture::is_active(stream(handle)?.id).into())
    }

    fn cuGraphInstantiateWithFlags(executable: Out<usize>, graph: usize, _flags: u64) {
        executable.set(GRAPHS.add(GRAPHS.get(graph)?))
    }

    fn cuGraphLaunch(executable: usize, handle: usize) {
        let stream = stream(handle)?;
        GRAPHS.get(executable).map(|nodes| nodes.into_iter().for_each(|node| launch(&stream, node)))
    }
}

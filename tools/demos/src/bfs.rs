//! Breadth-first search, with one launch for each level. Nothing says in advance which edges a
//! launch will read.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use anyhow::Result;
use uvm_runtime::{HostBuffer, Launch, Managed, Stream};

use super::links::Links;
use super::{Demo, Graph, Outcome};

/// The nodes of the frontier that one group takes.
pub(super) const TILE: usize = 128;
/// The level of a node that has not been reached.
const UNSEEN: u32 = u32::MAX;

/// A search that is under way.
pub(super) struct Search {
    /// How many edges from the source each node is.
    pub(super) levels: Managed<AtomicU32>,
    /// The nodes that have been reached, level by level.
    pub(super) queue: Managed<AtomicU32>,
    /// One word: the number of nodes in the queue.
    pub(super) tail: HostBuffer<'static, AtomicU64>,
    pub(super) links: Links,
}

impl Graph {
    /// A random graph that takes about `size` bytes to search.
    pub fn to_search(size: usize) -> Result<Self> {
        Self::random(size, 2 * size_of::<u32>() + size_of::<usize>())
    }
}

/// Searches `graph` from the source of its first edge. The result is the number of nodes reached.
pub fn bfs(demo: &Demo<'_>, graph: &Graph) -> Result<Outcome> {
    let (runtime, nodes, source) = (demo.runtime, graph.ids.len(), graph.edges[0][0]);
    let mut search = Search {
        levels: runtime.alloc_with(nodes, |_| UNSEEN.into())?,
        queue: runtime.zeroed(nodes)?,
        tail: runtime.host_buffer(1)?,
        links: Links::outgoing(runtime, graph)?,
    };
    runtime.set_name(&search.levels, "levels")?;
    runtime.set_name(&search.queue, "queue")?;
    runtime.set_name(&search.tail, "tail")?;
    search.levels[source as usize] = 0.into();
    (search.queue[0], search.tail[0]) = (source.into(), 1.into());

    let (mut frontier, mut iterations, mut time) = (0..1, 0, Duration::ZERO);
    while !frontier.is_empty() {
        iterations += 1;
        time += demo.timed(&format!("running level {iterations}"), || match &demo.gpu {
            // SAFETY: the frontier is in the queue, which has each node once at most.
            #[allow(unsafe_code)]
            Some(gpu) => unsafe { gpu.bfs(&mut search, frontier.clone(), iterations) },
            None => on_threads(&demo.stream, &search, frontier.clone(), iterations),
        })?;
        frontier = frontier.end..search.tail[0].load(Relaxed) as usize;
    }

    demo.announce("checking");
    let levels: Vec<u32> = search.levels.iter().map(|level| level.load(Relaxed)).collect();
    let reached = levels.iter().filter(|&&level| level != UNSEEN).count();
    let size = search.links.bytes() + 2 * size_of_val(&*levels);
    let outcome = Outcome {
        result: frontier.end.into(),
        verified: reached == frontier.end && are_distances(graph, source, &levels),
        size,
        bytes_processed: (size as f64 * reached as f64 / nodes as f64) as usize,
        time,
        ..Outcome::default()
    };
    Ok(outcome
        .with("nodes", nodes)
        .with("edges", graph.edges.len())
        .with("source", graph.ids[source as usize])
        .with("depth", iterations - 1))
}

/// Gives `level` to the unseen nodes that `frontier` of the queue leads to, and queues them.
fn on_threads(stream: &Stream, search: &Search, frontier: Range<usize>, level: u32) -> Result<()> {
    let Search { levels, queue, tail, links } = search;
    let (frontier, (targets, starts)) = (&queue[frontier], links.arrays());
    let launch = Launch::named("bfs").reads(targets).reads(starts).writes(levels).writes(queue);
    let claim = move |&node: &usize| {
        levels[node].load(Relaxed) == UNSEEN
            && levels[node].compare_exchange(UNSEEN, level, Relaxed, Relaxed).is_ok()
    };
    Ok(stream.scope(|s| {
        s.launch_with(launch, frontier.len().div_ceil(TILE), move |group, ()| {
            let own = frontier[group.index() * TILE..].iter().take(TILE);
            let found: Vec<usize> =
                own.flat_map(|node| links.of(node.load(Relaxed) as usize)).filter(claim).collect();
            let place = tail[0].fetch_add(found.len() as u64, Relaxed) as usize;
            for (slot, node) in queue[place..].iter().zip(found) {
                slot.store(node as u32, Relaxed);
            }
        });
    })?)
}

/// Whether `levels` are the distances from `source`, by the graph's own list of edges. They are if
/// every other node lies just one beyond the nearest node that leads to it.
fn are_distances(graph: &Graph, source: u32, levels: &[u32]) -> bool {
    let mut expected = vec![UNSEEN; levels.len()];
    expected[source as usize] = 0;
    for [from, to] in graph.edges.iter().map(|edge| edge.map(|node| node as usize)) {
        expected[to] = expected[to].min(levels[from].saturating_add(1));
    }
    expected == levels
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_true_distances_pass() {
        // Node 2 has a long way and a short one, and the cycle of 3 and 4 cannot be reached.
        let edges = vec![[0, 1], [1, 2], [0, 2], [2, 0], [3, 4], [4, 3], [4, 1]];
        let graph = Graph { ids: (0..5).collect(), edges };
        let choices = [0, 1, 2, 3, UNSEEN];
        for code in 0..5usize.pow(5) {
            let levels = [0, 1, 2, 3, 4].map(|node| choices[code / 5usize.pow(node) % 5]);
            assert_eq!(are_distances(&graph, 0, &levels), levels == [0, 1, 1, UNSEEN, UNSEEN]);
        }
    }
}

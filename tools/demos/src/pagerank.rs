//! PageRank, with one launch for each iteration. The host decides when the ranks have converged.

use std::mem;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use uvm_runtime::{Advice, HostBuffer, Launch, Managed, Runtime, Stream};

use super::links::Links;
use super::{Demo, Graph, Outcome};

/// The nodes that one group takes.
pub(super) const TILE: usize = 256;
pub(super) const DAMPING: f64 = 0.85;
/// The bytes of a [`Ranking`] for each node, apart from its [`Links`].
const NODE_BYTES: usize = size_of::<u64>() + 3 * size_of::<f64>();
/// The total change of the ranks in one iteration at which they count as converged.
const TOLERANCE: f64 = 1e-10;
/// Each iteration shrinks the change by [`DAMPING`] at least, so 150 are enough for any graph.
const MAX_ITERATIONS: usize = 200;
/// How many of the best nodes are reported.
const TOP: usize = 5;

/// What an iteration reads and writes.
pub(super) struct Ranking {
    pub(super) links: Links,
    /// How many edges leave each node.
    pub(super) degrees: Managed<u64>,
    pub(super) ranks: Managed<f64>,
    /// What each edge that leaves a node carries: the node's rank over its degree.
    pub(super) shares: Managed<f64>,
    /// Where an iteration puts the shares for the next one.
    pub(super) next_shares: Managed<f64>,
    /// For each tile, how much its ranks changed, and the rank of its nodes that have no edges.
    pub(super) sums: HostBuffer<'static, [f64; 2]>,
}

impl Ranking {
    /// Gives every node the same rank.
    fn new(runtime: &Runtime, graph: &Graph) -> Result<Self> {
        let (nodes, degrees) = (graph.ids.len(), graph.degrees());
        let rank = 1.0 / nodes as f64;
        let mut ranking = Self {
            links: Links::incoming(runtime, graph)?,
            degrees: runtime.alloc_from(&degrees)?,
            ranks: runtime.alloc_with(nodes, |_| rank)?,
            shares: runtime.alloc_with(nodes, |node| rank / degrees[node].max(1) as f64)?,
            next_shares: runtime.zeroed(nodes)?,
            sums: runtime.host_buffer(nodes.div_ceil(TILE))?,
        };
        let stranded = degrees.iter().filter(|&&degree| degree == 0).count();
        ranking.sums[0] = [f64::INFINITY, stranded as f64 * rank];
        runtime.set_name(&ranking.degrees, "degrees")?;
        runtime.set_name(&ranking.ranks, "ranks")?;
        runtime.set_name(&ranking.shares, "even shares")?;
        runtime.set_name(&ranking.next_shares, "odd shares")?;
        runtime.set_name(&ranking.sums, "sums")?;
        Ok(ranking)
    }

    /// How much the ranks changed in the last iteration.
    fn change(&self) -> f64 {
        self.sums.iter().map(|[change, _]| change).sum()
    }

    fn iterate(&mut self, demo: &Demo<'_>) -> Result<()> {
        let base =
            base_rank(self.sums.iter().map(|[_, stranded]| stranded).sum(), self.ranks.len());
        match &demo.gpu {
            // SAFETY: no array has been replaced by one of another length.
            #[allow(unsafe_code)]
            Some(gpu) => unsafe { gpu.pagerank(self, base) }?,
            None => self.on_threads(&demo.stream, base)?,
        }
        mem::swap(&mut self.shares, &mut self.next_shares);
        Ok(())
    }

    fn on_threads(&mut self, stream: &Stream, base: f64) -> Result<()> {
        let (links, degrees, shares) = (&self.links, &*self.degrees, &*self.shares);
        let (sources, starts) = links.arrays();
        let launch =
            Launch::named("pagerank").reads(sources).reads(starts).reads(degrees).reads(shares);
        Ok(stream.scope(|s| {
            let (mut ranks, mut next) = (s.lend(&mut self.ranks), s.lend(&mut self.next_shares));
            let mut sums = s.lend(&mut self.sums);
            let args = (ranks.tiles(TILE), next.tiles(TILE), sums.tiles(1));
            s.launch_with(launch, args, move |group, (ranks, next, sums)| {
                let (mut change, mut stranded) = (0.0, 0.0);
                for ((node, rank), share) in (group.index() * TILE..).zip(ranks).zip(next) {
                    let new = base + DAMPING * links.of(node).map(|from| shares[from]).sum::<f64>();
                    change += (new - mem::replace(rank, new)).abs();
                    // A node shares its rank among its edges, or among all nodes if it has none.
                    match degrees[node] {
                        0 => stranded += new,
                        degree => *share = new / degree as f64,
                    }
                }
                sums[0] = [change, stranded];
            });
        })?)
    }
}

impl Graph {
    /// A random graph that takes about `size` bytes to rank.
    pub fn to_rank(size: usize) -> Result<Self> {
        Self::random(size, NODE_BYTES + size_of::<usize>())
    }
}

/// Ranks the nodes of `graph`. The result is the id of the best.
pub fn pagerank(demo: &Demo<'_>, graph: &Graph) -> Result<Outcome> {
    let (nodes, mut ranking) = (graph.ids.len(), Ranking::new(demo.runtime, graph)?);
    if demo.gpu.is_some() {
        // Only the shares are read at random, which is the slowest thing to do in place.
        for shares in [&ranking.shares, &ranking.next_shares] {
            demo.runtime.advise(shares, Advice::PreferredLocation(demo.stream.device().into()))?;
        }
    }

    let (mut iterations, mut time) = (0, Duration::ZERO);
    while ranking.change() > TOLERANCE && iterations < MAX_ITERATIONS {
        iterations += 1;
        time += demo.timed(&format!("running iteration {iterations}"), || ranking.iterate(demo))?;
    }

    demo.announce("checking");
    let ranks = &*ranking.ranks;
    let mut order: Vec<usize> = (0..nodes).collect();
    order.sort_by(|&a, &b| ranks[b].total_cmp(&ranks[a]));
    let entry = |&node: &usize| json!({ "id": graph.ids[node], "rank": ranks[node] });
    let size = ranking.links.bytes() + nodes * NODE_BYTES;
    let outcome = Outcome {
        result: graph.ids[order[0]].into(),
        verified: ranking.change() <= TOLERANCE && residual(graph, ranks) <= 2.0 * TOLERANCE,
        size,
        bytes_processed: iterations * size,
        time,
        ..Outcome::default()
    };
    Ok(outcome
        .with("nodes", nodes)
        .with("edges", graph.edges.len())
        .with("iterations", iterations)
        .with("top", order.iter().take(TOP).map(entry).collect::<Value>()))
}

/// What every node gets, whatever leads to it, if the nodes without edges hold `stranded`.
fn base_rank(stranded: f64, nodes: usize) -> f64 {
    (1.0 - DAMPING + DAMPING * stranded) / nodes as f64
}

/// How far `ranks` are from solving PageRank's equation, by the graph's own list of edges.
fn residual(graph: &Graph, ranks: &[f64]) -> f64 {
    let degrees = graph.degrees();
    let stranded = ranks.iter().zip(&degrees).filter(|&(_, &degree)| degree == 0);
    let base = base_rank(stranded.map(|(rank, _)| rank).sum(), ranks.len());
    let mut gathered = vec![0.0; ranks.len()];
    for [from, to] in graph.edges.iter().map(|edge| edge.map(|node| node as usize)) {
        gathered[to] += ranks[from] / degrees[from] as f64;
    }
    gathered.iter().zip(ranks).map(|(sum, rank)| (base + DAMPING * sum - rank).abs()).sum()
}

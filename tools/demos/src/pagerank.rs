//! PageRank in safe Rust: kernels iterate, and the host decides when they have converged.

#![forbid(unsafe_code)]

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use uvm_runtime::{Launch, Managed, Runtime};

use super::{Demo, Graph, Outcome};

const TILE: usize = 1 << 12;
const DAMPING: f64 = 0.85;
/// The total change of the ranks in one iteration at which they count as converged.
const TOLERANCE: f64 = 1e-10;
/// Each iteration shrinks the change by [`DAMPING`] at least, so 150 are enough for any graph.
const MAX_ITERATIONS: usize = 200;
/// How many of the best nodes are reported.
const TOP: usize = 5;

/// A graph's edges, grouped by the node that they lead to.
struct Links {
    sources: Managed<u32>,
    /// Where each node's part of `sources` begins, and where the last one's ends.
    starts: Managed<usize>,
    /// How many edges leave each node.
    degrees: Managed<u64>,
}

impl Links {
    fn new(runtime: &Runtime, graph: &Graph) -> Result<Self> {
        let mut sources = runtime.zeroed(graph.edges.len())?;
        let mut starts = runtime.zeroed(graph.ids.len() + 1)?;
        graph.edges.iter().for_each(|&[_, to]| starts[to as usize] += 1);
        // Each entry begins as the end of its part, and comes down as the part is filled.
        (1..starts.len()).for_each(|node| starts[node] += starts[node - 1]);
        for &[from, to] in &graph.edges {
            starts[to as usize] -= 1;
            sources[starts[to as usize]] = from;
        }
        Ok(Self { sources, starts, degrees: runtime.alloc_from(&graph.degrees())? })
    }

    fn bytes(&self) -> usize {
        size_of_val(&*self.sources) + size_of_val(&*self.starts) + size_of_val(&*self.degrees)
    }
}

/// Ranks the nodes of `graph`. The result is the id of the best.
pub fn pagerank(demo: &Demo<'_>, graph: &Graph) -> Result<Outcome> {
    ensure!(
        demo.gpu.is_none(),
        "pagerank's kernels are Rust closures, which a GPU cannot run: use --device threads"
    );
    let nodes = graph.ids.len();
    let links = Links::new(demo.runtime, graph)?;
    let mut ranks = demo.runtime.alloc_with(nodes, |_| 1.0 / nodes as f64)?;
    let mut shares = demo.runtime.zeroed(nodes)?;
    let mut sums = demo.runtime.zeroed(2 * nodes.div_ceil(TILE))?;
    demo.runtime.set_name(&links.sources, "sources")?;
    demo.runtime.set_name(&links.starts, "starts")?;
    demo.runtime.set_name(&links.degrees, "degrees")?;
    demo.runtime.set_name(&ranks, "ranks")?;
    demo.runtime.set_name(&shares, "shares")?;
    demo.runtime.set_name(&sums, "sums")?;

    let (mut iterations, mut change, mut time) = (0, f64::INFINITY, Duration::ZERO);
    while change > TOLERANCE && iterations < MAX_ITERATIONS {
        iterations += 1;
        time += demo.timed(&format!("running iteration {iterations}"), || {
            change = iterate(demo, &links, &mut ranks, &mut shares, &mut sums)?;
            Ok(())
        })?;
    }

    demo.announce("checking");
    let mut order: Vec<usize> = (0..nodes).collect();
    order.sort_by(|&a, &b| ranks[b].total_cmp(&ranks[a]));
    let entry = |&node: &usize| json!({ "id": graph.ids[node], "rank": ranks[node] });
    let size = links.bytes() + 2 * size_of_val(&*ranks);
    let outcome = Outcome {
        result: graph.ids[order[0]].into(),
        verified: change <= TOLERANCE && residual(graph, &ranks) <= 2.0 * TOLERANCE,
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

/// Moves `ranks` on by one iteration, and returns how much they changed. `shares` has room for a
/// value for each node, and `sums` for two for each tile.
fn iterate(
    demo: &Demo<'_>,
    Links { sources, starts, degrees }: &Links,
    ranks: &mut [f64],
    shares: &mut [f64],
    sums: &mut [f64],
) -> Result<f64> {
    let nodes = ranks.len();
    let (stranded, changes) = sums.split_at_mut(sums.len() / 2);
    demo.stream.scope(|s| {
        let (mut ranks, mut shares) = (s.lend(ranks), s.lend(shares));
        let (mut stranded, mut changes) = (s.lend(stranded), s.lend(changes));

        // A node shares its rank among its edges, or among all nodes if it has none.
        let args = (shares.tiles(TILE), stranded.tiles(1), ranks.read(), degrees);
        s.launch_with(Launch::named("share"), args, |group, (shares, stranded, ranks, degrees)| {
            stranded[0] = 0.0;
            for (node, share) in (group.index() * TILE..).zip(shares) {
                match degrees[node] {
                    0 => stranded[0] += ranks[node],
                    degree => *share = ranks[node] / degree as f64,
                }
            }
        });

        let args = (ranks.tiles(TILE), changes.tiles(1), shares.read(), stranded.read());
        let launch = Launch::named("gather").reads(sources).reads(starts);
        s.launch_with(launch, args, move |group, (ranks, change, shares, stranded)| {
            let base = base_rank(stranded.iter().sum(), nodes);
            change[0] = 0.0;
            for (node, rank) in (group.index() * TILE..).zip(ranks) {
                let sources = sources[starts[node]..starts[node + 1]].iter();
                let new = base + DAMPING * sources.map(|&from| shares[from as usize]).sum::<f64>();
                change[0] += (new - *rank).abs();
                *rank = new;
            }
        });
    })?;
    Ok(changes.iter().sum())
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

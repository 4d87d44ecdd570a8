//! A graph's edges in managed memory, as kernels read them.

use anyhow::Result;
use uvm_runtime::{Managed, Runtime};

use super::Graph;

/// Edges grouped by one of their ends, in compressed rows. Only the constructors write them, so
/// every index in them is in bounds.
pub(super) struct Links {
    /// The other end of each edge.
    others: Managed<u32>,
    /// Where each node's part of `others` begins, and where the last one's ends.
    starts: Managed<usize>,
}

impl Links {
    /// For each node, the sources of the edges that lead to it.
    pub(super) fn incoming(runtime: &Runtime, graph: &Graph) -> Result<Self> {
        Self::new(runtime, graph, "sources", |[from, to]| [to, from])
    }

    /// For each node, the targets of the edges that leave it.
    pub(super) fn outgoing(runtime: &Runtime, graph: &Graph) -> Result<Self> {
        Self::new(runtime, graph, "targets", |edge| edge)
    }

    /// `orient` puts first the end that an edge is grouped by.
    fn new(
        runtime: &Runtime,
        graph: &Graph,
        name: &str,
        orient: impl Fn([u32; 2]) -> [u32; 2],
    ) -> Result<Self> {
        let mut links = Self {
            others: runtime.zeroed(graph.edges.len())?,
            starts: runtime.zeroed(graph.ids.len() + 1)?,
        };
        runtime.set_name(&links.others, name)?;
        runtime.set_name(&links.starts, "starts")?;
        let (others, starts) = (&mut *links.others, &mut *links.starts);
        let edges = || graph.edges.iter().copied().map(&orient);
        edges().for_each(|[node, _]| starts[node as usize] += 1);
        // Each entry begins as the end of its part, and comes down as the part is filled.
        (1..starts.len()).for_each(|node| starts[node] += starts[node - 1]);
        for [node, other] in edges() {
            starts[node as usize] -= 1;
            others[starts[node as usize]] = other;
        }
        Ok(links)
    }

    /// The other ends of the edges of `node`.
    pub(super) fn of(&self, node: usize) -> impl Iterator<Item = usize> {
        self.others[self.starts[node]..self.starts[node + 1]].iter().map(|&other| other as usize)
    }

    /// The other ends of all edges, and where each node's begin.
    pub(super) fn arrays(&self) -> (&[u32], &[usize]) {
        (&self.others, &self.starts)
    }

    pub(super) fn nodes(&self) -> usize {
        self.starts.len() - 1
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.others) + size_of_val(&*self.starts)
    }
}

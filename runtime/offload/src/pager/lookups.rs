//! Tables of which an operation reads only a few rows, wherever they may be.
//!
//! A GPU reads those over the link, so a table that is used for nothing else takes no room on it.

use uvm_runtime::{Access, Result, internal};

use super::state::{Claim, union};
use super::{Pager, Use};
use crate::habits::Reading;
use crate::{CudaStream, Segment, Step};

impl Pager {
    /// Makes `table` readable for such an operation, without moving it. Returns none if that is
    /// not possible, as on a thread device, in a CUDA graph, or if the host cannot pin it.
    pub fn look_up(
        &self,
        table: &[Segment],
        stream: Option<CudaStream>,
    ) -> Result<Option<Use<'_>>> {
        if stream.is_none() || self.is_capturing(stream) {
            return Ok(None);
        }
        let (mut state, table) = (self.state.lock(), union(table.iter()));
        state.note(&table, Reading::Sparse);
        // What comes to the device anyway is not reached in place, since unpinning stalls the GPU.
        let planned: Step = table.iter().copied().filter(|&it| state.plan.has(it)).collect();
        let brought = if state.fits(&planned) { planned } else { Step::new() };
        let others = table.iter().filter(|segment| brought.binary_search(segment).is_err());
        let others: Vec<_> = others.map(|&segment| (self.region(segment), Access::Read)).collect();
        let mut begun = self.begin(state, Claim::new(brought, false, stream), &[])?;
        if !others.is_empty() {
            let Ok(loan) = internal::lend_to_lookup(&self.device, &others) else { return Ok(None) };
            begun.in_place = Some(loan);
        }
        Ok(Some(begun))
    }
}

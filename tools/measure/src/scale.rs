//! The cases about size.

use anyhow::{Result, ensure};
use uvm_runtime::internal;
use uvm_runtime::{Location, Runtime};

use super::data::Data;
use super::migration::FEW_PAIRS;
use super::row::time;
use super::{Bench, Row, check_memory};

/// Allocating all of the addresses that this run's own data leaves.
pub(super) fn allocate_all(bench: &mut Bench) -> Result<Vec<Row>> {
    let runtime: &Runtime = bench.data.runtime();
    let bytes = runtime.addresses().end - bench.data.words.as_ptr_range().end.addr();
    let row = Row::measure("ms", "a budget of 10 ms", FEW_PAIRS, || {
        let mut all = None;
        let took = time(|| Ok(all.insert(runtime.zeroed::<u8>(bytes)?).len()))?;
        ensure!(all.is_some_and(|all| all[bytes - 1] == 0), "the last byte is not zero");
        Ok((took.as_secs_f64() * 1e3, 10.0))
    })?;
    Ok(vec![row])
}

/// The time per chunk of a prefetch to the device and faults back, with ten times the data.
pub(super) fn tenfold(bench: &mut Bench) -> Result<Vec<Row>> {
    check_memory(bench.size, 21)?;
    let size = 10 * bench.size;
    let mut large =
        Data::new(&internal::builder(bench.kind, size).warm_reserve(size).build()?, size)?;
    let per_chunk = |data: &mut Data| {
        let took = time(|| {
            data.place(Location::Device(0))
                .map(|()| data.chunks().for_each(|chunk| data.touch(chunk)))
        })?;
        anyhow::Ok(took.as_secs_f64() * 1e6 / data.chunks().len() as f64)
    };
    let row = Row::measure("us", "the same at the usual size", FEW_PAIRS, || {
        Ok((per_chunk(&mut large)?, per_chunk(&mut bench.data)?))
    })?;
    large.verify().map(|()| vec![row])
}

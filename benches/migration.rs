//! `cargo bench [-- CASE…]`: the cases of `uvm bench`, on the thread device.

use uvm_measure::{Bench, Case, DEFAULT_SIZE, Row};
use uvm_runtime::DeviceKind;

fn main() -> anyhow::Result<()> {
    // Cargo passes `--bench`, except when it only checks that this builds and starts.
    let (flags, names): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|arg| arg.starts_with('-'));
    if !flags.iter().any(|flag| flag == "--bench") {
        return Ok(());
    }
    let cases = Case::select(&names, DeviceKind::Threads)?;
    let mut bench = Bench::new(DeviceKind::Threads, DEFAULT_SIZE)?;
    println!("{}", Row::HEADING);
    for case in cases {
        bench.run(case)?.iter().for_each(|row| println!("{row}"));
    }
    Ok(())
}

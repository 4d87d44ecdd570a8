//! One kernel ends itself when it has found its answer, and another when it finds bad data.

use std::sync::OnceLock;

use uvm_runtime::{ErrorKind, Launch, MIB, Reason, Result, Runtime, Termination};

const TILE: usize = 4096;

fn main() -> Result<()> {
    let rt = Runtime::builder().thread_device(32 * MIB).build()?;
    let stream = rt.stream(0)?;
    let values = rt.alloc_with(1024 * TILE, |i| 1_000_000 - i as i32)?;
    let tile = |group: usize| &values[group * TILE..][..TILE];

    let found = OnceLock::new();
    let search = stream.scope(|s| {
        s.launch(1024, |group, ()| {
            if let Some(at) = tile(group.index()).iter().position(|&value| value == 900_000) {
                found.get_or_init(|| group.index() * TILE + at);
                group.terminate(Termination::Success);
            }
        })
    })?;
    assert_eq!((found.get(), search.reason()?), (Some(&100_000), Reason::ControlledSuccess));
    println!("found after {} of {} groups", search.groups_run()?, search.groups_total()?);

    let checked = stream.scope(|s| {
        s.launch_with(Launch::named("no negatives"), 1024, |group, ()| {
            if tile(group.index()).iter().any(|&value| value < 0) {
                group.terminate(Termination::Failure);
            }
        });
        s.launch(1, |_, ()| unreachable!("what follows a failure is skipped"));
    });
    let error = checked.expect_err("some values are negative");
    assert_eq!(error.kind(), ErrorKind::KernelFailed);
    println!("{error} ({})", error.code());

    // The failure has been reported, so the stream works again.
    stream.scope(|s| s.launch(1, |_, ()| println!("still running")))?;
    Ok(())
}

//! Keeps a counter and a small result on the host, where both sides use them without a migration.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use uvm_runtime::{MIB, Runtime};

/// Memory of the program's own. Its address and size are multiples of any cache line.
#[repr(align(256))]
struct Letters([u8; 256]);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let rt = Runtime::builder().thread_device(8 * MIB).build()?;
    let done = rt.host_buffer::<AtomicUsize>(1)?;
    let mut memory = Letters([b'\n'; 256]);
    let mut letters = rt.use_host_memory(&mut memory.0)?;

    rt.stream(0)?.scope(|s| {
        let kernel = s.launch(s.lend(&mut letters[..26]).tiles(1), |group, letter| {
            letter[0] = b'a' + group.index() as u8;
            done[0].fetch_add(1, Ordering::Relaxed);
        });
        // The host can watch while the kernel runs.
        while done[0].load(Ordering::Relaxed) < 13 && !kernel.is_finished() {
            thread::yield_now();
        }
        println!("at least half of the groups have run");
    })?;

    // A system call needs no hold.
    io::stdout().write_all(&letters[..27])?;
    assert_eq!((letters[25], rt.counters().faults, rt.counters().migrations), (b'z', 0, 0));
    Ok(())
}

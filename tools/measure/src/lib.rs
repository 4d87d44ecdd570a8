//! The benchmarks. Each case is measured in turn with its baseline, in one process, on warm pools
//! and over data that is checked afterwards, so that the result is a ratio.

#![allow(unsafe_code)]

mod data;
mod eviction;
mod gpu;
mod in_place;
mod kernels;
mod migration;
mod patterns;
mod reading;
mod rig;
mod row;
mod scale;
mod small;
mod textbook;
mod threads;

use anyhow::{Result, bail, ensure};
use uvm_runtime::internal::{self, Bytes};
use uvm_runtime::{CHUNK_SIZE, DeviceKind, GIB};

use self::data::Data;
pub use self::eviction::fewest_misses;
use self::rig::Rig;
pub use self::row::{Row, Target};

/// How much data a case uses unless told otherwise.
pub const DEFAULT_SIZE: usize = GIB;
/// With less, the smallest pool of a case would have too few chunks to mean anything.
const MIN_SIZE: usize = 32 * CHUNK_SIZE;

/// Whether a case applies to a kind of device, and what it should reach there.
#[derive(Clone, Copy, Debug)]
enum Goal {
    Absent,
    Reported,
    AtLeast(f64),
    /// The second is for two cores, where the program and the copy take each other's time.
    AtLeastByCores(f64, f64),
    AtMost(f64),
}

/// One benchmark.
#[derive(Debug)]
pub struct Case {
    /// What users call it.
    pub name: &'static str,
    threads: Goal,
    cuda: Goal,
    measure: fn(&mut Bench) -> Result<Vec<Row>>,
}

/// Every case. All but the last, which needs twenty times the size in memory, run by default.
pub const CASES: &[Case] = {
    use Goal::{Absent, AtLeast, AtLeastByCores, AtMost, Reported};
    const fn case(
        name: &'static str,
        threads: Goal,
        cuda: Goal,
        measure: fn(&mut Bench) -> Result<Vec<Row>>,
    ) -> Case {
        Case { name, threads, cuda, measure }
    }
    &[
        case("prefetch-to-device", AtLeast(0.93), AtLeast(0.97), migration::prefetch_to_device),
        case("prefetch-to-host", AtLeast(0.93), AtLeast(0.97), migration::prefetch_to_host),
        case("prefetch-scattered", AtLeast(0.85), AtLeast(0.70), migration::prefetch_scattered),
        case("fault-to-host", AtLeast(0.92), AtLeast(0.95), migration::fault_to_host),
        case("fault-to-host-write", AtLeast(0.85), AtLeast(0.90), migration::fault_to_host_write),
        case(
            "fault-and-read",
            AtLeastByCores(0.95, 0.70),
            AtLeast(0.95),
            migration::fault_and_read,
        ),
        case("fault-to-device", AtLeast(0.88), Absent, migration::fault_to_device),
        case("fault-random", AtLeast(0.40), AtLeast(0.55), migration::fault_random),
        case("fault-vs-textbook", Reported, Reported, migration::fault_vs_textbook),
        case("fault-threads", Reported, Reported, migration::fault_threads),
        case("traced", AtLeast(0.90), Reported, migration::traced),
        case("resident-kernel", AtLeast(0.92), AtLeast(0.95), kernels::resident_kernel),
        case("launch", AtMost(1.5), AtMost(1.3), kernels::launch),
        case("launch-queued", Absent, AtLeast(0.6), kernels::launch_queued),
        case("cold", Reported, Reported, migration::cold),
        case("prefetch-evicting", AtLeast(0.90), AtLeast(0.92), eviction::prefetch_evicting),
        case("oversubscribed-sweep", AtMost(1.3), AtMost(1.3), eviction::sweep),
        case("oversubscribed-hot", AtMost(1.1), Absent, eviction::hot),
        case("patterns", AtMost(1.5), AtMost(1.5), patterns::mean),
        case("oversubscribed-random", AtMost(3.0), AtMost(0.85), |bench| match bench.kind {
            DeviceKind::Cuda => in_place::random(bench),
            _ => eviction::random(bench),
        }),
        case("oversubscribed-launch", Absent, AtMost(1.15), in_place::launch),
        case("in-place-read", Absent, AtLeast(0.95), in_place::read),
        case("ping-pong", Absent, AtMost(5.0), in_place::ping_pong),
        case("small-allocations", AtMost(10.0), AtMost(10.0), small::time_taken),
        case("small-allocations-memory", AtMost(2.0), AtMost(2.0), small::memory_taken),
        case("allocate-all", AtMost(1.0), Absent, scale::allocate_all),
        case("tenfold", AtMost(1.25), AtMost(1.25), scale::tenfold),
    ]
};

impl Case {
    fn goal(&self, kind: DeviceKind) -> Goal {
        if kind == DeviceKind::Cuda { self.cuda } else { self.threads }
    }

    /// The cases called `names`, or if there are none, all that run by default on `kind`.
    pub fn select(names: &[String], kind: DeviceKind) -> Result<Vec<&'static Self>> {
        let applies = |case: &&Self| !matches!(case.goal(kind), Goal::Absent);
        if names.is_empty() {
            return Ok(CASES[..CASES.len() - 1].iter().filter(applies).collect());
        }
        let find = |name: &String| match CASES.iter().find(|case| case.name == name) {
            Some(case) if applies(&case) => Ok(case),
            Some(_) => bail!("the case {name} does not apply to a {kind} device"),
            None => {
                let known: Vec<_> = CASES.iter().map(|case| case.name).collect();
                bail!("there is no case {name:?}: choose from {}", known.join(", "))
            }
        };
        names.iter().map(find).collect()
    }
}

/// What the cases of one run share, so that its memory is touched for the first time only once.
pub struct Bench {
    kind: DeviceKind,
    size: usize,
    rig: Box<dyn Rig>,
    /// `size` bytes, on a runtime whose device holds them all.
    data: Data,
}

impl Bench {
    /// Prepares to measure a device of `kind` with `size` bytes, rounded down to whole chunks.
    pub fn new(kind: DeviceKind, size: usize) -> Result<Self> {
        ensure!(
            size >= MIN_SIZE,
            "the size must be at least {}, not {}",
            Bytes(MIN_SIZE),
            Bytes(size)
        );
        let size = size - size % CHUNK_SIZE;
        check_memory(size, 7)?;
        let data = Data::new(&internal::builder(kind, size).build()?, size)?;
        ensure!(
            data.device().capacity() == size,
            "UVM_DEVICE_MEMORY overrides the pools that the cases set: unset it"
        );
        let rig: Box<dyn Rig> = match kind {
            DeviceKind::Cuda => Box::new(gpu::Gpu::new(data.device(), size)?),
            _ => Box::new(threads::Threads::new(data.device(), size)?),
        };
        Ok(Self { kind, size, rig, data })
    }

    /// The name of the device.
    pub fn device_name(&self) -> &str {
        self.data.device().name()
    }

    /// Measures `case`. It fails if any data came out wrong or did not take the path that
    /// the case is about.
    pub fn run(&mut self, case: &Case) -> Result<Vec<Row>> {
        let started = std::time::Instant::now();
        let mut rows = (case.measure)(self)?;
        self.data.verify()?;
        let target = match case.goal(self.kind) {
            Goal::AtLeastByCores(_, ratio) if internal::machine::cores() <= 2 => {
                Some(Target::AtLeast(ratio))
            }
            Goal::AtLeast(ratio) | Goal::AtLeastByCores(ratio, _) => Some(Target::AtLeast(ratio)),
            Goal::AtMost(ratio) => Some(Target::AtMost(ratio)),
            Goal::Absent | Goal::Reported => None,
        };
        rows.iter_mut().for_each(|row| row.finish(case.name, target, started.elapsed()));
        Ok(rows)
    }
}

impl std::fmt::Debug for Bench {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Bench")
            .field("kind", &self.kind)
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}

fn check_memory(size: usize, times: usize) -> Result<()> {
    let (needed, available) = (size.saturating_mul(times), internal::machine::available_memory());
    ensure!(
        needed <= available,
        "this needs {} of memory, and {} is available: lower --size",
        Bytes(needed),
        Bytes(available)
    );
    Ok(())
}

//! Building an engine from its configuration.

use std::iter;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use crossbeam::channel::{bounded, unbounded};

use super::executor::Executor;
use super::tables::{DeviceTables, Ledger, Tables};
use super::{Engine, ahead, housekeeper};
use crate::chunk::MAX_DEVICES;
use crate::device::frames::Frames;
use crate::device::lanes::Lanes;
use crate::device::{Hardware, Place, capacity_in_chunks, cuda};
use crate::gang::Gang;
use crate::journal::Journal;
use crate::policy::{Adaptive, Advisers, Fifo, Isolated, Ranker, ReadAheadPolicy, Sequential};
use crate::space::Space;
use crate::trace::Tracer;
use crate::{
    CHUNK_SIZE, Config, DeviceConfig, DeviceInfo, DeviceKind, Eviction, Mover, Result,
    ThreadDevice, fail, machine,
};

/// More lanes than this cannot copy faster: memory is the limit.
const MAX_DEFAULT_LANES: usize = 16;
const MAX_THREADS: usize = 1024;

impl Engine {
    /// Builds an engine, after letting the environment override `config`.
    pub fn new(mut config: Config) -> Result<Arc<Self>> {
        Self::check_process()?;
        config.apply_environment()?;
        if !(1..=MAX_DEVICES).contains(&config.devices.len()) {
            fail!(
                InvalidValue,
                "a runtime needs 1 to {MAX_DEVICES} devices, not {}",
                config.devices.len()
            );
        }
        let lanes =
            thread_count("copy lanes", config.copy_lanes, machine::cores().min(MAX_DEFAULT_LANES))?;
        let space = Space::get((&config).into())?;
        let lanes = Arc::new(Gang::new("uvm-copy", lanes, || ())?);
        let (pages, mover) = space.page_table(wanted_mover(&config)?, Arc::clone(&lanes))?;
        let frames = |reserve| Frames::new(Arc::clone(&pages), Arc::clone(&lanes), reserve);

        let link = Arc::new(Lanes(Arc::clone(&lanes)));
        let on_cpu = |frames| Place { pool: Arc::new(frames), link: link.clone(), table: None };

        let (mut devices, mut places, mut pinner) = (Vec::new(), Vec::new(), None);
        for device in &config.devices {
            let (info, place) = match device {
                DeviceConfig::Threads(device) => {
                    (describe_threads(device)?, on_cpu(frames(usize::MAX)))
                }
                DeviceConfig::Cuda(device) => {
                    let (info, place, pins) = cuda::open(device)?;
                    pinner = Some(pins);
                    (info, place)
                }
            };
            devices.push(info);
            places.push(place);
        }
        // The default is enough to take back all that the devices hold without waiting for fresh pages.
        let reserve = config.warm_reserve.unwrap_or_else(|| {
            let capacity =
                devices.iter().fold(0, |sum, device| device.capacity.saturating_add(sum));
            capacity.min(machine::available_memory() / 4)
        });
        let host = pinner.into_iter().try_fold(frames(reserve / CHUNK_SIZE), Frames::pinned_by)?;
        places.insert(0, on_cpu(host));
        let hardware = Hardware { pages, places };
        let gpu = hardware.gpu().map(|(gpu, _)| gpu);

        // A custom policy alone decides what comes early.
        let (leads, begun) = config.custom_read_ahead.is_none().then(unbounded).unzip();
        let policy_failures = Arc::default();
        let advisers = advisers(&mut config, &devices, &policy_failures)?;
        let tracer = Tracer::new(&config, &devices)?;
        let device_tables = |device: &DeviceInfo| {
            let extent = (device.kind == DeviceKind::Cuda).then_some(device.extent / CHUNK_SIZE);
            DeviceTables::new(
                Ledger::new(device.capacity / CHUNK_SIZE, extent),
                config.thrash_guard.unwrap_or(true),
            )
        };
        let tables = Tables::new(
            devices.iter().map(device_tables).collect(),
            gpu,
            Journal::new(tracer.clone()),
        );
        let read_ahead = config.read_ahead.unwrap_or((16 * lanes.size()).clamp(64, 256));
        let (bell, rings) = bounded(1);
        let mut executor = Executor::new(tables, hardware, advisers, tracer, read_ahead, bell);
        executor.leads = leads;
        let executor = Arc::new(executor);
        // A GPU's link would be idle between two leads. Copy lanes must be, while chunks are mapped.
        for begun in iter::repeat_n(begun, if gpu.is_some() { 2 } else { 1 }).flatten() {
            ahead::start(Arc::downgrade(&executor), begun)?;
        }
        gpu.map(|gpu| housekeeper::start(Arc::downgrade(&executor), gpu, rings)).transpose()?;
        Ok(Arc::new(Self { space, mover, devices, policy_failures, executor }))
    }
}

fn advisers(
    config: &mut Config,
    devices: &[DeviceInfo],
    failures: &Arc<AtomicU64>,
) -> Result<Advisers> {
    let eviction = |device: &DeviceInfo| -> Result<Box<dyn Ranker>> {
        let capacity = device.capacity / CHUNK_SIZE;
        let faulting = if device.kind == DeviceKind::Threads { device.workers } else { 0 };
        Ok(match (&config.custom_eviction, config.eviction) {
            (Some(custom), _) => Box::new(Isolated::new(custom(capacity), Arc::clone(failures))?),
            (None, Eviction::Adaptive) => Box::new(Adaptive::new(capacity, faulting)),
            (None, Eviction::Fifo) => Box::new(Fifo::default()),
        })
    };
    let eviction = devices.iter().map(eviction).collect::<Result<_>>()?;
    let read_ahead: Box<dyn ReadAheadPolicy> = match config.custom_read_ahead.take() {
        Some(custom) => Box::new(Isolated::new(custom, Arc::clone(failures))?),
        None => Box::new(Sequential::default()),
    };
    Ok(Advisers::new(eviction, read_ahead))
}

fn wanted_mover(config: &Config) -> Result<Option<Mover>> {
    let gpus = config.devices.iter().filter(|device| matches!(device, DeviceConfig::Cuda(_)));
    match (gpus.count(), config.mover) {
        (0, mover) => Ok(mover),
        (1, Some(Mover::Move)) => {
            fail!(InvalidValue, "the mover `move` refuses pinned frames, so a GPU needs `mremap`")
        }
        (1, _) => Ok(Some(Mover::Mremap)),
        // All GPUs share one address space, in which an address can be backed by only one.
        _ => fail!(InvalidValue, "a runtime can have one GPU: build a runtime for each"),
    }
}

fn describe_threads(device: &ThreadDevice) -> Result<DeviceInfo> {
    let workers = thread_count("workers", device.workers, machine::cores())?;
    let cache_line = device.cache_line.unwrap_or_else(machine::cache_line);
    if !cache_line.is_power_of_two() || cache_line > CHUNK_SIZE {
        fail!(InvalidValue, "a cache line is a power of two up to 2 MiB, not {cache_line}");
    }
    Ok(DeviceInfo {
        kind: DeviceKind::Threads,
        name: format!("{workers} CPU thread{}", if workers == 1 { "" } else { "s" }),
        capacity: capacity_in_chunks(device.capacity)? * CHUNK_SIZE,
        extent: CHUNK_SIZE,
        workers,
        cache_line,
        host_atomics: true,
        context: None,
    })
}

fn thread_count(what: &str, chosen: Option<usize>, default: usize) -> Result<usize> {
    match chosen {
        Some(count) if !(1..=MAX_THREADS).contains(&count) => {
            fail!(InvalidValue, "the number of {what} must be 1 to {MAX_THREADS}, not {count}")
        }
        _ => Ok(chosen.unwrap_or(default)),
    }
}

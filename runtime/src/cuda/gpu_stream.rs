//! A stream's side of the GPU: its CUDA streams, and the record through which kernels are stopped.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use uvm::cuda::{Context, Marker, Stream as CudaStream, sys as cu};

use crate::kernel::Control;
use crate::stream::GPU_PATIENCE;
use crate::{Result, Termination};

/// `struct uvm_control`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct ControlRecord {
    terminated: u32,
    cancelled: u32,
    groups: u64,
}

/// What one stream needs on the GPU.
#[derive(Debug)]
pub(crate) struct GpuStream {
    pub(super) context: &'static Context,
    pub(super) kernels: CudaStream,
    /// A second CUDA stream, through which the host cancels a kernel that is running on the first.
    side: CudaStream,
    /// It is made for the first kernel that needs it, so that others can run on a full card.
    control: OnceLock<cu::CUdeviceptr>,
}

/// The control records of dropped streams, by their GPU's number. They are reused and never freed,
/// because freeing GPU memory waits for every running kernel.
static SPARE_CONTROLS: Mutex<BTreeMap<usize, Vec<cu::CUdeviceptr>>> = Mutex::new(BTreeMap::new());

impl GpuStream {
    pub(super) fn new(context: &'static Context) -> Result<Self> {
        let (kernels, side) = (CudaStream::new(context)?, CudaStream::new(context)?);
        Ok(Self { context, kernels, side, control: OnceLock::new() })
    }

    /// The address of the control record. A stream starts one kernel at a time, so calls do not race.
    pub(super) fn control(&self) -> Result<cu::CUdeviceptr> {
        if let Some(&control) = self.control.get() {
            return Ok(control);
        }
        let context = self.context;
        let spare = SPARE_CONTROLS.lock().get_mut(&context.ordinal()).and_then(Vec::pop);
        let mut control = spare.unwrap_or(0);
        if spare.is_none() {
            // SAFETY: the call only writes `control`.
            context.call("allocating", || unsafe {
                cu::cuMemAlloc_v2(&mut control, size_of::<ControlRecord>())
            })?;
        }
        Ok(*self.control.get_or_init(|| control))
    }

    /// Readies the control record for a kernel.
    pub(super) fn reset(&self) -> Result<()> {
        self.write(&self.kernels, 0, bytemuck::bytes_of(&ControlRecord::default()))
    }

    /// Tells `control` what a kernel that has ended left in the control record.
    pub(super) fn collect(&self, control: &Control) -> Result<()> {
        let record = self.read()?;
        control.count_groups(record.groups as usize);
        for how in [Termination::Success, Termination::Failure] {
            if record.terminated >> how as u32 & 1 == 1 {
                control.terminate(how);
            }
        }
        Ok(())
    }

    /// Writes part of the control record through `stream`, and waits for that.
    fn write(&self, stream: &CudaStream, offset: usize, bytes: &[u8]) -> Result<()> {
        assert!(offset + bytes.len() <= size_of::<ControlRecord>());
        let (to, from) = (self.control()? + offset as u64, bytes.as_ptr().cast());
        // SAFETY: it lies within the record, and the copy is over on return.
        self.context.call("signalling", || unsafe {
            cu::cuMemcpyHtoDAsync_v2(to, from, bytes.len(), stream.raw())
        })?;
        stream.synchronize("signalling")
    }

    fn read(&self) -> Result<ControlRecord> {
        let mut record = ControlRecord::default();
        let (to, from, size) =
            ((&raw mut record).cast(), self.control()?, size_of::<ControlRecord>());
        // SAFETY: both ends are a whole record, and the copy is over before this one is used.
        self.context.call("asking", || unsafe {
            cu::cuMemcpyDtoHAsync_v2(to, from, size, self.kernels.raw())
        })?;
        self.kernels.synchronize("asking how it ended").map(|()| record)
    }

    /// Waits for `marker`, and tells the kernel meanwhile if the host cancels it.
    pub(super) fn watch(&self, marker: &Marker, mut control: Option<&Control>) -> Result<()> {
        let started = Instant::now();
        loop {
            if let Some(outcome) = marker.poll("running") {
                return outcome;
            }
            if control.take_if(|control| control.is_stopped()).is_some() {
                self.write(
                    &self.side,
                    std::mem::offset_of!(ControlRecord, cancelled),
                    &1u32.to_ne_bytes(),
                )?;
            }
            if started.elapsed() < GPU_PATIENCE {
                thread::yield_now();
            } else {
                thread::sleep(Duration::from_micros(50));
            }
        }
    }
}

impl Drop for GpuStream {
    fn drop(&mut self) {
        if !uvm::forked() {
            SPARE_CONTROLS
                .lock()
                .entry(self.context.ordinal())
                .or_default()
                .extend(self.control.get());
        }
    }
}

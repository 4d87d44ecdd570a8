//! Option values that several subcommands share.

use clap::ValueEnum;
use uvm_runtime::DeviceKind;

/// The value of `--device`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub(crate) enum Device {
    /// CPU threads
    #[default]
    Threads,
    /// The first NVIDIA GPU
    Cuda,
}

impl From<Device> for DeviceKind {
    fn from(device: Device) -> Self {
        match device {
            Device::Threads => Self::Threads,
            Device::Cuda => Self::Cuda,
        }
    }
}

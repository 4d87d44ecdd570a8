//! The one error type of every `uvm` crate.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

/// The result of a call that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs. Each kind's discriminant is its value in the C interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
pub enum ErrorKind {
    /// The GPU that was asked for, or its driver, is not there.
    DeviceNotFound = -1,
    /// The machine lacks something that is needed, or forbids it.
    Unavailable = -2,
    /// A device's pool cannot hold what was asked for.
    OutOfDeviceMemory = -4,
    /// Addresses, mappings or threads ran out.
    OutOfResources = -5,
    /// The machine or the cgroup has too little memory.
    OutOfHostMemory = -6,
    /// A GPU program did not compile or load.
    BuildFailed = -11,
    /// The command did not run, because one that it depends on failed.
    Skipped = -14,
    /// An argument or a setting breaks a rule.
    InvalidValue = -30,
    /// A host pointer is missing, unexpected or misaligned.
    InvalidHostPointer = -37,
    /// The event is of the wrong kind for the call.
    InvalidEvent = -58,
    /// The call is not allowed now, or not from this thread.
    InvalidOperation = -59,
    /// A buffer's size is zero, too large or misaligned.
    InvalidBufferSize = -61,
    /// The kernel ended itself with failure.
    KernelFailed = -1108,
    /// The kernel panicked.
    KernelPanicked = -2001,
    /// The host cancelled the kernel.
    Cancelled = -2002,
    /// The device reported an error.
    DeviceError = -2003,
    /// Reading or writing a file failed.
    Io = -2004,
}

impl ErrorKind {
    /// An error of this kind.
    #[doc(hidden)]
    #[cold]
    pub fn error(self, message: impl Display) -> Error {
        Error { kind: self, message: message.to_string().into(), io: None }
    }
}

/// A failure: its [`ErrorKind`], and a message that says what was asked, why it failed and what to
/// do about it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
    io: Option<io::ErrorKind>,
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The negative value that the C interface returns for this error.
    pub fn code(&self) -> i32 {
        self.kind as i32
    }

    /// Puts what was being done in front of the message.
    #[doc(hidden)]
    #[must_use]
    #[cold]
    pub fn context(self, doing: impl Display) -> Self {
        Self { message: format!("{doing}: {}", self.message).into(), ..self }
    }

    /// The failure of a file operation.
    #[doc(hidden)]
    pub fn from_io(error: &io::Error) -> Self {
        let message: &dyn Display = match error.kind() {
            io::ErrorKind::UnexpectedEof => &"the file ends before that",
            _ => error,
        };
        Self { io: Some(error.kind()), ..ErrorKind::Io.error(message) }
    }
}

/// An [`ErrorKind::Io`] keeps the kind that the system gave it, such as a full disk.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.io.unwrap_or(io::ErrorKind::Other), error)
    }
}

/// Returns early with an [`Error`] of the named kind and a formatted message.
#[doc(hidden)]
#[macro_export]
macro_rules! fail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::ErrorKind::$kind.error(format_args!($($message)+)))
    };
}

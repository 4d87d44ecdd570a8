//! Events: how far a command has got, and how it ended.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use uvm::fail;
use uvm::gang::{HAND_OFF, spin_until};

use crate::kernel::Control;
use crate::{Error, ErrorKind, Result, worker};

/// How long a thread polls for a GPU's work before it sleeps. Polling takes no core from that work,
/// and waking from sleep would be a large part of a short kernel's time.
pub(crate) const GPU_PATIENCE: Duration = Duration::from_millis(2);

/// How far a command has got.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// It waits behind other commands.
    Queued,
    /// It is first in its stream, and its memory is being made ready.
    Submitted,
    /// It is running.
    Running,
    /// It ended well.
    Complete,
    /// It failed or was skipped.
    Failed(Error),
}

impl Status {
    /// OpenCL's value: 3, 2, 1 and 0 in the order above, and the error's code after a failure.
    pub fn code(&self) -> i32 {
        match self {
            Self::Queued => 3,
            Self::Submitted => 2,
            Self::Running => 1,
            Self::Complete => 0,
            Self::Failed(error) => error.code(),
        }
    }
}

/// Why a kernel ended. The discriminants are OpenCL's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// It ran to its end.
    Completion = 0,
    /// It ended itself with success.
    ControlledSuccess = 1,
    /// It ended itself with failure.
    ControlledFailure = 2,
    /// It panicked, was cancelled or skipped, or the device reported an error.
    Error = 3,
}

/// Follows one command. Clones follow the same one, and dropping them changes nothing.
#[derive(Clone, Debug)]
pub struct Event(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    /// The status until the command ends, and the time at which it came first in its queue.
    stage: Mutex<(Status, Instant)>,
    finished: Condvar,
    end: OnceLock<End>,
    control: Option<Control>,
    /// True for a GPU kernel and the commands behind one. Their waiters poll for [`GPU_PATIENCE`].
    eager: AtomicBool,
    attendant: OnceLock<Weak<dyn Attendant>>,
}

/// A way for whoever waits for a command to end it, instead of waiting for another thread to.
pub(super) trait Attendant: Send + Sync {
    /// Ends the command of `event` if it can, and soon. Otherwise another thread will.
    fn attend(&self, event: &Event);
}

#[derive(Debug)]
struct End {
    outcome: Result<()>,
    at: Instant,
    took: Duration,
}

impl Event {
    /// The [query](Self::query) for [`status`](Self::status).
    pub const STATUS: u32 = 0x11D3;
    /// The [query](Self::query) for [`reason`](Self::reason).
    pub const REASON: u32 = 0x41ED;

    pub(crate) fn new() -> Self {
        Self::with(None)
    }

    pub(crate) fn for_kernel(groups: usize) -> Self {
        Self::with(Some(Control::new(groups)))
    }

    fn with(control: Option<Control>) -> Self {
        let stage = Mutex::new((Status::Queued, Instant::now()));
        Self(Arc::new(Inner {
            stage,
            finished: Condvar::new(),
            end: OnceLock::new(),
            control,
            eager: AtomicBool::new(false),
            attendant: OnceLock::new(),
        }))
    }

    /// How far the command has got.
    pub fn status(&self) -> Status {
        match self.0.end.get() {
            Some(end) => end.outcome.clone().map_or_else(Status::Failed, |()| Status::Complete),
            None => self.0.stage.lock().0.clone(),
        }
    }

    /// Whether the command has ended, well or not.
    pub fn is_finished(&self) -> bool {
        self.0.end.get().is_some()
    }

    /// Waits for the command to end.
    ///
    /// # Errors
    ///
    /// Returns the command's failure. Refused inside a kernel.
    pub fn wait(&self) -> Result<()> {
        worker::refuse_inside("wait")?;
        self.wait_anywhere()
    }

    /// How long the command ran, not counting its time in the queue.
    ///
    /// A GPU kernel ends when the host sees that it has. If a program has waited at once for many
    /// kernels in a row, and then does not, that one can be seen up to 2 ms late.
    ///
    /// # Errors
    ///
    /// Fails if it has not ended.
    pub fn duration(&self) -> Result<Duration> {
        Ok(self.end()?.took)
    }

    /// The time from the end of `earlier` to the end of this command, or zero if this came first.
    ///
    /// # Errors
    ///
    /// Fails unless both have ended.
    pub fn elapsed_since(&self, earlier: &Self) -> Result<Duration> {
        Ok(self.end()?.at.saturating_duration_since(earlier.end()?.at))
    }

    /// Why the kernel ended.
    ///
    /// # Errors
    ///
    /// `InvalidEvent` if the command is not a kernel, and `InvalidOperation` if it has not ended.
    pub fn reason(&self) -> Result<Reason> {
        self.control().and_then(|_| self.reason_after(&self.end()?.outcome))
    }

    pub(crate) fn reason_after(&self, outcome: &Result<()>) -> Result<Reason> {
        let control = self.control()?;
        Ok(match outcome {
            Ok(()) if control.is_stopped_with_success() => Reason::ControlledSuccess,
            Ok(()) => Reason::Completion,
            Err(error) if error.kind() == ErrorKind::KernelFailed => Reason::ControlledFailure,
            Err(_) => Reason::Error,
        })
    }

    /// Answers one of the numbered queries, which have OpenCL's values.
    ///
    /// # Errors
    ///
    /// Fails if the number is none of them, and as [`reason`](Self::reason) does.
    pub fn query(&self, query: u32) -> Result<i32> {
        match query {
            Self::STATUS => Ok(self.status().code()),
            Self::REASON => self.reason().map(|reason| reason as i32),
            _ => fail!(InvalidValue, "{query:#x} is not an event query"),
        }
    }

    /// How many of the kernel's groups were started.
    ///
    /// # Errors
    ///
    /// As [`reason`](Self::reason).
    pub fn groups_run(&self) -> Result<usize> {
        let control = self.control()?;
        self.end().map(|_| control.groups_run())
    }

    /// How many groups the kernel's grid has.
    ///
    /// # Errors
    ///
    /// Fails if the command is not a kernel.
    pub fn groups_total(&self) -> Result<usize> {
        Ok(self.control()?.groups_total())
    }

    /// Asks the kernel to stop: no further group starts, and running ones stop at their next check.
    /// It fails as [`ErrorKind::Cancelled`], unless it had ended or ended itself already. For a GPU
    /// kernel without a control record, it is also too late once the driver has the next kernel.
    ///
    /// # Errors
    ///
    /// Fails if the command is not a kernel.
    pub fn cancel(&self) -> Result<()> {
        self.control().map(Control::cancel)
    }

    pub(crate) fn control(&self) -> Result<&Control> {
        match &self.0.control {
            Some(control) => Ok(control),
            None => fail!(InvalidEvent, "the event is not a kernel's"),
        }
    }

    fn end(&self) -> Result<&End> {
        match self.0.end.get() {
            Some(end) => Ok(end),
            None => fail!(InvalidOperation, "the command has not ended: wait for it first"),
        }
    }

    /// Says whether the command has ended by the end of `timeout`.
    pub(crate) fn ends_within(&self, timeout: Duration) -> bool {
        self.attend();
        if !spin_until(HAND_OFF, || self.is_finished()) {
            let mut stage = self.0.stage.lock();
            self.0.finished.wait_while_for(&mut stage, |_| !self.is_finished(), timeout);
        }
        self.is_finished()
    }

    /// Waits even on a stream's thread, which is safe for an event that was queued earlier.
    pub(crate) fn wait_anywhere(&self) -> Result<()> {
        self.attend();
        if !spin_until(if self.is_eager() { GPU_PATIENCE } else { HAND_OFF }, || self.is_finished())
        {
            uvm::Engine::check_process()?;
            self.0.finished.wait_while(&mut self.0.stage.lock(), |_| !self.is_finished());
        }
        self.end()?.outcome.clone()
    }

    pub(super) fn set_attendant(&self, attendant: Weak<dyn Attendant>) {
        _ = self.0.attendant.set(attendant);
    }

    pub(super) fn attend(&self) {
        // In a forked child, the attendant's lock may be held for ever.
        if let Some(attendant) = self.0.attendant.get().and_then(Weak::upgrade)
            && !self.is_finished()
            && uvm::Engine::check_process().is_ok()
        {
            attendant.attend(self);
        }
    }

    pub(crate) fn make_eager(&self) {
        self.0.eager.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_eager(&self) -> bool {
        self.0.eager.load(Ordering::Relaxed) && !self.is_finished()
    }

    /// Moves it on to `status`, unless it is further already.
    pub(crate) fn advance(&self, status: Status) {
        let mut stage = self.0.stage.lock();
        // Making memory ready is part of what a command takes.
        let since = if stage.0 == Status::Queued { Instant::now() } else { stage.1 };
        if status.code() < stage.0.code() {
            *stage = (status, since);
        }
    }

    pub(crate) fn finish(&self, outcome: Result<()>) {
        let stage = self.0.stage.lock();
        let at = Instant::now();
        _ = self.0.end.set(End { outcome, at, took: at - stage.1 });
        drop(stage);
        self.0.finished.notify_all();
    }
}

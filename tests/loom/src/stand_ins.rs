//! The least that the product's files need from the files that are not compiled here.

use crate::stream::Event;
use crate::{Plain, Result};

pub(crate) mod sys {
    pub(crate) mod spawn {
        use std::thread::JoinHandle;

        pub(crate) fn spawn(
            _name: &str,
            body: impl FnOnce() + Send + 'static,
        ) -> crate::Result<JoinHandle<()>> {
            Ok(std::thread::spawn(body))
        }
    }

    pub(crate) mod thread {
        pub(crate) fn forked() -> bool {
            false
        }

        pub(crate) fn die(why: &str) -> ! {
            panic!("{why}")
        }
    }
}

/// Dropping it writes to its memory, as reusing that would.
pub(crate) struct Allocation(pub(crate) Plain);

impl Drop for Allocation {
    fn drop(&mut self) {
        self.0.set(u32::MAX);
    }
}

pub(crate) struct Engine;
pub(crate) struct Run;

impl Engine {
    pub(crate) fn check_process() -> Result<()> {
        Ok(())
    }

    pub(crate) fn start_run(&self, _device: usize) -> Run {
        Run
    }
}

pub(crate) struct Shared {
    pub(crate) engine: Engine,
}

/// It is its own runtime too.
pub(crate) struct Device {
    pub(crate) shared: Shared,
}

impl Device {
    pub(crate) const ONLY: Self = Self { shared: Shared { engine: Engine } };

    pub(crate) fn runtime(&self) -> &Self {
        self
    }

    pub(crate) fn index(&self) -> usize {
        0
    }
}

pub(crate) mod trace {
    pub(crate) fn end_kernel(_: Option<()>, _: &super::Event, _: &crate::Result<()>) {}
}

pub(crate) mod cuda {
    use super::{Event, Result};

    /// It is brief, starts if nothing is ahead of it, and has ended by the time that anyone asks.
    pub(crate) struct GpuKernel {
        has_started: bool,
        /// Stands for ending its loan.
        ending: Box<dyn Fn() -> Result<()> + Send>,
    }

    pub(crate) struct Leader {
        pub(crate) context: &'static Context,
    }

    pub(crate) struct Context;

    impl Context {
        pub(crate) fn within(&self, work: impl FnOnce()) {
            work();
        }
    }

    #[derive(PartialEq)]
    pub(crate) enum Progress {
        Running,
        JustEnded,
        EndedUnseen,
    }

    impl GpuKernel {
        pub(crate) fn new(ending: impl Fn() -> Result<()> + Send + 'static) -> Self {
            Self { has_started: false, ending: Box::new(ending) }
        }

        pub(crate) fn start_if_ready(
            &mut self,
            _: &Event,
            ahead: Option<Leader>,
        ) -> Option<Leader> {
            self.has_started = ahead.is_none();
            self.has_started.then_some(Leader { context: &Context })
        }

        pub(crate) fn has_started(&self) -> bool {
            self.has_started
        }

        pub(crate) fn has_ended(&mut self, _: bool) -> bool {
            self.has_started
        }

        pub(crate) fn progress(&mut self) -> Progress {
            if self.has_started { Progress::JustEnded } else { Progress::Running }
        }

        pub(crate) fn execute(self, _: &Event) -> Result<()> {
            (self.ending)()
        }
    }
}

pub(crate) mod kernel {
    use std::any::Any;

    use super::{Device, Event, Result, Run};

    pub(crate) struct Launch;

    impl Launch {
        pub(crate) fn begin(&mut self, _: &Device) -> Option<()> {
            None
        }
    }

    pub(crate) struct ThreadKernel {
        pub(crate) launch: Launch,
        pub(crate) body: Box<dyn Fn() -> Result<()> + Send>,
    }

    impl ThreadKernel {
        pub(crate) fn execute(self, _: &Device, _: &mut Run, _: &Event) -> Result<()> {
            (self.body)()
        }
    }

    #[derive(Debug)]
    pub(crate) struct Control;

    impl Control {
        pub(crate) fn new(_groups: usize) -> Self {
            Self
        }

        pub(crate) fn is_stopped_with_success(&self) -> bool {
            false
        }

        pub(crate) fn groups_run(&self) -> usize {
            0
        }

        pub(crate) fn groups_total(&self) -> usize {
            0
        }

        pub(crate) fn cancel(&self) {}
    }

    /// A panic is one of loom's findings, so it goes on.
    pub(crate) fn panicked(_who: &str, payload: Box<dyn Any + Send>) -> crate::Error {
        std::panic::resume_unwind(payload)
    }
}

pub(crate) mod worker {
    use super::{Engine, Result};

    pub(crate) fn become_worker(_: &Engine, _device: usize) -> impl Sized {}

    pub(crate) fn refuse_inside(_call: &str) -> Result<()> {
        Ok(())
    }
}

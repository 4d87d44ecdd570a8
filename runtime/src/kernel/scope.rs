//! Launching kernels that borrow.
//!
//! As with `std::thread::scope`, soundness rests on the scope draining its stream before it
//! returns or unwinds, and never on a destructor.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};

use bytemuck::NoUninit;
use uvm::{Engine, fail};

use super::args::Brand;
use super::args::sealed::{Binding, Shared, View};
use super::{Args, Body, Group, Launch, Lent, Readable};
use crate::stream::{Uses, Work};
use crate::worker::refuse_inside;
use crate::{Batch, Element, ErrorKind, Event, Location, Region, Result, Status, Stream};

/// Queues commands that borrow from outside [`Stream::scope`].
///
/// Its calls return events and never fail by themselves: a command that is wrong fails in its turn,
/// and the scope returns that error.
///
#[doc = include_str!("promises.md")]
#[derive(Debug)]
pub struct Scope<'scope, 'env: 'scope> {
    stream: &'env Stream,
    /// The commands that have not been seen to complete.
    events: RefCell<Vec<Event>>,
    _scope: Brand<'scope>,
    _env: Brand<'env>,
}

impl Stream {
    /// Calls `body`, which may queue kernels that borrow, and then waits for the stream.
    ///
    /// # Errors
    ///
    /// Returns the first failure of the scope's commands, or the earlier one that made the stream
    /// skip them. The stream then works again. Refused inside a kernel.
    ///
    /// # Panics
    ///
    /// Passes on a panic of `body`, after waiting. A kernel that runs until it is told to stop is
    /// waited for too.
    pub fn scope<'env, R>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> R,
    ) -> Result<R> {
        refuse_inside("scope").and(Engine::check_process())?;
        let scope = Scope {
            stream: self,
            events: RefCell::default(),
            _scope: PhantomData,
            _env: PhantomData,
        };
        let returned = self.queue.scoped(|| panic::catch_unwind(AssertUnwindSafe(|| body(&scope))));
        let drained = self.synchronize();
        let returned = returned.unwrap_or_else(|payload| panic::resume_unwind(payload));

        // Another thread may have synchronised the stream meanwhile, and taken the failure.
        let own = scope.events.take().iter().try_for_each(Event::wait);
        match own {
            Err(error) if error.kind() != ErrorKind::Skipped => Err(error),
            _ => drained.and(own).map(|()| returned),
        }
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Hands `slice`, which may be a whole buffer, to this scope's kernels for writing.
    pub fn lend<T: Element>(&'scope self, slice: &'scope mut [T]) -> Lent<'scope, T> {
        Lent::new(slice)
    }

    /// Queues `kernel`, to be called once for each group with its share of [`args`](Args).
    ///
    /// It may also capture anything that outlives the scope. Managed memory that it reaches that
    /// way migrates just the same.
    #[track_caller]
    pub fn launch<A: Args<'scope>>(
        &'scope self,
        args: A,
        kernel: impl for<'call> Fn(&'call Group<'call>, <A::View as View>::Item<'call>)
        + Send
        + Sync
        + 'scope,
    ) -> Event {
        self.launch_with(Launch::new(), args, kernel)
    }

    /// The same, with a name or other options. The launch names the ranges of `args` by itself.
    pub fn launch_with<A: Args<'scope>>(
        &'scope self,
        mut launch: Launch,
        args: A,
        kernel: impl for<'call> Fn(&'call Group<'call>, <A::View as View>::Item<'call>)
        + Send
        + Sync
        + 'scope,
    ) -> Event {
        let mut binding = Binding::default();
        let bound = args.bind(&mut binding).and_then(|view| match binding.groups {
            Some(groups) => Ok((view, binding.grid.unwrap_or(groups.into()))),
            None => {
                fail!(InvalidValue, "no argument sets the grid: pass tiles or a number of groups")
            }
        });
        launch.ranges.append(&mut binding.ranges);
        let (body, grid): (Body<'scope>, _) = match bound {
            // SAFETY: the view came from this scope's arguments, and the group is one of its grid.
            Ok((view, grid)) => (
                Box::new(move |group| kernel(group, unsafe { view.item(group.index()) })),
                Ok(grid),
            ),
            Err(error) => (Box::new(|_| ()), Err(error)),
        };
        // SAFETY: the stream drops a command before it goes on to the next, and `Stream::scope`
        // waits for a later one before `'scope` ends.
        let body = unsafe { std::mem::transmute::<Body<'scope>, Body<'static>>(body) };
        // What it borrows cannot be freed under it.
        self.note(Ok(self.stream.submit_kernel(launch, grid, Uses::NOTHING, body)))
    }

    /// As [`Stream::prefetch`]. The region may be a [`Lent`].
    #[track_caller]
    pub fn prefetch(&self, region: impl Into<Region>, location: impl Into<Location>) -> Event {
        self.note(self.stream.prefetch(region, location))
    }

    /// As [`Stream::prefetch_batch`].
    #[track_caller]
    pub fn prefetch_batch(&self, batch: &Batch) -> Event {
        self.note(self.stream.prefetch_batch(batch))
    }

    /// Queues a discard of the chunks that lie wholly inside `lent`. They read as zero afterwards.
    /// Unlike [`Managed::discard`](crate::Managed::discard), it leaves a buffer's partial last chunk.
    pub fn discard<T: Element>(&self, lent: &mut Lent<'scope, T>) -> Event {
        // SAFETY: only this stream's commands reach the slice, and all zeros is a `T`.
        self.note(unsafe { self.stream.discard(&*lent) })
    }

    /// Queues a [copy](Stream::copy) of `from`, which is `&buffer`, `&slice[..]` or `lent.read()`,
    /// into `to`. They must be equally long.
    ///
    /// ```
    /// # let rt = uvm_runtime::Runtime::builder().thread_device(2 << 20).build()?;
    /// let (mut managed, mut ordinary) = (rt.zeroed::<u32>(3)?, [0; 3]);
    /// rt.stream(0)?.scope(|s| {
    ///     let mut managed = s.lend(&mut managed);
    ///     s.fill(&mut managed, 7);
    ///     s.copy(&mut s.lend(&mut ordinary), managed.read());
    /// })?;
    /// assert_eq!(ordinary, [7; 3]);
    /// # Ok::<(), uvm_runtime::Error>(())
    /// ```
    #[track_caller]
    pub fn copy<T: Element + Copy>(
        &self,
        to: &mut Lent<'scope, T>,
        from: impl Readable<'scope, T>,
    ) -> Event {
        self.note(match from.bind(&mut Binding::default()) {
            // SAFETY: both slices are borrowed for the scope, and only its commands reach `to`.
            Ok(Shared(from)) if from.len() == to.len() => unsafe {
                self.stream.copy(to.start(), from.as_ptr().cast(), Region::from(&*to).bytes())
            },
            Ok(Shared(from)) => Err(ErrorKind::InvalidValue.error(format_args!(
                "copy: the source has {} elements and the destination {}",
                from.len(),
                to.len()
            ))),
            Err(error) => Err(error),
        })
    }

    /// Queues a [fill](Stream::fill) of `to` with `value`, whose size is 1, 2, 4 or 8 bytes.
    #[track_caller]
    pub fn fill<T: Element + NoUninit>(&self, to: &mut Lent<'scope, T>, value: T) -> Event {
        let (bytes, pattern) = (Region::from(&*to).bytes(), bytemuck::bytes_of(&value));
        // SAFETY: only this stream's commands reach the slice, and each element becomes a `T`.
        self.note(unsafe { self.stream.fill(to.start(), bytes, pattern) })
    }

    /// As [`Stream::wait_for`].
    pub fn wait_for(&self, event: &Event) -> Event {
        self.note(Ok(self.stream.wait_for(event)))
    }

    /// As [`Stream::record`].
    pub fn record(&self) -> Event {
        self.note(Ok(self.stream.record()))
    }

    fn note(&self, queued: Result<Event>) -> Event {
        let failing = |error| {
            self.stream.submit(Event::new(), Uses::NOTHING, Work::Task(Box::new(|| Err(error))))
        };
        let event = queued.unwrap_or_else(failing);
        let mut events = self.events.borrow_mut();
        if events.len() == events.capacity() {
            events.retain(|event| event.status() != Status::Complete);
            let unfinished = events.len();
            events.reserve(unfinished);
        }
        events.push(event.clone());
        event
    }
}

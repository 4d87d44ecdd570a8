//! Copies and fills in stream order, between any kinds of memory.
//!
//! A command works in *steps*, over which each end stays in one place. For each step it keeps
//! managed memory where it is, with a hold on the host or a loan on a device, so nothing migrates
//! and nothing faults. The CPU or a GPU then does the step if it can reach both ends. If neither
//! can, the step goes through a bounce buffer.

#![allow(unsafe_code)]

mod end;

use std::mem::MaybeUninit;
use std::ops::Range;
use std::{ptr, slice};

use uvm::cuda::Context;
use uvm::{Engine, ThreadId, fail, trace};

use self::end::{End, Part};
use crate::cuda::{Copier, Operation};
use crate::stream::{Uses, Work};
use crate::{Access, Device, ErrorKind, Event, Location, MIB, Region, Result, Stream};

/// The most that one step keeps from moving.
const STEP: usize = 64 * MIB;

impl Stream {
    /// Queues a copy of `bytes` bytes. [`Scope::copy`](crate::Scope::copy) is the safe form.
    ///
    /// Each range may be managed, force-host, ordinary or CUDA memory, of any size and alignment.
    /// Managed memory is read and written wherever it is, and chunks that were never touched
    /// appear beside the other range. Work on the program's own CUDA streams is not waited for.
    ///
    /// # Errors
    ///
    /// Fails, queueing nothing, if the ranges overlap, if one is null, and if one is managed and
    /// does not lie in one allocation of this runtime.
    ///
    /// # Safety
    ///
    /// Until the event ends, `to` can be written and `from` read, and nothing else writes either or
    /// reads `to`. The runtime's own memory may be freed meanwhile, and then lasts until the end.
    #[track_caller]
    pub unsafe fn copy(&self, to: *mut u8, from: *const u8, bytes: usize) -> Result<Event> {
        let regions = [to.cast_const(), from].map(|start| region(start, bytes));
        let (to, from) = (self.end("copy to", regions[0])?, self.end("copy from", regions[1])?);
        let [a, b] = regions.map(Region::address);
        if a.abs_diff(b) < bytes {
            fail!(
                InvalidValue,
                "copy: the {bytes} bytes at {a:#x} and at {b:#x} overlap: copy through a third range"
            );
        }
        // SAFETY: passed on to the caller.
        Ok(self.transfer("copy", &regions, move |job| unsafe { job.copy(&to, &from, bytes) }))
    }

    /// Queues a fill of `bytes` bytes with copies of `pattern`, which is 1, 2, 4 or 8 bytes long.
    /// [`Scope::fill`](crate::Scope::fill) is the safe form.
    ///
    /// The range may be any that [`copy`](Self::copy) takes. Managed chunks that were never touched
    /// appear on the stream's device.
    ///
    /// # Errors
    ///
    /// As [`copy`](Self::copy), and unless `bytes` is a whole number of such patterns.
    ///
    /// # Safety
    ///
    /// As for the destination of a [`copy`](Self::copy).
    #[track_caller]
    pub unsafe fn fill(&self, to: *mut u8, bytes: usize, pattern: &[u8]) -> Result<Event> {
        let (region, length) = (region(to, bytes), pattern.len());
        if ![1, 2, 4, 8].contains(&length) {
            fail!(InvalidValue, "fill: a pattern has 1, 2, 4 or 8 bytes, not {length}");
        }
        if !bytes.is_multiple_of(length) {
            fail!(InvalidValue, "fill: size {bytes} is not a multiple of the pattern's, {length}");
        }
        let word = Operation::word(to.addr(), pattern);
        let to = self.end("fill", region)?;
        // SAFETY: passed on to the caller.
        Ok(self.transfer("fill", &[region], move |job| unsafe { job.fill(&to, word, bytes) }))
    }

    fn end(&self, doing: &str, region: Region) -> Result<End> {
        Engine::check_process()?;
        End::new(self.runtime(), region).map_err(|error| error.context(doing))
    }

    #[track_caller]
    fn transfer(
        &self,
        name: &'static str,
        regions: &[Region],
        body: impl FnOnce(&Job) -> Result<()> + Send + 'static,
    ) -> Event {
        let job = Job { device: self.device().clone(), submitter: ThreadId::current() };
        let caller = self.runtime().shared.engine.tracer().caller();
        let task = move || match caller {
            Some(caller) => trace::with_caller(caller, || body(&job)),
            None => body(&job),
        };
        let task = Box::new(move || task().map_err(|error| error.context(name)));
        self.submit(Event::new(), Uses::Only(regions.to_vec()), Work::Task(task))
    }
}

fn region(start: *const u8, bytes: usize) -> Region {
    start.expose_provenance();
    Region::new(start, bytes)
}

/// A copy or a fill, on its stream's thread.
struct Job {
    device: Device,
    /// The command fails instead of waiting for a loan that this thread has yet to end.
    submitter: ThreadId,
}

impl Job {
    /// # Safety
    ///
    /// As [`Stream::copy`].
    unsafe fn copy(&self, to: &End, from: &End, bytes: usize) -> Result<()> {
        in_steps(bytes, |step| {
            let (target, source) = (to.survey(step.clone())?, from.survey(step)?);
            let length = target.bytes().min(source.bytes());
            let beside = source.place(self).or(target.place(self));
            let beside = beside.unwrap_or(self.device.location());
            let target = target.part(self, length, beside, Access::Write)?;
            let source = source.part(self, length, beside, Access::Read)?;
            // SAFETY: passed on to the caller.
            unsafe { self.copy_step(&target, &source) }.map(|()| length)
        })
    }

    /// # Safety
    ///
    /// As [`Stream::copy`].
    unsafe fn copy_step(&self, to: &Part, from: &Part) -> Result<()> {
        let (bytes, parts) = (to.bytes, [to, from]);
        let gpu = to.exclusive_gpu().or(from.exclusive_gpu());
        match gpu {
            Some(gpu) if !parts.iter().all(|part| part.is_reached_by(gpu)) => {
                Copier::with(gpu, |copier| {
                    let bounce = copier.bounce()?;
                    // SAFETY: the buffer is this copier's, and the caller vouches for the parts.
                    (0..bytes).step_by(Copier::BOUNCE).try_for_each(|at| unsafe {
                        let length = Copier::BOUNCE.min(bytes - at);
                        let (to, from) = (to.slice(at, length), from.slice(at, length));
                        self.keep(&[&from], || {
                            copy(from.exclusive_gpu(), bounce, from.address, length)
                        })?;
                        self.keep(&[&to], || copy(to.exclusive_gpu(), to.address, bounce, length))
                    })
                })
            }
            // SAFETY: the CPU or that GPU reaches both parts, and the caller vouches for them.
            _ => self.keep(&parts, || unsafe { copy(gpu, to.address, from.address, bytes) }),
        }
    }

    /// # Safety
    ///
    /// As [`Stream::fill`].
    unsafe fn fill(&self, to: &End, word: [u8; 8], bytes: usize) -> Result<()> {
        in_steps(bytes, |step| {
            let survey = to.survey(step)?;
            let part = survey.part(self, survey.bytes(), self.device.location(), Access::Write)?;
            // SAFETY: whoever fills the part reaches it, and the caller vouches for it.
            self.keep(&[&part], || unsafe {
                perform(
                    part.exclusive_gpu(),
                    Operation::Fill { to: part.address, word, bytes: part.bytes },
                )
            })?;
            Ok(part.bytes)
        })
    }

    /// Calls `body` while the managed memory among `parts` stays where they say that it is.
    ///
    /// Holds come first, and then one loan, so that two commands never wait for each other: a loan
    /// waits for no hold. If the parts are on two devices, those are made of threads, and the second
    /// part is left to fault.
    fn keep(&self, parts: &[&Part], body: impl FnOnce() -> Result<()>) -> Result<()> {
        let managed = || parts.iter().filter_map(|part| part.managed.as_ref());
        let held = managed().filter(|managed| managed.place == Location::Host);
        let _holds: Vec<_> =
            held.map(|managed| managed.piece.hold_for(self.submitter)).collect::<Result<_>>()?;
        let _loan = match managed().map(|managed| managed.place).find(|&at| at != Location::Host) {
            Some(place @ Location::Device(device)) => {
                let lent = managed().filter(|managed| managed.place == place);
                let pieces = lent.map(|managed| (managed.piece.clone(), managed.access)).collect();
                let borrower = uvm::Borrower::WorkOf(self.submitter);
                Some(self.device.runtime().shared.engine.lend(device, pieces, borrower)?)
            }
            _ => None,
        };
        body()
    }
}

/// Offers `step` the next offsets of `bytes` until none is left. It returns how many it has done.
fn in_steps(bytes: usize, step: impl Fn(Range<usize>) -> Result<usize>) -> Result<()> {
    let mut done = 0;
    while done < bytes {
        let offsets = done..bytes.min(done + STEP);
        done += match step(offsets.clone()) {
            // The submitter may have lent the range since the step looked. A second look sees that.
            Err(error) if error.kind() == ErrorKind::InvalidOperation => step(offsets),
            outcome => outcome,
        }?;
    }
    Ok(())
}

/// Does `operation` with `gpu`, or else with the CPU.
///
/// # Safety
///
/// That processor may use its ranges.
unsafe fn perform(gpu: Option<&'static Context>, operation: Operation) -> Result<()> {
    let pointer = ptr::with_exposed_provenance_mut::<u8>;
    // SAFETY: every access lies within the ranges, which the caller vouches for.
    unsafe {
        match (gpu, operation) {
            (Some(gpu), _) => return Copier::with(gpu, |copier| copier.run(operation)),
            (None, Operation::Copy { to, from, bytes }) => {
                pointer(to).copy_from_nonoverlapping(pointer(from), bytes);
            }
            (None, Operation::Fill { to, word, bytes }) => {
                let (head, words, tail) =
                    slice::from_raw_parts_mut(pointer(to).cast::<MaybeUninit<u8>>(), bytes)
                        .align_to_mut::<MaybeUninit<u64>>();
                words.fill(MaybeUninit::new(u64::from_ne_bytes(word)));
                for byte in head.iter_mut().chain(tail) {
                    *byte = MaybeUninit::new(word[ptr::from_mut(byte).addr() % 8]);
                }
            }
        }
    }
    Ok(())
}

/// # Safety
///
/// As [`perform`].
unsafe fn copy(gpu: Option<&'static Context>, to: usize, from: usize, bytes: usize) -> Result<()> {
    // SAFETY: passed on to the caller.
    unsafe { perform(gpu, Operation::Copy { to, from, bytes }) }
}

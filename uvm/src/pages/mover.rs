//! The two ways to move a frame between its home and its chunk's address without copying it.
//!
//! Either way a move is atomic against other threads: a write lands in the frame or faults.

use std::fmt;
use std::str::FromStr;

use procfs::KernelVersion;

use crate::sys::memory::Segment;
use crate::sys::thread::die;
use crate::sys::uffd::{Short, Userfault};
use crate::sys::{self, Errno};
use crate::{CHUNK_SIZE, Chunk, Error, Result, fail};

/// How a runtime moves frames in the page table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mover {
    /// `UFFDIO_MOVE`, from Linux 6.8. It is the faster one, and it leaves pinned pages alone. It is
    /// the default from Linux 6.12.43, 6.16.2 and 6.17 on: it can crash the kernels before those.
    Move,
    /// `mremap`, for older kernels and for frames that a GPU has pinned.
    Mremap,
}

/// A run that stopped early. The first `done` chunks moved, and the others are whole and unmoved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stuck {
    pub(super) done: usize,
    pub(super) errno: Errno,
}

impl Mover {
    /// The mover that was asked for, or else the best one that works here.
    pub(super) fn choose(uffd: &Userfault, wanted: Option<Self>) -> Result<Self> {
        let is_unsafe = || KernelVersion::current().is_ok_and(can_crash_in_a_move);
        if wanted == Some(Self::Mremap) || wanted.is_none() && is_unsafe() {
            return Ok(Self::Mremap);
        }
        let probe = Segment::new(2).map_err(|e| sys::explain("probing the movers", e))?;
        let (from, to) = (probe.span().start().address(), probe.span().start().after(1).address());
        let tried = uffd.accept_moves(probe.span()).and_then(|()| {
            // SAFETY: both chunks are in `probe`, which nothing else uses.
            let mut call = |from, to, length| unsafe { uffd.move_pages(from, to, length) };
            repeat(from, to, CHUNK_SIZE, &mut call).map_err(|short| short.errno)
        });
        match (tried, wanted) {
            // The source is empty, which only a kernel that knows the call can find out.
            (Ok(()) | Err(Errno::ENOENT), _) => Ok(Self::Move),
            (Err(_), None) => Ok(Self::Mremap),
            (Err(errno), Some(_)) => fail!(
                Unavailable,
                "the mover `move` needs UFFDIO_MOVE (Linux 6.8), which fails here with {errno}: \
                 use `mremap`"
            ),
        }
    }
}

/// Whether `UFFDIO_MOVE` of a huge page that is being migrated can crash this kernel (CVE-2025-38686).
fn can_crash_in_a_move(KernelVersion { major, minor, patch }: KernelVersion) -> bool {
    matches!((major, minor, patch), (6, 8..=11 | 13..=15, _) | (6, 12, ..43) | (6, 16, ..2))
}

/// Drives `UFFDIO_MOVE`, given as `call`, until `count` chunks have moved or one is stuck.
pub(super) fn move_run(
    from: Chunk,
    to: Chunk,
    count: usize,
    mut call: impl FnMut(usize, usize, usize) -> Result<(), Short>,
) -> Result<(), Stuck> {
    let (from, to, total) = (from.address(), to.address(), count * CHUNK_SIZE);
    let mut moved = 0;
    let mut singly = count == 1;
    while moved < total {
        let end = if singly { (moved / CHUNK_SIZE + 1) * CHUNK_SIZE } else { total };
        let Err(short) = repeat(from + moved, to + moved, end - moved, &mut call) else {
            moved = end;
            continue;
        };
        moved += short.moved;
        // A call that crosses the end of a mapping is refused whole.
        if !singly && matches!(short.errno, Errno::EINVAL | Errno::ENOENT) {
            singly = true;
            continue;
        }
        // A frame of small pages can stop halfway. It must be in one place.
        let (done, torn) = (moved / CHUNK_SIZE, moved % CHUNK_SIZE);
        let start = moved - torn;
        if let Err(undo) = repeat(to + start, from + start, torn, &mut call) {
            die(format_args!("a frame at {:#x} is stuck half moved: {}", from + start, undo.errno));
        }
        return Err(Stuck { done, errno: short.errno });
    }
    Ok(())
}

/// Repeats `call` past short counts, until all `length` bytes are done or it gives a real error.
pub(super) fn repeat(
    from: usize,
    to: usize,
    length: usize,
    call: &mut impl FnMut(usize, usize, usize) -> Result<(), Short>,
) -> Result<(), Short> {
    let mut moved = 0;
    while moved < length {
        match call(from + moved, to + moved, length - moved) {
            Ok(()) => break,
            Err(Short { moved: 0, errno: Errno::EAGAIN | Errno::EINTR }) => {
                std::thread::yield_now()
            }
            Err(Short { moved: 0, errno }) => return Err(Short { moved, errno }),
            Err(short) => moved += short.moved,
        }
    }
    Ok(())
}

impl fmt::Display for Mover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Move => "move",
            Self::Mremap => "mremap",
        })
    }
}

impl FromStr for Mover {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.trim().to_ascii_lowercase().as_str() {
            "move" => Ok(Self::Move),
            "mremap" => Ok(Self::Mremap),
            _ => fail!(InvalidValue, "{name:?} is not a mover: choose move or mremap"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const PAGE: usize = CHUNK_SIZE / 4;
    const FROM: Chunk = Chunk::containing(0);
    const TO: Chunk = Chunk::containing(64 * CHUNK_SIZE);

    /// Moves three chunks of four pages with a fake kernel that `refuse` can stop at any page.
    /// Returns the outcome and the number of pages, all from the front, that ended up moved.
    fn simulate(
        mut refuse: impl FnMut(usize, usize) -> Option<Errno>,
    ) -> (Result<(), Stuck>, usize) {
        let mut present: BTreeSet<usize> = (0..12).map(|page| page * PAGE).collect();
        let outcome = move_run(FROM, TO, 3, |from, to, length| {
            for moved in (0..length).step_by(PAGE) {
                if let Some(errno) = refuse((from + moved) / PAGE, length) {
                    let errno = if moved > 0 { Errno::EAGAIN } else { errno };
                    return Err(Short { moved, errno });
                }
                assert!(present.remove(&(from + moved)) && present.insert(to + moved));
            }
            Ok(())
        });
        let moved = present.range(TO.address()..).count();
        assert!((0..moved).all(|page| present.contains(&(TO.address() + page * PAGE))));
        (outcome, moved)
    }

    #[test]
    fn kernels_that_a_move_can_crash_are_known() {
        let can_crash = |release: &str| can_crash_in_a_move(release.parse().unwrap());
        assert!(["6.8.0-45-generic", "6.12.42", "6.14.11", "6.16.1"].into_iter().all(can_crash));
        assert!(
            !["6.1.0", "6.12.43+deb13", "6.16.2", "6.17.0", "7.0.1"].into_iter().any(can_crash)
        );
    }

    #[test]
    fn every_short_count_is_resumed() {
        for errno in [Errno::EAGAIN, Errno::EINTR] {
            for stop in 0..12 {
                let mut stops = 0..3;
                let refuse = |page, _| (page == stop && stops.next().is_some()).then_some(errno);
                assert_eq!(simulate(refuse), (Ok(()), 12));
            }
        }
    }

    #[test]
    fn every_error_leaves_each_chunk_whole() {
        for errno in [Errno::EBUSY, Errno::ENOMEM, Errno::EEXIST, Errno::ENOENT, Errno::EINVAL] {
            for stop in 0..12 {
                let done = stop / 4;
                let refuse = |page, _| (page == stop).then_some(errno);
                assert_eq!(simulate(refuse), (Err(Stuck { done, errno }), done * 4));
            }
        }
    }

    #[test]
    fn a_run_across_mappings_moves_chunk_by_chunk() {
        let refuse = |_, length| (length > CHUNK_SIZE).then_some(Errno::EINVAL);
        assert_eq!(simulate(refuse), (Ok(()), 12));
    }
}

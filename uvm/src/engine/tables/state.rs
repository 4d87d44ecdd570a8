//! The state of one chunk, and the steps that lead from any state to any goal.
//!
//! [`ChunkState::step`] is the only place that knows in which order a chunk may be parked, copied
//! and mapped, so invariant 1 can be checked here alone.

use crate::chunk::MAX_DEVICES;
use crate::device::Frame;
use crate::{Access, Location, Residency};

/// The copy that sits at the chunk's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mapping {
    pub(crate) location: Location,
    pub(crate) access: Access,
}

/// What a job wants to be true of a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Goal {
    /// It has a copy at `location`. If `sole`, it has no other. If `mapped`, threads can use it.
    At { location: Location, sole: bool, mapped: bool },
    /// Its only copy is on the host, where the GPU reaches it. It is parked, unless it is `held`.
    /// `exposed` says that the job has seen to [`Step::Expose`].
    InPlace { held: bool, exposed: bool },
    /// It has no copy on this device, and has lost nothing.
    Evicted(Location),
    /// Any touch of it faults.
    Parked,
    /// It has no copy, and so reads as zero.
    Erased,
}

/// The next thing to do for a [`Goal`], to the chunk's frame at some location.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// Send the mapped frame home.
    Park,
    /// Fill a new frame from any copy, or with zeros if there is none.
    Fill,
    /// Free a parked frame.
    Free,
    /// Map the only copy, writable.
    Map,
    /// Map one of several copies, write-protected.
    Share,
    /// Lift the write protection of what is now the only copy.
    Unprotect,
    /// Have the frame's own pages at the chunk's address, writable, so that they can be pinned there.
    Expose,
    /// Pin those pages for the GPU, at that address.
    Anchor,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ChunkState {
    /// Indexed by [`Location::slot`]. All copies hold the same bytes.
    frames: [Option<Frame>; MAX_DEVICES + 1],
    residency: Residency,
    /// Set from before a frame is mapped until after it is parked, so it never misses a mapping.
    pub(crate) mapping: Option<Mapping>,
    /// The host frame that the GPU reaches at the chunk's address, even while it is parked. Whenever
    /// the chunk has a copy on the host it is in this frame, and no other chunk can have the frame.
    pub(crate) anchor: Option<Frame>,
    /// True while a job owns the chunk (invariant 6).
    pub(crate) busy: bool,
    /// The number of faults on the chunk that are being served. Prefetches and evictions wait for
    /// them.
    pub(crate) wanted: u32,
    /// True if the chunk last moved because it was evicted.
    pub(crate) evicted: bool,
    /// True if a reservation is known to keep the chunk mapped, so that runs need not look at it.
    pub(crate) reserved: bool,
}

impl ChunkState {
    pub(crate) const UNTOUCHED: Self = Self {
        frames: [None; MAX_DEVICES + 1],
        residency: Residency::NOWHERE,
        mapping: None,
        anchor: None,
        busy: false,
        wanted: 0,
        evicted: false,
        reserved: false,
    };

    /// Whether the chunk is in the state that it was allocated in.
    pub(crate) fn is_untouched(&self) -> bool {
        !self.busy && self.wanted == 0 && self.anchor.is_none() && self.residency.is_untouched()
    }

    pub(crate) fn residency(&self) -> Residency {
        self.residency
    }

    pub(crate) fn is_duplicated(&self) -> bool {
        self.residency.is_duplicated()
    }

    pub(crate) fn frame(&self, location: Location) -> Option<Frame> {
        self.frames[location.slot()]
    }

    /// The copies, starting with the host's.
    pub(crate) fn copies(&self) -> impl Iterator<Item = (Location, Frame)> {
        self.residency.locations().filter_map(|at| Some((at, self.frame(at)?)))
    }

    pub(crate) fn mapped_at(&self) -> Option<Location> {
        self.mapping.map(|mapping| mapping.location)
    }

    /// Whether a thread's `access` would succeed now.
    pub(crate) fn allows(&self, access: Access) -> bool {
        !self.busy && self.mapping.is_some_and(|mapping| mapping.access >= access)
    }

    /// What work on the GPU at `location` could do with the chunk now.
    pub(crate) fn ready_for(&self, location: Location) -> Option<Access> {
        let access = if self.is_duplicated() { Access::Read } else { Access::Write };
        self.frame(location).filter(|_| !self.busy).map(|_| access)
    }

    /// Whether a GPU could use the chunk in place now, and a thread could not.
    pub(crate) fn is_ready_in_place(&self) -> bool {
        self.is_anchored_and_idle() && self.mapping.is_none()
    }

    /// Whether parking it, which need not wait, is all that [that](Self::is_ready_in_place) lacks.
    pub(crate) fn is_only_mapped(&self) -> bool {
        self.is_anchored_and_idle() && self.mapping.is_some() && self.wanted == 0
    }

    fn is_anchored_and_idle(&self) -> bool {
        self.anchor.is_some() && !self.busy && self.residency.only() == Some(Location::Host)
    }

    /// Records that `frame` has been filled. Invariant 1: nothing could write meanwhile.
    pub(crate) fn add_copy(&mut self, location: Location, frame: Frame) {
        assert!(self.mapping.is_none(), "a mapped chunk was copied");
        assert!(self.frames[location.slot()].replace(frame).is_none(), "a frame was leaked");
        self.residency = self.residency.with(location, true);
    }

    #[must_use]
    pub(crate) fn remove_copy(&mut self, location: Location) -> Frame {
        assert!(self.mapped_at() != Some(location), "a mapped frame was freed");
        self.residency = self.residency.with(location, false);
        self.frames[location.slot()].take().expect("the chunk has a copy there")
    }

    /// The next step towards `goal`, or none if the goal has been reached.
    #[must_use]
    pub(crate) fn step(&self, goal: Goal) -> Option<(Step, Location)> {
        let park = self.mapped_at().map(|at| (Step::Park, at));
        let fill = |at| park.or(Some((Step::Fill, at)));
        let free = |at| park.filter(|&(_, mapped)| mapped == at).or(Some((Step::Free, at)));
        match goal {
            Goal::Parked => park,
            Goal::Erased => self.residency.locations().next().and_then(free),
            Goal::Evicted(device) if self.frame(device).is_none() => None,
            Goal::Evicted(device) if self.is_duplicated() => free(device),
            Goal::Evicted(_) => fill(Location::Host),
            Goal::At { location, .. } if self.frame(location).is_none() => fill(location),
            Goal::At { location, sole: true, .. } if self.is_duplicated() => {
                self.residency.locations().find(|&other| other != location).and_then(free)
            }
            Goal::InPlace { held, exposed } => {
                let (location, anchored) = (Location::Host, self.anchor.is_some());
                let protected = self.mapping.is_some_and(|mapping| mapping.access == Access::Read);
                self.step(Goal::At { location, sole: true, mapped: held && protected }).or(
                    match (held, exposed, anchored) {
                        (false, _, true) => park,
                        (false, false, false) => park.or(Some((Step::Expose, location))),
                        (true, false, _) => Some((Step::Expose, location)),
                        (_, true, false) => Some((Step::Anchor, location)),
                        (true, true, true) => None,
                    },
                )
            }
            Goal::At { mapped: false, .. } => None,
            Goal::At { location, .. } => match (self.mapping, self.is_duplicated()) {
                (None, false) => Some((Step::Map, location)),
                (None, true) => Some((Step::Share, location)),
                (Some(Mapping { access: Access::Read, .. }), false) => {
                    Some((Step::Unprotect, location))
                }
                (Some(_), _) => None,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Chunk;
    use crate::Location::{Device, Host};

    const PLACES: [Location; 3] = [Host, Device(0), Device(1)];

    /// Every state that three locations allow.
    fn states() -> impl Iterator<Item = ChunkState> {
        (0..8).flat_map(|copies: usize| {
            let mut state = ChunkState::UNTOUCHED;
            let places = PLACES.into_iter().filter(move |at| copies >> at.slot() & 1 == 1);
            places.clone().for_each(|at| state.add_copy(at, frame(at)));
            let accesses = [Access::Read, Access::Write];
            let accesses = accesses.into_iter().take(if state.is_duplicated() { 1 } else { 2 });
            let mappings = accesses.flat_map(move |access| {
                places.clone().map(move |location| Some(Mapping { location, access }))
            });
            mappings.chain([None]).map(move |mapping| ChunkState { mapping, ..state.clone() })
        })
    }

    fn frame(location: Location) -> Frame {
        Frame::at(Chunk::containing(1 << 30).after(location.slot()))
    }

    /// Takes steps until `goal` is reached, and checks invariant 1 after each.
    fn reach(mut state: ChunkState, mut goal: Goal) -> ChunkState {
        for _ in 0..9 {
            let Some((step, location)) = state.step(goal) else { return state };
            match step {
                Step::Park => assert_eq!(state.mapping.take().unwrap().location, location),
                Step::Fill => state.add_copy(location, frame(location)),
                Step::Free => _ = state.remove_copy(location),
                Step::Share => state.mapping = Some(Mapping { location, access: Access::Read }),
                Step::Anchor => {
                    assert!(state.allows(Access::Write), "pinning it would fault");
                    state.anchor = state.frame(location);
                }
                Step::Map | Step::Unprotect | Step::Expose => {
                    if let (Step::Expose, Goal::InPlace { exposed, .. }) = (step, &mut goal) {
                        *exposed = true;
                    }
                    state.mapping = Some(Mapping { location, access: Access::Write })
                }
            }
            assert!(!(state.is_duplicated() && state.allows(Access::Write)));
            assert!(goal == Goal::Erased || !state.residency.is_untouched(), "the bytes were lost");
        }
        panic!("{goal:?} is never reached");
    }

    #[test]
    fn every_state_reaches_every_location_without_losing_its_bytes() {
        for (state, location) in states().flat_map(|state| PLACES.map(|at| (state.clone(), at))) {
            for (sole, mapped) in [(false, false), (false, true), (true, false), (true, true)] {
                let after = reach(state.clone(), Goal::At { location, sole, mapped });
                let kept = if sole { Residency::NOWHERE } else { state.residency };
                assert_eq!(after.residency, kept.with(location, true));
                assert!(!mapped || after.allows(if sole { Access::Write } else { Access::Read }));
            }
        }
    }

    #[test]
    fn every_state_can_be_reached_in_place_and_a_held_chunk_stays_mapped() {
        for state in states() {
            assert!(
                reach(state.clone(), Goal::InPlace { held: false, exposed: false })
                    .is_ready_in_place()
            );
            let held = reach(state, Goal::InPlace { held: true, exposed: false });
            assert!(held.allows(Access::Write) && held.anchor == held.frame(Host));
        }
    }

    #[test]
    fn an_eviction_copies_only_a_sole_copy() {
        for state in states().filter(|state| state.frame(Device(0)).is_some()) {
            let others = state.residency.with(Device(0), false);
            let expected = if others.is_untouched() { others.with(Host, true) } else { others };
            assert_eq!(reach(state, Goal::Evicted(Device(0))).residency, expected);
        }
    }

    #[test]
    fn parking_keeps_every_copy_and_erasing_keeps_none() {
        for state in states() {
            let parked = ChunkState { mapping: None, ..state.clone() };
            assert_eq!(reach(state.clone(), Goal::Parked), parked);
            assert_eq!(reach(state, Goal::Erased), ChunkState::UNTOUCHED);
        }
    }
}

//! What a program can say about a range of memory, and learn about it.

use std::ops::Range;

use rangemap::RangeMap;

use crate::chunk::MAX_DEVICES;
use crate::{CHUNK_SIZE, Chunk, Location, Span};

/// A hint about how a range will be used. Advice changes speed, never contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Advice {
    /// Reads and prefetches make copies instead of moving the data, and a write leaves one copy.
    /// Overrides the other advice.
    ReadMostly,
    /// Withdraws [`Advice::ReadMostly`], and leaves one copy.
    UnsetReadMostly,
    /// Data at this location is evicted last, and other devices reach it there if they can.
    PreferredLocation(Location),
    /// Withdraws [`Advice::PreferredLocation`].
    UnsetPreferredLocation,
    /// This device reaches the range wherever it is, if it can.
    AccessedBy(usize),
    /// Withdraws [`Advice::AccessedBy`].
    UnsetAccessedBy(usize),
    /// The host reaches the range wherever it is, if it can: on a thread device, but not on a GPU.
    AccessedByHost,
    /// Withdraws [`Advice::AccessedByHost`].
    UnsetAccessedByHost,
}

impl Advice {
    /// [`AccessedBy`](Self::AccessedBy) or [`AccessedByHost`](Self::AccessedByHost).
    pub fn accessed_by(location: Location) -> Self {
        location.device().map_or(Self::AccessedByHost, Self::AccessedBy)
    }

    /// The advice that withdraws [`accessed_by`](Self::accessed_by).
    pub fn unset_accessed_by(location: Location) -> Self {
        location.device().map_or(Self::UnsetAccessedByHost, Self::UnsetAccessedBy)
    }
}

/// The locations that have a copy of a chunk. A chunk that was never touched has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Residency(Locations);

impl Residency {
    pub(crate) const NOWHERE: Self = Self(Locations(0));

    /// Whether no location has the chunk, so that it reads as zero.
    pub fn is_untouched(self) -> bool {
        self.0 == Locations::default()
    }

    /// Whether `location` has a copy.
    pub fn contains(self, location: Location) -> bool {
        location.device().is_none_or(|device| device < MAX_DEVICES)
            && self.0.with(location, true) == self.0
    }

    /// The location of the only copy, if there is exactly one.
    pub fn only(self) -> Option<Location> {
        self.locations().next().filter(|_| self.0.0.is_power_of_two())
    }

    /// Every location that has a copy, the host first.
    pub fn locations(self) -> impl Iterator<Item = Location> {
        self.0.iter()
    }

    pub(crate) fn is_duplicated(self) -> bool {
        self.0.0.count_ones() > 1
    }

    pub(crate) fn with(self, location: Location, present: bool) -> Self {
        Self(self.0.with(location, present))
    }
}

/// What is known about a range. Each piece of advice is reported only if every chunk has it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RangeInfo {
    /// Whether the range is force-host memory.
    pub force_host: bool,
    /// Whether the range is advised read-mostly.
    pub read_mostly: bool,
    /// The range's preferred location.
    pub preferred_location: Option<Location>,
    /// The devices that were advised to reach the range in place.
    pub accessed_by: Vec<usize>,
    /// Whether the host was advised to reach the range in place.
    pub accessed_by_host: bool,
    /// The bytes of its chunks that a GPU has reached on the host, and that are still there for it.
    pub bytes_in_place: usize,
    /// Where the range was last asked to be prefetched, whether or not it went.
    pub last_prefetch: Option<Location>,
    /// Where each chunk of the range is now.
    pub chunks: Vec<Residency>,
}

impl RangeInfo {
    /// The bytes of the range's chunks that have a copy at `location`.
    pub fn bytes_at(&self, location: Location) -> usize {
        self.chunks.iter().filter(|chunk| chunk.contains(location)).count() * CHUNK_SIZE
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Locations(u16);

impl Locations {
    fn with(self, location: Location, present: bool) -> Self {
        let bit = 1 << location.slot();
        Self(if present { self.0 | bit } else { self.0 & !bit })
    }

    fn iter(self) -> impl Iterator<Item = Location> {
        let rests = std::iter::successors(Some(self.0), |rest| Some(rest & rest.wrapping_sub(1)));
        rests
            .take_while(|&rest| rest != 0)
            .map(|rest| Location::from_slot(rest.trailing_zeros() as usize))
    }
}

/// Everything that has been said about a chunk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Hints {
    pub(crate) read_mostly: bool,
    pub(crate) last_prefetch: Option<Location>,
    preferred: Option<Location>,
    accessed_by: Locations,
}

impl Hints {
    pub(crate) fn apply(&mut self, advice: Advice) {
        let accessed = |device, present| self.accessed_by.with(Location::Device(device), present);
        match advice {
            Advice::ReadMostly => self.read_mostly = true,
            Advice::UnsetReadMostly => self.read_mostly = false,
            Advice::PreferredLocation(location) => self.preferred = Some(location),
            Advice::UnsetPreferredLocation => self.preferred = None,
            Advice::AccessedBy(device) => self.accessed_by = accessed(device, true),
            Advice::UnsetAccessedBy(device) => self.accessed_by = accessed(device, false),
            Advice::AccessedByHost => {
                self.accessed_by = self.accessed_by.with(Location::Host, true)
            }
            Advice::UnsetAccessedByHost => {
                self.accessed_by = self.accessed_by.with(Location::Host, false)
            }
        }
    }

    /// The preferred location, unless read-mostly overrides it.
    pub(crate) fn preferred(self) -> Option<Location> {
        self.preferred.filter(|_| !self.read_mostly)
    }

    /// Whether `toucher` should use a chunk that is at `place` there, instead of migrating it.
    pub(crate) fn leaves_in_place(self, toucher: Location, place: Location) -> bool {
        let preferred = self.preferred == Some(place) && toucher != Location::Host;
        let advised = preferred || self.accessed_by.iter().any(|l| l == toucher);
        advised && !self.read_mostly && toucher != place
    }

    /// Whether [that](Self::leaves_in_place) can be so for anyone.
    pub(crate) fn may_leave_in_place(self) -> bool {
        self.preferred.is_some() || self.accessed_by != Locations::default()
    }

    fn common(self, other: Self) -> Self {
        Self {
            read_mostly: self.read_mostly && other.read_mostly,
            last_prefetch: self.last_prefetch.filter(|_| self.last_prefetch == other.last_prefetch),
            preferred: self.preferred.filter(|_| self.preferred == other.preferred),
            accessed_by: Locations(self.accessed_by.0 & other.accessed_by.0),
        }
    }
}

/// The hints of every chunk, kept by range so that advising terabytes costs nothing.
#[derive(Debug, Default)]
pub(crate) struct HintMap(RangeMap<Chunk, Hints>);

impl HintMap {
    pub(crate) fn get(&self, chunk: Chunk) -> Hints {
        self.0.get(&chunk).copied().unwrap_or_default()
    }

    /// Whether some chunk of `span` has been given hints that `test` accepts.
    pub(crate) fn any(&self, span: Span, test: impl Fn(Hints) -> bool) -> bool {
        self.0.overlapping(span.range()).any(|(_, &hints)| test(hints))
    }

    pub(crate) fn update(&mut self, span: Span, change: impl Fn(&mut Hints)) {
        for (range, mut hints) in self.pieces(span) {
            change(&mut hints);
            self.0.insert(range, hints);
        }
    }

    pub(crate) fn clear(&mut self, span: Span) {
        self.0.remove(span.range());
    }

    pub(crate) fn describe(&self, span: Span, chunks: Vec<Residency>) -> RangeInfo {
        let hints = self.pieces(span).into_iter().map(|(_, hints)| hints);
        let hints = hints.reduce(Hints::common).unwrap_or_default();
        RangeInfo {
            force_host: false,
            read_mostly: hints.read_mostly,
            preferred_location: hints.preferred,
            accessed_by: hints.accessed_by.iter().filter_map(Location::device).collect(),
            accessed_by_host: hints.accessed_by.iter().any(|at| at == Location::Host),
            bytes_in_place: 0,
            last_prefetch: hints.last_prefetch,
            chunks,
        }
    }

    /// Cuts `span` into ranges that have the same hints throughout.
    fn pieces(&self, span: Span) -> Vec<(Range<Chunk>, Hints)> {
        if span.is_empty() {
            return Vec::new();
        }
        let range = span.range();
        let clip = |piece: &Range<Chunk>| span.intersection(piece.clone().into()).range();
        let hinted = self.0.overlapping(&range).map(|(piece, hints)| (clip(piece), *hints));
        hinted.chain(self.0.gaps(&range).map(|gap| (gap, Hints::default()))).collect()
    }
}

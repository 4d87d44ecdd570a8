//! The stores of plain memory, their extents, and the addresses at which those are mapped.

use std::collections::BTreeMap;
use std::mem;
use std::num::NonZeroU64;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::costs::Absent;
use super::launch::Operand;
use super::supply::Backing;
use crate::device::cuda::blocks::{Addresses, View};
use crate::sys::thread::die;
use crate::{CHUNK_SIZE, Chunk, KIB, Result, Span, fail};

/// Reaching even a few bytes on the host delays a kernel about as long as reading this many.
const LEAST_REACH: usize = 256 * KIB;
/// A pointer is forgotten when it has not been seen for one to two times this many launches.
const MEMORY: u64 = 1 << 13;

/// One allocation's memory. Its number is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Store(pub NonZeroU64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct ExtentId(u64);

/// Part of a store. The fields are in the order that they must be dropped.
#[derive(Debug)]
pub(super) struct Extent {
    /// Its mappings. One is none only during an exchange.
    views: BTreeMap<Chunk, Option<View>>,
    /// Its block on the card. If there is one, it has the bytes and is what the views show.
    pub(super) block: Option<Backing>,
    /// Its block on the host. A resident extent keeps it, because making one is slow.
    pub(super) home: Option<Backing>,
}

impl Extent {
    pub(super) fn resident(block: Backing) -> Self {
        Self { views: BTreeMap::new(), block: Some(block), home: None }
    }

    pub(super) fn absent(home: Backing) -> Self {
        Self { views: BTreeMap::new(), block: None, home: Some(home) }
    }

    pub(super) fn is_resident(&self) -> bool {
        self.block.is_some()
    }

    pub(super) fn chunks(&self) -> usize {
        self.backing().chunks()
    }

    /// Where it begins in its first mapping, if it has one.
    pub(super) fn start(&self) -> Option<Chunk> {
        self.views.keys().next().copied()
    }

    fn backing(&self) -> &Backing {
        self.block.as_ref().or(self.home.as_ref()).expect("an extent has a block or a home")
    }

    /// Maps it wherever it is hidden, or aborts: a kernel could not survive the hole.
    pub(super) fn show(&mut self) {
        self.try_show()
            .unwrap_or_else(|error| die(format_args!("cannot remap GPU memory: {error}")));
    }

    /// The same, where it can be tried again.
    pub(super) fn try_show(&mut self) -> Result<()> {
        let backing = self.block.as_ref().or(self.home.as_ref()).expect("it has one of them");
        let mut hidden = self.views.iter_mut().filter(|(_, view)| view.is_none());
        hidden.try_for_each(|(&start, view)| backing.map(start).map(|new| *view = Some(new)))
    }
}

/// The part of an extent that a launch is thought to use.
#[derive(Debug)]
pub(super) struct Reach {
    pub(super) extent: ExtentId,
    pub(super) operand: Operand,
    pub(super) span: Span,
    pub(super) bytes: usize,
    /// `bytes` as a share of the extent.
    pub(super) share: f32,
}

#[derive(Debug)]
struct Contents {
    extents: Vec<ExtentId>,
    references: usize,
    mappings: usize,
}

#[derive(Debug)]
struct Mapping {
    span: Span,
    store: Store,
    /// The reservation, unless it is the program's. Then an array may run on into the next mapping.
    own: Option<Addresses>,
}

/// The fields are in the order that they must be dropped.
#[derive(Debug, Default)]
pub(super) struct Table {
    extents: BTreeMap<ExtentId, Extent>,
    stores: FxHashMap<Store, Contents>,
    mappings: BTreeMap<Chunk, Mapping>,
    /// Every view of an extent, by its first chunk, with whether an allocation begins there.
    windows: BTreeMap<Chunk, (Span, ExtentId, bool)>,
    /// The pointers that launches have been given, each with the number of the last such launch.
    pointers: BTreeMap<usize, u64>,
    launches: u64,
    /// The chunks of all extents, and of those that are on the host.
    chunks: usize,
    absent: usize,
    last_number: u64,
}

impl Table {
    pub(super) fn add(&mut self, extents: Vec<Extent>) -> Store {
        let ids = extents.into_iter().map(|extent| {
            self.last_number += 1;
            self.chunks += extent.chunks();
            self.absent += if extent.is_resident() { 0 } else { extent.chunks() };
            self.extents.insert(ExtentId(self.last_number), extent);
            ExtentId(self.last_number)
        });
        let contents = Contents { extents: ids.collect(), references: 1, mappings: 0 };
        self.last_number += 1;
        let store = Store(NonZeroU64::new(self.last_number).expect("it has just been raised"));
        self.stores.insert(store, contents);
        store
    }

    pub(super) fn retain(&mut self, address: usize) -> Option<Store> {
        let (_, store) = self.program_mapping(address)?;
        self.stores.get_mut(&store)?.references += 1;
        Some(store)
    }

    pub(super) fn release(&mut self, store: Store) -> Result<()> {
        self.referenced(store)?.references -= 1;
        self.drop_if_unused(store);
        Ok(())
    }

    fn referenced(&mut self, store: Store) -> Result<&mut Contents> {
        match self.stores.get_mut(&store) {
            Some(contents) if contents.references > 0 => Ok(contents),
            _ => fail!(InvalidValue, "the handle has been released"),
        }
    }

    fn drop_if_unused(&mut self, store: Store) {
        if let Contents { references: 0, mappings: 0, extents } = &self.stores[&store] {
            for extent in extents.iter().filter_map(|id| self.extents.remove(id)) {
                self.chunks -= extent.chunks();
                self.absent -= if extent.is_resident() { 0 } else { extent.chunks() };
            }
            self.stores.remove(&store);
        }
    }

    pub(super) fn map(
        &mut self,
        store: Store,
        at: Range<usize>,
        own: Option<Addresses>,
    ) -> Result<()> {
        let (ids, span) = (self.referenced(store)?.extents.clone(), Span::covering(at.clone()));
        let chunks: usize = ids.iter().map(|id| self.extents[id].chunks()).sum();
        if span.addresses() != at || span.len() != chunks || self.mappings(span).next().is_some() {
            fail!(InvalidValue, "{at:#x?} is mapped already, misaligned, or not the handle's size");
        }
        let mut next = span.start();
        let views = ids.iter().map(|id| {
            let window = Span::new(next, self.extents[id].chunks());
            next = window.end();
            Ok((window, self.extents[id].backing().map(window.start())?))
        });
        for (&id, (window, view)) in ids.iter().zip(views.collect::<Result<Vec<_>>>()?) {
            let is_first = own.is_some() && window.start() == span.start();
            self.extent(id).views.insert(window.start(), Some(view));
            self.windows.insert(window.start(), (window, id, is_first));
        }
        self.referenced(store)?.mappings += 1;
        self.mappings.insert(span.start(), Mapping { span, store, own });
        Ok(())
    }

    pub(super) fn unmap(&mut self, start: Chunk) -> Result<()> {
        let Some(Mapping { span, store, own }) = self.mappings.remove(&start) else {
            fail!(InvalidValue, "no mapping begins at {start:?}");
        };
        while let Some((&start, &(_, id, _))) = self.windows.range(span.range()).next() {
            self.windows.remove(&start);
            self.extent(id).views.remove(&start);
        }
        while let Some((&pointer, _)) = self.pointers.range(span.addresses()).next() {
            self.pointers.remove(&pointer);
        }
        drop(own);
        self.stores.entry(store).and_modify(|contents| contents.mappings -= 1);
        self.drop_if_unused(store);
        Ok(())
    }

    /// The mappings that overlap `span`, in order.
    pub(super) fn mappings(&self, span: Span) -> impl Iterator<Item = Span> {
        let before = self.mappings.range(..span.start()).next_back();
        let candidates = before.into_iter().chain(self.mappings.range(span.range()));
        candidates.map(|(_, mapping)| mapping.span).filter(move |mapped| mapped.overlaps(span))
    }

    pub(super) fn program_mapping(&self, address: usize) -> Option<(Span, Store)> {
        let span = self.mappings(Chunk::containing(address).into()).next()?;
        let Mapping { store, own, .. } = &self.mappings[&span.start()];
        own.is_none().then_some((span, *store))
    }

    /// The views that begin in `span`, each with whether its extent is resident.
    pub(super) fn windows(&self, span: Span) -> impl Iterator<Item = (Span, bool)> {
        self.windows.range(span.range()).map(|(_, &(window, id, _))| (window, !self.is_absent(id)))
    }

    pub(super) fn extents(&self) -> impl Iterator<Item = (ExtentId, &Extent)> {
        self.extents.iter().map(|(&id, extent)| (id, extent))
    }

    pub(super) fn get(&self, id: ExtentId) -> Option<&Extent> {
        self.extents.get(&id)
    }

    /// The extent `id`, which exists.
    pub(super) fn extent(&mut self, id: ExtentId) -> &mut Extent {
        self.extents.get_mut(&id).expect("the extent exists")
    }

    pub(super) fn is_absent(&self, id: ExtentId) -> bool {
        self.get(id).is_some_and(|extent| !extent.is_resident())
    }

    pub(super) fn chunks(&self) -> usize {
        self.chunks
    }

    pub(super) fn absent_chunks(&self) -> usize {
        self.absent
    }

    /// The part of `reach` that is on the host, if any is.
    pub(super) fn absent(&self, reach: &[Reach]) -> Option<Absent> {
        let parts = reach.iter().filter(|reach| self.is_absent(reach.extent));
        Some(Absent::of(parts.map(|part| (part.operand, part.bytes)))).filter(|it| it.bytes() > 0)
    }

    /// Takes away, one at a time, the homes of resident extents other than `except`.
    pub(super) fn spare_homes(&mut self, except: &[ExtentId]) -> impl Iterator<Item = Backing> {
        let others = self.extents.iter_mut().filter(|(id, _)| !except.contains(id));
        others.filter(|(_, it)| it.is_resident()).filter_map(|(_, it)| it.home.take())
    }

    /// Gives the extent another `block` on the card, or none, and returns the one that it had. It
    /// copies nothing, and *hides* the extent: no kernel may run until it is [shown](Extent::show).
    pub(super) fn rebind(&mut self, id: ExtentId, block: Option<Backing>) -> Option<Backing> {
        let extent = self.extent(id);
        extent.views.values_mut().for_each(|view| *view = None);
        let old = mem::replace(&mut extent.block, block);
        let [was_absent, is_absent] = [old.is_none(), !extent.is_resident()].map(usize::from);
        let chunks = extent.chunks();
        self.absent = self.absent + is_absent * chunks - was_absent * chunks;
        old
    }

    /// What a launch with `words` among its arguments may use.
    ///
    /// A pointer says where an array begins. Programs carve many arrays out of one allocation, so it
    /// is taken to end where another launch's array begins. A pointer that is only a little further
    /// on is more likely to be a slice of the same array.
    pub(super) fn reach(&mut self, words: &[usize]) -> Vec<Reach> {
        self.launches += 1;
        if self.launches.is_multiple_of(MEMORY) {
            self.pointers.retain(|_, seen| *seen + MEMORY > self.launches);
        }
        // Most words are small numbers, and a launch can have hundreds.
        let lowest = self.windows.keys().next().map_or(usize::MAX, |first| first.address());
        let highest = self.windows.values().next_back().map_or(0, |last| last.0.addresses().end);
        let mut pointers: Vec<_> = (words.iter().enumerate())
            .filter(|(_, word)| (lowest..highest).contains(word))
            .filter_map(|(index, &word)| Some((word, Operand(index), self.locate(word)?)))
            .collect();
        pointers.sort_unstable();
        pointers.dedup_by_key(|&mut (pointer, ..)| pointer);
        self.pointers.extend(pointers.iter().map(|&(pointer, ..)| (pointer, self.launches)));

        let mut reach = Vec::new();
        for (pointer, operand, first) in pointers {
            let next = self.pointers.range(pointer + LEAST_REACH..).next();
            let (mut from, end) = (pointer, next.map_or(usize::MAX, |(&next, _)| next));
            for (_, &(window, extent, is_first)) in self.windows.range(first..) {
                let Range { start, end: window_end } = window.addresses();
                if from >= end || start > from || (is_first && window.start() != first) {
                    break;
                }
                let part = from..end.min(window_end);
                let bytes = part.len().max(LEAST_REACH);
                let share = bytes as f32 / (window.len() * CHUNK_SIZE) as f32;
                from = part.end;
                reach.push(Reach { extent, operand, span: Span::covering(part), bytes, share });
            }
        }
        reach
    }

    /// The first chunk of the window that `word` points into, if there is one.
    fn locate(&self, word: usize) -> Option<Chunk> {
        let chunk = Chunk::containing(word);
        let (&start, (window, ..)) = self.windows.range(..=chunk).next_back()?;
        window.contains(chunk).then_some(start)
    }
}

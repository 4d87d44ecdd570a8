//! Finding a runtime's allocations by address, and freeing them once nothing uses them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use uvm::{Allocation, Engine, Piece, fail};

use crate::heap::Heap;
use crate::{Event, Region, Result, Runtime, worker};

/// Who will free an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    /// A buffer's [`OwnedAllocation`], when it is dropped.
    Buffer,
    /// The program, by its address.
    Pointer,
}

#[derive(Debug, Default)]
pub(crate) struct Registry {
    entries: Mutex<BTreeMap<usize, (Arc<Allocation>, Owner)>>,
    /// The small blocks. Each counts as an allocation of its own.
    pub(crate) heap: Arc<Heap>,
}

impl Registry {
    pub(crate) fn add(&self, allocation: Allocation, owner: Owner) -> Result<Arc<Allocation>> {
        let (addresses, allocation) = (allocation.addresses(), Arc::new(allocation));
        let mut entries = self.entries.lock();
        // Only the caller's own memory can be offered twice.
        if let Some((_, (other, _))) = entries.range(..addresses.end).next_back()
            && other.addresses().end > addresses.start
        {
            fail!(InvalidHostPointer, "{:#x} overlaps another buffer", addresses.start);
        }
        entries.insert(addresses.start, (Arc::clone(&allocation), owner));
        Ok(allocation)
    }

    /// Forgets the allocation of `owner` that starts at `address`.
    pub(crate) fn remove(&self, address: usize, owner: Owner) -> Result<Arc<Allocation>> {
        Engine::check_process()?;
        let mut entries = self.entries.lock();
        let ours = entries.get(&address).is_some_and(|entry| entry.1 == owner);
        match ours.then(|| entries.remove(&address)).flatten() {
            Some((allocation, _)) => Ok(allocation),
            None => fail!(
                InvalidValue,
                "{address:#x} is not the start of an allocation that this runtime made and has not freed"
            ),
        }
    }

    /// The engine's allocation that `address` lies in.
    pub(crate) fn containing(&self, address: usize) -> Option<Arc<Allocation>> {
        self.entry(address).or_else(|| self.heap.containing(address))
    }

    fn entry(&self, address: usize) -> Option<Arc<Allocation>> {
        let entries = self.entries.lock();
        let (_, (allocation, _)) = entries.range(..=address).next_back()?;
        allocation.addresses().contains(&address).then(|| Arc::clone(allocation))
    }

    /// Every allocation, whole.
    pub(crate) fn all(&self) -> impl Iterator<Item = Piece> + use<> {
        let pieces: Vec<Piece> =
            self.entries.lock().values().map(|(allocation, _)| allocation.whole()).collect();
        pieces.into_iter().chain(self.heap.all())
    }

    /// `region` as part of one allocation, or none if it is empty.
    pub(crate) fn resolve(&self, region: Region) -> Result<Option<Piece>> {
        Engine::check_process()?;
        let (address, bytes) = (region.address(), region.bytes());
        if bytes == 0 {
            return Ok(None);
        }
        let (piece, end) = if let Some(allocation) = self.entry(address) {
            (allocation.piece(region.addresses()), allocation.addresses().end)
        } else if let Some((pin, allocation)) = self.heap.pin(address) {
            let (piece, end) = (allocation.piece(region.addresses()), pin.addresses().end);
            (piece.map(|piece| piece.keeping(Arc::new(pin))), end)
        } else {
            fail!(InvalidValue, "{address:#x} is not in a live allocation of this runtime");
        };
        match piece.filter(|piece| piece.addresses().end <= end) {
            Some(piece) => Ok(Some(piece)),
            None => fail!(
                InvalidValue,
                "{bytes} bytes at {address:#x} run past the end of their allocation, at {end:#x}"
            ),
        }
    }
}

/// Owns an allocation. Dropping it never waits: queued work that uses the memory keeps it alive.
#[derive(Debug)]
pub(crate) struct OwnedAllocation {
    pub(crate) runtime: Runtime,
    pub(crate) allocation: Arc<Allocation>,
}

impl OwnedAllocation {
    pub(crate) fn new(runtime: &Runtime, allocation: Allocation) -> Result<Self> {
        let allocation = runtime.shared.registry.add(allocation, Owner::Buffer)?;
        Ok(Self { runtime: runtime.clone(), allocation })
    }

    pub(crate) fn pointer(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.allocation.addresses().start)
    }
}

impl Drop for OwnedAllocation {
    fn drop(&mut self) {
        let shared = &self.runtime.shared;
        if let Ok(allocation) =
            shared.registry.remove(self.allocation.addresses().start, Owner::Buffer)
        {
            self.runtime.keep_while_used(allocation.addresses(), allocation);
        }
    }
}

impl Runtime {
    /// Has every stream keep `memory` alive until its last command that uses `addresses` has ended,
    /// and returns the events of those commands.
    fn keep_while_used(&self, addresses: Range<usize>, memory: Arc<dyn Send + Sync>) -> Vec<Event> {
        let queues = self.shared.busy_queues.members();
        queues
            .iter()
            .filter_map(|queue| queue.keep_while_used(addresses.clone(), &memory))
            .collect()
    }

    /// Lets go of `memory` after the queued work that uses `addresses`, and waits for that work
    /// unless it could be the caller itself.
    pub(crate) fn release_after_use(&self, addresses: Range<usize>, memory: Arc<dyn Send + Sync>) {
        let users = self.keep_while_used(addresses, Arc::clone(&memory));
        if !worker::is_running_here() {
            // If one of these commands fails, its stream reports that.
            users.iter().for_each(|event| _ = event.wait());
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{MIB, Runtime};

    #[test]
    fn a_free_asks_only_the_streams_that_were_used_since_the_last() {
        let rt = Runtime::builder().thread_device(2 * MIB).build().unwrap();
        let streams: Vec<_> = (0..20).map(|_| rt.stream(0).unwrap()).collect();
        let to_ask = || rt.shared.busy_queues.members().len();
        for used in [20, 0, 3] {
            streams[..used]
                .iter()
                .for_each(|stream| stream.launch(crate::Launch::new(), 1, |_| ()).wait().unwrap());
            assert_eq!(to_ask(), used);
            drop(rt.zeroed::<u8>(1).unwrap());
            assert_eq!(to_ask(), 0);
        }
    }
}

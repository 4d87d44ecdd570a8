//! Handles: numbers that C sees as pointers of distinct types.
//!
//! No number is issued twice, so a stale or foreign handle is an error and never another object. A
//! call shares ownership of the objects that it uses, so they can be destroyed meanwhile.

use std::any::Any;
use std::collections::BTreeMap;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::RwLock;
use uvm_runtime::internal::check_process;
use uvm_runtime::{Error, ErrorKind, Result};

use crate::argument::Output;

/// What a handle can stand for.
pub(crate) trait Object: Any + Send + Sync {
    /// The handle's type in C.
    const NAME: &str;
    /// The error for a handle that does not stand for one.
    const INVALID: ErrorKind = ErrorKind::InvalidValue;
}

struct Entry {
    name: &'static str,
    object: Arc<dyn Any + Send + Sync>,
}

/// No address is this high, so a pointer is never taken for a handle.
const FIRST: usize = 0x7576_6d00 << 32;

static NEXT: AtomicUsize = AtomicUsize::new(FIRST);
static TABLE: RwLock<BTreeMap<usize, Entry>> = RwLock::new(BTreeMap::new());

impl<T: Object> Output<*mut T> {
    /// Gives the caller a handle to what `make` returns, or null if that fails.
    ///
    /// The handle is written first, because `make` may give the memory that it lies in to a GPU.
    pub(crate) fn create(self, make: impl FnOnce() -> Result<T>) -> Result<()> {
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        self.set(ptr::without_provenance_mut(number))?;
        let object = make().inspect_err(|_| _ = self.set(ptr::null_mut()))?;
        TABLE.write().insert(number, Entry { name: T::NAME, object: Arc::new(object) });
        Ok(())
    }

    /// The same, for a handle that the caller need not ask for.
    pub(crate) fn create_if_wanted(self, make: impl FnOnce() -> Result<T>) -> Result<()> {
        if self.is_null() { make().map(drop) } else { self.create(make) }
    }
}

/// The object that `handle` stands for.
pub(crate) fn get<T: Object>(handle: *mut T) -> Result<Arc<T>> {
    // A forked child may have inherited the table locked.
    check_process()?;
    find(&TABLE.read(), handle)
}

/// The same, after which the handle is stale.
pub(crate) fn take<T: Object>(handle: *mut T) -> Result<Arc<T>> {
    check_process()?;
    let mut table = TABLE.write();
    find(&table, handle).inspect(|_| drop(table.remove(&handle.addr())))
}

fn find<T: Object>(table: &BTreeMap<usize, Entry>, handle: *mut T) -> Result<Arc<T>> {
    let entry = table.get(&handle.addr());
    let object = entry.and_then(|entry| Arc::clone(&entry.object).downcast().ok());
    object.ok_or_else(|| refuse(handle, entry))
}

#[cold]
fn refuse<T: Object>(handle: *mut T, entry: Option<&Entry>) -> Error {
    let issued = FIRST..NEXT.load(Ordering::Relaxed);
    let what = match entry {
        Some(entry) => format!("a {}", entry.name),
        None if handle.is_null() => "null".to_owned(),
        None if issued.contains(&handle.addr()) => "stale: it was destroyed or ended".to_owned(),
        None => format!("{handle:p}, which uvm did not make"),
    };
    T::INVALID.error(format_args!("the handle given as a {} is {what}", T::NAME))
}

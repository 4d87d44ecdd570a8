//! Reading and writing through the caller's pointers, which need not be aligned.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;

use uvm_runtime::internal::{check_not_freed, fail};
use uvm_runtime::{Region, Result};

/// A struct that is passed with its size, because later versions may add fields.
pub(crate) trait Growing {
    /// Its size in the first version that had it. This never changes.
    const FIRST_SIZE: usize;
}

/// Where a call puts a result.
pub(crate) struct Output<T> {
    name: &'static str,
    start: *mut T,
    bytes: usize,
    /// The fewest `bytes` that will do.
    least: usize,
}

impl<T> Output<T> {
    /// # Safety
    ///
    /// Unless it is null, `start` can be written while the result exists.
    pub(crate) unsafe fn new(name: &'static str, start: *mut T) -> Self {
        Self { name, start, bytes: size_of::<T>(), least: size_of::<T>() }
    }

    /// An output of `bytes` bytes: the caller's `T`, which may be older or newer than ours.
    ///
    /// # Safety
    ///
    /// As [`new`](Self::new), for that many bytes.
    pub(crate) unsafe fn sized(name: &'static str, start: *mut T, bytes: usize) -> Self
    where
        T: Growing,
    {
        Self { name, start, bytes, least: T::FIRST_SIZE }
    }

    pub(crate) fn is_null(&self) -> bool {
        self.start.is_null()
    }

    /// Writes as much of `value` as the caller has room for, and zeros in the rest of that room.
    pub(crate) fn set(&self, value: T) -> Result<()> {
        self.check()?;
        let (start, known) = (self.start.cast::<u8>(), self.bytes.min(size_of::<T>()));
        // SAFETY: `start` is not null, so `self.bytes` can be written there.
        unsafe {
            start.copy_from_nonoverlapping(ptr::from_ref(&value).cast(), known);
            start.add(known).write_bytes(0, self.bytes - known);
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        check_pointer(self.name, self.start)?;
        check_size::<T>(self.name, self.bytes, self.least)
    }
}

impl Output<*mut c_void> {
    /// Writes the address that `find` returns, or null if it fails. It is not called unless that
    /// can be done.
    pub(crate) fn address(self, find: impl FnOnce() -> Result<*mut u8>) -> Result<()> {
        self.set(ptr::null_mut())?;
        self.set(find()?.cast())
    }
}

/// Refuses a size that no version of the struct `T` has, such as that of a pointer to it.
fn check_size<T>(name: &str, bytes: usize, least: usize) -> Result<()> {
    const LARGEST: usize = 4096;
    if !(least..=LARGEST).contains(&bytes) || !bytes.is_multiple_of(align_of::<T>()) {
        fail!(InvalidValue, "the size of `{name}` is given as {bytes}: use sizeof the struct");
    }
    Ok(())
}

pub(crate) fn check_pointer<T>(name: &str, pointer: *const T) -> Result<()> {
    if pointer.is_null() {
        fail!(InvalidValue, "`{name}` is null");
    }
    check_not_freed(pointer.addr()).map_err(|error| error.context(format_args!("`{name}`")))
}

/// The `count` elements at `start`, which may be null if there are none.
pub(crate) fn region<T>(name: &str, start: *const T, count: usize) -> Result<Region> {
    if count > 0 {
        check_pointer(name, start)?;
    }
    let ends = |bytes: &usize| start.addr().saturating_add(*bytes) <= isize::MAX as usize;
    match count.checked_mul(size_of::<T>()).filter(ends) {
        Some(bytes) => Ok(Region::new(start, bytes)),
        None => fail!(InvalidValue, "`{name}` cannot have a length of {count}: that overflows"),
    }
}

/// The range that most calls are given as `start` and `bytes`.
pub(crate) fn range(start: *const c_void, bytes: usize) -> Result<Region> {
    region("start", start.cast::<u8>(), bytes)
}

/// Converts each element of an array, and says which one was wrong.
///
/// # Safety
///
/// Unless it is null, `start` points to `count` elements.
pub(crate) unsafe fn array<T: Copy, U>(
    name: &str,
    start: *const T,
    count: usize,
    mut convert: impl FnMut(T) -> Result<U>,
) -> Result<Vec<U>> {
    region(name, start, count)?;
    let element = |index| {
        // SAFETY: `start` is not null, and `index` is below `count`.
        let element = unsafe { start.add(index).read_unaligned() };
        convert(element).map_err(|error| error.context(format_args!("{name}[{index}]")))
    };
    (0..count).map(element).collect()
}

/// Copies a struct of the caller's, which may be older or newer than ours. Fields that it lacks are
/// zero, and those that we lack must be.
///
/// # Safety
///
/// `start` points to a struct whose first field is its size. Any bytes are a valid `T`.
pub(crate) unsafe fn sized<T: Growing>(name: &str, start: *const T) -> Result<T> {
    check_pointer(name, start)?;
    // SAFETY: that is its first field.
    let size = unsafe { start.cast::<usize>().read_unaligned() };
    check_size::<T>(name, size, T::FIRST_SIZE)?;
    // SAFETY: the caller's struct has `size` bytes.
    let mut bytes = unsafe { std::slice::from_raw_parts(start.cast::<u8>(), size) }.to_vec();
    if bytes.iter().skip(size_of::<T>()).any(|&byte| byte != 0) {
        fail!(InvalidValue, "`{name}` sets a field that this version of libuvm does not have");
    }
    bytes.resize(size_of::<T>(), 0);
    // SAFETY: there are enough bytes, and any are a `T`.
    Ok(unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
}

/// Copies a string. Bytes that are not UTF-8 are replaced.
///
/// # Safety
///
/// Unless it is null, `start` points to a string that ends with a NUL.
pub(crate) unsafe fn text(name: &str, start: *const c_char) -> Result<String> {
    check_pointer(name, start)?;
    // SAFETY: it is not null.
    Ok(unsafe { CStr::from_ptr(start) }.to_string_lossy().into_owned())
}

/// Writes the number of `values` to `count`, and them to the start of an array if they all fit. A
/// null array of no capacity asks only for the number.
///
/// # Safety
///
/// Unless it is null, `start` can be written for `capacity` elements.
pub(crate) unsafe fn fill<T>(
    name: &str,
    start: *mut T,
    capacity: usize,
    count: Output<usize>,
    values: impl ExactSizeIterator<Item = T>,
) -> Result<()> {
    count.set(values.len())?;
    if start.is_null() && capacity == 0 {
        return Ok(());
    }
    region(name, start, capacity)?;
    if values.len() > capacity {
        fail!(InvalidValue, "`{name}` has room for {capacity}, and there are {}", values.len());
    }
    for (index, value) in (0..capacity).zip(values) {
        // SAFETY: `start` is not null, and `index` is below `capacity`.
        unsafe { start.add(index).write_unaligned(value) };
    }
    Ok(())
}

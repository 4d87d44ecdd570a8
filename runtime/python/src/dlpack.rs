//! The producer's side of DLPack, in version 1.0 and in the older form that has no version.
//!
//! A capsule points to an [`Export`]. A consumer takes it over by renaming the capsule, and calls
//! its deleter later, on any thread and with or without the GIL. Otherwise the capsule does.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const READ_ONLY: u64 = 1;

/// A C-contiguous tensor, apart from its address.
#[derive(FromPyObject)]
pub(crate) struct Description {
    shape: Vec<i64>,
    /// A `DLDataTypeCode`.
    code: u8,
    bits: u8,
    /// The GPU that it is on, if any.
    ordinal: Option<i32>,
    writable: bool,
    /// Whether the consumer knows version 1.
    versioned: bool,
}

impl Description {
    /// Its size in bytes, unless the shape is impossible.
    pub(crate) fn size(&self) -> Option<usize> {
        let grow = |size: usize, &length| size.checked_mul(usize::try_from(length).ok()?);
        self.shape.iter().try_fold(usize::from(self.bits / 8), grow)
    }

    fn strides(&self) -> Vec<i64> {
        let after = |axis: usize| self.shape[axis + 1..].iter().product();
        (0..self.shape.len()).map(after).collect()
    }
}

/// `DLTensor`.
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensor`.
#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: Tensor,
}

trait Header {
    /// The name of a capsule that no consumer has taken.
    const NAME: &CStr;
}

impl Header for Unversioned {
    const NAME: &CStr = c"dltensor";
}

impl Header for Versioned {
    const NAME: &CStr = c"dltensor_versioned";
}

/// The header comes first, so a pointer to it is a pointer to the whole.
#[repr(C)]
struct Export<H> {
    header: H,
    /// What the header points to.
    owner: Box<dyn Send>,
}

/// A capsule for the tensor at `data`, which `owner` keeps valid.
pub(crate) fn export<'py>(
    py: Python<'py>,
    data: *mut u8,
    description: Description,
    owner: Box<dyn Send>,
) -> PyResult<Bound<'py, PyCapsule>> {
    let strides = description.strides();
    let Description { shape, code, bits, ordinal, writable, versioned } = description;
    let tensor = Tensor {
        data,
        device: ordinal.map_or([CPU, 0], |ordinal| [CUDA, ordinal]),
        ndim: shape.len().try_into()?,
        code,
        bits,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
    };
    let (owner, context) = (Box::new((owner, shape, strides)), ptr::null_mut());
    if versioned {
        let flags = if writable { 0 } else { READ_ONLY };
        capsule(py, Versioned { version: [1, 0], context, deleter: delete, flags, tensor }, owner)
    } else {
        capsule(py, Unversioned { tensor, context, deleter: delete }, owner)
    }
}

fn capsule<H: Header>(
    py: Python<'_>,
    header: H,
    owner: Box<dyn Send>,
) -> PyResult<Bound<'_, PyCapsule>> {
    let export = NonNull::from(Box::leak(Box::new(Export { header, owner })));
    // SAFETY: the export stays valid until it is deleted, which `destroy` does only if no consumer
    // will. If there is no capsule, nothing else has the pointer.
    unsafe {
        PyCapsule::new_with_pointer_and_destructor(py, export.cast(), H::NAME, Some(destroy::<H>))
            .inspect_err(|_| delete::<H>(export.as_ptr().cast()))
    }
}

/// # Safety
///
/// `header` came from [`capsule`], and is not used again.
unsafe extern "C" fn delete<H>(header: *mut H) {
    // SAFETY: it is the start of a leaked `Export<H>`.
    drop(unsafe { Box::from_raw(header.cast::<Export<H>>()) });
}

/// # Safety
///
/// `capsule` came from [`capsule`], and Python is destroying it.
unsafe extern "C" fn destroy<H: Header>(capsule: *mut ffi::PyObject) {
    // SAFETY: a capsule that still has its name still owns its export. Neither call sets an error.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, H::NAME.as_ptr()) != 0 {
            delete::<H>(ffi::PyCapsule_GetPointer(capsule, H::NAME.as_ptr()).cast());
        }
    }
}

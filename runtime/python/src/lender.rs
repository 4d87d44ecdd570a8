//! Loans that are made in the background, in the order that they are asked for.
//!
//! As a prefetch, such a loan has two advantages. It waits for room instead of giving up, and what
//! it brings cannot be evicted before it is used.

#![allow(unsafe_code)]

use std::sync::{Arc, OnceLock, Weak};

use crossbeam::channel::{self, Sender};
use parking_lot::Mutex;
use pyo3::prelude::*;
use uvm_runtime::internal;
use uvm_runtime::trace::{self, Caller};
use uvm_runtime::{Access, Device, Loan, Region, Result};

use crate::call;
use crate::memory::Memory;
use crate::runtime::access;

type Answer = OnceLock<Result<Mutex<Option<Loan>>>>;

/// Its threads end when it is dropped.
#[pyclass(frozen, module = "uvm._native")]
pub(crate) struct Lender(Sender<((Region, Access), Caller, Weak<Answer>)>);

impl Lender {
    pub(crate) fn new(device: &Device, threads: usize) -> Result<Self> {
        let (requests, queue) = channel::unbounded::<(_, _, Weak<Answer>)>();
        for _ in 0..threads {
            let (device, queue) = (device.clone(), queue.clone());
            internal::spawn("uvm-lender", move || {
                for (range, caller, answer) in queue {
                    if let Some(answer) = answer.upgrade() {
                        let loan = trace::with_caller(caller, || device.lend(&[range]));
                        _ = answer.set(loan.map(Some).map(Mutex::new));
                    }
                }
            })?;
        }
        Ok(Self(requests))
    }
}

#[pymethods]
impl Lender {
    /// A trace names `owner` in place of a source line.
    fn request(&self, memory: &Memory, writable: bool, owner: String) -> Request {
        let (answer, caller) = (Arc::default(), Caller::Source { file: owner, line: 0 });
        let request = ((memory.into(), access(writable)), caller, Arc::downgrade(&answer));
        self.0.send(request).expect("the threads outlast the sender");
        Request(answer)
    }
}

/// A loan that may not have been made yet. Dropping this withdraws it, or ends it at once.
#[pyclass(frozen, module = "uvm._native")]
pub(crate) struct Request(Arc<Answer>);

#[pymethods]
impl Request {
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.0.wait().as_ref().map(drop).map_err(Clone::clone))
    }

    /// Ends the loan, if it has been made, once the work so far on a live CUDA stream is done.
    /// Without a stream it ends now.
    fn end(&self, py: Python<'_>, stream: Option<usize>) -> PyResult<()> {
        call(py, || {
            let loan = self.0.get().and_then(|answer| answer.as_ref().ok()?.lock().take());
            let Some((loan, stream)) = loan.zip(stream) else { return Ok(()) };
            // SAFETY: the only caller passes PyTorch's streams, which are never destroyed.
            unsafe { loan.end_after(std::ptr::with_exposed_provenance_mut(stream)) }.map(drop)
        })
    }
}

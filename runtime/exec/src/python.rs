//! Finding the line of a Python program that a call comes from, for traces.
//!
//! Frames can be read only with the interpreter's lock. A library that has released it may hold
//! locks of its own, so waiting for it here could deadlock. Another thread waits instead, and the
//! caller gives up on that thread after a while.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, LazyLock, mpsc};
use std::time::Duration;
use std::{iter, mem, ptr, thread};

use parking_lot::Mutex;
use uvm_runtime::internal::spawn;
use uvm_runtime::trace::Caller;

/// A busy thread hands the lock over every 5 ms.
const PATIENCE: Duration = Duration::from_millis(100);

/// Parts of the paths of files that are not the programmer's.
const INSTALLED: [&str; 4] = ["/site-packages/", "/dist-packages/", "/lib/python3", "<frozen "];

type Object = *mut c_void;

macro_rules! interpreter {
    ($(fn $name:ident $(or $older:ident)? ($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// Functions that Python has had since 3.10.
        #[allow(non_snake_case)]
        struct Interpreter {
            $($name: unsafe extern "C-unwind" fn($($argument),*) $(-> $result)?,)*
        }

        impl Interpreter {
            fn find() -> Option<Self> {
                // SAFETY: each name is a C string, and a function of that name has that signature.
                Some(Self {$($name: unsafe {
                    let names = [concat!(stringify!($name), "\0"), $(concat!(stringify!($older), "\0"))?];
                    let look_up = |name: &str| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr().cast());
                    let found = names.into_iter().map(look_up).find(|found| !found.is_null())?;
                    mem::transmute::<Object, unsafe extern "C-unwind" fn($($argument),*) $(-> $result)?>(found)
                },)*})
            }
        }
    };
}

interpreter! {
    fn Py_DecRef(Object);
    fn Py_IsInitialized() -> c_int;
    fn PyErr_Clear();
    fn PyFrame_GetBack(Object) -> Object;
    fn PyFrame_GetCode(Object) -> Object;
    fn PyFrame_GetLineNumber(Object) -> c_int;
    fn PyGC_Disable() -> c_int;
    fn PyGC_Enable() -> c_int;
    fn PyGILState_Ensure() -> c_int;
    fn PyGILState_GetThisThreadState() -> Object;
    fn PyGILState_Release(c_int);
    fn PyObject_GetAttrString(Object, *const c_char) -> Object;
    fn PyThreadState_GetFrame(Object) -> Object;
    fn PyThreadState_GetUnchecked or _PyThreadState_UncheckedGet() -> Object;
    fn PyUnicode_AsUTF8(Object) -> *const c_char;
}

/// The innermost line of the programmer's that the calling thread is in, if it runs Python.
pub(crate) fn caller() -> Option<Caller> {
    static PYTHON: LazyLock<Option<Interpreter>> = LazyLock::new(Interpreter::find);
    let python = PYTHON.as_ref()?;
    // SAFETY: these may be called without the lock, which the current state's thread has.
    let thread = unsafe {
        let thread = ((python.Py_IsInitialized)() != 0)
            .then(|| (python.PyGILState_GetThisThreadState)())
            .filter(|thread| !thread.is_null())?;
        if (python.PyThreadState_GetUnchecked)() == thread {
            return python.line_of(thread);
        }
        thread
    };

    let waiting = Arc::new(Mutex::new(Some(thread.expose_provenance())));
    let ((answer, answered), asker) = (mpsc::channel(), Arc::clone(&waiting));
    // SAFETY: this takes the lock, and the thread stays in this function while `asker` has its state.
    let look = move || unsafe {
        let (guard, lock) = (SleepOnUnwinding, (python.PyGILState_Ensure)());
        mem::forget(guard);
        if let Some(thread) = *asker.lock() {
            _ = answer.send(python.line_of(ptr::with_exposed_provenance_mut(thread)));
        }
        (python.PyGILState_Release)(lock);
    };
    spawn("uvm-python", look).ok()?;
    let line = answered.recv_timeout(PATIENCE);
    *waiting.lock() = None;
    line.ok()?
}

/// An interpreter that is exiting ends the threads that wait for its lock by unwinding them, which
/// would abort the process when it came to the start of one of Rust's.
struct SleepOnUnwinding;

impl Drop for SleepOnUnwinding {
    fn drop(&mut self) {
        loop {
            thread::park();
        }
    }
}

impl Interpreter {
    /// # Safety
    ///
    /// The calling thread has the interpreter's lock, and `thread` is a live thread's state.
    unsafe fn line_of(&self, thread: Object) -> Option<Caller> {
        let live = |frame: Object| (!frame.is_null()).then_some(frame);
        // SAFETY: passed on to the caller. Each frame is a new reference.
        unsafe {
            // A collection could free tensors, from within their allocator.
            let was_collecting = (self.PyGC_Disable)() != 0;
            let innermost = live((self.PyThreadState_GetFrame)(thread));
            let frames = iter::successors(innermost, |&frame| live((self.PyFrame_GetBack)(frame)));
            let lines: Vec<_> = Vec::from_iter(frames)
                .into_iter()
                .filter_map(|frame| {
                    let line = self
                        .file_of(frame)
                        .zip((self.PyFrame_GetLineNumber)(frame).try_into().ok());
                    (self.Py_DecRef)(frame);
                    line
                })
                .collect();
            was_collecting.then(|| (self.PyGC_Enable)());
            let is_own = |(file, _): &&(String, u32)| !INSTALLED.iter().any(|it| file.contains(it));
            let (file, line) = lines.iter().find(is_own).or(lines.first())?.clone();
            Some(Caller::Source { file, line })
        }
    }

    /// # Safety
    ///
    /// The calling thread has the interpreter's lock, and a reference to `frame`.
    unsafe fn file_of(&self, frame: Object) -> Option<String> {
        // SAFETY: passed on to the caller. All code has that attribute, which owns the text.
        unsafe {
            let code = (self.PyFrame_GetCode)(frame);
            let name = (self.PyObject_GetAttrString)(code, c"co_filename".as_ptr());
            let text = (self.PyUnicode_AsUTF8)(name);
            let file =
                (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned());
            file.is_none().then(|| (self.PyErr_Clear)());
            [name, code].into_iter().for_each(|object| (self.Py_DecRef)(object));
            file
        }
    }
}

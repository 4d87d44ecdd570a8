//! Exporting a function in place of the driver's, and passing calls on to the real one.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::driver::Status;
use crate::loader;

/// One of the driver's functions that is replaced.
#[derive(Debug)]
pub(crate) struct Hook {
    /// Its symbol, such as `cuMemcpyHtoDAsync_v2_ptsz`.
    pub(crate) symbol: &'static CStr,
    /// The first version of CUDA in which its name meant this symbol.
    pub(crate) since: u32,
    /// Whether a null stream is the thread's default stream, and not the legacy one.
    pub(crate) per_thread: bool,
    pub(crate) replacement: fn() -> *mut c_void,
    /// The next definition in the loader's order, and the driver's own.
    targets: [AtomicPtr<c_void>; 2],
}

thread_local! {
    /// True while this thread is in a call that has been passed on.
    static FORWARDING: Cell<bool> = const { Cell::new(false) };
}

impl Hook {
    pub(crate) const fn new(
        symbol: &'static str,
        since: u32,
        per_thread: bool,
        replacement: fn() -> *mut c_void,
    ) -> Self {
        let Ok(symbol) = CStr::from_bytes_with_nul(symbol.as_bytes()) else {
            panic!("no C string")
        };
        let targets = [AtomicPtr::new(ptr::null_mut()), AtomicPtr::new(ptr::null_mut())];
        Self { symbol, since, per_thread, replacement, targets }
    }

    /// Its [`base_name`].
    pub(crate) fn name(&self) -> &'static str {
        base_name(self.symbol.to_str().expect("symbols are ASCII"))
    }

    /// Whether a call has come back from another preloaded library, which takes this one for the
    /// driver. It has been handled already.
    pub(crate) fn is_reentered() -> bool {
        FORWARDING.get()
    }

    /// Has `call` pass the program's call on to the function that it is given.
    pub(crate) fn forward(&self, call: impl FnOnce(*mut c_void) -> Status) -> Status {
        let reentered = FORWARDING.replace(true);
        let target = &self.targets[usize::from(reentered)];
        let mut function = target.load(Ordering::Acquire);
        if function.is_null() {
            let next = (!reentered).then(|| loader::next(self.symbol)).flatten();
            function = next.or_else(|| loader::in_driver(self.symbol)).unwrap_or(ptr::null_mut());
            target.store(function, Ordering::Release);
        }
        let status = if function.is_null() { Status::NOT_INITIALIZED } else { call(function) };
        FORWARDING.set(reentered);
        status
    }
}

/// `symbol` without the suffixes for its version and its default stream.
pub(crate) fn base_name(symbol: &str) -> &str {
    symbol.split_once('_').map_or(symbol, |(name, _)| name)
}

/// Exports the listed functions, and makes `HOOKS` of them.
///
/// Each line has the version of CUDA that brought the function, its symbol and that of its
/// per-thread form, its arguments, and the body that handles a [`Call`](crate::calls::Call).
macro_rules! hooks {
    ($call:ident; $(
        $since:literal [$symbol:ident $(, $threaded:ident)?] $arguments:tt => $body:expr;
    )*) => {
        $(
            hooks!(@export $call, $since, $symbol, false, $arguments, $body);
            $(hooks!(@export $call, $since, $threaded, true, $arguments, $body);)?
        )*

        pub(crate) static HOOKS: &[&crate::hook::Hook] =
            &[$(&$symbol::HOOK, $(&$threaded::HOOK,)?)*];
    };
    (@export $call:ident, $since:literal, $symbol:ident, $per_thread:literal,
        ($($argument:ident: $type:ty),*), $body:expr) => {
        #[allow(non_snake_case, reason = "it is named after its function")]
        mod $symbol {
            pub(super) static HOOK: crate::hook::Hook = crate::hook::Hook::new(
                concat!(stringify!($symbol), "\0"),
                $since,
                $per_thread,
                || super::$symbol as *mut _,
            );
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $symbol($($argument: $type),*) -> Status {
            let forward = || {
                $symbol::HOOK.forward(|function| {
                    type Function = unsafe extern "C" fn($($type),*) -> Status;
                    // SAFETY: the function has this one's symbol, and so its signature and contract.
                    unsafe { std::mem::transmute::<*mut c_void, Function>(function)($($argument),*) }
                })
            };
            Call::handle(&$symbol::HOOK, &forward, |$call| {
                #[allow(unused_unsafe, reason = "most handlers are unsafe")]
                // SAFETY: the program keeps the contract of the function that this one replaces.
                unsafe { $body }
            })
        }
    };
}

pub(crate) use hooks;

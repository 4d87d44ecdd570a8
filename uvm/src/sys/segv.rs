//! Taking `SIGSEGV` ahead of the program's own handlers, whenever it installs them.
//!
//! The program's `sigaction` and `signal` are replaced here, so that its handler goes behind ours
//! and it never learns of ours. A library that was loaded with `dlopen` cannot replace them. Then
//! [`reclaim`] puts ours in front again. The displaced handler may pass signals on to the entry
//! point that it found, so each reclaim uses another, with a successor of its own.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::{mem, ptr};

use libc::{SIG_DFL, SIG_IGN, SIGSEGV, sighandler_t, siginfo_t, ucontext_t};

use super::Errno;
use crate::Access;

/// A data access that has faulted.
pub(crate) struct Touch<'a> {
    pub(crate) address: usize,
    pub(crate) access: Access,
    /// The stack pointer and the program counter.
    pub(crate) registers: Option<(u64, u64)>,
    context: &'a ucontext_t,
}

/// Says whether a touch should be tried again. It may do only what is safe in a signal handler.
pub(crate) type Serve = fn(&Touch<'_>) -> bool;
type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// The parts of uvm that serve faults, each at addresses of its own.
#[derive(Clone, Copy)]
pub(crate) enum Server {
    Pages,
    Freeze,
}

static SERVERS: [OnceLock<Serve>; 2] = [const { OnceLock::new() }; 2];
static ENTRY_POINTS: [Handler; 8] = [
    enter::<0>, enter::<1>, enter::<2>, enter::<3>, enter::<4>, enter::<5>, enter::<6>, enter::<7>,
];
static SUCCESSORS: [Successor; 8] = [const { Successor::new() }; 8];
/// How many entry points have been used.
static USED: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    /// The C library's `sigaction`, under a name that nothing replaces.
    fn __sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
}

/// What the program wants done with the signal.
struct Successor {
    handler: AtomicUsize,
    flags: AtomicI32,
    mask: AtomicU64,
}

impl Successor {
    const fn new() -> Self {
        Self {
            handler: AtomicUsize::new(SIG_DFL),
            flags: AtomicI32::new(0),
            mask: AtomicU64::new(0),
        }
    }

    fn set(&self, action: &libc::sigaction) {
        self.flags.store(action.sa_flags, SeqCst);
        self.mask.store(bits(&action.sa_mask), SeqCst);
        self.handler.store(action.sa_sigaction, SeqCst);
    }

    fn get(&self) -> libc::sigaction {
        action(self.handler.load(SeqCst), self.flags.load(SeqCst), self.mask.load(SeqCst))
    }
}

/// The 64 signals of `set`, as the kernel has them.
fn bits(set: &libc::sigset_t) -> u64 {
    // SAFETY: a set begins with that word.
    unsafe { ptr::from_ref(set).cast::<u64>().read() }
}

fn action(handler: sighandler_t, flags: c_int, mask: u64) -> libc::sigaction {
    // SAFETY: all zeros is a `sigaction`, and its mask begins with the kernel's word.
    unsafe {
        let mut action =
            libc::sigaction { sa_sigaction: handler, sa_flags: flags, ..mem::zeroed() };
        (&raw mut action.sa_mask).cast::<u64>().write(mask);
        action
    }
}

/// Installs `new`, if there is one, and returns what was installed.
fn exchange(new: Option<&libc::sigaction>) -> libc::sigaction {
    let mut old = action(SIG_DFL, 0, 0);
    // SAFETY: the only handlers that are installed this way are this module's.
    unsafe { __sigaction(SIGSEGV, new.map_or(ptr::null(), ptr::from_ref), &mut old) };
    old
}

fn entry_point_of(action: &libc::sigaction) -> Option<usize> {
    ENTRY_POINTS.iter().position(|&entry| entry as sighandler_t == action.sa_sigaction)
}

fn install_entry_point(index: usize) {
    // Every signal is blocked, because a handler that ran on top could overflow a small signal stack.
    let flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART;
    exchange(Some(&action(ENTRY_POINTS[index] as sighandler_t, flags, u64::MAX)));
}

/// Has `serve` see every faulting access first, from now on.
pub(crate) fn install(server: Server, serve: Serve) {
    SERVERS[server as usize].get_or_init(|| serve);
    reclaim();
}

/// Puts uvm's handler in front again, if it is in use and another has replaced it.
pub fn reclaim() {
    _ = front();
}

/// The entry point that is in front.
fn front() -> Option<usize> {
    SERVERS.iter().find_map(OnceLock::get)?;
    let current = exchange(None);
    entry_point_of(&current).or_else(|| {
        let is_before_it =
            |&index: &usize| SUCCESSORS[index].handler.load(SeqCst) == current.sa_sigaction;
        let unused = || {
            USED.fetch_update(SeqCst, SeqCst, |used| (used < ENTRY_POINTS.len()).then(|| used + 1))
        };
        let index = (0..USED.load(SeqCst)).find(is_before_it).or_else(|| unused().ok())?;
        SUCCESSORS[index].set(&current);
        install_entry_point(index);
        Some(index)
    })
}

impl Touch<'_> {
    /// # Safety
    ///
    /// Both are what the kernel gave a handler.
    unsafe fn of<'a>(info: *const siginfo_t, context: *const c_void) -> Option<Touch<'a>> {
        // SAFETY: passed on to the caller.
        let (info, context) = unsafe { (info.as_ref()?, context.cast::<ucontext_t>().as_ref()?) };
        // SAFETY: a signal that the kernel raises for a fault has an address.
        let address = (info.si_code > 0).then(|| unsafe { info.si_addr() }.addr())?;
        #[cfg(target_arch = "x86_64")]
        let (access, registers) = {
            const WRITE: u64 = 1 << 1;
            const FETCH: u64 = 1 << 4;
            let register = |name: c_int| context.uc_mcontext.gregs[name as usize] as u64;
            let error = Some(register(libc::REG_ERR)).filter(|error| error & FETCH == 0)?;
            let access = if error & WRITE == 0 { Access::Read } else { Access::Write };
            (access, Some((register(libc::REG_RSP), register(libc::REG_RIP))))
        };
        // Taking a read for a write costs only a duplicate.
        #[cfg(not(target_arch = "x86_64"))]
        let (access, registers) = (Access::Write, None);
        Some(Touch { address, access, registers, context })
    }

    /// Whether a signal is waiting that the thread would take, were it not in this handler.
    pub(crate) fn is_interrupted(&self) -> bool {
        let mut pending = action(SIG_DFL, 0, 0).sa_mask;
        // SAFETY: the call only writes `pending`.
        unsafe { libc::sigpending(&mut pending) };
        bits(&pending) & !bits(&self.context.uc_sigmask) != 0
    }
}

extern "C" fn enter<const INDEX: usize>(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let errno = Errno::last_raw();
    // SAFETY: they come from the kernel, perhaps through another handler.
    let touch = unsafe { Touch::of(info, context) };
    let mut servers = SERVERS.iter().filter_map(OnceLock::get);
    let is_served = touch.is_some_and(|touch| servers.any(|serve| serve(&touch)));
    Errno::set_raw(errno);
    if !is_served {
        // SAFETY: as above.
        unsafe { pass_on(&SUCCESSORS[INDEX], signal, info, context) };
    }
}

/// Does what the kernel would have done without uvm.
///
/// # Safety
///
/// The arguments are a handler's.
unsafe fn pass_on(
    successor: &Successor,
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut c_void,
) {
    let libc::sigaction { sa_sigaction: handler, sa_flags: flags, sa_mask, .. } = successor.get();
    // SAFETY: the caller vouches for the arguments, and the program for its handler.
    unsafe {
        let was_sent = info.as_ref().is_none_or(|info| info.si_code <= 0);
        if handler == SIG_IGN && was_sent {
            return;
        } else if handler == SIG_IGN || handler == SIG_DFL {
            // A fault happens again when this returns, and a signal that was sent is sent again.
            exchange(Some(&action(SIG_DFL, 0, 0)));
            if was_sent {
                libc::raise(signal);
            }
            return;
        }
        if flags & libc::SA_RESETHAND != 0 {
            successor.set(&action(SIG_DFL, 0, 0));
        }
        if let Some(context) = context.cast::<ucontext_t>().as_ref() {
            let own = if flags & libc::SA_NODEFER == 0 { 1 << (SIGSEGV - 1) } else { 0 };
            let mask = action(SIG_DFL, 0, bits(&context.uc_sigmask) | bits(&sa_mask) | own).sa_mask;
            libc::pthread_sigmask(libc::SIG_SETMASK, &mask, ptr::null_mut());
        }
        // A handler that takes only the signal ignores the other two registers.
        mem::transmute::<sighandler_t, Handler>(handler)(signal, info, context);
    }
}

/// The definition of `name` that comes after this one. It is looked up once, because a signal
/// handler may make the later calls.
fn next(known: &AtomicUsize, name: &CStr) -> Option<usize> {
    if known.load(SeqCst) == 0 {
        // SAFETY: the name is a C string.
        known.store(
            unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }.expose_provenance(),
            SeqCst,
        );
    }
    Some(known.load(SeqCst)).filter(|&found| found != 0)
}

/// Makes `new` what the program wants done, and returns what it wanted before. Returns none if
/// that is no business of uvm's.
fn replace_successor(signal: c_int, new: Option<libc::sigaction>) -> Option<libc::sigaction> {
    let index = (signal == SIGSEGV).then(front)??;
    let old = SUCCESSORS[index].get();
    match new.map(|new| (entry_point_of(&new), new)) {
        Some((Some(earlier), _)) => install_entry_point(earlier),
        Some((None, new)) => SUCCESSORS[index].set(&new),
        None => {}
    }
    Some(old)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    type Function =
        unsafe extern "C" fn(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int;
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: the caller keeps the contract of the function that this one replaces.
    unsafe {
        let Some(before) = replace_successor(signal, new.as_ref().copied()) else {
            let next =
                next(&NEXT, c"sigaction").map(|next| mem::transmute::<usize, Function>(next));
            return next.unwrap_or(__sigaction)(signal, new, old);
        };
        old.as_mut().into_iter().for_each(|old| *old = before);
    }
    0
}

macro_rules! replace_signal {
    ($($name:ident = $symbol:literal with $flags:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(signal: c_int, handler: sighandler_t) -> sighandler_t {
            type Function = unsafe extern "C" fn(c_int, sighandler_t) -> sighandler_t;
            static NEXT: AtomicUsize = AtomicUsize::new(0);
            let (new, mut old) = (action(handler, $flags, 0), action(SIG_DFL, 0, 0));
            // SAFETY: the caller keeps the contract of the function that this one replaces.
            unsafe {
                match (replace_successor(signal, Some(new)), next(&NEXT, $symbol)) {
                    (Some(old), _) => old.sa_sigaction,
                    (None, Some(next)) => mem::transmute::<usize, Function>(next)(signal, handler),
                    // The program is linked statically.
                    (None, None) if __sigaction(signal, &new, &mut old) == 0 => old.sa_sigaction,
                    (None, None) => libc::SIG_ERR,
                }
            }
        }
    )*};
}

replace_signal! {
    signal = c"signal" with libc::SA_RESTART;
    __sysv_signal = c"__sysv_signal" with libc::SA_RESETHAND | libc::SA_NODEFER;
}

//! The userfaultfd, with the calls that the `userfaultfd` crate lacks.

use std::ffi::c_void;
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::stat::fstat;
use userfaultfd::{Event, FeatureFlags, RegisterMode, Uffd};

use super::{Errno, descriptor, memory};
use crate::{ErrorKind, Result, Span};

const API: u64 = 0xAA;
const USER_MODE_ONLY: i32 = 1;
const FEATURES: FeatureFlags = FeatureFlags::PAGEFAULT_FLAG_WP.union(FeatureFlags::THREAD_ID);
/// `UFFD_FEATURE_EXACT_ADDRESS`, from Linux 5.18. Without it, a fault names only its page.
const EXACT_ADDRESS: u64 = 1 << 11;
/// Modes of `UFFDIO_MOVE` and `UFFDIO_COPY`.
const DONT_WAKE: u64 = 1;
const PROTECTED: u64 = 2;

mod ioctl {
    #![allow(unreachable_pub, reason = "the macros declare public functions")]

    #[repr(C)]
    pub struct Handshake {
        pub api: u64,
        pub features: u64,
        pub ioctls: u64,
    }

    /// `struct uffdio_move` and `struct uffdio_copy`, which have the same layout.
    #[repr(C)]
    pub struct Transfer {
        pub to: u64,
        pub from: u64,
        pub length: u64,
        pub mode: u64,
        pub moved: i64,
    }

    /// `struct uffdio_continue`.
    #[repr(C)]
    pub struct Continuation {
        pub start: u64,
        pub length: u64,
        pub mode: u64,
        pub mapped: i64,
    }

    nix::ioctl_readwrite!(continue_pages, 0xAA, 0x07, Continuation);
    nix::ioctl_write_int_bad!(create, nix::request_code_none!(0xAA, 0x00));
    nix::ioctl_readwrite!(handshake, 0xAA, 0x3F, Handshake);
    nix::ioctl_readwrite!(move_pages, 0xAA, 0x05, Transfer);
    nix::ioctl_readwrite!(copy_pages, 0xAA, 0x03, Transfer);
}

/// A move or a copy that stopped early, after `moved` bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Short {
    pub(crate) moved: usize,
    pub(crate) errno: Errno,
}

#[derive(Debug)]
pub(crate) struct Userfault {
    uffd: Uffd,
    user_mode_only: bool,
}

/// A userfaultfd of the caller's own, opened in a way that ordinary users are allowed to.
pub fn open_userfaultfd() -> Result<Uffd> {
    Userfault::open(true).map(Userfault::into_inner)
}

impl Userfault {
    /// Opens a descriptor that also sees the faults of system calls, if that is wanted and allowed.
    pub(crate) fn open(user_mode_only: bool) -> Result<Self> {
        Self::with(user_mode_only, FEATURES.bits() | EXACT_ADDRESS)
            .or_else(|_| Self::with(user_mode_only, FEATURES.bits()))
            .map_err(explain_refusal)
    }

    fn with(user_mode_only: bool, features: u64) -> Result<Self, Errno> {
        let full = if user_mode_only { None } else { by_call(0).ok().or_else(by_device) };
        let user_mode_only = full.is_none();
        let fd = full.map_or_else(|| by_call(USER_MODE_ONLY), Ok)?;
        let fd = descriptor::raise(fd).map_err(|_| Errno::EMFILE)?;

        let mut request = ioctl::Handshake { api: API, features, ioctls: 0 };
        // SAFETY: `request` has the layout of `struct uffdio_api`.
        unsafe { ioctl::handshake(fd.as_raw_fd(), &mut request) }?;
        // SAFETY: the descriptor is a userfaultfd, and ours to give away.
        let uffd = unsafe { Uffd::from_raw_fd(fd.into_raw_fd()) };
        Ok(Self { uffd, user_mode_only })
    }

    pub(crate) fn into_inner(self) -> Uffd {
        self.uffd
    }

    pub(crate) fn is_user_mode_only(&self) -> bool {
        self.user_mode_only
    }

    /// Reports touches of absent pages, and writes to protected ones, in `span`.
    pub(crate) fn watch(&self, span: Span) -> Result<(), Errno> {
        self.register(span, RegisterMode::MISSING | RegisterMode::WRITE_PROTECT)
    }

    /// Whether all of `span` is in one mapping that is registered.
    pub(crate) fn is_registered(&self, span: Span) -> bool {
        let (start, length) = (span.start().address() as u64, span.bytes() as u64);
        let mut request = ioctl::Continuation { start, length, mode: DONT_WAKE, mapped: 0 };
        // SAFETY: the layout is right. For anonymous memory the call checks the range, and then fails.
        unsafe { ioctl::continue_pages(self.uffd.as_raw_fd(), &mut request) != Err(Errno::ENOENT) }
    }

    /// Lets pages be moved into `span`.
    ///
    /// A destination must be registered, but any mode will do. With this one the kernel still
    /// fills absent pages by itself, so populating a frame is not a fault (invariant 4).
    pub(crate) fn accept_moves(&self, span: Span) -> Result<(), Errno> {
        self.register(span, RegisterMode::WRITE_PROTECT)
    }

    fn register(&self, span: Span, mode: RegisterMode) -> Result<(), Errno> {
        self.uffd.register_with_mode(start(span), span.bytes(), mode).map(drop).map_err(errno)
    }

    pub(crate) fn protect(&self, span: Span) -> Result<(), Errno> {
        self.uffd.write_protect(start(span), span.bytes()).map_err(errno)
    }

    pub(crate) fn unprotect(&self, span: Span) -> Result<(), Errno> {
        self.uffd.remove_write_protection(start(span), span.bytes(), false).map_err(errno)
    }

    /// Makes the threads that wait in `span` try their touch again.
    pub(crate) fn wake(&self, span: Span) -> Result<(), Errno> {
        self.uffd.wake(start(span), span.bytes()).map_err(errno)
    }

    /// One `UFFDIO_MOVE` of `length` bytes. It wakes nobody.
    ///
    /// # Safety
    ///
    /// The caller owns both ranges, and any touch of `from` from now on is a fault that will be
    /// served.
    pub(crate) unsafe fn move_pages(
        &self,
        from: usize,
        to: usize,
        length: usize,
    ) -> Result<(), Short> {
        // SAFETY: passed on to the caller.
        match unsafe { self.transfer(ioctl::move_pages, from, to, length, DONT_WAKE) } {
            // If Linux 6.18 has to wait for a small page, it moves that, fails to count it, and then
            // finds it in the way. Those pages are the only copy.
            Err(Short { moved: 0, errno: Errno::EEXIST }) if memory::is_absent(from) => {
                Err(Short { moved: procfs::page_size() as usize, errno: Errno::EAGAIN })
            }
            outcome => outcome,
        }
    }

    /// One `UFFDIO_COPY` of `length` bytes into new, write-protected pages. It wakes nobody.
    ///
    /// # Safety
    ///
    /// The caller owns both ranges.
    pub(crate) unsafe fn copy_protected(
        &self,
        from: usize,
        to: usize,
        length: usize,
    ) -> Result<(), Short> {
        // SAFETY: passed on to the caller.
        unsafe { self.transfer(ioctl::copy_pages, from, to, length, DONT_WAKE | PROTECTED) }
    }

    unsafe fn transfer(
        &self,
        call: unsafe fn(RawFd, *mut ioctl::Transfer) -> nix::Result<libc::c_int>,
        from: usize,
        to: usize,
        length: usize,
        mode: u64,
    ) -> Result<(), Short> {
        let (from, to, length) = (from as u64, to as u64, length as u64);
        let mut request = ioctl::Transfer { to, from, length, mode, moved: 0 };
        // SAFETY: `request` has the layout that `call` expects, and the caller owns the ranges.
        match unsafe { call(self.uffd.as_raw_fd(), &mut request) } {
            Ok(_) => Ok(()),
            Err(errno) => Err(Short { moved: usize::try_from(request.moved).unwrap_or(0), errno }),
        }
    }

    /// Prepares to read the messages, for the life of the process.
    pub(crate) fn listen(&self) -> Result<Listener, Errno> {
        fcntl(self.fd(), FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let epoll = descriptor::raise(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?.0);
        let epoll = Epoll(epoll.map_err(|_| Errno::EMFILE)?);
        epoll.add(self.fd(), EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        // If the file were closed, every chunk that is away would read as zeros (invariant 5).
        descriptor::keep_alive(self.uffd.as_raw_fd());
        Ok(Listener { epoll, identity: self.identity()? })
    }

    /// The next message, if one has arrived. It fails if the program has closed the descriptor.
    pub(crate) fn take_event(&self, listener: &Listener) -> Result<Option<Event>, Errno> {
        if self.identity()? != listener.identity {
            return Err(Errno::EBADF);
        }
        match self.uffd.read_event().map_err(errno) {
            Err(Errno::EINTR) => Ok(None),
            read => read,
        }
    }

    fn identity(&self) -> Result<(u64, u64), Errno> {
        fstat(self.fd()).map(|status| (status.st_dev, status.st_ino))
    }

    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `uffd` keeps it open.
        unsafe { BorrowedFd::borrow_raw(self.uffd.as_raw_fd()) }
    }
}

/// What the readers of a userfaultfd sleep on. Unlike `poll`, it follows the file and not its
/// number, so they wake for a fault even after the program has closed that.
#[derive(Debug)]
pub(crate) struct Listener {
    epoll: Epoll,
    identity: (u64, u64),
}

impl Listener {
    /// Sleeps until a fault may have arrived.
    pub(crate) fn wait(&self) -> Result<(), Errno> {
        match self.epoll.wait(&mut [EpollEvent::empty()], EpollTimeout::NONE) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(errno) => Err(errno),
        }
    }
}

fn start(span: Span) -> *mut c_void {
    std::ptr::without_provenance_mut(span.start().address())
}

fn errno(error: userfaultfd::Error) -> Errno {
    match error {
        userfaultfd::Error::SystemError(errno) => Errno::from_raw(errno as i32),
        _ => Errno::EIO,
    }
}

fn by_call(flags: i32) -> Result<OwnedFd, Errno> {
    // SAFETY: the call takes only flags.
    let fd =
        Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | flags) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

fn by_device() -> Option<OwnedFd> {
    let device = File::options().read(true).write(true).open("/dev/userfaultfd").ok()?;
    // SAFETY: the request takes only flags.
    let fd = unsafe { ioctl::create(device.as_raw_fd(), libc::O_CLOEXEC) }.ok()?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Some(unsafe { OwnedFd::from_raw_fd(fd) })
}

fn explain_refusal(errno: Errno) -> crate::Error {
    ErrorKind::Unavailable.error(match errno {
        Errno::EPERM | Errno::EACCES | Errno::ENOSYS => format!(
            "userfaultfd is blocked or missing ({errno:?}). Docker and Podman block it by default: \
             unset UVM_FAULTS, or run with the seccomp profile in docs/containers.md"
        ),
        Errno::EINVAL => "this kernel's userfaultfd lacks write protection: \
                          unset UVM_FAULTS, or use Linux 5.14 or later (6.10 on Arm)"
            .to_owned(),
        _ => format!("cannot open a userfaultfd: {errno}"),
    })
}

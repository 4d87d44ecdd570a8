//! Delaying system calls and making them fail, with a seccomp filter that asks a closure.
//!
//! A filter covers the thread that sets it and the threads started from that one afterwards. So one
//! that is set before the process's first runtime covers the fault service, and a later one does not.

use std::mem::{offset_of, zeroed};
use std::sync::mpsc;
use std::thread;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, seccomp_data};
use nix::errno::Errno;
use uvm_runtime::Mover;

/// The calls with some number whose argument at some index has some value, under a mask.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    number: libc::c_long,
    index: usize,
    mask: u32,
    value: u32,
}

impl Call {
    pub(crate) const USERFAULTFD: Self =
        Self { number: libc::SYS_userfaultfd, index: 0, mask: 0, value: 0 };
    pub(crate) const HANDSHAKE: Self = Self::with(libc::SYS_ioctl, 1, 0xC018_AA3F);
    pub(crate) const MOVE: Self = Self::with(libc::SYS_ioctl, 1, 0xC028_AA05);
    pub(crate) const COPY: Self = Self::with(libc::SYS_ioctl, 1, 0xC028_AA03);
    pub(crate) const WAKE: Self = Self::with(libc::SYS_ioctl, 1, 0x8010_AA02);
    pub(crate) const PROTECT: Self = Self::with(libc::SYS_ioctl, 1, 0xC018_AA06);
    pub(crate) const POPULATE: Self =
        Self::with(libc::SYS_madvise, 2, libc::MADV_POPULATE_WRITE as _);
    const REMAP: Self = Self::with(
        libc::SYS_mremap,
        3,
        (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP) as _,
    );

    const fn with(number: libc::c_long, index: usize, value: u32) -> Self {
        Self { number, index, mask: u32::MAX, value }
    }

    /// The call with which `mover` moves frames.
    pub(crate) fn of(mover: Mover) -> Self {
        if mover == Mover::Move { Self::MOVE } else { Self::REMAP }
    }

    /// Shows the arguments of each such call to `answer`, which runs on a thread of its own. The
    /// call waits for it, and goes ahead unless it returns an error.
    pub(crate) fn intercept(
        self,
        mut answer: impl FnMut([u64; 6]) -> Result<(), Errno> + Send + 'static,
    ) {
        let (installed, listener) = mpsc::channel();
        // It is started first, so that the filter does not cover it.
        thread::spawn(move || {
            let listener = listener.recv().unwrap();
            while has_call(listener) {
                // SAFETY: all zeros is a request, and each ioctl gets the structure that it expects.
                unsafe {
                    let mut request: libc::seccomp_notif = zeroed();
                    if libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut request) != 0
                    {
                        // The call was interrupted, or its thread has ended.
                        continue;
                    }
                    let (error, flags) = match answer(request.data.args) {
                        Ok(()) => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as _),
                        Err(errno) => (-(errno as i32), 0),
                    };
                    let mut reply =
                        libc::seccomp_notif_resp { id: request.id, val: 0, error, flags };
                    libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut reply);
                }
            }
        });
        installed.send(self.install()).unwrap();
    }

    /// Sets the filter, and returns the descriptor on which its calls are announced.
    fn install(self) -> libc::c_int {
        let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0);
        let mut steps = [
            load(offset_of!(seccomp_data, nr)),
            step(BPF_JMP | BPF_JEQ, self.number as u32, 4),
            load(offset_of!(seccomp_data, args) + 8 * self.index),
            step(libc::BPF_ALU | libc::BPF_AND, self.mask, 0),
            step(BPF_JMP | BPF_JEQ, self.value, 1),
            step(BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0),
            step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
        ];
        let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        nix::sys::prctl::set_no_new_privs().unwrap();
        let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
        // SAFETY: `program` points to its steps, which the kernel copies.
        let listener = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) };
        Errno::result(listener).expect("seccomp filters are allowed") as libc::c_int
    }
}

/// Waits for a call, unless every thread that the filter covered has ended.
fn has_call(listener: libc::c_int) -> bool {
    let mut state = libc::pollfd { fd: listener, events: libc::POLLIN, revents: 0 };
    // SAFETY: `state` is the one entry that it is told of.
    unsafe { libc::poll(&raw mut state, 1, -1) };
    state.revents & libc::POLLHUP == 0
}

/// Stops a migration halfway: its sources are parked, its chunks are busy, and no lock is held.
///
/// It works by delaying the call that gives pages to a new frame.
pub(crate) struct Gate {
    closings: mpsc::Sender<(mpsc::Sender<()>, mpsc::Receiver<()>)>,
}

impl Gate {
    pub(crate) fn install() -> Self {
        let (closings, closed) = mpsc::channel();
        let gate = Self { closings };
        Call::POPULATE.intercept(move |_| {
            if let Ok((reached, opened)) = closed.try_recv() {
                _ = reached.send(());
                _ = opened.recv();
            }
            Ok(())
        });
        gate
    }

    /// Calls `start`, waits for it to set off a migration into a new frame, and calls `meanwhile`
    /// with that halfway.
    pub(crate) fn halfway<S, R>(
        &self,
        start: impl FnOnce() -> S,
        meanwhile: impl FnOnce(S) -> R,
    ) -> R {
        let ((reached, arrival), (_open_on_drop, opened)) = (mpsc::channel(), mpsc::channel());
        self.closings.send((reached, opened)).unwrap();
        let started = start();
        arrival.recv().unwrap();
        meanwhile(started)
    }
}

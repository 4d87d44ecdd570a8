//! Descriptors that uvm keeps in a process which does not know about them.
//!
//! A program may start with its standard streams closed and open them later, close every descriptor
//! that it did not open, and get those numbers again for files of its own.

use std::fs::File;
use std::io::{self, Read, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::stat::fstat;

/// The first number above the standard streams.
const LOWEST: RawFd = 3;

/// An open file whose number is above the standard streams', and is not used once it has come to
/// mean another file.
#[derive(Debug)]
pub struct Kept {
    file: ManuallyDrop<File>,
    identity: (u64, u64),
}

impl Kept {
    /// Keeps `file`. It is closed on `exec`.
    pub fn new(file: impl Into<OwnedFd>) -> io::Result<Self> {
        let file = File::from(raise(file.into())?);
        Ok(Self { identity: identity(&file)?, file: ManuallyDrop::new(file) })
    }

    /// The file, unless the program has closed it.
    pub fn get(&self) -> io::Result<&File> {
        match identity(&self.file) {
            Ok(found) if found == self.identity => Ok(&self.file),
            _ => Err(io::Error::other("the program has closed a descriptor of uvm's")),
        }
    }
}

/// The same file under a number above the standard streams'.
pub(crate) fn raise(file: OwnedFd) -> io::Result<OwnedFd> {
    let number = fcntl(&file, FcntlArg::F_DUPFD_CLOEXEC(LOWEST))?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(number) })
}

fn identity(file: &File) -> io::Result<(u64, u64)> {
    Ok(fstat(file).map(|status| (status.st_dev, status.st_ino))?)
}

impl Read for Kept {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.get()?.read(buffer)
    }
}

impl Write for Kept {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.get()?.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        if self.get().is_ok() {
            // SAFETY: this is the last use of the field.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}

/// Keeps the file that is open as `number` alive for good, whatever the program closes.
///
/// A thread takes a table of descriptors of its own, with only this one in it. Where the kernel
/// refuses that, the file lasts only as long as the program leaves it open.
pub(crate) fn keep_alive(number: RawFd) {
    let (done, wait) = crossbeam::channel::bounded::<()>(0);
    let anchor = move || {
        // SAFETY: the first call gives this thread a copy of the table, and both close only there.
        let is_alone = unsafe {
            libc::syscall(libc::SYS_close_range, number + 1, u32::MAX, libc::CLOSE_RANGE_UNSHARE)
                == 0
                && libc::syscall(libc::SYS_close_range, 0, number - 1, 0) == 0
        };
        drop(done);
        while is_alone && nix::unistd::sleep(u32::MAX) > 0 {}
    };
    if super::spawn::spawn_service(c"uvm-anchor", anchor).is_ok() {
        _ = wait.recv();
    }
}

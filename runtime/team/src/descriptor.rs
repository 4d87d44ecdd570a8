//! Handing an open file to another process of the same machine.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use bytemuck::{Pod, Zeroable};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::stat::{FileStat, fstat, stat};

/// Where a file is open, and its identity, which tells it from whatever may take its number.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Descriptor {
    process: u64,
    number: u64,
    identity: [u64; 2],
}

impl Descriptor {
    pub(crate) fn of(file: &File) -> io::Result<Self> {
        let (process, number) = (std::process::id().into(), file.as_raw_fd() as u64);
        Ok(Self { process, number, identity: identity(fstat(file)?) })
    }

    /// Opens the file: from this process's own descriptor of that number if it has one, which its
    /// children then do not inherit, and else through `/proc`.
    pub(crate) fn open(self, writable: bool) -> io::Result<File> {
        if let Some(file) = self.inherited() {
            return Ok(file);
        }
        let path = format!("/proc/{}/fd/{}", self.process, self.number);
        let file = match stat(path.as_str()).map(identity) {
            Ok(found) if found == self.identity => {
                File::options().read(true).write(writable).open(&path)
            }
            Ok(_) => Err(io::Error::other("it is another file")),
            Err(errno) => Err(errno.into()),
        };
        file.map_err(|error| io::Error::new(error.kind(), format!("{path}: {error}")))
    }

    fn inherited(self) -> Option<File> {
        // SAFETY: until it proves to be ours it is only looked at, which fails if it is not open.
        let original = unsafe { BorrowedFd::borrow_raw(self.number.try_into().ok()?) };
        fstat(original).ok().filter(|&found| identity(found) == self.identity)?;
        fcntl(original, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).ok()?;
        original.try_clone_to_owned().ok().map(File::from)
    }
}

fn identity(status: FileStat) -> [u64; 2] {
    [status.st_dev, status.st_ino]
}

//! Handing an open file to another process of the same machine.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;

use bytemuck::{Pod, Zeroable};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

/// Where a file is open, and its identity, which tells it from whatever may take its number.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Descriptor {
    process: u64,
    number: u64,
    identity: [u64; 2],
}

impl Descriptor {
    pub(super) fn of(file: &File) -> io::Result<Self> {
        let (process, number) = (std::process::id().into(), file.as_raw_fd() as u64);
        Ok(Self { process, number, identity: identity(&file.metadata()?) })
    }

    /// Opens the file: from this process's own descriptor of that number if it has one, which its
    /// children then do not inherit, and else through `/proc`.
    pub(super) fn open(self, writable: bool) -> io::Result<File> {
        if let Some(file) = self.inherited() {
            return Ok(file);
        }
        let path = format!("/proc/{}/fd/{}", self.process, self.number);
        let file = fs::metadata(&path).and_then(|found| match identity(&found) == self.identity {
            true => File::options().read(true).write(writable).open(&path),
            false => Err(io::Error::other("it is another file")),
        });
        file.map_err(|error| io::Error::new(error.kind(), format!("{path}: {error}")))
    }

    fn inherited(self) -> Option<File> {
        // SAFETY: it is only duplicated, which fails if it is not open, until it proves to be ours.
        let original = unsafe { BorrowedFd::borrow_raw(self.number.try_into().ok()?) };
        let file = File::from(original.try_clone_to_owned().ok()?);
        let is_ours = identity(&file.metadata().ok()?) == self.identity;
        (is_ours && fcntl(original, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).is_ok()).then_some(file)
    }
}

fn identity(metadata: &Metadata) -> [u64; 2] {
    [metadata.dev(), metadata.ino()]
}

//! The file that `uvm trace` has a program write.
//!
//! Nothing here empties or moves an earlier trace. The first process that records replaces it in
//! place, so it keeps its links and its mode, and however the run ends the file holds one or the
//! other.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};
use uvm_runtime::internal::trace::{is_sibling, is_stream, stamp};

/// A file that no other `uvm trace` uses until this is dropped.
pub(super) struct Destination<'a> {
    path: &'a Path,
    /// Whether it was made for this run. Then it goes again if it stays empty.
    is_new: bool,
    stamp: String,
    earlier_siblings: BTreeSet<PathBuf>,
    /// The reservation is named after the inode, whose number is not reused while it is open.
    _reserved: (Option<UnixDatagram>, File),
}

impl<'a> Destination<'a> {
    /// None if `path` is a stream, which is written as it is and cannot be read back.
    pub(super) fn claim(path: &'a Path) -> Result<Option<Self>> {
        ensure!(!path.is_dir(), "it is a directory");
        if is_stream(path) {
            return Ok(None);
        }
        let is_new = !path.exists();
        let file = File::options().append(true).create(true).open(path)?;
        let reservation = reserve(&file);
        let is_reserved = matches!(&reservation, Err(it) if it.kind() == io::ErrorKind::AddrInUse);
        if is_reserved || is_being_written(path) {
            bail!("another program is being traced to it: choose another file with -o");
        }
        Ok(Some(Self {
            path,
            is_new,
            stamp: stamp(path).unwrap_or_default(),
            earlier_siblings: siblings(path),
            _reserved: (reservation.ok(), file),
        }))
    }

    /// What the file's stamp was before the run.
    pub(super) fn stamp(&self) -> &str {
        &self.stamp
    }

    /// The files that this run has written.
    pub(super) fn traces(&self) -> Vec<PathBuf> {
        let is_written = !self.is_empty() && stamp(self.path).is_some_and(|it| it != self.stamp);
        let own = is_written.then(|| self.path.to_owned());
        own.into_iter().chain(&siblings(self.path) - &self.earlier_siblings).collect()
    }

    /// The files that look like this run's, and are not.
    pub(super) fn stale(&self) -> Vec<&PathBuf> {
        self.earlier_siblings.iter().filter(|path| path.exists()).collect()
    }

    fn is_empty(&self) -> bool {
        fs::metadata(self.path).is_ok_and(|about| about.len() == 0)
    }
}

impl Drop for Destination<'_> {
    fn drop(&mut self) {
        if self.is_new && self.is_empty() {
            _ = self.path.canonicalize().and_then(fs::remove_file);
        }
    }
}

/// Takes a name for `file` in the abstract socket namespace, which the kernel frees however this
/// process ends. A lock on the file would shut out the program too.
fn reserve(file: &File) -> io::Result<UnixDatagram> {
    let about = file.metadata()?;
    let name = format!("uvm-trace-{}-{}", about.dev(), about.ino());
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)
}

/// Whether a process that records has locked it.
fn is_being_written(path: &Path) -> bool {
    let lock = File::open(path).map(|file| Flock::lock(file, FlockArg::LockSharedNonblock));
    matches!(lock, Ok(Err((_, Errno::EWOULDBLOCK))))
}

/// The traces that further processes have written beside `output`.
fn siblings(output: &Path) -> BTreeSet<PathBuf> {
    let directory = output.parent().filter(|parent| !parent.as_os_str().is_empty());
    let entries = fs::read_dir(directory.unwrap_or(".".as_ref())).into_iter().flatten().flatten();
    let paths = entries.map(|entry| output.with_file_name(entry.file_name()));
    paths.filter(|path| is_sibling(output, path)).collect()
}

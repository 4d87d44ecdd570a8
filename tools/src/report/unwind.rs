//! Finding a function's return address from the stack pointer alone, on x86-64.
//!
//! Elsewhere a leaf function keeps it in a register that the trace does not have.

use std::fs::File;

use addr2line::gimli::{self, BaseAddresses, CfaRule, EhFrame, UnwindContext, UnwindSection};
use object::{Architecture, Object, ObjectSection, ObjectSegment, ReadCache, ReadRef};

/// The parts of an executable or a shared library that unwinding needs.
pub(super) struct Image {
    file: ReadCache<File>,
    /// Each one's offset in the file, its length and its address.
    segments: Vec<(u64, u64, u64)>,
    /// The address and the contents of `.eh_frame`.
    tables: Option<(u64, Vec<u8>)>,
}

impl Image {
    pub(super) fn new(file: File) -> Option<Self> {
        let file = ReadCache::new(file);
        let elf = object::File::parse(&file).ok()?;
        let segments =
            elf.segments().map(|it| (it.file_range().0, it.file_range().1, it.address()));
        let tables = elf.section_by_name(".eh_frame");
        let tables = tables.filter(|_| elf.architecture() == Architecture::X86_64);
        let tables = tables.and_then(|it| Some((it.address(), it.data().ok()?.to_vec())));
        let segments = segments.collect();
        Some(Self { file, segments, tables })
    }

    /// The address that the file's own tables use for the byte at `offset`.
    pub(super) fn address_of(&self, offset: u64) -> Option<u64> {
        self.segments.iter().find_map(|&(start, length, address)| {
            address.checked_add(offset.checked_sub(start).filter(|&within| within < length)?)
        })
    }

    /// How far the stack pointer at `address` is from the caller's.
    pub(super) fn frame_size(&self, address: u64) -> Option<u64> {
        let (base, bytes) = self.tables.as_ref()?;
        let tables = EhFrame::new(bytes, gimli::LittleEndian);
        let (bases, mut context) =
            (BaseAddresses::default().set_eh_frame(*base), UnwindContext::new());
        let function = tables.fde_for_address(&bases, address, EhFrame::cie_from_offset).ok()?;
        let row = function.unwind_info_for_address(&tables, &bases, &mut context, address).ok()?;
        match *row.cfa() {
            CfaRule::RegisterAndOffset { register: gimli::X86_64::RSP, offset } => {
                offset.try_into().ok()
            }
            CfaRule::RegisterAndOffset { register: gimli::X86_64::RBP, .. } => {
                prologue_size(self.code(function.initial_address(), 32)?)
            }
            _ => None,
        }
    }

    fn code(&self, address: u64, bytes: u64) -> Option<&[u8]> {
        let offset = self.segments.iter().find_map(|&(offset, length, start)| {
            offset.checked_add(address.checked_sub(start).filter(|&within| within < length)?)
        })?;
        (&self.file).read_bytes_at(offset, bytes).ok()
    }
}

/// The frame of a function that counts from `rbp`, which the trace lacks, going by what its first
/// instructions push and reserve.
fn prologue_size(code: &[u8]) -> Option<u64> {
    const END_BRANCH: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    const SAVE_RBP: &[u8] = &[0x55, 0x48, 0x89, 0xe5];
    let mut code = code.strip_prefix(END_BRANCH).unwrap_or(code).strip_prefix(SAVE_RBP)?;
    let mut size = 16;
    loop {
        match *code {
            // push
            [0x50..=0x57, ref rest @ ..] | [0x41, 0x50..=0x57, ref rest @ ..] => {
                (size, code) = (size + 8, rest);
            }
            // sub rsp
            [0x48, 0x83, 0xec, bytes, ..] => return Some(size + u64::from(bytes)),
            [0x48, 0x81, 0xec, a, b, c, d, ..] => {
                return Some(size + u64::from(u32::from_le_bytes([a, b, c, d])));
            }
            _ => return Some(size),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prologue_tells_its_frame() {
        let pushes = [0x55, 0x48, 0x89, 0xe5, 0x41, 0x57, 0x53];
        let followed = |rest: &[u8]| prologue_size(&[&pushes, rest].concat());
        assert_eq!(followed(&[0x89, 0xf8]), Some(32));
        assert_eq!(followed(&[0x48, 0x83, 0xec, 0x20]), Some(64));
        assert_eq!(followed(&[0x48, 0x81, 0xec, 0, 1, 0, 0]), Some(288));
        assert_eq!(prologue_size(&pushes[1..]), None);
    }
}

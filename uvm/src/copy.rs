//! Bulk copies that go around the cache.
//!
//! A migrated chunk is far larger than a core's cache, so ordinary stores would read each line of
//! the destination only to overwrite it. Non-temporal stores skip that read.

#![allow(unsafe_code)]

/// Pointers and lengths given to this module are multiples of this.
pub const GRAIN: usize = 4096;

/// Copies `length` bytes. They are visible to other threads on return.
///
/// # Safety
///
/// As [`std::ptr::copy_nonoverlapping`], and everything is a multiple of [`GRAIN`].
pub unsafe fn stream(from: *const u8, to: *mut u8, length: usize) {
    debug_assert!((from.addr() | to.addr() | length).is_multiple_of(GRAIN));
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the processor has AVX; the rest is passed on to the caller.
        return unsafe { stream_avx(from, to, length) };
    }
    // SAFETY: passed on to the caller.
    unsafe { from.copy_to_nonoverlapping(to, length) }
}

/// Written in assembly because managed memory holds padding and pointers, which may be copied but
/// not loaded as integers.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream_avx(from: *const u8, to: *mut u8, length: usize) {
    if length == 0 {
        return;
    }
    // SAFETY: the loop moves 128 aligned bytes a turn and stops at `length`, a multiple of that.
    // The fence orders the non-temporal stores before whatever follows.
    unsafe {
        std::arch::asm!(
            "2:",
            "vmovaps ymm0, [rsi]",
            "vmovaps ymm1, [rsi + 32]",
            "vmovaps ymm2, [rsi + 64]",
            "vmovaps ymm3, [rsi + 96]",
            "vmovntps [rdi], ymm0",
            "vmovntps [rdi + 32], ymm1",
            "vmovntps [rdi + 64], ymm2",
            "vmovntps [rdi + 96], ymm3",
            "add rsi, 128",
            "add rdi, 128",
            "sub rcx, 128",
            "jnz 2b",
            "sfence",
            "vzeroupper",
            inout("rsi") from => _,
            inout("rdi") to => _,
            inout("rcx") length => _,
            clobber_abi("C"),
            options(nostack),
        );
    }
}

/// Whether two ranges hold the same bytes.
///
/// # Safety
///
/// Both are readable for `length` bytes, and nothing writes them meanwhile.
pub(crate) unsafe fn same(left: *const u8, right: *const u8, length: usize) -> bool {
    // SAFETY: passed on to the caller.
    unsafe { libc::memcmp(left.cast(), right.cast(), length) == 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Copy, PartialEq)]
    #[repr(align(4096))]
    struct Page([u8; GRAIN]);

    #[test]
    fn copies_exactly_the_bytes_asked_for() {
        let from = [Page(std::array::from_fn(|i| (i % 251) as u8)); 2];
        let mut to = [Page([7; GRAIN]); 3];
        // SAFETY: both arrays are aligned and hold at least two pages.
        unsafe { stream(from.as_ptr().cast(), to.as_mut_ptr().cast(), 2 * GRAIN) };
        assert!(to[..2] == from && to[2] == Page([7; GRAIN]));
    }
}

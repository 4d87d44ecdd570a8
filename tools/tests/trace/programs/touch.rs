//! Touches a chunk on each marked line.

use std::hint::black_box;

#[unsafe(no_mangle)]
unsafe extern "C" fn touch(start: *mut u64, chunk: usize) -> u64 {
    // SAFETY: the caller passes eight chunks.
    let words = unsafe { std::slice::from_raw_parts_mut(start, 8 * chunk) };
    let length = black_box(999);
    words[0] = 7; // faults here
    let sum = black_box(words[chunk..][..length].iter().map(Clone::clone).sum::<u64>()); // faults
    let copy = black_box(words[2 * chunk..][..length].to_vec()); // faults
    let text = black_box(format!("{}", words[3 * chunk])); // faults
    sum + copy[0] + text.len() as u64
}

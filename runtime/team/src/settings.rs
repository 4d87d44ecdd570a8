//! The size of the symmetric heap, as the environment gives it.

use uvm::{CHUNK_SIZE, GIB, KIB, MIB, Result, TIB, fail, parse_size, setting};

const DEFAULT_HEAP_SIZE: usize = GIB;

pub(crate) fn heap_size() -> Result<usize> {
    type Parse = fn(&str) -> Result<usize>;
    let spellings: [(_, Parse); 3] = [
        ("UVM_SYMMETRIC_SIZE", parse_size),
        ("SHMEM_SYMMETRIC_SIZE", parse_openshmem_size),
        ("SMA_SYMMETRIC_SIZE", parse_openshmem_size),
    ];
    let mut sizes = spellings.into_iter().filter_map(|(name, parse)| {
        let checked = |text: &str| match parse(text)? {
            size @ 1..=TIB => Ok(size.next_multiple_of(CHUNK_SIZE)),
            _ => fail!(InvalidValue, "the symmetric heap can be 1 byte to 1 TiB, not {text}"),
        };
        setting(name, checked).transpose()
    });
    sizes.next().unwrap_or(Ok(DEFAULT_HEAP_SIZE))
}

/// Reads any number that is not negative, and then perhaps `k`, `m`, `g` or `t` in either case.
/// OpenSHMEM ignores whatever follows that letter, and lets the heap be larger than was asked.
fn parse_openshmem_size(text: &str) -> Result<usize> {
    let units = [('k', KIB), ('m', MIB), ('g', GIB), ('t', TIB)];
    let lower = text.to_ascii_lowercase();
    let first = units.iter().filter_map(|&(letter, unit)| Some((lower.find(letter)?, unit))).min();
    let (end, unit) = first.unwrap_or((lower.len(), 1));
    match lower[..end].trim_end().parse::<f64>() {
        Ok(number) if number >= 0.0 => Ok((number * unit as f64).ceil() as usize),
        _ => parse_size(text),
    }
    .map(|size| size.max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn openshmem_sizes_are_read_in_every_spelling() {
        for (text, size) in [
            ("20kk", 20 * KIB),
            ("3.1M", 3_250_586),
            (".5m", 512 * KIB),
            ("2Gbytes", 2 * GIB),
            ("1 tg", TIB),
            ("1e9", 1_000_000_000),
            ("2.5E-1g", 256 * MIB),
            ("4096.5", 4097),
            ("+7", 7),
            ("0", 1),
            ("1_024 MiB", GIB),
        ] {
            assert_eq!(parse_openshmem_size(text), Ok(size), "{text}");
        }
        for text in ["", "m", "-1", "-0.5g", "nan", "12Q", "1,5G", "lots"] {
            assert!(parse_openshmem_size(text).is_err(), "{text}");
        }
    }
}

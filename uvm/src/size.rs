//! Sizes as people write them.

use std::fmt;

use crate::{ErrorKind, Result};

/// 2¹⁰ bytes.
pub const KIB: usize = 1 << 10;
/// 2²⁰ bytes.
pub const MIB: usize = 1 << 20;
/// 2³⁰ bytes.
pub const GIB: usize = 1 << 30;
/// 2⁴⁰ bytes.
pub const TIB: usize = 1 << 40;

const UNITS: [(char, usize); 4] = [('T', TIB), ('G', GIB), ('M', MIB), ('K', KIB)];

/// Reads a size such as `512M`, `512MiB`, `1.5 gb` or `536870912`. Every unit is binary.
///
/// # Errors
///
/// [`ErrorKind::InvalidValue`] if the text is not a size, or the size overflows.
pub fn parse_size(text: &str) -> Result<usize> {
    let invalid = |why: &str| ErrorKind::InvalidValue.error(format_args!("{text:?} {why}"));
    let malformed = || invalid("is not a size: write it like 512M, 1.5GiB or 536870912");

    let plain = text.trim().replace('_', "").to_ascii_uppercase();
    let digits = plain.find(|c: char| !c.is_ascii_digit() && c != '.');
    let (number, suffix) = plain.split_at(digits.unwrap_or(plain.len()));
    let unit = match suffix.trim_start() {
        "" | "B" => 1,
        suffix => {
            let names = |letter| matches!(suffix.strip_prefix(letter), Some("" | "I" | "B" | "IB"));
            UNITS.iter().find(|unit| names(unit.0)).ok_or_else(malformed)?.1
        }
    };
    let bytes = if number.contains('.') || number.is_empty() {
        let bytes = number.parse::<f64>().map_err(|_| malformed())? * unit as f64;
        if unit == 1 {
            return Err(invalid("has a fraction but no unit: write it like 1.5G"));
        }
        (bytes < usize::MAX as f64).then_some(bytes.ceil() as usize)
    } else {
        number.parse::<usize>().ok().and_then(|count| count.checked_mul(unit))
    };
    bytes.ok_or_else(|| invalid("is too large"))
}

/// Displays a number of bytes in the largest binary unit that fits, as in `1.5 GiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match UNITS.iter().find(|unit| self.0 >= unit.1) {
            Some(&(letter, unit)) => {
                format!("{} {letter}iB", (self.0 as f64 / unit as f64 * 100.0).round() / 100.0)
            }
            None => format!("{} B", self.0),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_sizes_as_people_type_them() {
        for text in ["512M", "512MiB", "512 mb", " 512Mi ", "536870912", "536_870_912 B", ".5g"] {
            assert_eq!(parse_size(text), Ok(512 * MIB), "{text}");
        }
        assert_eq!(parse_size("1.5 gb"), Ok(3 * GIB / 2));
        assert_eq!(parse_size("3T"), Ok(3 * TIB));
    }

    #[test]
    fn names_the_text_it_cannot_read() {
        for text in ["", "M", "-1", "1,5G", "1.5", "1.2.3G", "12Q", "1e9", "99999999999T", "é"] {
            let error = parse_size(text).unwrap_err();
            assert!(error.to_string().contains(&format!("{text:?}")), "{error}");
        }
    }

    #[test]
    fn displays_in_the_largest_unit() {
        let shown = [0, 1023, 2 * MIB, 3 * GIB / 2].map(|n| Bytes(n).to_string());
        assert_eq!(shown, ["0 B", "1023 B", "2 MiB", "1.5 GiB"]);
    }
}

//! What the readers of graph files share.

use anyhow::{Context, Result, anyhow};

/// The edges of a file, by their nodes' ids.
#[derive(Default)]
pub(super) struct Listing {
    pub(super) pairs: Vec<[u64; 2]>,
    /// Whether each edge leads both ways.
    pub(super) is_undirected: bool,
    /// Nodes that exist even if no edge has them.
    pub(super) declared: Vec<u64>,
}

pub(super) fn numbered_lines(text: &str) -> impl Iterator<Item = (u64, &str)> {
    (1..).zip(text.lines().flat_map(|line| line.split('\r')))
}

/// Calls `read` with a numbered line, which any error then names.
pub(super) fn at_line<T>(
    (number, line): (u64, &str),
    read: impl FnOnce(&str) -> Result<T>,
) -> Result<T> {
    read(line).with_context(|| format!("line {number}, {}", quote(line)))
}

pub(super) fn parse_id(field: &str) -> Result<u64> {
    // R and NumPy write whole numbers with exponents. From 1e11 on spreadsheets do too, rounded.
    let scientific = || {
        let number: f64 = field.parse().ok().filter(|_| field.contains(['e', 'E']))?;
        (number.fract() == 0.0 && (0.0..1e11).contains(&number)).then_some(number as u64)
    };
    // A table with a missing value anywhere is saved with all its numbers as decimals.
    let plain = field.strip_suffix(".0").unwrap_or(field).parse().ok();
    plain.or_else(scientific).ok_or_else(|| {
        anyhow!(
            "{} is not a node id, which is a whole number from 0 to 2^64 - 1; comments start with #",
            quote(field)
        )
    })
}

/// `text` in quotes, with control characters escaped, and cut short if it is long.
fn quote(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

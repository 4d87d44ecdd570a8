//! Reading a graph from a sparse matrix in the Matrix Market format. Entry `i j` is an edge from
//! node `i` to node `j`, whatever its value.

use anyhow::{Context, Result, bail, ensure};

use super::items_in;
use super::listing::{Listing, at_line, numbered_lines, parse_id};

/// Whether `text` begins as such a file does. Some programs write one `%` instead of two.
pub(super) fn recognises(text: &str) -> bool {
    let first = text.split_whitespace().next().unwrap_or_default();
    first.starts_with('%') && first.trim_start_matches('%').eq_ignore_ascii_case("MatrixMarket")
}

pub(super) fn read(text: &str) -> Result<Listing> {
    let mut lines = numbered_lines(text).filter(|(_, line)| !line.trim().is_empty());
    let banner = lines.next().context("it is empty")?;
    let (width, is_undirected) = at_line(banner, read_banner)?;
    let mut lines = lines.filter(|(_, line)| !line.trim_start().starts_with('%'));
    let (nodes, entries) = at_line(lines.next().context("it has no line of sizes")?, read_sizes)?;

    let entry = |line: &str| {
        let cells: Vec<_> = line.split_whitespace().collect();
        ensure!(cells.len() == width, "the first line says that an entry has {width} numbers");
        let ends = [parse_id(cells[0])?, parse_id(cells[1])?];
        ensure!(ends.iter().all(|end| (1..=nodes).contains(end)), "nodes go from 1 to {nodes}");
        Ok(ends)
    };
    let pairs = lines.map(|line| at_line(line, entry)).collect::<Result<Vec<_>>>()?;
    let found = pairs.len() as u64;
    ensure!(found == entries, "its line of sizes promises {entries} entries, and it has {found}");
    Ok(Listing { pairs, is_undirected, declared: (1..=nodes).collect() })
}

/// The numbers in each entry, and whether only one triangle is stored.
fn read_banner(line: &str) -> Result<(usize, bool)> {
    let line = line.to_ascii_lowercase();
    let [_, "matrix", "coordinate", field, symmetry] =
        line.split_whitespace().collect::<Vec<_>>()[..]
    else {
        bail!("only a sparse matrix is a graph: expected `matrix coordinate FIELD SYMMETRY`");
    };
    let width = match field {
        "pattern" => 2,
        "real" | "double" | "integer" => 3,
        "complex" => 4,
        _ => bail!("the field is not pattern, real, integer or complex"),
    };
    match symmetry {
        "general" => Ok((width, false)),
        "symmetric" | "skew-symmetric" | "hermitian" => Ok((width, true)),
        _ => bail!("the symmetry is not general, symmetric, skew-symmetric or hermitian"),
    }
}

/// The numbers of nodes and of entries.
fn read_sizes(line: &str) -> Result<(u64, u64)> {
    let sizes: Option<Vec<u64>> = line.split_whitespace().map(|size| size.parse().ok()).collect();
    let Some(&[rows, columns, entries]) = sizes.as_deref() else {
        bail!("expected the numbers of rows, columns and entries");
    };
    ensure!(rows == columns, "the matrix is not square, so its rows and columns are not one graph");
    let fits = items_in((rows as usize).saturating_mul(32), 1).is_ok();
    ensure!(fits, "so many nodes do not fit in the memory that is available");
    Ok((rows, entries))
}

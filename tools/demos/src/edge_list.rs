//! Reading edge lists as people save them.

use anyhow::{Result, bail, ensure};

use super::listing::{Listing, at_line, numbered_lines, parse_id};

/// What headers call the two ends of an edge, in lower case and without punctuation.
const SOURCE_NAMES: [&str; 5] = ["source", "src", "from", "node1", "id1"];
const TARGET_NAMES: [&str; 6] = ["target", "dst", "dest", "to", "node2", "id2"];
const NAME_ENDINGS: [&str; 5] = ["", "id", "node", "nodeid", "ination"];
/// Cells that look like comments. Skipping one would lose its edge unnoticed.
const SPREADSHEET_ERRORS: [&str; 7] =
    ["#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"];

pub(super) fn read(text: &str) -> Result<Listing> {
    let (mut reader, mut listing, mut mark) = (Reader::default(), Listing::default(), None);
    for numbered @ (_, line) in numbered_lines(text) {
        if listing.pairs.is_empty() && mark.is_none() {
            mark = at_line(numbered, is_marked_undirected)?;
        }
        listing.pairs.extend(at_line(numbered, |_| reader.edge(line))?);
    }
    listing.is_undirected = mark.or(reader.is_undirected).unwrap_or(false);
    Ok(listing)
}

/// What `line` says of the graph's edges, if it is a comment in the manner of SNAP or KONECT.
fn is_marked_undirected(line: &str) -> Result<Option<bool>> {
    let Some(comment) = line.trim_start().strip_prefix(['#', '%']) else { return Ok(None) };
    let comment = comment.to_lowercase();
    let words: Vec<_> =
        comment.split(|c: char| !c.is_alphabetic()).filter(|it| !it.is_empty()).collect();
    let says = |(index, &word): (usize, &&str)| {
        let is_denied = index > 0 && ["not", "non"].contains(&words[index - 1]);
        ["directed", "undirected"]
            .iter()
            .position(|&it| it == word)
            .map(|it| (it == 1) != is_denied)
    };
    match words.first() {
        Some(&"bip") => bail!("the graph is bipartite, and its two kinds of node share their ids"),
        Some(&"sym") => Ok(Some(true)),
        _ => Ok(words.iter().enumerate().find_map(says)),
    }
}

/// Turns lines into edges.
#[derive(Default)]
struct Reader {
    /// None until the first line with anything in it.
    layout: Option<Layout>,
    /// What the edges so far say of themselves, in a column such as Gephi writes.
    is_undirected: Option<bool>,
}

/// What the first line says of the others. Columns other than the two ends are not used.
#[derive(Clone, Copy)]
enum Layout {
    /// A header of `width` columns, with the source and the target at `ends`.
    Named { width: usize, ends: [usize; 2] },
    /// An edge with `width` values. If it shows no table, runs of tabs only line the values up.
    Bare { width: usize, is_table: bool },
}

impl Reader {
    fn edge(&mut self, line: &str) -> Result<Option<[u64; 2]>> {
        if let Some(error) = SPREADSHEET_ERRORS.iter().find(|&error| line.starts_with(error)) {
            bail!("{error} is a spreadsheet's error, not a node id");
        }
        let (mut cells, is_tabbed) = cells(line);
        let Some(used) = cells.iter().rposition(|cell| !cell.is_empty()).map(|last| last + 1)
        else {
            return Ok(None);
        };
        if self.layout.is_none() && !cells.iter().any(|cell| looks_numeric(cell)) {
            self.layout =
                Some(Layout::Named { width: used, ends: ends_in_header(&cells[..used])? });
            return Ok(None);
        }

        let values = cells.iter().filter(|cell| !cell.is_empty()).count();
        let is_table = cells.len() > 2 && !cells[..2].contains(&"");
        let ends = match *self.layout.get_or_insert(Layout::Bare { width: values, is_table }) {
            Layout::Named { width, ends } => {
                ensure!(
                    (used..=cells.len()).contains(&width),
                    "it has {} columns, and the header names {width}",
                    cells.len()
                );
                ends
            }
            Layout::Bare { width, is_table } => {
                ensure!(
                    (values..=cells.len()).contains(&width) || values < 2,
                    "it has {values} columns, and the first edge has {width}: write one edge on each line"
                );
                if is_tabbed && !is_table && values == width {
                    cells.retain(|cell| !cell.is_empty());
                }
                [0, 1]
            }
        };
        let is = |kind| cells.iter().any(|cell| cell.eq_ignore_ascii_case(kind));
        if is("directed") || is("undirected") {
            let before = *self.is_undirected.get_or_insert(is("undirected"));
            ensure!(before == is("undirected"), "directed and undirected edges are mixed");
        }
        let id = |column: usize| match cells.get(column) {
            None | Some(&"") => bail!("an edge needs two node ids, and one is missing"),
            Some(cell) => parse_id(cell),
        };
        Ok(Some([id(ends[0])?, id(ends[1])?]))
    }
}

/// The cells of `line` without its comment and their quotes, and whether tabs separate them.
fn cells(line: &str) -> (Vec<&str>, bool) {
    let line = line.split('#').next().filter(|line| !line.trim_start().starts_with('%'));
    let line = line.unwrap_or_default();
    let separates = |&separator: &char| {
        line.trim().contains(separator)
            && (separator != '\t' || !line.contains(",\t"))
            && split(line.trim(), |c| c == separator).nth(1).is_some()
    };
    let separator = ['\t', ';', '|', ','].into_iter().find(separates);
    let cells = split(line, |c| separator.map_or(c.is_whitespace(), |separator| c == separator));
    let cells = cells.filter(|cell| separator.is_some() || !cell.is_empty());
    (cells.map(|cell| unquote(cell.trim())).collect(), separator == Some('\t'))
}

/// Splits `line`, but not within double quotes, nor within the braces of NetworkX's attributes.
fn split(line: &str, is_separator: impl Fn(char) -> bool) -> impl Iterator<Item = &str> {
    let (mut quoted, mut depth) = (false, 0usize);
    line.split(move |c| {
        match c {
            '"' if depth == 0 => quoted = !quoted,
            '{' if !quoted => depth += 1,
            '}' if !quoted => depth = depth.saturating_sub(1),
            _ => {}
        }
        !quoted && depth == 0 && is_separator(c)
    })
}

fn unquote(field: &str) -> &str {
    let inside = |quote| field.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).map_or(field, str::trim)
}

fn looks_numeric(field: &str) -> bool {
    field.trim_start_matches(['-', '+']).starts_with(|c: char| c.is_ascii_digit())
}

/// The columns that the header names as the source and the target, or else its only two.
fn ends_in_header(names: &[&str]) -> Result<[usize; 2]> {
    let column = |stems: &[&str]| {
        names.iter().position(|name| {
            let name = name.replace(|c: char| !c.is_alphanumeric(), "").to_lowercase();
            let mut endings = stems.iter().filter_map(|stem| name.strip_prefix(stem));
            endings.any(|ending| NAME_ENDINGS.contains(&ending))
        })
    };
    match (column(&SOURCE_NAMES).zip(column(&TARGET_NAMES)), names) {
        (Some(ends), _) => Ok(ends.into()),
        // A column of row numbers has no name.
        (None, ["", _, _]) => Ok([1, 2]),
        (None, [first, _]) if !first.is_empty() => Ok([0, 1]),
        _ => bail!("the header does not say where edges lead: name two columns source and target"),
    }
}

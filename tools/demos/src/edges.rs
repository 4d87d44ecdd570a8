//! Graphs, and reading them from edge lists as people save them.

use std::borrow::Cow;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::{items_in, text};

/// What headers call the two ends of an edge, in lower case and without punctuation.
const SOURCE_NAMES: [&str; 5] = ["source", "src", "from", "node1", "id1"];
const TARGET_NAMES: [&str; 6] = ["target", "dst", "dest", "to", "node2", "id2"];
const NAME_ENDINGS: [&str; 5] = ["", "id", "node", "nodeid", "ination"];
/// Cells that look like comments. Skipping one would lose its edge unnoticed.
const SPREADSHEET_ERRORS: [&str; 7] =
    ["#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"];

/// A directed graph, with one edge at least. An edge that is listed twice counts twice.
#[derive(Debug, PartialEq, Eq)]
pub struct Graph {
    /// The id of each node, rising.
    pub(super) ids: Vec<u64>,
    /// The positions in `ids` of each edge's source and target.
    pub(super) edges: Vec<[u32; 2]>,
}

impl Graph {
    /// A random graph that takes about `size` bytes, at four for each edge and `node_bytes` for
    /// each node. Low ids attract more edges.
    pub(super) fn random(size: usize, node_bytes: usize) -> Result<Self> {
        const DEGREE: usize = 16;
        let nodes = items_in(size.saturating_mul(3), 3 * (node_bytes + DEGREE * size_of::<u32>()))
            .context("with its list of edges, a graph takes three times its --size")?;
        let count = u32::try_from(nodes).context("the graph would have more than 2^32 nodes")?;
        let mut random = fastrand::Rng::with_seed(1);
        let mut edge = || {
            let highest = random.u32(..count);
            [random.u32(..count), random.u32(..=highest)]
        };
        Ok(Self {
            ids: (0..count.into()).collect(),
            edges: (0..nodes * DEGREE).map(|_| edge()).collect(),
        })
    }

    /// Reads the edge list at `path`, or on standard input for `-`.
    pub fn read(path: &Path) -> Result<Self> {
        let (name, mut bytes) = (path.display(), Vec::new());
        let mut file = text::open(path).with_context(|| format!("cannot open {name}"))?;
        file.read_to_end(&mut bytes).with_context(|| format!("cannot read {name}"))?;
        Self::parse(&bytes).with_context(|| name.to_string())
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let text = decode(bytes)?;
        let (mut reader, mut pairs) = (Reader::default(), Vec::new());
        for (number, line) in (1u64..).zip(text.lines().flat_map(|line| line.split('\r'))) {
            let edge = reader.edge(line);
            pairs.extend(edge.with_context(|| format!("line {number}, {}", quote(line)))?);
        }
        ensure!(!pairs.is_empty(), "there are no edges: write two node ids on each line");

        let mut ids = pairs.as_flattened().to_vec();
        ids.sort_unstable();
        ids.dedup();
        ids.shrink_to_fit();
        ensure!(u32::try_from(ids.len()).is_ok(), "there are more than 2^32 nodes");
        let position = |id| ids.partition_point(|&lower| lower < id) as u32;
        let edges = pairs.into_iter().map(|pair| pair.map(position)).collect();
        Ok(Self { ids, edges })
    }

    /// How many edges leave each node.
    pub(super) fn degrees(&self) -> Vec<u64> {
        let mut degrees = vec![0; self.ids.len()];
        self.edges.iter().for_each(|&[from, _]| degrees[from as usize] += 1);
        degrees
    }
}

/// Takes UTF-16 with a byte order mark, and anything else as UTF-8: only comments and headers can
/// hold more than ASCII.
fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units).into()
    };
    Ok(match bytes {
        [0x1f, 0x8b, ..] => bail!("it is compressed: pipe it through zcat to `--input -`"),
        _ if bytes.starts_with(b"%%MatrixMarket") => {
            bail!("it is a Matrix Market file: remove its first line and its line of sizes")
        }
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest),
    })
}

/// Turns lines into edges.
#[derive(Default)]
struct Reader {
    /// None until the first line with anything in it.
    layout: Option<Layout>,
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
                    width > 2 || values <= 2,
                    "it has {values} columns, and the first edge has {width}"
                );
                if is_tabbed && !is_table && values == width {
                    cells.retain(|cell| !cell.is_empty());
                }
                [0, 1]
            }
        };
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

fn parse_id(field: &str) -> Result<u64> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_one_graph_however_it_was_saved() {
        let expected = Graph { ids: vec![7, 30, 1 << 40], edges: vec![[1, 0], [0, 2]] };
        let texts = [
            "30 7\n7 BIG",
            "# Directed graph\n# FromNodeId\tToNodeId\n30\t7\n7\tBIG\n",
            "% asym\n\n  30   7  \n\n\t7\t\tBIG # the last\n\n",
            "source,target\r\n30,7\r\n7,BIG\r\n,\r\n",
            "\u{feff}30, 7\r7,\tBIG\r",
            "\"node 1\";\"node 2\"\n\"30\";\"7\"\n'7';'BIG';\n",
            "Weight|To Node|from_id\n0,5|7|30\n2|BIG|7\n",
            "3e+01 7.000000000000000000e+00\n7E0 BIG\n",
            ",a,b\n0,30.0,7.0\n1,7.0,BIG.0\n",
            "\ta\tb\n0\t30\t7\n1\t7\tBIG\n",
            "30 7 {'weight': 3, 'colour': 'red'}\n7 BIG {}\n",
            "src dst data\n30 7 {'weight': 3, 'colour': 'red'}\n7 BIG {}\n",
            "label,node1,node2,weight\n\"a, b; c\",30,7,\n,7,BIG,2\n",
            "label\tfrom\tto\tweight\n\t30\t7\t1\nb\t7\tBIG\t\n",
            "30\t\t7\t\t0.5\n7\tBIG\t2\n",
        ];
        for text in texts.map(|text| text.replace("BIG", "1099511627776")) {
            assert_eq!(Graph::parse(text.as_bytes()).unwrap(), expected, "{text:?}");
            let units = "\u{feff}".encode_utf16().chain(text.encode_utf16().filter(|&u| u < 128));
            for order in [u16::to_le_bytes, u16::to_be_bytes] {
                let bytes: Vec<u8> = units.clone().flat_map(order).collect();
                assert_eq!(Graph::parse(&bytes).unwrap(), expected, "{text:?} in UTF-16");
            }
        }
    }

    #[test]
    fn names_the_line_that_it_cannot_read() {
        let cases: [(&[u8], &str); 22] = [
            (b"1 2\r\n\r\n# note\r\n3 x\r\n", r#"line 4, "3 x": "x" is not a node id"#),
            (b"1 x\n1 2\n", r#"line 1, "1 x": "x" is not"#),
            (b"-1 -2\n1 2\n", r#"line 1, "-1 -2": "-1" is not"#),
            (b"alice bob\nbob carol\n", r#"line 2, "bob carol": "bob" is not"#),
            (b"1 2\n3\n", r#"line 2, "3": an edge needs two node ids"#),
            (b"1,2,5\n3,,4\n", r#"line 2, "3,,4": an edge needs two node ids"#),
            (b"from\tto\tw\n3\t\t5\n", r#"line 2, "3\t\t5": an edge needs two node ids"#),
            (b"1\t2\t5\n3\t\t5\n", r#"line 2, "3\t\t5": an edge needs two node ids"#),
            (b"1\t2\t\n\t4\t5\n", r#"line 2, "\t4\t5": an edge needs two node ids"#),
            (b"from to w\n3 5\n", "it has 2 columns, and the header names 3"),
            (b"from to\n1 30 7\n", "it has 3 columns, and the header names 2"),
            (b"edge_id,source_ip,dest_ip\n1,2,3\n", "name two columns source and target"),
            (b",a,b,c\n0,1,2,3\n", "name two columns source and target"),
            (b"1 2\n3 4 5\n", r#"line 2, "3 4 5": it has 3 columns"#),
            (b"1,2\n#N/A,3\n", "line 2, \"#N/A,3\": #N/A is a spreadsheet's error"),
            (b"1,1.23457E+12\n", r#""1.23457E+12" is not"#),
            (b"1 2.5\n", r#""2.5" is not"#),
            (b"\"1,234\",5\n", "line 1"),
            (b"1 18446744073709551616\n", "from 0 to 2^64 - 1"),
            (b"from,to\n# nothing\n", "there are no edges"),
            (b"\x1f\x8b\x08\0", "zcat"),
            (b"%%MatrixMarket matrix coordinate real general\n2 2 1\n1 2 0.5\n", "Matrix Market"),
        ];
        for (text, expected) in cases {
            let error = format!("{:#}", Graph::parse(text).unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }
}

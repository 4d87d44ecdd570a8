//! Graphs, made up or read from a file.

use std::borrow::Cow;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::listing::Listing;
use super::{edge_list, items_in, matrix_market, text};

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

    /// Reads the edge list or the Matrix Market file at `path`, or on standard input for `-`.
    pub fn read(path: &Path) -> Result<Self> {
        let (name, mut bytes) = (path.display(), Vec::new());
        let mut file = text::open(path).with_context(|| format!("cannot open {name}"))?;
        file.read_to_end(&mut bytes).with_context(|| format!("cannot read {name}"))?;
        Self::parse(&bytes).with_context(|| name.to_string())
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let text = decode(bytes)?;
        let read =
            if matrix_market::recognises(&text) { matrix_market::read } else { edge_list::read };
        let Listing { mut pairs, is_undirected, declared: mut ids } = read(&text)?;
        ensure!(!pairs.is_empty(), "there are no edges: write two node ids on each line");
        if is_undirected {
            add_reverses(&mut pairs);
        }

        ids.extend(pairs.as_flattened());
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

/// Adds the reverse of each edge, unless the file lists that itself.
fn add_reverses(pairs: &mut Vec<[u64; 2]>) {
    let mut listed = pairs.clone();
    listed.sort_unstable();
    let reverses = listed.iter().map(|&[from, to]| [to, from]);
    pairs.extend(reverses.filter(|reverse| listed.binary_search(reverse).is_err()));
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
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest),
    })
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
    fn an_undirected_graph_has_each_edge_both_ways() {
        for text in [
            "%%MatrixMarket matrix coordinate pattern symmetric\n% note\n3 3 3\n3 1\n3 2\n2 2\n",
            "\u{feff}%matrixmarket MATRIX coordinate real skew-symmetric\r\n\r\n3 3 3\r\n3 1 -2\r\n3 2 1e3\r\n2 2 0",
            "%%MatrixMarket matrix coordinate integer general\n3 3 5\n3 1 1\n1 3 1\n3 2 1\n2 3 1\n2 2 1\n",
            "# Undirected graph: star.txt\n3 1\n3 2\n2 2\n",
            "# The graph is not directed\n3 1\n1 3\n3 2\n2 2\n",
            "% sym unweighted\n% 3 3 3\n3 1\n3 2\n2 2\n",
            "Source,Target,Type\n3,1,Undirected\n3,2,Undirected\n2,2,Undirected\n",
        ] {
            let mut graph = Graph::parse(text.as_bytes()).unwrap();
            graph.edges.sort_unstable();
            assert_eq!(graph.edges, [[0, 2], [1, 1], [1, 2], [2, 0], [2, 1]], "{text:?}");
        }
        let directed = Graph::parse(b"# Directed graph, from an undirected one\n1 2\n# undirected");
        assert_eq!(directed.unwrap().edges, [[0, 1]]);
    }

    #[test]
    fn a_matrix_keeps_its_lone_nodes_and_must_be_whole() {
        let parse = |rest| Graph::parse(format!("%%MatrixMarket matrix {rest}").as_bytes());
        assert_eq!(parse("coordinate pattern general\n3 3 1\n3 1").unwrap().ids, [1, 2, 3]);
        for (rest, expected) in [
            ("array real general\n1 1\n5", "only a sparse matrix"),
            ("coordinate pattern upper\n", "the symmetry is not"),
            ("coordinate pattern general\n", "no line of sizes"),
            ("coordinate pattern general\n2 3 1\n1 3", "not square"),
            ("coordinate pattern general\n2 2 2\n1 2", "promises 2 entries, and it has 1"),
            ("coordinate pattern general\n2 2 1\n0 1", r#"line 3, "0 1": nodes go from 1 to 2"#),
            ("coordinate real general\n2 2 1\n1 2", "an entry has 3 numbers"),
            ("coordinate pattern general\n99999999999999 99999999999999 1\n1 2", "do not fit"),
        ] {
            let error = format!("{:#}", parse(rest).unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn names_the_line_that_it_cannot_read() {
        let cases: [(&[u8], &str); 25] = [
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
            (b"1 2 3 4\n2 3 4\n3 1\n", r#"line 2, "2 3 4": it has 3 columns"#),
            (b"1,2,3\n2,3,4,5\n", r#"line 2, "2,3,4,5": it has 4 columns"#),
            (b"% bip unweighted\n1 1\n", "bipartite"),
            (b"source,target,type\n1,2,Directed\n2,3,Undirected\n", "are mixed"),
        ];
        for (text, expected) in cases {
            let error = format!("{:#}", Graph::parse(text).unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }
}

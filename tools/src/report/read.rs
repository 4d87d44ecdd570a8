//! Reading a trace line by line, in constant memory, whatever the file turns out to be.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Result, anyhow, bail};
use serde_json::Value;
use uvm::trace::record::{FORMAT, Header, Record, VERSION};
use uvm::{Bytes, MIB};

/// Far more than any record takes.
const LONGEST_LINE: usize = 16 * MIB;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// How files begin that could be a trace in disguise, and the way out.
const DISGUISES: [(&[u8], &str); 4] = [
    (b"\xff\xfe", "it is UTF-16: convert it to UTF-8"),
    (b"\xfe\xff", "it is UTF-16: convert it to UTF-8"),
    (b"\x1f\x8b", "it is compressed: unpack it with gunzip"),
    (b"\x28\xb5\x2f\xfd", "it is compressed: unpack it with unzstd"),
];

pub(super) struct Reader<R> {
    input: BufReader<R>,
    line: Vec<u8>,
    number: u64,
    cut_at: Option<u64>,
}

/// Checks the header. The records follow.
pub(super) fn open<R: Read>(input: R) -> Result<(Header, Reader<R>)> {
    let mut input = BufReader::with_capacity(MIB, input);
    let start = input.fill_buf()?;
    if let Some((_, cause)) = DISGUISES.iter().find(|(magic, _)| start.starts_with(magic)) {
        bail!("line 1: {cause}");
    }
    let mut reader = Reader { input, line: Vec::new(), number: 0, cut_at: None };
    if !reader.advance()? {
        bail!("it is empty, so it is not a uvm trace");
    }
    let (first, line) =
        (serde_json::from_slice(reader.text()).unwrap_or(Value::Null), reader.number);
    if first["format"] != FORMAT {
        bail!(
            "line {line}: this is not a uvm trace, which begins with a line like \
             {{\"format\":\"{FORMAT}\",\"version\":{VERSION}}}. Record one with `uvm trace`"
        );
    }
    match first["version"].as_u64() {
        Some(1..=VERSION) => {}
        Some(newer @ 1..) => bail!(
            "line {line}: the trace has format version {newer}, which is newer than the \
             {VERSION} that this uvm reads: upgrade uvm"
        ),
        _ => bail!("line {line}: the header has no valid format version"),
    }
    let header = serde_json::from_value(first).map_err(|error| anyhow!("line {line}: {error}"))?;
    Ok((header, reader))
}

impl<R: Read> Reader<R> {
    pub(super) fn next(&mut self) -> Result<Option<Record>> {
        if !self.advance()? {
            return Ok(None);
        }
        let error = match serde_json::from_slice(self.text()) {
            Ok(record) => return Ok(Some(record)),
            Err(error) => error,
        };
        let line = self.number;
        if serde_json::from_slice::<Header>(self.text()).is_ok_and(|it| it.format == FORMAT) {
            bail!("line {line}: a second trace begins here. Report each from a file of its own");
        }
        // Only the last line can be one that its writer never finished.
        let unfinished = error.is_eof() || !(error.is_data() || self.line.ends_with(b"\n"));
        if unfinished && !self.advance()? {
            self.cut_at = Some(line);
            return Ok(None);
        }
        let cause = error.to_string();
        let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
        bail!("line {line}: this is not a trace record: {cause:.200}")
    }

    /// The last line, if it was left out because it stops halfway.
    pub(super) fn cut_at(&self) -> Option<u64> {
        self.cut_at
    }

    /// Moves to the next line that is not blank, if there is one.
    fn advance(&mut self) -> Result<bool> {
        loop {
            self.line.clear();
            self.number += 1;
            let mut limited = self.input.by_ref().take(LONGEST_LINE as u64);
            match limited.read_until(b'\n', &mut self.line)? {
                0 => return Ok(false),
                LONGEST_LINE => bail!(
                    "line {}: it is too long for a uvm trace, whose lines are shorter than {}",
                    self.number,
                    Bytes(LONGEST_LINE)
                ),
                _ if self.text().is_empty() => {}
                _ => return Ok(true),
            }
        }
    }

    fn text(&self) -> &[u8] {
        self.line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.line).trim_ascii()
    }
}

//! Reading a trace line by line, in constant memory, whatever the file turns out to be.

use std::borrow::Cow;
use std::io::{BufRead, BufReader, Read};

use anyhow::{Result, anyhow, bail};
use serde::Deserialize;
use serde_json::Value;
use uvm_runtime::MIB;
use uvm_runtime::internal::Bytes;
use uvm_runtime::internal::trace::record::{Event, FORMAT, Header, Record, VERSION};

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
    gaps: Gaps,
}

/// Lines that were left out.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Gaps {
    /// The last, if it stops halfway.
    pub(super) cut_at: Option<u64>,
    /// The first of a type that this version does not know.
    pub(super) unknown_at: Option<u64>,
}

/// Checks the header. The records follow.
pub(super) fn open<R: Read>(input: R) -> Result<(Header, Reader<R>)> {
    let mut input = BufReader::with_capacity(MIB, input);
    let start = input.fill_buf()?;
    if let Some((_, cause)) = DISGUISES.iter().find(|(magic, _)| start.starts_with(magic)) {
        bail!("line 1: {cause}");
    }
    let mut reader = Reader { input, line: Vec::new(), number: 0, gaps: Gaps::default() };
    if !reader.advance()? {
        bail!("it is empty, so it is not a uvm trace");
    }
    let (line, text) = (reader.number, String::from_utf8_lossy(reader.text()));
    let first: Value = match serde_json::from_str(&text) {
        Ok(first) => first,
        Err(error) if text.contains(FORMAT) => {
            bail!("line {line}: the header is not one line of JSON: {}", cause(&error))
        }
        Err(_) => Value::Null,
    };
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
        let bytes = self.text();
        let text = str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::from);
        let error = match parse(&text) {
            Ok(record) => {
                if matches!(record.event, Event::Unknown) {
                    self.gaps.unknown_at.get_or_insert(self.number);
                }
                return Ok(Some(record));
            }
            Err(error) => error,
        };
        let line = self.number;
        if serde_json::from_str::<Header>(&text).is_ok_and(|it| it.format == FORMAT) {
            bail!("line {line}: a second trace begins here. Report each from a file of its own");
        }
        // Only the last line can be one that its writer never finished.
        let unfinished = error.is_eof() || !(error.is_data() || self.line.ends_with(b"\n"));
        if unfinished && !self.advance()? {
            self.gaps.cut_at = Some(line);
            return Ok(None);
        }
        bail!("line {line}: this is not a trace record: {}", cause(&error))
    }

    /// What was left out.
    pub(super) fn gaps(&self) -> Gaps {
        self.gaps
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

/// Buffering a record to find its type takes longer than reading it twice, so the types that make
/// up most of a trace are read twice.
fn parse(text: &str) -> serde_json::Result<Record> {
    #[derive(Deserialize)]
    struct Envelope<'a> {
        #[serde(borrow, rename = "type")]
        kind: Cow<'a, str>,
        #[serde(default)]
        time: u64,
        #[serde(default)]
        runtime: u32,
    }
    let Envelope { kind, time, runtime } = serde_json::from_str(text)?;
    let event = match &*kind {
        "fault" => Event::Fault(serde_json::from_str(text)?),
        "migration" => Event::Migration(serde_json::from_str(text)?),
        "kernel" => Event::Kernel(serde_json::from_str(text)?),
        _ => serde_json::from_str(text)?,
    };
    Ok(Record { event, time, runtime })
}

/// The start of the message, without its position: to serde, every line is the first.
fn cause(error: &serde_json::Error) -> String {
    let message = error.to_string();
    format!("{:.200}", message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause))
}

//! The report on a terminal.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::Path;

use serde::Serialize;
use serde_json::{Value, json};
use uvm_runtime::internal::Bytes;

use super::model::{Finding, Headroom, Paging, Report, Stalls, Totals};

/// The most findings and rows that are printed. The JSON has them all.
const SHOWN: usize = 15;
/// The most characters of a table's cell.
const CELL: usize = 48;
const PAGE_WIDTH: usize = 100;

/// A table, as the terminal and the page both show it.
#[derive(Serialize)]
pub(super) struct Table {
    title: &'static str,
    /// Each one's heading, and whether it holds figures.
    columns: Vec<(String, bool)>,
    rows: Vec<Vec<String>>,
    /// For each row, what the page shows on the plot when it is chosen.
    subjects: Vec<Value>,
    omitted: usize,
}

impl Table {
    /// A `>` before a heading marks a column of figures.
    fn new(
        title: &'static str,
        headings: &str,
        rows: impl ExactSizeIterator<Item = (Vec<String>, Value)>,
        most: usize,
    ) -> Self {
        let column = |text: &str| (text.trim_start_matches('>').to_owned(), text.starts_with('>'));
        let (columns, omitted) =
            (headings.split('|').map(column).collect(), rows.len().saturating_sub(most));
        let (rows, subjects) = rows.take(most).unzip();
        Self { title, columns, rows, subjects, omitted }
    }

    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let headings = self.columns.iter().map(|(heading, _)| heading.clone()).collect();
        let cells =
            self.rows.iter().map(|row| row.iter().map(|cell| shorten(&plain(cell))).collect());
        let rows: Vec<Vec<String>> = [headings].into_iter().chain(cells).collect();
        writeln!(out, "\n{}", self.title)?;
        for row in &rows {
            let mut line = String::new();
            for (index, (cell, &(_, figure))) in row.iter().zip(&self.columns).enumerate() {
                let width = rows.iter().map(|row| row[index].chars().count()).max().unwrap_or(0);
                line +=
                    &if figure { format!("  {cell:>width$}") } else { format!("  {cell:width$}") };
            }
            writeln!(out, "{}", line.trim_end())?;
        }
        more(self.omitted, out)
    }
}

/// The tables that have anything in them, with `most` rows at most.
pub(super) fn tables(report: &Report, most: usize) -> Vec<Table> {
    // Only a trace in which a GPU reached something in place has that column.
    let in_place = report.totals.bytes_in_place > 0;
    let heading = |before, after| {
        format!(
            "{before}|>faults|>stalled|>to device|>to host|{}{after}",
            if in_place { ">in place|" } else { "" }
        )
    };
    let row = |before: &[String], paging: Paging, after: &[String]| {
        let Paging { faults, stall_ns, bytes_to_device: there, bytes_to_host: back, .. } = paging;
        let mut figures = vec![faults.to_string(), time(stall_ns), size(there), size(back)];
        figures.extend(in_place.then(|| size(paging.bytes_in_place)));
        [before, &figures, &[paging.evictions.to_string()], after].concat()
    };
    let processes = report.processes.iter().enumerate().map(|(index, it)| {
        let share = 100.0 * it.paging.stall_ns as f64 / report.stalls.total_ns.max(1) as f64;
        let after = [format!("{share:.0}%"), it.program.clone()];
        (
            row(&[it.pid.to_string(), time(it.duration_ns)], it.paging, &after),
            json!({ "process": index }),
        )
    });
    let processes = processes.take(if report.processes.len() > 1 { usize::MAX } else { 0 });
    let buffers = report.buffers.iter().map(|it| {
        let times =
            if it.allocations > 1 { format!("{} × ", it.allocations) } else { String::new() };
        let source = if it.source == it.name { String::new() } else { it.source.clone() };
        (
            row(&[it.name.clone(), times + &size(it.bytes)], it.paging, &[source]),
            json!({ "buffer": it.name }),
        )
    });
    let kernels = report.kernels.iter().map(|it| {
        let ends: Vec<_> = it.reasons.iter().map(|(reason, n)| format!("{n} {reason}")).collect();
        let before = [it.name.clone(), it.launches.to_string(), time(it.duration_ns)];
        (row(&before, it.paging, &[ends.join(", ")]), json!({ "kernel": it.name }))
    });
    let lines = report.lines.iter().map(|it| {
        let after = [list(&it.buffers), list(&it.evicted)];
        (row(std::slice::from_ref(&it.source), it.paging, &after), json!({ "line": it.source }))
    });
    let stalls = report.longest_stalls.iter().map(|it| {
        let cells = vec![
            time(it.stall_ns),
            time(it.time_ns),
            it.thread.to_string(),
            format!("{} {}", it.side.location(), if it.write { "write" } else { "read" }),
            format!("{} + {}", it.buffer, size(it.offset)),
            it.source.clone(),
            list(&it.evicted),
        ];
        let (at, stall) = (it.time_ns / 1000, it.stall_ns / 1000);
        (cells, json!({ "process": it.process, "buffer": it.buffer, "at": at, "for": stall }))
    });
    let tables = [
        Table::new(
            "Processes",
            &heading("process|>time", ">evictions|>of all stalls|program"),
            processes,
            most,
        ),
        Table::new("Buffers", &heading("name|>size", ">evicted|allocated at"), buffers, most),
        Table::new(
            "Kernels",
            &heading("name|>launches|>time", ">evictions|ended by"),
            kernels,
            most,
        ),
        Table::new("Source lines", &heading("line", ">evictions|buffers|evicted"), lines, most),
        Table::new("Longest stalls", ">stall|>at|>thread|touch|of|line|evicted", stalls, most),
    ];
    tables.into_iter().filter(|table| !table.rows.is_empty()).collect()
}

/// The totals: for each a name, a figure and some detail.
pub(super) fn totals(report: &Report) -> [[String; 3]; 5] {
    let Totals { faults, device_faults, remap_faults, in_place_faults, .. } = report.totals;
    let Totals { bytes_to_device, bytes_to_host, evictions, peak_device_bytes, .. } = report.totals;
    let Stalls { total_ns, p50_ns, p90_ns, p99_ns, max_ns, .. } = report.stalls;
    let [p50, p90, p99, max] = [p50_ns, p90_ns, p99_ns, max_ns].map(time);
    let reached = Some(report.totals.bytes_in_place).filter(|&bytes| bytes > 0);
    let reached = reached.map(|bytes| format!("and {} reached in place", size(bytes)));
    let kinds = format!(
        "{device_faults} on devices, {remap_faults} only mapped, {in_place_faults} in place"
    );
    [
        ["faults".into(), faults.to_string(), kinds],
        ["stalled".into(), time(total_ns), format!("p50 {p50}, p90 {p90}, p99 {p99}, max {max}")],
        ["to device".into(), size(bytes_to_device), reached.unwrap_or_default()],
        ["to host".into(), size(bytes_to_host), String::new()],
        [
            "evictions".into(),
            evictions.to_string(),
            format!("peak device memory {}", size(peak_device_bytes)),
        ],
    ]
}

/// Whose report it is.
pub(super) fn who(report: &Report) -> String {
    match report.processes.len() {
        1 => format!("process {}", report.pid),
        several => format!("{several} processes"),
    }
}

/// For each device that data came to, how much less better eviction could have brought.
pub(super) fn headroom(report: &Report) -> impl Iterator<Item = String> {
    report.headroom.iter().map(|it| {
        let Headroom {
            process,
            ref device,
            bytes_to_device: brought,
            least_bytes_to_device: least,
            ..
        } = *it;
        let of = match report.processes.len() {
            1 => String::new(),
            _ => format!(" of process {}", report.processes[process].pid),
        };
        let verdict = match brought - least {
            0 => "No eviction policy could have brought less.".into(),
            gain => format!(
                "No eviction policy could have brought less than {}, so a better one would save \
                 {} at most. That is only a bound: the trace misses most touches of resident data.",
                size(least),
                size(gain)
            ),
        };
        let point = it.curve.iter().rfind(|point| point.capacity <= it.capacity);
        let named = point
            .filter(|point| (least + 1..=brought).contains(&point.least_bytes_to_device))
            .map(|point| {
                format!(
                    " If each launch touches all that it names, the least is {}.",
                    size(point.least_bytes_to_device)
                )
            });
        format!("{} came to {device}{of}. {verdict}{}", size(brought), named.unwrap_or_default())
    })
}

pub(super) fn full(report: &Report, out: &mut impl Write) -> io::Result<()> {
    let Report { program, duration_ns, findings, .. } = report;
    writeln!(out, "{} ({}), {}\n", plain(program), who(report), time(*duration_ns))?;
    for [name, figure, detail] in totals(report) {
        writeln!(out, "{}", format!("  {name:9} {figure:>11}   {detail}").trim_end())?;
    }
    for sentence in headroom(report).take(SHOWN) {
        writeln!(out)?;
        paragraph(&sentence, out)?;
    }
    writeln!(out, "\n{}", if findings.is_empty() { "No findings." } else { "Findings" })?;
    for (index, finding) in findings.iter().take(SHOWN).enumerate() {
        writeln!(out, "{:>3}. {}", index + 1, headline(finding))?;
        paragraph(&finding.evidence, out)?;
        let at = finding.line_to_edit.as_ref().map(|line| format!(" The line to edit is {line}."));
        paragraph(&format!("Fix: {}{}", finding.advice, at.unwrap_or_default()), out)?;
    }
    more(findings.len().saturating_sub(SHOWN), out)?;
    tables(report, SHOWN).iter().try_for_each(|table| table.print(out))
}

/// The lines that `uvm trace` ends with.
pub(super) fn summary(report: &Report, path: &Path) -> Vec<String> {
    let (totals, path) = (&report.totals, plain(&path.to_string_lossy()));
    let mut lines = vec![format!(
        "{path}: {} stalled for {}; {} to devices, {} to the host, {}",
        count(totals.faults, "fault"),
        time(report.stalls.total_ns),
        size(totals.bytes_to_device),
        size(totals.bytes_to_host),
        count(totals.evictions, "eviction")
    )];
    lines.extend(warnings(report));
    lines.extend(report.findings.iter().take(3).map(|finding| format!("  {}", headline(finding))));
    let is_word = path.chars().all(|letter| letter.is_alphanumeric() || "/._-".contains(letter));
    let word = if is_word { path } else { format!("'{}'", path.replace('\'', r"'\''")) };
    let findings = count(report.findings.len() as u64, "finding");
    lines.push(format!("{findings}. For more, run: uvm report {word}"));
    lines
}

pub(super) fn warnings(report: &Report) -> impl Iterator<Item = String> {
    report.warnings.iter().map(|warning| format!("warning: {}", plain(warning)))
}

fn headline(Finding { kind, buffer, time_lost_ns, .. }: &Finding) -> String {
    format!("{kind} in {}: {} lost", plain(buffer), time(*time_lost_ns))
}

/// Prints `text` indented, breaking lines anywhere but inside code.
fn paragraph(text: &str, out: &mut impl Write) -> io::Result<()> {
    const INDENT: &str = "    ";
    let (text, mut line, mut in_code) = (plain(text), String::from(INDENT), false);
    let is_break = |letter| {
        in_code ^= letter == '`';
        letter == ' ' && !in_code
    };
    for word in text.split(is_break) {
        if line != INDENT && line.chars().count() + word.chars().count() >= PAGE_WIDTH {
            writeln!(out, "{}", std::mem::replace(&mut line, INDENT.into()))?;
        }
        line.extend([" ", word]);
    }
    writeln!(out, "{line}")
}

fn more(omitted: usize, out: &mut impl Write) -> io::Result<()> {
    if omitted > 0 {
        writeln!(out, "  and {omitted} more, which --json has")?;
    }
    Ok(())
}

fn list(names: &BTreeSet<String>) -> String {
    let mut shown: Vec<String> = names.iter().take(3).cloned().collect();
    shown.extend((names.len() > 3).then(|| format!("{} more", names.len() - 3)));
    shown.join(", ")
}

/// Keeps the end of a path, and the start of a template, which is what tells them apart.
fn shorten(text: &str) -> String {
    match text.chars().count().checked_sub(CELL) {
        Some(1..) if text.contains('<') => text.chars().take(CELL - 1).chain(['…']).collect(),
        Some(excess @ 1..) => ['…'].into_iter().chain(text.chars().skip(excess + 1)).collect(),
        _ => text.to_owned(),
    }
}

/// `text`, with whatever would command a terminal or reorder a line spelled out.
pub(super) fn plain(text: &str) -> String {
    let mut plain = String::new();
    for letter in text.chars() {
        if letter.is_control()
            || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            plain.extend(letter.escape_default());
        } else {
            plain.push(letter);
        }
    }
    plain
}

pub(super) fn size(bytes: u64) -> String {
    Bytes(bytes as usize).to_string()
}

pub(super) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub(super) fn time(nanoseconds: u64) -> String {
    match nanoseconds as f64 {
        ns @ ..999_500.0 => format!("{:.0} µs", ns / 1e3),
        ns @ ..999_950_000.0 => format!("{:.1} ms", ns / 1e6),
        ns => format!("{:.2} s", ns / 1e9),
    }
}

//! The report as one page that needs nothing else.
//!
//! Everything from the trace reaches the page as JSON, and the script only ever makes text nodes of
//! it. A long timeline is thinned, so that the page's size has a bound.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use serde_json::{Value, json};

use super::model::{CHUNK, Report};
use super::text;
use super::timeline::{Change, Timeline};

const MOST_PLOTS: usize = 8;
const MOST_ROWS: usize = 2048;
const MOST_CHANGES: usize = 200_000;
const MOST_FAULTS: usize = 30_000;
const MOST_REQUESTS: usize = 10_000;
const MOST_LABELS: usize = 2000;
const MOST_POOLS: usize = 6;
const MOST_STEPS: usize = 8000;
const MOST_TABLE_ROWS: usize = 100;

pub(super) fn write(
    report: &Report,
    timelines: &[Timeline],
    out: &mut impl Write,
) -> io::Result<()> {
    let mut plotted: Vec<_> = report.processes.iter().zip(timelines).enumerate().collect();
    plotted.sort_by_key(|(_, (process, _))| process.paging.rank());
    plotted.truncate(MOST_PLOTS);
    let plots = plotted.iter().map(|&(index, (process, timeline))| {
        let mut plot = plot(timeline, process.duration_ns, plotted.len());
        plot["process"] = json!(index);
        plot["pid"] = json!(process.pid);
        plot
    });
    let headroom = text::headroom(report).zip(&report.headroom).take(MOST_PLOTS);
    let data = json!({
        "program": report.program,
        "run": format!("{}, {}", text::who(report), text::time(report.duration_ns)),
        "warnings": report.warnings,
        "totals": text::totals(report),
        "headroom": headroom.collect::<Vec<_>>(),
        "findings": report.findings[..report.findings.len().min(MOST_TABLE_ROWS)],
        "tables": text::tables(report, MOST_TABLE_ROWS),
        "plots": plots.collect::<Vec<_>>(),
    });
    // Without a `<`, no name can end the element that holds the data.
    let data = data.to_string().replace('<', r"\u003c");
    let style = include_str!("page/style.css");
    let script = concat!(
        include_str!("page/text.js"),
        include_str!("page/plot.js"),
        include_str!("page/describe.js"),
        include_str!("page/controls.js"),
    );
    write!(out, include_str!("page/frame.html"), style = style, data = data, script = script)
}

/// Names that the plot refers to by number.
#[derive(Default)]
struct Names<'a>(BTreeMap<&'a str, usize>);

impl<'a> Names<'a> {
    fn number(&mut self, name: &'a str) -> usize {
        let next = self.0.len();
        *self.0.entry(name).or_insert(next)
    }

    fn into_list(self) -> Vec<&'a str> {
        let mut names: Vec<_> = self.0.into_iter().collect();
        names.sort_by_key(|&(_, number)| number);
        names.into_iter().map(|(name, _)| name).collect()
    }
}

/// Times are in microseconds. Only addresses that were ever used have a row, in their order.
/// The page has that many `plots`, which share its room.
fn plot(timeline: &Timeline, duration: u64, plots: usize) -> Value {
    let [most_changes, most_faults, most_requests, most_steps] =
        [MOST_CHANGES, MOST_FAULTS, MOST_REQUESTS, MOST_STEPS].map(|most| most / plots);
    let used: BTreeSet<u64> = timeline.changes.iter().map(|change| change.address).collect();
    let stride = used.len().div_ceil(MOST_ROWS).max(1);
    let rows: Vec<u64> = used.into_iter().step_by(stride).collect();
    let rows_below = |address: u64| rows.partition_point(|&row| row < address);
    let mut names = Names::default();

    let mut labels = Vec::new();
    for it in thin(&timeline.allocations, MOST_LABELS, |it| it.bytes) {
        let (first, end) =
            (rows_below(it.address), rows_below(it.address.saturating_add(it.bytes)));
        let (from, until, name) = (micros(it.from), micros(it.until), names.number(&it.name));
        labels.extend((first < end).then(|| json!([from, until, first, end, name])));
    }
    let fault = |it: &super::timeline::Touch| {
        let row = rows_below(it.address.saturating_add(1)).saturating_sub(1);
        let buffer = names.number(&timeline.allocations[it.allocation].name);
        let source = names.number(&timeline.sources[it.source.0 as usize]);
        let (start, stall, write) = (micros(it.start), micros(it.stall), u8::from(it.write));
        json!([start, stall, row, it.side, write, it.thread, buffer, source, it.evictions])
    };
    let faults: Vec<Value> =
        thin(&timeline.faults, most_faults, |it| it.stall).map(fault).collect();
    let mut requests = Vec::new();
    for it in thin(&timeline.requests, most_requests, |it| it.end - it.start) {
        let name = names.number(it.name.as_deref().unwrap_or(it.kind));
        let source = names.number(&timeline.sources[it.source.0 as usize]);
        let is_kernel = u8::from(it.name.is_some());
        requests.push(json!([micros(it.start), micros(it.end), is_kernel, name, source]));
    }

    let mut pools: Vec<_> = timeline.pools.iter().filter(|pool| !pool.steps.is_empty()).collect();
    pools.sort_by_key(|pool| Reverse(pool.steps.len()));
    pools.truncate(MOST_POOLS);
    pools.sort_by_key(|pool| pool.place);
    let pools = pools.into_iter().map(|pool| {
        let steps = thin(&pool.steps, most_steps, |&(_, chunks)| chunks).chain(pool.steps.last());
        let steps: Vec<_> = steps.map(|&(time, chunks)| (micros(time), chunks * CHUNK)).collect();
        json!({ "name": pool.name, "place": pool.place, "capacity": pool.capacity, "steps": steps })
    });

    let thinned = stride > 1
        || timeline.changes.len() > most_changes
        || timeline.faults.len() > most_faults
        || timeline.requests.len() > most_requests;
    json!({
        "addresses": rows.iter().map(|address| format!("{address:#x}")).collect::<Vec<_>>(),
        "rows": histories(&timeline.changes, &rows, duration, most_changes),
        "duration": micros(duration),
        "labels": labels,
        "faults": faults,
        "requests": requests,
        "pools": pools.collect::<Vec<_>>(),
        "names": names.into_list(),
        "thinned": thinned,
    })
}

/// For each of `rows`, the times at which its places changed and what they became. If there are more
/// than `most`, only the last of each tick is kept.
fn histories(changes: &[Change], rows: &[u64], duration: u64, most: usize) -> Vec<Vec<(u64, u16)>> {
    let ticks = if changes.len() > most { most / rows.len() } else { usize::MAX };
    let tick = micros(duration) / ticks as u64 + 1;
    let mut histories = vec![Vec::<(u64, u16)>::new(); rows.len()];
    for change in changes {
        if let Ok(row) = rows.binary_search(&change.address) {
            let time = micros(change.time);
            histories[row].pop_if(|last| last.0 / tick == time / tick);
            histories[row].push((time, change.places.0));
        }
    }
    histories
}

/// All of `items` if there are `most` at most, and otherwise the heaviest of every few.
fn thin<T>(items: &[T], most: usize, weight: impl Fn(&T) -> u64) -> impl Iterator<Item = &T> {
    let groups = items.chunks(items.len().div_ceil(most).max(1));
    groups.filter_map(move |group| group.iter().max_by_key(|item| weight(item)))
}

fn micros(nanoseconds: u64) -> u64 {
    nanoseconds / 1000
}

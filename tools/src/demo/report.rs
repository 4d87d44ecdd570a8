//! What `uvm demo` prints.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::Value;
use uvm_demos::Outcome;
use uvm_runtime::internal::Bytes;
use uvm_runtime::{Counters, Device};

/// Its fields, and those of the two that it flattens, are the JSON keys.
#[derive(Debug, Serialize)]
pub(super) struct Report<'a> {
    workload: String,
    device: String,
    device_name: String,
    device_memory: usize,
    #[serde(flatten)]
    outcome: &'a Outcome,
    seconds: f64,
    bytes_per_second: f64,
    #[serde(flatten)]
    counters: Counters,
}

impl<'a> Report<'a> {
    pub(super) fn new(workload: String, device: &Device, outcome: &'a Outcome) -> Self {
        let seconds = outcome.time.as_secs_f64();
        let bytes = outcome.bytes_processed as f64;
        Self {
            workload,
            device: device.kind().to_string(),
            device_name: device.name().to_owned(),
            device_memory: device.capacity(),
            outcome,
            seconds,
            bytes_per_second: if seconds > 0.0 { bytes / seconds } else { 0.0 },
            counters: device.runtime().counters(),
        }
    }

    pub(super) fn print(&self) -> anyhow::Result<()> {
        let Self { workload, device_name, outcome, counters, .. } = self;
        let mut out = io::stdout().lock();
        let (size, memory) = (Bytes(outcome.size), Bytes(self.device_memory));
        writeln!(out, "{workload}: {size} of data, on {device_name} with {memory}\n")?;

        let mut row = |label: &str, text: &str| writeln!(out, "  {label:<18}{text}");
        row("result", &plain(&outcome.result))?;
        row("verified", if outcome.verified { "yes" } else { "NO" })?;
        for (key, value) in &outcome.details {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let mut label = key.replace('_', " ");
            let meaning = outcome.meanings.get(&**key).map(|text| format!(" ({text})"));
            let text = |item| plain(item) + meaning.as_deref().unwrap_or_default();
            items.iter().try_for_each(|item| row(&std::mem::take(&mut label), &text(item)))?;
        }
        let bytes = |count: u64| Bytes(count as usize).to_string();
        let Counters { faults, device_faults, .. } = counters;
        row("faults", &format!("{faults} ({device_faults} on the device)"))?;
        if counters.in_place_faults > 0 {
            row("served in place", &counters.in_place_faults.to_string())?;
        }
        if counters.bytes_in_place > 0 {
            row("reached in place", &bytes(counters.bytes_in_place))?;
        }
        row("moved to device", &bytes(counters.bytes_to_device))?;
        row("moved to host", &bytes(counters.bytes_to_host))?;
        row("evictions", &counters.evictions.to_string())?;
        row("peak on device", &bytes(counters.peak_device_bytes))?;
        let (rate, processed) = (self.bytes_per_second / 1e9, Bytes(outcome.bytes_processed));
        Ok(row("throughput", &format!("{rate:.2} GB/s ({processed} in {:.1?})", outcome.time))?)
    }
}

/// `value` without JSON's punctuation.
fn plain(value: &Value) -> String {
    match value {
        Value::Null => "none".to_owned(),
        Value::String(text) => text.clone(),
        Value::Object(fields) => {
            let fields = fields.iter().map(|(key, value)| format!("{key} {}", plain(value)));
            fields.collect::<Vec<_>>().join(", ")
        }
        _ => value.to_string(),
    }
}

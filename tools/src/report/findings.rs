//! Turning a buffer's avoidable copies into findings, each with the call that would fix it.

use std::collections::BTreeMap;

use uvm_runtime::internal::trace::record::{Place, Purpose};

use super::chunks::{ENOUGH_MOVES, Evidence, Tally, Waste};
use super::model::{Buffer, CHUNK, Finding};
use super::replay::Pool;
use super::symbols::{Language, SourceId, Sources, UNKNOWN};
use super::text::{count, size};

/// Fewer avoidable copies than this are not worth changing a program for.
const ENOUGH_CHUNKS: u64 = 4;

/// What the other buffers of a runtime did on its devices. The counts are as in [`Evidence`].
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Rivals {
    pub(super) arrivals: u64,
    pub(super) returns: u64,
    pub(super) uses: u64,
    /// In bytes.
    pub(super) largest: u64,
}

/// All that is known of one buffer.
pub(super) struct Case<'a> {
    pub(super) buffer: &'a Buffer,
    pub(super) evidence: &'a Evidence,
    /// That of the line that allocated it.
    pub(super) language: Language,
    /// The devices of its runtime.
    pub(super) pools: &'a [Pool],
    pub(super) rivals: Rivals,
    pub(super) sources: &'a Sources,
}

impl Case<'_> {
    pub(super) fn findings(&self) -> Vec<Finding> {
        let Evidence { tallies, most_moves, changed, host_writes, .. } = self.evidence;
        let enough = |waste| tallies.get(&waste).filter(|tally| tally.chunks >= ENOUGH_CHUNKS);
        let read_only = enough(Waste::Unchanged).is_some_and(|tally| tally.chunks > *changed);
        // If neither side writes, copies are a better cure than staying on the host.
        let bouncing = *most_moves >= ENOUGH_MOVES && !(read_only && *host_writes == 0);

        let finding = |(&waste, tally): (&Waste, &Tally)| {
            let (kind, (evidence, advice)) = match waste {
                Waste::Bounce if bouncing => ("ping-pong", self.ping_pong(tally)),
                _ if enough(waste).is_none() => return None,
                Waste::Return(device) => ("capacity-thrash", self.thrash(device, tally)),
                Waste::Unchanged if read_only => ("read-only-copied-back", self.read_only(tally)),
                Waste::Unused(device) => ("wasted-prefetch", self.wasted(device, tally)),
                Waste::Once(device) if self.is_mostly_read_once(tally) => {
                    ("moved-to-read-once", self.read_once(device, tally))
                }
                Waste::InPlace(device) if self.is_worth_moving(device) => {
                    ("reused-in-place", self.reused_in_place(device, tally))
                }
                Waste::Demand(to) => {
                    // A prefetch would only bring forward copies that should not be made at all.
                    if enough(Waste::Return(to)).is_some() || (read_only && to == Place::HOST) {
                        return None;
                    }
                    ("missing-prefetch", self.missing_prefetch(to, tally))
                }
                _ => return None,
            };
            Some(Finding {
                kind,
                buffer: self.buffer.name.clone(),
                time_lost_ns: tally.time,
                bytes: tally.chunks * CHUNK,
                source: self.source(tally),
                evidence,
                advice,
                line_to_edit: self.line_to_edit(waste, tally),
                process: 0,
            })
        };
        tallies.iter().filter_map(finding).collect()
    }

    fn line_to_edit(&self, waste: Waste, tally: &Tally) -> Option<String> {
        let line = match waste {
            Waste::Unused(_) | Waste::Demand(Place::HOST) => self.source(tally)?,
            Waste::Demand(_) => self.sources[self.evidence.first_launch?].label.clone(),
            Waste::Return(device) if !self.is_worth_preferring(device) => return None,
            _ => self.buffer.source.clone(),
        };
        (line != UNKNOWN).then_some(line)
    }

    /// Whether preferring `device` for this buffer would save copies. It does only if the others are
    /// passing through. Otherwise they would be evicted and brought back in its place.
    fn is_worth_preferring(&self, device: Place) -> bool {
        let Rivals { arrivals, returns, uses, largest } = self.rivals;
        let (capacity, bytes) = (self.pool(device).capacity, self.buffer.bytes);
        let own = self.evidence.returns();
        let are_passing = arrivals >= capacity / CHUNK + own && returns <= own / 4;
        let need_the_room =
            uses > arrivals + arrivals / 2 && largest.saturating_add(bytes) > capacity;
        // Read-mostly advice would override a preference, and plain memory takes no advice.
        let is_advisable = !self.evidence.read_mostly && !self.is_for(Purpose::Exec);
        bytes <= capacity / 2 && are_passing && !need_the_room && is_advisable
    }

    fn is_mostly_read_once(&self, tally: &Tally) -> bool {
        4 * tally.chunks >= 3 * (self.evidence.arrivals + self.evidence.returns())
    }

    fn is_worth_moving(&self, device: Place) -> bool {
        let Pool { capacity, most_wanted, .. } = self.pool(device);
        let fits = self.buffer.bytes.saturating_add(most_wanted * CHUNK) <= capacity;
        // Moving it costs a copy each way.
        fits && self.evidence.most_in_place > 3
    }

    fn read_once(&self, device: Place, tally: &Tally) -> (String, String) {
        let evidence = format!(
            "{} was copied to {} for one launch that only read it, and then copied back.",
            copied(tally),
            name(device)
        );
        let ([_, c, _], number) = (spellings(device), device.0);
        let call = self.call(
            &format!("rt.advise(&{{}}, Advice::AccessedBy({number}))"),
            &format!("uvm_advise(rt, {{}}, size, UVM_ADVICE_ACCESSED_BY, {c})"),
            &format!("rt.advise({{}}, uvm.Advice.ACCESSED_BY, {number})"),
            "cudaMemAdvise({}, size, cudaMemAdviseSetAccessedBy, gpu)",
        );
        let advice = format!(
            "If the kernel reads each byte only once, call {call}, so that it reads them on the host."
        );
        (evidence, advice)
    }

    fn reused_in_place(&self, device: Place, tally: &Tally) -> (String, String) {
        let evidence = format!(
            "Advice kept it on the host for {} launches in a row, though {} has room for it. They \
             may have read {} over the link again. The time is an estimate.",
            self.evidence.most_in_place,
            name(device),
            copied(tally)
        );
        let call = self.prefetch(device, "");
        let advice = format!(
            "Remove its accessed-by advice or its preference for the host, or queue {call} before \
             those launches."
        );
        (evidence, advice)
    }

    fn ping_pong(&self, tally: &Tally) -> (String, String) {
        let evidence = format!(
            "The two sides keep taking it from each other: a chunk changed sides {} times, and {} \
             was copied after the first round trip{}.",
            self.evidence.most_moves,
            copied(tally),
            self.waiting(tally)
        );
        let call = self.call(
            "rt.host_buffer(len)",
            "uvm_buffer_t owner; uvm_buffer_create(rt, UVM_BUFFER_FORCE_HOST, size, NULL, &owner); \
             uvm_buffer_pointer(owner, (void **)&{});",
            "rt.host_buffer(shape, dtype)",
            "cudaMallocHost(&{}, size)",
        );
        let freeing = match self.language {
            _ if self.is_for(Purpose::Exec) => ", and `cudaFreeHost` in place of cudaFree",
            Language::C => ", and `uvm_buffer_destroy(owner)` in place of uvm_free",
            Language::Rust | Language::Python => "",
        };
        let advice = format!(
            "Allocate it force-host, where both sides reach it without copies: {call}{freeing}. If \
             the host needs only a small part, such as a flag or a sum, do so for that part alone."
        );
        (evidence, advice)
    }

    fn thrash(&self, device: Place, tally: &Tally) -> (String, String) {
        let Pool { capacity, most_wanted, .. } = self.pool(device);
        let (at, needed) = (device.location(), most_wanted * CHUNK);
        // A GPU charges for whole extents, so it can be full with fewer chunks than fit.
        let needed = needed.max(capacity.saturating_add(CHUNK));
        let evidence = format!(
            "{} was evicted from {at} and then brought back{}. The device holds {}, and would need \
             {} to evict nothing.",
            copied(tally),
            self.waiting(tally),
            size(capacity),
            size(needed)
        );
        let mib = needed >> 20;
        if self.is_for(Purpose::Exec) {
            let advice = format!(
                "Give the program that much, if the card has it: `uvm exec --device-memory {mib}M`. \
                 Or else do more with each part before going on to the next, as larger batches do."
            );
            return (evidence, advice);
        }
        if self.is_for(Purpose::Offload) {
            let advice = format!(
                "Each pass copies what does not fit, whatever its size. So put more sequences in a \
                 batch, or offload the model in a 16-bit dtype with `compress=True`. With \
                 `offload(model, \"{mib}M\")` nothing is copied again."
            );
            return (evidence, advice);
        }
        let call = match self.language {
            Language::Rust => format!("`{}_device({mib} * MIB)` or ", self.pool(device).builder()),
            Language::C | Language::Python => String::new(),
        };
        let otherwise = if self.is_worth_preferring(device) {
            let [rust, c, python] = spellings(device);
            let call = self.call(
                &format!("rt.advise(&{{}}, Advice::PreferredLocation({rust}))"),
                &format!("uvm_advise(rt, {{}}, size, UVM_ADVICE_PREFERRED_LOCATION, {c})"),
                &format!("rt.advise({{}}, uvm.Advice.PREFERRED_LOCATION, {python})"),
                "cudaMemAdvise({}, size, cudaMemAdviseSetPreferredLocation, gpu)",
            );
            format!("have other buffers evicted first: {call}")
        } else {
            "finish all passes over a part that fits before going on to the next".into()
        };
        let mut advice = format!(
            "Give the device that much: {call}`UVM_DEVICE_MEMORY={mib}M`. Or else {otherwise}."
        );
        if self.pool(device).fifo {
            advice +=
                " `UVM_EVICTION=adaptive` also keeps more of a repeated sweep than fifo does.";
        }
        (evidence, advice)
    }

    fn missing_prefetch(&self, to: Place, tally: &Tally) -> (String, String) {
        let at = name(to);
        let evidence = format!("{} came to {at} on demand{}.", copied(tally), self.waiting(tally));
        let call = self.prefetch(to, "");
        let when = match to {
            Place::HOST => "after the last kernel that uses it, and wait for the stream",
            _ if self.buffer.bytes > self.pool(to).capacity => {
                "for one part that fits the device at a time, before the kernel that uses that part"
            }
            _ => "before the first kernel that uses it",
        };
        (evidence, format!("Queue {call} {when}."))
    }

    fn read_only(&self, tally: &Tally) -> (String, String) {
        let evidence = format!(
            "{} was copied back to the host, although no launch, fault or sample of its bytes \
             showed a write on the device.",
            copied(tally)
        );
        let call = self.call(
            "rt.advise(&{}, Advice::ReadMostly)",
            "uvm_advise(rt, {}, size, UVM_ADVICE_READ_MOSTLY, (uvm_location_t){0})",
            "rt.advise({}, uvm.Advice.READ_MOSTLY)",
            "cudaMemAdvise({}, size, cudaMemAdviseSetReadMostly, gpu)",
        );
        (evidence, format!("Once it is filled, call {call}, so that the host keeps its copy."))
    }

    fn wasted(&self, device: Place, tally: &Tally) -> (String, String) {
        let by = self.source(tally).map(|line| format!(" by {line}")).unwrap_or_default();
        let evidence = format!(
            "{} was prefetched to {}{by}, and no kernel used it while it was there.",
            copied(tally),
            name(device)
        );
        let call = self.prefetch(device, "[used]");
        let advice = format!(
            "Remove that prefetch, or queue it just before the kernel and for the part that the \
             kernel uses: {call}."
        );
        (evidence, advice)
    }

    /// `part` is what follows the variable, in the languages that have slices.
    fn prefetch(&self, to: Place, part: &str) -> String {
        let [rust, c, python] = spellings(to);
        self.call(
            &format!("stream.prefetch(&{{}}{part}, {rust})"),
            &format!("uvm_prefetch({{}}, size, {c}, stream)"),
            &format!("stream.prefetch({{}}{part}, {python})"),
            &format!(
                "cudaMemPrefetchAsync({{}}, size, {}, …)",
                if to == Place::HOST { "cpu" } else { "gpu" }
            ),
        )
    }

    fn is_for(&self, purpose: Purpose) -> bool {
        self.pools.iter().any(|pool| pool.purpose == Some(purpose))
    }

    fn pool(&self, device: Place) -> Pool {
        let index = usize::try_from(device.0).ok();
        index.and_then(|index| self.pools.get(index)).copied().unwrap_or_default()
    }

    /// The line whose faults waited longest, or if none did, whose copies took longest.
    fn source(&self, tally: &Tally) -> Option<String> {
        self.worst(if tally.stalls.is_empty() { &tally.sources } else { &tally.stalls })
    }

    fn worst(&self, times: &BTreeMap<SourceId, u64>) -> Option<String> {
        let known = times.iter().filter(|&(&source, _)| self.sources[source].label != UNKNOWN);
        known.max_by_key(|&(_, time)| time).map(|(&source, _)| self.sources[source].label.clone())
    }

    /// A clause about the faults that waited.
    fn waiting(&self, tally: &Tally) -> String {
        let at = self.source(tally).map(|line| format!(", longest at {line}")).unwrap_or_default();
        match tally.faults {
            0 => String::new(),
            faults => format!(", while {} waited{at}", count(faults, "fault")),
        }
    }

    /// The call in the buffer's language, with a variable for the buffer in place of `{}`.
    fn call(&self, rust: &str, c: &str, python: &str, cuda: &str) -> String {
        let name = &self.buffer.name;
        let is_variable = name.starts_with(char::is_alphabetic)
            && name.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
        let call = match self.language {
            _ if self.is_for(Purpose::Exec) => cuda,
            Language::Rust => rust,
            Language::C => c,
            Language::Python => python,
        };
        format!("`{}`", call.replace("{}", if is_variable { name } else { "buffer" }))
    }
}

fn copied(tally: &Tally) -> String {
    size(tally.chunks * CHUNK)
}

fn name(place: Place) -> String {
    if place == Place::HOST { "the host".into() } else { place.location().to_string() }
}

/// `place` in Rust, C and Python.
fn spellings(place: Place) -> [String; 3] {
    let number = place.0;
    match place {
        Place::HOST => [
            "Location::Host".into(),
            "(uvm_location_t){UVM_LOCATION_HOST, 0}".into(),
            "uvm.HOST".into(),
        ],
        _ => [
            format!("Location::Device({number})"),
            format!("(uvm_location_t){{UVM_LOCATION_DEVICE, {number}}}"),
            number.to_string(),
        ],
    }
}

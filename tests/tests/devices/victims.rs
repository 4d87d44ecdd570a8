//! Searching a policy's whole ranking takes as long as a GPU's copy of a wave, so it must be rare.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use uvm_runtime::policy::{Chunk, EvictionPolicy};
use uvm_runtime::{Access, CHUNK_SIZE, Region, Runtime};
use uvm_tests::{DEVICE, WORDS, is_numbered, numbered};

const POOL: usize = 128;

/// First in, first out. It counts the questions that it is asked.
struct Counting(Vec<Chunk>, Arc<AtomicUsize>);

impl EvictionPolicy for Counting {
    fn arrived(&mut self, chunk: Chunk) {
        self.0.push(chunk);
    }

    fn left(&mut self, chunk: Chunk, _: bool) {
        self.0.retain(|&other| other != chunk);
    }

    fn victims(&mut self, _: Chunk, count: usize) -> Vec<Chunk> {
        self.1.fetch_add(1, Relaxed);
        self.0.iter().copied().take(count).collect()
    }
}

fn counting() -> (Runtime, Arc<AtomicUsize>) {
    let questions = Arc::new(AtomicUsize::new(0));
    let shared = Arc::clone(&questions);
    let policy = move |_| Counting(Vec::new(), Arc::clone(&shared));
    let builder = Runtime::builder().cuda_device(POOL * CHUNK_SIZE).eviction_policy(policy);
    (builder.build().unwrap(), questions)
}

#[test]
#[ignore = "needs a GPU"]
fn one_search_serves_all_the_waves_of_a_prefetch() {
    let (rt, questions) = counting();
    let buffers = [numbered(&rt, POOL), numbered(&rt, POOL)];
    for x in &buffers {
        rt.stream(0).unwrap().prefetch(x, DEVICE).unwrap().wait().unwrap();
    }
    assert_eq!(rt.counters().evictions, POOL as u64);
    // It asks for 20, 80 and 320 chunks.
    assert!((1..=3).contains(&questions.load(Relaxed)), "{questions:?}");
    assert!(buffers.iter().all(|x| is_numbered(x)));
}

#[test]
#[ignore = "needs a GPU"]
fn nothing_is_searched_when_loans_leave_almost_no_choice() {
    let (rt, questions) = counting();
    let (x, device) = (numbered(&rt, 2 * POOL), rt.device(0).unwrap());
    let lend = |words: &[u64]| device.lend(&[(Region::from(words), Access::Read)]).unwrap();
    let (staying, passing) = x.split_at((POOL - 8) * WORDS);
    let loan = lend(staying);
    for part in passing.chunks(4 * WORDS) {
        let _loan = lend(part);
        assert_eq!(rt.query(part).unwrap().bytes_at(DEVICE), 4 * CHUNK_SIZE);
    }
    assert_eq!((questions.load(Relaxed), rt.counters().evictions), (0, POOL as u64));
    drop(loan);
    assert!(is_numbered(&x));
}

//! Custom policies are obeyed, and the worst of them cost only speed.

use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use uvm_runtime::policy::{Chunk, EvictionPolicy, Miss, ReadAheadPolicy, Span};
use uvm_runtime::{Builder, CHUNK_SIZE, Counters, Location, MIB, Managed, Runtime, ThreadDevice};
use uvm_tests::{Child, DEVICE, WORDS, eventually, exact, layout, numbered};

use crate::support::{CHUNK, on_device, send, touch};

/// A policy that calls one function for news, and another for victims.
struct Evicts<N, V>(N, V);

impl<N, V> EvictionPolicy for Evicts<N, V>
where
    N: FnMut(&'static str, Chunk) + Send + 'static,
    V: FnMut(Chunk) -> Vec<Chunk> + Send + 'static,
{
    fn arrived(&mut self, chunk: Chunk) {
        self.0("arrived", chunk);
    }

    fn left(&mut self, chunk: Chunk, evicted: bool) {
        self.0(if evicted { "evicted" } else { "left" }, chunk);
    }

    fn used(&mut self, chunks: Span) {
        self.0("used", chunks.start());
    }

    fn victims(&mut self, incoming: Chunk, _count: usize) -> Vec<Chunk> {
        self.1(incoming)
    }
}

struct Window<F>(F);

impl<F: FnMut(&Miss) -> Span + Send + 'static> ReadAheadPolicy for Window<F> {
    fn window(&mut self, miss: &Miss) -> Span {
        self.0(miss)
    }
}

fn small() -> Builder {
    // With more workers than frames, faults could all be served in place, unseen by any policy.
    Runtime::builder().device(ThreadDevice::new(3 * CHUNK_SIZE).workers(2)).thrash_guard(false)
}

fn hang<T>() -> T {
    loop {
        thread::park();
    }
}

/// Pushes data through the device of a [`small`] runtime by faults and prefetches, and checks it.
fn exercise(rt: &Runtime) -> Counters {
    let (mut x, stream) = (numbered(rt, 7), rt.stream(0).unwrap());
    for _ in 0..3 {
        stream
            .scope(|s| s.launch(s.lend(&mut x).tiles(WORDS / 2), |_, tile| tile[1] += 1))
            .unwrap();
        send(rt, &x[..3 * WORDS], DEVICE);
        assert_eq!(layout(rt, &x), "000HHHH");
    }
    let expected = |index: usize| index as u64 + if index % (WORDS / 2) == 1 { 3 } else { 0 };
    assert!(x.iter().enumerate().all(|(index, &word)| word == expected(index)));
    let counters = rt.counters();
    assert!(counters.evictions > 0 && counters.peak_device_bytes == 3 * CHUNK, "{counters:?}");
    counters
}

#[test]
fn an_eviction_policy_hears_what_happens_and_is_obeyed() {
    let log = Arc::new(Mutex::new(Vec::new()));
    let shared = Arc::clone(&log);
    let newest_first = move |capacity| {
        assert_eq!(capacity, 3);
        let log = Arc::clone(&shared);
        let note = move |what, chunk| log.lock().unwrap().push((what, chunk));
        Evicts(note, |incoming: Chunk| vec![incoming.before(1)])
    };
    let rt = exact(3).eviction_policy(newest_first).build().unwrap();
    let x = numbered(&rt, 4);
    on_device(&rt, 0, || touch(&x));
    // On a machine so busy that the policy's answer came late, it is rightly passed over.
    let expected = if rt.counters().policy_failures == 0 { "00H0" } else { "H000" };
    assert_eq!(layout(&rt, &x), expected);
    rt.stream(0).unwrap().scope(|s| s.launch((1, &x[WORDS..2 * WORDS]), |_, _| ())).unwrap();
    send(&rt, &x[3 * WORDS..], Location::Host);

    let chunk = |index| Chunk::containing(x.as_ptr().addr()).after(index);
    let evicted = ("evicted", expected.find('H').unwrap());
    let arrived = |index| ("arrived", index);
    let news = [arrived(0), arrived(1), arrived(2), evicted, arrived(3), ("used", 1), ("left", 3)];
    eventually(|| log.lock().unwrap().len() >= news.len());
    assert_eq!(*log.lock().unwrap(), news.map(|(what, index)| (what, chunk(index))));
}

#[test]
fn an_eviction_policy_that_talks_nonsense_loses_nothing() {
    Child::new().check(|| {
        let answers: [fn(Chunk) -> Vec<Chunk>; 5] = [
            |_| Vec::new(),
            |incoming| vec![incoming],
            |incoming| vec![incoming.before(1); 1_000_000],
            |_| vec![Chunk::containing(0), Chunk::containing(usize::MAX)],
            |incoming| (0..9).map(|_| incoming.before(9).after(fastrand::usize(..18))).collect(),
        ];
        for answer in answers {
            exercise(&small().eviction_policy(move |_| Evicts(|_, _| (), answer)).build().unwrap());
        }
    });
}

#[test]
fn an_eviction_policy_that_blocks_or_panics_is_passed_over() {
    Child::new().check(|| {
        type Policy = Evicts<fn(&str, Chunk), fn(Chunk) -> Vec<Chunk>>;
        let policies: [fn(usize) -> Policy; 4] = [
            |_| Evicts(|_, _| (), |_| hang()),
            |_| Evicts(|_, _| hang(), |_| Vec::new()),
            |_| Evicts(|_, _| (), |_| panic!("no victims")),
            |_| Evicts(|what, _| assert_eq!(what, "arrived"), |_| Vec::new()),
        ];
        for policy in policies {
            assert!(
                exercise(&small().eviction_policy(policy).build().unwrap()).policy_failures > 0
            );
        }
    });
}

#[test]
fn policies_may_touch_managed_memory_and_call_the_runtime() {
    static BAIT: OnceLock<(Runtime, Managed<u64>)> = OnceLock::new();
    fn meddle() {
        if let Some((rt, bait)) = BAIT.get() {
            touch(bait);
            rt.query(bait).unwrap();
        }
    }
    Child::new().check(|| {
        let victims = |_| {
            meddle();
            Vec::new()
        };
        let window = |miss: &Miss| {
            meddle();
            miss.chunk.into()
        };
        let builder = small().eviction_policy(move |_| Evicts(|_, _| meddle(), victims));
        let rt = builder.read_ahead_policy(Window(window)).build().unwrap();
        BAIT.set((rt.clone(), numbered(&rt, 1))).unwrap();
        exercise(&rt);
    });
}

#[test]
fn a_read_ahead_policy_is_obeyed_within_the_allocation_and_the_limit() {
    let window = Window(|miss: &Miss| Span::new(miss.chunk, 100));
    let builder = Runtime::builder().thread_device(32 * MIB).read_ahead(3);
    let rt = builder.read_ahead_policy(window).build().unwrap();
    let (x, neighbour) = (numbered(&rt, 6), numbered(&rt, 1));
    on_device(&rt, 0, || [&x[WORDS..][..1], &x[5 * WORDS..]].map(touch));
    assert!(
        layout(&rt, &x) == "H000H0" || rt.counters().policy_failures > 0,
        "{}",
        layout(&rt, &x)
    );
    assert_eq!((layout(&rt, &neighbour).as_str(), rt.counters().device_faults), ("H", 2));
}

#[test]
fn a_read_ahead_policy_that_misbehaves_loses_nothing() {
    Child::new().check(|| {
        let windows: [fn(&Miss) -> Span; 6] = [
            |miss| Span::new(miss.chunk, 0),
            |miss| Span::new(miss.chunk.after(2), 1),
            |_| Span::new(Chunk::containing(0), usize::MAX),
            |_| Span::new(Chunk::containing(usize::MAX), usize::MAX),
            |_| hang(),
            |_| panic!("no window"),
        ];
        for window in windows {
            exercise(&small().read_ahead_policy(Window(window)).build().unwrap());
        }
    });
}

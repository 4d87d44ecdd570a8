//! The host twins of the project's kernels. Each does the work of its whole grid.
//!
//! To add one, write a function that follows the kernel's `.cu` file, and list it in [`TWINS`].
//! Pointers are `usize` addresses on the GPU, which only the [`Bus`] can follow.

use std::sync::Arc;

use bytemuck::Pod;
use parking_lot::Mutex;

use crate::bus::Bus;
use crate::{Result, Status, driver};

pub(crate) type Twin = fn(&mut Bus, &Launch) -> Result;

const WARP: usize = 32;

/// Each kernel's name in PTX, its number of parameters, and its twin.
pub(crate) const TWINS: &[(&str, usize, Twin)] = &[
    // The runtime's own.
    ("uvm_copy", 3, copy),
    ("uvm_paced_copy", 6, paced_copy),
    ("uvm_fill", 3, fill),
    // The device tests, the conformance suite and the C test.
    ("add", 4, add),
    ("add", 2, add_one_each),
    ("sum", 3, sum),
    ("walk", 2, walk),
    ("end", 2, end),
    ("linger", 2, linger),
    ("crash", 0, crash),
    ("poll", 2, poll),
    // The stress test and the benchmarks.
    ("visit", 1, visit),
    ("increment", 1, increment),
    ("nothing", 0, |_, _| Ok(())),
    ("triple", 1, |bus, launch| update(bus, launch.param(0), 1, |word| word.wrapping_mul(3))),
    ("add_rows", 4, add_rows),
    // The demos.
    ("saxpy", 4, saxpy),
    ("stencil", 3, stencil),
    ("pingpong", 2, pingpong),
    ("list", 2, list),
    ("lines", 4, lines),
    ("search", 7, search),
    ("pagerank", 10, pagerank),
    ("bfs", 8, bfs),
    // Teams.
    ("sweep", 7, sweep),
    ("uvm_team_setup", 3, team_setup),
    ("describe", 3, describe),
];

/// A module's `__device__` variables.
pub(crate) struct Globals {
    world: [i32; 2],
    shared_team: usize,
}

impl Default for Globals {
    fn default() -> Self {
        Self { world: [-1; 2], shared_team: 0 }
    }
}

/// What a kernel was launched with.
pub(crate) struct Launch {
    pub(crate) blocks: usize,
    pub(crate) threads_per_block: usize,
    pub(crate) params: Vec<Vec<u8>>,
    pub(crate) globals: Arc<Mutex<Globals>>,
}

impl Launch {
    fn param<T: Pod>(&self, index: usize) -> T {
        bytemuck::pod_read_unaligned(&self.params[index])
    }

    /// The first parameters, which are all pointers or 64-bit numbers.
    fn words<const N: usize>(&self) -> [usize; N] {
        std::array::from_fn(|index| self.param(index))
    }

    fn threads(&self) -> usize {
        self.blocks * self.threads_per_block
    }
}

/// A `uvm_control *`, with the functions of `uvm_device.cuh`.
struct Control(usize);

impl Control {
    const SUCCESS: u32 = 1;
    const FAILURE: u32 = 2;

    fn should_stop(&self, bus: &mut Bus) -> Result<bool> {
        Ok(bus.load::<u64>(self.0)? != 0)
    }

    fn group_begin(&self, bus: &mut Bus) -> Result<bool> {
        if self.should_stop(bus)? { Ok(false) } else { bus.atomic_add(self.0 + 8, 1).map(|_| true) }
    }

    fn terminate(&self, bus: &mut Bus, how: u32) -> Result {
        bus.atomic_or(self.0, how).map(drop)
    }
}

fn copy(bus: &mut Bus, launch: &Launch) -> Result {
    bus.copy(launch.param(0), launch.param(1), launch.param(2))
}

fn paced_copy(bus: &mut Bus, launch: &Launch) -> Result {
    let [to, from, bytes, _, snapshot, sent] = launch.words();
    if snapshot == 0 {
        return copy(bus, launch);
    }
    let tile = 16 * launch.threads_per_block;
    for offset in (0..bytes).step_by(tile) {
        let new = bus.read(from + offset, tile)?;
        if new != bus.read(snapshot + offset, tile)? {
            bus.write(to + offset, &new).and(bus.atomic_add(sent, tile as u64))?;
        }
    }
    Ok(())
}

fn fill(bus: &mut Bus, launch: &Launch) -> Result {
    let [to, word, bytes] = launch.words();
    let pattern = word.rotate_right(to as u32 % 8 * 8).to_le_bytes();
    bus.fill(to, &pattern, bytes / 8)?;
    bus.write(to + bytes / 8 * 8, &pattern[..bytes % 8])
}

fn add(bus: &mut Bus, launch: &Launch) -> Result {
    let [words, count, step, amount] = launch.words();
    (0..count)
        .step_by(step)
        .try_for_each(|i| bus.atomic_add(words + 8 * i, amount as u64).map(drop))
}

fn add_one_each(bus: &mut Bus, launch: &Launch) -> Result {
    let [words, amount] = launch.words();
    (0..launch.threads()).try_for_each(|i| bus.atomic_add(words + 8 * i, amount as u64).map(drop))
}

fn sum(bus: &mut Bus, launch: &Launch) -> Result {
    let ([words, count, total], mut own) = (launch.words(), 0u64);
    for i in 0..count {
        own = own.wrapping_add(bus.load(words + 8 * i)?);
    }
    bus.atomic_add(total, own).map(drop)
}

fn walk(bus: &mut Bus, launch: &Launch) -> Result {
    let [mut node, total] = launch.words();
    while node != 0 {
        let sum = bus.load::<u64>(total)?.wrapping_add(bus.load(node)?);
        bus.store(total, sum)?;
        node = bus.load(node + 8)?;
    }
    Ok(())
}

fn end(bus: &mut Bus, launch: &Launch) -> Result {
    let (how, control) = (launch.param::<u64>(0), Control(launch.param(1)));
    for block in 0..launch.blocks {
        if control.group_begin(bus)? && block == 0 {
            control.terminate(bus, how as u32 & (Control::SUCCESS | Control::FAILURE))?;
        }
    }
    Ok(())
}

fn linger(bus: &mut Bus, launch: &Launch) -> Result {
    let (flags, control) = (launch.param::<usize>(0), Control(launch.param(1)));
    if control.group_begin(bus)? {
        bus.store(flags, 1u64)?;
        while bus.load::<u64>(flags + 8)? == 0 && !control.should_stop(bus)? {
            bus.idle()?;
        }
    }
    Ok(())
}

fn crash(_: &mut Bus, _: &Launch) -> Result {
    Err(driver::kill(Status::CUDA_ERROR_LAUNCH_FAILED, "a kernel trapped"))
}

fn poll(bus: &mut Bus, launch: &Launch) -> Result {
    let [flags, word] = launch.words();
    loop {
        let last = bus.load::<u64>(flags + 8)? != 0;
        let seen: u64 = bus.load(word)?;
        bus.store(flags + 16, seen)?;
        bus.store(flags, 1u64)?;
        if last {
            return Ok(());
        }
        bus.idle()?;
    }
}

fn visit(bus: &mut Bus, launch: &Launch) -> Result {
    const WORDS_PER_PAGE: usize = 512;
    let pages = 0..launch.threads_per_block;
    for (block, page) in (0..launch.blocks).flat_map(|b| pages.clone().map(move |page| (b, page))) {
        let own: [usize; 5] = bus.load(launch.param::<usize>(0) + 40 * block)?;
        let [chunk, actor, first, writes, wrong] = own;
        let word = chunk + 8 * (page * WORDS_PER_PAGE + (actor + 8 * page) % WORDS_PER_PAGE);
        let key = (word | 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        for version in first..first + writes.max(1) {
            let (found, expected) = (bus.load::<usize>(word)?, key.wrapping_mul(version));
            if writes > 0 {
                bus.store(word, key.wrapping_mul(version + 1))?;
            }
            if found != expected {
                bus.store(wrong + 8 * page, found ^ expected)?;
            }
        }
    }
    Ok(())
}

/// Replaces each of `count` words with `change` of it, not atomically.
fn update(bus: &mut Bus, words: usize, count: usize, change: impl Fn(u64) -> u64) -> Result {
    (0..count).try_for_each(|i| {
        let old = bus.load(words + 8 * i)?;
        bus.store(words + 8 * i, change(old))
    })
}

fn increment(bus: &mut Bus, launch: &Launch) -> Result {
    update(bus, launch.param(0), 2 * launch.threads(), |word| word.wrapping_add(1))
}

fn add_rows(bus: &mut Bus, launch: &Launch) -> Result {
    const ROWS_PER_WARP: usize = 8;
    let ([words, rows, at_random, total], mut sum) = (launch.words(), 0u64);
    for read in 0..launch.threads() / WARP * ROWS_PER_WARP {
        let bits = (read + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let bits = (bits ^ (bits >> 32)).wrapping_mul(0xD6E8_FEB8_6659_FD93);
        let row = if at_random == 0 { read } else { ((bits >> 32) * rows) >> 32 };
        let row: [[u64; 2]; WARP] = bus.load(words + 16 * WARP * row)?;
        sum = row.as_flattened().iter().fold(sum, |sum, &word| sum.wrapping_add(word));
    }
    bus.atomic_add(total, sum).map(drop)
}

fn saxpy(bus: &mut Bus, launch: &Launch) -> Result {
    let (a, [x, y, count]) = (launch.param::<f32>(0), [1, 2, 3].map(|i| launch.param::<usize>(i)));
    (0..launch.threads().min(count)).try_for_each(|i| {
        let new = a.mul_add(bus.load(x + 4 * i)?, bus.load(y + 4 * i)?);
        bus.store(y + 4 * i, new)
    })
}

fn stencil(bus: &mut Bus, launch: &Launch) -> Result {
    let [old, next, count] = launch.words();
    (0..launch.threads().min(count)).try_for_each(|i| {
        let mut cell = |i: usize| bus.load::<f32>(old + 4 * i.min(count - 1));
        let (left, own, right) = (cell(i.saturating_sub(1))?, cell(i)?, cell(i + 1)?);
        bus.store(next + 4 * i, ((left + own) + (own + right)) * 0.25)
    })
}

fn pingpong(bus: &mut Bus, launch: &Launch) -> Result {
    let [words, count] = launch.words();
    update(bus, words, launch.threads().min(count), |word| word.wrapping_mul(3))
}

fn list(bus: &mut Bus, launch: &Launch) -> Result {
    let [heads, count] = launch.words();
    (0..launch.threads().min(count)).map(|i| heads + 16 * i).try_for_each(|head| {
        let (mut digest, mut node) = (0u64, bus.load::<usize>(head + 8)?);
        while node != 0 {
            digest = digest.wrapping_mul(31).wrapping_add(bus.load(node)?);
            node = bus.load(node + 8)?;
        }
        bus.store(head, digest)
    })
}

fn lines(bus: &mut Bus, launch: &Launch) -> Result {
    let [text, length, tile, total] = launch.words();
    (0..launch.blocks).map(|block| block * tile).try_for_each(|start| {
        let bytes = bus.read(text + start, tile.min(length.saturating_sub(start)))?;
        bus.atomic_add(total, bytes.iter().filter(|&&byte| byte == b'\n').count() as u64).map(drop)
    })
}

fn search(bus: &mut Bus, launch: &Launch) -> Result {
    let [text, limit, tile, needle, length, found, control] = launch.words();
    let control = Control(control);
    for start in (0..launch.blocks).map(|block| block * tile) {
        if !control.group_begin(bus)? {
            break;
        }
        for at in (start..start + tile).take_while(|at| at + length <= limit) {
            let mut same = 0;
            while same < length && bus.load::<u8>(text + at + same)? == bus.load(needle + same)? {
                same += 1;
            }
            if same == length {
                bus.store(found, at)?;
                return control.terminate(bus, Control::SUCCESS);
            }
        }
    }
    Ok(())
}

fn pagerank(bus: &mut Bus, launch: &Launch) -> Result {
    const BLOCK: usize = 256;
    crate::require(launch.threads_per_block == BLOCK)?;
    let [sources, starts, degrees, shares, next_shares, ranks, sums, nodes] = launch.words();
    let [base, damping] = [8, 9].map(|index| launch.param::<f64>(index));
    for block in 0..launch.blocks {
        let (mut change, mut stranded) = (0.0, 0.0);
        for node in block * BLOCK..nodes.min((block + 1) * BLOCK) {
            let mut gathered = 0.0;
            for edge in bus.load::<usize>(starts + 8 * node)?..bus.load(starts + 8 * node + 8)? {
                let from = bus.load::<u32>(sources + 4 * edge)? as usize;
                gathered += bus.load::<f64>(shares + 8 * from)?;
            }
            let rank = base + damping * gathered;
            change += (rank - bus.load::<f64>(ranks + 8 * node)?).abs();
            bus.store(ranks + 8 * node, rank)?;
            match bus.load::<u64>(degrees + 8 * node)? {
                0 => stranded += rank,
                degree => bus.store(next_shares + 8 * node, rank / degree as f64)?,
            }
        }
        bus.store(sums + 16 * block, [change, stranded])?;
    }
    Ok(())
}

fn bfs(bus: &mut Bus, launch: &Launch) -> Result {
    const FRONTIER_PER_BLOCK: usize = 128;
    const UNSEEN: u32 = u32::MAX;
    crate::require(launch.threads_per_block == 256)?;
    let [targets, starts, levels, queue, tail, begin, end, level] = launch.words();
    for at in begin..end.min(begin + launch.blocks * FRONTIER_PER_BLOCK) {
        let node = bus.load::<u32>(queue + 4 * at)? as usize;
        for edge in bus.load::<usize>(starts + 8 * node)?..bus.load(starts + 8 * node + 8)? {
            let to: u32 = bus.load(targets + 4 * edge)?;
            if bus.load::<u32>(levels + 4 * to as usize)? == UNSEEN {
                bus.store(levels + 4 * to as usize, level as u32)?;
                let place = bus.atomic_add(tail, 1)? as usize;
                bus.store(queue + 4 * place, to)?;
            }
        }
    }
    Ok(())
}

fn sweep(bus: &mut Bus, launch: &Launch) -> Result {
    let [old, next, halo, rim, side, width, height] = launch.words();
    for at in 0..launch.threads().min(width * height) {
        let (y, x) = (at / width, at % width);
        // Each neighbour: whether it lies beyond the edge, its place in the edges, and its step.
        let neighbours = [
            (y == 0, x, -(width as isize)),
            (y + 1 == height, side + x, width as isize),
            (x == 0, 2 * side + y, -1),
            (x + 1 == width, 3 * side + y, 1),
        ];
        let mut heat = bus.load::<u32>(old + 4 * at)?.wrapping_mul(4);
        for (beyond, edge, step) in neighbours {
            let cell =
                if beyond { halo + 4 * edge } else { old + 4 * at.wrapping_add_signed(step) };
            heat = heat.wrapping_add(bus.load(cell)?);
        }
        bus.store(next + 4 * at, heat / 8)?;
        for (_, edge, _) in neighbours.into_iter().filter(|neighbour| neighbour.0) {
            bus.store(rim + 4 * edge, heat / 8)?;
        }
    }
    Ok(())
}

fn team_setup(_: &mut Bus, launch: &Launch) -> Result {
    *launch.globals.lock() =
        Globals { world: [launch.param(0), launch.param(1)], shared_team: launch.param(2) };
    Ok(())
}

fn describe(bus: &mut Bus, launch: &Launch) -> Result {
    const INVALID: usize = 0;
    const WORLD: usize = 1;
    let [team, seen, visits] = launch.words();
    let Globals { world, shared_team } = *launch.globals.lock();
    for (index, team) in [WORLD, shared_team, INVALID, team].into_iter().enumerate() {
        let rank_and_size = match team {
            INVALID => [-1; 2],
            WORLD => world,
            _ => [28, 46].map(|shift| (team >> shift & 0x3ffff) as i32),
        };
        bus.store(seen + 8 * index, rank_and_size)?;
    }
    let before: i32 = bus.load(visits)?;
    bus.store(visits, before + 1)
}

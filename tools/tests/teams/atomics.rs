//! Atomic updates, and waiting for them.

use std::sync::atomic::Ordering;

use uvm_runtime::ErrorKind::InvalidValue;
use uvm_runtime::team::{Context, Team, Update, World};

use crate::harness::{Job, as_pe, refused};

const DEFAULT: Context = Context::DEFAULT;

#[test]
fn updates_are_atomic_and_wake_those_who_wait() {
    as_pe(|world| {
        every_update(world);
        contention(world);
        a_token_goes_round(world);
        mistakes(world);
    });
    Job::all().chain([Job::on("aab-b"), Job::on("aa").unprivileged()]).for_each(Job::check);
}

fn every_update(world: World) {
    let (cells, next) = (world.alloc::<i16>(3).unwrap(), (world.my_pe() + 1) % world.n_pes());
    let mut before = 0;
    for (update, after) in [
        (Update::Set(i16::MAX), i16::MAX),
        (Update::Add(1), i16::MIN),
        (Update::SetIf { expected: 0, new: 1 }, i16::MIN),
        (Update::SetIf { expected: i16::MIN, new: 0b1100 }, 0b1100),
        (Update::Or(0b0110), 0b1110),
        (Update::And(0b0111), 0b0110),
        (Update::Xor(0b0011), 0b0101),
    ] {
        assert_eq!(DEFAULT.fetch_update(&cells[1], update, next), Ok(before), "{update:?}");
        before = after;
    }
    Team::WORLD.barrier().unwrap();
    assert_eq!(cells.iter().map(|cell| cell.load()).collect::<Vec<_>>(), [0, before, 0]);
}

/// PE 0 adds with its own instructions for as long as the others' updates come in.
fn contention(world: World) {
    const UPDATES: u64 = 1000;
    let cells = world.alloc::<u64>(2).unwrap();
    let (sum, finished, pes) = (&cells[0], &cells[1], world.n_pes() as u64);
    (0..UPDATES).for_each(|_| DEFAULT.update(sum, Update::Add(1), 0).unwrap());
    DEFAULT.update(finished, Update::Add(1), 0).unwrap();
    if world.my_pe() == 0 {
        let mut own = 0;
        while finished.load() < pes {
            sum.atomic().fetch_add(1, Ordering::Relaxed);
            own += 1;
        }
        assert_eq!(sum.load(), own + UPDATES * pes);
    }
}

fn a_token_goes_round(world: World) {
    let (token, me, pes) = (world.alloc::<u32>(1).unwrap(), world.my_pe(), world.n_pes());
    for turn in (me as u32..).step_by(pes).take(20) {
        assert_eq!(token[0].wait_until(|token| token >= turn), Ok(turn));
        DEFAULT.put(&token, &[turn + 1], (me + 1) % pes).unwrap();
    }
    token.free().unwrap();
}

fn mistakes(world: World) {
    let (cell, pes) = (world.alloc::<u32>(1).unwrap(), world.n_pes());
    refused(DEFAULT.update(&cell[0], Update::Add(1), pes), InvalidValue, "there is no PE");
    refused(Context::INVALID.update(&cell[0], Update::Add(1), 0), InvalidValue, "INVALID");
    if let Some(theirs) = cell.on(world.my_pe() ^ 1) {
        refused(theirs[0].wait_until(|_| true), InvalidValue, "not in a live allocation");
    }
}

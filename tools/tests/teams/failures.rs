//! PEs that die, leave early or end the job.

use std::time::Duration;
use std::{fs, process, thread};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork, gettid};
use uvm_runtime::ErrorKind::InvalidValue;
use uvm_runtime::team::{Config, Op, Team, World};
use uvm_tests::Ended;

use crate::harness::{Job, MPI, as_pe, as_process, refused, say, state};

/// Prints this process's id, and waits until every PE has.
fn introduce() {
    say(&format!("process <{}>", process::id()));
    Team::WORLD.sync().unwrap();
}

/// Fails unless the job failed, said `words`, and left none of its `pes` processes running.
#[track_caller]
fn check_stopped(Ended { status, output }: Ended, pes: usize, words: &str) {
    assert!(!status.success() && output.contains(words), "{status}, without {words:?}:\n{output}");
    let ids = output.split("process <").skip(1).map(|rest| rest.split_once('>').unwrap().0);
    assert_eq!(ids.clone().count(), pes, "{output}");
    for id in ids {
        // `mpirun` does not wait for those that it has killed.
        while MPI && state(id).is_some_and(|state| state != 'Z') {
            thread::sleep(Duration::from_millis(10));
        }
        assert!(MPI || state(id).is_none(), "process {id} is left:\n{output}");
    }
}

#[test]
fn a_pe_killed_inside_a_collective_stops_the_job() {
    as_pe(|world| {
        // The memory has no name, so it cannot outlast the processes.
        let cell = world.alloc::<u8>(1).unwrap();
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let start =
            |line: &str| usize::from_str_radix(line.split('-').next().unwrap(), 16).unwrap();
        let heap = maps.lines().rfind(|line| start(line) <= cell.as_ptr().addr());
        assert!(heap.unwrap().ends_with("/memfd:uvm-team (deleted)"), "{heap:?}");

        introduce();
        let (me, last, waiter) = (world.my_pe(), world.n_pes() - 1, gettid());
        if me == last {
            thread::spawn(move || {
                while state(waiter) != Some('S') {}
                kill(Pid::this(), Signal::SIGKILL).unwrap();
            });
        }
        // PE 0 never comes, so the collective cannot end.
        if me == 0 {
            thread::sleep(Duration::MAX);
        }
        Team::WORLD.reduce(Op::Sum, &mut [1]).unwrap();
    });
    for job in Job::all() {
        let (pes, last) = (job.pes(), job.pes() - 1);
        let ended = job.run();
        assert_eq!(ended.status.code(), Some(128 + 9), "{}", ended.output);
        let words = match MPI {
            true => format!("rank {last} with PID"),
            false => format!("uvm: PE {last} was killed by SIGKILL"),
        };
        check_stopped(ended, pes, &words);
    }
}

#[test]
fn a_pe_that_exits_early_stops_the_job() {
    as_process(|case, rank| {
        let world = World::init().unwrap();
        introduce();
        if rank == 3 {
            process::exit(case.parse().unwrap());
        }
        Team::WORLD.barrier().and_then(|()| world.finalize()).unwrap();
    });
    for (case, code, ours, mpiruns) in [
        ("0", 1, "PE 3 exited with status 0 without calling finalize", "rank 3 with PID"),
        ("7", 7, "PE 3 exited with status 7", "],3]"),
    ] {
        let ended = Job::on("aaabb").case(case).run();
        assert_eq!(ended.status.code(), Some(code), "{}", ended.output);
        check_stopped(ended, 5, if MPI { mpiruns } else { ours });
    }
}

#[cfg(not(feature = "mpi"))]
#[test]
fn a_pe_that_never_joins_stops_the_job() {
    as_process(|_, rank| {
        if rank != 1 {
            World::init().unwrap();
        }
    });
    check_stopped(Job::on("aaa").run(), 0, "PE 1 exited with status 0 without calling init");
}

#[cfg(not(feature = "mpi"))]
#[test]
fn pes_do_not_outlive_a_launcher_that_is_killed() {
    as_pe(|world| {
        if world.my_pe() == 0 {
            let launcher = std::env::var("LAUNCHER").unwrap().parse().unwrap();
            kill(Pid::from_raw(launcher), Signal::SIGKILL).unwrap();
        }
        thread::sleep(Duration::from_secs(600));
    });
    // With a script in between, the kernel cannot tell them. The output ends only when they have.
    let Ended { status, output } = Job::on("aaa").run_in(r#"LAUNCHER=$PPID "$@"; exit"#);
    assert!(!status.success() && !output.contains("finished"), "{status}:\n{output}");
}

#[cfg(not(feature = "mpi"))]
#[test]
fn a_script_may_close_descriptors_but_not_start_a_pe_twice() {
    as_pe(|_| ());
    let Ended { status, output } = Job::on("aa").run_in(r#""$@" 3<&- 4</dev/null 5<&- 6<&-"#);
    assert!(status.success() && output.matches("a PE finished").count() == 2, "{output}");
    let Ended { status, output } = Job::on("a").run_in(r#""$@" && "$@""#);
    assert!(!status.success() && output.contains("another process has been PE 0"), "{output}");
}

#[cfg(not(feature = "mpi"))]
#[test]
fn a_pe_that_dies_under_a_script_that_goes_on_stops_the_job() {
    as_pe(|world| {
        introduce();
        if world.my_pe() == 1 {
            kill(Pid::this(), Signal::SIGKILL).unwrap();
        }
        Team::WORLD.sync().unwrap();
    });
    let ended = Job::on("aaa").run_in(r#""$@"; sleep 1000"#);
    check_stopped(ended, 3, "PE 1 ended without calling finalize");
}

#[test]
fn global_exit_ends_every_pe_with_its_status() {
    as_process(|case, rank| {
        let world = World::init().unwrap();
        introduce();
        match rank {
            0 => Team::WORLD.barrier().unwrap(),
            1 => world.global_exit(case.parse().unwrap()),
            _ => thread::sleep(Duration::MAX),
        }
    });
    let ended = Job::on("aab").case("42").run();
    assert_eq!(ended.status.code(), Some(42), "{}", ended.output);
    check_stopped(ended, 3, "PE 1 ended the job with status 42");
    let Ended { status, output } = Job::on("aab").case("0").run();
    assert!(status.success() && !output.contains("finished"), "{status}:\n{output}");
}

#[test]
fn finalizing_early_fails_the_calls_that_wait_for_that_pe() {
    as_process(|_, rank| {
        let world = World::init().unwrap();
        let team = Team::WORLD.split_strided(0, 1, world.n_pes(), Config::new()).unwrap();
        if rank == 1 {
            return refused(world.finalize(), InvalidValue, "PE 0 called sync()");
        }
        for team in [team, Team::WORLD, team] {
            refused(team.sync(), InvalidValue, "PE 1 called finalize()");
        }
        world.finalize().unwrap();
    });
    ["aa", "ababa"].map(Job::on).into_iter().for_each(Job::check);
}

#[test]
fn a_forked_child_is_not_a_pe() {
    as_pe(|world| {
        let cell = world.alloc::<u8>(1).unwrap();
        // SAFETY: the child only allocates, which the C library allows, and exits.
        match unsafe { fork() }.unwrap() {
            ForkResult::Parent { child } => {
                assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 3)));
            }
            ForkResult::Child => {
                drop(cell);
                let outcomes = [Team::WORLD.sync(), World::init().map(drop), world.finalize()];
                let refusals = outcomes.iter().filter(|outcome| outcome.is_err()).count();
                // SAFETY: this may be called at any time.
                unsafe { libc::_exit(refusals as i32) };
            }
        }
        Team::WORLD.barrier().unwrap();
    });
    Job::on("aa").check();
}

//! The shared team, and the settings that are read at start-up.

use std::sync::atomic::Ordering;

use uvm_runtime::ErrorKind::{InvalidOperation, InvalidValue, OutOfResources};
use uvm_runtime::team::{Config, Context, Op, Team, World};
use uvm_runtime::{MIB, TIB};
use uvm_tests::{Child, exact};

use crate::harness::{IPC, Job, as_pe, as_process, nodes, refused, set_env};
use crate::model::{check, everyone};

#[test]
fn the_shared_team_is_the_node_unless_ipc_is_off_or_strides_are_uneven() {
    as_pe(|world| {
        let (me, nodes) = (world.my_pe(), nodes());
        let has_ipc = IPC && nodes[me] != b'-';
        let mut near = everyone(world);
        near.retain(|&pe| pe == me || (has_ipc && nodes[pe] == nodes[me]));
        let even = near.windows(3).all(|three| three[1] - three[0] == three[2] - three[1]);
        check(world, Team::shared(), if has_ipc && even { &near } else { &[] });
        if let Some(size) = Team::shared().n_pes() {
            let last = Team::shared().split_strided(size - 1, 0, 1, Config::new()).unwrap();
            check(world, last, &near[size - 1..]);
        }

        // Neighbours load and store each other's copies, and puts reach everyone.
        let (count, ranks) = (world.alloc::<usize>(1).unwrap(), world.alloc(nodes.len()).unwrap());
        for pe in everyone(world) {
            assert_eq!(count.on(pe).is_some(), near.contains(&pe), "PE {pe}");
            count.on(pe).map(|theirs| theirs[0].atomic().fetch_add(1, Ordering::Relaxed));
            Context::DEFAULT.put(&ranks[me..=me], &[me], pe).unwrap();
        }
        assert!(count.on(nodes.len()).is_none());
        Team::WORLD.barrier().unwrap();
        assert!(near.iter().all(|&pe| count.on(pe).unwrap()[0].load() == near.len()));
        assert!(ranks.iter().map(|slot| slot.load()).eq(everyone(world)));
    });
    let unusual = ["-", "--", "--------", "a-a-a", "aabab", "abbaabab"].map(Job::on);
    Job::all().chain(unusual).for_each(Job::check);
}

#[test]
fn one_pes_bad_setting_fails_init_on_all() {
    as_process(|case, rank| {
        let [name, value, words] = case.split('|').collect::<Vec<_>>()[..] else { panic!() };
        if rank == 1 {
            set_env(name, value);
        }
        let error = World::init().unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
        assert!(rank == 1 || error.contains("PE ") || name == "UVM_BASE", "{error}");
    });
    for case in [
        "UVM_IPC|maybe|UVM_IPC: \"maybe\"",
        "UVM_SYMMETRIC_SIZE|lots|UVM_SYMMETRIC_SIZE: \"lots\"",
        "UVM_SYMMETRIC_SIZE|0|1 byte to 1 TiB",
        "SHMEM_SYMMETRIC_SIZE|4M|1 GiB on PE 0, but 4 MiB on PE 1",
        "UVM_BASE|0x20000000000|placing a symmetric heap",
    ] {
        // They go on without teams, and the job succeeds.
        Job::on("aaa").case(case).check();
    }
}

#[test]
fn the_heaps_of_a_node_must_fit_in_the_space_together() {
    as_process(|case, _| match case {
        "fits" => World::init().and_then(World::finalize).unwrap(),
        _ => {
            refused(World::init(), OutOfResources, "all 4 PEs of its node, 1 TiB each");
            // The failure has given its addresses back.
            drop(exact(1).build().unwrap().zeroed::<u8>(3 * TIB).unwrap());
        }
    });
    for (nodes, fits) in [("aaaa", !IPC), ("aabb", true), ("----", true)] {
        Job::on(nodes).case(if fits { "fits" } else { "" }).env("UVM_SYMMETRIC_SIZE", "1T").check();
    }
}

#[test]
fn a_program_by_itself_is_a_world_of_one() {
    Child::new().unprivileged().env("UVM_SYMMETRIC_SIZE", "3M").check(|| {
        refused(Team::WORLD.sync(), InvalidOperation, "call init first");
        assert_eq!((Team::WORLD.my_pe(), Team::shared()), (None, Team::INVALID));

        let world = World::init().unwrap();
        check(world, Team::WORLD, &[0]);
        check(world, Team::shared(), if IPC { &[0] } else { &[] });
        refused(world.alloc::<u8>(4 * MIB + 1), OutOfResources, "heap of 4 MiB");
        let cells = world.alloc::<u8>(4 * MIB).unwrap();
        // The heap leaves the rest of the space in one piece.
        drop(exact(1).build().unwrap().zeroed::<u8>(3 * TIB - 4 * MIB).unwrap());

        World::init().unwrap().finalize().unwrap();
        Context::DEFAULT.put(&cells[..1], &[5], 0).unwrap();
        world.finalize().unwrap();
        assert_eq!((cells[0].load(), Team::WORLD.my_pe()), (5, None));
        refused(Team::WORLD.reduce(Op::Sum, &mut [1]), InvalidOperation, "finalized");
        refused(world.finalize(), InvalidOperation, "finalized");
        refused(World::init(), InvalidOperation, "finalized");
    });
}

#[test]
fn a_stale_job_in_the_environment_is_refused() {
    Child::new().env("UVM_JOB", "0,1").check(|| refused(World::init(), InvalidValue, "UVM_JOB"));
}

#[cfg(not(feature = "mpi"))]
#[test]
fn mpirun_is_refused_without_the_feature() {
    Child::new().env("OMPI_COMM_WORLD_SIZE", "2").check(|| {
        refused(World::init(), uvm_runtime::ErrorKind::Unavailable, "without its feature `mpi`");
    });
}

#[cfg(not(feature = "mpi"))]
#[test]
fn a_pmix_launch_is_refused_without_the_feature() {
    Child::new().env("PMIX_RANK", "1").check(|| {
        refused(World::init(), uvm_runtime::ErrorKind::Unavailable, "unset PMIX_RANK");
    });
}

#[test]
fn plain_srun_does_not_make_worlds_of_one() {
    Child::new().env("SLURM_STEP_NUM_TASKS", "4").env("SLURM_PROCID", "0").check(|| {
        refused(World::init(), uvm_runtime::ErrorKind::Unavailable, "unset SLURM_STEP_NUM_TASKS");
    });
}

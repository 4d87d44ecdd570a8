//! A program that closes and reuses descriptors which it did not open.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, IntoRawFd};

use nix::sys::signal::Signal;
use uvm_tests::{DEVICE, exact, is_numbered, numbered, uses_signals};

use crate::support::{READY, assert_killed, each_apart, isolated, send};

fn close_from(first: u32) {
    // SAFETY: the tests use none of those descriptors again, which is what they are about.
    assert_eq!(unsafe { libc::syscall(libc::SYS_close_range, first, u32::MAX, 0) }, 0);
}

#[test]
fn a_closed_standard_stream_is_left_for_the_program() {
    isolated(|| {
        let directory = tempfile::tempdir().unwrap();
        // SAFETY: nothing here reads standard input.
        unsafe { libc::close(0) };
        let rt = exact(1).trace(directory.path().join("trace")).build().unwrap();
        let (words, _world) = (numbered(&rt, 1), uvm_runtime::team::World::init().unwrap());
        send(&rt, &words, DEVICE);
        assert!(is_numbered(&words));
        assert_eq!(File::open("/dev/null").unwrap().as_raw_fd(), 0);
    });
}

#[test]
fn after_every_descriptor_is_closed_a_touch_gives_the_data_or_aborts() {
    // Each is the number of pipes that take the numbers over. A pipe is never ready, so a poll hangs.
    let body = |&pipes: &usize| {
        let rt = exact(1).build().unwrap();
        let words = numbered(&rt, 1);
        send(&rt, &words, DEVICE);
        println!("{READY}");
        close_from(3);
        let _pipes: Vec<_> = (0..pipes).map(|_| std::io::pipe().unwrap()).collect();
        assert!(is_numbered(&words));
    };
    each_apart(&[0, 8].repeat(10), body, |_, ended| match uses_signals() {
        true => assert!(ended.status.success(), "{}", ended.output),
        false => assert_killed(ended, Signal::SIGABRT, "closed uvm's descriptors"),
    });
}

#[test]
fn a_trace_is_never_written_to_a_file_that_has_taken_its_number() {
    let output = uvm_tests::Child::new().unprivileged().env("UVM_FAULTS", "signal").output(|| {
        let directory = tempfile::tempdir().unwrap();
        let [trace, theirs] = ["trace", "theirs"].map(|name| directory.path().join(name));
        let rt = exact(1).trace(trace).build().unwrap();
        // The first records have been written once this runtime's end has.
        drop(exact(1).trace(directory.path().join("trace")).build());
        close_from(3);
        (0..8).for_each(|_| _ = File::create(&theirs).unwrap().into_raw_fd());
        drop((numbered(&rt, 1), rt));
        assert_eq!(fs::read_to_string(theirs).unwrap(), "");
    });
    assert!(output.contains("the trace ends here"), "{output}");
}

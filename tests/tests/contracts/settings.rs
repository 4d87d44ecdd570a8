//! The builder's settings, and the variables that override them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;
use std::{env, fmt};

use tracing::{Event, Metadata, Subscriber, field, span};
use uvm_runtime::{Builder, Eviction, GIB, MIB, Mover, Result, Runtime, TIB, ThreadDevice};
use uvm_tests::{Child, eventually, exact, layout, numbered};

use crate::support::{CHUNK, on_device, refused, touch};

/// Builds with a variable set. Only a [`Child`] may call this.
fn build_with(name: &str, value: impl AsRef<OsStr>, builder: Builder) -> Result<Runtime> {
    // SAFETY: a child runs one test, and the runtime's threads do not read the environment.
    unsafe { env::set_var(name, value) };
    let built = builder.build();
    // SAFETY: as above.
    unsafe { env::remove_var(name) };
    built
}

#[test]
fn device_memory_takes_sizes_as_people_type_them() {
    Child::new().check(|| {
        let sizes = [("512M", 512), ("512MiB", 512), ("1.5 gb", 1536), ("536870912", 512)];
        for (text, mib) in sizes.into_iter().chain([(" 5m ", 4), ("", 2)]) {
            let rt =
                build_with("UVM_DEVICE_MEMORY", text, exact(1).thread_device(2 * MIB)).unwrap();
            assert!(rt.devices().all(|device| device.capacity() == mib * MIB), "{text:?}");
        }
    });
}

#[test]
fn read_ahead_is_overridden() {
    Child::new().check(|| {
        let faults = |value, builder| {
            let rt = build_with("UVM_READ_AHEAD", value, builder).unwrap();
            let x = numbered(&rt, 10);
            on_device(&rt, 0, || touch(&x));
            rt.counters().faults
        };
        assert_eq!(faults("0", exact(16).read_ahead(8)), 10);
        assert_eq!(faults("2", exact(16)), 6);
    });
}

#[test]
fn eviction_is_overridden() {
    Child::new().check(|| {
        let moved = |value, eviction| {
            let rt = build_with("UVM_EVICTION", value, exact(8).eviction(eviction)).unwrap();
            let x = numbered(&rt, 10);
            (0..6).for_each(|_| on_device(&rt, 0, || touch(&x)));
            rt.counters().bytes_to_device
        };
        assert_eq!(moved("FIFO", Eviction::Adaptive), 60 * CHUNK);
        assert!(moved("adaptive", Eviction::Fifo) < 50 * CHUNK);
    });
}

#[test]
fn the_thrash_guard_is_overridden() {
    Child::new().check(|| {
        for (value, on) in [("0", false), ("1", true)] {
            let rt = build_with("UVM_THRASH_GUARD", value, exact(2).thrash_guard(!on)).unwrap();
            let x = numbered(&rt, 8);
            on_device(&rt, 0, || (0..8).for_each(|_| touch(&x)));
            assert_eq!(rt.counters().thrash_faults > 0, on);
        }
    });
}

#[test]
fn the_mover_and_the_mode_are_overridden() {
    Child::new().env("UVM_MOVER", "mremap").env("UVM_USER_MODE_ONLY", "1").check(|| {
        let rt = exact(1).mover(Mover::Move).user_mode_only(false).build().unwrap();
        assert_eq!((rt.mover(), rt.is_user_mode_only()), (Mover::Mremap, true));
    });
}

#[test]
fn the_addresses_are_overridden_and_fixed_by_the_first_runtime() {
    const BASE: usize = 0x2000_0000_0000;
    Child::new().env("UVM_BASE", "0x2000_0000_0000").check(|| {
        let rt = build_with("UVM_SPAN", "1G", exact(1).addresses(TIB, TIB)).unwrap();
        assert_eq!(rt.addresses(), BASE..BASE + GIB);
        let x = numbered(&rt, 1);
        on_device(&rt, 0, || touch(&x));
        assert_eq!((x.as_ptr().addr(), layout(&rt, &x).as_str()), (BASE, "0"));
        refused(rt.zeroed::<u8>(GIB), -5, "");

        assert_eq!(exact(1).build().unwrap().addresses(), rt.addresses());
        refused(exact(1).addresses(BASE, 2 * GIB).build(), -59, "an earlier runtime");
    });
}

#[test]
fn a_bad_value_is_an_error_that_names_its_setting() {
    Child::new().check(|| {
        let cases: [(&str, &[&str]); 8] = [
            ("UVM_DEVICE_MEMORY", &["0", "1M", "-4M", "1,5G", "99999999999T"]),
            ("UVM_READ_AHEAD", &["-1", "1.5", "99999999999999999999"]),
            ("UVM_EVICTION", &["lru", "0"]),
            ("UVM_THRASH_GUARD", &["2"]),
            ("UVM_MOVER", &["copy"]),
            ("UVM_USER_MODE_ONLY", &["-1"]),
            ("UVM_BASE", &["0", "0x", "0x90000001000", "0xffffffffffe00000"]),
            ("UVM_SPAN", &["0", "3M", "0x1000000000000000"]),
        ];
        for (name, values) in cases {
            for value in
                values.iter().map(OsStr::new).chain(["junk".as_ref(), OsStr::from_bytes(b"\xff")])
            {
                refused(build_with(name, value, exact(1)), -30, name);
            }
        }
        exact(1).build().unwrap();
    });
}

#[test]
fn the_builder_refuses_what_cannot_work() {
    let with = |device: ThreadDevice| Runtime::builder().device(device).build();
    refused(Runtime::builder().build(), -30, "devices, not 0");
    refused((0..15).fold(exact(1), |builder, _| builder.thread_device(2 * MIB)).build(), -30, "16");
    refused(with(ThreadDevice::new(2 * MIB - 1)), -30, "at least 2 MiB");
    refused(with(ThreadDevice::new(2 * MIB).workers(0)), -30, "workers");
    refused(exact(1).copy_lanes(0).build(), -30, "copy lanes");
    for line in [0, 48] {
        refused(with(ThreadDevice::new(2 * MIB).cache_line(line)), -30, "cache line");
    }
}

static LOG: Mutex<String> = Mutex::new(String::new());

/// Writes the fields of every event to [`LOG`].
struct Logger;

impl Subscriber for Logger {
    fn event(&self, event: &Event<'_>) {
        event.record(&mut |field: &field::Field, value: &dyn fmt::Debug| {
            LOG.lock().unwrap().push_str(&format!("{field}={value:?} "));
        });
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn an_override_is_logged() {
    Child::new().env("UVM_READ_AHEAD", "7").check(|| {
        tracing::subscriber::set_global_default(Logger).unwrap();
        exact(1).build().unwrap();
        eventually(|| LOG.lock().unwrap().contains(r#"setting="UVM_READ_AHEAD" value=7"#));
    });
}

//! One suite of behaviour for both kinds of device. The GPU's half is ignored unless it is asked
//! for, as `make test` does on the simulated driver and on a real GPU.

#![allow(unsafe_code)]

mod behaviour;
mod foreign;
mod gpu;
mod in_place;
mod kit;
mod simulated;

macro_rules! on_both {
    ($($test:ident),* $(,)?) => {
        mod threads {$(
            #[test]
            fn $test() {
                crate::behaviour::$test(uvm_runtime::DeviceKind::Threads);
            }
        )*}
        mod cuda {$(
            #[test]
            #[ignore = "needs a GPU"]
            fn $test() {
                crate::behaviour::$test(uvm_runtime::DeviceKind::Cuda);
            }
        )*}
    };
}

on_both!(
    a_kernel_takes_its_chunks_and_a_touch_brings_them_back,
    fresh_memory_reads_as_zero_on_the_device,
    stored_pointers_work_on_both_sides,
    data_four_times_the_budget_cycles_through,
    a_batch_sends_chunks_both_ways,
    a_batch_larger_than_the_device_fills_it,
    read_mostly_data_is_duplicated_and_never_copied_back,
    a_discard_copies_nothing,
    force_host_memory_is_used_in_place,
    a_held_range_stays_for_system_calls,
    host_writers_race_with_kernels_and_migration,
    a_loan_keeps_its_chunks_resident,
    kernels_end_themselves,
    the_host_cancels_a_running_kernel,
    events_order_streams,
);

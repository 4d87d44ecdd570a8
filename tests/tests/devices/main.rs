//! One suite of behaviour for both kinds of device. The GPU's half is ignored unless it is asked
//! for, as `make test` does on the simulated driver and on a real GPU.

#![allow(unsafe_code)]

mod behaviour;
mod convoys;
mod copies;
mod foreign;
mod gpu;
mod in_place;
mod kit;
mod simulated;
mod victims;

macro_rules! on_both {
    ($($module:ident::$test:ident),* $(,)?) => {
        mod threads {$(
            #[test]
            fn $test() {
                crate::$module::$test(uvm_runtime::DeviceKind::Threads);
            }
        )*}
        mod cuda {$(
            #[test]
            #[ignore = "needs a GPU"]
            fn $test() {
                crate::$module::$test(uvm_runtime::DeviceKind::Cuda);
            }
        )*}
    };
}

on_both!(
    behaviour::a_kernel_takes_its_chunks_and_a_touch_brings_them_back,
    behaviour::fresh_memory_reads_as_zero_on_the_device,
    behaviour::stored_pointers_work_on_both_sides,
    behaviour::data_four_times_the_budget_cycles_through,
    behaviour::a_batch_sends_chunks_both_ways,
    behaviour::a_batch_larger_than_the_device_fills_it,
    behaviour::read_mostly_data_is_duplicated_and_never_copied_back,
    behaviour::a_discard_copies_nothing,
    behaviour::force_host_memory_is_used_in_place,
    behaviour::a_held_range_stays_for_system_calls,
    behaviour::host_writers_race_with_kernels_and_migration,
    behaviour::a_loan_keeps_its_chunks_resident,
    behaviour::kernels_end_themselves,
    behaviour::the_host_cancels_a_running_kernel,
    behaviour::events_order_streams,
    copies::copies_and_fills_agree_with_a_model_on_every_kind_of_memory,
    copies::a_copy_moves_no_chunk,
    copies::a_loan_larger_than_the_pool_is_copied_while_it_lasts,
    copies::a_copy_keeps_its_place_in_the_stream,
    copies::a_wrong_copy_or_fill_is_refused,
);

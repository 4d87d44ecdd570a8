/* Null pointers, wrong handles, overflowing sizes, and programs built for other versions. */
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

_Static_assert(UVM_BUFFER_FORCE_HOST == 1 << 20 && UVM_BUFFER_USE_HOST_POINTER == 1 << 3 &&
                   UVM_BUFFER_COPY_HOST_POINTER == 1 << 5,
               "flags");
_Static_assert(UVM_DEVICE_CACHE_LINE == 0x101D && UVM_DEVICE_HOST_MEMORY_CAPABILITIES == 0x4190 &&
                   UVM_DEVICE_TERMINATION_CAPABILITIES == 0x41EE && UVM_EVENT_REASON == 0x41ED,
               "queries");
_Static_assert(UVM_HOST_ACCESS == 1 && UVM_HOST_ATOMIC_ACCESS == 2 &&
                   UVM_HOST_CONCURRENT_ACCESS == 4 && UVM_HOST_CONCURRENT_ATOMIC_ACCESS == 8 &&
                   UVM_CAPABILITY_TERMINATE_SUCCESS == 1 && UVM_CAPABILITY_TERMINATE_FAILURE == 2 &&
                   UVM_CAPABILITY_TERMINATION_REASON == 4,
               "capabilities");
_Static_assert(UVM_TERMINATE_SUCCESS == 0 && UVM_TERMINATE_FAILURE == 1 &&
                   UVM_REASON_COMPLETION == 0 && UVM_REASON_CONTROLLED_SUCCESS == 1 &&
                   UVM_REASON_CONTROLLED_FAILURE == 2 && UVM_REASON_ERROR == 3,
               "termination");
_Static_assert(UVM_COMMAND_QUEUED == 3 && UVM_COMMAND_SUBMITTED == 2 && UVM_COMMAND_RUNNING == 1 &&
                   UVM_COMMAND_COMPLETE == 0,
               "statuses");

#if UVM_VERSION < 1000
#error "the preprocessor cannot read the version"
#endif

static uvm_runtime_t rt;
static uvm_stream_t stream;
static uint64_t *words;

static uvm_status_t launch(const void *options) {
    return uvm_launch(increment, words, groups(0), options, stream, NULL);
}

static void null_arguments_are_refused(void) {
    uvm_setting_t setting = {UVM_SETTING_THREAD_DEVICE, CHUNK};
    uvm_range_t range = {words, CHUNK, UVM_ACCESS_READ};
    uvm_runtime_t made;
    uvm_buffer_t buffer;
    uvm_arena_t arena;
    uvm_event_t event;
    uvm_loan_t loan;
    uvm_hold_t hold;
    void *start;
    size_t count;
    OK(uvm_buffer_create(rt, 0, 1, NULL, &buffer));
    OK(uvm_arena_create(rt, 0, &arena));
    OK(uvm_launch(increment, words, groups(0), NULL, stream, &event));
    OK(uvm_event_wait(event));

    NULL_IS_REFUSED(uvm_runtime_create(NULL, 1, &made));
    NULL_IS_REFUSED(uvm_runtime_create(&setting, 1, NULL));
    NULL_IS_REFUSED(uvm_runtime_destroy(NULL));
    NULL_IS_REFUSED(uvm_runtime_synchronize(NULL));
    NULL_IS_REFUSED(uvm_runtime_info(rt, NULL, sizeof(uvm_runtime_info_t)));
    NULL_IS_REFUSED(uvm_runtime_counters(rt, NULL, sizeof(uvm_counters_t)));
    NULL_IS_REFUSED(uvm_device_info(rt, 0, NULL, sizeof(uvm_device_info_t)));
    NULL_IS_REFUSED(uvm_device_query(rt, 0, UVM_DEVICE_CACHE_LINE, NULL));
    NULL_IS_REFUSED(uvm_alloc(NULL, 1, &start));
    NULL_IS_REFUSED(uvm_alloc(rt, 1, NULL));
    NULL_IS_REFUSED(uvm_malloc(rt, 1, NULL));
    NULL_IS_REFUSED(uvm_set_name(rt, words, NULL));
    NULL_IS_REFUSED(uvm_advise(rt, NULL, 1, UVM_ADVICE_READ_MOSTLY, HOST));
    NULL_IS_REFUSED(uvm_query(rt, words, 1, NULL, sizeof(uvm_range_info_t)));
    NULL_IS_REFUSED(uvm_query_chunks(rt, words, 1, NULL, 1, &count));
    NULL_IS_REFUSED(uvm_query_chunks(rt, words, 1, NULL, 0, NULL));
    NULL_IS_REFUSED(uvm_query_bytes_at(rt, words, 1, HOST, NULL));
    NULL_IS_REFUSED(uvm_buffer_create(rt, 0, 1, NULL, NULL));
    NULL_IS_REFUSED(uvm_sub_buffer_create(buffer, 0, 0, 1, NULL));
    NULL_IS_REFUSED(uvm_buffer_pointer(buffer, NULL));
    NULL_IS_REFUSED(uvm_buffer_bytes(buffer, NULL));
    NULL_IS_REFUSED(uvm_arena_create(rt, 0, NULL));
    NULL_IS_REFUSED(uvm_arena_alloc(arena, 1, 1, NULL));
    NULL_IS_REFUSED(uvm_arena_ranges(arena, NULL, 0, NULL));
    NULL_IS_REFUSED(uvm_stream_create(rt, 0, NULL));
    NULL_IS_REFUSED(uvm_stream_synchronize(NULL));
    NULL_IS_REFUSED(uvm_stream_is_idle(stream, NULL));
    NULL_IS_REFUSED(uvm_stream_record(stream, NULL));
    NULL_IS_REFUSED(uvm_prefetch(NULL, CHUNK, DEVICE, stream));
    NULL_IS_REFUSED(uvm_discard(NULL, CHUNK, stream));
    NULL_IS_REFUSED(uvm_event_query(event, UVM_EVENT_STATUS, NULL));
    NULL_IS_REFUSED(uvm_event_duration(event, NULL));
    NULL_IS_REFUSED(uvm_event_elapsed_since(event, event, NULL));
    NULL_IS_REFUSED(uvm_event_groups_run(event, NULL));
    NULL_IS_REFUSED(uvm_launch(NULL, NULL, groups(1), NULL, stream, NULL));
    NULL_IS_REFUSED(launch(&(uvm_launch_options_t){sizeof(uvm_launch_options_t), "", NULL, 1, 0}));
    NULL_IS_REFUSED(uvm_hold(rt, NULL, 1, &hold));
    NULL_IS_REFUSED(uvm_hold(rt, words, 1, NULL));
    NULL_IS_REFUSED(uvm_lend(rt, 0, NULL, 1, &loan));
    NULL_IS_REFUSED(uvm_lend(rt, 0, &range, 1, NULL));
    NULL_IS_REFUSED(uvm_read(0, NULL, 1, NULL));
    NULL_IS_REFUSED(uvm_write(1, NULL, 1, NULL));
    NULL_IS_REFUSED(uvm_fread(words, 1, 1, NULL, NULL));
    NULL_IS_REFUSED(uvm_fwrite(words, 1, 1, NULL, NULL));
    FAILS(uvm_stream_wait_for(stream, NULL), -58, "is null");

    /* Where there is nothing to point to, null will do. */
    OK(uvm_write(1, NULL, 0, NULL));
    OK(uvm_fread(NULL, 1, 0, stdin, NULL));
    OK(uvm_prefetch(NULL, 0, DEVICE, stream));

    /* No refused call left a hold or a loan behind. */
    OK(uvm_prefetch(words, CHUNK, DEVICE, stream));
    OK(uvm_stream_synchronize(stream));
    LAYOUT(rt, words, "0");
    OK(uvm_prefetch(words, CHUNK, HOST, stream));
    OK(uvm_stream_synchronize(stream));
    LAYOUT(rt, words, "H");
}

#define ONLY_ONCE(call, status)       \
    do {                              \
        OK(call);                     \
        FAILS(call, status, "stale"); \
    } while (0)

static void stale_handles_are_refused(void) {
    uvm_runtime_t other = exact_runtime(1);
    uvm_stream_t queue = new_stream(other);
    uvm_buffer_t buffer;
    uvm_arena_t arena;
    uvm_event_t event;
    uvm_hold_t hold;
    uvm_loan_t loan;
    OK(uvm_buffer_create(other, 0, 1, NULL, &buffer));
    OK(uvm_arena_create(other, 0, &arena));
    OK(uvm_hold(rt, words, 1, &hold));
    OK(uvm_lend(other, 0, NULL, 0, &loan));

    /* What a runtime made outlives its handle. */
    ONLY_ONCE(uvm_runtime_destroy(other), -30);
    OK(uvm_stream_record(queue, &event));
    ONLY_ONCE(uvm_stream_destroy(queue), -30);
    OK(uvm_event_wait(event));
    ONLY_ONCE(uvm_event_destroy(event), -58);
    ONLY_ONCE(uvm_buffer_destroy(buffer), -30);
    ONLY_ONCE(uvm_arena_destroy(arena), -30);
    ONLY_ONCE(uvm_hold_end(hold), -30);
    ONLY_ONCE(uvm_loan_end(loan), -30);

    uvm_stream_t successor = new_stream(rt);
    FAILS(uvm_stream_synchronize(queue), -30, "stale");
    OK(uvm_stream_destroy(successor));
}

static void foreign_handles_and_memory_are_refused(void) {
    FAILS(uvm_stream_destroy((uvm_stream_t)rt), -30, "a uvm_stream_t is a uvm_runtime_t");
    FAILS(uvm_event_wait((uvm_event_t)stream), -58, "is a uvm_stream_t");
    FAILS(uvm_stream_synchronize((uvm_stream_t)&stream), -30, "which uvm did not make");
    FAILS(uvm_stream_synchronize((uvm_stream_t)1), -30, "which uvm did not make");

    uvm_runtime_t other = exact_runtime(1);
    void *theirs;
    OK(uvm_alloc(other, 1, &theirs));
    FAILS(uvm_prefetch(theirs, 1, DEVICE, stream), -30, "this runtime");
    FAILS(uvm_free(rt, theirs), -30, "this runtime");
    FAILS(uvm_free(other, (char *)theirs + 8), -30, "not the start");
    FAILS(uvm_free(other, &theirs), -30, "not the start");
    OK(uvm_free(other, theirs));
    FAILS(uvm_free(other, theirs), -30, "has not freed");
    OK(uvm_runtime_destroy(other));
}

static void wrong_numbers_are_refused(void) {
    void *start = words, *half;
    size_t count, resident;
    uvm_hold_t hold;
    uvm_stream_t none = stream;
    uvm_residency_t chunk;
    FAILS(uvm_alloc(rt, 0, &start), -61, "not 0 bytes");
    CHECK(start == NULL);
    FAILS(uvm_alloc(rt, SIZE_MAX, &start), -61, "3 TiB");
    OK(uvm_alloc(rt, (size_t)3 << 39, &half));
    FAILS(uvm_alloc(rt, (size_t)3 << 39, &start), -5, "");
    FAILS(uvm_query_chunks(rt, half, 2 * CHUNK, &chunk, 1, &count), -30, "room for 1");
    OK(uvm_free(rt, half));

    FAILS(uvm_prefetch(words, SIZE_MAX, DEVICE, stream), -30, "overflows");
    FAILS(uvm_discard(words, CHUNK + 1, stream), -30, "past the end");
    FAILS(uvm_hold(rt, words, SIZE_MAX - 8, &hold), -30, "overflows");
    FAILS(uvm_fwrite(words, SIZE_MAX / 2, 3, stdout, NULL), -30, "overflow");
    FAILS(uvm_stream_create(rt, -1, &none), -30, "device -1");
    FAILS(uvm_stream_create(rt, 1, &none), -30, "device 1");
    CHECK(none == NULL);
    uvm_location_t second = {UVM_LOCATION_DEVICE, 1};
    FAILS(uvm_query_bytes_at(rt, words, 1, second, &resident), -30, "device 1");

    uvm_range_t ranges[] = {{words, 1, UVM_ACCESS_READ}, {words, 1, 0}};
    uvm_launch_options_t options = {sizeof options, NULL, ranges, 2, 0};
    FAILS(launch(&options), -30, "ranges[1]");
    options.range_count = SIZE_MAX;
    FAILS(launch(&options), -30, "overflows");
    FAILS(launch(&(uvm_launch_options_t){.size = sizeof options, .flags = 6}), -30, "0x6");
    FAILS(uvm_launch(increment, words, (uvm_grid_t){.x = 1}, NULL, stream, NULL), -30, "{1, 0, 0}");
    OK(uvm_launch(increment, words, (uvm_grid_t){SIZE_MAX, 2, 1}, NULL, stream, NULL));
    FAILS(uvm_stream_synchronize(stream), -30, "too many groups");
}

static uvm_status_t create_with(uint32_t key, size_t value) {
    uvm_setting_t settings[] = {{UVM_SETTING_THREAD_DEVICE, CHUNK}, {key, value}};
    uvm_runtime_t made;
    return uvm_runtime_create(settings, 2, &made);
}

static void wrong_settings_are_named(void) {
    uvm_runtime_t made;
    FAILS(uvm_runtime_create(NULL, 0, &made), -30, "devices");
    FAILS(uvm_runtime_create(&(uvm_setting_t){UVM_SETTING_WORKERS, 1}, 1, &made), -30, "follow");
    FAILS(uvm_runtime_create(&(uvm_setting_t){UVM_SETTING_CAPACITY, 1}, 1, &made), -30, "follow");
    FAILS(create_with(UVM_SETTING_PINNED_LIMIT, CHUNK), -30, "follow UVM_SETTING_CUDA_DEVICE");
    FAILS(create_with(999, 0), -30, "settings[1]: 999");
    FAILS(create_with(UVM_SETTING_THREAD_DEVICE, 1), -30, "at least 2 MiB");
    FAILS(create_with(UVM_SETTING_WORKERS, 0), -30, "workers");
    FAILS(create_with(UVM_SETTING_COPY_LANES, 0), -30, "copy lanes");
    FAILS(create_with(UVM_SETTING_EVICTION, 9), -30, "UVM_EVICTION");
    FAILS(create_with(UVM_SETTING_MOVER, 9), -30, "UVM_MOVER");
    FAILS(create_with(UVM_SETTING_THRASH_GUARD, 2), -30, "neither");
}

static void structs_may_be_newer(void) {
    struct {
        uvm_counters_t known;
        uint64_t later;
    } out;
    memset(&out, 0xff, sizeof out);
    OK(uvm_runtime_counters(rt, &out.known, sizeof out.known));
    CHECK(out.known.faults == counters(rt).faults && out.later == UINT64_MAX);
    OK(uvm_runtime_counters(rt, &out.known, sizeof out));
    CHECK(out.known.peak_device_bytes == CHUNK && out.later == 0);
    FAILS(uvm_runtime_counters(rt, &out.known, 0), -30, "sizeof");
    FAILS(uvm_runtime_counters(rt, &out.known, SIZE_MAX), -30, "sizeof");

    struct {
        uvm_launch_options_t known;
        uint64_t later;
    } in = {{.size = sizeof in}, 0};
    OK(launch(&in));
    in.later = 1;
    FAILS(launch(&in), -30, "this version");
    in.known.size = 0;
    FAILS(launch(&in), -30, "sizeof");
}

/* Once a struct has grown, these are to be the sizes that it first had. */
static void no_struct_is_smaller_than_its_first_version(void) {
    uvm_counters_t now;
    uvm_runtime_info_t runtime;
    uvm_device_info_t device;
    uvm_range_info_t range;
    FAILS(uvm_runtime_counters(rt, &now, sizeof &now), -30, "sizeof");
    OK(uvm_runtime_counters(rt, &now, offsetof(uvm_counters_t, bytes_in_place)));
    FAILS(uvm_runtime_counters(rt, &now, offsetof(uvm_counters_t, bytes_in_place) - 8), -30,
          "sizeof");
    FAILS(uvm_runtime_info(rt, &runtime, sizeof runtime - 8), -30, "sizeof");
    FAILS(uvm_device_info(rt, 0, &device, sizeof device - 8), -30, "sizeof");
    OK(uvm_query(rt, words, 1, &range, offsetof(uvm_range_info_t, bytes_in_place)));
    FAILS(uvm_query(rt, words, 1, &range, offsetof(uvm_range_info_t, bytes_in_place) - 8), -30,
          "sizeof");
    FAILS(launch(&(uvm_launch_options_t){.size = sizeof(uvm_launch_options_t) - 8}), -30, "sizeof");
}

static void *fail_elsewhere(void *unused) {
    CHECK(strcmp(uvm_last_error(), "") == 0);
    FAILS(uvm_alloc(rt, 1, NULL), -30, "null");
    return unused;
}

static void each_thread_has_its_own_message(void) {
    pthread_t thread;
    FAILS(uvm_stream_create(rt, 42, &(uvm_stream_t){0}), -30, "42");
    CHECK(pthread_create(&thread, NULL, fail_elsewhere, NULL) == 0);
    CHECK(pthread_join(thread, NULL) == 0);
    FAILS(uvm_stream_synchronize(stream), UVM_SUCCESS, "42");
    CHECK(strcmp(uvm_status_name(-14), "UVM_ERROR_SKIPPED") == 0);
    CHECK(strcmp(uvm_status_name(-9999), "unknown status") == 0);
}

static uvm_stream_t contested;

static void *use_until_destroyed(void *unused) {
    while (uvm_stream_synchronize(contested) == UVM_SUCCESS)
        sched_yield();
    CHECK(strstr(uvm_last_error(), "stale"));
    return unused;
}

static void a_handle_can_be_destroyed_while_in_use(void) {
    for (int round = 0; round < 20; round++) {
        pthread_t thread;
        contested = new_stream(rt);
        CHECK(pthread_create(&thread, NULL, use_until_destroyed, NULL) == 0);
        OK(uvm_stream_synchronize(contested));
        OK(uvm_stream_destroy(contested));
        CHECK(pthread_join(thread, NULL) == 0);
    }
}

static void a_forked_child_gets_errors(void) {
    int status;
    pid_t child = fork();
    if (child == 0) {
        FAILS(uvm_free(rt, words), -59, "fork");
        FAILS(uvm_malloc(rt, 64, &(void *){NULL}), -59, "fork");
        FAILS(uvm_stream_destroy(stream), -59, "fork");
        FAILS(create_with(UVM_SETTING_WORKERS, 1), -59, "fork");
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK(is_numbered(words, 1, 0));
}

int main(void) {
    CHECK(uvm_version() == UVM_VERSION);
    rt = exact_runtime(1);
    stream = new_stream(rt);
    words = numbered(rt, 1);
    null_arguments_are_refused();
    stale_handles_are_refused();
    foreign_handles_and_memory_are_refused();
    wrong_numbers_are_refused();
    wrong_settings_are_named();
    structs_may_be_newer();
    no_struct_is_smaller_than_its_first_version();
    each_thread_has_its_own_message();
    a_handle_can_be_destroyed_while_in_use();
    a_forked_child_gets_errors();
}

/* Settings, migration, advice, discard, holds, loans and arenas. */
#include "check.h"

static uvm_runtime_t rt;
static uvm_stream_t stream;

static void run_increment(uint64_t *words, size_t chunks) {
    OK(uvm_launch(increment, words, groups(chunks), NULL, stream, NULL));
    OK(uvm_stream_synchronize(stream));
}

static void prefetch(const void *start, size_t chunks, uvm_location_t location) {
    OK(uvm_prefetch(start, chunks * CHUNK, location, stream));
    OK(uvm_stream_synchronize(stream));
}

static uvm_range_info_t query(const void *start, size_t bytes) {
    uvm_range_info_t info;
    OK(uvm_query(rt, start, bytes, &info, sizeof info));
    return info;
}

static void settings_reach_their_devices(void) {
    uvm_setting_t settings[] = {
        {UVM_SETTING_THREAD_DEVICE, CHUNK},
        {UVM_SETTING_WORKERS, 3},
        {UVM_SETTING_CAPACITY, 2 * CHUNK},
        {UVM_SETTING_CACHE_LINE, 32},
        {UVM_SETTING_THREAD_DEVICE, 4 * CHUNK},
        {UVM_SETTING_CACHE_LINE, 512},
        {UVM_SETTING_MOVER, UVM_MOVER_MREMAP},
        {UVM_SETTING_EVICTION, UVM_EVICTION_FIFO},
        {UVM_SETTING_THRASH_GUARD, 0},
        {UVM_SETTING_COPY_LANES, 1},
        {UVM_SETTING_WARM_RESERVE, 0},
    };
    uvm_runtime_t two;
    uvm_runtime_info_t info;
    OK(uvm_runtime_create(settings, COUNT(settings), &two));
    OK(uvm_runtime_info(two, &info, sizeof info));
    CHECK(info.base == 0x90000000000 && info.span == (size_t)3 << 40);
    CHECK(info.device_count == 2 && info.host_alignment == 512 && info.mover == UVM_MOVER_MREMAP);

    uvm_device_info_t device;
    OK(uvm_device_info(two, 0, &device, sizeof device));
    CHECK(device.kind == UVM_DEVICE_KIND_THREADS && device.ordinal == -1);
    CHECK(device.capacity == 2 * CHUNK && device.workers == 3);
    CHECK(strcmp(device.name, "3 CPU threads") == 0);

    uint64_t value;
    OK(uvm_device_query(two, 0, UVM_DEVICE_CACHE_LINE, &value));
    CHECK(value == 32);
    OK(uvm_device_query(two, 1, UVM_DEVICE_HOST_MEMORY_CAPABILITIES, &value));
    CHECK(value == 15);
    OK(uvm_device_query(two, 1, UVM_DEVICE_TERMINATION_CAPABILITIES, &value));
    CHECK(value == 7);
    FAILS(uvm_device_query(two, 1, 0x1234, &value), -30, "0x1234");

    uvm_stream_t other = new_stream(two);
    uint64_t *words = numbered(two, 2);
    OK(uvm_prefetch(words + WORDS, 1, (uvm_location_t){UVM_LOCATION_DEVICE, 1}, other));
    OK(uvm_runtime_synchronize(two));
    LAYOUT(two, words, "H1");
    OK(uvm_stream_destroy(other));
    OK(uvm_runtime_destroy(two));
}

static void one_pointer_serves_both_sides(void) {
    uint64_t *words = numbered(rt, 3);
    run_increment(words, 3);
    LAYOUT(rt, words, "000");
    CHECK(words[WORDS] == WORDS + 1);
    LAYOUT(rt, words, "0H0");

    size_t count, resident;
    OK(uvm_query_chunks(rt, words + 1, 2 * CHUNK, NULL, 0, &count));
    CHECK(count == 3);
    OK(uvm_query_bytes_at(rt, words, 3 * CHUNK, DEVICE, &resident));
    CHECK(resident == 2 * CHUNK);
    uvm_counters_t now = counters(rt);
    CHECK(now.migrations == 4 && now.bytes_to_device == 3 * CHUNK && now.bytes_to_host == CHUNK);
    CHECK(now.device_faults >= 3 && now.faults > now.device_faults);
    CHECK(now.peak_device_bytes == 3 * CHUNK && now.evictions == 0);
    OK(uvm_free(rt, words));
}

static void data_may_exceed_the_device(void) {
    uint64_t *words = numbered(rt, 12);
    run_increment(words, 12);
    CHECK(is_numbered(words, 12, 1));
    CHECK(counters(rt).evictions > 0 && counters(rt).peak_device_bytes == 8 * CHUNK);
    OK(uvm_free(rt, words));
}

static void advice_is_followed_and_reported(void) {
    uint64_t *words = numbered(rt, 2);
    OK(uvm_advise(rt, words, CHUNK, UVM_ADVICE_READ_MOSTLY, HOST));
    prefetch(words, 2, DEVICE);
    LAYOUT(rt, words, "*0");
    CHECK(query(words, CHUNK).read_mostly && !query(words, 2 * CHUNK).read_mostly);
    CHECK(query(words + 1, CHUNK).chunks == 2);
    CHECK(query(words, CHUNK).last_prefetch.type == UVM_LOCATION_DEVICE);
    OK(uvm_advise(rt, words, CHUNK, UVM_ADVICE_UNSET_READ_MOSTLY, HOST));
    CHECK(!query(words, CHUNK).read_mostly);

    prefetch(words, 2, HOST);
    OK(uvm_advise(rt, words, CHUNK, UVM_ADVICE_PREFERRED_LOCATION, HOST));
    OK(uvm_advise(rt, words + WORDS, CHUNK, UVM_ADVICE_ACCESSED_BY, DEVICE));
    CHECK(query(words, CHUNK).preferred_location.type == UVM_LOCATION_HOST);
    CHECK(query(words + WORDS, CHUNK).accessed_by == 1);
    run_increment(words, 2);
    LAYOUT(rt, words, "HH");

    OK(uvm_advise(rt, words, CHUNK, UVM_ADVICE_UNSET_PREFERRED_LOCATION, HOST));
    OK(uvm_advise(rt, words + WORDS, CHUNK, UVM_ADVICE_UNSET_ACCESSED_BY, DEVICE));
    CHECK(query(words, CHUNK).preferred_location.type == UVM_LOCATION_NONE);
    run_increment(words, 2);
    LAYOUT(rt, words, "00");
    CHECK(is_numbered(words, 2, 2));

    run_increment(words, 2);
    OK(uvm_advise(rt, words, CHUNK, UVM_ADVICE_ACCESSED_BY, HOST));
    CHECK(query(words, CHUNK).accessed_by_host && !query(words, 2 * CHUNK).accessed_by_host);
    CHECK(is_numbered(words, 2, 3));
    LAYOUT(rt, words, "0H");
    OK(uvm_advise(rt, words, CHUNK, UVM_ADVICE_UNSET_ACCESSED_BY, HOST));
    CHECK(!query(words, CHUNK).accessed_by_host);

    FAILS(uvm_advise(rt, words, CHUNK, 99, HOST), -30, "99");
    OK(uvm_free(rt, words));
}

static void a_discard_takes_whole_chunks_only(void) {
    uint64_t *words = numbered(rt, 3);
    OK(uvm_discard(words + 1, 2 * CHUNK, stream));
    OK(uvm_stream_synchronize(stream));
    LAYOUT(rt, words, "H.H");
    CHECK(words[1] == 1 && words[WORDS + 1] == 0 && words[2 * WORDS] == 2 * WORDS);
    OK(uvm_free(rt, words));
}

static void a_hold_keeps_its_range_on_the_host(void) {
    uint64_t *words = numbered(rt, 2);
    uvm_hold_t first, second;
    OK(uvm_hold(rt, words, CHUNK, &first));
    OK(uvm_hold(rt, words + WORDS, CHUNK, &second));
    FAILS(uvm_discard(words, CHUNK, stream), -59, "held");
    OK(uvm_hold_end(second));

    int open = 0;
    OK(uvm_launch(gate, &open, groups(1), NULL, stream, NULL));
    OK(uvm_prefetch(words, 2 * CHUNK, DEVICE, stream));
    FAILS(uvm_hold_end_after(first, NULL), -30, "null");
    OK(uvm_hold_end_after(first, stream));
    open_gate(&open);
    OK(uvm_stream_synchronize(stream));
    LAYOUT(rt, words, "H0");
    prefetch(words, 2, DEVICE);
    LAYOUT(rt, words, "00");
    OK(uvm_free(rt, words));
}

static void a_loan_keeps_its_range_on_the_device(void) {
    uint64_t *words = numbered(rt, 9);
    uvm_range_t range = {words, 9 * CHUNK, UVM_ACCESS_WRITE};
    uvm_loan_t loan;
    OK(uvm_lend_all(rt, 0, &loan));
    LAYOUT(rt, words, "00000000H");
    OK(uvm_loan_end(loan));
    prefetch(words, 9, HOST);
    range.bytes = 2 * CHUNK;
    OK(uvm_lend(rt, 0, &range, 1, &loan));
    prefetch(words, 3, HOST);
    LAYOUT(rt, words, "00H");
    OK(uvm_loan_end(loan));
    prefetch(words, 3, HOST);
    LAYOUT(rt, words, "HHH");

    /* Code that is written for a GPU works too. */
    uvm_event_t ended;
    range.access = UVM_ACCESS_READ | UVM_ACCESS_WRITE;
    OK(uvm_advise(rt, words, CHUNK, UVM_ADVICE_READ_MOSTLY, HOST));
    OK(uvm_lend(rt, 0, &range, 1, &loan));
    LAYOUT(rt, words, "00H");
    OK(uvm_loan_end_after(loan, NULL, &ended));
    CHECK(event_query(ended, UVM_EVENT_STATUS) == UVM_COMMAND_COMPLETE);
    prefetch(words + WORDS, 1, HOST);
    LAYOUT(rt, words, "0HH");
    FAILS(uvm_loan_end_after(loan, NULL, &ended), -30, "stale");
    CHECK(ended == NULL);
    OK(uvm_free(rt, words));
}

static void an_arena_packs_values_together(uint64_t flags) {
    uvm_arena_t arena;
    char *byte, *aligned, *large;
    OK(uvm_arena_create(rt, flags, &arena));
    OK(uvm_arena_alloc(arena, 1, 1, (void **)&byte));
    OK(uvm_arena_alloc(arena, 8, 256, (void **)&aligned));
    OK(uvm_arena_alloc(arena, CHUNK, 8, (void **)&large));
    CHECK(aligned == byte + 256 && *aligned == 0 && large[CHUNK - 1] == 0);
    CHECK(query(byte, 1).force_host == (flags != 0));
    FAILS(uvm_arena_alloc(arena, 8, 3, (void **)&aligned), -30, "power of two");
    CHECK(aligned == NULL);
    FAILS(uvm_arena_alloc(arena, SIZE_MAX, 8, (void **)&aligned), -61, "cannot allocate");

    uvm_range_t ranges[2];
    size_t count;
    OK(uvm_arena_ranges(arena, NULL, 0, &count));
    CHECK(count == 2);
    FAILS(uvm_arena_ranges(arena, ranges, 1, &count), -30, "room for 1");
    OK(uvm_arena_ranges(arena, ranges, 2, &count));
    CHECK(ranges[0].start == large && ranges[1].start == byte && ranges[1].bytes == CHUNK);

    OK(uvm_arena_destroy(arena));
    FAILS(uvm_prefetch(byte, 1, HOST, stream), -30, "not in a live allocation");
}

/* Each call below takes its arguments, or puts its results, in a chunk that is on the device. */
static void arguments_may_lie_in_managed_memory(void) {
    struct {
        uvm_setting_t setting;
        uvm_runtime_t rt;
        void *start;
        uvm_counters_t counters;
        uvm_range_info_t info;
        uvm_residency_t chunk;
        size_t count;
        uvm_hold_t hold;
        uvm_range_t range;
        uvm_launch_options_t options;
        char name[8];
        uvm_event_t event;
        int32_t status;
    } *m;
    OK(uvm_alloc(rt, sizeof *m, (void **)&m));
    uint64_t *words = numbered(rt, 1);
    m->setting = (uvm_setting_t){UVM_SETTING_THREAD_DEVICE, CHUNK};
    m->range = (uvm_range_t){words, CHUNK, UVM_ACCESS_WRITE};
    m->options = (uvm_launch_options_t){sizeof m->options, strcpy(m->name, "add"), &m->range, 1, 0};

#define AWAY(call)              \
    do {                        \
        prefetch(m, 1, DEVICE); \
        LAYOUT(rt, m, "0");     \
        OK(call);               \
    } while (0)
    AWAY(uvm_runtime_create(&m->setting, 1, &m->rt));
    AWAY(uvm_alloc(rt, 1, &m->start));
    AWAY(uvm_runtime_counters(rt, &m->counters, sizeof m->counters));
    AWAY(uvm_query(rt, m, sizeof *m, &m->info, sizeof m->info));
    AWAY(uvm_query_chunks(rt, m, sizeof *m, &m->chunk, 1, &m->count));
    AWAY(uvm_launch(increment, words, groups(1), &m->options, stream, &m->event));
    uvm_event_t event = m->event;
    AWAY(uvm_event_query(event, UVM_EVENT_STATUS, &m->status));
    AWAY(uvm_hold(rt, m, sizeof *m, &m->hold));

    CHECK(m->counters.faults > 0 && m->info.chunks == 1 && m->chunk.devices == 1);
    CHECK(m->status == UVM_COMMAND_COMPLETE && is_numbered(words, 1, 1));
    OK(uvm_hold_end(m->hold));
    OK(uvm_free(rt, m->start));
    OK(uvm_runtime_destroy(m->rt));
}

static void copies_and_fills_follow_kernels(void) {
    uint64_t *words = numbered(rt, 2), ends[2], pattern = 0x0102030405060708;
    OK(uvm_launch(increment, words, groups(2), NULL, stream, NULL));
    OK(uvm_fill(words + 1, 2 * CHUNK - 8, &pattern, sizeof pattern, stream));
    pattern = 0;
    OK(uvm_copy(ends, words, sizeof ends, stream));
    OK(uvm_stream_synchronize(stream));
    CHECK(ends[0] == 1 && ends[1] == 0x0102030405060708);
    FAILS(uvm_copy(words, words + 1, 16, stream), -30, "overlap");
    FAILS(uvm_fill(words, 8, NULL, 8, stream), -30, "pattern");
    OK(uvm_copy(NULL, NULL, 0, stream));
    OK(uvm_free(rt, words));
}

int main(void) {
    rt = exact_runtime(8);
    stream = new_stream(rt);
    settings_reach_their_devices();
    one_pointer_serves_both_sides();
    data_may_exceed_the_device();
    advice_is_followed_and_reported();
    a_discard_takes_whole_chunks_only();
    copies_and_fills_follow_kernels();
    a_hold_keeps_its_range_on_the_host();
    a_loan_keeps_its_range_on_the_device();
    an_arena_packs_values_together(0);
    an_arena_packs_values_together(UVM_BUFFER_FORCE_HOST);
    arguments_may_lie_in_managed_memory();
}

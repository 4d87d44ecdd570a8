/* Launches, events and termination. Statuses are written as numbers, which are the contract. */
#include <pthread.h>

#include "check.h"

static uvm_runtime_t rt;
static uvm_stream_t stream;

static void await_running(uvm_event_t event) {
    while (event_query(event, UVM_EVENT_STATUS) != UVM_COMMAND_RUNNING)
        sched_yield();
}

static void mark(const uvm_group_t *group, void *cells) {
    uvm_grid_t at = group->position, grid = group->grid;
    CHECK(group->count == 24 && grid.x == 4 && grid.y == 3 && grid.z == 2);
    ((size_t(*)[3][4])cells)[at.z][at.y][at.x] += group->index + 1;
}

static void each_group_of_a_grid_runs_once(void) {
    size_t cells[24] = {0}, run;
    uvm_event_t before, event;
    OK(uvm_stream_record(stream, &before));
    OK(uvm_launch(mark, cells, (uvm_grid_t){4, 3, 2}, NULL, stream, &event));
    OK(uvm_event_wait(event));
    for (size_t i = 0; i < 24; i++)
        CHECK(cells[i] == i + 1);
    OK(uvm_event_groups_run(event, &run));
    CHECK(run == 24 && event_query(event, UVM_EVENT_REASON) == 0);

    double took = -1, since = -1;
    OK(uvm_event_duration(event, &took));
    OK(uvm_event_elapsed_since(event, before, &since));
    CHECK(0 <= took && took <= since);
}

#define STRETCH 64

struct search {
    const uint64_t *haystack;
    uint64_t needle;
    const uint64_t *found;
};

static void look(const uvm_group_t *group, void *argument) {
    struct search *search = argument;
    const uint64_t *stretch = search->haystack + group->index * STRETCH;
    /* Groups beyond the needle wait, so that no schedule lets them finish the grid first. */
    while (stretch[0] > search->needle && !uvm_group_should_stop(group))
        sched_yield();
    for (size_t i = 0; i < STRETCH; i++) {
        if (stretch[i] == search->needle) {
            search->found = &stretch[i];
            OK(uvm_group_terminate(group, UVM_TERMINATE_SUCCESS));
            CHECK(uvm_group_should_stop(group));
            return;
        }
    }
}

static void a_search_ends_early(void) {
    uint64_t *words = numbered(rt, 4);
    struct search search = {words, 12345, NULL};
    size_t total = 4 * WORDS / STRETCH, run, all;
    uvm_event_t event;
    OK(uvm_launch(look, &search, groups(total), NULL, stream, &event));
    OK(uvm_stream_synchronize(stream));
    OK(uvm_event_groups_run(event, &run));
    OK(uvm_event_groups_total(event, &all));
    CHECK(search.found == words + 12345 && run < total / 10 && all == total);
    CHECK(event_query(event, UVM_EVENT_STATUS) == 0 && event_query(event, UVM_EVENT_REASON) == 1);
    LAYOUT(rt, words, "0HHH");
}

static void give_up(const uvm_group_t *group, void *unused) {
    (void)unused;
    OK(uvm_group_terminate(group, UVM_TERMINATE_SUCCESS));
    OK(uvm_group_terminate(group, UVM_TERMINATE_FAILURE));
}

static void a_failure_skips_what_depends_on_it(void) {
    uint64_t *words = numbered(rt, 1);
    uvm_stream_t other = new_stream(rt);
    uvm_launch_options_t options = {.size = sizeof options, .name = "assertion"};
    uvm_event_t failed, behind, waiting;
    OK(uvm_launch(give_up, NULL, groups(100), &options, stream, &failed));
    OK(uvm_launch(increment, words, groups(1), NULL, stream, &behind));
    OK(uvm_discard(words, CHUNK, stream));
    OK(uvm_stream_wait_for(other, failed));
    OK(uvm_launch(increment, words, groups(1), NULL, other, &waiting));

    FAILS(uvm_event_wait(behind), -14, "skipped");
    FAILS(uvm_event_wait(waiting), -14, "assertion");
    CHECK(event_query(failed, UVM_EVENT_STATUS) == -1108);
    CHECK(event_query(failed, UVM_EVENT_REASON) == 2);
    CHECK(event_query(behind, UVM_EVENT_STATUS) == -14);
    FAILS(uvm_stream_synchronize(stream), -1108, "kernel \"assertion\" ended itself with failure");
    FAILS(uvm_stream_synchronize(other), -14, "assertion");

    OK(uvm_launch(increment, words, groups(1), NULL, stream, NULL));
    OK(uvm_stream_synchronize(stream));
    CHECK(is_numbered(words, 1, 1));
    OK(uvm_stream_destroy(other));
}

static void destroying_a_stream_reports_its_failure(void) {
    uvm_stream_t other = new_stream(rt);
    OK(uvm_launch(give_up, NULL, groups(1), NULL, other, NULL));
    FAILS(uvm_stream_destroy(other), -1108, "ended itself with failure");
    FAILS(uvm_stream_destroy(other), -30, "stale");
}

static void the_host_follows_and_cancels_a_kernel(void) {
    int open = 0;
    int32_t value;
    bool idle;
    uvm_event_t running, queued;
    OK(uvm_launch(gate, &open, groups(1000), NULL, stream, &running));
    OK(uvm_stream_record(stream, &queued));
    await_running(running);
    OK(uvm_stream_is_idle(stream, &idle));
    CHECK(!idle && event_query(queued, UVM_EVENT_STATUS) == 3);
    FAILS(uvm_event_query(running, UVM_EVENT_REASON, &value), -59, "has not ended");
    FAILS(uvm_event_query(queued, UVM_EVENT_REASON, &value), -58, "not a kernel's");
    FAILS(uvm_event_query(queued, 0x1234, &value), -30, "0x1234");
    FAILS(uvm_event_cancel(queued), -58, "not a kernel's");

    OK(uvm_event_cancel(running));
    FAILS(uvm_stream_synchronize(stream), UVM_ERROR_CANCELLED, "cancelled");
    OK(uvm_stream_is_idle(stream, &idle));
    CHECK(idle && event_query(running, UVM_EVENT_REASON) == 3);
}

static void *free_words(void *words) {
    OK(uvm_free(rt, words));
    return NULL;
}

static void sum(const uvm_group_t *group, void *argument) {
    uint64_t **words_and_total = argument;
    for (size_t i = 0; i < WORDS * group->count; i++)
        *words_and_total[1] += words_and_total[0][i];
}

static void a_free_waits_for_queued_work(void) {
    int open = 0;
    uint64_t total = 0, *argument[] = {numbered(rt, 1), &total};
    uvm_event_t event;
    OK(uvm_launch(gate, &open, groups(1), NULL, stream, NULL));
    OK(uvm_launch(sum, argument, groups(1), NULL, stream, &event));

    pthread_t thread;
    uvm_range_info_t info;
    CHECK(pthread_create(&thread, NULL, free_words, argument[0]) == 0);
    while (uvm_query(rt, argument[0], 1, &info, sizeof info) == UVM_SUCCESS)
        sched_yield();
    open_gate(&open);
    CHECK(pthread_join(thread, NULL) == 0);
    CHECK(event_query(event, UVM_EVENT_STATUS) == 0 && total == WORDS * (WORDS - 1) / 2);
}

static void only_named_ranges_migrate(void) {
    uint64_t *words = numbered(rt, 2);
    uvm_range_t first = {words, CHUNK, UVM_ACCESS_WRITE};
    uvm_launch_options_t options = {sizeof options, NULL, &first, 1, UVM_LAUNCH_ONLY_NAMED};
    OK(uvm_launch(increment, words, groups(2), &options, stream, NULL));
    OK(uvm_stream_synchronize(stream));
    LAYOUT(rt, words, "0H");
    CHECK(is_numbered(words, 2, 1));
}

static const uvm_group_t *kept;

static void misbehave(const uvm_group_t *group, void *argument) {
    uint64_t *words = argument;
    uvm_hold_t hold;
    kept = group;
    FAILS(uvm_stream_synchronize(stream), -59, "inside a kernel");
    FAILS(uvm_hold(rt, words, CHUNK, &hold), -59, "inside a kernel");
    FAILS(uvm_group_terminate(group, 2), -30, "UVM_TERMINATE");
    FAILS(uvm_group_terminate(NULL, UVM_TERMINATE_FAILURE), -30, "not the group");
    OK(uvm_stream_destroy(new_stream(rt)));
    OK(uvm_free(rt, words));
    CHECK(is_numbered(words, 1, 0));
}

static void a_kernel_never_waits_for_itself(void) {
    OK(uvm_launch(misbehave, numbered(rt, 1), groups(1), NULL, stream, NULL));
    OK(uvm_stream_synchronize(stream));
    FAILS(uvm_group_terminate(kept, UVM_TERMINATE_FAILURE), -30, "not the group");
    FAILS(uvm_alloc(rt, 1, NULL), -30, "null");
    CHECK(uvm_group_should_stop(kept) && strstr(uvm_last_error(), "not the group"));
}

int main(void) {
    rt = exact_runtime(8);
    stream = new_stream(rt);
    each_group_of_a_grid_runs_once();
    a_search_ends_early();
    a_failure_skips_what_depends_on_it();
    destroying_a_stream_reports_its_failure();
    the_host_follows_and_cancels_a_kernel();
    a_free_waits_for_queued_work();
    only_named_ranges_migrate();
    a_kernel_never_waits_for_itself();
}

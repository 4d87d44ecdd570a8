/* A chunk that goes back and forth, for `uvm trace`. A mark says where the report names a line. */
#include "check.h"

static void bump(const uvm_group_t *group, void *word) {
    *(volatile uint64_t *)word = group->count; /* in Source lines */
}

int main(void) {
    uvm_runtime_t rt = exact_runtime(4);
    uvm_stream_t stream = new_stream(rt);
    uint64_t *word, *named, total = 0;
    OK(uvm_alloc(rt, CHUNK, (void **)&word));  /* in Buffers */
    OK(uvm_alloc(rt, CHUNK, (void **)&named)); /* in Buffers */
    OK(uvm_set_name(rt, named, "the named one"));
    *named = 1;
    for (int round = 0; round < 8; round++) {
        OK(uvm_launch(bump, word, groups(1), NULL, stream, NULL)); /* in Kernels */
        OK(uvm_stream_synchronize(stream));
        total += *(volatile uint64_t *)word; /* in Source lines */
    }
    CHECK(total == 8);
}

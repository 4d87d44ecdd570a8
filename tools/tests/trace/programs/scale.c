// Doubles an array on a device, with no prefetch either way.

#include <stdlib.h>
#include <string.h>
#include <uvm.h>

enum { CHUNKS = 4, WORDS = UVM_CHUNK_SIZE / sizeof(long) };

static void twice(const uvm_group_t *group, void *x) {
    ((long *)x)[group->index * WORDS] *= 2; // faults here
}

static void check(uvm_status_t status) {
    if (status != UVM_SUCCESS) {
        fprintf(stderr, "%s\n", uvm_last_error());
        exit(1);
    }
}

int main(void) {
    uvm_setting_t settings[] = {
        {UVM_SETTING_THREAD_DEVICE, CHUNKS * UVM_CHUNK_SIZE},
        {UVM_SETTING_WORKERS, 1},
    };
    uvm_runtime_t rt;
    uvm_stream_t stream;
    void *x;
    check(uvm_runtime_create(settings, 2, &rt));
    check(uvm_stream_create(rt, 0, &stream));
    check(uvm_alloc(rt, CHUNKS * UVM_CHUNK_SIZE, &x)); // allocates
    check(uvm_set_name(rt, x, "x"));
    memset(x, 1, CHUNKS * UVM_CHUNK_SIZE); // faults
    check(uvm_launch(twice, x, (uvm_grid_t){CHUNKS, 1, 1}, NULL, stream, NULL)); // launches
    check(uvm_stream_synchronize(stream));
    return *(char *)x != 2; // faults here
}

/* Both interfaces in one program, which has one runtime and one reserved space. */
#include <shmem.h>
#include <uvm.h>

#include "check.h"

static int *ranks;

static void kernel(const uvm_group_t *group, void *managed) {
    (void)group;
    ranks[0] = shmem_team_my_pe(SHMEM_TEAM_WORLD);
    ranks[1] = shmem_team_n_pes(SHMEM_TEAM_SHARED);
    *(long *)managed = 1 + shmem_my_pe();
    /* Only the runtime that runs this kernel knows that it is one. */
    CHECK(shmem_team_sync(SHMEM_TEAM_WORLD) == UVM_ERROR_INVALID_OPERATION);
}

int main(void) {
    uvm_setting_t device = {UVM_SETTING_THREAD_DEVICE, UVM_CHUNK_SIZE};
    uvm_runtime_t runtime;
    uvm_stream_t stream;
    uvm_buffer_t buffer;
    void *managed;
    shmem_init();
    const int pes = shmem_n_pes();
    ranks = shmem_malloc(4096);
    CHECK(uvm_runtime_create(&device, 1, &runtime) == 0);
    CHECK(uvm_stream_create(runtime, 0, &stream) == 0);
    CHECK(uvm_buffer_create(runtime, UVM_BUFFER_USE_HOST_POINTER, 4096, ranks, &buffer) == 0);
    CHECK(uvm_alloc(runtime, sizeof(long), &managed) == 0);

    CHECK(uvm_launch(kernel, managed, (uvm_grid_t){1, 1, 1}, NULL, stream, NULL) == 0);
    CHECK(uvm_stream_synchronize(stream) == 0);
    CHECK(ranks[0] == shmem_my_pe() && ranks[1] == pes);
    CHECK(shmem_long_sum_reduce(SHMEM_TEAM_WORLD, managed, managed, 1) == 0);
    CHECK(*(long *)managed == pes * (pes + 1) / 2);
    shmem_finalize();
}

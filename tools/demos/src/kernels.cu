// The demos' kernels for a GPU. gpu.rs launches them, and scripts/ptx makes kernels.ptx from this.

#include "graph.cuh"
#include "uvm_device.cuh"

struct Node {
    u64 value;
    const Node *next;
};

static __device__ u64 thread_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

// One thread for each element.
extern "C" __global__ void saxpy(float a, const float *x, float *y, u64 count) {
    const u64 i = thread_index();
    if (i < count) y[i] += a * x[i];
}

// One thread for each cell.
extern "C" __global__ void stencil(const float *old, float *next, u64 count) {
    const u64 i = thread_index();
    if (i >= count) return;
    const float left = old[i > 0 ? i - 1 : i], right = old[i + 1 < count ? i + 1 : i];
    next[i] = ((left + old[i]) + (old[i] + right)) * 0.25f;
}

// One thread for each word.
extern "C" __global__ void pingpong(u64 *words, u64 count) {
    const u64 i = thread_index();
    if (i < count) words[i] *= 3;
}

// One thread for each list.
extern "C" __global__ void list(Node *heads, u64 count) {
    const u64 i = thread_index();
    if (i >= count) return;
    u64 digest = 0;
    for (const Node *node = heads[i].next; node; node = node->next) {
        digest = digest * 31 + node->value;
    }
    heads[i].value = digest;
}

// One block for each `tile` bytes.
extern "C" __global__ void lines(const unsigned char *text, u64 length, u64 tile, u64 *total) {
    __shared__ unsigned int sum;
    if (threadIdx.x == 0) sum = 0;
    __syncthreads();
    const u64 start = blockIdx.x * tile, end = min(start + tile, length);
    unsigned int own = 0;
    for (u64 i = start + threadIdx.x; i < end; i += blockDim.x) own += text[i] == '\n';
    atomicAdd(&sum, own);
    __syncthreads();
    if (threadIdx.x == 0) atomicAdd(total, u64(sum));
}

// One block for each `tile` places. The text has `limit` bytes.
extern "C" __global__ void __launch_bounds__(1024)
    search(const unsigned char *text, u64 limit, u64 tile, const unsigned char *needle, u64 length,
           volatile u64 *found, uvm_control *control) {
    if (!uvm_group_begin(control)) return;
    const u64 start = blockIdx.x * tile;
    for (u64 at = start + threadIdx.x; at < start + tile && at + length <= limit; at += blockDim.x) {
        u64 same = 0;
        while (same < length && text[at + same] == needle[same]) same++;
        if (same == length) {
            *found = at;
            uvm_terminate(control, UVM_TERMINATE_SUCCESS);
        }
        if (same > 0 && uvm_should_stop(control)) return;
    }
}

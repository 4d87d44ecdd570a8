// The GPU's side of `Kit`. Regenerate kernels.ptx with scripts/ptx.

#include "uvm_device.cuh"

typedef unsigned long long u64;

// Adds `amount` to every `step`th of `count` words.
extern "C" __global__ void add(u64 *words, u64 count, u64 step, u64 amount) {
    const u64 threads = gridDim.x * blockDim.x;
    for (u64 i = (blockIdx.x * blockDim.x + threadIdx.x) * step; i < count; i += threads * step) {
        atomicAdd(&words[i], amount);
    }
}

extern "C" __global__ void sum(const u64 *words, u64 count, u64 *total) {
    u64 own = 0;
    for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        own += words[i];
    }
    atomicAdd(total, own);
}

// Each node is a value and the address of the next.
extern "C" __global__ void walk(const u64 *node, u64 *total) {
    for (; node; node = reinterpret_cast<const u64 *>(node[1])) *total += node[0];
}

// The first group ends the kernel with success (bit 0 of `how`), failure (bit 1) or both.
extern "C" __global__ void end(u64 how, uvm_control *control) {
    if (!uvm_group_begin(control) || blockIdx.x != 0) return;
    if (how & 2) uvm_terminate(control, UVM_TERMINATE_FAILURE);
    if (how & 1) uvm_terminate(control, UVM_TERMINATE_SUCCESS);
}

// Sets `flags[0]`, then runs until `flags[1]` is set or the kernel is stopped.
extern "C" __global__ void linger(volatile u64 *flags, uvm_control *control) {
    if (!uvm_group_begin(control)) return;
    flags[0] = 1;
    __threadfence_system();
    while (!flags[1] && !uvm_should_stop(control)) {}
}

extern "C" __global__ void crash() { asm volatile("trap;"); }

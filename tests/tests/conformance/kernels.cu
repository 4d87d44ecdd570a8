// The conformance suite's kernels. Regenerate kernels.ptx with scripts/ptx.

typedef unsigned long long u64;

// Each thread adds `amount` to one word.
extern "C" __global__ void add(u64 *words, u64 amount) {
    atomicAdd(&words[blockIdx.x * blockDim.x + threadIdx.x], amount);
}

// Copies `*word` to `flags[2]` and sets `flags[0]`, again and again. The last time is after the
// host has set `flags[1]`.
extern "C" __global__ void poll(volatile u64 *flags, const volatile u64 *word) {
    for (bool last = false; !last;) {
        last = flags[1] != 0;
        flags[2] = *word;
        __threadfence_system();
        flags[0] = 1;
    }
}

extern "C" __global__ void crash() { asm volatile("trap;"); }

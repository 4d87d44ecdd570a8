// The benchmarks' kernels. Regenerate kernels.ptx with scripts/ptx.

// Each thread adds one to two words.
extern "C" __global__ void increment(ulonglong2 *words) {
    ulonglong2 &pair = words[blockIdx.x * static_cast<unsigned long long>(blockDim.x) + threadIdx.x];
    const ulonglong2 old = pair;
    pair = ulonglong2{old.x + 1, old.y + 1};
}

extern "C" __global__ void nothing() {}

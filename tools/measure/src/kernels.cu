// The benchmarks' kernels. Regenerate kernels.ptx with scripts/ptx.

typedef unsigned long long u64;

const unsigned WARP = 32, ROWS_PER_WARP = 8;

static __device__ u64 thread_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

// Each thread adds one to two words.
extern "C" __global__ void increment(ulonglong2 *words) {
    ulonglong2 &pair = words[thread_index()];
    const ulonglong2 old = pair;
    pair = ulonglong2{old.x + 1, old.y + 1};
}

extern "C" __global__ void nothing() {}

extern "C" __global__ void triple(u64 *word) { *word *= 3; }

// The row, of fewer than 2^32, that a random read takes. It must agree with in_place.rs.
static __device__ u64 random_row(u64 read, u64 rows) {
    u64 bits = (read + 1) * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ (bits >> 32)) * 0xD6E8FEB86659FD93ull;
    return ((bits >> 32) * rows) >> 32;
}

// Adds rows of 512 bytes to `total`, in order or at random. A warp reads a row with one load, and
// has several loads in flight, so that the link is never idle.
extern "C" __global__ void add_rows(const ulonglong2 *words, u64 rows, u64 at_random, u64 *total) {
    const u64 first = thread_index() / WARP * ROWS_PER_WARP, lane = threadIdx.x % WARP;
    u64 sum = 0;
#pragma unroll
    for (unsigned i = 0; i < ROWS_PER_WARP; i++) {
        const u64 row = at_random ? random_row(first + i, rows) : first + i;
        const ulonglong2 pair = words[row * WARP + lane];
        sum += pair.x + pair.y;
    }
    for (unsigned step = WARP / 2; step > 0; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
    if (lane == 0) atomicAdd(total, sum);
}

// Each warp unpacks one block. mod.rs describes the format, and has the same steps for the CPU.

constexpr unsigned BLOCK = 1024, LANES = 32, WARPS = 8, HEADER = 128, PLANE = 4 * LANES;
constexpr unsigned BLOCKS_PER_PIECE = 512, JOBS = 8;

// Each row of the grid does one job.
struct Jobs {
    struct {
        const unsigned char *packed;
        size_t stride;
        uint4 *numbers;
        size_t blocks;
    } rows[JOBS];
};

// Turns two numbers, each rotated left by one bit, back.
__device__ unsigned rotate_back(unsigned pair) {
    return (pair >> 1 & 0x7FFF7FFF) | (pair << 15 & 0x80008000);
}

__device__ void unpack(const unsigned char *__restrict__ packed, size_t stride,
                       uint4 *__restrict__ numbers, size_t all_blocks) {
    const unsigned lane = threadIdx.x % LANES;
    const size_t own = size_t(blockIdx.x) * WARPS + threadIdx.x / LANES;
    const unsigned block = own % BLOCKS_PER_PIECE;
    const unsigned char *piece = packed + own / BLOCKS_PER_PIECE * stride;

    // The warps of a group all work on one piece.
    __shared__ unsigned char header[HEADER];
    if (threadIdx.x < HEADER) header[threadIdx.x] = piece[threadIdx.x];
    __syncthreads();
    if (own >= all_blocks) return;

    const unsigned blocks = min(all_blocks - (own - block), size_t(BLOCKS_PER_PIECE));
    const unsigned width = header[HEADER - 1], record_size = BLOCK + width * PLANE;
    const unsigned char *records = piece + HEADER + (4 * blocks + 15) / 16 * 16;
    const unsigned char *record = records + block * record_size;

    uint2 lows[4];
    for (unsigned run = 0; run < 4; run++) {
        lows[run] = reinterpret_cast<const uint2 *>(record)[run * LANES + lane];
    }
    const unsigned first_escape = reinterpret_cast<const unsigned *>(piece + HEADER)[block];

    // Each quad has the codes of four numbers.
    unsigned quads[8] = {}, escapes = ~0u;
    for (unsigned plane = 0; plane < width; plane++) {
        const unsigned word = reinterpret_cast<const unsigned *>(record + BLOCK)[plane * LANES + lane];
        escapes &= word;
        for (unsigned quad = 0; quad < 8; quad++) quads[quad] |= (word >> quad & 0x01010101) << plane;
    }

    unsigned so_far = __popc(escapes);
    for (unsigned distance = 1; distance < LANES; distance *= 2) {
        const unsigned before = __shfl_up_sync(~0u, so_far, distance);
        if (lane >= distance) so_far += before;
    }
    const unsigned char *escape =
        records + blocks * record_size + first_escape + so_far - __popc(escapes);

    unsigned highs[8] = {};
#pragma unroll
    for (unsigned nth = 0; nth < 32; nth++) {
        const unsigned quad = nth / 4, shift = nth % 4 * 8;
        unsigned high = header[quads[quad] >> shift & 0xFF];
        if (escapes >> (shift + quad) & 1) high = *escape++;
        highs[quad] |= high << shift;
    }
#pragma unroll
    for (unsigned run = 0; run < 4; run++) {
        const uint2 low = lows[run], high = {highs[2 * run], highs[2 * run + 1]};
        numbers[own * (BLOCK / 8) + run * LANES + lane] = {
            rotate_back(__byte_perm(low.x, high.x, 0x5140)),
            rotate_back(__byte_perm(low.x, high.x, 0x7362)),
            rotate_back(__byte_perm(low.y, high.y, 0x5140)),
            rotate_back(__byte_perm(low.y, high.y, 0x7362)),
        };
    }
}

extern "C" __global__ void __launch_bounds__(WARPS * LANES) uvm_unpack(const Jobs jobs) {
    const auto job = jobs.rows[blockIdx.y];
    if (size_t(blockIdx.x) * WARPS < job.blocks) unpack(job.packed, job.stride, job.numbers, job.blocks);
}

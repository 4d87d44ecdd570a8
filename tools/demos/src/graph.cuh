// The kernels of pagerank.rs and bfs.rs for a GPU. They are part of kernels.cu.
//
// Most of the edges are reached in place on the host, where each request crosses the link and
// atomics are slow. So neighbouring threads read neighbouring edges, and a block gathers its
// results in shared memory and writes them out once.

typedef unsigned long long u64;
typedef unsigned int u32;

// These must agree with gpu.rs, pagerank.rs and bfs.rs.
const u32 BLOCK = 256, FRONTIER_PER_BLOCK = 128, UNSEEN = ~0u;
const u32 WARP = 32;

// The sum of every thread's `own`, in a fixed order. `room` has a place for each thread.
static __device__ double block_sum(double own, double *room) {
    __syncthreads();
    room[threadIdx.x] = own;
    for (u32 half = BLOCK / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) room[threadIdx.x] += room[threadIdx.x + half];
    }
    __syncthreads();
    return room[0];
}

// One iteration, with a thread for each node. Each block writes two `sums`: how much its ranks
// changed, and the rank of its nodes that have no edges.
extern "C" __global__ void pagerank(const u32 *sources, const u64 *starts, const u64 *degrees,
                                    const double *shares, double *next_shares, double *ranks,
                                    double *sums, u64 nodes, double base, double damping) {
    const u32 STAGE = 8 * BLOCK;
    __shared__ double staged[STAGE];
    const u64 first = u64(blockIdx.x) * BLOCK, node = first + threadIdx.x;
    const u64 begin = starts[min(node, nodes)], end = starts[min(node + 1, nodes)];
    const u64 block_end = starts[min(first + BLOCK, nodes)];

    // The block's edges are consecutive. All threads fetch a stage of them, and each adds its own.
    double gathered = 0;
    for (u64 stage = starts[first]; stage < block_end; stage += STAGE) {
        const u64 stage_end = min(stage + STAGE, block_end);
        for (u64 edge = stage + threadIdx.x; edge < stage_end; edge += BLOCK)
            staged[edge - stage] = shares[sources[edge]];
        __syncthreads();
        for (u64 edge = max(begin, stage); edge < min(end, stage_end); edge++)
            gathered += staged[edge - stage];
        __syncthreads();
    }

    double change = 0, stranded = 0;
    if (node < nodes) {
        const double rank = base + damping * gathered;
        const u64 degree = degrees[node];
        change = fabs(rank - ranks[node]);
        ranks[node] = rank;
        if (degree > 0) next_shares[node] = rank / double(degree);
        else stranded = rank;
    }
    change = block_sum(change, staged);
    stranded = block_sum(stranded, staged);
    if (threadIdx.x < 2) sums[2 * u64(blockIdx.x) + threadIdx.x] = threadIdx.x ? stranded : change;
}

// One level. The frontier is `queue[begin..end]`, and a warp follows the edges of one of its nodes
// at a time. Each unseen node that they lead to gets `level`, and joins the queue at `*tail`.
extern "C" __global__ void bfs(const u32 *targets, const u64 *starts, u32 *levels, u32 *queue,
                               u64 *tail, u64 begin, u64 end, u64 level) {
    const u32 ROOM = 4096;
    __shared__ u32 found[ROOM], count;
    __shared__ u64 place;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();

    const u64 first = begin + u64(blockIdx.x) * FRONTIER_PER_BLOCK;
    const u64 last = min(first + FRONTIER_PER_BLOCK, end);
    for (u64 at = first + threadIdx.x / WARP; at < last; at += BLOCK / WARP) {
        const u64 node = queue[at], edges_end = starts[node + 1];
        for (u64 edge = starts[node] + threadIdx.x % WARP; edge < edges_end; edge += WARP) {
            const u32 to = targets[edge];
            if (levels[to] != UNSEEN || atomicCAS(&levels[to], UNSEEN, u32(level)) != UNSEEN) continue;
            const u32 slot = atomicAdd(&count, 1u);
            if (slot < ROOM) found[slot] = to;
            else queue[atomicAdd(tail, 1ull)] = to;
        }
    }
    __syncthreads();

    const u32 kept = min(count, ROOM);
    if (threadIdx.x == 0 && kept > 0) place = atomicAdd(tail, u64(kept));
    __syncthreads();
    for (u32 slot = threadIdx.x; slot < kept; slot += BLOCK) queue[place + slot] = found[slot];
}

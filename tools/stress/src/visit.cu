// `Visit::make`, for a GPU: one block, with a thread for each page. It must agree with visit.rs.

typedef unsigned long long u64;

const u64 WORDS_PER_PAGE = 512;

extern "C" __global__ void visit(volatile u64 *chunk, u64 actor, u64 first, u64 writes, u64 *wrong) {
    u64 page = threadIdx.x;
    volatile u64 *word = &chunk[page * WORDS_PER_PAGE + (actor + 8 * page) % WORDS_PER_PAGE];
    u64 key = ((u64)word | 1) * 0x9E3779B97F4A7C15ull;
    for (u64 version = first; version < first + max(writes, 1ull); version++) {
        u64 found = *word;
        if (writes > 0) *word = key * (version + 1);
        if (found != key * version) wrong[page] = found ^ (key * version);
    }
}

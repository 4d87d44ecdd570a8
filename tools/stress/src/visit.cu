// `Visit::make`, for a GPU: a block for each visit, with a thread for each page. It must agree with
// visit.rs.

typedef unsigned long long u64;

const u64 WORDS_PER_PAGE = 512;

struct Visit {
    volatile u64 *chunk;
    u64 actor, version, writes;
    u64 *wrong;
};

extern "C" __global__ void visit(const Visit *visits) {
    const Visit own = visits[blockIdx.x];
    const u64 page = threadIdx.x;
    volatile u64 *word = &own.chunk[page * WORDS_PER_PAGE + (own.actor + 8 * page) % WORDS_PER_PAGE];
    const u64 key = ((u64)word | 1) * 0x9E3779B97F4A7C15ull;
    for (u64 version = own.version; version < own.version + max(own.writes, 1ull); version++) {
        const u64 found = *word;
        if (own.writes > 0) *word = key * (version + 1);
        if (found != key * version) own.wrong[page] = found ^ (key * version);
    }
}

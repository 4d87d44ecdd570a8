// The kernels behind Stream::copy, Stream::fill and the evictions of `uvm exec`. The first two
// work in any grid of at least 16 threads. scripts/ptx compiles this file.

typedef unsigned long long u64;

__device__ u64 rank() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ u64 threads() { return (u64)gridDim.x * blockDim.x; }

// A range as the bytes before its first aligned Word, its whole Words, and the bytes after them.
template <typename Word> struct Parts {
    u64 head, words, tail;

    __device__ Parts(char *start, u64 bytes) {
        head = min(bytes, -(u64)start % sizeof(Word));
        words = (bytes - head) / sizeof(Word);
        tail = head + words * sizeof(Word);
    }
};

template <typename Word> __device__ void copy(char *to, const char *from, u64 bytes) {
    Parts<Word> parts(to, bytes);
#pragma unroll 1
    for (u64 i = rank(); i < parts.words; i += threads())
        ((Word *)(to + parts.head))[i] = ((const Word *)(from + parts.head))[i];
    if (rank() < parts.head) to[rank()] = from[rank()];
    if (parts.tail + rank() < bytes) to[parts.tail + rank()] = from[parts.tail + rank()];
}

extern "C" __global__ void uvm_copy(char *to, const char *from, u64 bytes) {
    u64 skew = (u64)to ^ (u64)from;
    if (skew % 16 == 0)
        copy<ulonglong2>(to, from, bytes);
    else if (skew % 4 == 0)
        copy<unsigned>(to, from, bytes);
    else
        copy<char>(to, from, bytes);
}

// The byte at each address a becomes byte a % 8 of `word`.
extern "C" __global__ void uvm_fill(char *to, u64 word, u64 bytes) {
    Parts<ulonglong2> parts(to, bytes);
#pragma unroll 1
    for (u64 i = rank(); i < parts.words; i += threads())
        ((ulonglong2 *)(to + parts.head))[i] = make_ulonglong2(word, word);
    if (rank() < parts.head) to[rank()] = word >> (u64)(to + rank()) % 8 * 8;
    if (parts.tail + rank() < bytes) to[parts.tail + rank()] = word >> rank() % 8 * 8;
}

// Copies whole tiles of one word for each thread. A block sends one at most every `period` ns. With
// a `snapshot`, it sends only the tiles that differ from that, and adds their bytes to `sent`.
extern "C" __global__ void uvm_paced_copy(ulonglong2 *to, const ulonglong2 *from, u64 bytes,
                                          u64 period, const ulonglong2 *snapshot, u64 *sent) {
    auto now = [] {
        u64 time;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
        return time;
    };
    u64 began = now(), tiles = 0;
    for (u64 i = rank(); i < bytes / sizeof *to; i += threads()) {
        const ulonglong2 word = from[i], old = snapshot ? snapshot[i] : word;
        if (!__syncthreads_or(!snapshot || word.x != old.x || word.y != old.y)) continue;
        to[i] = word;
        tiles++;
        while (threadIdx.x == 0 && now() - began < tiles * period) {}
    }
    if (snapshot && threadIdx.x == 0) atomicAdd(sent, tiles * blockDim.x * sizeof *to);
}

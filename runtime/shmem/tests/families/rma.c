/* Puts and gets, with and without strides and signals. */
#include "families.h"

/* Which element of the source each cell gets from the puts below, or -1 for none. */
static const int LAYOUT[] = {0, 1, 2, 3, 0, -1, -1, 2, 0, 1, -1, -1, 3, 4, 1, 2, 3, 4, 0, -1};
enum { CELLS = sizeof LAYOUT / sizeof *LAYOUT };

/* The same for the gets below, which read the first four cells and the six after them. */
static const int GOT[] = {0, 1, 2, 3, 0, -1, 3, 0, 1, -1, 0, -1};

enum { SET = SHMEM_SIGNAL_SET, ADD = SHMEM_SIGNAL_ADD };
static uint64_t signal_word;

/* Checks `count` elements of `size` bytes. */
static void compare(const void *cells, const int *layout, int count, const void *source, int size) {
    static const char zero[16];
    for (int i = 0; i < count; i++) {
        const char *expected = layout[i] < 0 ? zero : (const char *)source + layout[i] * size;
        CHECK(memcmp((const char *)cells + i * size, expected, size) == 0);
    }
}

static void fill(void *source, size_t size, int pe) {
    for (size_t i = 0; i < size; i++) ((unsigned char *)source)[i] = 1 + i + 16 * pe;
}

#define COPIES(NAME, T, CALL)                                                                      \
    {                                                                                              \
        static T cells[CELLS];                                                                     \
        T mine[5], theirs[5], got[12];                                                             \
        fill(mine, sizeof mine, me), fill(theirs, sizeof theirs, previous);                        \
        memset(got, 0, sizeof got);                                                                \
        CALL(NAME, put, next, cells, mine, 2);                                                     \
        CALL(NAME, put_nbi, next, cells + 2, mine + 2, 2);                                         \
        CALL(NAME, iput, next, cells + 4, mine, 3, 2, 2);                                          \
        CALL(NAME, ibput, next, cells + 8, mine, 4, 3, 2, 2);                                      \
        CALL(NAME, put_signal, next, cells + 14, mine + 1, 2, &signal_word, 5, SET);               \
        CALL(NAME, put_signal_nbi, next, cells + 16, mine + 3, 2, &signal_word, 2, ADD);           \
        CALL(NAME, put_signal, next, cells + 18, mine, 1, &signal_word, 1, ADD);                   \
        CHECK(shmem_signal_wait_until(&signal_word, SHMEM_CMP_GT, 7) == 8);                        \
        compare(cells, LAYOUT, CELLS, theirs, sizeof(T));                                          \
        signal_word = 0;                                                                           \
        shmem_barrier_all();                                                                       \
        CALL(NAME, get, next, got, cells, 2);                                                      \
        CALL(NAME, get_nbi, next, got + 2, cells + 2, 2);                                          \
        CALL(NAME, iget, next, got + 4, cells, 2, 3, 2);                                           \
        CALL(NAME, ibget, next, got + 7, cells, 3, 4, 2, 2);                                       \
        shmem_quiet(), shmem_ctx_quiet(backwards);                                                 \
        compare(got, GOT, 12, mine, sizeof(T));                                                    \
    }

#define ONE_ELEMENT(NAME, T, CALL)                                                                 \
    CALL(NAME, p, next, cell, VALUE(T, me, 0));                                                    \
    shmem_fence(), shmem_ctx_fence(backwards);                                                     \
    CHECK(CALL(NAME, g, next, (const T *)cell) == VALUE(T, me, 0));                                \
    CHECK(CALL(NAME, g, next, cell + 1) == 0);                                                     \
    CALL(NAME, p, next, cell, 0);

#define TYPED(NAME, T)                                                                             \
    {                                                                                              \
        static T cell[2];                                                                          \
        IN_ALL_WAYS(ONE_ELEMENT, NAME, T) IN_ALL_WAYS(COPIES, NAME, T)                             \
    }

/* The sized routines have the size in the middle of their names. */
#define SIZED_put(pre, N) pre##put##N
#define SIZED_get(pre, N) pre##get##N
#define SIZED_iput(pre, N) pre##iput##N
#define SIZED_iget(pre, N) pre##iget##N
#define SIZED_ibput(pre, N) pre##ibput##N
#define SIZED_ibget(pre, N) pre##ibget##N
#define SIZED_put_nbi(pre, N) pre##put##N##_nbi
#define SIZED_get_nbi(pre, N) pre##get##N##_nbi
#define SIZED_put_signal(pre, N) pre##put##N##_signal
#define SIZED_put_signal_nbi(pre, N) pre##put##N##_signal_nbi
#define SIZED_TO(N, op, pe, ...) SIZED_##op(shmem_, N)(__VA_ARGS__, pe)
#define SIZED_CTX(N, op, pe, ...) SIZED_##op(shmem_ctx_, N)(backwards, __VA_ARGS__, pes - 1 - (pe))
#define SIZED(N, T) COPIES(N, T, SIZED_TO) COPIES(N, T, SIZED_CTX)

/* Bytes have no strided routines of their own. */
#define shmem_iputmem shmem_iput8
#define shmem_igetmem shmem_iget8
#define shmem_ibputmem shmem_ibput8
#define shmem_ibgetmem shmem_ibget8
#define shmem_ctx_iputmem shmem_ctx_iput8
#define shmem_ctx_igetmem shmem_ctx_iget8
#define shmem_ctx_ibputmem shmem_ctx_ibput8
#define shmem_ctx_ibgetmem shmem_ctx_ibget8

/* More than one message or one window holds. */
static void many_strided(void) {
    enum { COUNT = 70001 };
    long *cells = shmem_calloc(3 * COUNT, sizeof(long)), *mine = malloc(2 * COUNT * sizeof(long));
    for (long i = 0; i < 2 * COUNT; i++) mine[i] = i + me;
    shmem_long_iput(cells, mine, 3, 2, COUNT, next);
    shmem_pe_quiet(&next, 1), shmem_ctx_pe_quiet(backwards, &next, 1);
    shmem_sync_all();
    for (long i = 0; i < 3 * COUNT; i++) CHECK(cells[i] == (i % 3 ? 0 : i / 3 * 2 + previous));
    shmem_long_iget(mine + 1, cells, 2, 3, COUNT, next);
    for (long i = 0; i < 2 * COUNT; i++) CHECK(mine[i] == i - i % 2 + me);
    free(mine);
    shmem_free(cells);
}

void test_rma(void) {
    STANDARD_TYPES(TYPED)
    SIZED(mem, char) SIZED(8, char) SIZED(16, short) SIZED(32, int) SIZED(64, long)
    SIZED(128, double _Complex)
    many_strided();
    shmem_putmem(NULL, NULL, 0, next);
    shmem_long_iget(NULL, NULL, 0, 0, 0, next);
}

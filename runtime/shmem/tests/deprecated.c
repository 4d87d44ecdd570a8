/* A program in the old style: it uses active sets and the old names, and never finalizes. */
#include <mpp/shmem.h>

#include "check.h"

static int me, pes, next;
/* The active set: its triplet, and this PE's rank in it. */
static int start, log_stride, size, rank;
static long syncs[2][_SHMEM_REDUCE_SYNC_SIZE];

/* Calls that follow each other take turns with two arrays. */
static long *next_sync(void) {
    static int turn;
    return syncs[turn ^= 1];
}

#define SET start, log_stride, size

#define FOLDS(NAME, T, op, fold)                                                                   \
    {                                                                                              \
        static T mine, got, work[_SHMEM_REDUCE_MIN_WRKDATA_SIZE];                                  \
        T a = 5, b;                                                                                \
        mine = 5 - 3 * rank;                                                                       \
        shmem_##NAME##_##op##_to_all(&got, &mine, 1, SET, work, next_sync());                      \
        for (i = 1; i < size; i++) b = 5 - 3 * i, a = fold;                                        \
        CHECK(got == a);                                                                           \
    }
#define SUMS(NAME, T) FOLDS(NAME, T, sum, a + b) FOLDS(NAME, T, prod, a * b)
#define REALS(NAME, T) \
    SUMS(NAME, T) FOLDS(NAME, T, min, a < b ? a : b) FOLDS(NAME, T, max, a > b ? a : b)
#define INTEGERS(NAME, T) \
    REALS(NAME, T) FOLDS(NAME, T, and, a & b) FOLDS(NAME, T, or, a | b) FOLDS(NAME, T, xor, a ^ b)

#define COPIES(BITS, T)                                                                            \
    {                                                                                              \
        static T mine[16], got[16];                                                                \
        for (i = 0; i < 16; i++) mine[i] = -100 * rank - i, got[i] = 7;                            \
        shmem_broadcast##BITS(got, mine, 2, size - 1, SET, next_sync());                           \
        CHECK(got[1] == (rank == size - 1 ? 7 : -100 * (size - 1) - 1));                           \
        shmem_fcollect##BITS(got, mine + 1, 1, SET, next_sync());                                  \
        for (i = 0; i < size; i++) CHECK(got[i] == -100 * i - 1);                                  \
        shmem_collect##BITS(got, mine, rank == 0 ? 2 : 1, SET, next_sync());                       \
        for (i = 1; i < size; i++) CHECK(got[1] == -1 && got[i + 1] == -100 * i);                  \
        shmem_alltoall##BITS(got, mine, 1, SET, next_sync());                                      \
        for (i = 0; i < size; i++) CHECK(got[i] == -100 * i - rank);                               \
        shmem_alltoalls##BITS(got, mine, 2, 3, 1, SET, next_sync());                               \
        for (i = 0; i < size; i++) CHECK(got[2 * i] == -100 * i - 3 * rank);                       \
    }

static void barriers(void) {
    static long sync[_SHMEM_BARRIER_SYNC_SIZE], arrived;
    int turn;
    for (turn = 1; turn <= 20; turn++) {
        shmem_long_inc(&arrived, start + ((rank + turn) % size << log_stride));
        shmem_barrier(SET, sync);
        CHECK(arrived == turn);
        shmem_sync(SET, sync);
    }
    arrived = 0;
}

static void in_a_set(int first, int log, int count) {
    int i;
    start = first, log_stride = log, size = count, rank = (me - start) >> log;
    if (me >= start && me == start + (rank << log) && rank < size) {
        long *first_sync = next_sync();
        barriers();
        COPIES(32, int32_t) COPIES(64, int64_t)
        INTEGERS(short, short) INTEGERS(int, int) INTEGERS(long, long) INTEGERS(longlong, long long)
        REALS(float, float) REALS(double, double) REALS(longdouble, long double)
        SUMS(complexf, float _Complex) SUMS(complexd, double _Complex)
        /* The PEs outside the set have not taken turns. */
        if (next_sync() == first_sync) next_sync();
    }
}

#define SWAPS(NAME, T)                                                                             \
    static T NAME##_cell;                                                                          \
    shmem_##NAME##_set(&NAME##_cell, -3, next);                                                    \
    CHECK(shmem_##NAME##_swap(&NAME##_cell, 4, next) == -3);                                       \
    CHECK(shmem_##NAME##_fetch(&NAME##_cell, next) == 4);
#define COUNTS(NAME, T)                                                                            \
    SWAPS(NAME, T)                                                                                 \
    shmem_##NAME##_inc(&NAME##_cell, next);                                                        \
    shmem_##NAME##_add(&NAME##_cell, 2, next);                                                     \
    CHECK(shmem_##NAME##_finc(&NAME##_cell, next) == 7);                                           \
    CHECK(shmem_##NAME##_fadd(&NAME##_cell, -9, next) == 8);                                       \
    CHECK(shmem_##NAME##_cswap(&NAME##_cell, -1, 6, next) == -1);                                  \
    shmem_##NAME##_wait_until(&NAME##_cell, _SHMEM_CMP_EQ, 6);

static void atomics(void) {
    static volatile long flag;
    SWAPS(float, float) SWAPS(double, double)
    COUNTS(int, int) COUNTS(long, long) COUNTS(longlong, long long)
    CHECK(shmem_swap((long *)&flag, 5, next) == 0);
    shmem_wait(&flag, 0);
    shmem_wait_until(&flag, _SHMEM_CMP_EQ, 5);
}

static void memory(void) {
    char *small = shmalloc(1), *aligned = shmemalign(1 << 16, 1);
    *small = 'x';
    small = shrealloc(small, 1 << 20);
    CHECK((size_t)aligned % (1 << 16) == 0 && shmem_char_g(small, next) == 'x');
    shmem_set_cache_inv(), shmem_clear_cache_inv(), shmem_udcflush();
    shmem_set_cache_line_inv(small), shmem_clear_cache_line_inv(small), shmem_udcflush_line(small);
    shfree(small), shfree(aligned);
}

static void check_syncs(void) {
    shmem_barrier_all();
    CHECK(syncs[0][0] == _SHMEM_SYNC_VALUE && syncs[1][0] == _SHMEM_SYNC_VALUE);
    shmem_barrier_all();
}

int main(void) {
    start_pes(0);
    start_pes(0);
    me = _my_pe(), pes = _num_pes(), next = (me + 1) % pes;
    atomics();
    memory();
    in_a_set(0, 0, pes), check_syncs();
    /* The even PEs and the odd ones, at the same time. */
    in_a_set(me % 2, 1, (pes + 1 - me % 2) / 2), check_syncs();
    in_a_set(pes / 2, 0, pes - pes / 2), check_syncs();
    return 0;
}

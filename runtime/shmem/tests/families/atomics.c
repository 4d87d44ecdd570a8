/* Atomic operations and signals. */
#include <stdatomic.h>

#include "families.h"

/* Each test works on the next PE's `cell`, which no other PE uses, and leaves it 0. */
#define IS(NAME, CALL, value) (CALL(NAME, atomic_fetch, next, cell) == (value))
#define FETCHED(call) (call, shmem_quiet(), shmem_ctx_quiet(backwards), got)

#define SWAPS(NAME, T, CALL)                                                                       \
    CALL(NAME, atomic_set, next, cell, VALUE(T, me, 0));                                           \
    CHECK(CALL(NAME, atomic_swap, next, cell, VALUE(T, me, 1)) == VALUE(T, me, 0));                \
    CHECK(FETCHED(CALL(NAME, atomic_fetch_nbi, next, &got, cell)) == VALUE(T, me, 1));             \
    CHECK(FETCHED(CALL(NAME, atomic_swap_nbi, next, &got, cell, 0)) == VALUE(T, me, 1));           \
    CHECK(IS(NAME, CALL, 0));

#define ARITHMETIC(NAME, T, CALL)                                                                  \
    CALL(NAME, atomic_add, next, cell, (T)-2);                                                     \
    CALL(NAME, atomic_inc, next, cell);                                                            \
    CHECK(CALL(NAME, atomic_fetch_inc, next, cell) == (T)-1);                                      \
    CHECK(CALL(NAME, atomic_fetch_add, next, cell, 5) == 0);                                       \
    CHECK(FETCHED(CALL(NAME, atomic_fetch_inc_nbi, next, &got, cell)) == 5);                       \
    CHECK(FETCHED(CALL(NAME, atomic_fetch_add_nbi, next, &got, cell, 3)) == 6);                    \
    CHECK(CALL(NAME, atomic_compare_swap, next, cell, 8, 1) == 9 && IS(NAME, CALL, 9));            \
    CHECK(CALL(NAME, atomic_compare_swap, next, cell, 9, (T)-1) == 9);                             \
    CHECK(FETCHED(CALL(NAME, atomic_compare_swap_nbi, next, &got, cell, (T)-1, 0)) == (T)-1);      \
    CHECK(IS(NAME, CALL, 0));

#define BITS(NAME, T, CALL)                                                                        \
    CALL(NAME, atomic_or, next, cell, (T)~0x0f);                                                   \
    CALL(NAME, atomic_xor, next, cell, 0x33);                                                      \
    CALL(NAME, atomic_and, next, cell, (T)~0x41);                                                  \
    CHECK(CALL(NAME, atomic_fetch_and, next, cell, 0xf6) == (T)~0x7d);                             \
    CHECK(CALL(NAME, atomic_fetch_or, next, cell, 0x06) == 0x82);                                  \
    CHECK(CALL(NAME, atomic_fetch_xor, next, cell, 0x03) == 0x86);                                 \
    CHECK(FETCHED(CALL(NAME, atomic_fetch_or_nbi, next, &got, cell, 0x11)) == 0x85);               \
    CHECK(FETCHED(CALL(NAME, atomic_fetch_xor_nbi, next, &got, cell, 0x81)) == 0x95);              \
    CHECK(FETCHED(CALL(NAME, atomic_fetch_and_nbi, next, &got, cell, 0x03)) == 0x14);              \
    CHECK(IS(NAME, CALL, 0));

#define WITH_A_CELL(TEST, NAME, T)                                                                 \
    {                                                                                              \
        static T cell[2];                                                                          \
        T got;                                                                                     \
        IN_ALL_WAYS(TEST, NAME, T)                                                                 \
        CHECK(shmem_g(cell + 1, next) == 0);                                                       \
    }
#define TEST_SWAPS(NAME, T) WITH_A_CELL(SWAPS, NAME, T)
#define TEST_ARITHMETIC(NAME, T) WITH_A_CELL(ARITHMETIC, NAME, T)
#define TEST_BITS(NAME, T) WITH_A_CELL(BITS, NAME, T)

/* PE 0 keeps adding with its own instructions while the others, near and far, take tickets. */
static void contention(void) {
    enum { TICKETS = 300 };
    static long counter, finished;
    long own = 0, last = -1;
    shmem_barrier_all();
    for (int i = 0; i < TICKETS; i++) {
        long ticket = shmem_long_atomic_fetch_inc(&counter, 0);
        CHECK(ticket > last);
        last = ticket;
        shmem_long_atomic_add(&counter, 2, 0);
    }
    shmem_long_atomic_inc(&finished, 0);
    for (; me == 0 && !shmem_long_test(&finished, SHMEM_CMP_EQ, pes); own += 2) {
        atomic_fetch_add((_Atomic long *)&counter, 1);
        shmem_long_atomic_inc(&counter, 0);
    }
    shmem_barrier_all();
    CHECK(me != 0 || counter == 3L * TICKETS * pes + own);
}

static void signals(void) {
    static uint64_t word;
    shmem_signal_set(&word, 1, next);
    shmem_signal_set(backwards, &word, 1L << 40, pes - 1 - next);
    shmem_signal_add(&word, 2, next);
    shmem_signal_add(backwards, &word, 3, pes - 1 - next);
    while (shmem_signal_fetch(&word) != (1L << 40) + 5) continue;
}

void test_atomics(void) {
    ATOMIC_TYPES(TEST_SWAPS) TEST_SWAPS(float, float) TEST_SWAPS(double, double)
    ATOMIC_TYPES(TEST_ARITHMETIC)
    BITWISE_ATOMIC_TYPES(TEST_BITS)
    contention();
    signals();
}

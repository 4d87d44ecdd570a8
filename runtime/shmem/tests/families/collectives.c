/* The collectives of a team. They run on the world backwards, where this PE has the rank `rank`. */
#include <complex.h>
#include <math.h>

#include "families.h"

enum { MOST_PES = 8 };

static int rank;

#define COPIES(NAME, T, CALL)                                                                      \
    {                                                                                              \
        T mine[4 * MOST_PES], got[6 * MOST_PES] = {0}, *at = got;                                  \
        for (int i = 0; i < 4 * MOST_PES; i++) mine[i] = VALUE(T, rank, i);                        \
        CHECK(CALL(NAME, broadcast, reversed, got, mine, 2, pes - 1) == 0);                        \
        CHECK(got[1] == VALUE(T, pes - 1, 1) && got[2] == 0);                                      \
        CHECK(CALL(NAME, fcollect, reversed, got, mine, 2) == 0 && got[2 * pes] == 0);             \
        for (int i = 0; i < 2 * pes; i++) CHECK(got[i] == VALUE(T, i / 2, i % 2));                 \
        CHECK(CALL(NAME, alltoall, reversed, got, mine, 2) == 0 && got[2 * pes] == 0);             \
        for (int i = 0; i < 2 * pes; i++) CHECK(got[i] == VALUE(T, i / 2, 2 * rank + i % 2));      \
        CHECK(CALL(NAME, collect, reversed, got, mine, (rank + 1) % 3) == 0);                      \
        for (int from = 0; from < pes; from++)                                                     \
            for (int i = 0; i < (from + 1) % 3; i++) CHECK(*at++ == VALUE(T, from, i));            \
        memset(got, 0, sizeof got);                                                                \
        CHECK(CALL(NAME, alltoalls, reversed, got, mine, 3, 2, 2) == 0);                           \
        for (int i = 0; i < 6 * pes; i++)                                                          \
            CHECK(got[i] == (i % 3 ? 0 : VALUE(T, i / 6, 4 * rank + i % 6 / 3 * 2)));              \
    }

/* Checks that `op` gives `fold` of the first `count` ranks' values, where `a` is that so far. */
#define FOLDS(NAME, T, CALL, op, count, value, fold)                                               \
    {                                                                                              \
        int r = rank;                                                                              \
        T mine[2] = {0, (T)(value)}, got[3] = {9, 9, 9}, a = 0;                                    \
        CHECK(CALL(NAME, op, reversed, got, mine, 2) == 0);                                        \
        for (r = 0; r < (count); r++) {                                                            \
            T b = (T)(value);                                                                      \
            a = r ? (T)(fold) : b;                                                                 \
        }                                                                                          \
        CHECK(got[0] == 0 && got[1] == a && got[2] == 9);                                          \
    }

#define SUMS(NAME, T, CALL, value)                                                                 \
    FOLDS(NAME, T, CALL, sum_reduce, pes, value, a + b)                                            \
    FOLDS(NAME, T, CALL, prod_reduce, pes, value, a * b)                                           \
    FOLDS(NAME, T, CALL, sum_inscan, rank + 1, value, a + b)                                       \
    FOLDS(NAME, T, CALL, sum_exscan, rank, value, a + b)

#define REAL(NAME, T, CALL)                                                                        \
    COPIES(NAME, T, CALL)                                                                          \
    SUMS(NAME, T, CALL, r % 2 ? -3 : 2)                                                            \
    FOLDS(NAME, T, CALL, min_reduce, pes, 1 - r % 4 * 2, a < b ? a : b)                            \
    FOLDS(NAME, T, CALL, max_reduce, pes, 1 - r % 4 * 2, a > b ? a : b)

#define BITS(NAME, T, CALL)                                                                        \
    FOLDS(NAME, T, CALL, and_reduce, pes, -1 - 3 * r, a & b)                                       \
    FOLDS(NAME, T, CALL, or_reduce, pes, -64 + 3 * r, a | b)                                       \
    FOLDS(NAME, T, CALL, xor_reduce, pes, -1 - 3 * r, a ^ b)

#define COMPLEX(NAME, T, CALL) SUMS(NAME, T, CALL, 2 + (r % 3 - 2) * I)
#define BYTES(NAME, op, ...) shmem_##op##mem(__VA_ARGS__)
#define TEST_REAL(NAME, T) IN_BOTH_WAYS(REAL, NAME, T)
#define TEST_BITS(NAME, T) IN_BOTH_WAYS(BITS, NAME, T)

static void long_double_keeps_its_digits(void) {
    long double mine[2] = {rank ? 1 : 0x1p60L, rank ? rank : NAN}, got[2];
    CHECK(shmem_sum_reduce(reversed, got, mine, 1) == 0 && got[0] - 0x1p60L == pes - 1);
    CHECK(shmem_min_reduce(reversed, got, mine, 2) == 0 && (pes == 1 || got[1] == 1));
}

/* More than one round holds, and not a multiple of anything. */
static void large(void) {
    const long count = 50021;
    long *mine = malloc(pes * count * sizeof(long)), *got = malloc(pes * count * sizeof(long));
    for (long i = 0; i < pes * count; i++) mine[i] = 8 * i + rank;
    CHECK(shmem_alltoall(reversed, got, mine, count) == 0);
    for (long i = 0; i < pes * count; i++)
        CHECK(got[i] == 8 * (rank * count + i % count) + i / count);
    CHECK(shmem_fcollect(reversed, got, mine, count) == 0);
    for (long i = 0; i < pes * count; i++) CHECK(got[i] == 8 * (i % count) + i / count);
    CHECK(shmem_collect(reversed, got, mine, rank == 0 ? count : 1) == 0);
    for (long i = 0; i < count + pes - 1; i++) CHECK(got[i] == (i < count ? 8 * i : i - count + 1));
    CHECK(shmem_sum_reduce(reversed, got, mine, count) == 0);
    for (long i = 0; i < count; i++) CHECK(got[i] == 8 * i * pes + pes * (pes - 1) / 2);
    CHECK(shmem_sum_exscan(reversed, mine, mine, count) == 0);
    for (long i = 0; i < count; i++) CHECK(mine[i] == 8 * i * rank + rank * (rank - 1) / 2);
    free(mine), free(got);
}

/* What one PE gets wrong fails on all of them, and the team goes on. */
static void mistakes(void) {
    char got[4 * MOST_PES], mine[4 * MOST_PES] = "abc";
    int odd = me == 0;
    CHECK(shmem_broadcastmem(WORLD, got, odd ? "abc" : NULL, 4, 0) == 0 && !strcmp(got, "abc"));
    CHECK(shmem_broadcastmem(WORLD, odd ? NULL : got, mine, 4, 0) != 0);
    CHECK(shmem_broadcastmem(WORLD, got, mine, 4, -1) != 0);
    CHECK(shmem_broadcastmem(WORLD, got, mine, SIZE_MAX, 0) != 0);
    CHECK(shmem_collectmem(WORLD, odd ? NULL : got, mine, 1) != 0);
    CHECK(shmem_fcollectmem(WORLD, got, odd ? NULL : mine, 1) != 0);
    CHECK(shmem_alltoallsmem(WORLD, got, mine, odd ? 0 : 1, 1, 2) != 0);
    CHECK(shmem_alltoallmem(WORLD, got, mine, SIZE_MAX / 2 + 1) != 0);
    CHECK(shmem_char_sum_inscan(WORLD, mine + odd, mine, 2) != 0);
    CHECK(shmem_alltoallmem(INVALID, got, mine, 1) != 0);
    CHECK(shmem_char_sum_reduce(INVALID, got, mine, 2) != 0);
    CHECK((shmem_fcollectmem(WORLD, got, mine, odd ? 1 : 2) != 0) == (pes > 1));
    CHECK(((odd ? shmem_char_prod_reduce : shmem_char_sum_reduce)(WORLD, got, mine, 1) != 0) ==
          (pes > 1));
    CHECK(shmem_collectmem(WORLD, NULL, NULL, 0) == 0 && shmem_alltoallmem(WORLD, 0, 0, 0) == 0);
}

void test_collectives(void) {
    rank = shmem_team_my_pe(reversed);
    CHECK(pes <= MOST_PES);
    STANDARD_TYPES(TEST_REAL)
    BITWISE_TYPES(TEST_BITS)
    IN_BOTH_WAYS(COMPLEX, complexf, float _Complex)
    IN_BOTH_WAYS(COMPLEX, complexd, double _Complex)
    COPIES(mem, char, BYTES)
    long_double_keeps_its_digits();
    large();
    mistakes();
}

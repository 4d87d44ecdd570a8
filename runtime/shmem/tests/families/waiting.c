/* Waiting for variables, and testing them. */
#define _POSIX_C_SOURCE 200809L
#include <sched.h>
#include <unistd.h>

#include "families.h"

enum { EQ = SHMEM_CMP_EQ, NE = SHMEM_CMP_NE, GT = SHMEM_CMP_GT };
enum { GE = SHMEM_CMP_GE, LT = SHMEM_CMP_LT, LE = SHMEM_CMP_LE };

static const int NONE[3] = {1, 7, -1}, ENDS[3] = {0, 1, 0};

#define WAITS(NAME, T, CALL)                                                                       \
    {                                                                                              \
        static T v[3];                                                                             \
        const T each[3] = {1, 2, 3}, odd[3] = {9, 2, 3};                                           \
        size_t found[3];                                                                           \
        for (int i = 2; i >= 0; i--) shmem_p(v + i, each[i], next);                                \
        CHECK(CALL(NAME, wait_until_any, v, 3, NULL, EQ, 3) == 2);                                 \
        CHECK(CALL(NAME, wait_until_any_vector, v, 2, NULL, EQ, odd) == 1);                        \
        CHECK(CALL(NAME, wait_until_some, v, 3, found, NULL, EQ, 1) == 1 && found[0] == 0);        \
        CALL(NAME, wait_until, v, NE, 0);                                                          \
        CALL(NAME, wait, v + 1, 0);                                                                \
        CALL(NAME, wait_until_all, v, 3, ENDS, NE, 2);                                             \
        CALL(NAME, wait_until_all_vector, v, 3, NULL, EQ, each);                                   \
        CHECK(CALL(NAME, wait_until_some_vector, v, 3, found, ENDS, EQ, odd) == 1 && *found == 2); \
                                                                                                   \
        CHECK(CALL(NAME, test, v, GT, (T)-1) == ((T)-1 < 1));                                      \
        CHECK(CALL(NAME, test_all, v, 3, NULL, GE, 1) && !CALL(NAME, test_all, v, 3, 0, GT, 1));   \
        CHECK(!CALL(NAME, test_all_vector, v, 3, NULL, EQ, odd));                                  \
        CHECK(CALL(NAME, test_all_vector, v, 3, NULL, LE, odd));                                   \
        CHECK(CALL(NAME, test_any, v, 3, ENDS, EQ, 2) == SIZE_MAX);                                \
        CHECK(CALL(NAME, test_any_vector, v, 3, NULL, LT, odd) == 0);                              \
        CHECK(CALL(NAME, test_some, v, 3, found, NULL, GT, 1) == 2 && found[1] == 2);              \
        CHECK(CALL(NAME, test_some_vector, v, 3, found, NULL, GT, each) == 0);                     \
    }
#define TEST_WAITS(NAME, T) IN_BOTH_WAYS(WAITS, NAME, T)

static void empty_sets(void) {
    static int v[3];
    size_t found[3];
    for (int count = 0; count <= 3; count += 3) {
        shmem_int_wait_until_all(v, count, NONE, EQ, 1);
        CHECK(shmem_int_wait_until_any(v, count, NONE, EQ, 1) == SIZE_MAX);
        CHECK(shmem_int_wait_until_some(v, count, found, NONE, EQ, 1) == 0);
        CHECK(shmem_int_test_all(v, count, NONE, EQ, 1) == 1);
    }
    CHECK(shmem_int_test_some_vector(NULL, 0, NULL, NULL, EQ, NULL) == 0);
}

static void any_comes_to_every_variable(void) {
    static int v[3];
    int seen = 0;
    for (int i = 0; i < 1000; i++) seen |= 1 << shmem_int_test_any(v, 3, NULL, EQ, 0);
    CHECK(seen == 7);
}

static int is_asleep(int pid) {
    char path[32], state;
    sprintf(path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "r");
    CHECK(file && fscanf(file, "%*d (%*[^)]) %c", &state) == 1 && fclose(file) == 0);
    return state == 'S';
}

/* The last PE sets the flag only once it has seen PE 0 asleep. */
static void a_waiter_sleeps(void) {
    static int flag, waiter;
    if (me == 0) {
        shmem_int_p(&waiter, getpid(), pes - 1);
        shmem_int_wait_until(&flag, NE, 0);
    } else if (me == pes - 1) {
        shmem_int_wait_until(&waiter, NE, 0);
        for (int seen = 0; seen < 100; sched_yield()) seen += is_asleep(waiter);
        shmem_int_p(&flag, 1, 0);
    }
}

void test_waiting(void) {
    ATOMIC_TYPES(TEST_WAITS) TEST_WAITS(short, short) TEST_WAITS(ushort, unsigned short)
    empty_sets();
    any_comes_to_every_variable();
    if (pes > 1) a_waiter_sleeps();
}

/* Locks, between PEs and between the threads of each. */
#include <pthread.h>

#include "families.h"

enum { THREADS = 3, TURNS = 40 };

static long lock, counter;

static void *count(void *tries) {
    for (int turn = 0; turn < TURNS; turn++) {
        if (tries && turn % 8 == 0) {
            while (shmem_test_lock(&lock)) continue;
        } else {
            shmem_set_lock(&lock);
        }
        shmem_long_p(&counter, shmem_long_g(&counter, pes - 1) + 1, pes - 1);
        shmem_clear_lock(&lock);
    }
    return NULL;
}

void test_locks(void) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        CHECK(pthread_create(threads + i, NULL, count, i == 0 ? &lock : NULL) == 0);
    }
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    shmem_barrier_all();
    CHECK(lock == 0 && shmem_long_g(&counter, pes - 1) == THREADS * TURNS * pes);

    shmem_barrier_all();
    if (me == pes - 1) CHECK(shmem_test_lock(&lock) == 0);
    shmem_barrier_all();
    CHECK(shmem_test_lock(&lock) == 1);
    shmem_barrier_all();
    if (me == pes - 1) shmem_clear_lock(&lock);
}

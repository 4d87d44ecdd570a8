/* Times a put, a get, an atomic, a barrier and a large reduction, through OpenSHMEM or, with
 * WITH_MPI, through MPI. PE 0 prints the nanoseconds that each took. `teams` runs this. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* 16 MiB of doubles. */
enum { COUNT = 2 << 20, TRIES = 7 };

static int me, pes;
static long *cell, got;
static double *source, *sums;

#ifdef WITH_MPI
#include <mpi.h>

static MPI_Win window;
static const long one = 1;

static void start(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &me), MPI_Comm_size(MPI_COMM_WORLD, &pes);
    /* A shared window is MPI's fastest on one machine. */
    MPI_Win_allocate_shared(4096, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &cell, &window);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    source = malloc(COUNT * sizeof *source), sums = malloc(COUNT * sizeof *sums);
}
static void put(void) {
    MPI_Put(&one, 1, MPI_LONG, 1, 0, 1, MPI_LONG, window), MPI_Win_flush(1, window);
}
static void get(void) {
    MPI_Get(&got, 1, MPI_LONG, 1, 0, 1, MPI_LONG, window), MPI_Win_flush(1, window);
}
static void atomic(void) {
    MPI_Fetch_and_op(&one, &got, MPI_LONG, 1, 0, MPI_SUM, window), MPI_Win_flush(1, window);
}
static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }
static void reduction(void) {
    MPI_Allreduce(source, sums, COUNT, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}
static void finish(void) { MPI_Win_unlock_all(window), MPI_Win_free(&window), MPI_Finalize(); }
#else
#include <shmem.h>

static double *work;

static void start(void) {
    shmem_init();
    me = shmem_my_pe(), pes = shmem_n_pes();
    cell = shmem_malloc(sizeof *cell);
    source = shmem_malloc(COUNT * sizeof *source), sums = shmem_malloc(COUNT * sizeof *sums);
    work = shmem_malloc((COUNT / 2 + 1) * sizeof *work);
}
static void put(void) { shmem_long_p(cell, 1, 1), shmem_quiet(); }
static void get(void) { got = shmem_long_g(cell, 1); }
static void atomic(void) { got = shmem_long_atomic_fetch_add(cell, 1, 1); }
static void barrier(void) { shmem_barrier_all(); }
/* Open MPI 4 has no teams, so both libraries get the older routine. */
static void reduction(void) {
    static long syncs[2][SHMEM_REDUCE_SYNC_SIZE];
    static int calls;
    if (calls++ == 0) {
        for (int i = 0; i < SHMEM_REDUCE_SYNC_SIZE; i++)
            syncs[0][i] = syncs[1][i] = SHMEM_SYNC_VALUE;
        barrier();
    }
    shmem_double_sum_to_all(sums, source, COUNT, 0, 0, pes, work, syncs[calls % 2]);
}
static void finish(void) { shmem_finalize(); }
#endif

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

/* Prints the best of several tries. The first also warms up. */
static void measure(const char *name, void (*call)(void), int calls, int is_collective) {
    double best = 1e18;
    for (int try = 0; try < TRIES; try++) {
        barrier();
        double began = now();
        for (int i = 0; i < calls && (me == 0 || is_collective); i++) call();
        double each = (now() - began) / calls;
        if (each < best) best = each;
    }
    if (me == 0) printf("%s %.1f\n", name, best), fflush(stdout);
}

int main(void) {
    start();
    for (int i = 0; i < COUNT; i++) source[i] = i + me;
    measure("put", put, 200000, 0);
    measure("get", get, 200000, 0);
    measure("atomic", atomic, 200000, 0);
    measure("barrier", barrier, 20000, 1);
    measure("reduction", reduction, 4, 1);
    int is_right = me != 0 || got == 200000 * TRIES;
    for (int i = 0; i < COUNT; i++) is_right &= sums[i] == (i + (pes - 1) / 2.0) * pes;
    if (is_right && me == 0) puts("right"), fflush(stdout);
    barrier();
    finish();
    return !is_right;
}

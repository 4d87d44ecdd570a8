/* Global and static variables are symmetric, and otherwise behave as they did before init. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <shmem.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { HUGE = 256 << 20 };

long initialised = 7;
static const long constant = 11;
static long *const relocated = &initialised;
static char huge[HUGE];
static volatile long counted;
static atomic_int has_started;

/* Writes a global variable for as long as init runs. */
static void *count(void *total) {
    for (; !has_started; ++*(long *)total) counted++;
    return NULL;
}

static void a_child_has_its_own(int next) {
    static long value;
    value = 1;
    int status, ends[2];
    char byte = 0;
    CHECK(pipe(ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        int was_kept = read(ends[0], &byte, 1) == 1 && value == 1 && huge[HUGE - 1] == 3;
        value = 3;
        _exit(!was_kept);
    }
    shmem_barrier_all();
    shmem_long_p(&value, 2, next);
    shmem_barrier_all();
    CHECK(write(ends[1], &byte, 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
    CHECK(value == 2 && system("exit 0") == 0);
}

int main(void) {
    static long inbox;
    long total = 0;
    pthread_t counter;
    huge[HUGE / 2] = 2;
    CHECK(pthread_create(&counter, NULL, count, &total) == 0);
    while (counted == 0) sched_yield();
    shmem_init();
    has_started = 1;
    CHECK(pthread_join(counter, NULL) == 0 && counted == total);

    int me = shmem_my_pe(), pes = shmem_n_pes(), next = (me + 1) % pes;
    CHECK(shmem_long_g(relocated, next) == 7 && shmem_long_g(&constant, next) == 11);
    CHECK(shmem_char_g(huge + HUGE / 2, next) == 2);
    shmem_long_p(&inbox, me + 1, next);
    shmem_char_p(huge + HUGE - 1, 3, next);
    shmem_barrier_all();
    CHECK(inbox == (me + pes - 1) % pes + 1 && huge[HUGE - 1] == 3);
    a_child_has_its_own(next);

    /* What was never written takes no memory. */
    struct rusage usage;
    CHECK(getrusage(RUSAGE_SELF, &usage) == 0 && usage.ru_maxrss < HUGE / 2 / 1024);
    shmem_finalize();
    CHECK(inbox++ > 0 && initialised == 7);
}

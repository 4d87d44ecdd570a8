/* Makes the mistake that its argument names, or ends the job. It never finishes by itself. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <shmem.h>
#include <string.h>
#include <unistd.h>

#include "check.h"

#define CASE(name) if (argc == 2 && strcmp(argv[1], name) == 0)

static const long constant = 1;
static long global, *cell;
static shmem_team_t team;

static void *read_line(void *stream) {
    char line[2];
    CHECK(!fgets(line, sizeof line, stream));
    return NULL;
}

/* Leaves a thread waiting for input that never comes, with its stream locked. */
static void start_reader(void) {
    int ends[2];
    pthread_t reader;
    CHECK(pipe(ends) == 0);
    FILE *stream = fdopen(ends[0], "r");
    CHECK(pthread_create(&reader, NULL, read_line, stream) == 0);
    while (ftrylockfile(stream) == 0) funlockfile(stream), sched_yield();
}

static void tidy_up(void) {
    shmem_long_p(cell, 5, 0);
    shmem_quiet();
    shmem_barrier_all();
    CHECK(shmem_long_g(cell, 0) == 5 && shmem_long_sum_reduce(team, cell, cell, 1) != 0);
    shmem_team_destroy(team);
    shmem_free(cell);
    shmem_finalize();
    puts("tidied up");
}

static void never_return(void) {
    for (;;) pause();
}

int main(int argc, char **argv) {
    CASE("old-failure") start_pes(0), _my_pe() == 1 ? exit(5) : shmem_long_wait(&global, 0);
    CASE("before-init") shmem_barrier_all();
    shmem_init();
    cell = shmem_malloc(sizeof *cell);
    shmem_ctx_t ctx;
    long local = 0, pair[2] = {0};
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, shmem_n_pes(), NULL, 0, &team) == 0);

    CASE("destroy-twice") shmem_team_destroy(team), shmem_team_destroy(team);
    CASE("private-context") {
        if (shmem_my_pe() == 1) shmem_team_create_ctx(team, SHMEM_CTX_PRIVATE, &ctx);
        shmem_team_destroy(team);
    }
    CASE("dead-context") {
        shmem_team_create_ctx(team, 0, &ctx);
        shmem_team_destroy(team);
        CHECK(shmem_ctx_get_team(ctx, &team) != 0 && team == SHMEM_TEAM_INVALID);
        shmem_ctx_long_p(ctx, cell, 1, 0);
    }
    CASE("not-symmetric") shmem_long_p(&local, 1, 0);
    CASE("constant") shmem_long_atomic_inc((long *)&constant, 0);
    CASE("past-the-end") shmem_long_iput(cell, pair, 2, 1, 2, 0);
    CASE("stride") shmem_long_iget(pair, cell, -1, 1, 2, 0);
    CASE("misaligned") shmem_int_atomic_inc((int *)((char *)cell + 1), 0);
    CASE("comparison") shmem_long_wait_until(cell, 6, 1);
    CASE("private-wait") shmem_long_wait_until(&local, SHMEM_CMP_EQ, 1);
    CASE("signal") shmem_long_put_signal(cell, cell, 1, (uint64_t *)&global, 1, 7, 0);
    CASE("unheld-lock") shmem_clear_lock(&global);
    CASE("outside-the-set") shmem_barrier(1, 0, 1, &global);
    CASE("oversized-set") shmem_barrier(0, 1, 2, &global);
    CASE("no-such-pe") shmem_long_g(cell, -1);
    CASE("free-twice") shmem_free(cell), shmem_free(cell);
    CASE("triplets") {
        int status = shmem_team_split_strided(team, shmem_my_pe(), 1, 1, NULL, 0, &team);
        shmem_barrier_all();
        return status != 0 && team == SHMEM_TEAM_INVALID;
    }
    CASE("global-exit") {
        start_reader();
        atexit(shmem_finalize);
        printf("unflushed from PE %d. ", shmem_my_pe());
        shmem_barrier_all();
        if (shmem_my_pe() == 1) shmem_global_exit(9);
        shmem_team_sync(team);
    }
    CASE("exit-handler") if (shmem_my_pe() == 1) atexit(tidy_up), shmem_global_exit(7);
    CASE("endless-handler") if (shmem_my_pe() == 1) atexit(never_return), rocshmem_global_exit(7);
    shmem_finalize();
}

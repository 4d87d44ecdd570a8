/* Makes the mistake that its argument names, or ends the job. It never finishes by itself. */
#include <shmem.h>
#include <string.h>

#include "check.h"

#define CASE(name) if (argc == 2 && strcmp(argv[1], name) == 0)

static long global;

int main(int argc, char **argv) {
    CASE("before-init") shmem_barrier_all();
    shmem_init();
    long *cell = shmem_malloc(sizeof *cell);
    shmem_team_t team;
    shmem_ctx_t ctx;
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, shmem_n_pes(), NULL, 0, &team) == 0);

    CASE("destroy-twice") shmem_team_destroy(team), shmem_team_destroy(team);
    CASE("private-context") {
        if (shmem_my_pe() == 1) shmem_team_create_ctx(team, SHMEM_CTX_PRIVATE, &ctx);
        shmem_team_destroy(team);
    }
    CASE("dead-context") {
        shmem_team_create_ctx(team, 0, &ctx);
        shmem_team_destroy(team);
        shmem_ctx_long_p(ctx, cell, 1, 0);
    }
    CASE("not-symmetric") shmem_long_p(&global, 1, 0);
    CASE("no-such-pe") shmem_long_g(cell, -1);
    CASE("free-twice") shmem_free(cell), shmem_free(cell);
    CASE("triplets") {
        int status = shmem_team_split_strided(team, shmem_my_pe(), 1, 1, NULL, 0, &team);
        shmem_barrier_all();
        return status != 0 && team == SHMEM_TEAM_INVALID;
    }
    CASE("global-exit") {
        atexit(shmem_finalize);
        printf("unflushed from PE %d. ", shmem_my_pe());
        shmem_barrier_all();
        if (shmem_my_pe() == 1) shmem_global_exit(9);
        shmem_team_sync(team);
    }
    shmem_finalize();
}

/* Teams and contexts. */
#include <limits.h>

#include "families.h"

static void queries(void) {
    CHECK(shmem_team_my_pe(WORLD) == me && shmem_team_n_pes(WORLD) == pes);
    CHECK(shmem_team_my_pe(INVALID) == -1 && shmem_team_n_pes(INVALID) == -1);
    CHECK(shmem_team_my_pe(reversed) == pes - 1 - me);
    CHECK(shmem_team_translate_pe(reversed, 0, WORLD) == pes - 1);
    CHECK(shmem_team_translate_pe(reversed, -1, WORLD) == -1);
    CHECK(shmem_team_translate_pe(reversed, pes, WORLD) == -1);
    CHECK(shmem_team_translate_pe(WORLD, 0, INVALID) == -1);
    CHECK(shmem_team_sync(reversed) == 0 && shmem_sync(INVALID) != 0);
    shmem_team_destroy(INVALID);
    shmem_team_destroy(WORLD);
    shmem_team_destroy(SHMEM_TEAM_SHARED);
}

static int contexts_of(shmem_team_t team) {
    shmem_team_config_t config = {-9};
    CHECK(shmem_team_get_config(team, 0, &config) == 0 && config.num_contexts == -9);
    CHECK(shmem_team_get_config(team, SHMEM_TEAM_NUM_CONTEXTS, &config) == 0);
    return config.num_contexts;
}

static void splits(void) {
    shmem_team_config_t three = {3}, negative = {-1};
    shmem_team_t team = WORLD, row, column;
    CHECK(shmem_team_split_strided(WORLD, 0, 2, (pes + 1) / 2, &three, 1, &team) == 0);
    CHECK(me % 2 ? team == INVALID : shmem_team_my_pe(team) == me / 2 && contexts_of(team) == 3);
    shmem_team_destroy(team);
    CHECK(shmem_team_get_config(INVALID, 0, &three) != 0);
    CHECK(shmem_team_get_config(WORLD, 2, &three) != 0);

    CHECK(shmem_team_split_2d(WORLD, 3, &three, 0, &row, &three, 1, &column) == 0);
    CHECK(shmem_team_my_pe(row) == me % 3 && shmem_team_my_pe(column) == me / 3);
    CHECK(contexts_of(row) == 0 && contexts_of(column) == 3);
    CHECK(shmem_team_split_2d(WORLD, INT_MAX, NULL, 0, &row, NULL, 0, &column) == 0);
    CHECK(shmem_team_n_pes(row) == pes && shmem_team_n_pes(column) == 1);

    /* What only the last PE gets wrong fails on all of them. */
    int odd = me == pes - 1;
#define REFUSED(...) \
    CHECK((team = WORLD, shmem_team_split_strided(__VA_ARGS__, &team) == -30) && team == INVALID)
    REFUSED(INVALID, 0, 1, 1, NULL, 0);
    REFUSED(WORLD, 0, 1, pes + 1, NULL, 0);
    REFUSED(WORLD, 0, INT_MIN, INT_MAX, NULL, 0);
    REFUSED(WORLD, odd ? -1 : 0, 1, 1, NULL, 0);
    REFUSED(WORLD, 0, 1, odd ? -1 : 1, NULL, 0);
    REFUSED(WORLD, 0, 1, 1, odd ? NULL : &three, 1);
    REFUSED(WORLD, 0, 1, 1, &three, odd ? 3 : 1);
    REFUSED(WORLD, 0, 1, 1, odd ? &negative : &three, 1);
    CHECK(shmem_team_split_strided(WORLD, 0, 1, 1, NULL, 0, odd ? NULL : &team) != 0);
    CHECK(shmem_team_split_2d(WORLD, odd ? -1 : 1, NULL, 0, &row, NULL, 0, &column) != 0);
    CHECK(row == INVALID && column == INVALID);
}

static void contexts(void) {
    shmem_team_t team;
    shmem_ctx_t ctx;
    CHECK(shmem_ctx_get_team(SHMEM_CTX_DEFAULT, &team) == 0 && team == WORLD);
    CHECK(shmem_ctx_get_team(backwards, &team) == 0 && team == reversed);
    CHECK(shmem_ctx_get_team(SHMEM_CTX_INVALID, &team) != 0 && team == INVALID);
    CHECK(shmem_ctx_create(SHMEM_CTX_PRIVATE | SHMEM_CTX_NOSTORE, &ctx) == 0);
    CHECK(shmem_ctx_get_team(ctx, &team) == 0 && team == WORLD);
    shmem_ctx_destroy(ctx);
    CHECK(shmem_team_create_ctx(reversed, SHMEM_CTX_SERIALIZED, &ctx) == 0);
    shmem_ctx_session_start(ctx, SHMEM_CTX_SESSION_BATCH, &(shmem_ctx_session_config_t){9},
                            SHMEM_CTX_SESSION_TOTAL_OPS);
    shmem_ctx_session_stop(ctx);
    shmem_ctx_destroy(ctx);
    CHECK(shmem_team_create_ctx(INVALID, 0, &ctx) != 0 && ctx == SHMEM_CTX_INVALID);
    CHECK(shmem_ctx_create(64, &ctx) != 0 && ctx == SHMEM_CTX_INVALID);
    shmem_ctx_quiet(ctx);
    shmem_ctx_destroy(ctx);
}

void test_teams(void) {
    queries();
    splits();
    contexts();
}

// Team code as it is written for rocSHMEM.
#include <rocshmem/rocshmem.hpp>

#include "check.h"

using namespace rocshmem;

int main() {
    rocshmem::rocshmem_init();
    const int me = rocshmem_my_pe(), pes = rocshmem_n_pes();
    rocshmem::rocshmem_team_t last = rocshmem::ROCSHMEM_TEAM_INVALID, row, column;
    rocshmem_team_config_t config = {2};

    CHECK(rocshmem_team_split_strided(ROCSHMEM_TEAM_WORLD, pes - 1, 1, 1, &config,
                                      ROCSHMEM_TEAM_NUM_CONTEXTS, &last) == ROCSHMEM_SUCCESS);
    CHECK((last != ROCSHMEM_TEAM_INVALID) == (me == pes - 1));
    CHECK(rocshmem_team_translate_pe(last, 0, ROCSHMEM_TEAM_WORLD) == (me == pes - 1 ? me : -1));
    CHECK(rocshmem_team_split_2d(rocshmem::ROCSHMEM_TEAM_WORLD, 2, nullptr, 0, &row, nullptr,
                                 rocshmem::ROCSHMEM_TEAM_DEFAULT_CONFIGS, &column) == 0);
    CHECK(rocshmem_team_my_pe(row) == me % 2 && rocshmem_team_n_pes(column) == (pes + 1 - me % 2) / 2);
    rocshmem_team_t teams[] = {last, row, column, ROCSHMEM_TEAM_SHARED};
    for (rocshmem_team_t team : teams) {
        rocshmem_team_sync(team);
        rocshmem_team_destroy(team);
    }

    int *cell = static_cast<int *>(rocshmem_malloc(sizeof(int)));
    shmem_int_p(cell, me, pes - 1 - me);
    rocshmem_quiet();
    rocshmem_sync_all();
    CHECK(*cell == pes - 1 - me);
    rocshmem_barrier_all();
    rocshmem_free(cell);
    rocshmem_finalize();
}

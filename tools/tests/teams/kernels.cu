#include "uvm_team.cuh"

// Stores the rank and the size of each team in `seen`, and counts a visit.
extern "C" __global__ void describe(shmem_team_t team, int *seen, int *visits) {
    const shmem_team_t teams[] = {SHMEM_TEAM_WORLD, SHMEM_TEAM_SHARED, SHMEM_TEAM_INVALID, team};
    for (shmem_team_t each : teams) {
        *seen++ = shmem_team_my_pe(each);
        *seen++ = rocshmem_team_n_pes(each);
    }
    *visits += 1;
}

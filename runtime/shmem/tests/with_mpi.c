/* A program that uses MPI itself, before, during and after its use of teams. */
#include <mpi.h>
#include <shmem.h>

#include "check.h"

int main(void) {
    int provided, rank, ours, theirs;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    shmem_init();
    CHECK(shmem_my_pe() == rank && shmem_int_sum_reduce(SHMEM_TEAM_WORLD, &ours, &rank, 1) == 0);
    MPI_Allreduce(&rank, &theirs, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    CHECK(ours == theirs);
    shmem_finalize();
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
}

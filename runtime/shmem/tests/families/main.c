/* Calls the routines of today's OpenSHMEM. Its argument is the number of PEs. */
#include "families.h"

int me, pes, next, previous;
shmem_team_t reversed = INVALID;
shmem_ctx_t backwards = SHMEM_CTX_INVALID;

static int is_initialized(void) {
    int answer = -1;
    shmem_query_initialized(&answer);
    return answer;
}

static void test_queries(void) {
    int major, minor, provided;
    char name[SHMEM_MAX_NAME_LEN];
    shmem_info_get_version(&major, &minor);
    CHECK(major == SHMEM_MAJOR_VERSION && minor == SHMEM_MINOR_VERSION);
    shmem_info_get_name(name);
    CHECK(strcmp(name, SHMEM_VENDOR_STRING) == 0);
    shmem_query_thread(&provided);
    CHECK(provided == SHMEM_THREAD_MULTIPLE);
    CHECK(shmem_pe_accessible(next) && !shmem_pe_accessible(pes) && !shmem_pe_accessible(-1));
    shmem_pcontrol(1, "ignored", 2.0);
}

int main(int argc, char **argv) {
    int provided;
    CHECK(shmem_my_pe() == -1 && SHMEM_TEAM_SHARED == INVALID && !is_initialized());
    shmem_init();
    CHECK(shmem_init_thread(SHMEM_THREAD_SINGLE, &provided) == 0);
    CHECK(provided == SHMEM_THREAD_MULTIPLE);
    shmem_finalize();
    CHECK(is_initialized() == 1);

    me = shmem_my_pe(), pes = shmem_n_pes(), next = (me + 1) % pes, previous = (me + pes - 1) % pes;
    CHECK(argc == 2 && pes == atoi(argv[1]));
    CHECK(shmem_team_split_strided(WORLD, pes - 1, -1, pes, NULL, 0, &reversed) == 0);
    CHECK(shmem_team_create_ctx(reversed, 0, &backwards) == 0);
    test_queries();
    test_teams();
    test_heap();
    test_rma();
    test_atomics();
    test_waiting();
    test_locks();
    test_collectives();
    shmem_finalize();
    CHECK(shmem_my_pe() == me && !is_initialized());
}

/* The symmetric heap, and pointers to other PEs' memory. */
#include "families.h"

static void pointers(void) {
    static int global;
    int local = 0, *allocated = shmem_malloc_with_hints(sizeof(int), SHMEM_MALLOC_ATOMICS_REMOTE);
    *allocated = global = me;
    shmem_barrier_all();
    int shares = shmem_team_translate_pe(WORLD, next, SHMEM_TEAM_SHARED) >= 0 || next == me;
    const char *ipc = getenv("UVM_IPC");
    CHECK((SHMEM_TEAM_SHARED == INVALID) == (ipc && *ipc == '0'));
    for (int i = 0; i < 2; i++) {
        const int *mine = i ? &global : allocated, *theirs = shmem_ptr(mine, next);
        CHECK(shares ? theirs && *theirs == next : !theirs);
        CHECK(shmem_team_ptr(reversed, mine, pes - 1 - next) == theirs);
        CHECK(shmem_ptr(mine, me) == mine && !shmem_ptr(mine, -1) && !shmem_ptr(mine, pes));
        CHECK(!shmem_team_ptr(INVALID, mine, 0) && !shmem_team_ptr(reversed, mine, pes));
        CHECK(shmem_addr_accessible(mine, next) && !shmem_addr_accessible(mine, -1));
    }
    CHECK(!shmem_ptr(&local, me) && !shmem_addr_accessible(&local, me));
    shmem_free(allocated);
    CHECK(!shmem_addr_accessible(allocated, next));
}

static void alignment(void) {
    for (size_t alignment = 8; alignment <= 1 << 24; alignment *= 8) {
        char *before = shmem_malloc(1), *aligned = shmem_align(alignment, 3);
        CHECK(aligned && (uintptr_t)aligned % alignment == 0 && !shmem_char_g(aligned + 2, next));
        shmem_free(aligned);
        shmem_free(before);
    }
    CHECK(!shmem_align(me == 0 ? 24 : 32, 8) && !shmem_align(0, 8));
    CHECK(!shmem_align((size_t)1 << 62, 8) && !shmem_align(64, 0));
}

static void reallocation(void) {
    enum { MANY = 100000 };
    int *cells = shmem_realloc(NULL, sizeof(int)), *first = cells;
    shmem_int_p(cells, me + 1, next);
    cells = shmem_realloc(cells, MANY * sizeof(int));
    CHECK(cells && cells[0] == previous + 1 && shmem_int_g(cells + MANY - 1, next) == 0);
    CHECK(cells == first);

    /* With something behind it, it has to move. */
    void *behind = shmem_malloc(1);
    shmem_int_p(cells + MANY - 1, me + 1, next);
    cells = shmem_realloc(cells, 2 * MANY * sizeof(int));
    CHECK(cells && cells != first && cells[0] == previous + 1 && cells[MANY - 1] == previous + 1);
    CHECK(!shmem_realloc(cells, SIZE_MAX) && !shmem_realloc(cells, (size_t)1 << 41));
    CHECK(shmem_int_g(cells + MANY - 1, next) == me + 1);

    cells = shmem_realloc(cells, sizeof(int));
    CHECK(cells[0] == previous + 1 && !shmem_addr_accessible(cells + 1, me));
    CHECK(!shmem_realloc(cells, 0) && !shmem_addr_accessible(cells, me));
    shmem_free(behind);
}

void test_heap(void) {
    CHECK(shmem_malloc(0) == NULL && shmem_calloc(SIZE_MAX, 2) == NULL);
    shmem_free(NULL);
    pointers();
    alignment();
    reallocation();
}

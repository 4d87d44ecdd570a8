/* Being a guest: the end of the program's threads, a replaced mremap, and freed pointers. */
#include "check.h"

#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

/* As UCX has it. uvm may grow a mapping this way, and must not move pages. */
long syscall(long number, ...);
void *mremap(void *from, size_t old, size_t new, int flags) {
    enum { MAY_MOVE = 1 };
    CHECK(flags == MAY_MOVE);
    return (void *)syscall(SYS_mremap, from, old, new, flags);
}

static void migrate(uvm_runtime_t rt) {
    uvm_stream_t stream = new_stream(rt);
    uint64_t *words = numbered(rt, 1);
    OK(uvm_launch(increment, words, groups(1), NULL, stream, NULL));
    OK(uvm_stream_synchronize(stream));
    CHECK(is_numbered(words, 1, 1));
}

static void *outlive_main(void *rt) {
    sleep(1);
    migrate(rt);
    puts("outlived");
    return NULL;
}

static void a_process_ends_with_its_own_last_thread(void) {
    int ends[2], status;
    char said[16] = "";
    CHECK(pipe(ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        pthread_t thread;
        dup2(ends[1], 1);
        CHECK(pthread_create(&thread, NULL, outlive_main, exact_runtime(1)) == 0);
        pthread_exit(NULL);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK(read(ends[0], said, sizeof said - 1) > 0 && strcmp(said, "outlived\n") == 0);
}

static void freed_pointers_are_refused(uvm_runtime_t rt) {
    void *freed[2], *neighbour;
    uvm_stream_t stream = new_stream(rt);
    uvm_buffer_t buffer;
    OK(uvm_alloc(rt, 64, &freed[0]));
    OK(uvm_malloc(rt, 64, &freed[1]));
    OK(uvm_malloc(rt, 64, &neighbour));
    for (int i = 0; i < 2; i++) {
        const char *why = "not in a live allocation";
        OK(uvm_free(rt, freed[i]));
        FAILS(uvm_read(0, freed[i], 8, NULL), UVM_ERROR_IO, why);
        FAILS(uvm_fwrite(freed[i], 1, 8, stdout, NULL), UVM_ERROR_IO, why);
        FAILS(uvm_alloc(rt, 1, freed[i]), UVM_ERROR_INVALID_VALUE, why);
        FAILS(uvm_set_name(rt, neighbour, freed[i]), UVM_ERROR_INVALID_VALUE, why);
        FAILS(uvm_fill(neighbour, 8, freed[i], 8, stream), UVM_ERROR_INVALID_VALUE, why);
        FAILS(uvm_launch(increment, freed[i], groups(1), NULL, stream, NULL), UVM_ERROR_INVALID_VALUE, why);
        FAILS(uvm_launch(increment, NULL, groups(1), freed[i], stream, NULL), UVM_ERROR_INVALID_VALUE, why);
        FAILS(uvm_buffer_create(rt, UVM_BUFFER_COPY_HOST_POINTER, 8, freed[i], &buffer), -37, why);
    }
}

int main(void) {
    a_process_ends_with_its_own_last_thread();
    uvm_setting_t settings[] = {
        {UVM_SETTING_THREAD_DEVICE, CHUNK}, {UVM_SETTING_MOVER, UVM_MOVER_MREMAP}};
    uvm_runtime_t rt;
    OK(uvm_runtime_create(settings, COUNT(settings), &rt));
    migrate(rt);
    freed_pointers_are_refused(rt);
}

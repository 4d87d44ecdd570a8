/* A plug-in that uses a runtime while the loader runs its constructor, and so holds its lock. */
#include "../check.h"

__attribute__((constructor)) static void start(void) {
    uvm_runtime_t rt = exact_runtime(1);
    uvm_stream_t stream = new_stream(rt);
    uint64_t *words = numbered(rt, 2);
    OK(uvm_launch(increment, words, groups(2), NULL, stream, NULL));
    OK(uvm_stream_synchronize(stream));
    CHECK(is_numbered(words, 2, 1));
    OK(uvm_stream_destroy(stream));
    OK(uvm_runtime_destroy(rt));
}

// The header as C++ uses it: an allocator, lambdas, threads and static destructors.
// Given an argument, it throws from a kernel.
#include <algorithm>
#include <atomic>
#include <memory>
#include <numeric>
#include <thread>
#include <vector>

#include "check.h"

namespace {

struct Session {
    uvm_runtime_t rt = exact_runtime(4);

    // This runs after the main thread's own storage has gone.
    ~Session() {
        OK(uvm_runtime_destroy(rt));
        FAILS(uvm_runtime_destroy(rt), UVM_ERROR_INVALID_VALUE, "");
    }
} session;

template <class T> struct Managed {
    using value_type = T;

    T *allocate(size_t count) {
        void *start;
        OK(uvm_alloc(session.rt, count * sizeof(T), &start));
        return static_cast<T *>(start);
    }
    void deallocate(T *start, size_t) { OK(uvm_free(session.rt, start)); }
    bool operator==(Managed) const { return true; }
    bool operator!=(Managed) const { return false; }
};

using Stream = std::unique_ptr<uvm_stream_s, decltype(&uvm_stream_destroy)>;

const Stream lasting(new_stream(session.rt), uvm_stream_destroy);
std::vector<uint64_t, Managed<uint64_t>> global(WORDS);

template <class Body> void run(uvm_stream_t stream, size_t count, Body body) {
    auto kernel = [](const uvm_group_t *group, void *body) {
        (*static_cast<Body *>(body))(*group);
    };
    OK(uvm_launch(kernel, &body, {count, 1, 1}, nullptr, stream, nullptr));
    OK(uvm_stream_synchronize(stream));
}

void a_search_in_a_vector_ends_early() {
    std::iota(global.begin(), global.end(), 0);
    std::atomic<size_t> found(0);
    uvm_range_t range = {global.data(), CHUNK, UVM_ACCESS_READ};
    OK(uvm_prefetch(range.start, range.bytes, {UVM_LOCATION_DEVICE, 0}, lasting.get()));
    run(lasting.get(), WORDS / 512, [&](const uvm_group_t &group) {
        auto first = global.begin() + group.index * 512, at = std::find(first, first + 512, 4321);
        if (at != first + 512) {
            found = at - global.begin();
            OK(uvm_group_terminate(&group, UVM_TERMINATE_SUCCESS));
        }
    });
    CHECK(found == 4321);
    LAYOUT(session.rt, global.data(), "0");
}

void threads_share_a_runtime() {
    std::vector<std::thread> threads;
    for (int t = 0; t < 4; t++) {
        threads.emplace_back([] {
            Stream stream(new_stream(session.rt), uvm_stream_destroy);
            std::vector<uint64_t, Managed<uint64_t>> words(2 * WORDS);
            std::iota(words.begin(), words.end(), 0);
            for (uint64_t round = 1; round <= 5; round++) {
                run(stream.get(), 2, [&](const uvm_group_t &g) { increment(&g, words.data()); });
                CHECK(is_numbered(words.data(), 2, round));
            }
        });
    }
    for (auto &thread : threads)
        thread.join();
}

} // namespace

int main(int argc, char **) {
    if (argc > 1)
        run(lasting.get(), 1, [](const uvm_group_t &) { throw 1; });
    FAILS(uvm_free(session.rt, &session), UVM_ERROR_INVALID_VALUE, "not the start");
    a_search_in_a_vector_ends_early();
    threads_share_a_runtime();
}

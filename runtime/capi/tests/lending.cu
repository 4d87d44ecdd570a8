// Lending to the program's own CUDA stream, in a file that includes both headers.
#include <cuda_runtime.h>
#include <uvm.h>
#include <uvm_device.cuh>

#include "check.h"

__global__ void add_when_open(uint64_t *words, const volatile int *open) {
    while (!*open) {
    }
    words[blockIdx.x * blockDim.x + threadIdx.x]++;
}

int main() {
    uvm_setting_t settings[] = {{UVM_SETTING_CUDA_DEVICE, 0}, {UVM_SETTING_CAPACITY, 64 * CHUNK}};
    uvm_runtime_t rt;
    uvm_buffer_t buffer;
    cudaStream_t own;
    int *open;
    OK(uvm_runtime_create(settings, COUNT(settings), &rt));
    OK(uvm_buffer_create(rt, UVM_BUFFER_FORCE_HOST, sizeof *open, nullptr, &buffer));
    OK(uvm_buffer_pointer(buffer, (void **)&open));
    CHECK(cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking) == cudaSuccess);

    uint64_t *words = numbered(rt, 2);
    uvm_range_t range = {words, 2 * CHUNK, UVM_ACCESS_WRITE};
    uvm_loan_t loan;
    uvm_event_t ended;
    OK(uvm_lend(rt, 0, &range, 1, &loan));
    add_when_open<<<2 * WORDS / 256, 256, 0, own>>>(words, open);
    OK(uvm_loan_end_after(loan, own, &ended));
    CHECK(event_query(ended, UVM_EVENT_STATUS) == UVM_COMMAND_RUNNING);
    LAYOUT(rt, words, "00");
    open_gate(open);
    CHECK(is_numbered(words, 2, 1)); // The touch waits for the kernel.
    OK(uvm_event_wait(ended));

    // Both calls may put their handles in the very range that is lent.
    uvm_loan_t *inside = (uvm_loan_t *)words;
    OK(uvm_lend(rt, 0, &range, 1, inside));
    CHECK(cudaMemcpy(&loan, inside, sizeof loan, cudaMemcpyDeviceToHost) == cudaSuccess);
    OK(uvm_loan_end_after(loan, nullptr, (uvm_event_t *)&words[1]));
    OK(uvm_event_wait(*(uvm_event_t *)&words[1]));
}

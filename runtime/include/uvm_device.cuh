// Controlled termination for CUDA kernels that uvm launches.
//
// The kernel takes a `uvm_control *` parameter, which the launch fills in:
//
//   extern "C" __global__ void find(const int *values, int *found, uvm_control *control) {
//       if (!uvm_group_begin(control)) return;
//       int i = blockIdx.x * blockDim.x + threadIdx.x;
//       if (values[i] == 42) {
//           *found = i;
//           uvm_terminate(control, UVM_TERMINATE_SUCCESS);
//       }
//   }
//
// This header includes nothing, so it works with NVRTC as well as with nvcc.

#ifndef UVM_DEVICE_CUH
#define UVM_DEVICE_CUH

// The kernel has its answer. Its event completes.
#define UVM_TERMINATE_SUCCESS 0
// The kernel found something wrong. Its event fails. Failure wins over success.
#define UVM_TERMINATE_FAILURE 1

// Private to uvm. Later versions only add to the end.
struct uvm_control {
    unsigned int terminated;  // bit 0: success; bit 1: failure
    unsigned int cancelled;   // written by the host
    unsigned long long groups;
};

// Whether the kernel has been terminated or cancelled. A long-running block should ask now and then.
__device__ inline bool uvm_should_stop(const uvm_control *control) {
    return *reinterpret_cast<const volatile unsigned long long *>(control) != 0;
}

// Whether this block may run; if not, it must return. Every thread of the block calls this first,
// and all get the same answer.
__device__ inline bool uvm_group_begin(uvm_control *control) {
    const bool first = (threadIdx.x | threadIdx.y | threadIdx.z) == 0;
    const bool runs = first && !uvm_should_stop(control);
    if (runs) atomicAdd(&control->groups, 1ULL);
    return __syncthreads_or(runs);
}

// Ends the whole kernel: no further block starts, and running ones stop at their next check.
// It returns, and the thread should then return too.
__device__ inline void uvm_terminate(uvm_control *control, unsigned int how) {
    atomicOr(&control->terminated, how == UVM_TERMINATE_SUCCESS ? 1U : 2U);
}

#endif

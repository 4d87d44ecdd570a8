// Uses about 1 GiB of managed memory with Thrust, cuBLAS, several streams, a linked list and files,
// and checks its own results. It runs only under `uvm exec --device-memory 512M`.

#include <cublas_v2.h>
#include <dlfcn.h>
#include <thrust/device_ptr.h>
#include <thrust/execution_policy.h>
#include <thrust/reduce.h>
#include <thrust/sort.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#define CHECK(condition) \
    if (!(condition)) printf("line %d: %s\n", __LINE__, #condition), exit(1)
#define OK(call) CHECK((call) == 0)

// NVIDIA's own managed memory must never be asked for, so this looks for uvm in two ways.
static void require_uvm() {
    void *found = nullptr, *version = dlsym(RTLD_DEFAULT, "uvm_exec_version");
    size_t left, total;
    Dl_info uvm, allocator;
    OK(cudaMemGetInfo(&left, &total));
    OK(cudaGetDriverEntryPointByVersion("cuMemAllocManaged", &found, 12000, 0, nullptr));
    CHECK(total == 512 << 20 && version && dladdr(version, &uvm) && dladdr(found, &allocator));
    CHECK(uvm.dli_fbase == allocator.dli_fbase);
}

template <typename T> static T *managed(size_t count) {
    T *start;
    OK(cudaMallocManaged(&start, count * sizeof(T)));
    return start;
}

struct Node {
    long value;
    Node *next;
};

__global__ void walk(const Node *node, long *total) {
    for (*total = 0; node; node = node->next) *total += node->value;
}

__global__ void add(float *values, float amount) {
    values[blockIdx.x * blockDim.x + threadIdx.x] += amount;
}

static void linked_list() {
    Node *head = nullptr;
    for (long value = 1; value <= 20000; value++) head = new (managed<Node>(1)) Node{value, head};
    long *total = managed<long>(1);
    walk<<<1, 1>>>(head, total);
    OK(cudaDeviceSynchronize());
    CHECK(*total == 20000L * 20001 / 2);
}

static void streams() {
    const size_t count = 48 << 20;
    float *parts[4];
    cudaStream_t queues[4];
    for (int i = 0; i < 4; i++) {
        OK(cudaStreamCreate(&queues[i]));
        OK(cudaMemsetAsync(parts[i] = managed<float>(count), 0, count * 4, queues[i]));
    }
    for (int round = 1; round <= 3; round++) {
        for (int i = 0; i < 4; i++) add<<<count / 256, 256, 0, queues[i]>>>(parts[i], i);
        OK(cudaDeviceSynchronize());
        for (int i = 0; i < 4; i++) CHECK(parts[i][0] == round * i && parts[i][count - 1] == round * i);
    }
    std::vector<float> copy(count);
    OK(cudaMemcpyAsync(parts[0], parts[3], count * 4, cudaMemcpyDefault, queues[0]));
    OK(cudaMemcpy(copy.data(), parts[0], count * 4, cudaMemcpyDeviceToHost));
    for (float value : copy) CHECK(value == 9);

    FILE *file = tmpfile();
    CHECK(fwrite(parts[1], 4, count, file) == count);
    rewind(file);
    CHECK(fread(parts[2], 4, count, file) == count && parts[2][count / 2] == 3);
}

static void sorting() {
    const size_t count = 32 << 20;
    unsigned *keys = managed<unsigned>(count);
    for (size_t i = 0; i < count; i++) keys[i] = i * 2654435761u % count;
    thrust::sort(thrust::device, keys, keys + count);
    CHECK(thrust::reduce(thrust::device, keys, keys + count, 0UL) == count * (count - 1) / 2);
    for (size_t i = 0; i < count; i++) CHECK(keys[i] == i);
    OK(cudaFree(keys));
}

static void product() {
    const int n = 2048;
    const float one = 1, zero = 0;
    float *a = managed<float>(n * n), *b = managed<float>(n * n), *c = managed<float>(n * n);
    for (int i = 0; i < n * n; i++) a[i] = i % n % 5, b[i] = i / n % 3;
    cudaPointerAttributes attributes;
    OK(cudaPointerGetAttributes(&attributes, a + 1));
    CHECK(attributes.type == cudaMemoryTypeManaged && attributes.hostPointer == a + 1);
    cublasHandle_t blas;
    OK(cublasCreate(&blas));
    OK(cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, n, n, n, &one, a, n, b, n, &zero, c, n));
    OK(cudaDeviceSynchronize());
    for (int i = 0; i < n * n; i++) CHECK(c[i] == n * (i % n % 5) * (i / n % 3));
    OK(cublasDestroy(blas));
}

int main() {
    require_uvm();
    linked_list();
    streams();
    sorting();
    product();
    OK(cudaDeviceReset());
    puts("right");
}

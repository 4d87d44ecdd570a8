// Solves Poisson's equation on a square grid by conjugate gradients, with cuBLAS and one kernel.
//
//   nvcc -O2 -arch=native conjugate_gradient.cu -lcublas $(pkg-config --cflags --libs uvm)
//   ./a.out [SIDE]
//
// The host builds the system and checks the answer through the pointers that the GPU uses. The
// program copies nothing between them, and its CUDA code knows nothing of uvm.

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <iterator>

#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <uvm.h>

#define CHECK(call) check((call), #call)

[[noreturn]] static void die(const char *what, const char *why) {
    std::fprintf(stderr, "%s: %s\n", what, why);
    std::exit(1);
}

static void check(uvm_status_t status, const char *call) {
    if (status != UVM_SUCCESS) die(call, uvm_last_error());
}

static void check(cudaError_t status, const char *call) {
    if (status != cudaSuccess) die(call, cudaGetErrorString(status));
}

static void check(cublasStatus_t status, const char *call) {
    if (status != CUBLAS_STATUS_SUCCESS) die(call, cublasGetStatusString(status));
}

// A sparse matrix in compressed rows.
struct Matrix {
    int rows, *starts, *columns;
    double *values;

    __host__ __device__ double row_times(int row, const double *x) const {
        double sum = 0;
        for (int k = starts[row]; k < starts[row + 1]; k++) sum += values[k] * x[columns[k]];
        return sum;
    }
};

__global__ void multiply(Matrix a, const double *x, double *product) {
    int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row < a.rows) product[row] = a.row_times(row, x);
}

// Solves a x = b, given x = 0, and returns the number of steps. `work` has room for three vectors.
static int solve(Matrix a, const double *b, double *x, double *work, cudaStream_t stream) {
    const int n = a.rows;
    const double one = 1;
    double *residual = work, *direction = work + n, *product = work + 2 * n, norm;
    cublasHandle_t blas;
    CHECK(cublasCreate(&blas));
    CHECK(cublasSetStream(blas, stream));
    CHECK(cublasDcopy(blas, n, b, 1, residual, 1));
    CHECK(cublasDcopy(blas, n, b, 1, direction, 1));
    CHECK(cublasDdot(blas, n, residual, 1, residual, 1, &norm));

    int steps = 0;
    for (const double goal = 1e-22 * norm; norm > goal && steps < n; steps++) {
        multiply<<<(n + 255) / 256, 256, 0, stream>>>(a, direction, product);
        CHECK(cudaGetLastError());
        double curvature, previous = norm;
        CHECK(cublasDdot(blas, n, direction, 1, product, 1, &curvature));
        const double forward = norm / curvature, back = -forward;
        CHECK(cublasDaxpy(blas, n, &forward, direction, 1, x, 1));
        CHECK(cublasDaxpy(blas, n, &back, product, 1, residual, 1));
        CHECK(cublasDdot(blas, n, residual, 1, residual, 1, &norm));
        const double kept = norm / previous;
        CHECK(cublasDscal(blas, n, &kept, direction, 1));
        CHECK(cublasDaxpy(blas, n, &one, residual, 1, direction, 1));
    }
    CHECK(cublasDestroy(blas));
    return steps;
}

// The five-point Laplacian.
static void fill(Matrix a, int side) {
    int k = 0;
    for (int row = 0; row < a.rows; row++) {
        auto put = [&](bool inside, int column, double value) {
            if (inside) a.columns[k] = column, a.values[k++] = value;
        };
        put(row >= side, row - side, -1);
        put(row % side > 0, row - 1, -1);
        put(true, row, 4);
        put(row % side < side - 1, row + 1, -1);
        put(row + side < a.rows, row + side, -1);
        a.starts[row + 1] = k;
    }
}

template <class T>
static uvm_range_t allocate(uvm_runtime_t rt, T **array, size_t count, uint32_t access) {
    CHECK(uvm_alloc(rt, count * sizeof(T), (void **)array));
    return {*array, count * sizeof(T), access};
}

int main(int argc, char **argv) {
    const int side = argc > 1 ? std::atoi(argv[1]) : 1024;
    if (side < 1 || side > 16384) die("SIDE", "it must be a number from 1 to 16384");
    const size_t n = size_t(side) * side;

    uvm_runtime_t rt;
    const uvm_setting_t gpu = {UVM_SETTING_CUDA_DEVICE, 0};
    CHECK(uvm_runtime_create(&gpu, 1, &rt));

    Matrix a = {int(n), nullptr, nullptr, nullptr};
    double *b, *x, *work;
    const uvm_range_t ranges[] = {
        allocate(rt, &a.starts, n + 1, UVM_ACCESS_READ),
        allocate(rt, &a.columns, 5 * n, UVM_ACCESS_READ),
        allocate(rt, &a.values, 5 * n, UVM_ACCESS_READ),
        allocate(rt, &b, n, UVM_ACCESS_READ),
        allocate(rt, &x, n, UVM_ACCESS_WRITE),
        allocate(rt, &work, 3 * n, UVM_ACCESS_WRITE),
    };
    fill(a, side);
    for (size_t i = 0; i < n; i++) b[i] = std::sin(0.001 * i) + 1;

    // The host keeps its copy of what the GPU only reads, so the check below brings back only x.
    for (const uvm_range_t &range : ranges)
        if (range.access == UVM_ACCESS_READ)
            CHECK(uvm_advise(rt, range.start, range.bytes, UVM_ADVICE_READ_MOSTLY, {}));

    cudaStream_t stream;
    uvm_loan_t loan;
    CHECK(cudaStreamCreate(&stream));
    CHECK(uvm_lend(rt, 0, ranges, std::size(ranges), &loan));
    const int steps = solve(a, b, x, work, stream);
    CHECK(uvm_loan_end_after(loan, stream, nullptr));

    // The first touch of x waits for the stream.
    double wrong = 0, whole = 0;
    for (int row = 0; row < a.rows; row++) {
        wrong = std::hypot(wrong, a.row_times(row, x) - b[row]);
        whole = std::hypot(whole, b[row]);
    }

    uvm_counters_t moved;
    CHECK(uvm_runtime_counters(rt, &moved, sizeof moved));
    std::printf("%zu unknowns, %d steps, relative residual %.1e\n", n, steps, wrong / whole);
    std::printf("%.0f MiB went to the GPU, and %.0f MiB came back\n",
                moved.bytes_to_device / 0x1p20, moved.bytes_to_host / 0x1p20);
    CHECK(cudaStreamDestroy(stream));
    CHECK(uvm_runtime_destroy(rt));
    return wrong / whole < 1e-6 ? 0 : 1;
}

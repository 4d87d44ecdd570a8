// Solves a sparse system whose matrix is four times the GPU's pool, by conjugate gradients with
// cuSPARSE and cuBLAS.
//
//   nvcc -O2 -arch=native sparse_solver.cu -lcusparse -lcublas $(pkg-config --cflags --libs uvm)
//   ./a.out [SIDE]
//
// One loan covers the whole solve. It brings to the GPU what fits, and the libraries' kernels reach
// the rest in place on the host. The driver's own copies cannot cross such memory, so the solver
// never gives it to cudaMemcpy or cublasDcopy, and its scratch space is ordinary CUDA memory.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <iterator>

#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <cusparse.h>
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

static void check(cusparseStatus_t status, const char *call) {
    if (status != CUSPARSE_STATUS_SUCCESS) die(call, cusparseGetErrorString(status));
}

// A sparse matrix in compressed rows.
struct Matrix {
    int rows, entries, *starts, *columns;
    double *values;
};

// Ordinary CUDA memory for `count` zeros.
static double *scratch(size_t count, cudaStream_t stream) {
    double *memory;
    CHECK(cudaMalloc(&memory, count * sizeof(double)));
    CHECK(cudaMemsetAsync(memory, 0, count * sizeof(double), stream));
    return memory;
}

// Solves a x = b, given x = 0, and returns the number of steps.
static int solve(Matrix a, const double *b, double *x, cudaStream_t stream) {
    const int n = a.rows, most_steps = 200;
    const double zero = 0, one = 1;
    double *residual = scratch(n, stream), *direction = scratch(n, stream);
    double *product = scratch(n, stream);

    cublasHandle_t blas;
    cusparseHandle_t sparse;
    CHECK(cublasCreate(&blas));
    CHECK(cublasSetStream(blas, stream));
    CHECK(cusparseCreate(&sparse));
    CHECK(cusparseSetStream(sparse, stream));

    const cusparseOperation_t plain = CUSPARSE_OPERATION_NON_TRANSPOSE;
    cusparseSpMatDescr_t matrix;
    cusparseDnVecDescr_t input, output;
    size_t buffer_bytes;
    CHECK(cusparseCreateCsr(&matrix, n, n, a.entries, a.starts, a.columns, a.values,
                            CUSPARSE_INDEX_32I, CUSPARSE_INDEX_32I, CUSPARSE_INDEX_BASE_ZERO,
                            CUDA_R_64F));
    CHECK(cusparseCreateDnVec(&input, n, direction, CUDA_R_64F));
    CHECK(cusparseCreateDnVec(&output, n, product, CUDA_R_64F));
    CHECK(cusparseSpMV_bufferSize(sparse, plain, &one, matrix, input, &zero, output, CUDA_R_64F,
                                  CUSPARSE_SPMV_ALG_DEFAULT, &buffer_bytes));
    double *buffer = scratch(buffer_bytes / sizeof(double) + 1, stream);

    // Adding to zeros copies with a kernel.
    double norm;
    CHECK(cublasDaxpy(blas, n, &one, b, 1, residual, 1));
    CHECK(cublasDaxpy(blas, n, &one, residual, 1, direction, 1));
    CHECK(cublasDdot(blas, n, residual, 1, residual, 1, &norm));

    int steps = 0;
    for (const double goal = 1e-20 * norm; norm > goal && steps < most_steps; steps++) {
        CHECK(cusparseSpMV(sparse, plain, &one, matrix, input, &zero, output, CUDA_R_64F,
                           CUSPARSE_SPMV_ALG_DEFAULT, buffer));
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

    CHECK(cudaStreamSynchronize(stream));
    CHECK(cusparseDestroyDnVec(output));
    CHECK(cusparseDestroyDnVec(input));
    CHECK(cusparseDestroySpMat(matrix));
    CHECK(cusparseDestroy(sparse));
    CHECK(cublasDestroy(blas));
    for (double *memory : {residual, direction, product, buffer}) CHECK(cudaFree(memory));
    return steps;
}

// One implicit step of diffusion in a cube, in which each cell has up to 26 neighbours.
static void fill(Matrix a, int side) {
    int k = 0;
    for (int row = 0; row < a.rows; row++) {
        const int x = row % side, y = row / side % side, z = row / side / side;
        for (int c = std::max(z - 1, 0); c <= std::min(z + 1, side - 1); c++)
            for (int b = std::max(y - 1, 0); b <= std::min(y + 1, side - 1); b++)
                for (int i = std::max(x - 1, 0); i <= std::min(x + 1, side - 1); i++, k++) {
                    a.columns[k] = (c * side + b) * side + i;
                    a.values[k] = a.columns[k] == row ? 27 : -1;
                }
        a.starts[row + 1] = k;
    }
}

// The length of a x - b over that of b, worked out on the host.
static double relative_residual(Matrix a, const double *b, const double *x) {
    double wrong = 0, whole = 0;
    for (int row = 0; row < a.rows; row++) {
        double error = -b[row];
        for (int k = a.starts[row]; k < a.starts[row + 1]; k++)
            error += a.values[k] * x[a.columns[k]];
        wrong += error * error;
        whole += b[row] * b[row];
    }
    return std::sqrt(wrong / whole);
}

template <class T>
static uvm_range_t allocate(uvm_runtime_t rt, T **array, size_t count, uint32_t access) {
    CHECK(uvm_alloc(rt, count * sizeof(T), (void **)array));
    return {*array, count * sizeof(T), access};
}

int main(int argc, char **argv) {
    const int side = argc > 1 ? std::atoi(argv[1]) : 128;
    if (side < 32 || side > 400) die("SIDE", "it must be a number from 32 to 400");
    const int n = side * side * side, reach = 3 * side - 2;
    Matrix a = {n, reach * reach * reach, nullptr, nullptr, nullptr};
    const size_t matrix_bytes = a.entries * (sizeof(int) + sizeof(double)) + (n + 1) * sizeof(int);
    const size_t pool = matrix_bytes / 4 / UVM_CHUNK_SIZE * UVM_CHUNK_SIZE;

    uvm_runtime_t rt;
    const uvm_setting_t settings[] = {{UVM_SETTING_CUDA_DEVICE, 0}, {UVM_SETTING_CAPACITY, pool}};
    CHECK(uvm_runtime_create(settings, std::size(settings), &rt));

    double *b, *x;
    const uvm_range_t ranges[] = {
        allocate(rt, &a.starts, n + 1, UVM_ACCESS_READ),
        allocate(rt, &a.columns, a.entries, UVM_ACCESS_READ),
        allocate(rt, &a.values, a.entries, UVM_ACCESS_READ),
        allocate(rt, &b, n, UVM_ACCESS_READ),
        allocate(rt, &x, n, UVM_ACCESS_WRITE),
    };
    fill(a, side);
    for (int i = 0; i < n; i++) b[i] = std::sin(0.001 * i) + 1;

    cudaStream_t stream;
    uvm_loan_t loan;
    CHECK(cudaStreamCreate(&stream));
    CHECK(uvm_lend(rt, 0, ranges, std::size(ranges), &loan));
    const int steps = solve(a, b, x, stream);
    CHECK(uvm_loan_end_after(loan, stream, nullptr));
    const double residual = relative_residual(a, b, x);

    uvm_counters_t counted;
    CHECK(uvm_runtime_counters(rt, &counted, sizeof counted));
    std::printf("%d unknowns, %d steps, relative residual %.1e\n", n, steps, residual);
    std::printf("a matrix of %.0f MiB and a pool of %.0f MiB: ", matrix_bytes / 0x1p20, pool / 0x1p20);
    std::printf("%.0f MiB went to the GPU, and %.0f MiB was reached in place\n",
                counted.bytes_to_device / 0x1p20, counted.bytes_in_place / 0x1p20);
    CHECK(cudaStreamDestroy(stream));
    CHECK(uvm_runtime_destroy(rt));
    if (!(residual < 1e-8)) die("the answer", "it does not solve the system");
    if (counted.bytes_in_place == 0) die("the loan", "it all fitted: unset UVM_DEVICE_MEMORY");
    return 0;
}

/* GPU kernels from plain C. Without a GPU, only the refusals are tested. */
#include "check.h"

static const char PTX[] = ".version 7.0\n.target sm_70\n.address_size 64\n"
                          ".visible .entry add(.param .u64 words, .param .u64 amount) {\n"
                          "  .reg .u32 block, size, thread, index;\n"
                          "  .reg .u64 base, at, more;\n"
                          "  ld.param.u64 base, [words];\n"
                          "  ld.param.u64 more, [amount];\n"
                          "  mov.u32 block, %ctaid.x;\n"
                          "  mov.u32 size, %ntid.x;\n"
                          "  mov.u32 thread, %tid.x;\n"
                          "  mad.lo.u32 index, block, size, thread;\n"
                          "  mad.wide.u32 at, index, 8, base;\n"
                          "  red.add.u64 [at], more;\n"
                          "  ret;\n"
                          "}\n";

static const char SEARCH[] =
    "#include \"uvm_device.cuh\"\n"
    "extern \"C\" __global__ void find(const size_t *words, size_t needle, size_t *found,\n"
    "                                  int fail, uvm_control *control) {\n"
    "    extern __shared__ size_t tile[];\n"
    "    if (!uvm_group_begin(control)) return;\n"
    "    tile[threadIdx.x] = words[blockIdx.x * blockDim.x + threadIdx.x];\n"
    "    if (tile[threadIdx.x] != needle) return;\n"
    "    *found = blockIdx.x * blockDim.x + threadIdx.x;\n"
    "    uvm_terminate(control, fail ? UVM_TERMINATE_FAILURE : UVM_TERMINATE_SUCCESS);\n"
    "}\n";

static uvm_runtime_t rt;
static uvm_stream_t stream;

static void a_thread_device_refuses_what_needs_a_gpu(void) {
    uvm_runtime_t threads = exact_runtime(1);
    uvm_module_t module;
    uvm_function_t function;
    FAILS(uvm_module_load_ptx(threads, 0, PTX, &module), -59, "needs a GPU");
    FAILS(uvm_module_compile(threads, 0, SEARCH, &module), -59, "needs a GPU");
    FAILS(uvm_module_load_ptx(threads, 0, NULL, &module), -30, "`ptx` is null");
    FAILS(uvm_module_compile(threads, 0, SEARCH, NULL), -30, "`module` is null");
    FAILS(uvm_module_function(module, "add", &function), -30, "uvm_module_t is null");
    FAILS(uvm_launch_cuda(function, groups(1), groups(1), 0, NULL, 0, NULL, NULL, NULL), -30,
          "uvm_function_t is null");
    OK(uvm_runtime_destroy(threads));
}

static uvm_function_t only_function(uvm_module_t module, const char *name) {
    uvm_function_t function;
    FAILS(uvm_module_function(module, "absent", &function), -30, "absent");
    OK(uvm_module_function(module, name, &function));
    OK(uvm_module_destroy(module));
    return function;
}

static void ptx_runs_with_every_argument_on_the_gpu(void) {
    struct {
        char ptx[sizeof PTX];
        uint64_t *words, amount;
        uvm_param_t params[2];
        uvm_event_t event;
    } *m;
    uvm_module_t module;
    uint64_t *words = numbered(rt, 4);
    OK(uvm_alloc(rt, sizeof *m, (void **)&m));
    strcpy(m->ptx, PTX);
    m->words = words;
    m->amount = 5;
    m->params[0] = (uvm_param_t)UVM_PARAM(m->words);
    m->params[1] = (uvm_param_t)UVM_PARAM(m->amount);

    OK(uvm_prefetch(m, 1, DEVICE, stream));
    OK(uvm_stream_synchronize(stream));
    OK(uvm_module_load_ptx(rt, 0, m->ptx, &module));
    uvm_function_t add = only_function(module, "add");

    /* With no options, the kernel gets all of the runtime's memory, the event's too. */
    uvm_grid_t grid = groups(4 * WORDS / 256), block = groups(256);
    OK(uvm_prefetch(m, 1, DEVICE, stream));
    OK(uvm_stream_synchronize(stream));
    OK(uvm_launch_cuda(add, grid, block, 0, m->params, 2, NULL, stream, &m->event));
    OK(uvm_event_wait(m->event));
    LAYOUT(rt, words, "0000");
    CHECK(is_numbered(words, 4, 5));

    uvm_param_t wrong[] = {UVM_PARAM(words), {NULL, 8}};
    FAILS(uvm_launch_cuda(add, grid, block, 0, wrong, 2, NULL, stream, NULL), -30, "params[1]");
    wrong[1] = (uvm_param_t){&grid, SIZE_MAX};
    FAILS(uvm_launch_cuda(add, grid, block, 0, wrong, 2, NULL, stream, NULL), -30, "params[1]");
    FAILS(uvm_launch_cuda(add, grid, block, 0, NULL, 2, NULL, stream, NULL), -30, "null");

    void *large;
    OK(uvm_alloc(rt, 128 * CHUNK, &large));
    OK(uvm_launch_cuda(add, grid, block, 0, m->params, 2, NULL, stream, NULL));
    OK(uvm_function_destroy(add));
    OK(uvm_stream_synchronize(stream));
    uvm_counters_t counters;
    uvm_range_info_t info;
    uvm_loan_t loan;
    OK(uvm_runtime_counters(rt, &counters, sizeof counters));
    /* A GPU that checks accesses keeps nothing in place between loans. */
    OK(uvm_lend_all(rt, 0, &loan));
    OK(uvm_query(rt, large, 128 * CHUNK, &info, sizeof info));
    OK(uvm_loan_end(loan));
    CHECK(info.bytes_in_place >= 64 * CHUNK && counters.bytes_in_place >= 64 * CHUNK);
    OK(uvm_launch(increment, words, groups(4), NULL, stream, NULL));
    FAILS(uvm_stream_synchronize(stream), -59, "thread device");
    CHECK(is_numbered(words, 4, 10));
    OK(uvm_free(rt, large));
    OK(uvm_free(rt, words));
}

static void a_search_ends_early(void) {
    uvm_module_t module;
    uvm_buffer_t buffer;
    size_t *found, needle = 777, total = 32 * WORDS / 32, run;
    FAILS(uvm_module_load_ptx(rt, 0, "nonsense", &module), -11, "loading");
    FAILS(uvm_module_compile(rt, 0, "int x = undeclared;", &module), -11, "undeclared");
    OK(uvm_module_compile(rt, 0, SEARCH, &module));
    uvm_function_t find = only_function(module, "find");
    OK(uvm_buffer_create(rt, UVM_BUFFER_FORCE_HOST, sizeof *found, NULL, &buffer));
    OK(uvm_buffer_pointer(buffer, (void **)&found));
    uint64_t *words = numbered(rt, 32);

    for (int fail = 0; fail <= 1; fail++) {
        uvm_event_t event;
        uvm_range_t range = {words, 32 * CHUNK, UVM_ACCESS_READ};
        uvm_launch_options_t options = {sizeof options, NULL, &range, 1, 0};
        uvm_param_t params[] = {UVM_PARAM(words), UVM_PARAM(needle), UVM_PARAM(found),
                                UVM_PARAM(fail), UVM_PARAM_CONTROL};
        *found = 0;
        OK(uvm_launch_cuda(find, groups(total), groups(32), 32 * sizeof(size_t), params,
                           COUNT(params), &options, stream, &event));
        FAILS(uvm_stream_synchronize(stream), fail ? -1108 : 0, fail ? "\"find\"" : "");
        OK(uvm_event_groups_run(event, &run));
        CHECK(*found == needle && run < total && event_query(event, UVM_EVENT_REASON) == 1 + fail);
    }
}

int main(void) {
    a_thread_device_refuses_what_needs_a_gpu();

    uvm_setting_t settings[] = {
        {UVM_SETTING_CUDA_DEVICE, 1000},
        {UVM_SETTING_CAPACITY, 64 * CHUNK},
        {UVM_SETTING_PINNED_LIMIT, 512 * CHUNK},
        {UVM_SETTING_CHECK, 1},
    };
    FAILS(uvm_runtime_create(settings, COUNT(settings), &rt), -1, "");
    settings[0].value = 0;
    uvm_status_t status = uvm_runtime_create(settings, COUNT(settings), &rt);
    if (status == UVM_ERROR_DEVICE_NOT_FOUND) {
        printf("skipped: kernels on a GPU, as there is none\n");
        return 0;
    }
    OK(status);

    uvm_device_info_t gpu;
    OK(uvm_device_info(rt, 0, &gpu, sizeof gpu));
    CHECK(gpu.kind == UVM_DEVICE_KIND_CUDA && gpu.ordinal == 0 && gpu.capacity == 64 * CHUNK);
    stream = new_stream(rt);
    ptx_runs_with_every_argument_on_the_gpu();
    /* The simulated driver cannot run what NVRTC compiles. */
    if (strcmp(gpu.name, "Simulated GPU") != 0) a_search_ends_early();
    printf("ran kernels on %s\n", gpu.name);
}

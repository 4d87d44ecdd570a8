// uvm: unified virtual memory in user space. One pointer for the host and its devices.
//
// - A call returns UVM_SUCCESS or a negative status, and uvm_last_error() says what went wrong.
// - Any thread may make any call. Calls that wait are refused inside a kernel.
// - Handles are checked. Pointers may point into managed memory, and are checked for null
//   unless their length is 0.
// - Arrays and strings are copied before the call returns.
// - A call that fails sets the handle or the address that it would have given to NULL.
// - A hold or a loan is given up by its `_end`, and any other handle by its `_destroy`.
// - No call is a cancellation point: pthread_cancel takes effect after it has returned.
// - A struct that is passed with its size may gain fields at its end. Give it `sizeof`.

#ifndef UVM_H
#define UVM_H

// Generated from runtime/capi/src by `make header`.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

// How a kernel ends itself, on either kind of device.
#ifdef __CUDACC__
#include "uvm_device.cuh"
#else
#define UVM_TERMINATE_SUCCESS 0 // It has its answer. Its event completes.
#define UVM_TERMINATE_FAILURE 1 // It found something wrong. Its event fails.
#endif

// Initializers for uvm_param_t: the value of a variable, and a kernel's `uvm_control *`.
#define UVM_PARAM(variable) {&(variable), sizeof(variable)}
#define UVM_PARAM_CONTROL {NULL, SIZE_MAX}

// The first part of this header's version.
#define UVM_VERSION_MAJOR 0

// The second part.
#define UVM_VERSION_MINOR 1

// The third part.
#define UVM_VERSION_PATCH 0

// All three as one number, which is larger in every later version.
#define UVM_VERSION (((UVM_VERSION_MAJOR * 1000000) + (UVM_VERSION_MINOR * 1000)) + UVM_VERSION_PATCH)

// The call worked.
#define UVM_SUCCESS 0

// The GPU that was asked for, or its driver, is not there.
#define UVM_ERROR_DEVICE_NOT_FOUND -1

// The machine lacks something that is needed, or forbids it.
#define UVM_ERROR_UNAVAILABLE -2

// A device's pool cannot hold what was asked for.
#define UVM_ERROR_OUT_OF_DEVICE_MEMORY -4

// Addresses, mappings or threads ran out.
#define UVM_ERROR_OUT_OF_RESOURCES -5

// The machine or the cgroup has too little memory.
#define UVM_ERROR_OUT_OF_HOST_MEMORY -6

// A GPU program did not compile or load.
#define UVM_ERROR_BUILD_FAILED -11

// The command did not run, because one that it depends on failed.
#define UVM_ERROR_SKIPPED -14

// An argument or a setting breaks a rule, or a handle is not a live one of the right type.
#define UVM_ERROR_INVALID_VALUE -30

// A host pointer is missing, unexpected or misaligned.
#define UVM_ERROR_INVALID_HOST_POINTER -37

// The event is not a live one, or is of the wrong kind for the call.
#define UVM_ERROR_INVALID_EVENT -58

// The call is not allowed now, or not from this thread.
#define UVM_ERROR_INVALID_OPERATION -59

// A buffer's size is zero, too large or misaligned.
#define UVM_ERROR_INVALID_BUFFER_SIZE -61

// The kernel ended itself with failure.
#define UVM_ERROR_KERNEL_FAILED -1108

// A bug in uvm made a command panic.
#define UVM_ERROR_KERNEL_PANICKED -2001

// The host cancelled the kernel.
#define UVM_ERROR_CANCELLED -2002

// The device reported an error.
#define UVM_ERROR_DEVICE_ERROR -2003

// Reading or writing a file failed. errno says why.
#define UVM_ERROR_IO -2004

// A bug in uvm made the call panic.
#define UVM_ERROR_INTERNAL -3000

// Adds a device made of CPU threads, whose pool holds this many bytes.
#define UVM_SETTING_THREAD_DEVICE 1

// Adds the NVIDIA GPU that CUDA knows by this number. A runtime can have one.
#define UVM_SETTING_CUDA_DEVICE 2

// How many threads run one kernel on the thread device added last. The default is one per core.
#define UVM_SETTING_WORKERS 3

// The cache line that the thread device added last reports. The default is the processor's.
#define UVM_SETTING_CACHE_LINE 4

// The most bytes that the pool of the device added last may take. A GPU's default is most of what
// is free.
#define UVM_SETTING_CAPACITY 5

// The most host memory, in bytes, to pin for the GPU added last.
#define UVM_SETTING_PINNED_LIMIT 6

// 1 makes a kernel on the GPU added last fail if it touches a range that it did not name.
#define UVM_SETTING_CHECK 7

// One of the UVM_EVICTION values.
#define UVM_SETTING_EVICTION 8

// The most chunks that one fault may bring. 0 turns read-ahead off.
#define UVM_SETTING_READ_AHEAD 9

// 0 stops a device that is thrashing from reaching chunks in place.
#define UVM_SETTING_THRASH_GUARD 10

// One of the UVM_MOVER values. The default is the best that works.
#define UVM_SETTING_MOVER 11

// How many threads copy at once. The default is one per core, up to 16.
#define UVM_SETTING_COPY_LANES 12

// How many bytes of free host frames keep their pages.
#define UVM_SETTING_WARM_RESERVE 13

// 1 makes system calls behave for root as they do for others. The first runtime decides for all.
#define UVM_SETTING_USER_MODE_ONLY 14

// Where the managed addresses start. The first runtime decides for all.
#define UVM_SETTING_BASE 15

// How many bytes of managed addresses there are. The first runtime decides for all.
#define UVM_SETTING_SPAN 16

// Follows whichever of several orders would have done best lately. This is the default.
#define UVM_EVICTION_ADAPTIVE 0

// Evicts the chunk that arrived first.
#define UVM_EVICTION_FIFO 1

// Pages move by UFFDIO_MOVE.
#define UVM_MOVER_MOVE 1

// Pages move by mremap.
#define UVM_MOVER_MREMAP 2

// The device is made of CPU threads.
#define UVM_DEVICE_KIND_THREADS 1

// The device is an NVIDIA GPU.
#define UVM_DEVICE_KIND_CUDA 2

// The device query (0x101D) for the size of its cache line.
#define UVM_DEVICE_CACHE_LINE 4125

// The device query (0x4190) for what kernels can do with force-host memory: UVM_HOST bits.
#define UVM_DEVICE_HOST_MEMORY_CAPABILITIES 16784

// The device query (0x41EE) for how kernels can end themselves: UVM_CAPABILITY bits.
#define UVM_DEVICE_TERMINATION_CAPABILITIES 16878

// Kernels can read and write force-host memory.
#define UVM_HOST_ACCESS 1

// Kernels can use atomics on it.
#define UVM_HOST_ATOMIC_ACCESS 2

// The host can use it while kernels do.
#define UVM_HOST_CONCURRENT_ACCESS 4

// Kernels' atomics on it are atomic against the host's.
#define UVM_HOST_CONCURRENT_ATOMIC_ACCESS 8

// A kernel can end itself with success.
#define UVM_CAPABILITY_TERMINATE_SUCCESS 1

// A kernel can end itself with failure.
#define UVM_CAPABILITY_TERMINATE_FAILURE 2

// An event tells why its kernel ended.
#define UVM_CAPABILITY_TERMINATION_REASON 4

// The size of a chunk, the unit of migration: 2 MiB.
#define UVM_CHUNK_SIZE ((size_t)2 << 20)

// In the answer to a query: no location, or not the same one for the whole range.
#define UVM_LOCATION_NONE 0

// The pool of the device `id`.
#define UVM_LOCATION_DEVICE 1

// The host's pool.
#define UVM_LOCATION_HOST 2

// The range is only read.
#define UVM_ACCESS_READ 1

// The range is written, and perhaps read.
#define UVM_ACCESS_WRITE 2

// Reads and prefetches make copies, and a write leaves one. Overrides the other advice.
#define UVM_ADVICE_READ_MOSTLY 1

// Withdraws that, and leaves one copy.
#define UVM_ADVICE_UNSET_READ_MOSTLY 2

// Data at the location is evicted last, and other devices reach it there if they can.
#define UVM_ADVICE_PREFERRED_LOCATION 3

// Withdraws that.
#define UVM_ADVICE_UNSET_PREFERRED_LOCATION 4

// The location reaches the range wherever it is, if it can. The host cannot reach a GPU's memory.
#define UVM_ADVICE_ACCESSED_BY 5

// Withdraws that.
#define UVM_ADVICE_UNSET_ACCESSED_BY 6

// The buffer is the caller's own memory, uncopied. Such memory is always force-host.
#define UVM_BUFFER_USE_HOST_POINTER (1 << 3)

// The buffer starts as a copy of the caller's memory.
#define UVM_BUFFER_COPY_HOST_POINTER (1 << 5)

// The buffer stays on the host for life. Kernels reach it there, and system calls on it work.
#define UVM_BUFFER_FORCE_HOST (1 << 20)

// The event query (0x11D3) for a UVM_COMMAND value, or the negative status that it failed with.
#define UVM_EVENT_STATUS 4563

// The event query (0x41ED) for why a kernel ended: a UVM_REASON value.
#define UVM_EVENT_REASON 16877

// The command ended well.
#define UVM_COMMAND_COMPLETE 0

// The command is running.
#define UVM_COMMAND_RUNNING 1

// The command is first in its stream, and its memory is being made ready.
#define UVM_COMMAND_SUBMITTED 2

// The command waits behind others.
#define UVM_COMMAND_QUEUED 3

// The kernel ran to its end.
#define UVM_REASON_COMPLETION 0

// The kernel ended itself with success.
#define UVM_REASON_CONTROLLED_SUCCESS 1

// The kernel ended itself with failure.
#define UVM_REASON_CONTROLLED_FAILURE 2

// The kernel was cancelled or skipped, or the device reported an error.
#define UVM_REASON_ERROR 3

// Only the named ranges migrate for this launch, and only freeing those waits for it.
#define UVM_LAUNCH_ONLY_NAMED 1

// UVM_SUCCESS, or one of the negative UVM_ERROR values. Those above -2000 are OpenCL's.
typedef int32_t uvm_status_t;

// One choice for uvm_runtime_create.
typedef struct {
    // One of the UVM_SETTING values.
    uint32_t key;
    // What to set it to.
    size_t value;
} uvm_setting_t;

// A set of devices with their pools, policies and counters. A process may have several.
typedef struct uvm_runtime_s *uvm_runtime_t;

// The facts about a runtime that never change.
typedef struct {
    // The first of the addresses that the process has reserved for managed memory.
    size_t base;
    // How many bytes of them there are.
    size_t span;
    // What the address and size of memory given with UVM_BUFFER_USE_HOST_POINTER are multiples of.
    size_t host_alignment;
    // One of the UVM_MOVER values.
    size_t mover;
    // How many devices it has.
    int device_count;
    // 1 if a system call on managed memory needs a hold, as it does for ordinary users.
    int user_mode_only;
} uvm_runtime_info_t;

// What a runtime has done since it was made. Counts are exact while one side runs at a time.
typedef struct {
    // Faults served, from either side.
    uint64_t faults;
    // Of `faults`, those taken by a device's threads.
    uint64_t device_faults;
    // Of `faults`, those whose chunk was already on the right side and only had to be mapped.
    uint64_t remap_faults;
    // Of `faults`, those answered by using the chunk where it was.
    uint64_t in_place_faults;
    // Of `in_place_faults`, those that the thrash guard decided.
    uint64_t thrash_faults;
    // Chunks copied from one pool to another. The first touch of a chunk copies nothing.
    uint64_t migrations;
    // Bytes copied into any device's pool.
    uint64_t bytes_to_device;
    // Of `bytes_to_device`, those that came from another device.
    uint64_t bytes_between_devices;
    // Bytes copied into the host's pool.
    uint64_t bytes_to_host;
    // Chunks put out of a device's pool to make room.
    uint64_t evictions;
    // The most that any one device's pool has held.
    uint64_t peak_device_bytes;
    // Bytes that launches and loans have let a GPU reach on the host. A chunk counts once for each.
    uint64_t bytes_in_place;
} uvm_counters_t;

// The facts about a device that never change.
typedef struct {
    // A name for people, such as the card's.
    char name[256];
    // One of the UVM_DEVICE_KIND values.
    uint32_t kind;
    // CUDA's number for it, or -1.
    int ordinal;
    // The most that its pool holds, in bytes.
    size_t capacity;
    // The threads that run one kernel, or a GPU's multiprocessors.
    size_t workers;
} uvm_device_info_t;

// The host, or a device.
typedef struct {
    // One of the UVM_LOCATION values.
    uint32_t type;
    // The device's number. It is ignored for the host.
    int id;
} uvm_location_t;

// What is known about a range. Each piece of advice is reported only if every chunk has it.
typedef struct {
    // How many chunks it overlaps.
    size_t chunks;
    // Its preferred location.
    uvm_location_t preferred_location;
    // Where it was last asked to be prefetched, whether or not it went.
    uvm_location_t last_prefetch;
    // Bit n is set if device n was advised to reach it in place.
    uint64_t accessed_by;
    // 1 if it is advised read-mostly.
    int read_mostly;
    // 1 if it is force-host memory.
    int force_host;
    // The bytes of its chunks that a GPU has reached on the host, and that are still there for it.
    size_t bytes_in_place;
    // 1 if the host was advised to reach it in place.
    int accessed_by_host;
    // Zero.
    int reserved;
} uvm_range_info_t;

// A set of locations.
typedef struct {
    // 1 if the host has a copy.
    uint64_t host;
    // Bit n is set if device n has a copy.
    uint64_t devices;
} uvm_residency_t;

// Managed or force-host memory, or a part of some.
typedef struct uvm_buffer_s *uvm_buffer_t;

// Packs small values into shared chunks, and frees them all together.
typedef struct uvm_arena_s *uvm_arena_t;

// Memory that a launch or a loan uses.
typedef struct {
    // Its first byte.
    const void *start;
    // Its size. It lies within one allocation.
    size_t bytes;
    // UVM_ACCESS_READ, UVM_ACCESS_WRITE, or both, which is the same as the second.
    uint32_t access;
} uvm_range_t;

// Commands that run in order on one device, beside the host and other streams.
//
// After a command fails, the kernels and the moves of memory behind it are skipped, until
// uvm_stream_synchronize has reported the failure.
typedef struct uvm_stream_s *uvm_stream_t;

// Follows one command.
typedef struct uvm_event_s *uvm_event_t;

// A size or a position in three dimensions. A size is 1 along an axis that is not used.
typedef struct {
    size_t x;
    size_t y;
    size_t z;
} uvm_grid_t;

// One call of a kernel. It is valid during that call, on that thread. It may gain fields.
typedef struct {
    // Its number, counted from 0 along x, then y, then z.
    size_t index;
    // The number of groups in the grid.
    size_t count;
    // Its place in the grid.
    uvm_grid_t position;
    // The grid.
    uvm_grid_t grid;
} uvm_group_t;

// A kernel for a thread device. It must return: an exception that leaves it aborts the process.
typedef void (*uvm_kernel_t)(const uvm_group_t *group, void *argument);

// A launch's name and the memory that it uses. Every field but `size` may be zero.
typedef struct {
    // sizeof(uvm_launch_options_t).
    size_t size;
    // What messages and traces call the kernel.
    const char *name;
    // On a thread device these are a hint. On a GPU they are all the managed memory that the
    // kernel may touch; with none, it gets all of the runtime's.
    const uvm_range_t *ranges;
    // How many ranges there are.
    size_t range_count;
    // UVM_LAUNCH flags.
    uint64_t flags;
} uvm_launch_options_t;

// A program that is loaded on a GPU.
typedef struct uvm_module_s *uvm_module_t;

// A kernel of a module, which it keeps loaded.
typedef struct uvm_function_s *uvm_function_t;

// A parameter of a GPU kernel. UVM_PARAM and UVM_PARAM_CONTROL initialize one.
typedef struct {
    // Where its bytes are.
    const void *value;
    // How many there are.
    size_t bytes;
} uvm_param_t;

// Keeps a range mapped on the host, writable and as the only copy.
typedef struct uvm_hold_s *uvm_hold_t;

// Keeps ranges on a device, for work that uvm does not launch itself.
typedef struct uvm_loan_s *uvm_loan_t;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The UVM_VERSION of the library that the program is running with.
uint32_t uvm_version(void);

// The message of the last call that failed on this thread, or "" if none has. It is valid until
// the next one fails.
const char *uvm_last_error(void);

// The name of a status, such as "UVM_ERROR_SKIPPED". It is never NULL.
const char *uvm_status_name(uvm_status_t status);

// Makes a runtime from `count` settings, of which one at least adds a device. Devices are numbered
// from 0 in the order that they are added. The UVM_* environment variables override settings.
uvm_status_t uvm_runtime_create(const uvm_setting_t *settings,
                                size_t count,
                                uvm_runtime_t *runtime);

// Gives up the handle. The runtime's streams, buffers and other objects go on working.
//
// What uvm_alloc returned does not: it can no longer be freed, and goes with the last of those
// objects, or now if there is none. Finish with such memory first.
uvm_status_t uvm_runtime_destroy(uvm_runtime_t runtime);

// Does uvm_stream_synchronize for all of the runtime's streams, and returns the first failure.
uvm_status_t uvm_runtime_synchronize(uvm_runtime_t runtime);

// Fills `info`, which has `size` bytes.
uvm_status_t uvm_runtime_info(uvm_runtime_t runtime, uvm_runtime_info_t *info, size_t size);

// Fills `counters`, which has `size` bytes.
uvm_status_t uvm_runtime_counters(uvm_runtime_t runtime, uvm_counters_t *counters, size_t size);

// Fills `info`, which has `size` bytes.
uvm_status_t uvm_device_info(uvm_runtime_t runtime,
                             int device,
                             uvm_device_info_t *info,
                             size_t size);

// Answers one of the numbered device queries, which have OpenCL's values.
uvm_status_t uvm_device_query(uvm_runtime_t runtime, int device, uint32_t query, uint64_t *value);

// Allocates managed memory. The size rounds up to whole chunks, and the memory reads as zero.
uvm_status_t uvm_alloc(uvm_runtime_t runtime, size_t bytes, void **start);

// Allocates a block of managed memory, which shares its chunk with others if it is 1 MiB or less.
// Its contents are unspecified. A block of 256 bytes or more is aligned to 256, and a smaller one
// to 16 and for any type of its size. A block of 0 bytes has an address of its own.
uvm_status_t uvm_malloc(uvm_runtime_t runtime, size_t bytes, void **start);

// Frees what uvm_alloc or uvm_malloc returned, after waiting for the queued work that may use it.
// Inside a kernel it returns at once, and frees later. A hold or a loan keeps the memory until it
// ends. Freeing NULL does nothing.
uvm_status_t uvm_free(uvm_runtime_t runtime, void *start);

// Names the allocation that `start` lies in, for traces. Until then they know it by the source
// line that made it.
uvm_status_t uvm_set_name(uvm_runtime_t runtime, const void *start, const char *name);

// Gives one of the UVM_ADVICE values for every chunk that the range overlaps. `location` is
// ignored by advice that names none.
uvm_status_t uvm_advise(uvm_runtime_t runtime,
                        const void *start,
                        size_t bytes,
                        uint32_t advice,
                        uvm_location_t location);

// Fills `info`, which has `size` bytes, for a range within one allocation.
uvm_status_t uvm_query(uvm_runtime_t runtime,
                       const void *start,
                       size_t bytes,
                       uvm_range_info_t *info,
                       size_t size);

// Says where each chunk that the range overlaps is now. A chunk that was never touched is nowhere.
// `chunks` has room for `capacity`, which must be enough. To get only their `count`, pass NULL
// and 0.
uvm_status_t uvm_query_chunks(uvm_runtime_t runtime,
                              const void *start,
                              size_t bytes,
                              uvm_residency_t *chunks,
                              size_t capacity,
                              size_t *count);

// Counts the bytes, in the chunks that the range overlaps, that have a copy at `location`.
uvm_status_t uvm_query_bytes_at(uvm_runtime_t runtime,
                                const void *start,
                                size_t bytes,
                                uvm_location_t location,
                                size_t *resident);

// Makes a buffer from UVM_BUFFER flags. With none it is managed memory that reads as zero.
//
// `host` points to `bytes` bytes if there is a host-pointer flag, and is NULL otherwise. If it is
// to be used, it and `bytes` are multiples of the devices' largest cache line, and the memory must
// outlive the buffer.
uvm_status_t uvm_buffer_create(uvm_runtime_t runtime,
                               uint64_t flags,
                               size_t bytes,
                               void *host,
                               uvm_buffer_t *buffer);

// Makes a buffer of the `bytes` bytes of `parent` from `origin` on. It shares their memory and
// placement, so `flags` is 0.
uvm_status_t uvm_sub_buffer_create(uvm_buffer_t parent,
                                   uint64_t flags,
                                   size_t origin,
                                   size_t bytes,
                                   uvm_buffer_t *buffer);

// Gets the address of the buffer's first byte, which is the same on the host and on every device.
uvm_status_t uvm_buffer_pointer(uvm_buffer_t buffer, void **start);

// Gets the buffer's size in bytes.
uvm_status_t uvm_buffer_bytes(uvm_buffer_t buffer, size_t *bytes);

// Gives up the handle. The last buffer to share some memory frees it, as uvm_free does.
uvm_status_t uvm_buffer_destroy(uvm_buffer_t buffer);

// Makes an arena in managed memory if `flags` is 0, or in force-host memory if it is
// UVM_BUFFER_FORCE_HOST.
uvm_status_t uvm_arena_create(uvm_runtime_t runtime, uint64_t flags, uvm_arena_t *arena);

// Allocates `bytes` bytes that are zero, at a multiple of `align`, a power of two up to 2 MiB.
uvm_status_t uvm_arena_alloc(uvm_arena_t arena, size_t bytes, size_t align, void **start);

// Lists the memory that the arena has taken so far, with UVM_ACCESS_WRITE, for a launch, a loan or
// a prefetch. `ranges` has room for `capacity`, which must be enough. To get only their `count`,
// pass NULL and 0.
uvm_status_t uvm_arena_ranges(uvm_arena_t arena,
                              uvm_range_t *ranges,
                              size_t capacity,
                              size_t *count);

// Frees the arena and all that is in it, as uvm_free does.
uvm_status_t uvm_arena_destroy(uvm_arena_t arena);

// Makes a stream on one of the runtime's devices.
uvm_status_t uvm_stream_create(uvm_runtime_t runtime, int device, uvm_stream_t *stream);

// Does uvm_stream_synchronize and returns its status, and destroys the stream whatever that is.
// Inside a kernel it does not wait, and learns of no failure.
uvm_status_t uvm_stream_destroy(uvm_stream_t stream);

// Waits for everything queued so far, and returns the first failure since the last call. The
// stream then works again.
uvm_status_t uvm_stream_synchronize(uvm_stream_t stream);

// Says whether everything that was queued has ended.
uvm_status_t uvm_stream_is_idle(uvm_stream_t stream, bool *idle);

// Makes an event that ends when everything queued so far has. It is skipped if any of that fails.
uvm_status_t uvm_stream_record(uvm_stream_t stream, uvm_event_t *event);

// Makes the commands queued from now on wait for `event`, which may be any stream's. If it fails,
// they are skipped.
uvm_status_t uvm_stream_wait_for(uvm_stream_t stream, uvm_event_t event);

// Queues a move of every chunk that the range overlaps to `location`. Held and lent chunks stay
// where they are, and so does whatever a device has no room for.
uvm_status_t uvm_prefetch(const void *start,
                          size_t bytes,
                          uvm_location_t location,
                          uvm_stream_t stream);

// Queues `count` prefetches as one job, which never evicts its own chunks.
//
// Location k applies from entry `starts[k]` up to the next start, and the last one to the end.
// Where entries overlap, the later one wins. In C, an array of `void *` needs a cast to be
// `pointers`. Nothing is queued unless:
//
// - no array is null, `flags` is 0, and there are 1 to `count` locations that all exist;
// - the first start is 0, starts rise strictly, and the last is below `count`;
// - each size is a multiple of 2 MiB above 0, and each entry lies in one managed allocation.
uvm_status_t uvm_prefetch_batch(const void *const *pointers,
                                const size_t *sizes,
                                size_t count,
                                const uvm_location_t *locations,
                                const size_t *starts,
                                size_t location_count,
                                uint64_t flags,
                                uvm_stream_t stream);

// Queues a discard of the chunks that lie wholly inside the range. Their frames are freed
// uncopied, and they read as zero. Nothing else may use them meanwhile.
uvm_status_t uvm_discard(void *start, size_t bytes, uvm_stream_t stream);

// Queues a copy of `bytes` bytes. The ranges may be any mix of managed, force-host, ordinary and
// CUDA memory, and must not overlap. Managed memory is used where it is, even while it is lent.
// Work on the program's own CUDA streams is not waited for.
uvm_status_t uvm_copy(void *to, const void *from, size_t bytes, uvm_stream_t stream);

// Queues a fill of `bytes` bytes with copies of a pattern, which is 1, 2, 4 or 8 bytes long and
// divides `bytes`. The range may be any that uvm_copy takes.
uvm_status_t uvm_fill(void *to,
                      size_t bytes,
                      const void *pattern,
                      size_t pattern_bytes,
                      uvm_stream_t stream);

// Waits for the command to end, and returns its status.
uvm_status_t uvm_event_wait(uvm_event_t event);

// Answers one of the numbered event queries, which have OpenCL's values. Only a kernel that has
// ended has a reason.
uvm_status_t uvm_event_query(uvm_event_t event, uint32_t query, int32_t *value);

// Gets how long a command that has ended ran, not counting its time in the queue.
uvm_status_t uvm_event_duration(uvm_event_t event, double *seconds);

// Gets the time from the end of `earlier` to the end of `event`, or 0 if `event` came first.
uvm_status_t uvm_event_elapsed_since(uvm_event_t event, uvm_event_t earlier, double *seconds);

// Gets how many groups were started, of a kernel that has ended.
uvm_status_t uvm_event_groups_run(uvm_event_t event, size_t *groups);

// Gets how many groups a kernel's grid has.
uvm_status_t uvm_event_groups_total(uvm_event_t event, size_t *groups);

// Asks a kernel to stop: no further group starts, and running ones stop at their next check. It
// fails with UVM_ERROR_CANCELLED, unless it had ended or ended itself already.
uvm_status_t uvm_event_cancel(uvm_event_t event);

// Gives up the handle. The command carries on.
uvm_status_t uvm_event_destroy(uvm_event_t event);

// Queues `kernel` on a thread device, to be called with `argument` once for each group of `grid`,
// from several threads at once. What `argument` points to is not copied, so it must last until the
// kernel has ended. `options` and `event` may be NULL.
uvm_status_t uvm_launch(uvm_kernel_t kernel,
                        void *argument,
                        uvm_grid_t grid,
                        const uvm_launch_options_t *options,
                        uvm_stream_t stream,
                        uvm_event_t *event);

// Ends the whole kernel with a UVM_TERMINATE value: no further group starts, and running ones stop
// at their next check. The group should then return. Failure wins over success.
uvm_status_t uvm_group_terminate(const uvm_group_t *group, uint32_t how);

// Whether the kernel has been terminated or cancelled. A long group should ask now and then.
//
// It is also true if this thread is not running `group`, and uvm_last_error then says so.
bool uvm_group_should_stop(const uvm_group_t *group);

// Loads a program in PTX on a GPU. This needs only the driver, and waits for the kernels that
// are running there.
uvm_status_t uvm_module_load_ptx(uvm_runtime_t runtime,
                                 int device,
                                 const char *ptx,
                                 uvm_module_t *module);

// Compiles a program in CUDA C++ with NVRTC, and loads it as uvm_module_load_ptx does. It may
// include "uvm_device.cuh". If it does not compile, the message has the compiler's log.
uvm_status_t uvm_module_compile(uvm_runtime_t runtime,
                                int device,
                                const char *source,
                                uvm_module_t *module);

// Finds the kernel called `name` and loads it, which waits for the kernels that are running.
uvm_status_t uvm_module_function(uvm_module_t module, const char *name, uvm_function_t *function);

// Gives up the handle. The program is unloaded when its functions and launches have gone too.
uvm_status_t uvm_module_destroy(uvm_module_t module);

// Gives up the handle. Launches that are queued carry on.
uvm_status_t uvm_function_destroy(uvm_function_t function);

// Queues `function` on a GPU, as a `grid` of blocks of `block` threads, each block with
// `shared_memory` bytes of dynamic shared memory. `params` must match the kernel's signature.
// `options` and `event` may be NULL.
//
// The ranges in `options` are brought to the GPU first, or reached on the host if they do not fit
// or are held. A touch from the host waits until the kernel has ended.
uvm_status_t uvm_launch_cuda(uvm_function_t function,
                             uvm_grid_t grid,
                             uvm_grid_t block,
                             size_t shared_memory,
                             const uvm_param_t *params,
                             size_t param_count,
                             const uvm_launch_options_t *options,
                             uvm_stream_t stream,
                             uvm_event_t *event);

// Brings the range to the host and keeps it there, so that system calls can use it. Prefetches
// skip it, devices reach it in place, and a discard is refused.
uvm_status_t uvm_hold(uvm_runtime_t runtime, const void *start, size_t bytes, uvm_hold_t *hold);

// Ends the hold.
uvm_status_t uvm_hold_end(uvm_hold_t hold);

// Gives up the handle, and ends the hold when everything queued on `stream` so far has ended, well
// or not.
uvm_status_t uvm_hold_end_after(uvm_hold_t hold, uvm_stream_t stream);

// Lets the caller's own `<<<>>>` kernels and CUDA libraries use `count` ranges on the device. If
// they fit in its pool they are resident when this returns. Otherwise a part is, and a GPU reaches
// the rest in place, where cudaMemcpy and cudaMemset may fail: use uvm_copy and uvm_fill.
//
// While a range is lent to a GPU, a touch from the host waits for the loan to end. If the thread
// that has yet to end it touches the range, the process aborts with a message.
uvm_status_t uvm_lend(uvm_runtime_t runtime,
                      int device,
                      const uvm_range_t *ranges,
                      size_t count,
                      uvm_loan_t *loan);

// As uvm_lend, for all that the runtime has allocated so far. The work may then follow any pointer
// that is stored there.
uvm_status_t uvm_lend_all(uvm_runtime_t runtime, int device, uvm_loan_t *loan);

// Ends the loan at once. The work that uses it must have finished.
uvm_status_t uvm_loan_end(uvm_loan_t loan);

// Gives up the handle, and ends the loan once the work queued so far on `cuda_stream` is done.
// That is a cudaStream_t of the GPU's primary context, or NULL for the default stream. From now on
// this thread may touch the ranges too, and will wait.
//
// Unless it is NULL, `event` ends with the loan, and fails if that work does. On a GPU that has
// failed, this fails and the loan ends at once. On a thread device it ends at once, and
// `cuda_stream` is ignored.
uvm_status_t uvm_loan_end_after(uvm_loan_t loan, void *cuda_stream, uvm_event_t *event);

// Reads until it has `bytes` bytes or the file ends. The memory may be managed or not.
//
// `done` gets the number of bytes that were read, even after a failure. If it is NULL, a file that
// ends too soon is a failure.
uvm_status_t uvm_read(int fd, void *start, size_t bytes, size_t *done);

// Writes `bytes` bytes. The memory may be managed or not.
//
// Unless it is NULL, `done` gets the number of bytes that were written, even after a failure.
uvm_status_t uvm_write(int fd, const void *start, size_t bytes, size_t *done);

// As uvm_read, for `count` items of `item_bytes` from a stdio stream. `done` counts whole items.
uvm_status_t uvm_fread(void *start, size_t item_bytes, size_t count, FILE *file, size_t *done);

// As uvm_write, for `count` items of `item_bytes` to a stdio stream. `done` counts whole items.
uvm_status_t uvm_fwrite(const void *start,
                        size_t item_bytes,
                        size_t count,
                        FILE *file,
                        size_t *done);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* UVM_H */

/* Teams of PEs for uvm, under OpenSHMEM's names, and rocSHMEM's for the team routines.
 *
 * This is OpenSHMEM 1.6, whose specification says what each routine does. The routines that exist
 * for many types are in shmem_typed.h. Build with `pkg-config --cflags --libs uvm-shmem`, and start
 * with `uvm run -n N -- PROGRAM`.
 *
 * A routine that returns a status gives 0, or a negative value and a message on stderr. One that
 * cannot return a status aborts with the message. A collective routine fails on every member if it
 * fails on one, or if the members' calls or arguments differ. */
#ifndef UVM_SHMEM_H
#define UVM_SHMEM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SHMEM_MAJOR_VERSION 1
#define SHMEM_MINOR_VERSION 6
#define SHMEM_MAX_NAME_LEN 256
#define SHMEM_VENDOR_STRING "uvm"

/* Starting and ending */

enum { SHMEM_THREAD_SINGLE, SHMEM_THREAD_FUNNELED, SHMEM_THREAD_SERIALIZED, SHMEM_THREAD_MULTIPLE };

void shmem_init(void);
/* Always provides SHMEM_THREAD_MULTIPLE, as shmem_init does. */
int shmem_init_thread(int requested, int *provided);
/* Each init needs one. After the last, the PE cannot init again. */
void shmem_finalize(void);
/* `uvm run` gives the caller's exit handlers two seconds. No collective routine waits in them. */
void shmem_global_exit(int status);
int shmem_my_pe(void);
int shmem_n_pes(void);
int shmem_pe_accessible(int pe);
void shmem_query_initialized(int *initialized);
void shmem_query_thread(int *provided);
void shmem_info_get_version(int *major, int *minor);
void shmem_info_get_name(char *name);
/* Does nothing. */
void shmem_pcontrol(int level, ...);

/* Symmetric memory: the heap, and the executable's global and static variables */

#define SHMEM_MALLOC_ATOMICS_REMOTE 1L
#define SHMEM_MALLOC_SIGNAL_REMOTE 2L

/* These give zeroed memory that is aligned to 4 KiB at least, or NULL. Hints change nothing. */
void *shmem_malloc(size_t size);
void *shmem_malloc_with_hints(size_t size, long hints);
void *shmem_calloc(size_t count, size_t size);
void *shmem_align(size_t alignment, size_t size);
/* If this gives NULL for a size above 0, `ptr` is as it was. */
void *shmem_realloc(void *ptr, size_t size);
void shmem_free(void *ptr);
/* Where this PE can load and store `pe`'s copy of `dest`, or NULL if it cannot. */
void *shmem_ptr(const void *dest, int pe);
int shmem_addr_accessible(const void *addr, int pe);

/* Teams */

typedef struct shmem_team *shmem_team_t;
typedef struct {
    int num_contexts;
} shmem_team_config_t;

#define SHMEM_TEAM_INVALID ((shmem_team_t)0)
#define SHMEM_TEAM_WORLD ((shmem_team_t)1)
/* SHMEM_TEAM_INVALID if IPC is off, or its PEs are not evenly strided in the world. */
#define SHMEM_TEAM_SHARED (shmemx_team_shared())
/* A config mask is this or 0. Any other bit is an error. */
#define SHMEM_TEAM_NUM_CONTEXTS 1L

shmem_team_t shmemx_team_shared(void);
int shmem_team_my_pe(shmem_team_t team);
int shmem_team_n_pes(shmem_team_t team);
int shmem_team_get_config(shmem_team_t team, long config_mask, shmem_team_config_t *config);
int shmem_team_translate_pe(shmem_team_t src_team, int src_pe, shmem_team_t dest_team);
int shmem_team_split_strided(shmem_team_t parent_team, int start, int stride, int size,
                             const shmem_team_config_t *config, long config_mask,
                             shmem_team_t *new_team);
int shmem_team_split_2d(shmem_team_t parent_team, int xrange,
                        const shmem_team_config_t *xaxis_config, long xaxis_mask,
                        shmem_team_t *xaxis_team, const shmem_team_config_t *yaxis_config,
                        long yaxis_mask, shmem_team_t *yaxis_team);
void shmem_team_destroy(shmem_team_t team);
void *shmem_team_ptr(shmem_team_t team, const void *dest, int pe);

/* Contexts */

typedef struct shmem_ctx *shmem_ctx_t;

#define SHMEM_CTX_INVALID ((shmem_ctx_t)0)
#define SHMEM_CTX_DEFAULT ((shmem_ctx_t)1)
#define SHMEM_CTX_SERIALIZED 1L
#define SHMEM_CTX_PRIVATE 2L
#define SHMEM_CTX_NOSTORE 4L

int shmem_ctx_create(long options, shmem_ctx_t *ctx);
int shmem_team_create_ctx(shmem_team_t team, long options, shmem_ctx_t *ctx);
int shmem_ctx_get_team(shmem_ctx_t ctx, shmem_team_t *team);
void shmem_ctx_destroy(shmem_ctx_t ctx);

typedef struct {
    size_t total_ops;
} shmem_ctx_session_config_t;

#define SHMEM_CTX_SESSION_BATCH 1L
#define SHMEM_CTX_SESSION_TOTAL_OPS 1L

/* These are hints, and change nothing. */
void shmem_ctx_session_start(shmem_ctx_t ctx, long options,
                             const shmem_ctx_session_config_t *config, long config_mask);
void shmem_ctx_session_stop(shmem_ctx_t ctx);

/* Ordering and synchronising */

void shmem_quiet(void);
void shmem_ctx_quiet(shmem_ctx_t ctx);
void shmem_pe_quiet(const int *target_pes, size_t npes);
void shmem_ctx_pe_quiet(shmem_ctx_t ctx, const int *target_pes, size_t npes);
void shmem_fence(void);
void shmem_ctx_fence(shmem_ctx_t ctx);
void shmem_barrier_all(void);
void shmem_sync_all(void);
int shmem_team_sync(shmem_team_t team);

/* Waiting, signals and locks. A PE that waits sleeps. */

#define SHMEM_CMP_EQ 0
#define SHMEM_CMP_NE 1
#define SHMEM_CMP_GT 2
#define SHMEM_CMP_GE 3
#define SHMEM_CMP_LT 4
#define SHMEM_CMP_LE 5

#define SHMEM_SIGNAL_SET 0
#define SHMEM_SIGNAL_ADD 1

void shmem_signal_set(uint64_t *sig_addr, uint64_t signal, int pe);
void shmem_signal_add(uint64_t *sig_addr, uint64_t signal, int pe);
void shmem_ctx_signal_set(shmem_ctx_t ctx, uint64_t *sig_addr, uint64_t signal, int pe);
void shmem_ctx_signal_add(shmem_ctx_t ctx, uint64_t *sig_addr, uint64_t signal, int pe);
uint64_t shmem_signal_fetch(const uint64_t *sig_addr);
uint64_t shmem_signal_wait_until(uint64_t *sig_addr, int cmp, uint64_t cmp_value);

/* A lock starts as 0 on every PE. It also excludes the other threads of the PE that has it. */
void shmem_set_lock(volatile long *lock);
int shmem_test_lock(volatile long *lock);
void shmem_clear_lock(volatile long *lock);

/* What OpenSHMEM has deprecated */

#define SHMEM_SYNC_VALUE 0L
#define SHMEM_SYNC_SIZE 8
#define SHMEM_BARRIER_SYNC_SIZE SHMEM_SYNC_SIZE
#define SHMEM_BCAST_SYNC_SIZE SHMEM_SYNC_SIZE
#define SHMEM_COLLECT_SYNC_SIZE SHMEM_SYNC_SIZE
#define SHMEM_REDUCE_SYNC_SIZE SHMEM_SYNC_SIZE
#define SHMEM_ALLTOALL_SYNC_SIZE SHMEM_SYNC_SIZE
#define SHMEM_ALLTOALLS_SYNC_SIZE SHMEM_SYNC_SIZE
#define SHMEM_REDUCE_MIN_WRKDATA_SIZE 8

#define _SHMEM_MAJOR_VERSION SHMEM_MAJOR_VERSION
#define _SHMEM_MINOR_VERSION SHMEM_MINOR_VERSION
#define _SHMEM_MAX_NAME_LEN SHMEM_MAX_NAME_LEN
#define _SHMEM_VENDOR_STRING SHMEM_VENDOR_STRING
#define _SHMEM_CMP_EQ SHMEM_CMP_EQ
#define _SHMEM_CMP_NE SHMEM_CMP_NE
#define _SHMEM_CMP_GT SHMEM_CMP_GT
#define _SHMEM_CMP_GE SHMEM_CMP_GE
#define _SHMEM_CMP_LT SHMEM_CMP_LT
#define _SHMEM_CMP_LE SHMEM_CMP_LE
#define _SHMEM_SYNC_VALUE SHMEM_SYNC_VALUE
#define _SHMEM_BARRIER_SYNC_SIZE SHMEM_BARRIER_SYNC_SIZE
#define _SHMEM_BCAST_SYNC_SIZE SHMEM_BCAST_SYNC_SIZE
#define _SHMEM_COLLECT_SYNC_SIZE SHMEM_COLLECT_SYNC_SIZE
#define _SHMEM_REDUCE_SYNC_SIZE SHMEM_REDUCE_SYNC_SIZE
#define _SHMEM_REDUCE_MIN_WRKDATA_SIZE SHMEM_REDUCE_MIN_WRKDATA_SIZE

/* A program that starts with this is finalized when it exits with the status 0. */
void start_pes(int npes);
int _my_pe(void);
int _num_pes(void);
void *shmalloc(size_t size);
void *shmemalign(size_t alignment, size_t size);
void *shrealloc(void *ptr, size_t size);
void shfree(void *ptr);
void shmem_barrier(int PE_start, int logPE_stride, int PE_size, long *pSync);
void shmem_sync(int PE_start, int logPE_stride, int PE_size, long *pSync);
long shmem_swap(long *dest, long value, int pe);
void shmem_wait(volatile long *ivar, long cmp_value);
void shmem_wait_until(volatile long *ivar, int cmp, long cmp_value);
/* These do nothing, because caches are coherent. */
void shmem_set_cache_inv(void);
void shmem_set_cache_line_inv(void *dest);
void shmem_clear_cache_inv(void);
void shmem_clear_cache_line_inv(void *dest);
void shmem_udcflush(void);
void shmem_udcflush_line(void *dest);

/* The typed routines. A put's `dest`, a get's `source`, an atomic's target and what is waited for
 * are symmetric. Every other buffer may be any memory, managed memory included. */

__extension__ typedef float _Complex uvm_shmem_complexf;
__extension__ typedef double _Complex uvm_shmem_complexd;

/* The library cannot be passed a long double by value, so these are defined below. */
static __inline__ void shmem_longdouble_p(long double *, long double, int);
static __inline__ void shmem_ctx_longdouble_p(shmem_ctx_t, long double *, long double, int);
static __inline__ long double shmem_longdouble_g(const long double *, int);
static __inline__ long double shmem_ctx_longdouble_g(shmem_ctx_t, const long double *, int);

/* C11's type-generic forms choose a routine from a list of types, by what an argument points to. */
#if !defined(__cplusplus) && defined(__STDC_VERSION__) && __STDC_VERSION__ >= 201112L
#define UVM_SHMEM_HAS_GENERICS
#define UVM_SHMEM_BY_FIRST(types, op, typed, ...) _Generic(*(typed), types(shmem_, op))
#define UVM_SHMEM_BY_SECOND(types, op, team, typed, ...) _Generic(*(typed), types(shmem_, op))
#define UVM_SHMEM_AFTER_ANY_CTX(types, op, first, second, ...)                                    \
    UVM_SHMEM_IF_CTX(_Generic(*UVM_SHMEM_IF_CTX(second, first, first, ~), types(shmem_ctx_, op)), \
                     _Generic(*UVM_SHMEM_IF_CTX(second, first, first, ~), types(shmem_, op)),     \
                     first, ~)
#define UVM_SHMEM_IF_CTX(yes, no, first, ...) _Generic((first), shmem_ctx_t: (yes), default: (no))

#define shmem_signal_set(...) \
    UVM_SHMEM_IF_CTX(shmem_ctx_signal_set, shmem_signal_set, __VA_ARGS__)(__VA_ARGS__)
#define shmem_signal_add(...) \
    UVM_SHMEM_IF_CTX(shmem_ctx_signal_add, shmem_signal_add, __VA_ARGS__)(__VA_ARGS__)
#define shmem_sync(...) UVM_SHMEM_IF_TEAM(shmem_team_sync, shmem_sync, __VA_ARGS__, ~)(__VA_ARGS__)
#define UVM_SHMEM_IF_TEAM(yes, no, first, ...) _Generic((first), shmem_team_t: yes, default: no)
#endif

#include "shmem_typed.h"

static __inline__ void shmem_ctx_longdouble_p(shmem_ctx_t ctx, long double *dest, long double value,
                                              int pe) {
    shmem_ctx_longdouble_put(ctx, dest, &value, 1, pe);
}

static __inline__ long double shmem_ctx_longdouble_g(shmem_ctx_t ctx, const long double *source,
                                                     int pe) {
    long double value;
    shmem_ctx_longdouble_get(ctx, &value, source, 1, pe);
    return value;
}

static __inline__ void shmem_longdouble_p(long double *dest, long double value, int pe) {
    shmem_ctx_longdouble_p(SHMEM_CTX_DEFAULT, dest, value, pe);
}

static __inline__ long double shmem_longdouble_g(const long double *source, int pe) {
    return shmem_ctx_longdouble_g(SHMEM_CTX_DEFAULT, source, pe);
}

/* rocSHMEM's names. Handles are the same under both. */

typedef shmem_team_t rocshmem_team_t;
typedef shmem_team_config_t rocshmem_team_config_t;

#define ROCSHMEM_SUCCESS 0
#define ROCSHMEM_TEAM_INVALID SHMEM_TEAM_INVALID
#define ROCSHMEM_TEAM_WORLD SHMEM_TEAM_WORLD
#define ROCSHMEM_TEAM_SHARED SHMEM_TEAM_SHARED
#define ROCSHMEM_TEAM_DEFAULT_CONFIGS 0L
#define ROCSHMEM_TEAM_NUM_CONTEXTS SHMEM_TEAM_NUM_CONTEXTS

void rocshmem_init(void);
void rocshmem_finalize(void);
void rocshmem_global_exit(int status);
int rocshmem_my_pe(void);
int rocshmem_n_pes(void);
void *rocshmem_malloc(size_t size);
void rocshmem_free(void *ptr);
void rocshmem_quiet(void);
void rocshmem_barrier_all(void);
void rocshmem_sync_all(void);

int rocshmem_team_my_pe(rocshmem_team_t team);
int rocshmem_team_n_pes(rocshmem_team_t team);
int rocshmem_team_translate_pe(rocshmem_team_t src_team, int src_pe, rocshmem_team_t dest_team);
int rocshmem_team_split_strided(rocshmem_team_t parent_team, int start, int stride, int size,
                                const rocshmem_team_config_t *config, long config_mask,
                                rocshmem_team_t *new_team);
int rocshmem_team_split_2d(rocshmem_team_t parent_team, int xrange,
                           const rocshmem_team_config_t *xaxis_config, long xaxis_mask,
                           rocshmem_team_t *xaxis_team, const rocshmem_team_config_t *yaxis_config,
                           long yaxis_mask, rocshmem_team_t *yaxis_team);
/* Does nothing for ROCSHMEM_TEAM_INVALID. */
void rocshmem_team_sync(rocshmem_team_t team);
void rocshmem_team_destroy(rocshmem_team_t team);

#ifdef __cplusplus
}
#endif

#endif

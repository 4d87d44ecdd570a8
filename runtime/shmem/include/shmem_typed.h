/* The routines that exist for many types. shmem.h includes this, and says what they do.
 *
 * It is made from routines.txt in uvm's source. Change that, and not this. */

/* Puts and gets */
#define UVM_SHMEM_DECLARE(NAME, TYPE) \
    void shmem_##NAME##_put(TYPE *dest, const TYPE *source, size_t nelems, int pe); \
    void shmem_##NAME##_put_nbi(TYPE *dest, const TYPE *source, size_t nelems, int pe); \
    void shmem_##NAME##_get(TYPE *dest, const TYPE *source, size_t nelems, int pe); \
    void shmem_##NAME##_get_nbi(TYPE *dest, const TYPE *source, size_t nelems, int pe); \
    void shmem_##NAME##_p(TYPE *dest, TYPE value, int pe); \
    TYPE shmem_##NAME##_g(const TYPE *source, int pe); \
    void shmem_##NAME##_iput(TYPE *dest, const TYPE *source, ptrdiff_t dst, ptrdiff_t sst, \
        size_t nelems, int pe); \
    void shmem_##NAME##_iget(TYPE *dest, const TYPE *source, ptrdiff_t dst, ptrdiff_t sst, \
        size_t nelems, int pe); \
    void shmem_##NAME##_ibput(TYPE *dest, const TYPE *source, ptrdiff_t dst, ptrdiff_t sst, \
        size_t bsize, size_t nblocks, int pe); \
    void shmem_##NAME##_ibget(TYPE *dest, const TYPE *source, ptrdiff_t dst, ptrdiff_t sst, \
        size_t bsize, size_t nblocks, int pe); \
    void shmem_##NAME##_put_signal(TYPE *dest, const TYPE *source, size_t nelems, \
        uint64_t *sig_addr, uint64_t signal, int sig_op, int pe); \
    void shmem_##NAME##_put_signal_nbi(TYPE *dest, const TYPE *source, size_t nelems, \
        uint64_t *sig_addr, uint64_t signal, int sig_op, int pe); \
    void shmem_ctx_##NAME##_put(shmem_ctx_t ctx, TYPE *dest, const TYPE *source, size_t nelems, \
        int pe); \
    void shmem_ctx_##NAME##_put_nbi(shmem_ctx_t ctx, TYPE *dest, const TYPE *source, \
        size_t nelems, int pe); \
    void shmem_ctx_##NAME##_get(shmem_ctx_t ctx, TYPE *dest, const TYPE *source, size_t nelems, \
        int pe); \
    void shmem_ctx_##NAME##_get_nbi(shmem_ctx_t ctx, TYPE *dest, const TYPE *source, \
        size_t nelems, int pe); \
    void shmem_ctx_##NAME##_p(shmem_ctx_t ctx, TYPE *dest, TYPE value, int pe); \
    TYPE shmem_ctx_##NAME##_g(shmem_ctx_t ctx, const TYPE *source, int pe); \
    void shmem_ctx_##NAME##_iput(shmem_ctx_t ctx, TYPE *dest, const TYPE *source, ptrdiff_t dst, \
        ptrdiff_t sst, size_t nelems, int pe); \
    void shmem_ctx_##NAME##_iget(shmem_ctx_t ctx, TYPE *dest, const TYPE *source, ptrdiff_t dst, \
        ptrdiff_t sst, size_t nelems, int pe); \
    void shmem_ctx_##NAME##_ibput(shmem_ctx_t ctx, TYPE *dest, const TYPE *source, ptrdiff_t dst, \
        ptrdiff_t sst, size_t bsize, size_t nblocks, int pe); \
    void shmem_ctx_##NAME##_ibget(shmem_ctx_t ctx, TYPE *dest, const TYPE *source, ptrdiff_t dst, \
        ptrdiff_t sst, size_t bsize, size_t nblocks, int pe); \
    void shmem_ctx_##NAME##_put_signal(shmem_ctx_t ctx, TYPE *dest, const TYPE *source, \
        size_t nelems, uint64_t *sig_addr, uint64_t signal, int sig_op, int pe); \
    void shmem_ctx_##NAME##_put_signal_nbi(shmem_ctx_t ctx, TYPE *dest, const TYPE *source, \
        size_t nelems, uint64_t *sig_addr, uint64_t signal, int sig_op, int pe);
UVM_SHMEM_DECLARE(float, float) UVM_SHMEM_DECLARE(double, double)
UVM_SHMEM_DECLARE(longdouble, long double) UVM_SHMEM_DECLARE(char, char)
UVM_SHMEM_DECLARE(schar, signed char) UVM_SHMEM_DECLARE(short, short) UVM_SHMEM_DECLARE(int, int)
UVM_SHMEM_DECLARE(long, long) UVM_SHMEM_DECLARE(longlong, long long)
UVM_SHMEM_DECLARE(ptrdiff, ptrdiff_t) UVM_SHMEM_DECLARE(uchar, unsigned char)
UVM_SHMEM_DECLARE(ushort, unsigned short) UVM_SHMEM_DECLARE(uint, unsigned int)
UVM_SHMEM_DECLARE(ulong, unsigned long) UVM_SHMEM_DECLARE(ulonglong, unsigned long long)
UVM_SHMEM_DECLARE(int8, int8_t) UVM_SHMEM_DECLARE(int16, int16_t)
UVM_SHMEM_DECLARE(int32, int32_t) UVM_SHMEM_DECLARE(int64, int64_t)
UVM_SHMEM_DECLARE(uint8, uint8_t) UVM_SHMEM_DECLARE(uint16, uint16_t)
UVM_SHMEM_DECLARE(uint32, uint32_t) UVM_SHMEM_DECLARE(uint64, uint64_t)
UVM_SHMEM_DECLARE(size, size_t)
#undef UVM_SHMEM_DECLARE

/* Puts and gets of bytes, and of elements with a number of bits */
#define UVM_SHMEM_DECLARE(NAME, TYPE) \
    void shmem_put##NAME(TYPE *dest, const TYPE *source, size_t nelems, int pe); \
    void shmem_put##NAME##_nbi(TYPE *dest, const TYPE *source, size_t nelems, int pe); \
    void shmem_get##NAME(TYPE *dest, const TYPE *source, size_t nelems, int pe); \
    void shmem_get##NAME##_nbi(TYPE *dest, const TYPE *source, size_t nelems, int pe); \
    void shmem_put##NAME##_signal(TYPE *dest, const TYPE *source, size_t nelems, \
        uint64_t *sig_addr, uint64_t signal, int sig_op, int pe); \
    void shmem_put##NAME##_signal_nbi(TYPE *dest, const TYPE *source, size_t nelems, \
        uint64_t *sig_addr, uint64_t signal, int sig_op, int pe); \
    void shmem_ctx_put##NAME(shmem_ctx_t ctx, TYPE *dest, const TYPE *source, size_t nelems, \
        int pe); \
    void shmem_ctx_put##NAME##_nbi(shmem_ctx_t ctx, TYPE *dest, const TYPE *source, \
        size_t nelems, int pe); \
    void shmem_ctx_get##NAME(shmem_ctx_t ctx, TYPE *dest, const TYPE *source, size_t nelems, \
        int pe); \
    void shmem_ctx_get##NAME##_nbi(shmem_ctx_t ctx, TYPE *dest, const TYPE *source, \
        size_t nelems, int pe); \
    void shmem_ctx_put##NAME##_signal(shmem_ctx_t ctx, TYPE *dest, const TYPE *source, \
        size_t nelems, uint64_t *sig_addr, uint64_t signal, int sig_op, int pe); \
    void shmem_ctx_put##NAME##_signal_nbi(shmem_ctx_t ctx, TYPE *dest, const TYPE *source, \
        size_t nelems, uint64_t *sig_addr, uint64_t signal, int sig_op, int pe);
UVM_SHMEM_DECLARE(mem, void) UVM_SHMEM_DECLARE(8, void) UVM_SHMEM_DECLARE(16, void)
UVM_SHMEM_DECLARE(32, void) UVM_SHMEM_DECLARE(64, void) UVM_SHMEM_DECLARE(128, void)
#undef UVM_SHMEM_DECLARE

/* Strided puts and gets of elements with a number of bits */
#define UVM_SHMEM_DECLARE(NAME, TYPE) \
    void shmem_iput##NAME(TYPE *dest, const TYPE *source, ptrdiff_t dst, ptrdiff_t sst, \
        size_t nelems, int pe); \
    void shmem_iget##NAME(TYPE *dest, const TYPE *source, ptrdiff_t dst, ptrdiff_t sst, \
        size_t nelems, int pe); \
    void shmem_ibput##NAME(TYPE *dest, const TYPE *source, ptrdiff_t dst, ptrdiff_t sst, \
        size_t bsize, size_t nblocks, int pe); \
    void shmem_ibget##NAME(TYPE *dest, const TYPE *source, ptrdiff_t dst, ptrdiff_t sst, \
        size_t bsize, size_t nblocks, int pe); \
    void shmem_ctx_iput##NAME(shmem_ctx_t ctx, TYPE *dest, const TYPE *source, ptrdiff_t dst, \
        ptrdiff_t sst, size_t nelems, int pe); \
    void shmem_ctx_iget##NAME(shmem_ctx_t ctx, TYPE *dest, const TYPE *source, ptrdiff_t dst, \
        ptrdiff_t sst, size_t nelems, int pe); \
    void shmem_ctx_ibput##NAME(shmem_ctx_t ctx, TYPE *dest, const TYPE *source, ptrdiff_t dst, \
        ptrdiff_t sst, size_t bsize, size_t nblocks, int pe); \
    void shmem_ctx_ibget##NAME(shmem_ctx_t ctx, TYPE *dest, const TYPE *source, ptrdiff_t dst, \
        ptrdiff_t sst, size_t bsize, size_t nblocks, int pe);
UVM_SHMEM_DECLARE(8, void) UVM_SHMEM_DECLARE(16, void) UVM_SHMEM_DECLARE(32, void)
UVM_SHMEM_DECLARE(64, void) UVM_SHMEM_DECLARE(128, void)
#undef UVM_SHMEM_DECLARE

/* Atomic loads, stores and swaps */
#define UVM_SHMEM_DECLARE(NAME, TYPE) \
    TYPE shmem_##NAME##_atomic_fetch(const TYPE *source, int pe); \
    void shmem_##NAME##_atomic_fetch_nbi(TYPE *fetch, const TYPE *source, int pe); \
    void shmem_##NAME##_atomic_set(TYPE *dest, TYPE value, int pe); \
    TYPE shmem_##NAME##_atomic_swap(TYPE *dest, TYPE value, int pe); \
    void shmem_##NAME##_atomic_swap_nbi(TYPE *fetch, TYPE *dest, TYPE value, int pe); \
    TYPE shmem_ctx_##NAME##_atomic_fetch(shmem_ctx_t ctx, const TYPE *source, int pe); \
    void shmem_ctx_##NAME##_atomic_fetch_nbi(shmem_ctx_t ctx, TYPE *fetch, const TYPE *source, \
        int pe); \
    void shmem_ctx_##NAME##_atomic_set(shmem_ctx_t ctx, TYPE *dest, TYPE value, int pe); \
    TYPE shmem_ctx_##NAME##_atomic_swap(shmem_ctx_t ctx, TYPE *dest, TYPE value, int pe); \
    void shmem_ctx_##NAME##_atomic_swap_nbi(shmem_ctx_t ctx, TYPE *fetch, TYPE *dest, TYPE value, \
        int pe);
UVM_SHMEM_DECLARE(int, int) UVM_SHMEM_DECLARE(long, long) UVM_SHMEM_DECLARE(longlong, long long)
UVM_SHMEM_DECLARE(uint, unsigned int) UVM_SHMEM_DECLARE(ulong, unsigned long)
UVM_SHMEM_DECLARE(ulonglong, unsigned long long) UVM_SHMEM_DECLARE(int32, int32_t)
UVM_SHMEM_DECLARE(int64, int64_t) UVM_SHMEM_DECLARE(uint32, uint32_t)
UVM_SHMEM_DECLARE(uint64, uint64_t) UVM_SHMEM_DECLARE(size, size_t)
UVM_SHMEM_DECLARE(ptrdiff, ptrdiff_t) UVM_SHMEM_DECLARE(float, float)
UVM_SHMEM_DECLARE(double, double)
#undef UVM_SHMEM_DECLARE

/* Atomic arithmetic */
#define UVM_SHMEM_DECLARE(NAME, TYPE) \
    TYPE shmem_##NAME##_atomic_compare_swap(TYPE *dest, TYPE cond, TYPE value, int pe); \
    void shmem_##NAME##_atomic_compare_swap_nbi(TYPE *fetch, TYPE *dest, TYPE cond, TYPE value, \
        int pe); \
    void shmem_##NAME##_atomic_inc(TYPE *dest, int pe); \
    TYPE shmem_##NAME##_atomic_fetch_inc(TYPE *dest, int pe); \
    void shmem_##NAME##_atomic_fetch_inc_nbi(TYPE *fetch, TYPE *dest, int pe); \
    void shmem_##NAME##_atomic_add(TYPE *dest, TYPE value, int pe); \
    TYPE shmem_##NAME##_atomic_fetch_add(TYPE *dest, TYPE value, int pe); \
    void shmem_##NAME##_atomic_fetch_add_nbi(TYPE *fetch, TYPE *dest, TYPE value, int pe); \
    TYPE shmem_ctx_##NAME##_atomic_compare_swap(shmem_ctx_t ctx, TYPE *dest, TYPE cond, \
        TYPE value, int pe); \
    void shmem_ctx_##NAME##_atomic_compare_swap_nbi(shmem_ctx_t ctx, TYPE *fetch, TYPE *dest, \
        TYPE cond, TYPE value, int pe); \
    void shmem_ctx_##NAME##_atomic_inc(shmem_ctx_t ctx, TYPE *dest, int pe); \
    TYPE shmem_ctx_##NAME##_atomic_fetch_inc(shmem_ctx_t ctx, TYPE *dest, int pe); \
    void shmem_ctx_##NAME##_atomic_fetch_inc_nbi(shmem_ctx_t ctx, TYPE *fetch, TYPE *dest, \
        int pe); \
    void shmem_ctx_##NAME##_atomic_add(shmem_ctx_t ctx, TYPE *dest, TYPE value, int pe); \
    TYPE shmem_ctx_##NAME##_atomic_fetch_add(shmem_ctx_t ctx, TYPE *dest, TYPE value, int pe); \
    void shmem_ctx_##NAME##_atomic_fetch_add_nbi(shmem_ctx_t ctx, TYPE *fetch, TYPE *dest, \
        TYPE value, int pe);
UVM_SHMEM_DECLARE(int, int) UVM_SHMEM_DECLARE(long, long) UVM_SHMEM_DECLARE(longlong, long long)
UVM_SHMEM_DECLARE(uint, unsigned int) UVM_SHMEM_DECLARE(ulong, unsigned long)
UVM_SHMEM_DECLARE(ulonglong, unsigned long long) UVM_SHMEM_DECLARE(int32, int32_t)
UVM_SHMEM_DECLARE(int64, int64_t) UVM_SHMEM_DECLARE(uint32, uint32_t)
UVM_SHMEM_DECLARE(uint64, uint64_t) UVM_SHMEM_DECLARE(size, size_t)
UVM_SHMEM_DECLARE(ptrdiff, ptrdiff_t)
#undef UVM_SHMEM_DECLARE

/* Atomic operations on bits */
#define UVM_SHMEM_DECLARE(NAME, TYPE) \
    void shmem_##NAME##_atomic_and(TYPE *dest, TYPE value, int pe); \
    void shmem_##NAME##_atomic_or(TYPE *dest, TYPE value, int pe); \
    void shmem_##NAME##_atomic_xor(TYPE *dest, TYPE value, int pe); \
    TYPE shmem_##NAME##_atomic_fetch_and(TYPE *dest, TYPE value, int pe); \
    TYPE shmem_##NAME##_atomic_fetch_or(TYPE *dest, TYPE value, int pe); \
    TYPE shmem_##NAME##_atomic_fetch_xor(TYPE *dest, TYPE value, int pe); \
    void shmem_##NAME##_atomic_fetch_and_nbi(TYPE *fetch, TYPE *dest, TYPE value, int pe); \
    void shmem_##NAME##_atomic_fetch_or_nbi(TYPE *fetch, TYPE *dest, TYPE value, int pe); \
    void shmem_##NAME##_atomic_fetch_xor_nbi(TYPE *fetch, TYPE *dest, TYPE value, int pe); \
    void shmem_ctx_##NAME##_atomic_and(shmem_ctx_t ctx, TYPE *dest, TYPE value, int pe); \
    void shmem_ctx_##NAME##_atomic_or(shmem_ctx_t ctx, TYPE *dest, TYPE value, int pe); \
    void shmem_ctx_##NAME##_atomic_xor(shmem_ctx_t ctx, TYPE *dest, TYPE value, int pe); \
    TYPE shmem_ctx_##NAME##_atomic_fetch_and(shmem_ctx_t ctx, TYPE *dest, TYPE value, int pe); \
    TYPE shmem_ctx_##NAME##_atomic_fetch_or(shmem_ctx_t ctx, TYPE *dest, TYPE value, int pe); \
    TYPE shmem_ctx_##NAME##_atomic_fetch_xor(shmem_ctx_t ctx, TYPE *dest, TYPE value, int pe); \
    void shmem_ctx_##NAME##_atomic_fetch_and_nbi(shmem_ctx_t ctx, TYPE *fetch, TYPE *dest, \
        TYPE value, int pe); \
    void shmem_ctx_##NAME##_atomic_fetch_or_nbi(shmem_ctx_t ctx, TYPE *fetch, TYPE *dest, \
        TYPE value, int pe); \
    void shmem_ctx_##NAME##_atomic_fetch_xor_nbi(shmem_ctx_t ctx, TYPE *fetch, TYPE *dest, \
        TYPE value, int pe);
UVM_SHMEM_DECLARE(uint, unsigned int) UVM_SHMEM_DECLARE(ulong, unsigned long)
UVM_SHMEM_DECLARE(ulonglong, unsigned long long) UVM_SHMEM_DECLARE(int32, int32_t)
UVM_SHMEM_DECLARE(int64, int64_t) UVM_SHMEM_DECLARE(uint32, uint32_t)
UVM_SHMEM_DECLARE(uint64, uint64_t)
#undef UVM_SHMEM_DECLARE

/* Waiting and testing */
#define UVM_SHMEM_DECLARE(NAME, TYPE) \
    void shmem_##NAME##_wait_until(volatile TYPE *ivar, int cmp, TYPE cmp_value); \
    int shmem_##NAME##_test(volatile TYPE *ivar, int cmp, TYPE cmp_value); \
    void shmem_##NAME##_wait_until_all(TYPE *ivars, size_t nelems, const int *status, int cmp, \
        TYPE cmp_value); \
    void shmem_##NAME##_wait_until_all_vector(TYPE *ivars, size_t nelems, const int *status, \
        int cmp, const TYPE *cmp_values); \
    int shmem_##NAME##_test_all(TYPE *ivars, size_t nelems, const int *status, int cmp, \
        TYPE cmp_value); \
    int shmem_##NAME##_test_all_vector(TYPE *ivars, size_t nelems, const int *status, int cmp, \
        const TYPE *cmp_values); \
    size_t shmem_##NAME##_wait_until_any(TYPE *ivars, size_t nelems, const int *status, int cmp, \
        TYPE cmp_value); \
    size_t shmem_##NAME##_test_any(TYPE *ivars, size_t nelems, const int *status, int cmp, \
        TYPE cmp_value); \
    size_t shmem_##NAME##_wait_until_any_vector(TYPE *ivars, size_t nelems, const int *status, \
        int cmp, const TYPE *cmp_values); \
    size_t shmem_##NAME##_test_any_vector(TYPE *ivars, size_t nelems, const int *status, int cmp, \
        const TYPE *cmp_values); \
    size_t shmem_##NAME##_wait_until_some(TYPE *ivars, size_t nelems, size_t *indices, \
        const int *status, int cmp, TYPE cmp_value); \
    size_t shmem_##NAME##_test_some(TYPE *ivars, size_t nelems, size_t *indices, \
        const int *status, int cmp, TYPE cmp_value); \
    size_t shmem_##NAME##_wait_until_some_vector(TYPE *ivars, size_t nelems, size_t *indices, \
        const int *status, int cmp, const TYPE *cmp_values); \
    size_t shmem_##NAME##_test_some_vector(TYPE *ivars, size_t nelems, size_t *indices, \
        const int *status, int cmp, const TYPE *cmp_values);
UVM_SHMEM_DECLARE(short, short) UVM_SHMEM_DECLARE(ushort, unsigned short)
UVM_SHMEM_DECLARE(int, int) UVM_SHMEM_DECLARE(long, long) UVM_SHMEM_DECLARE(longlong, long long)
UVM_SHMEM_DECLARE(uint, unsigned int) UVM_SHMEM_DECLARE(ulong, unsigned long)
UVM_SHMEM_DECLARE(ulonglong, unsigned long long) UVM_SHMEM_DECLARE(int32, int32_t)
UVM_SHMEM_DECLARE(int64, int64_t) UVM_SHMEM_DECLARE(uint32, uint32_t)
UVM_SHMEM_DECLARE(uint64, uint64_t) UVM_SHMEM_DECLARE(size, size_t)
UVM_SHMEM_DECLARE(ptrdiff, ptrdiff_t)
#undef UVM_SHMEM_DECLARE

/* Collectives that copy */
#define UVM_SHMEM_DECLARE(NAME, TYPE) \
    int shmem_##NAME##_broadcast(shmem_team_t team, TYPE *dest, const TYPE *source, \
        size_t nelems, int PE_root); \
    int shmem_##NAME##_collect(shmem_team_t team, TYPE *dest, const TYPE *source, size_t nelems); \
    int shmem_##NAME##_fcollect(shmem_team_t team, TYPE *dest, const TYPE *source, size_t nelems); \
    int shmem_##NAME##_alltoall(shmem_team_t team, TYPE *dest, const TYPE *source, size_t nelems); \
    int shmem_##NAME##_alltoalls(shmem_team_t team, TYPE *dest, const TYPE *source, \
        ptrdiff_t dst, ptrdiff_t sst, size_t nelems);
UVM_SHMEM_DECLARE(float, float) UVM_SHMEM_DECLARE(double, double)
UVM_SHMEM_DECLARE(longdouble, long double) UVM_SHMEM_DECLARE(char, char)
UVM_SHMEM_DECLARE(schar, signed char) UVM_SHMEM_DECLARE(short, short) UVM_SHMEM_DECLARE(int, int)
UVM_SHMEM_DECLARE(long, long) UVM_SHMEM_DECLARE(longlong, long long)
UVM_SHMEM_DECLARE(ptrdiff, ptrdiff_t) UVM_SHMEM_DECLARE(uchar, unsigned char)
UVM_SHMEM_DECLARE(ushort, unsigned short) UVM_SHMEM_DECLARE(uint, unsigned int)
UVM_SHMEM_DECLARE(ulong, unsigned long) UVM_SHMEM_DECLARE(ulonglong, unsigned long long)
UVM_SHMEM_DECLARE(int8, int8_t) UVM_SHMEM_DECLARE(int16, int16_t)
UVM_SHMEM_DECLARE(int32, int32_t) UVM_SHMEM_DECLARE(int64, int64_t)
UVM_SHMEM_DECLARE(uint8, uint8_t) UVM_SHMEM_DECLARE(uint16, uint16_t)
UVM_SHMEM_DECLARE(uint32, uint32_t) UVM_SHMEM_DECLARE(uint64, uint64_t)
UVM_SHMEM_DECLARE(size, size_t)
#undef UVM_SHMEM_DECLARE

/* Collectives that copy bytes */
#define UVM_SHMEM_DECLARE(NAME, TYPE) \
    int shmem_broadcast##NAME(shmem_team_t team, TYPE *dest, const TYPE *source, size_t nelems, \
        int PE_root); \
    int shmem_collect##NAME(shmem_team_t team, TYPE *dest, const TYPE *source, size_t nelems); \
    int shmem_fcollect##NAME(shmem_team_t team, TYPE *dest, const TYPE *source, size_t nelems); \
    int shmem_alltoall##NAME(shmem_team_t team, TYPE *dest, const TYPE *source, size_t nelems); \
    int shmem_alltoalls##NAME(shmem_team_t team, TYPE *dest, const TYPE *source, ptrdiff_t dst, \
        ptrdiff_t sst, size_t nelems);
UVM_SHMEM_DECLARE(mem, void)
#undef UVM_SHMEM_DECLARE

/* Sums, products and scans */
#define UVM_SHMEM_DECLARE(NAME, TYPE) \
    int shmem_##NAME##_sum_reduce(shmem_team_t team, TYPE *dest, const TYPE *source, \
        size_t nreduce); \
    int shmem_##NAME##_prod_reduce(shmem_team_t team, TYPE *dest, const TYPE *source, \
        size_t nreduce); \
    int shmem_##NAME##_sum_inscan(shmem_team_t team, TYPE *dest, const TYPE *source, \
        size_t nelems); \
    int shmem_##NAME##_sum_exscan(shmem_team_t team, TYPE *dest, const TYPE *source, \
        size_t nelems);
UVM_SHMEM_DECLARE(float, float) UVM_SHMEM_DECLARE(double, double)
UVM_SHMEM_DECLARE(longdouble, long double) UVM_SHMEM_DECLARE(char, char)
UVM_SHMEM_DECLARE(schar, signed char) UVM_SHMEM_DECLARE(short, short) UVM_SHMEM_DECLARE(int, int)
UVM_SHMEM_DECLARE(long, long) UVM_SHMEM_DECLARE(longlong, long long)
UVM_SHMEM_DECLARE(ptrdiff, ptrdiff_t) UVM_SHMEM_DECLARE(uchar, unsigned char)
UVM_SHMEM_DECLARE(ushort, unsigned short) UVM_SHMEM_DECLARE(uint, unsigned int)
UVM_SHMEM_DECLARE(ulong, unsigned long) UVM_SHMEM_DECLARE(ulonglong, unsigned long long)
UVM_SHMEM_DECLARE(int8, int8_t) UVM_SHMEM_DECLARE(int16, int16_t)
UVM_SHMEM_DECLARE(int32, int32_t) UVM_SHMEM_DECLARE(int64, int64_t)
UVM_SHMEM_DECLARE(uint8, uint8_t) UVM_SHMEM_DECLARE(uint16, uint16_t)
UVM_SHMEM_DECLARE(uint32, uint32_t) UVM_SHMEM_DECLARE(uint64, uint64_t)
UVM_SHMEM_DECLARE(size, size_t) UVM_SHMEM_DECLARE(complexf, uvm_shmem_complexf)
UVM_SHMEM_DECLARE(complexd, uvm_shmem_complexd)
#undef UVM_SHMEM_DECLARE

/* Minima and maxima */
#define UVM_SHMEM_DECLARE(NAME, TYPE) \
    int shmem_##NAME##_min_reduce(shmem_team_t team, TYPE *dest, const TYPE *source, \
        size_t nreduce); \
    int shmem_##NAME##_max_reduce(shmem_team_t team, TYPE *dest, const TYPE *source, \
        size_t nreduce);
UVM_SHMEM_DECLARE(float, float) UVM_SHMEM_DECLARE(double, double)
UVM_SHMEM_DECLARE(longdouble, long double) UVM_SHMEM_DECLARE(char, char)
UVM_SHMEM_DECLARE(schar, signed char) UVM_SHMEM_DECLARE(short, short) UVM_SHMEM_DECLARE(int, int)
UVM_SHMEM_DECLARE(long, long) UVM_SHMEM_DECLARE(longlong, long long)
UVM_SHMEM_DECLARE(ptrdiff, ptrdiff_t) UVM_SHMEM_DECLARE(uchar, unsigned char)
UVM_SHMEM_DECLARE(ushort, unsigned short) UVM_SHMEM_DECLARE(uint, unsigned int)
UVM_SHMEM_DECLARE(ulong, unsigned long) UVM_SHMEM_DECLARE(ulonglong, unsigned long long)
UVM_SHMEM_DECLARE(int8, int8_t) UVM_SHMEM_DECLARE(int16, int16_t)
UVM_SHMEM_DECLARE(int32, int32_t) UVM_SHMEM_DECLARE(int64, int64_t)
UVM_SHMEM_DECLARE(uint8, uint8_t) UVM_SHMEM_DECLARE(uint16, uint16_t)
UVM_SHMEM_DECLARE(uint32, uint32_t) UVM_SHMEM_DECLARE(uint64, uint64_t)
UVM_SHMEM_DECLARE(size, size_t)
#undef UVM_SHMEM_DECLARE

/* Reductions of bits */
#define UVM_SHMEM_DECLARE(NAME, TYPE) \
    int shmem_##NAME##_and_reduce(shmem_team_t team, TYPE *dest, const TYPE *source, \
        size_t nreduce); \
    int shmem_##NAME##_or_reduce(shmem_team_t team, TYPE *dest, const TYPE *source, \
        size_t nreduce); \
    int shmem_##NAME##_xor_reduce(shmem_team_t team, TYPE *dest, const TYPE *source, \
        size_t nreduce);
UVM_SHMEM_DECLARE(uchar, unsigned char) UVM_SHMEM_DECLARE(ushort, unsigned short)
UVM_SHMEM_DECLARE(uint, unsigned int) UVM_SHMEM_DECLARE(ulong, unsigned long)
UVM_SHMEM_DECLARE(ulonglong, unsigned long long) UVM_SHMEM_DECLARE(int8, int8_t)
UVM_SHMEM_DECLARE(int16, int16_t) UVM_SHMEM_DECLARE(int32, int32_t)
UVM_SHMEM_DECLARE(int64, int64_t) UVM_SHMEM_DECLARE(uint8, uint8_t)
UVM_SHMEM_DECLARE(uint16, uint16_t) UVM_SHMEM_DECLARE(uint32, uint32_t)
UVM_SHMEM_DECLARE(uint64, uint64_t) UVM_SHMEM_DECLARE(size, size_t)
#undef UVM_SHMEM_DECLARE

/* Deprecated atomic loads, stores and swaps */
#define UVM_SHMEM_DECLARE(NAME, TYPE) \
    TYPE shmem_##NAME##_fetch(const TYPE *source, int pe); \
    void shmem_##NAME##_set(TYPE *dest, TYPE value, int pe); \
    TYPE shmem_##NAME##_swap(TYPE *dest, TYPE value, int pe);
UVM_SHMEM_DECLARE(int, int) UVM_SHMEM_DECLARE(long, long) UVM_SHMEM_DECLARE(longlong, long long)
UVM_SHMEM_DECLARE(float, float) UVM_SHMEM_DECLARE(double, double)
#undef UVM_SHMEM_DECLARE

/* Deprecated atomic arithmetic */
#define UVM_SHMEM_DECLARE(NAME, TYPE) \
    TYPE shmem_##NAME##_cswap(TYPE *dest, TYPE cond, TYPE value, int pe); \
    void shmem_##NAME##_inc(TYPE *dest, int pe); \
    TYPE shmem_##NAME##_finc(TYPE *dest, int pe); \
    void shmem_##NAME##_add(TYPE *dest, TYPE value, int pe); \
    TYPE shmem_##NAME##_fadd(TYPE *dest, TYPE value, int pe);
UVM_SHMEM_DECLARE(int, int) UVM_SHMEM_DECLARE(long, long) UVM_SHMEM_DECLARE(longlong, long long)
#undef UVM_SHMEM_DECLARE

/* Deprecated waiting for a change */
#define UVM_SHMEM_DECLARE(NAME, TYPE) \
    void shmem_##NAME##_wait(volatile TYPE *ivar, TYPE cmp_value);
UVM_SHMEM_DECLARE(short, short) UVM_SHMEM_DECLARE(ushort, unsigned short)
UVM_SHMEM_DECLARE(int, int) UVM_SHMEM_DECLARE(long, long) UVM_SHMEM_DECLARE(longlong, long long)
UVM_SHMEM_DECLARE(uint, unsigned int) UVM_SHMEM_DECLARE(ulong, unsigned long)
UVM_SHMEM_DECLARE(ulonglong, unsigned long long) UVM_SHMEM_DECLARE(int32, int32_t)
UVM_SHMEM_DECLARE(int64, int64_t) UVM_SHMEM_DECLARE(uint32, uint32_t)
UVM_SHMEM_DECLARE(uint64, uint64_t) UVM_SHMEM_DECLARE(size, size_t)
UVM_SHMEM_DECLARE(ptrdiff, ptrdiff_t)
#undef UVM_SHMEM_DECLARE

/* Deprecated collectives that copy within an active set */
#define UVM_SHMEM_DECLARE(NAME, TYPE) \
    void shmem_broadcast##NAME(TYPE *dest, const TYPE *source, size_t nelems, int PE_root, \
        int PE_start, int logPE_stride, int PE_size, long *pSync); \
    void shmem_collect##NAME(TYPE *dest, const TYPE *source, size_t nelems, int PE_start, \
        int logPE_stride, int PE_size, long *pSync); \
    void shmem_fcollect##NAME(TYPE *dest, const TYPE *source, size_t nelems, int PE_start, \
        int logPE_stride, int PE_size, long *pSync); \
    void shmem_alltoall##NAME(TYPE *dest, const TYPE *source, size_t nelems, int PE_start, \
        int logPE_stride, int PE_size, long *pSync); \
    void shmem_alltoalls##NAME(TYPE *dest, const TYPE *source, ptrdiff_t dst, ptrdiff_t sst, \
        size_t nelems, int PE_start, int logPE_stride, int PE_size, long *pSync);
UVM_SHMEM_DECLARE(32, void) UVM_SHMEM_DECLARE(64, void)
#undef UVM_SHMEM_DECLARE

/* Deprecated sums and products within an active set */
#define UVM_SHMEM_DECLARE(NAME, TYPE) \
    void shmem_##NAME##_sum_to_all(TYPE *dest, const TYPE *source, int nreduce, int PE_start, \
        int logPE_stride, int PE_size, TYPE *pWrk, long *pSync); \
    void shmem_##NAME##_prod_to_all(TYPE *dest, const TYPE *source, int nreduce, int PE_start, \
        int logPE_stride, int PE_size, TYPE *pWrk, long *pSync);
UVM_SHMEM_DECLARE(short, short) UVM_SHMEM_DECLARE(int, int) UVM_SHMEM_DECLARE(long, long)
UVM_SHMEM_DECLARE(longlong, long long) UVM_SHMEM_DECLARE(float, float)
UVM_SHMEM_DECLARE(double, double) UVM_SHMEM_DECLARE(longdouble, long double)
UVM_SHMEM_DECLARE(complexf, uvm_shmem_complexf) UVM_SHMEM_DECLARE(complexd, uvm_shmem_complexd)
#undef UVM_SHMEM_DECLARE

/* Deprecated minima and maxima within an active set */
#define UVM_SHMEM_DECLARE(NAME, TYPE) \
    void shmem_##NAME##_min_to_all(TYPE *dest, const TYPE *source, int nreduce, int PE_start, \
        int logPE_stride, int PE_size, TYPE *pWrk, long *pSync); \
    void shmem_##NAME##_max_to_all(TYPE *dest, const TYPE *source, int nreduce, int PE_start, \
        int logPE_stride, int PE_size, TYPE *pWrk, long *pSync);
UVM_SHMEM_DECLARE(short, short) UVM_SHMEM_DECLARE(int, int) UVM_SHMEM_DECLARE(long, long)
UVM_SHMEM_DECLARE(longlong, long long) UVM_SHMEM_DECLARE(float, float)
UVM_SHMEM_DECLARE(double, double) UVM_SHMEM_DECLARE(longdouble, long double)
#undef UVM_SHMEM_DECLARE

/* Deprecated reductions of bits within an active set */
#define UVM_SHMEM_DECLARE(NAME, TYPE) \
    void shmem_##NAME##_and_to_all(TYPE *dest, const TYPE *source, int nreduce, int PE_start, \
        int logPE_stride, int PE_size, TYPE *pWrk, long *pSync); \
    void shmem_##NAME##_or_to_all(TYPE *dest, const TYPE *source, int nreduce, int PE_start, \
        int logPE_stride, int PE_size, TYPE *pWrk, long *pSync); \
    void shmem_##NAME##_xor_to_all(TYPE *dest, const TYPE *source, int nreduce, int PE_start, \
        int logPE_stride, int PE_size, TYPE *pWrk, long *pSync);
UVM_SHMEM_DECLARE(short, short) UVM_SHMEM_DECLARE(int, int) UVM_SHMEM_DECLARE(long, long)
UVM_SHMEM_DECLARE(longlong, long long)
#undef UVM_SHMEM_DECLARE

#ifdef UVM_SHMEM_HAS_GENERICS

#define UVM_SHMEM_PUTS_AND_GETS(pre, post) \
    float: pre##float##post, double: pre##double##post, long double: pre##longdouble##post, \
    char: pre##char##post, signed char: pre##schar##post, short: pre##short##post, \
    int: pre##int##post, long: pre##long##post, long long: pre##longlong##post, \
    unsigned char: pre##uchar##post, unsigned short: pre##ushort##post, \
    unsigned int: pre##uint##post, unsigned long: pre##ulong##post, \
    unsigned long long: pre##ulonglong##post
#define shmem_put(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_PUTS_AND_GETS, \
    _put, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_put_nbi(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_PUTS_AND_GETS, \
    _put_nbi, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_get(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_PUTS_AND_GETS, \
    _get, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_get_nbi(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_PUTS_AND_GETS, \
    _get_nbi, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_p(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_PUTS_AND_GETS, \
    _p, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_g(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_PUTS_AND_GETS, \
    _g, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_iput(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_PUTS_AND_GETS, \
    _iput, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_iget(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_PUTS_AND_GETS, \
    _iget, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_ibput(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_PUTS_AND_GETS, \
    _ibput, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_ibget(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_PUTS_AND_GETS, \
    _ibget, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_put_signal(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_PUTS_AND_GETS, \
    _put_signal, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_put_signal_nbi(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_PUTS_AND_GETS, \
    _put_signal_nbi, __VA_ARGS__, ~)(__VA_ARGS__)

#define UVM_SHMEM_ATOMIC_LOADS_STORES_AND_SWAPS(pre, post) \
    int: pre##int##post, long: pre##long##post, long long: pre##longlong##post, \
    unsigned int: pre##uint##post, unsigned long: pre##ulong##post, \
    unsigned long long: pre##ulonglong##post, float: pre##float##post, double: pre##double##post
#define shmem_atomic_fetch(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_LOADS_STORES_AND_SWAPS, \
    _atomic_fetch, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_atomic_fetch_nbi(...) \
    UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_LOADS_STORES_AND_SWAPS, \
    _atomic_fetch_nbi, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_atomic_set(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_LOADS_STORES_AND_SWAPS, \
    _atomic_set, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_atomic_swap(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_LOADS_STORES_AND_SWAPS, \
    _atomic_swap, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_atomic_swap_nbi(...) \
    UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_LOADS_STORES_AND_SWAPS, \
    _atomic_swap_nbi, __VA_ARGS__, ~)(__VA_ARGS__)

#define UVM_SHMEM_ATOMIC_ARITHMETIC(pre, post) \
    int: pre##int##post, long: pre##long##post, long long: pre##longlong##post, \
    unsigned int: pre##uint##post, unsigned long: pre##ulong##post, \
    unsigned long long: pre##ulonglong##post
#define shmem_atomic_compare_swap(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_ARITHMETIC, \
    _atomic_compare_swap, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_atomic_compare_swap_nbi(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_ARITHMETIC, \
    _atomic_compare_swap_nbi, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_atomic_inc(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_ARITHMETIC, \
    _atomic_inc, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_atomic_fetch_inc(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_ARITHMETIC, \
    _atomic_fetch_inc, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_atomic_fetch_inc_nbi(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_ARITHMETIC, \
    _atomic_fetch_inc_nbi, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_atomic_add(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_ARITHMETIC, \
    _atomic_add, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_atomic_fetch_add(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_ARITHMETIC, \
    _atomic_fetch_add, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_atomic_fetch_add_nbi(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_ARITHMETIC, \
    _atomic_fetch_add_nbi, __VA_ARGS__, ~)(__VA_ARGS__)

#define UVM_SHMEM_ATOMIC_OPERATIONS_ON_BITS(pre, post) \
    unsigned int: pre##uint##post, unsigned long: pre##ulong##post, \
    unsigned long long: pre##ulonglong##post, int32_t: pre##int32##post, \
    int64_t: pre##int64##post
#define shmem_atomic_and(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_OPERATIONS_ON_BITS, \
    _atomic_and, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_atomic_or(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_OPERATIONS_ON_BITS, \
    _atomic_or, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_atomic_xor(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_OPERATIONS_ON_BITS, \
    _atomic_xor, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_atomic_fetch_and(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_OPERATIONS_ON_BITS, \
    _atomic_fetch_and, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_atomic_fetch_or(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_OPERATIONS_ON_BITS, \
    _atomic_fetch_or, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_atomic_fetch_xor(...) UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_OPERATIONS_ON_BITS, \
    _atomic_fetch_xor, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_atomic_fetch_and_nbi(...) \
    UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_OPERATIONS_ON_BITS, \
    _atomic_fetch_and_nbi, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_atomic_fetch_or_nbi(...) \
    UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_OPERATIONS_ON_BITS, \
    _atomic_fetch_or_nbi, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_atomic_fetch_xor_nbi(...) \
    UVM_SHMEM_AFTER_ANY_CTX(UVM_SHMEM_ATOMIC_OPERATIONS_ON_BITS, \
    _atomic_fetch_xor_nbi, __VA_ARGS__, ~)(__VA_ARGS__)

#define UVM_SHMEM_WAITING_AND_TESTING(pre, post) \
    short: pre##short##post, unsigned short: pre##ushort##post, int: pre##int##post, \
    long: pre##long##post, long long: pre##longlong##post, unsigned int: pre##uint##post, \
    unsigned long: pre##ulong##post, unsigned long long: pre##ulonglong##post
#define shmem_wait_until(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_WAITING_AND_TESTING, \
    _wait_until, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_test(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_WAITING_AND_TESTING, \
    _test, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_wait_until_all(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_WAITING_AND_TESTING, \
    _wait_until_all, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_wait_until_all_vector(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_WAITING_AND_TESTING, \
    _wait_until_all_vector, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_test_all(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_WAITING_AND_TESTING, \
    _test_all, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_test_all_vector(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_WAITING_AND_TESTING, \
    _test_all_vector, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_wait_until_any(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_WAITING_AND_TESTING, \
    _wait_until_any, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_test_any(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_WAITING_AND_TESTING, \
    _test_any, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_wait_until_any_vector(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_WAITING_AND_TESTING, \
    _wait_until_any_vector, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_test_any_vector(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_WAITING_AND_TESTING, \
    _test_any_vector, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_wait_until_some(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_WAITING_AND_TESTING, \
    _wait_until_some, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_test_some(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_WAITING_AND_TESTING, \
    _test_some, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_wait_until_some_vector(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_WAITING_AND_TESTING, \
    _wait_until_some_vector, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_test_some_vector(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_WAITING_AND_TESTING, \
    _test_some_vector, __VA_ARGS__, ~)(__VA_ARGS__)

#define UVM_SHMEM_COLLECTIVES_THAT_COPY(pre, post) \
    float: pre##float##post, double: pre##double##post, long double: pre##longdouble##post, \
    char: pre##char##post, signed char: pre##schar##post, short: pre##short##post, \
    int: pre##int##post, long: pre##long##post, long long: pre##longlong##post, \
    unsigned char: pre##uchar##post, unsigned short: pre##ushort##post, \
    unsigned int: pre##uint##post, unsigned long: pre##ulong##post, \
    unsigned long long: pre##ulonglong##post
#define shmem_broadcast(...) UVM_SHMEM_BY_SECOND(UVM_SHMEM_COLLECTIVES_THAT_COPY, \
    _broadcast, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_collect(...) UVM_SHMEM_BY_SECOND(UVM_SHMEM_COLLECTIVES_THAT_COPY, \
    _collect, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_fcollect(...) UVM_SHMEM_BY_SECOND(UVM_SHMEM_COLLECTIVES_THAT_COPY, \
    _fcollect, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_alltoall(...) UVM_SHMEM_BY_SECOND(UVM_SHMEM_COLLECTIVES_THAT_COPY, \
    _alltoall, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_alltoalls(...) UVM_SHMEM_BY_SECOND(UVM_SHMEM_COLLECTIVES_THAT_COPY, \
    _alltoalls, __VA_ARGS__, ~)(__VA_ARGS__)

#define UVM_SHMEM_SUMS_PRODUCTS_AND_SCANS(pre, post) \
    float: pre##float##post, double: pre##double##post, long double: pre##longdouble##post, \
    char: pre##char##post, signed char: pre##schar##post, short: pre##short##post, \
    int: pre##int##post, long: pre##long##post, long long: pre##longlong##post, \
    unsigned char: pre##uchar##post, unsigned short: pre##ushort##post, \
    unsigned int: pre##uint##post, unsigned long: pre##ulong##post, \
    unsigned long long: pre##ulonglong##post, uvm_shmem_complexf: pre##complexf##post, \
    uvm_shmem_complexd: pre##complexd##post
#define shmem_sum_reduce(...) UVM_SHMEM_BY_SECOND(UVM_SHMEM_SUMS_PRODUCTS_AND_SCANS, \
    _sum_reduce, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_prod_reduce(...) UVM_SHMEM_BY_SECOND(UVM_SHMEM_SUMS_PRODUCTS_AND_SCANS, \
    _prod_reduce, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_sum_inscan(...) UVM_SHMEM_BY_SECOND(UVM_SHMEM_SUMS_PRODUCTS_AND_SCANS, \
    _sum_inscan, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_sum_exscan(...) UVM_SHMEM_BY_SECOND(UVM_SHMEM_SUMS_PRODUCTS_AND_SCANS, \
    _sum_exscan, __VA_ARGS__, ~)(__VA_ARGS__)

#define UVM_SHMEM_MINIMA_AND_MAXIMA(pre, post) \
    float: pre##float##post, double: pre##double##post, long double: pre##longdouble##post, \
    char: pre##char##post, signed char: pre##schar##post, short: pre##short##post, \
    int: pre##int##post, long: pre##long##post, long long: pre##longlong##post, \
    unsigned char: pre##uchar##post, unsigned short: pre##ushort##post, \
    unsigned int: pre##uint##post, unsigned long: pre##ulong##post, \
    unsigned long long: pre##ulonglong##post
#define shmem_min_reduce(...) UVM_SHMEM_BY_SECOND(UVM_SHMEM_MINIMA_AND_MAXIMA, \
    _min_reduce, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_max_reduce(...) UVM_SHMEM_BY_SECOND(UVM_SHMEM_MINIMA_AND_MAXIMA, \
    _max_reduce, __VA_ARGS__, ~)(__VA_ARGS__)

#define UVM_SHMEM_REDUCTIONS_OF_BITS(pre, post) \
    unsigned char: pre##uchar##post, unsigned short: pre##ushort##post, \
    unsigned int: pre##uint##post, unsigned long: pre##ulong##post, \
    unsigned long long: pre##ulonglong##post, int8_t: pre##int8##post, int16_t: pre##int16##post, \
    int32_t: pre##int32##post, int64_t: pre##int64##post
#define shmem_and_reduce(...) UVM_SHMEM_BY_SECOND(UVM_SHMEM_REDUCTIONS_OF_BITS, \
    _and_reduce, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_or_reduce(...) UVM_SHMEM_BY_SECOND(UVM_SHMEM_REDUCTIONS_OF_BITS, \
    _or_reduce, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_xor_reduce(...) UVM_SHMEM_BY_SECOND(UVM_SHMEM_REDUCTIONS_OF_BITS, \
    _xor_reduce, __VA_ARGS__, ~)(__VA_ARGS__)

#define UVM_SHMEM_DEPRECATED_ATOMIC_LOADS_STORES_AND_SWAPS(pre, post) \
    int: pre##int##post, long: pre##long##post, long long: pre##longlong##post, \
    float: pre##float##post, double: pre##double##post
#define shmem_fetch(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_DEPRECATED_ATOMIC_LOADS_STORES_AND_SWAPS, \
    _fetch, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_set(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_DEPRECATED_ATOMIC_LOADS_STORES_AND_SWAPS, \
    _set, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_swap(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_DEPRECATED_ATOMIC_LOADS_STORES_AND_SWAPS, \
    _swap, __VA_ARGS__, ~)(__VA_ARGS__)

#define UVM_SHMEM_DEPRECATED_ATOMIC_ARITHMETIC(pre, post) \
    int: pre##int##post, long: pre##long##post, long long: pre##longlong##post
#define shmem_cswap(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_DEPRECATED_ATOMIC_ARITHMETIC, \
    _cswap, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_inc(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_DEPRECATED_ATOMIC_ARITHMETIC, \
    _inc, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_finc(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_DEPRECATED_ATOMIC_ARITHMETIC, \
    _finc, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_add(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_DEPRECATED_ATOMIC_ARITHMETIC, \
    _add, __VA_ARGS__, ~)(__VA_ARGS__)
#define shmem_fadd(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_DEPRECATED_ATOMIC_ARITHMETIC, \
    _fadd, __VA_ARGS__, ~)(__VA_ARGS__)

#define UVM_SHMEM_DEPRECATED_WAITING_FOR_A_CHANGE(pre, post) \
    short: pre##short##post, unsigned short: pre##ushort##post, int: pre##int##post, \
    long: pre##long##post, long long: pre##longlong##post, unsigned int: pre##uint##post, \
    unsigned long: pre##ulong##post, unsigned long long: pre##ulonglong##post
#define shmem_wait(...) UVM_SHMEM_BY_FIRST(UVM_SHMEM_DEPRECATED_WAITING_FOR_A_CHANGE, \
    _wait, __VA_ARGS__, ~)(__VA_ARGS__)

#endif

/* What the tests of the families of routines share. */
#ifndef FAMILIES_H
#define FAMILIES_H

#include <shmem.h>
#include <string.h>

#include "../check.h"

#define WORLD SHMEM_TEAM_WORLD
#define INVALID SHMEM_TEAM_INVALID

extern int me, pes, next, previous;
/* The world backwards, and a context of it. */
extern shmem_team_t reversed;
extern shmem_ctx_t backwards;

void test_atomics(void), test_collectives(void), test_heap(void), test_locks(void);
void test_rma(void), test_teams(void), test_waiting(void);

/* The specification's sets of types, written out here so that they check the library's table. */
#define BITWISE_ATOMIC_TYPES(X)                                                                   \
    X(uint, unsigned) X(ulong, unsigned long) X(ulonglong, unsigned long long) X(int32, int32_t)  \
    X(int64, int64_t) X(uint32, uint32_t) X(uint64, uint64_t)
#define ATOMIC_TYPES(X)                                                                           \
    BITWISE_ATOMIC_TYPES(X) X(int, int) X(long, long) X(longlong, long long) X(size, size_t)      \
    X(ptrdiff, ptrdiff_t)
#define BITWISE_TYPES(X)                                                                          \
    BITWISE_ATOMIC_TYPES(X) X(uchar, unsigned char) X(ushort, unsigned short) X(int8, int8_t)     \
    X(int16, int16_t) X(uint8, uint8_t) X(uint16, uint16_t) X(size, size_t)
#define STANDARD_TYPES(X)                                                                         \
    BITWISE_TYPES(X) X(char, char) X(schar, signed char) X(short, short) X(int, int)              \
    X(long, long) X(longlong, long long) X(ptrdiff, ptrdiff_t) X(float, float) X(double, double)  \
    X(longdouble, long double)

/* The ways to call a routine. */
#define NAMED(NAME, op, ...) shmem_##NAME##_##op(__VA_ARGS__)
#define GENERIC(NAME, op, ...) shmem_##op(__VA_ARGS__)
#define IN_BOTH_WAYS(TEST, NAME, T) TEST(NAME, T, NAMED) TEST(NAME, T, GENERIC)

/* The same for one that ends with a PE, which these take first, by its world rank. */
#define NAMED_TO(NAME, op, pe, ...) shmem_##NAME##_##op(__VA_ARGS__, pe)
#define GENERIC_TO(NAME, op, pe, ...) shmem_##op(__VA_ARGS__, pe)
#define NAMED_CTX(NAME, op, pe, ...) shmem_ctx_##NAME##_##op(backwards, __VA_ARGS__, pes - 1 - (pe))
#define GENERIC_CTX(NAME, op, pe, ...) shmem_##op(backwards, __VA_ARGS__, pes - 1 - (pe))
#define IN_ALL_WAYS(TEST, NAME, T)                                                                \
    TEST(NAME, T, NAMED_TO) TEST(NAME, T, GENERIC_TO) TEST(NAME, T, NAMED_CTX)                    \
    TEST(NAME, T, GENERIC_CTX)

/* A value that is negative or huge, and so has bits in all of its type's bytes. */
#define VALUE(T, pe, index) ((T)(-1 - 10 * (pe) - (index)))

#endif

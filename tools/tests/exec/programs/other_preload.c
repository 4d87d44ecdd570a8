/* Another preloaded library, which wraps one function of the C library and one of the driver. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

int puts(const char *text) {
    int (*next)(const char *) = dlsym(RTLD_NEXT, "puts");
    return next == puts ? -1 : printf("wrapped ") + next(text);
}

int cuMemGetInfo_v2(size_t *left, size_t *total) {
    int (*real)(size_t *, size_t *) = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuMemGetInfo_v2");
    printf("asked, ");
    return real(left, total);
}

/* Allocates twice the GPU's share, by each way of finding the driver, and prints the card's size. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

typedef int Allocate(size_t *, size_t), Sizes(size_t *, size_t *);
typedef int Find(const char *, void *, int, unsigned long long, int *);
int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
Allocate cuMemAlloc_v2;
Sizes cuMemGetInfo_v2;

#define OK(call) \
    if (call) exit(printf("%s failed\n", #call))

static void use(const char *way, Allocate *allocate, Sizes *sizes) {
    size_t start, left, total;
    OK(allocate(&start, 32 << 20));
    OK(sizes(&left, &total));
    printf("%s: %zu MiB\n", way, total >> 20);
}

int main(void) {
    void *context, *driver = dlopen("libcuda.so.1", RTLD_LAZY);
    OK(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context));
    use("linked", cuMemAlloc_v2, cuMemGetInfo_v2);
    use("dlsym", dlsym(driver, "cuMemAlloc_v2"), dlsym(driver, "cuMemGetInfo_v2"));

    Find *find = dlsym(driver, "cuGetProcAddress_v2");
    Allocate *allocate;
    Sizes *sizes;
    OK(find("cuGetProcAddress", &find, 12000, 0, NULL));
    OK(find("cuMemAlloc", &allocate, 12000, 0, NULL) || find("cuMemGetInfo", &sizes, 3020, 2, NULL));
    use("cuGetProcAddress", allocate, sizes);

    int status;
    size_t start;
    fflush(stdout);
    if (fork() == 0) _exit(allocate(&start, 1) && write(1, "forked\n", 7) == 7 ? 0 : 1);
    wait(&status);
    return status != 0;
}

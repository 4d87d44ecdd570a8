"""Exits while another thread allocates, after a second interpreter has come and gone."""

import contextlib
import ctypes
import importlib
import threading

for name in ["_xxsubinterpreters", "_interpreters"]:
    with contextlib.suppress(ImportError):
        interpreters = importlib.import_module(name)
        interpreters.destroy(interpreters.create())

cuda, has_begun = ctypes.CDLL("libcuda.so.1"), threading.Event()
context, address, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(4 << 20)
assert cuda.cuInit(0) == 0
assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0


def allocate():
    cuda.cuCtxPushCurrent_v2(context)
    while cuda.cuMemAlloc_v2(ctypes.byref(address), size) == cuda.cuMemFree_v2(address) == 0:
        has_begun.set()


threading.Thread(target=allocate, daemon=True).start()
assert has_begun.wait(60)
sum(range(1_000_000))

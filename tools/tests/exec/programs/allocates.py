"""Allocates with and without the interpreter's lock, beside a thread that keeps wanting it."""

import ctypes
import threading

releasing, keeping = ctypes.CDLL("libcuda.so.1"), ctypes.PyDLL("libcuda.so.1")
context, address, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(4 << 20)
assert releasing.cuInit(0) == 0
assert releasing.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert releasing.cuCtxPushCurrent_v2(context) == 0

assert releasing.cuMemAlloc_v2(ctypes.byref(address), size) == 0
threading.Thread(target=lambda: any(False for _ in iter(int, 1)), daemon=True).start()
assert keeping.cuMemAlloc_v2(ctypes.byref(address), size) == 0

"""Unified virtual memory: arrays that have one address on the host and on its devices.

Start from `Runtime`. `uvm.torch.offload` runs a PyTorch model that is larger than its budget.
"""

from . import _native
from ._array import Array
from ._device import CudaDevice, Device, ThreadDevice
from ._errors import Error, ErrorKind
from ._files import save
from ._loan import Lent
from ._location import HOST, Location
from ._reports import Counters, RangeInfo
from ._runtime import Advice, Runtime
from ._size import CHUNK_SIZE, GIB, KIB, MIB, TIB, parse_size
from ._stream import Event, Stream

__version__ = _native.VERSION

__all__ = [
    "CHUNK_SIZE",
    "GIB",
    "HOST",
    "KIB",
    "MIB",
    "TIB",
    "Advice",
    "Array",
    "Counters",
    "CudaDevice",
    "Device",
    "Error",
    "ErrorKind",
    "Event",
    "Lent",
    "Location",
    "RangeInfo",
    "Runtime",
    "Stream",
    "ThreadDevice",
    "parse_size",
    "save",
]

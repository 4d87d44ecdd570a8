"""The runtime: devices, and the memory that they share with the host."""

import contextlib
import enum
import math
from collections.abc import Iterable, Iterator
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _files, _native, _signals
from ._array import Array, memory_behind, memory_of
from ._device import CudaDevice, Device, ThreadDevice
from ._location import Location, Places
from ._reports import Counters, RangeInfo
from ._size import Size, count, in_bytes
from ._stream import BusyStreams, Stream

Shape: TypeAlias = int | Iterable[int]


class Advice(enum.Enum):
    """A hint about how a range will be used. Advice changes speed, never contents."""

    READ_MOSTLY = enum.auto()
    """Reads, prefetches and read-only loans make copies, and evicting one copies nothing back."""
    UNSET_READ_MOSTLY = enum.auto()
    PREFERRED_LOCATION = enum.auto()
    """Data at the location that is given is evicted last."""
    UNSET_PREFERRED_LOCATION = enum.auto()
    ACCESSED_BY = enum.auto()
    """The location that is given reaches the range where it is, if it can."""
    UNSET_ACCESSED_BY = enum.auto()


class Runtime:
    """A set of devices with their pools and counters. It lasts as long as its arrays.

    Args:
        devices: One at least. They are numbered from 0.
        eviction: `"adaptive"` or `"fifo"`.
        read_ahead: The most chunks that one fault may bring; 0 turns read-ahead off.
        copy_lanes: How many threads copy at once.
        warm_reserve: How much free host memory is kept ready for data that comes back.
        trace: A file in which to record faults and migrations, for `uvm report`.

    The `UVM_*` environment variables override these.
    """

    def __init__(
        self,
        *devices: ThreadDevice | CudaDevice,
        eviction: str = "adaptive",
        read_ahead: int | None = None,
        copy_lanes: int | None = None,
        warm_reserve: Size | None = None,
        trace: _files.Path | None = None,
    ) -> None:
        for device in devices:
            if not isinstance(device, ThreadDevice | CudaDevice):
                raise TypeError(f"expected a uvm.ThreadDevice or a uvm.CudaDevice, not {device!r}")
        self._native = _native.Runtime(
            [device._config() for device in devices],
            eviction,
            None if read_ahead is None else count("read_ahead", read_ahead),
            None if copy_lanes is None else count("copy_lanes", copy_lanes),
            None if warm_reserve is None else in_bytes("warm_reserve", warm_reserve),
            trace,
        )
        self._places, self._busy = Places(len(devices)), BusyStreams()
        if self._native.uses_signals():
            _signals.stay_ahead_of_faulthandler()

    def devices(self) -> list[Device]:
        """The devices, in order."""
        return [self.device(index) for index in range(self._places.devices)]

    def device(self, index: SupportsIndex = 0) -> Device:
        """The device numbered `index`."""
        index = self._places.number(index)
        return Device(self._native.device(index), index, self._places, self._busy)

    def stream(self, device: SupportsIndex = 0) -> Stream:
        """A new stream on the device numbered `device`."""
        return self.device(device).stream()

    def zeroed(self, shape: Shape, dtype: DTypeLike = float) -> Array:
        """A managed array of zeros. It takes whole chunks, but none until they are touched."""
        return self._allocate(shape, dtype, force_host=False)

    def alloc_from(self, values: ArrayLike) -> Array:
        """A managed copy of `values`, on the host."""
        return self._copy(values, force_host=False)

    def host_buffer(self, shape: Shape, dtype: DTypeLike = float) -> Array:
        """An array of zeros that stays on the host for life. Devices reach it there."""
        return self._allocate(shape, dtype, force_host=True)

    def host_buffer_from(self, values: ArrayLike) -> Array:
        """A force-host copy of `values`."""
        return self._copy(values, force_host=True)

    def load(self, path: _files.Path, dtype: DTypeLike | None = None) -> Array:
        """A managed copy of the array in a `.npy` file.

        The format keeps bfloat16 and its like as raw bytes, and `dtype` says what they were. It
        converts nothing: a file of another type is refused.
        """
        return self.alloc_from(_files.map_file(path, dtype))

    def advise(self, array: Array, advice: Advice, location: Location | None = None) -> None:
        """Gives `advice` for every chunk that `array` overlaps."""
        if not isinstance(advice, Advice):
            raise TypeError(f"expected a uvm.Advice, not {advice!r}")
        place = None if location is None else self._places.to_place(location)
        self._native.advise(memory_of(array), advice.name, place)

    def query(self, array: Array) -> RangeInfo:
        """The advice on `array`, and where each of its chunks is now."""
        return RangeInfo._from_native(self._native.query(memory_of(array)), self._places)

    @contextlib.contextmanager
    def hold(self, array: Array | NDArray[Any]) -> Iterator[None]:
        """Keeps an array, or a NumPy view of one, on the host, so that system calls can use it."""
        hold = self._native.hold(memory_behind(array))
        try:
            yield
        finally:
            hold.release()

    def set_name(self, array: Array, name: str) -> None:
        """Names the allocation that `array` lies in, for traces."""
        self._native.set_name(memory_of(array), name)

    def synchronize(self) -> None:
        """Waits for everything that has been queued on any of the runtime's streams."""
        self._busy.wait()
        self._native.synchronize()

    def counters(self) -> Counters:
        """What has happened since the runtime was built."""
        return Counters._from_native(self._native.counters())

    def is_user_mode_only(self) -> bool:
        """Whether system calls on managed memory need a hold, as they do for ordinary users."""
        return self._native.is_user_mode_only()

    def _allocate(self, shape: Shape, dtype: DTypeLike, *, force_host: bool) -> Array:
        dtype = np.dtype(dtype)
        if dtype.hasobject or not dtype.itemsize:
            raise TypeError(f"an array holds plain data of a fixed size, not {dtype}")
        axes = shape if isinstance(shape, Iterable) else [shape]
        lengths = tuple(count("shape", length) for length in axes)
        size = count("the array's size", math.prod(lengths) * dtype.itemsize)
        memory = self._native.allocate(size, force_host)
        return Array(lengths + dtype.shape, dtype.base, True, memory)

    def _copy(self, values: ArrayLike, *, force_host: bool) -> Array:
        values = np.asarray(values)
        array = self._allocate(values.shape, values.dtype, force_host=force_host)
        # Populating it in one job is faster than by faults, and running out is then an error.
        with self.hold(array):
            np.asarray(array)[...] = values
        return array

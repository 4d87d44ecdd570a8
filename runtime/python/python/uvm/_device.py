"""Devices, before and after a runtime opens them."""

import dataclasses
from contextlib import AbstractContextManager

from . import _loan, _native
from ._array import Array
from ._location import Places
from ._size import Size, count, in_bytes
from ._stream import BusyStreams, Stream


@dataclasses.dataclass(frozen=True)
class ThreadDevice:
    """A device whose memory is a pool in the host's. It needs no GPU, and chunks really migrate."""

    capacity: Size

    def _config(self) -> _native.DeviceConfig:
        return _native.DeviceConfig.threads(in_bytes("capacity", self.capacity))


@dataclasses.dataclass(frozen=True)
class CudaDevice:
    """An NVIDIA GPU. A runtime can have one."""

    ordinal: int = 0
    _: dataclasses.KW_ONLY
    capacity: Size | None = None
    """The most GPU memory that the runtime uses."""
    pinned_limit: Size | None = None
    """The most host memory that is pinned for fast copies."""
    check: bool = False
    """Whether the GPU faults when it uses memory beyond what was lent. It costs speed."""

    def _config(self) -> _native.DeviceConfig:
        return _native.DeviceConfig.cuda(
            count("ordinal", self.ordinal),
            None if self.capacity is None else in_bytes("capacity", self.capacity),
            None if self.pinned_limit is None else in_bytes("pinned_limit", self.pinned_limit),
            self.check,
        )


class Device:
    """One of a runtime's devices. It equals its number, and can stand for it in that runtime."""

    def __init__(
        self, native: _native.Device, index: int, places: Places, busy: BusyStreams
    ) -> None:
        self._native, self._index, self._places, self._busy = native, index, places, busy

    @property
    def index(self) -> int:
        """Its number in the runtime."""
        return self._index

    @property
    def kind(self) -> str:
        """`"threads"` or `"cuda"`."""
        return self._native.kind()

    @property
    def name(self) -> str:
        """A name for people, such as the card's."""
        return self._native.name()

    @property
    def capacity(self) -> int:
        """The most that its pool holds, in bytes."""
        return self._native.capacity()

    @property
    def extent(self) -> int:
        """The bytes in which its capacity is taken and freed: a chunk, or on a GPU up to 16."""
        return self._native.extent()

    @property
    def ordinal(self) -> int | None:
        """CUDA's number for it, if it is a GPU."""
        return self._native.ordinal()

    def stream(self) -> Stream:
        """A new stream."""
        return Stream(self._native.stream(), self._places, self._busy)

    def lend(self, *arrays: Array) -> AbstractContextManager[tuple[_loan.Lent, ...]]:
        """Lends `arrays` to the device for a `with` block, which gets a `Lent` for each.

        They are ready when the block starts. Each stays until the block has ended, the tensors
        made from it are gone, and the GPU has done the work that was queued by then on any stream.
        Pass `array.read_only()` for one that will not be written.

        What does not fit beside this thread's other loans, and what is held, is reached in place.
        Room that other threads' loans take is waited for, and Ctrl-C does not interrupt that.
        """
        return _loan.lend(self._native, arrays)

    def __index__(self) -> int:
        return self._index

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Device):
            return self._places is other._places and self._index == other._index
        return self._index == other

    def __hash__(self) -> int:
        return hash(self._index)

    def __repr__(self) -> str:
        return f"<uvm.Device {self._index}: {self.name}, {_native.format_size(self.capacity)}>"

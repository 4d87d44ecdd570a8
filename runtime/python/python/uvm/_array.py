"""Arrays: memory with a shape and a dtype."""

import math
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray
from typing_extensions import Self

from . import _dlpack, _native
from ._errors import Error, ErrorKind
from ._size import MIB


class _Bytes:
    """The base of a NumPy view, which keeps the memory alive."""

    def __init__(self, memory: _native.Memory, writable: bool) -> None:
        self._memory = memory
        self.__array_interface__ = {
            "version": 3,
            "shape": (memory.size,),
            "typestr": "|u1",
            "data": (memory.address, not writable),
        }


class _Staged(np.ndarray[Any, Any]):
    """A view that is written to a file through a buffer, since a system call cannot fault."""

    def tofile(self, file: Any, /, *_: object) -> None:
        flags: Any = ["external_loop", "buffered", "zerosize_ok"]
        for piece in np.nditer(np.asarray(self), flags, buffersize=MIB // self.itemsize + 1):
            file.write(np.asarray(piece).tobytes())


class Array(_dlpack.Producer):
    """A C-contiguous array in managed or force-host memory. A `Runtime` makes them.

    `numpy.asarray` views it on the host, and `Device.lend` on a device. The memory lasts until the
    array, its slices, its views and its tensors are all gone.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        writable: bool,
        memory: _native.Memory,
    ) -> None:
        self._shape, self._dtype, self._writable = shape, dtype, writable
        self._memory = memory

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return self._dtype

    @property
    def writable(self) -> bool:
        """Whether its views and loans may write."""
        return self._writable

    @property
    def address(self) -> int:
        """The address of the first element, which is the same on the host and on every device."""
        return self._memory.address

    @property
    def nbytes(self) -> int:
        """The size of the elements together."""
        return self._memory.size

    @property
    def is_force_host(self) -> bool:
        """Whether it stays on the host for life."""
        return self._memory.is_force_host

    def read_only(self) -> Self:
        """The same memory, to be viewed or lent for reading only."""
        return type(self)(self.shape, self.dtype, False, self._memory)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no length")
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Self:
        """Consecutive rows, in the same memory."""
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError(
                f"a uvm.Array takes only [start:stop], not {rows!r}: index numpy.asarray(array)"
            )
        chosen = range(len(self))[rows]
        row = math.prod(self.shape[1:]) * self.dtype.itemsize
        memory = self._memory.part(chosen.start * row, len(chosen) * row)
        shape = (len(chosen), *self.shape[1:])
        return type(self)(shape, self.dtype, self.writable, memory)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        self._prepare_for_host()
        base = np.asarray(_Bytes(self._memory, self.writable))
        view: NDArray[Any] = np.ndarray(self.shape, self.dtype, base)
        # NumPy 1 never passes `copy`, and its `asarray` has no such argument.
        return np.asarray(view, dtype) if copy is None else np.array(view, dtype, copy=copy)

    def __array_function__(
        self, function: Any, types: Iterable[type], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Lets `numpy.save` work for an ordinary user. Other functions work as they always do."""
        is_ours = all(issubclass(kind, Array | np.ndarray) for kind in types)
        if not (is_ours and hasattr(function, "__wrapped__")):
            return NotImplemented
        if function is np.save:
            staged = np.asarray(self).view(_Staged)
            args = [staged if value is self else value for value in args]
            kwargs = {key: staged if value is self else value for key, value in kwargs.items()}
        return function.__wrapped__(*args, **kwargs)

    def __repr__(self) -> str:
        # Showing the elements would migrate them.
        kind = "force-host" if self.is_force_host else "managed"
        return f"<uvm.Array {self.shape} {self.dtype}, {kind}, at {self.address:#x}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a uvm.Array cannot be pickled or copied: use numpy.array(array)")

    def _export(self, *, versioned: bool) -> object:
        self._prepare_for_host()
        return self._capsule(None, None, versioned)

    def _copy(self) -> NDArray[Any]:
        return np.array(self)

    def _capsule(self, ordinal: int | None, loan: _native.Loan | None, versioned: bool) -> object:
        code, bits = _dlpack.type_code(self.dtype), 8 * self.dtype.itemsize
        description = _dlpack.Description(self.shape, code, bits, ordinal, self.writable, versioned)
        return self._memory.export(description, loan)

    def _prepare_for_host(self) -> None:
        """Raises an error where a touch would kill the process."""
        _native.check_process()
        if not self.is_force_host and self._memory.is_lent():
            raise Error(
                "the array is lent to a GPU: leave the `with` block, and delete the tensors that "
                "were made from it there",
                ErrorKind.INVALID_OPERATION,
            )
        self._memory.settle(self.writable)


def memory_behind(array: Array | NDArray[Any]) -> _native.Memory:
    """The memory of an array, or the part of it from a NumPy view's first byte to its last."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    # `as_strided` and its like put an object of their own in the chain.
    if isinstance(array, np.ndarray) and isinstance(inner := getattr(owner, "base", 0), np.ndarray):
        return memory_behind(inner)
    if not isinstance(array, np.ndarray) or not isinstance(owner, _Bytes):
        return memory_of(array)
    if not array.size:
        return owner._memory.part(0, 0)
    reaches = [(length - 1) * step for length, step in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(min(reach, 0) for reach in reaches) - owner._memory.address
    return owner._memory.part(start, sum(map(abs, reaches)) + array.itemsize)


def memory_of(array: object) -> _native.Memory:
    """The memory of an argument that must be an array."""
    if not isinstance(array, Array):
        raise TypeError(f"expected a uvm.Array or a slice of one, not {type(array).__name__}")
    return array._memory

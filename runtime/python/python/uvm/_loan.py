"""Lending arrays to a device."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _dlpack, _native
from ._array import Array, memory_of


class Lent(_dlpack.Producer):
    """An array that is on a device. Pass it to `from_dlpack` of PyTorch, CuPy or another library.

    That gives a CUDA tensor on a GPU and a CPU tensor on a thread device, at the array's address.
    """

    def __init__(self, array: Array, ordinal: int | None, loan: _native.Loan) -> None:
        self._array, self._ordinal, self._loan = array, ordinal, loan

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return self._array.dtype

    @property
    def address(self) -> int:
        """The address of the first element, for kernels that take a pointer."""
        return self._array.address

    @property
    def nbytes(self) -> int:
        """The size of the elements together."""
        return self._array.nbytes

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(
            "a uvm.Lent is on a device: pass it to from_dlpack, or view the array after the block"
        )

    def _copy(self) -> NDArray[Any]:
        return self._array._copy() if self._ordinal is None else super()._copy()

    def _export(self, *, versioned: bool) -> object:
        return self._array._capsule(self._ordinal, self._loan, versioned)


@contextlib.contextmanager
def lend(device: _native.Device, arrays: Sequence[Array]) -> Iterator[tuple[Lent, ...]]:
    """See `Device.lend`."""
    ranges = [(memory_of(array), array.writable) for array in arrays]
    for array in arrays:
        array._memory.settle(array.writable)
    ordinal = device.ordinal()
    loans = list(zip(arrays, device.lend(ranges), strict=True))
    try:
        yield tuple(Lent(array, ordinal, loan) for array, loan in loans)
    finally:
        for _, loan in loans:
            loan.close()
    # A touch of managed memory waits for the GPU by itself. One of force-host memory cannot.
    for array in arrays:
        if array.is_force_host:
            array._memory.settle(True)

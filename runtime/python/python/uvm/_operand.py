"""The arrays that a copy or a fill takes, whichever library made them."""

import dataclasses
import math
from typing import Any

import numpy as np

from . import _native
from ._array import Array
from ._errors import Error, ErrorKind
from ._loan import Lent


@dataclasses.dataclass(frozen=True)
class Operand:
    """C-contiguous memory, and the object that keeps it allocated."""

    owner: object
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    writable: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @staticmethod
    def of(array: object, stream: _native.Stream, *, writing: bool) -> "Operand":
        """Describes `array`, once the GPU work that may be using it has ended."""
        if isinstance(array, Lent):
            array = array._array
        if isinstance(array, Array):
            operand = Operand(array, array.address, array.shape, array.dtype, array.writable)
            array._memory.settle(writing)
            on_gpu = array._memory.is_lent()
        elif on_gpu := hasattr(array, "__cuda_array_interface__"):
            operand = _from_interface(array, getattr(array, "__cuda_array_interface__", {}))
        else:
            view = _view(array)
            operand = _from_interface(view, view.__array_interface__, view.dtype)
        if writing and not operand.writable:
            raise Error("the destination is read-only", ErrorKind.INVALID_VALUE)
        if on_gpu and operand.nbytes:
            stream.wait_for_gpu_at(operand.address)
        return operand


def _view(array: Any) -> np.ndarray[Any, Any]:
    """The memory of an array on the host, uncopied."""
    if isinstance(array, np.ndarray):
        return array
    return np.from_dlpack(array) if hasattr(array, "__dlpack__") else np.asarray(memoryview(array))


def _from_interface(
    owner: object, interface: dict[str, Any], dtype: np.dtype[Any] | None = None
) -> Operand:
    dtype = np.dtype(interface["typestr"]) if dtype is None else dtype
    if dtype.hasobject or not dtype.itemsize:
        raise TypeError(f"only plain data of a fixed size can be copied, not {dtype}")
    shape = tuple(interface["shape"])
    for axis, stride in enumerate(interface.get("strides") or ()):
        contiguous = math.prod(shape[axis + 1 :]) * dtype.itemsize
        if all(shape) and shape[axis] > 1 and stride != contiguous:
            raise Error("the array is not C-contiguous", ErrorKind.INVALID_VALUE)
    address, read_only = interface["data"]
    return Operand(owner, address, shape, dtype, not read_only)

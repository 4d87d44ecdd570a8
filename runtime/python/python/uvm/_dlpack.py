"""The part of the DLPack protocol that arrays and their loans have in common."""

import abc
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_CPU, _CUDA = 1, 2

_CODES = {
    **dict.fromkeys(["int8", "int16", "int32", "int64"], 0),
    **dict.fromkeys(["uint8", "uint16", "uint32", "uint64"], 1),
    **dict.fromkeys(["float16", "float32", "float64"], 2),
    "bfloat16": 4,
    **dict.fromkeys(["complex64", "complex128"], 5),
    "bool": 6,
}


class Description(NamedTuple):
    """A tensor, as the native module takes it."""

    shape: tuple[int, ...]
    code: int
    bits: int
    ordinal: int | None
    writable: bool
    versioned: bool


def type_code(dtype: np.dtype[Any]) -> int:
    """The `DLDataTypeCode` of `dtype`."""
    if dtype.name not in _CODES or not dtype.isnative:
        raise BufferError(f"DLPack cannot describe the dtype {dtype}")
    return _CODES[dtype.name]


class Producer(abc.ABC):
    """Something that any library's `from_dlpack` takes."""

    _ordinal: int | None = None
    """The GPU that its tensors are on, if any."""

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_CPU, 0) if self._ordinal is None else (_CUDA, self._ordinal)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        # The data has arrived before there is anything to export, so no stream has to wait.
        if copy:
            options: dict[str, Any] = {"max_version": max_version, "dl_device": dl_device}
            # NumPy 1 takes neither.
            return self._copy().__dlpack__(**{key: it for key, it in options.items() if it})
        if dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("the array is not on that device: lend it there with Device.lend")
        return self._export(versioned=max_version is not None and max_version[0] >= 1)

    def _copy(self) -> NDArray[Any]:
        """An ordinary copy on the host, for a consumer that asks for a copy."""
        raise BufferError("uvm cannot copy an array on a GPU for export: clone the result instead")

    @abc.abstractmethod
    def _export(self, *, versioned: bool) -> object:
        """A new capsule."""

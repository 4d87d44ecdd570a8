"""NumPy's file format, without passing managed memory to a system call."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._array import Array
from ._errors import Error, ErrorKind

Path: TypeAlias = str | os.PathLike[str]


class _Sink(NamedTuple):
    """Given this instead of a real file, NumPy writes through a small buffer of its own."""

    write: Callable[[bytes], int]


def save(path: Path, array: Array | NDArray[Any]) -> None:
    """Writes `array`, or any NumPy view of one, to `path` in the `.npy` format.

    For a view, `numpy.save` does the same only inside `Runtime.hold`.
    """
    view = np.asarray(array)
    if view.dtype.hasobject:
        raise TypeError(f"only plain data can be saved, not {view.dtype}")
    with open(path, "wb") as file:
        np.lib.format.write_array(_Sink(file.write), view, allow_pickle=False)


def map_file(path: Path, dtype: DTypeLike | None) -> NDArray[Any]:
    """The array in a `.npy` file, without reading it. See `Runtime.load`."""
    try:
        mapped: NDArray[Any] = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        why = f"load: {os.fspath(path)!r} is not a whole .npy file of plain data: {error}"
        raise Error(why, ErrorKind.IO) from None
    if dtype is None:
        return mapped
    dtype = np.dtype(dtype)
    if mapped.dtype not in (dtype, np.dtype((np.void, dtype.itemsize))):
        why = f"load: {os.fspath(path)!r} holds {mapped.dtype}, not {dtype}"
        raise Error(why, ErrorKind.INVALID_VALUE)
    return mapped.view(dtype)

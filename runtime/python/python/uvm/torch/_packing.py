"""Weights that are kept packed, on the device and over the link. The runtime has the codec."""

from collections.abc import Iterable

import torch

from .. import _native
from .._array import Array
from .._errors import Error, ErrorKind
from ._layout import Block, Step, extent_of, laid_out_like, slices_on_host, span_of, storage_of
from ._store import Store

_WORTH = 15 / 16
"""Packing a block must bring it down to this share of its size."""

_NO_ADDRESS = (
    "uvm: this weight is compressed, so it has no address. Call its data_ptr() from Python first, "
    "which unpacks it for good, or offload the model without compress=True"
)


def check_support() -> None:
    if not hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):
        needed = "PyTorch 2.6 with CUDA, or 2.14 without"
        why = f"offload: compress=True needs at least {needed}, not {torch.__version__}"
        raise Error(why, ErrorKind.INVALID_OPERATION)


def consider(block: Block) -> None:
    """Notes that `block` is to be packed, if that shrinks it."""
    stride = size = 0
    for start, numbers in _slices_of(block):
        stride = max(stride, _native.stride(extent_of(numbers)))
        size = start // _native.PIECE * stride + _native.packed_size(extent_of(numbers), stride)
    if size <= _WORTH * len(block.addresses):
        block.stride, block.packed_size = stride, size


def pack(block: Block, to: Array) -> None:
    """Fills `to`, which is held."""
    for start, numbers in _slices_of(block):
        rest = to[start // _native.PIECE * block.stride :]
        _native.pack(extent_of(numbers), block.stride, (rest.address, rest.nbytes))


class Packed:
    """The packed form of `block`, which stands in for `memory`."""

    def __init__(self, store: Store, block: Block, memory: torch.Tensor) -> None:
        self._store, self._unpacker, self._storage = store, store.unpacker, storage_of(memory)
        self._stored, self._stride, self._size = block.stored, block.stride, len(block.plain)
        self._device, self._address = memory.device, store.array.address
        self._step = store.step_of(block.stored)
        self.staged: dict[tuple[torch.dtype, torch.Size], tuple[_native.Stage, int]] = {}
        """The stage and the block's number there, by the layout that the stage gives it."""

    def hide_addresses(self) -> None:
        """Makes C++ code that asks for one fail, where it would have found nothing. It is final."""
        torch._C._set_storage_data_ptr_access_error_msg(self._storage._cdata, _NO_ADDRESS)

    def offsets_of(self, span: range) -> range:
        """The bytes of the store that are needed to unpack `span`."""
        first, end = span.start // _native.PIECE, -(-span.stop // _native.PIECE)
        return self._stored[first * self._stride : end * self._stride]

    def read(self, span: range) -> torch.Tensor:
        """An ordinary tensor on the device, which begins with the bytes of `span`."""
        start = span.start - span.start % _native.PIECE
        stop = min(span.stop + -span.stop % _native.PIECE, self._size)
        size = stop - start + -stop % _native.BLOCK_BYTES
        numbers = torch.empty(size, dtype=torch.uint8, device=self._device)
        if span:
            offsets = self.offsets_of(span)
            self._unpack(offsets, self._store.step_of(offsets), numbers)
        return numbers[span.start - start :]

    @property
    def place(self) -> tuple[Step, tuple[int, int], int, int]:
        """As the runtime's stage wants it."""
        pieces = self._extent_at(self._stored)
        return self._step, pieces, self._stride, self._size + -self._size % _native.BLOCK_BYTES

    def is_all_of(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor`, which lies in the block, is its numbers in their order."""
        is_whole = tensor.nbytes == self._size and tensor.is_contiguous()
        return is_whole and not (tensor.is_neg() or tensor.is_conj())

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """An ordinary tensor that is what `tensor`, which lies in the block, should be."""
        if self._size % _native.BLOCK_BYTES or not self.is_all_of(tensor):
            return laid_out_like(tensor, self.read(span_of(tensor)))
        # `torch.empty` takes twice as long over its arguments.
        copy = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self._device
        )
        self._unpack(self._stored, self._step, copy)
        return copy

    def stand_in_for(self, tensor: torch.Tensor) -> _native.StandIn:
        staged = self.staged.get((tensor.dtype, tensor.shape)) if self.is_all_of(tensor) else None
        return _native.StandIn.packed(tensor, self.copy_of, staged)

    def _extent_at(self, offsets: range) -> tuple[int, int]:
        return self._address + offsets.start, len(offsets)

    def _unpack(self, offsets: range, step: Step, to: torch.Tensor) -> None:
        packed, numbers = self._extent_at(offsets), extent_of(to)
        if not self._unpacker.unpack(self._store.pager, step, packed, self._stride, numbers):
            copy = self._store.read(offsets, self._device)
            self._unpacker.unpack(self._store.pager, (), extent_of(copy), self._stride, numbers)


def _slices_of(block: Block) -> Iterable[tuple[int, torch.Tensor]]:
    """The bytes of `block` on the host, if they are one tensor of 16-bit numbers."""
    for member in block.members:
        if member.element_size() == 2 and len(span_of(member)) == len(block.addresses):
            return slices_on_host(member) if member.data_ptr() % 2 == 0 else ()
    return ()

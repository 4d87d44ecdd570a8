"""Where tensors lie in memory, and where a model's go in one managed allocation."""

import dataclasses
from collections.abc import Iterator
from typing import TypeAlias

import torch

from .._size import MIB

ALIGNMENT = 256
"""CUDA libraries choose their kernels by alignment up to this, so less could change results."""

SLICE = 16 * MIB
"""A large weight is copied this much at a time, so that it never exists twice."""

Step: TypeAlias = tuple[int, ...]
"""The numbers of the segments that are needed together."""

storage_of = torch._C.TensorBase.untyped_storage
"""A tensor's storage, whatever its class says."""


def step_of(offsets: range, size: int) -> Step:
    """The segments of `size` bytes that `offsets` lie in."""
    return tuple(range(offsets[0] // size, offsets[-1] // size + 1)) if offsets else ()


def moved(span: range, distance: int) -> range:
    return range(span.start + distance, span.stop + distance)


def span_of(tensor: torch.Tensor) -> range:
    """The bytes of its storage from the first element of a dense `tensor` through its last."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    if tensor.is_contiguous() or not tensor.numel():
        return range(start, start + tensor.nbytes)
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    elements = 1 + sum((length - 1) * stride for length, stride in axes)
    return range(start, start + elements * tensor.element_size())


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Those bytes, as an ordinary tensor in the same memory."""
    span, empty = span_of(tensor), torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return empty.set_(storage_of(tensor), span.start, (len(span),), (1,))


def slices_on_host(tensor: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    """Those bytes a slice at a time, each with its offset among them."""
    for index, part in enumerate(bytes_of(tensor).split(SLICE)):
        if part.is_cuda:
            # PyTorch reuses pinned memory, and touching new memory takes longer than the copy.
            part = torch.empty_like(part, device="cpu", pin_memory=True).copy_(part)
        yield index * SLICE, part.cpu()


def addresses_of(tensor: torch.Tensor) -> range:
    """Where those bytes are."""
    return moved(span_of(tensor), storage_of(tensor).data_ptr())


def alias_of(tensor: torch.Tensor) -> torch.Tensor:
    """An ordinary tensor in the same memory, with the same layout."""
    return laid_out_like(tensor, bytes_of(tensor))


def extent_of(tensor: torch.Tensor) -> tuple[int, int]:
    """The address and the size of a contiguous, ordinary `tensor`, for the runtime."""
    return tensor.data_ptr(), tensor.nbytes


def laid_out_like(tensor: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    """What `tensor` would be if it began at the first of the bytes in `memory`."""
    start = int(memory.storage_offset()) // tensor.element_size()
    result = torch.empty(0, dtype=tensor.dtype, device=memory.device)
    result.set_(memory.untyped_storage(), start, tensor.shape, tensor.stride())
    torch._C._set_conj(result, tensor.is_conj())
    torch._C._set_neg(result, tensor.is_neg())
    return result


@dataclasses.dataclass
class Block:
    """Tensors whose memory overlaps, and must go on doing so. Most blocks have only one."""

    device: torch.device
    addresses: range
    """Where they came from."""
    members: list[torch.Tensor] = dataclasses.field(default_factory=list)
    packed_size: int = 0
    stride: int = 0
    """If they are to be packed, how far apart the pieces are."""
    plain: range = range(0)
    """Their place in the allocation. It takes no memory while they are packed."""
    stored: range = range(0)
    """Where their bytes go: that place, or the one for their packed form."""


def find_blocks(tensors: list[torch.Tensor]) -> list[Block]:
    """Groups `tensors`, and keeps the groups in their order."""
    blocks: dict[int, Block] = {}
    block = None
    for tensor in sorted(tensors, key=lambda tensor: (str(tensor.device), tensor.data_ptr())):
        addresses = addresses_of(tensor)
        if block is None or block.device != tensor.device or addresses.start not in block.addresses:
            block = Block(tensor.device, addresses)
        block.members.append(tensor)
        block.addresses = range(block.addresses.start, max(block.addresses.stop, addresses.stop))
        blocks[id(tensor)] = block
    return list({id(blocks[id(tensor)]): blocks[id(tensor)] for tensor in tensors}.values())


def place(blocks: list[Block]) -> None:
    """Gives `blocks` consecutive places."""
    end = 0

    def take(size: int) -> range:
        nonlocal end
        start = -(-end // ALIGNMENT) * ALIGNMENT
        end = start + size
        return range(start, end)

    for block in blocks:
        block.stored = take(block.packed_size or len(block.addresses))
    for block in blocks:
        block.plain = take(len(block.addresses)) if block.packed_size else block.stored

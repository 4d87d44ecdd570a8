"""Where tensors lie in memory, and where a model's go in one managed allocation."""

import dataclasses
from collections.abc import Iterable

import torch

ALIGNMENT = 256
"""CUDA libraries choose their kernels by alignment up to this, so less could change results."""


def addresses_of(tensor: torch.Tensor) -> range:
    """The bytes from the first element of a dense `tensor` to the end of its last."""
    start = torch._C.TensorBase.data_ptr(tensor)
    if tensor.is_contiguous() or not tensor.numel():
        return range(start, start + tensor.nbytes)
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    elements = 1 + sum((length - 1) * stride for length, stride in axes)
    return range(start, start + elements * tensor.element_size())


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Those bytes, as an ordinary tensor in the same memory."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return empty.set_(tensor.untyped_storage(), start, (len(addresses_of(tensor)),), (1,))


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
    offset: int = 0
    """Where they go."""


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


def pack(blocks: Iterable[Block]) -> int:
    """Gives `blocks` consecutive offsets, and returns where the last one ends."""
    end = 0
    for block in blocks:
        block.offset = -(-end // ALIGNMENT) * ALIGNMENT
        end = block.offset + len(block.addresses)
    return end

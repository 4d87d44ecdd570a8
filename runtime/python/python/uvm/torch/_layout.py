"""Where a model's weights go in one managed allocation."""

import dataclasses
from collections.abc import Iterable

import torch

ALIGNMENT = 256
"""CUDA libraries choose their kernels by alignment up to this, so less could change results."""


def size_of(tensor: torch.Tensor) -> int:
    """The bytes from the first element of `tensor`, which has some, to the end of its last."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((length - 1) * stride for length, stride in axes)) * tensor.element_size()


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Those bytes, in the same memory."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return empty.set_(tensor.untyped_storage(), start, (size_of(tensor),), (1,))


@dataclasses.dataclass
class Member:
    """A parameter, and where it lies in its block."""

    parameter: torch.nn.Parameter
    offset: int
    size: int

    def bytes_in(self, block: torch.Tensor) -> torch.Tensor:
        return block[self.offset : self.offset + self.size]

    def view_of(self, block: torch.Tensor) -> torch.Tensor:
        """What the parameter would be if `block` were its memory."""
        like = self.parameter
        return self.bytes_in(block).view(like.dtype).as_strided(like.shape, like.stride())


@dataclasses.dataclass
class Block:
    """Parameters whose memory overlaps, and must go on doing so. Most blocks have only one."""

    device: torch.device
    """Where they came from."""
    members: list[Member] = dataclasses.field(default_factory=list)
    size: int = 0
    offset: int = 0


def find_blocks(parameters: Iterable[torch.nn.Parameter]) -> list[Block]:
    """Groups `parameters`, and keeps the groups in their order."""
    ordered = list(parameters)
    blocks: dict[int, Block] = {}
    block, start = None, 0
    for parameter in sorted(ordered, key=lambda p: (str(p.device), p.data_ptr())):
        address = parameter.data_ptr()
        if block is None or block.device != parameter.device or address >= start + block.size:
            block, start = Block(parameter.device), address
        member = Member(parameter, address - start, size_of(parameter))
        block.members.append(member)
        block.size = max(block.size, member.offset + member.size)
        blocks[id(parameter)] = block
    return list({id(blocks[id(p)]): blocks[id(p)] for p in ordered}.values())


def pack(blocks: Iterable[Block]) -> int:
    """Gives `blocks` consecutive offsets, and returns where the last one ends."""
    end = 0
    for block in blocks:
        block.offset = -(-end // ALIGNMENT) * ALIGNMENT
        end = block.offset + block.size
    return end

"""The one managed allocation that has all of a model's weights."""

import functools
from collections.abc import Iterator

import numpy as np
import torch
import torch.utils.dlpack
from torch.nn import Module

from .. import _native
from .._array import Array
from .._dlpack import Producer
from .._runtime import Runtime
from ._layout import Block, Step, moved, step_of
from ._tensors import named_tensors

PATIENCE = 10.0
"""The seconds to wait for room that other threads' modules keep. They may be waiting for us."""


class Store:
    """Has the places of the `blocks` of `model`, which the runtime's pager moves in segments."""

    def __init__(self, runtime: Runtime, model: Module, blocks: list[Block]) -> None:
        self._device = device = runtime.device()
        self._segment, self._current_stream = device.extent, None
        if device.ordinal is not None:
            stream_of = torch._C._cuda_getCurrentRawStream
            self._current_stream = functools.partial(stream_of, device.ordinal)
        self.size = max((block.stored.stop for block in blocks), default=0)
        """Without the places of packed blocks, which come last."""
        self.unpacked = 0
        """The size of those places that have been filled since."""
        size = max((block.plain.stop for block in blocks), default=0)
        self.array = runtime.zeroed(size, np.uint8)
        runtime.set_name(self.array, f"{type(model).__name__} weights")
        self._bytes = self.view(range(size))

        places = {id(member): block.stored for block in blocks for member in block.members}
        names, steps = self._name_segments(model, places), self._expected_steps(model, places)
        memory, stream = self.array._memory, self._current_stream
        self.pager = _native.Pager(
            device._native, memory, names, id(model), steps, PATIENCE, stream
        )

    @functools.cached_property
    def unpacker(self) -> _native.Unpacker:
        return _native.Unpacker(self._device._native)

    def current_stream(self) -> int | None:
        return self._current_stream() if self._current_stream else None

    def spare(self) -> int:
        """What is left of the budget with all the weights on the device."""
        taken = sum(-(-size // self._segment) for size in (self.size, self.unpacked))
        return max(self.pager.budget() - taken * self._segment, 0)

    def view(self, offsets: range) -> torch.Tensor:
        """Those bytes as the device sees them, in a storage of their own. Nothing is lent."""
        part = self.array[offsets.start : offsets.stop]
        with torch.inference_mode(False):
            return torch.utils.dlpack.from_dlpack(_Unlent(part, self._device.ordinal))

    def step_of(self, offsets: range) -> Step:
        return step_of(offsets, self._segment)

    def read(self, offsets: range, device: torch.device) -> torch.Tensor:
        """An ordinary copy of those bytes. It needs room for one segment."""
        copy = torch.empty(len(offsets), dtype=torch.uint8, device=device)
        for segment, ours, theirs in self._pair(offsets, copy):
            self.pager.operate((segment,), (), theirs.copy_, ours)
        return copy

    def write(self, offsets: range, source: torch.Tensor) -> None:
        """The reverse of `read`."""
        for segment, ours, theirs in self._pair(offsets, source):
            self.pager.operate((segment,), (segment,), ours.copy_, theirs)

    def _pair(
        self, offsets: range, other: torch.Tensor
    ) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        for segment, part in self._cut(offsets):
            theirs = moved(part, -offsets.start)
            yield segment, self._bytes[part.start : part.stop], other[theirs.start : theirs.stop]

    def _cut(self, offsets: range) -> Iterator[tuple[int, range]]:
        for segment in self.step_of(offsets):
            start, stop = segment * self._segment, (segment + 1) * self._segment
            yield segment, range(max(start, offsets.start), min(stop, offsets.stop))

    def _name_segments(self, model: Module, places: dict[int, range]) -> list[str]:
        """For traces, names each segment after the weight that has most of it."""
        shares = [
            (len(part), segment, name)
            for name, tensor in reversed(named_tensors(model))
            for segment, part in self._cut(places.get(id(tensor), range(0)))
        ]
        names = {segment: name for _, segment, name in sorted(shares, key=lambda share: share[0])}
        return [names.get(segment, "weights") for segment in self.step_of(range(len(self.array)))]

    def _expected_steps(self, model: Module, places: dict[int, range]) -> list[Step]:
        """What a pass is likely to do, going by the order of registration."""
        expected: list[Step] = []
        for _, module in model.named_modules(remove_duplicate=False):
            tensors = named_tensors(module, recurse=False)
            own = [self.step_of(places.get(id(tensor), range(0))) for _, tensor in tensors]
            is_container = type(module).forward is Module.forward
            expected += filter(None, own if is_container else [sum(own, ())])
        return expected


class _Unlent(Producer):
    """An array as the device sees it. The pager lends it whenever it is used."""

    def __init__(self, array: Array, ordinal: int | None) -> None:
        self._array, self._ordinal = array, ordinal

    def _export(self, *, versioned: bool) -> object:
        return self._array._capsule(self._ordinal, None, versioned)

"""Lending the spare budget to the runtime's stage, which unpacks several weights at a time."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import Linear, Module

from .. import _native
from .._size import MIB
from ._layout import extent_of
from ._shortcuts import SHORTCUTS
from ._store import Store
from ._weight import home_of

_MOST = 512 * MIB
"""A GPU takes longer to unpack this much than the host takes to ask for it."""


class _Room(NamedTuple):
    memory: torch.Tensor
    view: Callable[[int, int], torch.Tensor]
    stream: int | None
    """The latest that used it."""


class Stage:
    """For the packed weights of the `Linear` layers of `model`."""

    def __init__(self, store: Store, model: Module, device: torch.device) -> None:
        layers = [module for module in model.modules() if type(module) is Linear]
        weights = [weight for layer in layers for weight in layer.parameters(recurse=False)]
        found = {
            packed: (weight.dtype, weight.shape)
            for weight in weights
            if (home := home_of(weight)) and (packed := home.packed) and packed.is_all_of(weight)
        }
        places, self._layouts = [packed.place for packed in found], list(found.values())
        self._native = _native.Stage(store.pager, store.unpacker, places)
        self._store, self._device = store, device
        self._room: _Room | None = None
        sizes = [size for *_, size in places]
        self._least, self._most = min(sizes, default=0), min(sum(sizes), _MOST)
        for number, (packed, layout) in enumerate(found.items()):
            packed.staged[layout] = self._native, number

    def begin_pass(self) -> None:
        """Takes as much room as is spare now, if the pass can use it."""
        if self._store.pager.is_capturing():
            return
        size = 0 if SHORTCUTS.is_intercepted() else min(self._most, self._store.spare())
        room, stream = self._room, self._store.current_stream()
        if room is None or room.memory.nbytes != size:
            del room
            if not (self.release() and 0 < self._least <= size):
                return
            try:
                with torch.inference_mode(False):
                    memory = torch.empty(size, dtype=torch.uint8, device=self._device)
            except torch.cuda.OutOfMemoryError:
                # The budget is more than the GPU has.
                self._most = 0
                return
            room = _Room(memory, functools.partial(_view, memory, self._layouts), stream)
        elif room.stream != stream:
            room.memory.record_stream(torch.cuda.current_stream(self._device))
            room = room._replace(stream=stream)
        if self._native.begin_pass(extent_of(room.memory), room.view):
            self._room = room

    def release(self) -> bool:
        """Frees the room, unless another thread is using it. Says whether it has."""
        self._room = None
        return self._native.release()


def _view(
    memory: torch.Tensor, layouts: list[tuple[torch.dtype, torch.Size]], number: int, offset: int
) -> torch.Tensor:
    dtype, shape = layouts[number]
    return memory[offset : offset + shape.numel() * dtype.itemsize].view(dtype).view(shape)

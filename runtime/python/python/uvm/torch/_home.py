"""The managed memory of one block of weights, and the tensors that lie in it."""

import weakref
from collections.abc import Iterable
from functools import partial

import torch

from ._layout import addresses_of, laid_out_like
from ._pager import Pager

set_data = vars(torch._C.TensorBase)["data"].__set__
"""Gives a tensor another's memory, whatever its class says of `data`."""


class Home:
    """A weight's bytes, which are `memory` to the device. Its views and tied weights share them."""

    def __init__(self, pager: Pager, memory: torch.Tensor) -> None:
        self.pager, self.memory, self.addresses = pager, memory, addresses_of(memory)
        self.tensors: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self.step = pager.step_of(self.addresses)
        self.is_used_in_parts = False
        """Whether operations take parts of it, such as experts, which then move by themselves."""
        self.last_call: object = None
        """The latest call of a module that asked for all of it."""

    def is_kept(self) -> bool:
        """Whether the calling thread is in a module that keeps all of it on the device."""
        return self.pager.keeps(self.last_call)

    def read(self, addresses: range, device: torch.device) -> torch.Tensor:
        """An ordinary copy of the bytes at `addresses`. It needs room for one segment."""
        copy = torch.empty(len(addresses), dtype=torch.uint8, device=device)
        source = self._bytes(addresses)
        for segment, part in self.pager.pieces(addresses):
            self.pager.operate((segment,), (), partial(copy[part].copy_, source[part]))
        return copy

    def write(self, addresses: range, source: torch.Tensor) -> None:
        """The reverse of `read`."""
        target = self._bytes(addresses)
        for segment, part in self.pager.pieces(addresses):
            self.pager.operate((segment,), (segment,), partial(target[part].copy_, source[part]))

    def move_out(self, tensors: Iterable[torch.Tensor], device: torch.device) -> None:
        """Points those of `tensors` that lie here at one ordinary copy of the bytes."""
        starts = [(tensor, addresses_of(tensor).start) for tensor in tensors]
        inside = [(tensor, start) for tensor, start in starts if start in self.addresses]
        if inside:
            with torch.inference_mode(False):
                copy = self.read(self.addresses, device)
            for tensor, start in inside:
                with mode_of(tensor):
                    set_data(tensor, laid_out_like(tensor, copy[start - self.addresses.start :]))

    def _bytes(self, addresses: range) -> torch.Tensor:
        return self.memory[addresses.start - self.addresses.start :][: len(addresses)]


def mode_of(tensor: torch.Tensor) -> torch.inference_mode:
    """The mode in which to make new data for `tensor`, which must stay the kind that it is."""
    return torch.inference_mode(tensor.is_inference())

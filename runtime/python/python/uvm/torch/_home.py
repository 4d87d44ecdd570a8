"""The managed memory of one block of weights, and the tensors that lie in it."""

import threading
import weakref
from collections.abc import Iterable
from typing import NoReturn

import torch

from .._errors import Error, ErrorKind
from .._native import StandIn
from ._layout import SLICE, Block, Step, alias_of, laid_out_like, moved, span_of
from ._packing import Packed
from ._store import Store

PARTS = 4
"""A weight is used in parts if it has this many segments, and an operand is as small a share."""

_storage_id = torch._C._storage_address  # type: ignore[attr-defined, unused-ignore]

_BEFORE_OR_AFTER = "do that before the capture, or call remove() on what offload() returned first"


class Home:
    """A weight's bytes, which are `memory` to the device. Its views and tied weights share them.

    A *span* is a range of those bytes.
    """

    def __init__(self, store: Store, block: Block) -> None:
        self.store, self.pager, self.place = store, store.pager, block.plain
        self.memory, self.origin = store.view(block.plain), block.device
        self.tensors: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self.packed = Packed(store, block, self.memory) if block.packed_size else None
        self.step = store.step_of(block.stored)
        self.usual_step = self.step
        """What its module's calls keep: nothing, if its parts, such as experts, move alone."""
        self.modules = 0
        """How many have it as a weight of their own."""
        self.next_table: Home | None = None
        """If it is a table of experts, the one that has the next matrix of each."""
        self._storages = {_storage_id(self.memory): self.memory}
        self._unpacking = threading.Lock()
        self._is_packed_in_graph = False

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.layout is torch.strided and _storage_id(tensor) in self._storages

    def is_filled_by(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` has as many bytes. If it repeats them, it is taken to need all."""
        return tensor.nbytes >= len(self.place)

    def count_parts(self, table: torch.Tensor) -> int:
        """How many segments `table` fills, if using only some of them would save anything."""
        is_paged = self.store.size > self.pager.budget()
        is_worth_it = len(self.step) >= PARTS and (is_paged or (self.packed and table.dim() > 2))
        # Finding the parts waits for the GPU, which a capture forbids.
        return len(self.step) if is_worth_it and not self.pager.is_capturing() else 0

    def note_use_in_parts(self) -> None:
        """Only its own module's ways count, and not a look from outside, or a tied module's."""
        if self.modules == 1 and self.pager.keeps(self.step):
            self.usual_step = ()

    def step_of(self, span: range) -> Step:
        """The segments that have `span`, once it is not packed."""
        return self.store.step_of(moved(span, self.place.start))

    def offsets_of(self, span: range) -> range:
        """The bytes of the store that have `span` now."""
        packed = self.packed
        return moved(span, self.place.start) if packed is None else packed.offsets_of(span)

    def step_after(self, span: range) -> Step:
        """The segments of the next table that have the same experts as `span`."""
        if (table := self.next_table) is None:
            return ()
        start, stop = (end * len(table.place) // len(self.place) for end in (span.start, span.stop))
        return self.store.step_of(table.offsets_of(range(start, stop)))

    def read(self, span: range, device: torch.device) -> torch.Tensor:
        """An ordinary tensor that begins with a copy of `span`. It needs room for one segment."""
        if (packed := self.packed) is not None:
            return packed.read(span).to(device)
        return self.store.read(moved(span, self.place.start), device)

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """An ordinary tensor with the values and the layout of `tensor`, which lies here."""
        if (packed := self.packed) is not None:
            return packed.copy_of(tensor)
        return laid_out_like(tensor, self.read(span_of(tensor), tensor.device))

    def give_stand_in(self, tensor: torch.Tensor) -> StandIn:
        """For `tensor`, which fills this."""
        with self._unpacking, torch.inference_mode(False):
            if (packed := self.packed) is not None:
                stand_in = packed.stand_in_for(tensor)
            else:
                stand_in = StandIn.plain(tensor, alias_of(tensor), self.pager, self.step)
            vars(tensor)["_uvm_stand_in"] = stand_in
            return stand_in

    def write(self, span: range, source: torch.Tensor) -> None:
        """The reverse of `read`, once it is not packed."""
        self.store.write(moved(span, self.place.start), source)

    def unpack(self) -> None:
        """Puts the bytes at their own addresses for good, where they can be written."""
        with self._unpacking, torch.inference_mode(False):
            if (packed := self.packed) is not None:
                if self.pager.is_capturing():
                    _refuse("unpacked for good during a capture: do the same work once before it")
                self._is_packed_in_graph = self.pager.has_graphs()
                for start in range(0, len(self.place), SLICE):
                    span = range(len(self.place))[start : start + SLICE]
                    self.write(span, packed.read(span))
                # The old storage refuses to give its address.
                self.memory = self.store.view(self.place)
                self._storages[_storage_id(self.memory)] = self.memory
                _point(list(filter(self.holds, self.tensors.values())), self.memory)
                self.store.unpacked += len(self.place)
                self.step, self.packed = self.store.step_of(self.place), None
                self.usual_step = self.usual_step and self.step

    def prepare_to_write(self) -> None:
        """Unpacks the bytes, or raises `Error` if a write would go unseen."""
        self.unpack()
        if self._is_packed_in_graph:
            _refuse(f"written, since a CUDA graph reads its packed form: {_BEFORE_OR_AFTER}")

    def move_out(self, tensors: Iterable[torch.Tensor], device: torch.device) -> None:
        """Points those of `tensors` that lie here at one ordinary copy of the bytes."""
        if inside := list(filter(self.holds, tensors)):
            if self.pager.has_graphs() or self.pager.is_capturing():
                _refuse(f"given other memory, since a CUDA graph reads it: {_BEFORE_OR_AFTER}")
            size = len(self.place)
            with torch.inference_mode(False):
                copy = torch.empty(size, dtype=torch.uint8, device=device)
                for start, part in zip(range(0, size, SLICE), copy.split(SLICE), strict=True):
                    part.copy_(self.read(range(start, start + len(part)), device)[: len(part)])
            _point(inside, copy)

    def vacate(self, device: torch.device) -> None:
        """Moves out every tensor that lies here."""
        self.move_out(list(self.tensors.values()), device)


def _refuse(what: str) -> NoReturn:
    raise Error(f"this offloaded weight cannot be {what}", ErrorKind.INVALID_OPERATION)


def _point(tensors: list[torch.Tensor], memory: torch.Tensor) -> None:
    """Gives `tensors` the same places in `memory` that they have in their storage."""
    for tensor in tensors:
        with mode_of(tensor):
            set_data(tensor, laid_out_like(tensor, memory[span_of(tensor).start :]))


def set_data(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """Gives `tensor` another's memory, whatever its class says of `data`."""
    drop_stand_in(tensor)
    vars(torch._C.TensorBase)["data"].__set__(tensor, new)


def drop_stand_in(tensor: torch.Tensor) -> None:
    """Prepares for `tensor` to get other memory, or another layout."""
    vars(tensor).pop("_uvm_stand_in", None)


def mode_of(tensor: torch.Tensor) -> torch.inference_mode:
    """The mode in which to make new data for `tensor`, which must stay the kind that it is."""
    return torch.inference_mode(tensor.is_inference())

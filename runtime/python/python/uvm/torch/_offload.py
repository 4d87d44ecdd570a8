"""Moving a model's weights into managed memory, and back."""

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NoReturn, Protocol, TypeVar

import numpy as np
import torch
from torch.nn import Module
from tqdm import tqdm

from .._device import CudaDevice, ThreadDevice
from .._errors import Error, ErrorKind
from .._reports import RangeInfo
from .._runtime import Advice, Runtime
from .._size import Size, in_bytes
from . import _packing
from ._choice import SMALL, choose
from ._home import Home, mode_of
from ._layout import SLICE, Block, find_blocks, laid_out_like, place, slices_on_host, span_of
from ._modules import Passes, attach
from ._stage import Stage
from ._store import Store
from ._tensors import follow_leaves, named_tensors, registered
from ._weight import adopt, disown, home_of
from ._yielding import Yielder

_T = TypeVar("_T")

_QUIET = 1.0
"""The seconds that a step takes before a terminal shows its progress."""


class Pipeline(Protocol):
    """Several models that work together, as in Diffusers."""

    @property
    def components(self) -> Mapping[str, object]: ...


def offload(
    model: Module | Pipeline | Sequence[Module],
    budget: Size | None = None,
    *,
    device: torch.device | str | int | None = None,
    compress: bool = False,
) -> "Offload":
    """Moves the weights of `model` to managed memory, of which `device` holds `budget` at most.

    The model is changed in place, and is then used as if it were on `device`. That is a GPU, or
    `"cpu"` for a thread device; the default is the current GPU if there is one. The models of a
    pipeline or a list share the budget. Small buffers, and adapters that are being trained, move to
    the device as `model.to` would move them. They, activations and caches are not counted.

    Without a budget, the weights use what is free and give way when activations need the room.
    `compress` keeps 16-bit weights packed without loss, so that more stay and fewer bytes move.

    If this raises `Error`, the model is unchanged.
    """
    size = None if budget is None else in_bytes("budget", budget)
    return Offload(_as_module(model), size, _resolve(device), compress=compress)


class Offload:
    """What `offload` did to a model. The model works whether or not this is kept."""

    runtime: Runtime
    """The model's own runtime, for its counters."""

    def __init__(
        self, model: Module, budget: int | None, device: torch.device, *, compress: bool = False
    ) -> None:
        yielder = None
        if budget is None:
            yielder = Yielder(device)
            budget = yielder.budget
        choice = choose(model, budget)
        blocks = find_blocks(choice.offloaded)
        # Small ones are used all through a pass, so they are kept together.
        blocks.sort(key=lambda block: len(block.addresses) >= SMALL)
        gpu = device.type == "cuda"
        config = CudaDevice(device.index, capacity=budget) if gpu else ThreadDevice(budget)
        self.runtime = Runtime(config)
        if compress:
            _packing.check_support()
            large = [block for block in blocks if len(block.addresses) >= SMALL]
            for block in _showing("Measuring", large, lambda block: len(block.addresses)):
                _packing.consider(block)
        place(blocks)
        store = Store(self.runtime, model, blocks)
        self._weights, self._homes = store.array[: store.size], list[Home]()

        self._undo = contextlib.ExitStack()
        with self._undo as undo:
            undo.callback(_follow_leaves, model)
            for tensor in choice.resident:
                undo.callback(_move, tensor, tensor.device)
                _move(tensor, device)
            trimmed = _trimming_between(_showing("Offloading", blocks, lambda it: len(it.plain)))
            self._homes += (self._absorb(block, store) for block in trimmed)
            _follow_leaves(model)
            self.runtime.advise(store.array, Advice.READ_MOSTLY)
            stage = Stage(store, model, device) if compress else None
            if stage is not None:
                undo.callback(stage.release)
            passes = Passes(store.pager, yielder, stage)
            for module in model.modules():
                if any(home_of(tensor) for _, tensor in named_tensors(module)):
                    attach(module, passes, undo)
            undo.callback(store.pager.close)
            self._undo = undo.pop_all()

    @property
    def nbytes(self) -> int:
        """The size of the weights in managed memory, packed if they were compressed."""
        return self._weights.nbytes

    def remove(self) -> None:
        """Makes the model an ordinary one again, on the device that it came from."""
        for home in _showing("Restoring", self._homes, lambda home: len(home.place)):
            home.pager.close()
            home.vacate(home.origin)
        self._undo.close()
        self._weights, self._homes = self.runtime.zeroed(0, np.uint8), []

    def query(self, weight: torch.Tensor | None = None) -> RangeInfo:
        """Where the chunks of `weight`, or else those of all the weights, are now."""
        if weight is None:
            return self.runtime.query(self._weights)
        home, span = home_of(weight), span_of(weight)
        if home not in self._homes or home is None or not span:
            raise Error("query: that is not one of the offloaded weights", ErrorKind.INVALID_VALUE)
        offsets = home.offsets_of(span)
        return self.runtime.query(home.store.array[offsets.start : offsets.stop])

    def _absorb(self, block: Block, store: Store) -> Home:
        """Copies `block` to its place, and frees its old memory by pointing its tensors there."""
        stored = store.array[block.stored.start : block.stored.stop]
        offsets = [member.data_ptr() - block.addresses.start for member in block.members]
        with self.runtime.hold(stored):
            if block.packed_size:
                _packing.pack(block, stored)
            else:
                # CUDA must not be given this, which it would take for its own memory.
                on_host = torch.from_numpy(np.asarray(stored))
                for member, offset in zip(block.members, offsets, strict=True):
                    for start, source in slices_on_host(member):
                        on_host[offset + start :][: len(source)] = source
        home = Home(store, block)
        for member, offset in zip(block.members, offsets, strict=True):
            gradient = member.grad if member.is_leaf else None
            with mode_of(member):
                adopt(member, laid_out_like(member, home.memory[offset:]), home)
            self._undo.callback(_restore, member, gradient, block.device)
            if member.requires_grad and not member.is_inference():
                self._undo.enter_context(member.register_hook(_refuse_training))
        if home.packed is not None:
            home.packed.hide_addresses()
        return home


def _as_module(model: object) -> Module:
    if isinstance(model, Module):
        return model
    if isinstance(components := getattr(model, "components", None), Mapping):
        parts = {name: part for name, part in components.items() if isinstance(part, Module)}
        return torch.nn.ModuleDict(parts)
    if isinstance(model, list | tuple) and all(isinstance(part, Module) for part in model):
        return torch.nn.ModuleList(model)
    kind = type(model).__name__
    raise TypeError(f"expected a torch.nn.Module, a list of them or a pipeline, not {kind}")


def _resolve(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        raise Error(f"offload: the device is a GPU or 'cpu', not {device}", ErrorKind.INVALID_VALUE)
    if not torch.cuda.is_available():
        raise Error("offload: PyTorch finds no GPU; try device='cpu'", ErrorKind.DEVICE_NOT_FOUND)
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _showing(doing: str, items: Sequence[_T], size: Callable[[_T], int]) -> Iterator[_T]:
    """Goes through `items`. If that takes long, a terminal shows how many bytes are done."""
    total = sum(map(size, items))
    with tqdm(
        desc=doing, total=total, unit="B", unit_scale=True, delay=_QUIET, disable=None, leave=False
    ) as bar:
        for item in items:
            yield item
            bar.update(size(item))


def _trimming_between(blocks: Iterable[Block]) -> Iterator[Block]:
    """Goes through `blocks`, and has glibc give back their old memory, which it tends to keep."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    freed = 0
    for block in blocks:
        yield block
        freed += len(block.addresses)
        if trim is not None and freed >= SLICE:
            trim(ctypes.c_size_t(0))
            freed = 0


def _follow_leaves(model: Module) -> None:
    for _, tensor in registered(model):
        follow_leaves(tensor)


def _move(tensor: torch.Tensor, device: torch.device) -> None:
    if tensor.device != device:
        with mode_of(tensor):
            tensor.data = tensor.data.to(device)


def _restore(weight: torch.Tensor, gradient: torch.Tensor | None, device: torch.device) -> None:
    """Gives ordinary memory to `weight`, and to all that shares its own."""
    if (home := home_of(weight)) is not None:
        home.vacate(device)
    disown(weight)
    _move(weight, device)
    if gradient is not None:
        weight.grad = gradient


def _refuse_training(_: torch.Tensor) -> NoReturn:
    raise Error(
        "offloaded weights are for inference. To train adapters, freeze the other weights before "
        "offload(). To train all of them, run the program with `uvm exec` instead",
        ErrorKind.INVALID_OPERATION,
    )

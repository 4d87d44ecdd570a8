"""Moving a model's weights into managed memory, and back."""

import contextlib
import ctypes
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn, Protocol

import numpy as np
import torch
import torch.utils.dlpack
from torch.nn import Module

from .._array import Array
from .._device import CudaDevice, ThreadDevice
from .._dlpack import Producer
from .._errors import Error, ErrorKind
from .._reports import RangeInfo
from .._runtime import Advice, Runtime
from .._size import MIB, Size, in_bytes
from ._choice import SMALL, choose
from ._home import Home, mode_of
from ._layout import Block, addresses_of, bytes_of, find_blocks, laid_out_like, pack
from ._modules import attach, named_tensors
from ._pager import Pager, step_of
from ._plan import Step, union
from ._weight import adopt, disown, home_of

_PIECE = 16 * MIB
"""About how much of the model may exist twice, beside the tensor that is being moved."""


class Pipeline(Protocol):
    """Several models that work together, as in Diffusers."""

    @property
    def components(self) -> Mapping[str, object]: ...


def offload(
    model: Module | Pipeline | Sequence[Module],
    budget: Size,
    *,
    device: torch.device | str | int | None = None,
) -> "Offload":
    """Moves the weights of `model` to managed memory, of which `device` holds `budget` at most.

    The model is changed in place, and is then used as if it were on `device`. That is a GPU, or
    `"cpu"` for a thread device; the default is the current GPU if there is one. The models of a
    pipeline or a list share the budget. Small buffers, and adapters that are being trained, move to
    the device as `model.to` would move them. They, activations and caches are not counted.

    If this raises `Error`, the model is unchanged.
    """
    return Offload(_as_module(model), in_bytes("budget", budget), _resolve(device))


class Offload:
    """What `offload` did to a model. The model works whether or not this is kept."""

    runtime: Runtime
    """The model's own runtime, for its counters."""

    def __init__(self, model: Module, budget: int, device: torch.device) -> None:
        choice = choose(model, budget)
        blocks = find_blocks(choice.offloaded)
        # Small ones are used all through a pass, so they are kept together.
        blocks.sort(key=lambda block: len(block.addresses) >= SMALL)
        gpu = device.type == "cuda"
        config = CudaDevice(device.index, capacity=budget) if gpu else ThreadDevice(budget)
        self.runtime = Runtime(config)
        self._weights = self.runtime.zeroed(pack(blocks), np.uint8)
        self.runtime.set_name(self._weights, f"{type(model).__name__} weights")
        steps = _expected_steps(model, blocks, self.runtime.device().extent)
        pager = Pager(self.runtime, self._weights, id(model), steps)

        self._undo = contextlib.ExitStack()
        with self._undo as undo:
            for tensor in choice.resident:
                undo.callback(_move, tensor, tensor.device)
                _move(tensor, device)
            for block in _trimming_between(blocks):
                self._absorb(block, pager)
            _name_segments(model, pager)
            self.runtime.advise(self._weights, Advice.READ_MOSTLY)
            for module in model.modules():
                if any(home_of(tensor) for _, tensor in named_tensors(module)):
                    own = [home_of(tensor) for _, tensor in named_tensors(module, recurse=False)]
                    attach(module, pager, [home for home in own if home is not None], undo)
            undo.callback(pager.close)
            self._undo = undo.pop_all()

    @property
    def nbytes(self) -> int:
        """The size of the weights in managed memory."""
        return self._weights.nbytes

    def remove(self) -> None:
        """Makes the model an ordinary one again, on the device that it came from."""
        self._undo.close()
        self._weights = self.runtime.zeroed(0, np.uint8)

    def query(self, weight: torch.Tensor | None = None) -> RangeInfo:
        """Where the chunks of `weight`, or else those of all the weights, are now."""
        if weight is None:
            return self.runtime.query(self._weights)
        addresses = addresses_of(weight)
        start = addresses.start - self._weights.address
        if not (addresses and 0 <= start < self.nbytes):
            raise Error("query: that is not one of the offloaded weights", ErrorKind.INVALID_VALUE)
        return self.runtime.query(self._weights[start:][: len(addresses)])

    def _absorb(self, block: Block, pager: Pager) -> None:
        """Copies `block` to its place, and frees its old memory by pointing its tensors there."""
        place = self._weights[block.offset :][: len(block.addresses)]
        offsets = [member.data_ptr() - block.addresses.start for member in block.members]
        with self.runtime.hold(place):
            # CUDA must not be given this, which it would take for its own memory.
            on_host = torch.from_numpy(np.asarray(place))
            for member, offset in zip(block.members, offsets, strict=True):
                for index, source in enumerate(bytes_of(member).split(_PIECE)):
                    on_host[offset + index * _PIECE :][: len(source)] = source.cpu()
        with torch.inference_mode(False):
            memory = torch.utils.dlpack.from_dlpack(_Unlent(place, self.runtime.device().ordinal))
        home = Home(pager, memory)
        for member, offset in zip(block.members, offsets, strict=True):
            gradient = member.grad if member.is_leaf else None
            with mode_of(member):
                adopt(member, laid_out_like(member, memory[offset:]), home)
            self._undo.callback(_restore, member, gradient, block.device)
            if member.requires_grad and not member.is_inference():
                self._undo.enter_context(member.register_hook(_refuse_training))


class _Unlent(Producer):
    """An array as the device sees it. The pager lends it whenever it is used."""

    def __init__(self, array: Array, ordinal: int | None) -> None:
        self._array, self._ordinal = array, ordinal

    def _export(self, *, versioned: bool) -> object:
        return self._array._capsule(self._ordinal, None, versioned)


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


def _expected_steps(model: Module, blocks: list[Block], segment: int) -> list[Step]:
    """What a pass is likely to do, going by the order of registration."""
    steps = {
        id(member): step_of(range(block.offset, block.offset + len(block.addresses)), 0, segment)
        for block in blocks
        for member in block.members
    }
    expected: list[Step] = []
    for _, module in model.named_modules(remove_duplicate=False):
        own = [steps.get(id(tensor), ()) for _, tensor in named_tensors(module, recurse=False)]
        is_container = type(module).forward is Module.forward
        expected += filter(None, own if is_container else [union(*own)])
    return expected


def _name_segments(model: Module, pager: Pager) -> None:
    """Names each segment after the weight that has most of it."""
    shares = [
        (len(home.addresses[part]), segment, name)
        for name, tensor in reversed(named_tensors(model))
        if (home := home_of(tensor)) is not None
        for segment, part in pager.pieces(home.addresses)
    ]
    for _, segment, name in sorted(shares, key=lambda share: share[0]):
        pager.names[segment] = name


def _trimming_between(blocks: list[Block]) -> Iterator[Block]:
    """Goes through `blocks`, and has glibc give back their old memory, which it tends to keep."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    freed = 0
    for block in blocks:
        yield block
        freed += len(block.addresses)
        if trim is not None and freed >= _PIECE:
            trim(ctypes.c_size_t(0))
            freed = 0


def _move(tensor: torch.Tensor, device: torch.device) -> None:
    if tensor.device != device:
        with mode_of(tensor):
            tensor.data = tensor.data.to(device)


def _restore(weight: torch.Tensor, gradient: torch.Tensor | None, device: torch.device) -> None:
    """Gives ordinary memory to `weight`, and to all that shares its own."""
    if (home := home_of(weight)) is not None:
        home.move_out(list(home.tensors.values()), device)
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

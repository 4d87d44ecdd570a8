"""Which of a model's tensors are offloaded, and which stay on the device for good."""

from collections.abc import Iterable
from typing import NamedTuple, NoReturn

import torch
from torch.nn import Module, Parameter

from .._errors import Error, ErrorKind
from .._size import KIB
from ._operation import tensors_in
from ._weight import Weight

SMALL = 64 * KIB
"""Tensors below this size are biases, norms and the like."""

_SHARE = 8
"""Buffers and adapters stay on the device while they are less than one part in this many."""


class Choice(NamedTuple):
    offloaded: list[torch.Tensor]
    """In the order of registration, with every tensor of the model that shares their memory."""
    resident: list[torch.Tensor]


def choose(model: Module, budget: int) -> Choice:
    """Raises `Error` if the model has something that cannot be offloaded."""
    _check(model)
    parameters = list(model.parameters())
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    has_adapters = _SHARE * _size(trained) < _size(frozen)
    saved = [
        buffer
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set and _is_plain(buffer)
        if buffer.nbytes >= SMALL
    ]
    has_packed_weights = _SHARE * _size(saved) > budget
    chosen = [*(frozen if has_adapters else parameters), *(saved if has_packed_weights else ())]

    storages = {tensor.untyped_storage().data_ptr() for tensor in chosen if tensor.numel()}
    offloaded = {
        id(tensor): tensor
        for module in model.modules()
        for value in (
            *module._parameters.values(),
            *module._buffers.values(),
            *vars(module).values(),
        )
        for tensor in tensors_in(value)
        if _is_plain(tensor) and tensor.numel() and tensor.untyped_storage().data_ptr() in storages
    }
    resident = [tensor for tensor in (*parameters, *model.buffers()) if id(tensor) not in offloaded]
    return Choice(list(offloaded.values()), resident)


def _size(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_dense and type(tensor) in (torch.Tensor, Parameter)


def _check(model: Module) -> None:
    def refuse(name: str, why: str) -> NoReturn:
        raise Error(f"offload: {name or 'the model'} {why}", ErrorKind.INVALID_VALUE)

    for name, module in model.named_modules():
        if isinstance(module, getattr(torch.jit, "ScriptModule", ())):
            refuse(name, "is TorchScript, whose use of its weights cannot be followed")
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.is_meta:
            refuse(name, "is on the meta device: load the model's weights first")
        if isinstance(tensor, Weight):
            refuse(name, "is offloaded already: call remove() on the earlier result first")
    for name, parameter in model.named_parameters():
        if type(parameter) is not Parameter:
            kind = type(parameter).__name__
            refuse(name, f"is a {kind}, not a plain torch.nn.Parameter: try `uvm exec`")
        if not _is_plain(parameter):
            refuse(name, "is not a dense tensor: try `uvm exec`")

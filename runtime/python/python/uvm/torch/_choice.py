"""Which of a model's tensors are offloaded, and which stay on the device for good."""

from collections.abc import Iterable
from typing import NamedTuple, NoReturn

import torch
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from .._errors import Error, ErrorKind
from .._size import KIB
from ._layout import storage_of
from ._tensors import companions, leaves, named_tensors, tensors_in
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
    parameters = [leaf for parameter in model.parameters() for _, leaf in leaves(parameter)]
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    has_adapters = _SHARE * _size(trained) < _size(frozen)
    saved = [
        buffer
        for module in model.modules()
        for name, outer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
        for _, buffer in leaves(outer)
        if _is_plain(buffer) and buffer.nbytes >= SMALL
    ]
    has_packed_weights = _SHARE * _size(saved) > budget
    chosen = [*(frozen if has_adapters else parameters), *(saved if has_packed_weights else ())]

    storages = {storage_of(tensor).data_ptr() for tensor in chosen if tensor.numel()}
    owned = [tensor for _, tensor in named_tensors(model)]
    owned += [it for each in parameters if type(each) is not Parameter for it in companions(each)]
    attributes = [value for module in model.modules() for value in vars(module).values()]
    offloaded = {
        id(tensor): tensor
        for tensor in (*owned, *(tensor for value in attributes for tensor in tensors_in(value)))
        if _is_plain(tensor) and tensor.numel() and storage_of(tensor).data_ptr() in storages
    }
    resident = [tensor for tensor in owned if id(tensor) not in offloaded]
    return Choice(list(offloaded.values()), resident)


def _size(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    handles_operations = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    is_known = type(tensor) is torch.Tensor or issubclass(type(tensor), Parameter)
    return is_dense and is_known and not handles_operations


def _check(model: Module) -> None:
    def refuse(name: str, why: str) -> NoReturn:
        raise Error(f"offload: {name or 'the model'} {why}", ErrorKind.INVALID_VALUE)

    for name, module in model.named_modules():
        if isinstance(module, getattr(torch.jit, "ScriptModule", ())):
            refuse(name, "is TorchScript, whose use of its weights cannot be followed")
    for name, tensor in named_tensors(model):
        if is_lazy(tensor):
            refuse(name, f"is an {type(tensor).__name__}: run the model once first")
        if tensor.is_meta:
            refuse(name, "is on the meta device: load the model's weights first")
        if isinstance(tensor, Weight):
            refuse(name, "is offloaded already: call remove() on the earlier result first")
    for outer_name, parameter in model.named_parameters():
        for name, leaf in leaves(parameter, outer_name):
            if not _is_plain(leaf):
                kind = type(leaf).__name__
                refuse(
                    name, f"is a {kind} that is not a dense tensor, nor wraps any: try `uvm exec`"
                )

"""Finding the tensors that have a model's bytes, also inside the subclasses of quantizers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_DEPTH = 3
"""How many attributes away from a parameter its scales may be."""


def named_tensors(module: Module, *, recurse: bool = True) -> list[tuple[str, torch.Tensor]]:
    """The parameters and buffers of `module` under each of their names, or what those wrap."""
    return [leaf for name, it in registered(module, recurse=recurse) for leaf in leaves(it, name)]


def registered(module: Module, *, recurse: bool = True) -> list[tuple[str, torch.Tensor]]:
    parameters = module.named_parameters(recurse=recurse, remove_duplicate=False)
    return [*parameters, *module.named_buffers(recurse=recurse, remove_duplicate=False)]


def leaves(tensor: torch.Tensor, name: str = "") -> list[tuple[str, torch.Tensor]]:
    """`tensor`, or if it only wraps others, as torchao's do, those."""
    if not is_traceable_wrapper_subclass(tensor):
        return [(name, tensor)]
    return [leaf for key, it in _inner(tensor).items() for leaf in leaves(it, f"{name}.{key}")]


def follow_leaves(tensor: Any) -> None:
    """Puts a wrapper on the device that its leaves have moved to."""
    if is_traceable_wrapper_subclass(tensor):
        wrapper: Any = tensor
        inner, (_, context) = _inner(wrapper), wrapper.__tensor_flatten__()
        for each in inner.values():
            follow_leaves(each)
        if all(each.device != wrapper.device for each in inner.values()):
            with torch.inference_mode(wrapper.is_inference()):
                new = wrapper.__tensor_unflatten__(inner, context, wrapper.shape, wrapper.stride())
                torch._C._swap_tensor_impl(wrapper, new.requires_grad_(wrapper.requires_grad))


def companions(owner: object, depth: int = _DEPTH) -> Iterator[torch.Tensor]:
    """The tensors among the attributes of `owner`, where bitsandbytes keeps its scales."""
    for value in getattr(owner, "__dict__", {}).values():
        yield from tensors_in(value)
        if depth > 1 and not callable(value) and not isinstance(value, torch.Tensor):
            yield from companions(value, depth - 1)


def tensors_in(value: object) -> list[torch.Tensor]:
    """The tensors of an argument or an attribute."""
    if isinstance(value, (list, tuple)):
        return [item for item in value if isinstance(item, torch.Tensor)]
    return [value] if isinstance(value, torch.Tensor) else []


def _inner(wrapper: Any) -> dict[str, torch.Tensor]:
    return {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}

"""What is attached to an offloaded model's modules. A copy of a module has none of it.

`forward` is left alone, so that programs can patch it on the class or the instance at any time.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Linear, Module

from ._home import Home
from ._pager import Pager
from ._plan import union
from ._weight import Weight, is_ready, refuse_conversion, uncompiled

_LINEAR_FORWARD = Linear.forward if Linear.forward.__module__ == Linear.__module__ else None


def attach(module: Module, pager: Pager, homes: list[Home], undo: contextlib.ExitStack) -> None:
    """Prepares a module that has weights in or below it. Its own are in `homes`."""
    # PyTorch calls this in place of the hooks and `forward`, and leaves it out of copies.
    undo.enter_context(_setting(module, "_compiled_call_impl", _Call(module, pager, homes)))
    undo.enter_context(_setting(module, "_apply", _Apply(module)))
    undo.enter_context(module._register_load_state_dict_pre_hook(_assign_in_place, True))


def named_tensors(module: Module, *, recurse: bool = True) -> list[tuple[str, torch.Tensor]]:
    """The parameters and the buffers of `module`, under each of their names."""
    parameters = module.named_parameters(recurse=recurse, remove_duplicate=False)
    return [*parameters, *module.named_buffers(recurse=recurse, remove_duplicate=False)]


@contextlib.contextmanager
def _setting(module: Module, name: str, value: object) -> Iterator[None]:
    attributes = vars(module)
    earlier, attributes[name] = attributes.get(name), value
    # Without `finally`, which would also undo this when the generator is dropped.
    yield
    if attributes.get(name) is value:
        del attributes[name]
        attributes.update({name: earlier} if earlier is not None else {})


class _Call:
    """Calls a module with its own weights on the device, for kernels that take their addresses."""

    def __init__(self, module: Module, pager: Pager, homes: list[Home]) -> None:
        # A strong reference would keep the GPU's memory until Python next collects cycles.
        self._module: Any = weakref.proxy(module)
        self._compiled = module._compiled_call_impl
        self._id, self._pager, self._homes = id(module), pager, homes

    @uncompiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._compiled or self._module._call_impl
        if not self._homes and self._pager.is_calling():
            return call(*args, **kwargs)
        homes = [home for home in self._homes if not home.is_used_in_parts]

        def body(this_call: object) -> Any:
            for home in homes:
                home.last_call = this_call
            if _is_bare_product(self._module, (*args, *kwargs.values())):
                with torch._C._DisableTorchDispatch():
                    return call(*args, **kwargs)
            return call(*args, **kwargs)

        result = self._pager.call(self._id, union(*(home.step for home in homes)), body)
        # Autocast would keep a converted copy of every weight.
        torch.clear_autocast_cache()
        return result


def _is_bare_product(module: Module, inputs: tuple[object, ...]) -> bool:
    """Whether calling `module` only multiplies by weights that are being kept on the device.

    Most calls do, and they are three times cheaper if their operations are not looked at.
    """
    if module.__class__ is not Linear or Linear.forward is not _LINEAR_FORWARD:
        return False
    if "forward" in vars(module) or torch.is_grad_enabled():
        return False
    hooks = torch.nn.modules.module
    if module._forward_hooks or module._forward_pre_hooks:
        return False
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return False
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return False
    return all(map(is_ready, (*inputs, module.weight, module.bias)))


class _Apply:
    """Stands before `Module._apply`, to refuse a conversion before it has changed anything."""

    def __init__(self, module: Module) -> None:
        self._module = weakref.ref(module)

    def __call__(self, convert: Callable[[torch.Tensor], torch.Tensor], **options: Any) -> Any:
        module = self._module()
        assert module is not None
        weights = [tensor for _, tensor in named_tensors(module) if isinstance(tensor, Weight)]
        for dtype, device in {(weight.dtype, weight.device) for weight in weights}:
            converted = convert(torch.empty(0, dtype=dtype, device=device))
            if (converted.dtype, converted.device) != (dtype, device):
                refuse_conversion()
        return type(module)._apply(module, convert, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        module = self._module()
        assert module is not None
        return functools.partial, (type(module)._apply, module)


def _assign_in_place(
    module: Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    """Keeps `load_state_dict(assign=True)` from replacing weights, which would leave the budget."""
    if not metadata.get("assign_to_params_buffers"):
        return
    pairs = {
        prefix + name: (weight, new)
        for name, weight in named_tensors(module)
        if isinstance(weight, Weight)
        and isinstance(new := state.get(prefix + name), torch.Tensor)
        and new is not weight
        and new.shape == weight.shape
    }
    if any(new.dtype != weight.dtype or new.is_meta for weight, new in pairs.values()):
        refuse_conversion()
    for key, (weight, new) in pairs.items():
        weight.data = new.detach().to(weight.device)
        state[key] = weight

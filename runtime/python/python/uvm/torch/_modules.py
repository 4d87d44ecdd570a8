"""What is attached to an offloaded model's modules. A copy of a module has none of it.

`forward` is left alone, so that programs can patch it on the class or the instance at any time.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn import Linear, Module
from torch.nn.modules import module as _hooks

from .._native import Pager
from ._layout import Step
from ._tensors import leaves, named_tensors
from ._weight import Weight, for_reading, home_of, is_watched, refuse_conversion, uncompiled
from ._yielding import Yielder

_linear = torch._C._nn.linear
_LINEAR_FORWARD = Linear.forward if Linear.forward.__module__ == Linear.__module__ else None


def attach(
    module: Module, pager: Pager, yielder: Yielder | None, undo: contextlib.ExitStack
) -> None:
    """Prepares a module that has weights in or below it."""
    _link_tables(module)
    # PyTorch calls this in place of the hooks and `forward`, and leaves it out of copies.
    undo.enter_context(_setting(module, "_compiled_call_impl", _Call(module, pager, yielder)))
    undo.enter_context(_setting(module, "_apply", _Apply(module)))
    undo.enter_context(module._register_load_state_dict_pre_hook(_assign_in_place, True))


def _link_tables(module: Module) -> None:
    """A module keeps each matrix of its experts in a table, and uses those one after the other."""
    tables = [tensor for _, tensor in named_tensors(module, recurse=False) if tensor.dim() == 3]
    for table, after in itertools.pairwise(tables):
        home, next_home = home_of(table), home_of(after)
        if home is not None and next_home is not home and len(table) == len(after):
            home.next_table = next_home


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

    def __init__(self, module: Module, pager: Pager, yielder: Yielder | None) -> None:
        # A strong reference would keep the GPU's memory until Python next collects cycles.
        self._module: Any = weakref.ref(module)
        self._compiled = module._compiled_call_impl
        self._id, self._pager, self._yielder = id(module), pager, yielder
        homes = (home_of(tensor) for _, tensor in named_tensors(module, recurse=False))
        self._homes = [home for home in homes if home is not None]

    @uncompiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        pager, module, step = self._pager, self._module(), Step()
        body, is_nested = self._compiled or module._call_impl, pager.is_calling()
        if is_nested and not self._homes:
            return body(*args, **kwargs)
        yielder = None if is_nested else self._yielder
        # A yielder has to see each operation.
        if not (self._compiled or kwargs or yielder) and _is_bare_product(module, args):
            weight, bias = module._parameters["weight"], module._parameters["bias"]
            # The product of a packed weight needs only an unpacked copy.
            if is_nested and bias is None and (home := home_of(weight)) and (packed := home.packed):
                return _linear(args[0], packed.copy_of(weight))
            body, args = _product, (args[0], weight, bias)
        elif kwargs:
            body = functools.partial(body, **kwargs)
        for home in self._homes:
            step += home.usual_step
        if yielder is None:
            result = pager.call(self._id, step, body, *args)
        else:
            call = functools.partial(pager.call, self._id, step, body, *args)
            result = yielder.run_pass(pager, self._id, (args, kwargs), call)
        # Autocast would keep a converted copy of every weight.
        torch.clear_autocast_cache()
        return result


def _product(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    weight, bias = for_reading(weight), None if bias is None else for_reading(bias)
    with torch._C._DisableTorchDispatch():
        return _linear(rows, weight, bias)


def _is_bare_product(module: Any, inputs: tuple[object, ...]) -> bool:
    """Whether calling `module` would do nothing but multiply an ordinary tensor by its weights.

    Most calls would, and they are three times cheaper if their operations are not dispatched.
    """
    if type(module) is not Linear or Linear.forward is not _LINEAR_FORWARD:
        return False
    own = vars(module)
    parameters: dict[str, object] = own["_parameters"]
    if "forward" in own or is_watched() or F.linear is not _linear:
        return False
    if own["_forward_hooks"] or own["_forward_pre_hooks"]:
        return False
    if _hooks._global_forward_hooks or _hooks._global_forward_pre_hooks:
        return False
    if len(inputs) != 1 or type(inputs[0]) is not torch.Tensor or "bias" not in parameters:
        return False
    weight, bias = parameters.get("weight"), parameters["bias"]
    return type(weight) is Weight and (bias is None or type(bias) is Weight)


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

        def convert_others(tensor: torch.Tensor) -> torch.Tensor:
            is_weight = any(isinstance(leaf, Weight) for _, leaf in leaves(tensor))
            return tensor if is_weight else convert(tensor)

        return type(module)._apply(module, convert_others, **options)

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

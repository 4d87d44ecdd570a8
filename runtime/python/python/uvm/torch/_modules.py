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
from torch.nn import Module

from .._native import Call, Pager
from ._shortcuts import SHORTCUTS
from ._stage import Stage
from ._tensors import leaves, named_tensors
from ._weight import Weight, home_of, refuse_conversion
from ._yielding import Yielder


class Passes:
    """Runs the calls that come from outside a model."""

    def __init__(self, pager: Pager, yielder: Yielder | None, stage: Stage | None) -> None:
        self.pager, self._yielder, self._stage = pager, yielder, stage

    def run(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        def body() -> Any:
            if self._stage is not None:
                self._stage.begin_pass()
            return call.run(args, kwargs)

        if self._yielder is None:
            return body()
        return self._yielder.run_pass(self.pager, id(call), (args, kwargs), body)


def attach(module: Module, passes: Passes, undo: contextlib.ExitStack) -> None:
    """Prepares a module that has weights in or below it."""
    _link_tables(module)
    homes = [home for _, it in named_tensors(module, recurse=False) if (home := home_of(it))]
    for home in homes:
        home.modules += 1
    call = Call(module, homes, passes.pager, SHORTCUTS, passes.run)
    # PyTorch calls this in place of the hooks and `forward`, and leaves it out of copies.
    undo.enter_context(_setting(module, "_compiled_call_impl", call))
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

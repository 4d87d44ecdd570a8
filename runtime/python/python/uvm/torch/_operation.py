"""Running one of PyTorch's operations on weights, which must be on the device for it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from .._native import Pager
from ._home import Home
from ._layout import Step, bytes_of, laid_out_like, union

PARTS = 4
"""A weight is used in parts if it has this many segments, and an operand is as small a share."""


class Effects(NamedTuple):
    """What an operation does to its arguments, by the schema that the dispatcher has for it."""

    may_only_view: bool
    """It is made of other operations, which return a view or a copy as the case may be."""
    uses_elements: bool
    written: frozenset[int | str]
    """The positions and names of the arguments."""


@functools.cache
def effects_of(operation: OpOverload) -> Effects:
    schema = operation._schema
    name = schema.name.removeprefix("aten::")
    written: set[int | str] = set()
    for position, argument in enumerate(schema.arguments):
        is_declared = argument.alias_info is not None and argument.alias_info.is_write
        # The schemas of batch norm do not own up to these.
        if is_declared or argument.name in ("running_mean", "running_var"):
            written |= {position, argument.name}
    is_builtin = name != schema.name
    is_view = is_builtin and operation.is_view
    takes_shape = is_builtin and (name.startswith("new_") or name.endswith("_like"))
    reshapes = torch.Tag.inplace_view in operation.tags and not name.startswith("resize")
    return Effects(
        is_view
        and operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd),
        not (is_view or reshapes or (takes_shape and not written)),
        frozenset(written),
    )


class Operand(NamedTuple):
    """An argument that lies in managed memory."""

    tensor: torch.Tensor
    home: Home
    span: range
    is_written: bool


def run(call: Callable[..., Any], args: Any, kwargs: Any, operands: list[Operand]) -> Any:
    """Calls an operation that uses the elements of `operands`."""
    for _, home, span, is_written in operands:
        if len(home.step) >= PARTS and PARTS * len(span) <= len(home.place):
            home.is_used_in_parts = True
        if is_written and home.packed is not None:
            home.unpack()
    if packed := [operand for operand in operands if operand.home.packed is not None]:
        others = [it for it in operands if not any(it is other for other in packed)]
        return _on_copies(lambda *a, **k: run(call, a, k, others), args, kwargs, packed)
    if all(home.pager.keeps(home.step) and not is_written for _, home, _, is_written in operands):
        return call(*args, **kwargs)

    needs: dict[Pager, tuple[Step, Step]] = {}
    for _, home, span, is_written in operands:
        step, (read, written) = home.step_of(span), needs.get(home.pager, ((), ()))
        needs[home.pager] = union(read, step), union(written, step) if is_written else written
    if not all(pager.fits(step) for pager, (step, _) in needs.items()):
        return _on_copies(call, args, kwargs, operands)
    operation = functools.partial(call, *args, **kwargs)
    # In a fixed order, since each may wait for other threads.
    for pager in sorted(needs, key=id):
        operation = functools.partial(pager.operate, *needs[pager], operation)
    return operation()


def _on_copies(call: Callable[..., Any], args: Any, kwargs: Any, operands: list[Operand]) -> Any:
    """For operands that are packed, or exceed the budget. The copies last for this operation."""
    copies = {
        id(tensor): laid_out_like(tensor, home.read(span, tensor.device))
        for tensor, home, span, _ in operands
    }
    keywords = {key: _replaced(value, copies) for key, value in kwargs.items()}
    result = call(*_replaced(args, copies), **keywords)
    for tensor, home, span, is_written in operands:
        if is_written:
            home.write(span, bytes_of(copies[id(tensor)]))
    return _replaced(result, {id(copies[id(it.tensor)]): it.tensor for it in operands})


def _replaced(value: Any, replacements: dict[int, torch.Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_replaced(item, replacements) for item in value])
    return replacements.get(id(value), value)

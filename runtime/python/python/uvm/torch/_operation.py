"""Running one of PyTorch's operations on weights, which must be on the device for it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from .._native import Pager
from ._home import PARTS, Home
from ._layout import Step, bytes_of, span_of
from ._lookups import NARROWINGS, Narrow

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Effects(NamedTuple):
    """What an operation does to its arguments, by the schema that the dispatcher has for it."""

    may_only_view: bool
    """It is made of other operations, which return a view or a copy as the case may be."""
    may_fold: bool
    """It is a product that may take a batch of matrices for one tall matrix."""
    uses_elements: bool
    written: frozenset[int | str]
    """The positions and names of the arguments."""
    narrow: Narrow | None
    is_simple: bool
    """It is run as it is, writes nothing, and takes no list of tensors."""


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
    is_composite = operation.has_kernel_for_dispatch_key(_COMPOSITE)
    may_only_view, narrow = is_view and is_composite, NARROWINGS.get(operation.name())
    has_list = any(
        "List[" in (kind := str(it.type)) and "Tensor" in kind for it in schema.arguments
    )
    return Effects(
        may_only_view,
        operation.name() in ("aten::linear", "aten::matmul"),
        not (is_view or reshapes or (takes_shape and not written)),
        frozenset(written),
        narrow,
        not (may_only_view or written or narrow or has_list),
    )


def refold(product: OpOverload, left: torch.Tensor, right: torch.Tensor, *rest: Any) -> Any:
    """Takes a product apart, as happens by itself outside inference mode, if that could matter.

    Whether a strided batch is folded, and so its rounding, depends on whether a view of the weight
    requires a gradient. Returns none for other products.
    """
    if any(it.is_nested or it.layout is not torch.strided for it in (left, right)):
        return None
    if right.dim() <= 2 and (left.dim() <= 2 or left.is_contiguous()):
        return None
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return product._op_dk(_COMPOSITE, left, right, *rest)


class Argument(NamedTuple):
    """An argument that lies in managed memory."""

    tensor: torch.Tensor
    home: Home
    is_written: bool


def run(call: Callable[..., Any], args: Any, kwargs: Any, operands: list[Argument]) -> Any:
    """Calls an operation that uses the elements of `operands`."""
    needs: dict[Pager, tuple[Step, Step]] = {}
    packed, plain, foreseen = list[Argument](), list[Argument](), dict[Pager, Step]()
    for operand in operands:
        tensor, home, is_written = operand
        if is_written:
            home.prepare_to_write()
        span = None if home.is_filled_by(tensor) else span_of(tensor)
        if span is not None and PARTS * len(span) <= len(home.place) and len(home.step) >= PARTS:
            home.note_use_in_parts()
            if after := home.step_after(span):
                foreseen[home.pager] = foreseen.get(home.pager, ()) + after
        if home.packed is not None:
            packed.append(operand)
            continue
        plain.append(operand)
        step = home.step if span is None else home.step_of(span)
        read, written = needs.get(home.pager, ((), ()))
        needs[home.pager] = read + step, written + step if is_written else written
    for pager, step in foreseen.items():
        pager.foresee(step)
    if packed:
        return _on_copies(lambda *a, **k: run(call, a, k, plain), args, kwargs, packed)

    operation = functools.partial(call, *args, **kwargs)
    # In a fixed order, since each may wait for other threads.
    for pager in sorted(needs, key=id):
        read, written = needs[pager]
        if not pager.fits(read):
            return _on_copies(call, args, kwargs, operands)
        operation = functools.partial(pager.operate, read, written, operation)
    return operation()


def _on_copies(call: Callable[..., Any], args: Any, kwargs: Any, operands: list[Argument]) -> Any:
    """For operands that are packed, or exceed the budget. The copies last for this operation."""
    copies = {id(tensor): home.copy_of(tensor) for tensor, home, _ in operands}
    keywords = {key: _replaced(value, copies) for key, value in kwargs.items()}
    result = call(*_replaced(args, copies), **keywords)
    for tensor, home, is_written in operands:
        if is_written:
            home.write(span_of(tensor), bytes_of(copies[id(tensor)]))
    return _replaced(result, {id(copies[id(it.tensor)]): it.tensor for it in operands})


def _replaced(value: Any, replacements: dict[int, torch.Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_replaced(item, replacements) for item in value])
    return replacements.get(id(value), value)

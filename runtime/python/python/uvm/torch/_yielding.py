"""Leaving the activations room, when the program has set no budget."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .. import _native
from .._native import Pager
from ._operation import effects_of

_T = TypeVar("_T")

_MARGIN = 10
"""One part in this many of the memory that was free at first stays so."""

_GROWTH = 1.1
"""Inputs that are this much larger than any so far may need more than the margin."""

_STEPS = 16
"""An operation that finds no memory gets one part in this many of the first budget at a time."""


class Yielder:
    """Shares the memory of `device` between the weights and whatever else the program needs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        free = free_memory(device)
        self._margin = free // _MARGIN
        self.budget = free - self._margin
        """The most that the weights get."""
        self._has_yielded = False
        self._largest: dict[tuple[int, bool], int] = {}
        """By module and grad mode, the number of elements in the inputs that were watched last."""

    def run_pass(self, pager: Pager, module: int, inputs: object, body: Callable[[], _T]) -> _T:
        """Calls `body`. Watching each operation is slow, so that is done only for larger inputs."""
        size = sum(leaf.numel() for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor))
        key = module, torch.is_grad_enabled()
        self._keep_margin(pager)
        if size <= _GROWTH * self._largest.get(key, -1):
            result = body()
        else:
            with _Retrying(lambda: self._give(pager, self.budget // _STEPS)):
                result = body()
            self._largest[key] = size
        self._keep_margin(pager)
        return result

    def _give(self, pager: Pager, size: int) -> bool:
        self._has_yielded = True
        before = pager.budget()
        return pager.rebudget(-size) and pager.budget() < before

    def _keep_margin(self, pager: Pager) -> None:
        spare = free_memory(self._device) - self._margin
        # Each change moves the weights that stay, so a small one is not made.
        if spare < -self._margin // 4:
            self._give(pager, -spare)
        elif spare > self._margin and self._has_yielded:
            self._has_yielded = pager.rebudget(spare)
            self._largest.clear()


class _Retrying(TorchDispatchMode):
    """Repeats an operation that ran out of memory, for as long as `make_room` succeeds."""

    supports_higher_order_operators = True

    def __init__(self, make_room: Callable[[], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._make_room = make_room

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        while True:
            try:
                return func(*args, **(kwargs or {}))
            except torch.cuda.OutOfMemoryError:
                # One that writes its arguments may have done so in part.
                may_repeat = isinstance(func, OpOverload) and not effects_of(func).written
                if not (self._make_room() and may_repeat):
                    raise


def free_memory(device: torch.device) -> int:
    """A thread device's pool is the host's memory, and may have half of what is available."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return _native.available_memory() // 2

"""Operations that take a whole table, of experts or of embeddings, and use only a few entries.

Each is rewritten to take a copy of just those, so that the others need not be on the device. A GPU
can also read embeddings where they are.
"""

import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from ._home import Home

Arguments: TypeAlias = tuple[Any, ...]
CountParts: TypeAlias = Callable[[torch.Tensor], int]
"""Says in how many parts a table moves, or 0 if there is nothing to gain."""
Narrow: TypeAlias = Callable[..., Arguments | None]
"""From a `CountParts` and an operation's arguments, makes others with a smaller table, or none."""

EMBEDDING = torch.ops.aten.embedding.default


def embed(home: Home, table: torch.Tensor, chosen: torch.Tensor, *rest: Any) -> torch.Tensor | None:
    """Looks up rows of `table`, unless all or parts of it should be brought over for that."""
    if not home.is_filled_by(table):
        return None
    parts = home.count_parts(table)
    if (packed := home.packed) is not None:
        return None if parts else EMBEDDING._op(packed.copy_of(table), chosen, *rest)
    if not parts or 2 * chosen.numel() > len(table):
        return None
    # If such a table is the output layer too, reading it in place would pin it anew in each pass.
    if 2 * chosen.numel() <= parts and not home.pager.fits(home.step):
        return None
    with torch._C._DisableTorchDispatch():
        rows = home.pager.look_up(home.step, EMBEDDING._op, table, chosen, *rest)
    if rows is not None:
        home.note_use_in_parts()
    return rows


def _grouped_product(
    count_parts: CountParts, rows: torch.Tensor, table: torch.Tensor, ends: Any = None, *rest: Any
) -> Arguments | None:
    has_bias = bool(rest) and rest[0] is not None
    if (rows.dim(), table.dim()) != (2, 3) or ends is None or has_bias or not count_parts(table):
        return None
    groups = enumerate(itertools.pairwise([0, *ends.tolist()]))
    used = {entry: end for entry, (start, end) in groups if start != end}
    # This waits for the device, which is idle now and will not be after the copies.
    few_ends = ends.new_tensor(list(used.values()))
    few = _gather(table, list(used), len(table) // 2)
    return None if few is None else (rows, few, few_ends, *rest)


def _index(count_parts: CountParts, table: Any, indices: Any, *rest: Any) -> Arguments | None:
    found = _look_up(count_parts, table, indices[0])
    return found and (found[0], [found[1], *indices[1:]], *rest)


def _select(count_parts: CountParts, table: Any, axis: int, chosen: Any) -> Arguments | None:
    found = _look_up(count_parts, table, chosen) if axis == 0 else None
    return found and (found[0], 0, found[1])


def _embedding(count_parts: CountParts, table: Any, chosen: Any, *rest: Any) -> Arguments | None:
    # The other arguments are for the gradient.
    return _look_up(count_parts, table, chosen)


def _look_up(
    count_parts: CountParts, table: torch.Tensor, chosen: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The entries that are `chosen`, and the place of each choice among them."""
    if chosen is None or chosen.dtype not in (torch.int32, torch.int64) or table.dim() < 2:
        return None
    most = min(count_parts(table), len(table)) // 2
    # Many tokens choose among a few experts, but hardly among a few rows.
    if not most or (table.dim() == 2 and chosen.numel() > most):
        return None
    used, places = chosen.unique(return_inverse=True)
    few = _gather(table, used.tolist(), most)
    return None if few is None else (few, places)


def _gather(table: torch.Tensor, used: list[int], most: int) -> torch.Tensor | None:
    is_stacked = table.is_contiguous() or (table.dim() == 3 and table.mT.is_contiguous())
    # A bad index is for the operation itself to report.
    if not (is_stacked and 0 < len(used) <= most and 0 <= used[0] <= used[-1] < len(table)):
        return None
    shape = len(used), *table.shape[1:]
    few = torch.empty_strided(shape, table.stride(), dtype=table.dtype, device=table.device)
    torch._foreach_copy_(few.unbind(), [table.select(0, entry) for entry in used])
    return few


NARROWINGS: dict[str, Narrow] = {
    "aten::_grouped_mm": _grouped_product,
    "aten::embedding": _embedding,
    "aten::index.Tensor": _index,
    "aten::index_select": _select,
    "transformers::grouped_mm_fallback": _grouped_product,
}

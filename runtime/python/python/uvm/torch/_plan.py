"""Which segments of the weights stay on the device, and in which order the others pass through.

A forward pass is a cycle of *steps*, each of which needs some segments. The *pinned* segments stay
on the device. The rest are streamed through a *window* that holds those needed next.

The window costs traffic, since it is memory that pins nothing, so it is as small as will keep the
link busy. The streamed segments are spread evenly through the pass for the same reason: the link
then has work while the pinned ones compute.
"""

import bisect
import collections
import itertools
from collections.abc import Sequence
from typing import TypeAlias

Step: TypeAlias = tuple[int, ...]

DEPTH = 6
"""The window's size in segments, unless the device is tiny or one step needs more."""


def union(*steps: Step) -> Step:
    """The step that needs what any of `steps` does."""
    return tuple(sorted(set().union(*steps)))


class Plan:
    """How to run `steps`, over and over, on a device that holds `capacity` segments."""

    def __init__(self, steps: Sequence[Step], capacity: int) -> None:
        self.steps = list(steps)
        self.pinned = _choose_pinned(steps, capacity)
        self.order = [s for s in dict.fromkeys(itertools.chain(*steps)) if s in self.pinned]
        """The pinned segments, as they are first needed."""
        self._window = capacity - len(self.pinned)
        streamed = [[s for s in step if s not in self.pinned] for step in steps]
        self._streamed = list(itertools.chain.from_iterable(streamed))
        self._starts = [0, *itertools.accumulate(map(len, streamed))]
        self._positions = collections.defaultdict(list)
        for position, step in enumerate(steps):
            self._positions[step].append(position)

    def find(self, step: Step, start: int) -> int | None:
        """The first position of `step` from `start` on, going round. None if it has none."""
        positions = self._positions.get(step)
        if positions is None:
            return None
        return positions[bisect.bisect_left(positions, start) % len(positions)]

    def window(self, position: int) -> list[int]:
        """The streamed segments to have when the step at `position` is next, the soonest first."""
        start, total = self._starts[min(position, len(self.steps))], len(self._streamed)
        segments: dict[int, None] = {}
        for index in range(start, start + total):
            if len(segments) == self._window:
                break
            segments[self._streamed[index % total]] = None
        return list(segments)


def _choose_pinned(steps: Sequence[Step], capacity: int) -> frozenset[int]:
    # A segment that neighbouring steps share comes in only once for them.
    pairs = itertools.pairwise([(), *steps])
    visits = collections.Counter(s for before, step in pairs for s in step if s not in before)
    if len(visits) <= capacity:
        return frozenset(visits)

    depth = min(DEPTH, max(2, capacity // 8))
    for count in range(capacity - depth, 0, -1):
        pinned = _spread(visits, count)
        widest = max(sum(segment not in pinned for segment in step) for step in steps)
        # While the widest step computes, the link needs somewhere to put what comes after it.
        if count + widest + depth // 2 <= capacity:
            return pinned
    return frozenset()


def _spread(visits: collections.Counter[int], count: int) -> frozenset[int]:
    """The `count` segments that are visited most, evenly spaced among equals."""
    chosen: list[int] = []
    for _, group in itertools.groupby(visits.most_common(), key=lambda pair: pair[1]):
        equals = [segment for segment, _ in group]
        taken = min(len(equals), count - len(chosen))
        chosen += (equals[index * len(equals) // taken] for index in range(taken))
    return frozenset(chosen)

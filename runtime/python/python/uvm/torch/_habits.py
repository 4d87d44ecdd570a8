"""Learning the order in which a program uses the weights.

A *pass* begins when the program calls one of the model's modules, and lasts until it next does. So
it includes a backward pass. What is learnt only chooses a plan, and a wrong plan only costs time.
"""

import collections
from collections.abc import Sequence

from ._plan import Plan, Step

_PASSES = 4
"""A step is planned for if this many passes in a row took it. Experts that come and go are not."""

_MOST_STEPS = 100_000
"""A program that never calls a module has one endless pass."""


class _Entry:
    """What is known of the passes that begin at one module."""

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self._recent: collections.deque[set[Step]] = collections.deque(maxlen=_PASSES)
        self._usual: list[Step] = []

    def learn(self, steps: list[Step], capacity: int) -> None:
        self._recent.append(set(steps))
        common = set.intersection(*self._recent)
        before, self._usual = self._usual, [step for step in steps if step in common]
        # An order that depends on the input would otherwise move the pinned segments each time.
        is_settled = self.plan is not None and before == self._usual != self.plan.steps
        if is_settled or (self.plan is None and self._usual):
            self.plan = Plan(self._usual, capacity)


class Habits:
    """Chooses a plan for each pass. Modules are known by their `id`, and `root` is the model's."""

    def __init__(self, root: int, expected: Sequence[Step], capacity: int) -> None:
        self.first_plan = Plan(expected, capacity)
        self._root, self._capacity = root, capacity
        self._entries: dict[int, _Entry] = collections.defaultdict(_Entry)
        self._module: int | None = None
        self._steps: list[Step] = []

    def note(self, step: Step) -> None:
        """Adds `step` to the pass that is under way."""
        if len(self._steps) < _MOST_STEPS:
            self._steps.append(step)

    def begin_pass(self, module: int) -> Plan:
        """The plan for a pass of `module`. A part that is called in a loop gets its own."""
        if self._module is not None:
            self._entries[self._module].learn(self._steps, self._capacity)
        own = self._entries[module].plan if module == self._module else None
        self._module, self._steps = module, []
        return own or self._entries[self._root].plan or self.first_plan

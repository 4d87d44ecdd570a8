"""Keeping the segments of the weights on the device while they are needed.

A segment is one of the device's extents.

Every segment that should be there is lent, or has been asked for, so the runtime can evict only
what the pager has let go. There are never more of them than the device holds, so each request is
granted once the GPU has finished with what was let go before it.

No lock is held while the program computes, so its threads may wait for each other.
"""

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from .. import _native
from .._array import Array
from .._errors import Error, ErrorKind
from .._runtime import Runtime
from ._habits import Habits
from ._plan import Plan, Step

_T = TypeVar("_T")

LENDERS = 2
"""While one thread's copy runs, the other makes room for the next."""

PATIENCE = 10.0
"""The seconds to wait for room that other threads' modules keep. They may be waiting for us."""


@dataclasses.dataclass(eq=False, slots=True)
class _Use:
    """Segments that a thread needs: for an operation, or for the call of a module."""

    step: Step = ()
    is_call: bool = False
    thread: int = dataclasses.field(default_factory=threading.get_ident)
    position: int | None = None
    writes: Sequence[_native.Request] = ()


class Pager:
    """Moves the segments of `weights`. It expects `steps`, until it has seen a pass."""

    def __init__(self, runtime: Runtime, weights: Array, root: int, steps: Sequence[Step]) -> None:
        device = runtime.device()
        size = device.extent
        self._runtime, self._weights, self._ordinal = runtime, weights, device.ordinal
        self._size, self._capacity = size, device.capacity // size
        self._segments = [weights[at : at + size]._memory for at in range(0, len(weights), size)]
        self.names = ["weights"] * len(self._segments)
        """What a trace calls each segment."""
        self._lender = device._native.lender(LENDERS)

        self._lock = threading.RLock()
        self._use_ended = threading.Condition(self._lock)
        self._uses: dict[_Use, None] = {}
        self._exposed: dict[int, _Use] = {}
        """By thread, what it has been given the address of."""
        self._hold: _native.Hold | None = None
        self._requests: dict[int, _native.Request] = {}
        self._stream: torch.cuda.Stream | None = None
        """The stream that all work on the weights so far is on, or is waited for by."""

        self._habits: Habits | None = Habits(root, steps, self._capacity)
        self._plan = self._habits.first_plan
        self._position = 0
        """Of the step that is running, or else is expected next."""
        self._wanted_for: tuple[Plan, list[int], set[int]] | None = None

    def pieces(self, addresses: range) -> Iterator[tuple[int, slice]]:
        """Cuts `addresses` into segments: the number of each, and which of the bytes it has."""
        start = addresses.start - self._weights.address
        for segment in self.step_of(addresses):
            end = (segment + 1) * self._size - start
            yield segment, slice(max(end - self._size, 0), end)

    def step_of(self, addresses: range) -> Step:
        """The segments that `addresses` of the weights lie in."""
        return step_of(addresses, self._weights.address, self._size)

    def fits(self, step: Step) -> bool:
        """Whether the device holds `step` beside what the calling thread is using."""
        with self._lock:
            return len(self._own().union(step)) <= self._capacity

    def operate(self, step: Step, written: Step, operation: Callable[[], _T]) -> _T:
        """Runs `operation` with `step` on the device. What is `written` will be copied back."""

        def begin(use: _Use) -> None:
            if self._hold is None and (written or not self._own().issuperset(step)):
                use.step = step
                self._begin(use, written)

        return self._during(_Use(), begin, operation)

    def call(self, module: int, step: Step, body: Callable[[object], _T]) -> _T:
        """Runs the call of the module with that `id`. `body` gets what `keeps` takes."""

        def begin(use: _Use) -> None:
            if self._habits is not None and not self.is_calling():
                self._begin_pass(self._habits.begin_pass(module))
            if step and self.fits(step):
                use.step = step
                self._begin(use, ())
            self._uses[use] = None

        use = _Use(is_call=True)
        return self._during(use, begin, lambda: body(use))

    def keeps(self, call: object) -> bool:
        """Whether `call` is under way on this thread, with its step on the device."""
        if not isinstance(call, _Use) or call not in self._uses:
            return False
        return bool(call.step) and call.thread == threading.get_ident()

    def is_calling(self) -> bool:
        """Whether any thread is in a module."""
        return any(use.is_call for use in [*self._uses])

    def expose(self, step: Step) -> None:
        """Makes `step` readable through its addresses, until a module's call next ends."""
        with self._lock:
            if self._hold is not None or self._own().issuperset(step):
                return
            if self._ordinal is None and not self._uses:
                # The address may be for a system call, which cannot fault.
                self._keep({})
                self._hold = self._runtime._native.hold(self._weights._memory)
                return
            # A kernel takes several addresses.
            earlier = self._exposed.get(threading.get_ident(), _Use()).step
            use = _Use(next(filter(self.fits, [(*earlier, *step), step]), ()))
            if use.step and not set(earlier).issuperset(step):
                self._begin(use, ())
                self._exposed[use.thread] = use
                del self._uses[use]

    def close(self) -> None:
        """Stops keeping anything on the device but what is in use."""
        with self._lock:
            self._habits = None
            self._begin_pass(Plan([], self._capacity))
            self._update()

    def __del__(self) -> None:
        # The last kernels may still be reading what is about to be freed.
        if getattr(self, "_stream", None) is not None:
            with contextlib.suppress(Error):
                self._keep({})

    def _during(self, use: _Use, begin: Callable[[_Use], None], body: Callable[[], _T]) -> _T:
        try:
            with self._lock:
                begin(use)
            return body()
        finally:
            try:
                self._end(use)
            finally:
                # Ctrl-C can interrupt that call, but not this one.
                self._uses.pop(use, None)

    def _own(self) -> set[int]:
        thread = threading.get_ident()
        return {segment for use in [*self._uses] if use.thread == thread for segment in use.step}

    def _in_use(self) -> set[int]:
        return {segment for use in (*self._uses, *self._exposed.values()) for segment in use.step}

    def _begin_pass(self, plan: Plan) -> None:
        self._hold = None
        if plan is not self._plan or self._position >= len(plan.steps):
            self._plan, self._position = plan, 0

    def _begin(self, use: _Use, written: Step) -> None:
        """Waits until the segments of `use` are on the device."""
        self._wait_for_room(use.step)
        self._uses[use] = None
        if self._habits is not None:
            self._habits.note(use.step)
        use.position = self._plan.find(use.step, self._position)
        if use.position is not None:
            self._position = use.position
        self._update()
        for segment in use.step:
            try:
                self._requests[segment].wait()
            except Error:
                # The next use asks again.
                self._wanted_for = None
                del self._requests[segment]
                raise
        use.writes = [self._request(segment, writable=True) for segment in written]
        for request in use.writes:
            request.wait()

    def _wait_for_room(self, step: Step) -> None:
        while len(self._in_use().union(step)) > self._capacity:
            if self._exposed:
                self._follow_stream()
                self._exposed.clear()
            elif not self.fits(step) or not self._wait_for_others():
                budget = _native.format_size(self._capacity * self._size)
                raise Error(
                    f"the modules that are running fill the budget of {budget} with their own "
                    "weights, and more are needed: raise the budget",
                    ErrorKind.OUT_OF_DEVICE_MEMORY,
                )

    def _wait_for_others(self) -> bool:
        """Says whether a use has ended, or one is sure to."""
        return self._use_ended.wait(PATIENCE) or not all(use.is_call for use in [*self._uses])

    def _end(self, use: _Use) -> None:
        with self._lock:
            exposed = use.is_call and use.thread in self._exposed
            if use.step or exposed:
                self._follow_stream()
            self._uses.pop(use, None)
            self._use_ended.notify_all()
            if exposed:
                del self._exposed[use.thread]
            for request in use.writes:
                self._end_loan(request)
            if use.position is not None:
                self._position = max(self._position, use.position + 1)
            if use.step or exposed:
                self._update()

    def _update(self) -> None:
        """Brings the requests in line with what is in use, and with the plan."""
        plan, in_use = self._plan, self._in_use()
        window = plan.window(self._position)
        state = plan, window, in_use.difference(plan.pinned, window)
        if self._wanted_for != state or not in_use <= self._requests.keys():
            wanted = dict.fromkeys(itertools.chain(sorted(in_use), plan.order, window))
            while len(wanted) > self._capacity:
                wanted.popitem()
            self._keep(wanted)
            self._wanted_for = state

    def _keep(self, wanted: dict[int, None]) -> None:
        """Lets go of the segments that are not `wanted`, and asks for the missing ones in order."""
        self._wanted_for = None
        for segment in self._requests.keys() - wanted.keys():
            try:
                self._end_loan(self._requests[segment])
            finally:
                del self._requests[segment]
        for segment in wanted:
            if segment not in self._requests:
                self._requests[segment] = self._request(segment, writable=False)

    def _request(self, segment: int, *, writable: bool) -> _native.Request:
        return self._lender.request(self._segments[segment], writable, self.names[segment])

    def _end_loan(self, request: _native.Request) -> None:
        request.end(None if self._stream is None else self._stream.cuda_stream)

    def _follow_stream(self) -> None:
        if self._ordinal is not None:
            stream = torch.cuda.current_stream(self._ordinal)
            if self._stream is not None and self._stream != stream:
                stream.wait_stream(self._stream)
            self._stream = stream


def step_of(addresses: range, origin: int, size: int) -> Step:
    """The segments of `size` bytes, counted from `origin`, that `addresses` lie in."""
    if not addresses:
        return ()
    return tuple(range((addresses[0] - origin) // size, (addresses[-1] - origin) // size + 1))

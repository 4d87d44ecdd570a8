"""Moving and copying data beside the program."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from . import _native
from ._array import Array, memory_of
from ._errors import Error, ErrorKind
from ._location import Location, Places
from ._operand import Operand


class BusyStreams:
    """A runtime's streams that may have commands left. Dropping one would wait for them."""

    def __init__(self) -> None:
        self._streams: set[_native.Stream] = set()
        self._prune_at = 0

    def add(self, stream: _native.Stream) -> None:
        # Looking for idle streams only when their number has doubled keeps each call cheap.
        if len(self._streams) >= self._prune_at:
            self._streams -= {known for known in self._streams.copy() if known.is_idle()}
            self._prune_at = 2 * len(self._streams)
        self._streams.add(stream)

    def wait(self) -> None:
        """Waits for what they have queued so far, and leaves their failures unreported."""
        for event in [stream.record() for stream in self._streams.copy()]:
            event.sleep()


class Event:
    """Follows one command of a `Stream`."""

    def __init__(self, native: _native.Event) -> None:
        self._native = native

    def is_finished(self) -> bool:
        """Whether the command has ended, well or not."""
        return self._native.is_finished()

    def wait(self) -> None:
        """Waits for the command to end, and raises its failure."""
        self._native.sleep()
        self._native.wait()

    def duration(self) -> float:
        """The seconds that the ended command ran, not counting its time in the queue."""
        return self._native.duration()


class Stream:
    """A queue of commands that run in order. Calls return at once, with an `Event`.

    After a command fails, those behind it are skipped until `synchronize` has raised the failure.
    The commands of a stream that is deleted carry on.
    """

    def __init__(self, native: _native.Stream, places: Places, busy: BusyStreams) -> None:
        self._native, self._places, self._busy = native, places, busy

    def prefetch(self, array: Array, location: Location) -> Event:
        """Queues a move of every chunk that `array` overlaps to `location`.

        Held and lent chunks stay where they are, and so does whatever a device has no room for.
        """
        return self.prefetch_batch([(array, location)])

    def prefetch_batch(self, entries: Iterable[tuple[Array, Location]]) -> Event:
        """Queues many prefetches as one job, which never evicts its own chunks.

        Where entries overlap, the later one wins. If any is invalid, nothing is queued.
        """
        batch = []
        for index, (array, location) in enumerate(entries):
            try:
                batch.append((memory_of(array), self._places.to_place(location)))
            except Error as error:
                raise Error(f"prefetch entry {index}: {error}", error.code) from None
        return self._queued(self._native.prefetch_batch(batch))

    def copy(self, destination: object, source: object) -> Event:
        """Queues a copy between two C-contiguous arrays of the same shape and dtype.

        Each may be a `uvm.Array`, a `uvm.Lent`, an array on the host such as NumPy's, or one on a
        GPU that has `__cuda_array_interface__`. If the GPU may be using one, the call first waits
        for the GPU. Leave both alone until the event has ended.
        """
        to = Operand.of(destination, self._native, writing=True)
        from_ = Operand.of(source, self._native, writing=False)
        if (to.shape, to.dtype) != (from_.shape, from_.dtype):
            why = f"cannot copy {from_.shape} {from_.dtype} to {to.shape} {to.dtype}"
            raise Error(why, ErrorKind.INVALID_VALUE)
        return self._queued(self._native.copy(to.address, from_.address, to.nbytes, (to, from_)))

    def fill(self, destination: object, value: ArrayLike) -> Event:
        """Queues the setting of every element of an array that `copy` takes to `value`."""
        to = Operand.of(destination, self._native, writing=True)
        element = np.asarray(value, to.dtype).reshape(()).tobytes()
        # An element of any size will do if it repeats itself, as zero does.
        units = (element[:size] for size in (1, 2, 4, 8))
        pattern = next((u for u in units if u * (len(element) // len(u)) == element), None)
        if pattern is None:
            why = f"fill: {to.dtype} is too wide for a value that does not repeat itself: use copy"
            raise Error(why, ErrorKind.INVALID_VALUE)
        return self._queued(self._native.fill(to.address, to.nbytes, pattern, to))

    def wait_for(self, event: Event) -> Event:
        """Makes the commands queued from now on wait for `event`, which may be any stream's."""
        if not isinstance(event, Event):
            raise TypeError(f"expected a uvm.Event, not {event!r}")
        return self._queued(self._native.wait_for(event._native))

    def record(self) -> Event:
        """An event that ends when everything queued so far has."""
        return self._queued(self._native.record())

    def is_idle(self) -> bool:
        """Whether everything that was queued has ended."""
        return self._native.is_idle()

    def synchronize(self) -> None:
        """Waits for everything queued so far, and raises the first failure since the last call."""
        self._native.record().sleep()
        self._native.synchronize()

    def _queued(self, event: _native.Event) -> Event:
        self._busy.add(self._native)
        return Event(event)

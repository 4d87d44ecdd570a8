"""Moving data ahead of time."""

from collections.abc import Iterable

from . import _native
from ._array import Array, memory_of
from ._location import Location, to_place


class Event:
    """Follows one command of a `Stream`."""

    def __init__(self, native: _native.Event) -> None:
        self._native = native

    def is_finished(self) -> bool:
        """Whether the command has ended, well or not."""
        return self._native.is_finished()

    def wait(self) -> None:
        """Waits for the command to end, and raises its failure."""
        self._native.wait()

    def duration(self) -> float:
        """The seconds that the ended command ran, not counting its time in the queue."""
        return self._native.duration()


class Stream:
    """A queue of commands that run in order. Calls return at once, with an `Event`.

    After a command fails, those behind it are skipped until `synchronize` has raised the failure.
    """

    def __init__(self, native: _native.Stream) -> None:
        self._native = native

    def prefetch(self, array: Array, location: Location) -> Event:
        """Queues a move of every chunk that `array` overlaps to `location`.

        Held and lent chunks stay where they are, and so does whatever a device has no room for.
        """
        return self.prefetch_batch([(array, location)])

    def prefetch_batch(self, entries: Iterable[tuple[Array, Location]]) -> Event:
        """Queues many prefetches as one job, which never evicts its own chunks.

        Where entries overlap, the later one wins. If any is invalid, nothing is queued.
        """
        batch = [(memory_of(array), to_place(location)) for array, location in entries]
        return Event(self._native.prefetch_batch(batch))

    def wait_for(self, event: Event) -> Event:
        """Makes the commands queued from now on wait for `event`, which may be any stream's."""
        return Event(self._native.wait_for(event._native))

    def record(self) -> Event:
        """An event that ends when everything queued so far has."""
        return Event(self._native.record())

    def is_idle(self) -> bool:
        """Whether everything that was queued has ended."""
        return self._native.is_idle()

    def synchronize(self) -> None:
        """Waits for everything queued so far, and raises the first failure since the last call."""
        self._native.synchronize()

"""What a runtime reports."""

import dataclasses
import json
from typing import Any

from typing_extensions import Self

from ._location import Location, Places, from_place
from ._size import CHUNK_SIZE


@dataclasses.dataclass(frozen=True, kw_only=True)
class Counters:
    """What a runtime has done since it was built."""

    faults: int
    """Faults served."""
    device_faults: int
    """Of `faults`, those taken by a device's threads."""
    remap_faults: int
    """Of `faults`, those whose chunk was already on the host and only had to be mapped."""
    in_place_faults: int
    """Of `faults`, those answered by using the chunk where it was."""
    thrash_faults: int
    """Of `in_place_faults`, those that the thrash guard decided."""
    migrations: int
    """Chunks copied from one pool to another. The first touch of a chunk copies nothing."""
    bytes_to_device: int
    """Bytes copied into any device's pool."""
    bytes_between_devices: int
    """Of `bytes_to_device`, those that came from another device."""
    bytes_to_host: int
    """Bytes copied into the host's pool."""
    evictions: int
    """Chunks put out of a device's pool to make room."""
    peak_device_bytes: int
    """The most that any one device's pool has held."""
    bytes_in_place: int = 0
    """Bytes that loans have let a GPU reach on the host. A chunk counts once for each loan."""

    def since(self, earlier: Self) -> Self:
        """What happened after `earlier` was read. `peak_device_bytes` stays the overall peak."""
        rises = {name: value - getattr(earlier, name) for name, value in vars(self).items()}
        return type(self)(**rises | {"peak_device_bytes": self.peak_device_bytes})

    @classmethod
    def _from_native(cls, text: str) -> Self:
        values = json.loads(text)
        return cls(**{field.name: values[field.name] for field in dataclasses.fields(cls)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class RangeInfo:
    """What is known about a range. Each piece of advice is reported only if every chunk has it."""

    force_host: bool
    read_mostly: bool
    preferred_location: Location | None
    accessed_by: tuple[int, ...]
    # Programs that make one need not know of the fields that have defaults.
    accessed_by_host: bool = False
    bytes_in_place: int = 0
    """The bytes of its chunks that a GPU has reached on the host, and that are still there."""
    last_prefetch: Location | None
    """Where the range was last asked to be prefetched, whether or not it went."""
    chunks: tuple[frozenset[Location], ...] = dataclasses.field(repr=False)
    """The locations that have a copy of each chunk. One that was never touched has none."""
    _places: Places = dataclasses.field(repr=False, compare=False)

    def bytes_at(self, location: Location) -> int:
        """The bytes of the range's chunks that have a copy at `location`."""
        there = from_place(self._places.to_place(location))
        return CHUNK_SIZE * sum(there in chunk for chunk in self.chunks)

    @classmethod
    def _from_native(cls, info: dict[str, Any], places: Places) -> Self:
        preferred, last = info["preferred_location"], info["last_prefetch"]
        return cls(
            force_host=info["force_host"],
            read_mostly=info["read_mostly"],
            preferred_location=None if preferred is None else from_place(preferred),
            accessed_by=tuple(info["accessed_by"]),
            accessed_by_host=info["accessed_by_host"],
            bytes_in_place=info["bytes_in_place"],
            last_prefetch=None if last is None else from_place(last),
            chunks=tuple(frozenset(map(from_place, copies)) for copies in info["chunks"]),
            _places=places,
        )

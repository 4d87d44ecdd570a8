"""Where data can be."""

from typing import Final, Literal, SupportsIndex, TypeAlias

from ._size import count

HOST: Final = "host"

Location: TypeAlias = Literal["host"] | SupportsIndex
"""`HOST`, a device's number, or the `Device` itself. Results have one of the first two forms."""


def to_place(location: Location) -> int:
    """The form that the native module takes."""
    if location == HOST:
        return -1
    if not isinstance(location, SupportsIndex):
        raise TypeError(f"a location is uvm.HOST, a device or its number, not {location!r}")
    return count("device", location.__index__())


def from_place(place: int) -> Location:
    """Undoes `to_place`."""
    return HOST if place < 0 else place

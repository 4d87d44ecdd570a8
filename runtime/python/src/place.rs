//! Locations, as Python has them.

use uvm_runtime::Location;

/// A location as it crosses to and from Python: a device's number, or -1 for the host.
pub(crate) type Place = isize;

pub(crate) fn location(place: Place) -> Location {
    place.try_into().map_or(Location::Host, Location::Device)
}

pub(crate) fn place(location: Location) -> Place {
    match location {
        Location::Device(device) => device.cast_signed(),
        _ => -1,
    }
}

//! Describing a launch: its name, its grid and the memory that it uses.

use std::borrow::Cow;
use std::panic;

use uvm::fail;

use crate::stream::Uses;
use crate::trace::Caller;
use crate::{Access, Region, Result};

/// The number of groups along x, y and z. It converts from a count, or an array of two or three.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid([usize; 3]);

impl Grid {
    /// The number of groups along each axis.
    pub fn size(self) -> [usize; 3] {
        self.0
    }

    pub(crate) fn groups(self) -> Result<usize> {
        let total = self.0.into_iter().try_fold(1, usize::checked_mul);
        // Workers count a little past the end.
        match total.filter(|&total| isize::try_from(total).is_ok()) {
            Some(total) => Ok(total),
            None => fail!(InvalidValue, "a grid of {:?} has too many groups", self.0),
        }
    }
}

impl From<usize> for Grid {
    fn from(x: usize) -> Self {
        Self([x, 1, 1])
    }
}

impl From<[usize; 2]> for Grid {
    fn from([x, y]: [usize; 2]) -> Self {
        Self([x, y, 1])
    }
}

impl From<[usize; 3]> for Grid {
    fn from(size: [usize; 3]) -> Self {
        Self(size)
    }
}

/// A launch's name, and the ranges that it uses.
///
/// On a thread device naming a range is a hint: what the device already has of it is mapped in
/// bulk, instead of by faults. A GPU cannot fault, so there the named ranges are all that the kernel
/// may touch. With none named, it may touch all of the runtime's memory.
#[derive(Clone, Debug)]
#[must_use]
pub struct Launch {
    pub(crate) name: Option<Cow<'static, str>>,
    pub(crate) site: &'static panic::Location<'static>,
    /// Who submitted it, if the runtime is traced.
    pub(crate) caller: Option<Caller>,
    pub(crate) ranges: Vec<(Region, Access)>,
    pub(crate) narrow: bool,
}

impl Launch {
    /// A launch that messages refer to by its source line.
    #[track_caller]
    pub fn new() -> Self {
        Self {
            name: None,
            site: panic::Location::caller(),
            caller: None,
            ranges: Vec::new(),
            narrow: false,
        }
    }

    /// A launch that messages and traces refer to as `name`.
    #[track_caller]
    pub fn named(name: impl Into<Cow<'static, str>>) -> Self {
        Self { name: Some(name.into()), ..Self::new() }
    }

    /// Says that the kernel reads `region`.
    pub fn reads(self, region: impl Into<Region>) -> Self {
        self.uses(region, Access::Read)
    }

    /// Says that the kernel writes `region`, and perhaps reads it.
    pub fn writes(self, region: impl Into<Region>) -> Self {
        self.uses(region, Access::Write)
    }

    /// Says that the kernel uses `region` with `access`.
    pub fn uses(mut self, region: impl Into<Region>, access: Access) -> Self {
        self.ranges.push((region.into(), access));
        self
    }

    /// Lets only the named ranges migrate for this launch, so that the host keeps using its other
    /// buffers without faults. A thread device reaches those in place, if it touches them.
    pub fn only_named(self) -> Self {
        Self { narrow: true, ..self }
    }

    /// Gives it `name` unless it has one.
    pub(crate) fn or_named(mut self, name: &str) -> Self {
        self.name.get_or_insert_with(|| name.to_owned().into());
        self
    }

    pub(crate) fn named_uses(&self) -> Uses {
        Uses::Only(self.ranges.iter().map(|&(region, _)| region).collect())
    }

    pub(crate) fn describe(&self) -> String {
        match (&self.name, &self.caller) {
            (Some(name), _) => format!("kernel {name:?}"),
            (None, Some(Caller::Address(address))) => {
                format!("the kernel launched at {address:#x}")
            }
            (None, _) => format!("the kernel at {}:{}", self.site.file(), self.site.line()),
        }
    }
}

impl Default for Launch {
    #[track_caller]
    fn default() -> Self {
        Self::new()
    }
}

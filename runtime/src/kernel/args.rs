//! What a scoped kernel is given, and why that is sound.
//!
//! 1. A [`Lent`] borrows its slice mutably for a whole scope, and works only with that scope. So
//!    only the commands of one stream reach the slice, one command at a time.
//! 2. Within a launch, the borrow checker lets a `Lent` be named once for writing, or any number of
//!    times for reading.
//! 3. Each group runs once, and tiles of different groups are disjoint.
//! 4. A kernel must accept references of any lifetime, so it cannot keep one past its call.

use std::marker::PhantomData;
use std::ptr::NonNull;

use uvm::fail;

use self::sealed::{Bind, Binding, Exclusive, Shared, View};
use crate::{Access, AtomicElement, Element, Grid, HostBuffer, Managed, Region, Result};

/// Makes `'scope` invariant, so that one scope's lifetime never passes for another's.
pub(super) type Brand<'scope> = PhantomData<fn(&'scope ()) -> &'scope ()>;

/// A slice that the kernels of one [`Scope`](crate::Scope) may write.
#[derive(Debug)]
pub struct Lent<'scope, T> {
    slice: NonNull<[T]>,
    _scope: Brand<'scope>,
    /// Makes `T` invariant, as it is in the `&mut [T]` that this stands for.
    _elements: PhantomData<*mut T>,
}

impl<'scope, T: Element> Lent<'scope, T> {
    pub(super) fn new(slice: &'scope mut [T]) -> Self {
        Self { slice: slice.into(), _scope: PhantomData, _elements: PhantomData }
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.slice.as_ptr().cast()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.slice.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.slice.is_empty()
    }

    /// Gives each group `size` elements to write, as `&mut [T]`. The last tile may be shorter.
    /// There are as many groups as tiles.
    pub fn tiles(&mut self, size: usize) -> Tiles<'_, 'scope, T> {
        Tiles(self, size)
    }

    /// Gives every group the whole slice to read, as `&[T]`.
    pub fn read(&self) -> Reads<'_, 'scope, T> {
        Reads(self)
    }

    /// Gives every group the whole slice as atomics, for scattered writes.
    ///
    /// ```
    /// # use std::sync::atomic::Ordering::Relaxed;
    /// # let rt = uvm_runtime::Runtime::builder().thread_device(2 << 20).build()?;
    /// let mut rows = rt.zeroed::<u32>(2)?;
    /// rt.stream(0)?.scope(|s| {
    ///     s.launch(([3, 2], s.lend(&mut rows).atomic()), |group, ((), rows)| {
    ///         rows[group.position()[1]].fetch_add(1, Relaxed);
    ///     });
    /// })?;
    /// assert_eq!(rows[..], [3, 3]);
    /// # Ok::<(), uvm_runtime::Error>(())
    /// ```
    pub fn atomic(&mut self) -> Atomics<'_, 'scope, T>
    where
        T: AtomicElement,
    {
        Atomics(self)
    }
}

impl<T> From<&Lent<'_, T>> for Region {
    fn from(lent: &Lent<'_, T>) -> Self {
        Self::new(lent.slice.as_ptr().cast::<T>(), lent.slice.len() * size_of::<T>())
    }
}

/// The argument that [`Lent::tiles`] makes.
#[derive(Debug)]
pub struct Tiles<'a, 'scope, T>(&'a mut Lent<'scope, T>, usize);

/// The argument that [`Lent::read`] makes.
#[derive(Debug)]
pub struct Reads<'a, 'scope, T>(&'a Lent<'scope, T>);

/// The argument that [`Lent::atomic`] makes.
#[derive(Debug)]
pub struct Atomics<'a, 'scope, T>(&'a mut Lent<'scope, T>);

/// The arguments of a scoped launch.
///
/// | Argument | The kernel gets |
/// |---|---|
/// | [`lent.tiles(n)`](Lent::tiles) | its own `&mut [T]` |
/// | [`lent.read()`](Lent::read) | `&[T]` |
/// | [`lent.atomic()`](Lent::atomic) | `&[AtomicU32]`, or the like |
/// | `&buffer` or `&slice[..]` | `&[T]` |
/// | a `usize`, the number of groups | `()` |
/// | `[x, y]` or `[x, y, z]`, a grid of them | `()` |
/// | a tuple of up to eight of these | a tuple |
///
/// Tiles and numbers set the grid. A launch needs one of them, and they must all agree.
pub trait Args<'scope>: Bind<'scope> {}

impl<'scope, A: Bind<'scope>> Args<'scope> for A {}

/// The [`Args`] that a command reads as one `&[T]`.
pub trait Readable<'scope, T>: Args<'scope, View = Shared<T>> {}

impl<'scope, T, A: Args<'scope, View = Shared<T>>> Readable<'scope, T> for A {}

pub(super) mod sealed {
    #![allow(missing_debug_implementations, reason = "programs cannot name these")]

    use super::{Access, Grid, NonNull, Region, Result};

    /// What a launch's arguments say about it.
    #[derive(Default)]
    pub struct Binding {
        pub(crate) groups: Option<usize>,
        /// Their arrangement, if they are not in a row.
        pub(crate) grid: Option<Grid>,
        pub(crate) ranges: Vec<(Region, Access)>,
    }

    pub trait Bind<'scope> {
        type View: View;

        fn bind(self, binding: &mut Binding) -> Result<Self::View>;
    }

    /// An argument with its borrow erased.
    pub trait View: Send + Sync + 'static {
        type Item<'call>;

        /// # Safety
        ///
        /// Points 1 to 4 of the module's comment hold, and `group` is within the grid.
        unsafe fn item<'call>(&self, group: usize) -> Self::Item<'call>;
    }

    pub struct Shared<T>(pub(crate) NonNull<[T]>);

    pub struct Exclusive<T> {
        pub(super) slice: NonNull<[T]>,
        pub(super) tile: usize,
    }
}

impl Binding {
    fn set_groups(&mut self, groups: usize) -> Result<()> {
        match self.groups.replace(groups) {
            Some(earlier) if earlier != groups => {
                fail!(InvalidValue, "one argument makes {earlier} groups and another {groups}")
            }
            _ => Ok(()),
        }
    }
}

// SAFETY: it stands for a `&[T]`.
unsafe impl<T: Sync> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Shared<T> {}
// SAFETY: it stands for disjoint `&mut [T]`, each of which goes to one thread.
unsafe impl<T: Send> Send for Exclusive<T> {}
// SAFETY: as above.
unsafe impl<T: Send> Sync for Exclusive<T> {}

impl<T: Sync + 'static> View for Shared<T> {
    type Item<'call> = &'call [T];

    unsafe fn item<'call>(&self, _group: usize) -> Self::Item<'call> {
        // SAFETY: by points 1 and 2, nothing has a `&mut` to the slice during this launch.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Send + 'static> View for Exclusive<T> {
    type Item<'call> = &'call mut [T];

    unsafe fn item<'call>(&self, group: usize) -> Self::Item<'call> {
        let start = group * self.tile;
        let len = self.tile.min(self.slice.len() - start);
        // SAFETY: the grid has one group for each tile, so this one is in bounds. By points 1 to
        // 3, nothing else refers to it.
        unsafe { std::slice::from_raw_parts_mut(self.slice.cast::<T>().as_ptr().add(start), len) }
    }
}

impl View for () {
    type Item<'call> = ();

    unsafe fn item<'call>(&self, _group: usize) -> Self::Item<'call> {}
}

impl Bind<'_> for usize {
    type View = ();

    fn bind(self, binding: &mut Binding) -> Result<()> {
        binding.set_groups(self)
    }
}

impl<const AXES: usize> Bind<'_> for [usize; AXES]
where
    Self: Into<Grid>,
{
    type View = ();

    fn bind(self, binding: &mut Binding) -> Result<()> {
        let grid = self.into();
        if let Some(earlier) = binding.grid.replace(grid).filter(|&earlier| earlier != grid) {
            fail!(
                InvalidValue,
                "one argument is the grid {:?} and another {self:?}",
                earlier.size()
            );
        }
        binding.set_groups(grid.groups()?)
    }
}

impl<'scope, T: Element> Bind<'scope> for Tiles<'_, 'scope, T> {
    type View = Exclusive<T>;

    fn bind(self, binding: &mut Binding) -> Result<Exclusive<T>> {
        let Self(lent, tile) = self;
        if tile == 0 {
            fail!(InvalidValue, "a tile cannot have 0 elements");
        }
        binding.ranges.push(((&*lent).into(), Access::Write));
        binding.set_groups(lent.len().div_ceil(tile))?;
        Ok(Exclusive { slice: lent.slice, tile })
    }
}

impl<'scope, T: Element> Bind<'scope> for Reads<'_, 'scope, T> {
    type View = Shared<T>;

    fn bind(self, binding: &mut Binding) -> Result<Shared<T>> {
        binding.ranges.push((self.0.into(), Access::Read));
        Ok(Shared(self.0.slice))
    }
}

impl<'scope, T: AtomicElement> Bind<'scope> for Atomics<'_, 'scope, T> {
    type View = Shared<T::Atomic>;

    fn bind(self, binding: &mut Binding) -> Result<Self::View> {
        binding.ranges.push(((&*self.0).into(), Access::Write));
        Ok(Shared(NonNull::slice_from_raw_parts(self.0.slice.cast(), self.0.len())))
    }
}

macro_rules! borrowed_arguments {
    ($($slice:ty),*) => {$(
        impl<'scope, 'a: 'scope, T: Element> Bind<'scope> for &'a $slice {
            type View = Shared<T>;

            fn bind(self, binding: &mut Binding) -> Result<Shared<T>> {
                binding.ranges.push((self.into(), Access::Read));
                Ok(Shared(NonNull::from(&self[..])))
            }
        }
    )*};
}

borrowed_arguments!([T], Managed<T>, HostBuffer<'_, T>);

macro_rules! tuple_arguments {
    () => {};
    ($first:ident $($rest:ident)*) => {
        tuple_arguments!(@one $first $($rest)*);
        tuple_arguments!($($rest)*);
    };
    (@one $($name:ident)+) => {
        #[allow(non_snake_case, reason = "the types' names double as the values'")]
        impl<'scope, $($name: Bind<'scope>),+> Bind<'scope> for ($($name,)+) {
            type View = ($($name::View,)+);

            fn bind(self, binding: &mut Binding) -> Result<Self::View> {
                let ($($name,)+) = self;
                Ok(($($name.bind(binding)?,)+))
            }
        }

        #[allow(non_snake_case, reason = "the types' names double as the values'")]
        impl<$($name: View),+> View for ($($name,)+) {
            type Item<'call> = ($($name::Item<'call>,)+);

            unsafe fn item<'call>(&self, group: usize) -> Self::Item<'call> {
                let ($($name,)+) = self;
                // SAFETY: passed on to the caller.
                unsafe { ($($name.item(group),)+) }
            }
        }
    };
}

tuple_arguments!(A B C D E F G H);

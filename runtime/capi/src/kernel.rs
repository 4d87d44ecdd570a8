//! Launching C functions on a thread device, and what they can do there.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::ptr;

use uvm_runtime::internal::fail;
use uvm_runtime::{Grid, Group, Launch, Result, Termination, trace};

use crate::argument::{Growing, Output, sized, text};
use crate::event::uvm_event_t;
use crate::handle::get;
use crate::memory::{ranges, uvm_range_t};
use crate::status::{call, call_traced, uvm_status_t};
use crate::stream::uvm_stream_t;

/// A size or a position in three dimensions. A size is 1 along an axis that is not used.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[expect(missing_docs, reason = "they are axes")]
pub struct uvm_grid_t {
    pub x: usize,
    pub y: usize,
    pub z: usize,
}

/// One call of a kernel. It is valid during that call, on that thread. It may gain fields.
#[derive(Debug)]
#[repr(C)]
pub struct uvm_group_t {
    /// Its number, counted from 0 along x, then y, then z.
    pub index: usize,
    /// The number of groups in the grid.
    pub count: usize,
    /// Its place in the grid.
    pub position: uvm_grid_t,
    /// The grid.
    pub grid: uvm_grid_t,
}

/// A kernel for a thread device. It must return: an exception that leaves it aborts the process.
pub type uvm_kernel_t =
    Option<unsafe extern "C-unwind" fn(group: *const uvm_group_t, argument: *mut c_void)>;

/// A launch's name and the memory that it uses. Every field but `size` may be zero.
#[derive(Debug)]
#[repr(C)]
pub struct uvm_launch_options_t {
    /// sizeof(uvm_launch_options_t).
    pub size: usize,
    /// What messages and traces call the kernel.
    pub name: *const c_char,
    /// On a thread device these are a hint. On a GPU they are all the managed memory that the
    /// kernel may touch; with none, it gets all of the runtime's.
    pub ranges: *const uvm_range_t,
    /// How many ranges there are.
    pub range_count: usize,
    /// UVM_LAUNCH flags.
    pub flags: u64,
}

impl Growing for uvm_launch_options_t {
    const FIRST_SIZE: usize = 40;
}

/// Only the named ranges migrate for this launch, and only freeing those waits for it.
pub const UVM_LAUNCH_ONLY_NAMED: u64 = 1;

thread_local! {
    /// The group that this thread is running, as C sees it and as the runtime does.
    static RUNNING: Cell<Option<(*const uvm_group_t, *const Group<'static>)>> =
        const { Cell::new(None) };
}

/// Queues `kernel` on a thread device, to be called with `argument` once for each group of `grid`,
/// from several threads at once. What `argument` points to is not copied, so it must last until the
/// kernel has ended. `options` and `event` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_launch(
    kernel: uvm_kernel_t,
    argument: *mut c_void,
    grid: uvm_grid_t,
    options: *const uvm_launch_options_t,
    stream: uvm_stream_t,
    event: *mut uvm_event_t,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let event = unsafe { Output::new("event", event) };
    let argument = argument.expose_provenance();
    let submit = || {
        let Some(kernel) = kernel else { fail!(InvalidValue, "`kernel` is null") };
        uvm_runtime::internal::check_not_freed(argument)
            .map_err(|error| error.context("`argument`"))?;
        // A trace knows a launch that has no name by the caller's line, which says more.
        let unnamed = || {
            if trace::is_enabled() { Launch::new() } else { Launch::named(format!("{kernel:p}")) }
        };
        // SAFETY: rule 2.
        let launch = unsafe { launch(options, unnamed) }?;
        Ok(get(stream)?.launch(launch, grid.size("grid")?, move |group| {
            let seen = uvm_group_t::of(group);
            RUNNING.set(Some((&raw const seen, ptr::from_ref(group).cast())));
            // SAFETY: rule 3.
            unsafe { kernel(&raw const seen, ptr::with_exposed_provenance_mut(argument)) };
            RUNNING.set(None);
        }))
    };
    call_traced(|| event.create_if_wanted(submit))
}

/// Ends the whole kernel with a UVM_TERMINATE value: no further group starts, and running ones stop
/// at their next check. The group should then return. Failure wins over success.
#[unsafe(no_mangle)]
pub extern "C" fn uvm_group_terminate(group: *const uvm_group_t, how: u32) -> uvm_status_t {
    call(|| {
        let known = [Termination::Success, Termination::Failure];
        let Some(how) = known.into_iter().find(|&known| known as u32 == how) else {
            fail!(InvalidValue, "{how} is not a UVM_TERMINATE value");
        };
        with_running(group, |group| group.terminate(how))
    })
}

/// Whether the kernel has been terminated or cancelled. A long group should ask now and then.
///
/// It is also true if this thread is not running `group`, and uvm_last_error then says so.
#[unsafe(no_mangle)]
pub extern "C" fn uvm_group_should_stop(group: *const uvm_group_t) -> bool {
    with_running(group, |group| group.should_stop()).unwrap_or_else(|error| {
        call(|| Err(error));
        true
    })
}

/// Whether this thread is inside a kernel.
pub(crate) fn is_running_here() -> bool {
    RUNNING.get().is_some()
}

fn with_running<T>(group: *const uvm_group_t, ask: impl FnOnce(&Group<'_>) -> T) -> Result<T> {
    match RUNNING.get() {
        // SAFETY: `RUNNING` is set only while the group is borrowed, further up this thread's
        // stack.
        Some((seen, running)) if ptr::eq(seen, group) => Ok(ask(unsafe { &*running })),
        _ => fail!(InvalidValue, "{group:p} is not the group that this thread is running"),
    }
}

/// The launch that `options` describes.
///
/// # Safety
///
/// Unless they are null, `options` and the pointers in it can be read.
pub(crate) unsafe fn launch(
    options: *const uvm_launch_options_t,
    unnamed: impl FnOnce() -> Launch,
) -> Result<Launch> {
    if options.is_null() {
        return Ok(unnamed());
    }
    // SAFETY: the caller vouches for the pointers, and the fields are integers and pointers.
    let (name, ranges, flags) = unsafe {
        let options = sized("options", options)?;
        let name = (!options.name.is_null()).then(|| text("name", options.name)).transpose()?;
        (name, ranges(options.ranges, options.range_count)?, options.flags)
    };
    let launch = name.map_or_else(unnamed, Launch::named);
    let launch = ranges.into_iter().fold(launch, |launch, (at, access)| launch.uses(at, access));
    match flags {
        0 => Ok(launch),
        UVM_LAUNCH_ONLY_NAMED => Ok(launch.only_named()),
        _ => fail!(InvalidValue, "the launch flags {flags:#x} are unknown"),
    }
}

impl uvm_grid_t {
    /// Refuses what `{n}` initializes, which would quietly run nothing.
    pub(crate) fn size(self, name: &str) -> Result<Grid> {
        let Self { x, y, z } = self;
        if y == 0 || z == 0 {
            fail!(InvalidValue, "`{name}` is {{{x}, {y}, {z}}}: an axis that is not used is 1");
        }
        Ok([x, y, z].into())
    }
}

impl uvm_group_t {
    fn of(group: &Group<'_>) -> Self {
        let [position, grid] =
            [group.position(), group.grid().size()].map(|[x, y, z]| uvm_grid_t { x, y, z });
        Self { index: group.index(), count: group.count(), position, grid }
    }
}

//! Paging and packing the weights of a model that is larger than its device. It knows nothing of
//! any framework: `uvm.torch` tells it which bytes each operation uses.
//!
//! The weights are one managed allocation, cut into *segments*, which are the device's extents. A
//! *step* is the segments that one operation or module needs together.
//!
//! | Part | Job |
//! |---|---|
//! | `plan` | From the steps of a pass to the segments that stay, and the order of the rest |
//! | `habits` | Learning those steps from the passes that the program makes |
//! | `lender` | Making loans in the background |
//! | `pager` | Keeping what is in use, and what the plan wants next, on loan |
//! | [`codec`] | Packing 16-bit weights without loss |
//! | `stage` | Unpacking the weights that come next, all with one launch |

pub mod codec;
mod habits;
mod lender;
mod pager;
mod plan;
mod stage;
mod stream;

pub use pager::{Pager, Use};
pub use stage::{Packing, Stage};
pub use stream::CudaStream;

/// The number of a segment.
pub type Segment = usize;

/// The segments that are needed together, in ascending order.
pub type Step = Vec<Segment>;

/// Tells one of a model's modules from the others.
pub type ModuleId = usize;

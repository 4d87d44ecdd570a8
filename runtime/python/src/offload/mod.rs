//! What `uvm.torch` needs of the crate `uvm-offload`, and those of its steps that have to be quick.
//!
//! With one token the GPU waits for the host. So what is done for every module of every pass is
//! done here, and Python prepares it.

mod call;
mod codec;
mod pager;
mod shortcuts;
mod stage;
mod stand_in;

pub(crate) use self::call::Call;
pub(crate) use self::codec::{Unpacker, pack, packed_size, stride};
pub(crate) use self::pager::Pager;
pub(crate) use self::shortcuts::Shortcuts;
pub(crate) use self::stage::Stage;
pub(crate) use self::stand_in::StandIn;

type Object<'py> = pyo3::Bound<'py, pyo3::PyAny>;

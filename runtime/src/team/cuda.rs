//! Telling a GPU program about the world.

use super::{Team, World};
use crate::cuda::{Geometry, Module, Params};
use crate::{Launch, Result, Stream};

/// The text of `uvm_team.cuh`, which gives CUDA kernels their PE's ranks and its teams' sizes.
pub const HEADER: &str = include_str!("../../include/uvm_team.cuh");

impl World {
    /// Gives the world and the shared team to a `module` that includes [`uvm_team.cuh`](HEADER).
    /// Call it once, before the module's kernels run.
    ///
    /// # Errors
    ///
    /// Fails if the module does not include that header, or cannot run on `stream`.
    ///
    /// # Safety
    ///
    /// If the module has a kernel called `uvm_team_setup`, it is the header's.
    pub unsafe fn set_up_module(self, stream: &Stream, module: &Module) -> Result<()> {
        let setup = module.function("uvm_team_setup");
        let setup = setup.map_err(|error| error.context("the module must include uvm_team.cuh"))?;
        let ranks = Params::new().value(self.my_pe() as i32).value(self.n_pes() as i32);
        let (launch, params) = (Launch::new().only_named(), ranks.value(Team::shared()));
        // SAFETY: the header gives the kernel these parameters, and it touches only its module.
        unsafe { stream.launch_cuda(launch, &setup, Geometry::new(1, 1), params) }.wait()
    }
}

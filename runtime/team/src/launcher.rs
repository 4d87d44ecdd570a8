//! The signs that a launcher other than `uvm run` started this process.

use uvm::{Result, fail};

/// What such a launcher says of the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Launcher {
    /// The variable that shows it.
    variable: &'static str,
    company: Company,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Company {
    Alone,
    Others,
    Unknown,
}

impl Launcher {
    pub(crate) fn detect() -> Option<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    fn from_variables(value: impl Fn(&str) -> Option<String>) -> Option<Self> {
        use Company::{Alone, Others, Unknown};
        // Each variable, a value, and what it means if it has that value or another. A Slurm batch
        // script is one process with the rank 0, and only `srun` counts the tasks of a step.
        let signs = [
            ("OMPI_COMM_WORLD_SIZE", "1", Some(Alone), Others),
            ("PMI_SIZE", "1", Some(Alone), Others),
            ("PMIX_RANK", "0", Some(Unknown), Others),
            ("SLURM_STEP_NUM_TASKS", "1", None, Others),
            ("SLURM_PROCID", "0", None, Others),
        ];
        signs.into_iter().find_map(|(variable, usual, if_usual, otherwise)| {
            let value = value(variable).filter(|value| !value.is_empty())?;
            let company = if value == usual { if_usual? } else { otherwise };
            Some(Self { variable, company })
        })
    }

    /// Fails if the launcher may have started other processes, which a build without MPI cannot
    /// find. Each would be a world of its own.
    #[cfg(not(feature = "mpi"))]
    pub(crate) fn check_without_mpi(self) -> Result<()> {
        if self.company != Company::Alone {
            fail!(
                Unavailable,
                "mpirun or srun started this program, but uvm was built without its feature \
                 `mpi`: build it with that, start the program with `uvm run`, or unset {} to run \
                 alone",
                self.variable
            );
        }
        Ok(())
    }

    /// Fails if MPI, which has found `ranks`, has missed the other processes.
    #[cfg(feature = "mpi")]
    pub(crate) fn check_ranks(self, ranks: usize) -> Result<()> {
        if self.company == Company::Others && ranks == 1 {
            fail!(
                Unavailable,
                "{0} says that several processes were started, but MPI found only this one: use \
                 `srun --mpi=pmix`, `srun --mpi=pmi2` or this MPI's own mpirun, or unset {0} to \
                 run alone",
                self.variable
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn company(variables: &str) -> Option<Company> {
        let value = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        };
        Launcher::from_variables(value).map(|launcher| launcher.company)
    }

    #[test]
    fn the_tasks_of_srun_are_told_from_a_batch_script() {
        assert_eq!(company("SLURM_NTASKS=4 SLURM_PROCID=0"), None);
        assert_eq!(company("SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0"), None);
        assert_eq!(company("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0"), Some(Company::Others));
        assert_eq!(company("SLURM_NTASKS=4 SLURM_PROCID=3"), Some(Company::Others));
    }

    #[test]
    fn an_mpirun_inside_a_slurm_step_knows_best() {
        let variables = "SLURM_STEP_NUM_TASKS=4 OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0";
        assert_eq!(company(variables), Some(Company::Alone));
    }
}

//! Teams and contexts.

use std::ffi::{c_int, c_long};

use uvm_runtime::internal::fail;
use uvm_runtime::{ErrorKind, Result};
use uvm_team::{Config, Context, Sharing, Team};

use crate::arguments::{natural, null};
use crate::outcome::{or_abort, or_refuse, status, status_on};

const NUM_CONTEXTS: c_long = 1;
const CTX_PRIVATE: c_long = 2;
/// With `SHMEM_CTX_SERIALIZED` and `SHMEM_CTX_NOSTORE`, promises that nothing here can use.
const CTX_OPTIONS: c_long = 7;

/// `shmem_team_config_t`.
#[repr(C)]
struct RawConfig {
    num_contexts: c_int,
}

/// Sets the output `handle` to `invalid`, which it keeps if the call fails.
fn cleared<'a, T>(name: &str, handle: Option<&'a mut T>, invalid: T) -> Result<&'a mut T> {
    let handle = handle.ok_or_else(|| null(name))?;
    *handle = invalid;
    Ok(handle)
}

/// Whether `mask` selects the number of contexts. Its other bits are kept for later fields.
fn selects_contexts(mask: c_long) -> Result<bool> {
    if mask & !NUM_CONTEXTS != 0 {
        fail!(InvalidValue, "the config mask {mask:#x} has unknown bits");
    }
    Ok(mask != 0)
}

/// # Safety
///
/// If `mask` selects a field, `config` is null or readable.
unsafe fn read_config(config: *const RawConfig, mask: c_long) -> Result<Config> {
    if !selects_contexts(mask)? {
        return Ok(Config::new());
    }
    // SAFETY: passed on to the caller.
    let config =
        unsafe { config.as_ref() }.ok_or_else(|| null("the config that the mask names"))?;
    Ok(Config::new().with_contexts(natural("num_contexts", config.num_contexts)?))
}

fn create_context(team: Team, options: c_long, context: Option<&mut Context>) -> Result<()> {
    let context = cleared("create_context: ctx", context, Context::INVALID);
    if options & !CTX_OPTIONS != 0 {
        fail!(InvalidValue, "create_context: the options {options:#x} are unknown");
    }
    let sharing = if options & CTX_PRIVATE == 0 { Sharing::Shareable } else { Sharing::Private };
    let context = context?;
    team.create_context(sharing).map(|created| *context = created)
}

fn get_config(team: Team, mask: c_long, config: Option<&mut RawConfig>) -> Result<()> {
    let contexts = team.config()?.contexts.try_into().unwrap_or(c_int::MAX);
    if selects_contexts(mask).map_err(|error| error.context("get_config"))? {
        config.ok_or_else(|| null("get_config: config"))?.num_contexts = contexts;
    }
    Ok(())
}

fn rank(rank: Option<usize>) -> c_int {
    rank.map_or(-1, |rank| rank as c_int)
}

export! {
    ["shmemx_team_shared"] () -> Team {
        Team::shared()
    }

    ["shmem_team_my_pe", "rocshmem_team_my_pe"] (team: Team) -> c_int {
        rank(team.my_pe())
    }

    ["shmem_team_n_pes", "rocshmem_team_n_pes"] (team: Team) -> c_int {
        rank(team.n_pes())
    }

    ["shmem_team_translate_pe", "rocshmem_team_translate_pe"]
    (source: Team, pe: c_int, destination: Team) -> c_int {
        rank(usize::try_from(pe).ok().and_then(|pe| source.translate_pe(pe, destination)))
    }

    ["shmem_team_get_config"] (team: Team, mask: c_long, config: Option<&mut RawConfig>) -> c_int {
        status_on(team, get_config(team, mask, config))
    }

    ["shmem_team_split_strided", "rocshmem_team_split_strided"] (
        parent: Team,
        start: c_int,
        stride: c_int,
        size: c_int,
        config: *const RawConfig,
        mask: c_long,
        team: Option<&mut Team>,
    ) -> c_int {
        let team = cleared("new_team", team, Team::INVALID);
        // SAFETY: the crate's contract.
        let config = unsafe { read_config(config, mask) };
        let arguments = || Ok((natural("start", start)?, natural("size", size)?, config?, team?));
        let split = || {
            let (start, size, config, team) = or_refuse(parent, "split_strided", arguments())?;
            parent.split_strided(start, stride as isize, size, config).map(|new| *team = new)
        };
        status_on(parent, split())
    }

    ["shmem_team_split_2d", "rocshmem_team_split_2d"] (
        parent: Team,
        xrange: c_int,
        x_config: *const RawConfig,
        x_mask: c_long,
        x_team: Option<&mut Team>,
        y_config: *const RawConfig,
        y_mask: c_long,
        y_team: Option<&mut Team>,
    ) -> c_int {
        let row = cleared("xaxis_team", x_team, Team::INVALID);
        let column = cleared("yaxis_team", y_team, Team::INVALID);
        // SAFETY: the crate's contract.
        let (x, y) = unsafe { (read_config(x_config, x_mask), read_config(y_config, y_mask)) };
        let arguments = || Ok((natural("xrange", xrange)?, x?, y?, row?, column?));
        let split = || {
            let (xrange, x, y, row, column) = or_refuse(parent, "split_2d", arguments())?;
            parent.split_2d(xrange, x, y).map(|teams| (*row, *column) = teams)
        };
        status_on(parent, split())
    }

    ["shmem_team_destroy", "rocshmem_team_destroy"] (team: Team) {
        or_abort(team.destroy());
    }

    ["shmem_team_sync"] (team: Team) -> c_int {
        status_on(team, team.sync())
    }

    ["rocshmem_team_sync"] (team: Team) {
        if team != Team::INVALID {
            or_abort(team.sync());
        }
    }

    ["shmem_team_create_ctx"]
    (team: Team, options: c_long, context: Option<&mut Context>) -> c_int {
        status_on(team, create_context(team, options, context))
    }

    ["shmem_ctx_create"] (options: c_long, context: Option<&mut Context>) -> c_int {
        status(create_context(Team::WORLD, options, context))
    }

    ["shmem_ctx_destroy"] (context: Context) {
        or_abort(context.destroy());
    }

    ["shmem_ctx_get_team"] (context: Context, team: Option<&mut Team>) -> c_int {
        let found = context.team();
        let stored = cleared("ctx_get_team: team", team, found);
        if found == Team::INVALID && context != Context::INVALID {
            let text = "ctx_get_team: the context has been destroyed, or was never created";
            return status(Err(ErrorKind::InvalidValue.error(text)));
        }
        status_on(found, stored.map(drop))
    }
}

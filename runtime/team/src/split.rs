//! Making and destroying teams.
//!
//! Each member sets a slot aside for a new team, and the parent gathers those numbers. So a split
//! is one round, and a PE's limit depends only on the teams that it is in.

use uvm::{Result, fail};

use crate::meeting::Meeting;
use crate::table::{Group, Ranks};
use crate::{Config, Team, World};

impl Team {
    /// Makes a team of this one's PEs `start + i * stride`, for each `i` below `size`. A negative
    /// stride reverses their order. Members get the new team, and the others
    /// [`INVALID`](Self::INVALID).
    ///
    /// # Errors
    ///
    /// As every [collective call](crate#collective-calls), if those are not distinct ranks of this
    /// team, and if one of the PEs is in [`World::max_teams`] teams already.
    pub fn split_strided(
        self,
        start: usize,
        stride: isize,
        size: usize,
        config: Config,
    ) -> Result<Self> {
        let triplet = format_args!("start {start}, stride {stride}, size {size}");
        self.meet("split_strided", triplet, |world, meeting| {
            let part = Ranks::new(start, stride, size, meeting.group.ranks.size);
            split(world, meeting, part.map(|part| [(part, config)])).map(|[team]| team)
        })
    }

    /// Lays this team out in rows of `xrange` PEs, the last perhaps short, and returns the caller's
    /// row and its column. An `xrange` above the team's size makes one row.
    ///
    /// # Errors
    ///
    /// As [`split_strided`](Self::split_strided), and if `xrange` is 0.
    pub fn split_2d(self, xrange: usize, row: Config, column: Config) -> Result<(Self, Self)> {
        self.meet("split_2d", format_args!("xrange {xrange}"), |world, meeting| {
            let (rank, size) = (meeting.group.rank, meeting.group.ranks.size);
            let parts = || {
                let width = xrange.min(size);
                let Some(x) = rank.checked_rem(width) else {
                    fail!(InvalidValue, "xrange must be positive, not 0");
                };
                Ok([
                    (Ranks::new(rank - x, 1, width.min(size - (rank - x)), size)?, row),
                    (Ranks::new(x, width as isize, (size - x).div_ceil(width), size)?, column),
                ])
            };
            split(world, meeting, parts()).map(Into::into)
        })
    }

    /// Destroys the team and its shareable contexts, after completing this PE's puts. Teams that
    /// were split from it live on. This does nothing to the invalid, world and shared teams.
    ///
    /// # Errors
    ///
    /// As every [collective call](crate#collective-calls), and if a member still has a private
    /// context of the team. Nothing is destroyed then.
    pub fn destroy(self) -> Result<()> {
        // Without the team's turn, which another thread may hold.
        if self == Self::INVALID || self.group().is_ok_and(|(_, group)| group.is_predefined()) {
            return Ok(());
        }
        self.meet_unless_exiting("destroy", format_args!(""), |world, meeting| {
            world.fabric().quiet();
            meeting.agree(self.check_no_private_context(world))?;
            *meeting.alive = false;
            world.table_mut().release(meeting.group.slot());
            Ok(())
        })
    }

    fn check_no_private_context(self, world: World) -> Result<()> {
        let table = world.table();
        if table.contexts.values().any(|channel| channel.team == self && channel.owner.is_some()) {
            fail!(InvalidOperation, "a private context of the team is alive: destroy it first");
        }
        Ok(())
    }
}

/// Makes a team of each of `parts` that this PE is in: all of them, or none.
fn split<const N: usize>(
    world: World,
    meeting: &Meeting<'_>,
    parts: Result<[(Ranks, Config); N]>,
) -> Result<[Team; N]> {
    let parent = meeting.group;
    let is_member = parts.iter().flatten().any(|(part, _)| part.position(parent.rank).is_some());
    let count = if is_member { N } else { 0 };
    let reserved = parts.clone().and_then(|_| world.table_mut().reserve(count));
    let offer = |slots: Vec<usize>| std::array::from_fn(|i| slots.get(i).map_or(0, |&n| n as u8));
    let slots: Vec<[u8; N]> = meeting.gather(reserved.clone().map(offer)).inspect_err(|_| {
        reserved.iter().flatten().for_each(|&slot| world.table_mut().release(slot));
    })?;

    let mut teams = [Team::INVALID; N];
    for (index, (part, config)) in parts?.into_iter().enumerate().take(count) {
        let slots = part.iter().map(|rank| slots[rank][index].into());
        let group = Group::new(parent.ranks.select(part), world.my_pe(), slots, config);
        teams[index] = world.table_mut().insert(group);
    }
    Ok(teams)
}

//! When a stream's thread leaves brief GPU kernels to the program.
//!
//! A program that launches a kernel and waits for it can start it and end it by itself. The stream's
//! thread would then only be in the way: while it is awake, each change to the page table has to
//! interrupt it. So after a streak of such kernels it *dozes*. It is not told of the next ones, and
//! looks now and then in case nobody has come to wait for one. That kernel ends late, so the next doze
//! takes a longer streak. A mere lapse, such as a brief preemption, only pauses the doze.

use std::mem;
use std::time::Duration;

/// How long the thread sleeps between looks. It takes a kernel over within two of these.
const PERIOD: Duration = Duration::from_millis(1);
/// The streak that earns the first doze, and its growth after each kernel that ended late.
const FIRST_STREAK: usize = 16;
const BACK_OFF: usize = 4;
/// The streak then takes far longer than a [`PERIOD`], which bounds what any program can lose.
const MOST_MISTAKES: u32 = 4;

#[derive(Debug, Default)]
pub(super) struct Doze {
    /// How many commands were lone kernels that the program waited for in time, less the lapses.
    streak: usize,
    /// How many dozes have made a kernel end late.
    mistakes: u32,
    notice: Notice,
    /// Whether the program has come to wait for the current command in time.
    is_attended: bool,
    /// Whether the thread is asleep, and will wake by itself.
    is_dozing: bool,
    /// Whether a command has ended since the thread last looked.
    is_active: bool,
}

/// What the thread knows of the current command.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Notice {
    #[default]
    Given,
    /// It is a lone kernel, which the thread is being woken for.
    Offered,
    /// It is left to the program.
    Withheld,
    /// It was left to the program, and the thread has found it still there.
    Late,
}

impl Doze {
    /// Whether the thread should go to sleep at once, instead of polling for the next command.
    pub(super) fn is_earned(&self) -> bool {
        self.streak >= self.price()
    }

    fn price(&self) -> usize {
        FIRST_STREAK * BACK_OFF.pow(self.mistakes)
    }

    /// Hears that the thread is looking for a command, and says how long it may sleep if there is
    /// none. An idle stream's thread sleeps until it is woken.
    pub(super) fn look(&mut self) -> Option<Duration> {
        // After a rest, the program has often come to wait before the thread is awake.
        let declines = self.notice == Notice::Offered && self.is_attended;
        self.is_dozing = (mem::take(&mut self.is_active) || declines) && self.is_earned();
        if self.is_dozing && declines {
            self.notice = Notice::Withheld;
        } else if !self.is_dozing && self.is_withheld() {
            self.notice = Notice::Late;
        }
        self.is_dozing.then_some(PERIOD)
    }

    /// Hears that the thread has found a command.
    pub(super) fn wake(&mut self) {
        self.is_dozing = false;
    }

    /// Hears that the commands have changed, and whether there is now just a lone kernel.
    pub(super) fn announce(&mut self, is_lone: bool) {
        self.notice = match (is_lone, self.is_dozing) {
            (true, true) => Notice::Withheld,
            (true, false) => Notice::Offered,
            (false, _) => Notice::Given,
        };
    }

    /// Whether the thread is to leave the current command to the program.
    pub(super) fn is_withheld(&self) -> bool {
        self.notice == Notice::Withheld
    }

    /// Hears that the program waits for a lone kernel, and came in time to see it end.
    pub(super) fn attend(&mut self) {
        self.is_attended = true;
    }

    /// Hears that a command has ended.
    pub(super) fn count(&mut self) {
        match (mem::take(&mut self.is_attended), mem::take(&mut self.notice)) {
            (true, _) => self.streak += 1,
            (false, Notice::Late) => {
                (self.streak, self.mistakes) = (0, MOST_MISTAKES.min(self.mistakes + 1));
            }
            (false, _) => self.streak = self.streak.min(self.price()).saturating_sub(FIRST_STREAK),
        }
        self.is_active = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of `kernels` lone ones, how many were withheld from the thread, and how many ended late.
    fn run(doze: &mut Doze, kernels: usize, is_awaited: impl Fn(usize) -> bool) -> (usize, usize) {
        let (mut withheld, mut late) = (0, 0);
        for kernel in 1..=kernels {
            doze.look();
            doze.announce(true);
            withheld += usize::from(doze.is_withheld());
            if is_awaited(kernel) {
                doze.attend();
            } else {
                late += usize::from(doze.is_withheld());
                doze.look();
                assert!(!doze.is_withheld(), "it would never end");
                doze.wake();
            }
            doze.count();
        }
        (withheld, late)
    }

    #[test]
    fn the_thread_sleeps_through_kernels_that_are_waited_for() {
        assert_eq!(run(&mut Doze::default(), 1000, |_| true), (1000 - FIRST_STREAK, 0));
    }

    #[test]
    fn few_kernels_end_late_however_often_the_program_does_not_wait() {
        for period in [1, 2, FIRST_STREAK + 1, 100, 1500, 4097] {
            let (_, late) = run(&mut Doze::default(), 50_000, |kernel| kernel % period != 0);
            let most =
                MOST_MISTAKES as usize + 50_000 / (FIRST_STREAK * BACK_OFF.pow(MOST_MISTAKES));
            assert!(late <= most, "{late} with a period of {period}");
        }
    }

    #[test]
    fn a_kernel_that_nobody_waits_for_makes_the_next_doze_dearer_and_a_lapse_does_not() {
        let mut doze = Doze::default();
        run(&mut doze, 2 * FIRST_STREAK, |kernel| kernel < 2 * FIRST_STREAK);
        assert_eq!(run(&mut doze, 1000, |_| true), (1000 - FIRST_STREAK * BACK_OFF, 0));
        doze.look();
        doze.announce(true);
        doze.count();
        assert_eq!(run(&mut doze, 1000, |_| true), (1000 - FIRST_STREAK, 0));
    }

    #[test]
    fn a_look_leaves_a_kernel_that_may_have_only_just_come() {
        let mut doze = Doze::default();
        run(&mut doze, 2 * FIRST_STREAK, |_| true);
        doze.announce(true);
        assert_eq!((doze.look(), doze.is_withheld()), (Some(PERIOD), true));
        assert_eq!((doze.look(), doze.is_withheld()), (None, false));
    }

    #[test]
    fn a_thread_that_wakes_to_find_the_program_waiting_leaves_it_the_kernel_for_one_period() {
        let mut doze = Doze::default();
        run(&mut doze, FIRST_STREAK, |_| true);
        assert_eq!([doze.look(), doze.look()], [Some(PERIOD), None]);
        doze.announce(true);
        doze.attend();
        assert_eq!((doze.look(), doze.is_withheld()), (Some(PERIOD), true));
        assert_eq!((doze.look(), doze.is_withheld()), (None, false));
        assert_eq!((doze.look(), doze.is_withheld()), (None, false));
    }

    #[test]
    fn nothing_else_is_withheld_and_nothing_from_an_idle_thread() {
        let mut doze = Doze::default();
        run(&mut doze, FIRST_STREAK, |_| true);
        assert_eq!(doze.look(), Some(PERIOD));
        doze.announce(false);
        assert_eq!((doze.is_withheld(), doze.look()), (false, None));
        doze.announce(true);
        assert!(!doze.is_withheld());
    }
}

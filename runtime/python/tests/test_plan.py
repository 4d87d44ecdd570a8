"""The choice of what stays resident, at sizes that a test could not afford to run."""

import itertools

import pytest

from uvm.torch._plan import DEPTH, Plan


def straddling(segments):
    """Steps that each share a segment with the next."""
    return [(index, index + 1) for index in range(segments - 1)]


@pytest.mark.parametrize("capacity", [90, 144, 179])
def test_all_but_a_window_is_pinned_and_the_rest_is_spread_evenly(capacity):
    plan = Plan(straddling(180), capacity)
    assert len(plan.pinned) == capacity - DEPTH
    streamed = [segment for segment in range(180) if segment not in plan.pinned]
    gaps = [later - earlier for earlier, later in itertools.pairwise(streamed)]
    assert max(gaps) - min(gaps) <= 1


def test_the_window_holds_what_comes_next_and_goes_round():
    steps = straddling(180)
    plan = Plan(steps, 90)
    streamed = [segment for segment in range(180) if segment not in plan.pinned]
    assert plan.window(0) == plan.window(len(steps)) == streamed[:DEPTH]
    ahead = [segment for segment in streamed if segment >= 175]
    assert plan.window(175) == (ahead + streamed)[:DEPTH]


def test_a_wide_step_fits_beside_the_pinned_segments():
    wide = tuple(range(40))
    plan = Plan([wide, *((segment,) for segment in range(40, 200))], 64)
    assert set(wide) <= {*plan.pinned, *plan.window(0)}
    assert len(plan.pinned) + len(plan.window(0)) == 64
    assert len(plan.pinned) > 20


def test_what_is_used_twice_is_pinned_first():
    tied = tuple(range(20))
    assert Plan([tied, *((segment,) for segment in range(20, 100)), tied], 40).pinned >= set(tied)

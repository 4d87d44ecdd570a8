"""The pager by itself. Unlike PyTorch, it can run on the simulated driver."""

import numpy as np
import pytest

import uvm
from uvm import MIB, _native

SEGMENTS = 12
STEPS = [(segment,) for segment in range(SEGMENTS)]


class Model:
    def __init__(self, rt):
        self.rt, device = rt, rt.device()
        self.weights = rt.zeroed((SEGMENTS, 2 * MIB), np.uint8)
        np.asarray(self.weights)[...] = 1
        rt.advise(self.weights, uvm.Advice.READ_MOSTLY)
        stream = None if device.ordinal is None else lambda: 0
        names = ["weight"] * SEGMENTS
        self.pager = _native.Pager(
            device._native, self.weights._memory, names, 0, STEPS, 10, stream
        )

    def is_resident(self, segment):
        return 0 in self.rt.query(self.weights[segment : segment + 1]).chunks[0]

    def passes(self, count):
        """Returns how many segments were brought."""

        def layers():
            return [self.pager.call(1, step, self.is_resident, *step) for step in STEPS]

        before = self.rt.counters()
        assert all(all(self.pager.call(0, (), layers)) for _ in range(count))
        return self.rt.counters().since(before).migrations


@pytest.fixture
def model(rt):
    model = Model(rt)
    model.passes(2)
    return model


def test_a_pass_brings_what_does_not_fit_and_a_window(model):
    assert model.passes(10) <= 10 * (SEGMENTS - 8 + 2) + 2
    assert model.rt.counters().bytes_to_host == 0


def test_memory_is_given_back_at_once_and_can_be_taken_again(model):
    assert model.pager.rebudget(-100 * MIB)
    assert model.rt.query(model.weights).bytes_at(0) <= model.pager.budget() == 4 * MIB
    assert model.passes(2) >= 2 * (SEGMENTS - 2)
    assert model.pager.rebudget(100 * MIB)
    assert model.pager.budget() == 16 * MIB

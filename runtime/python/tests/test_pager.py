"""The pager by itself. Unlike PyTorch, it can run on the simulated driver."""

import contextlib
import ctypes

import numpy as np
import pytest
from conftest import open_gpu

import uvm
from uvm import MIB, _native

SEGMENTS = 12
STEPS = [(segment,) for segment in range(SEGMENTS)]


class Model:
    def __init__(self, rt, steps=STEPS):
        self.rt, device = rt, rt.device()
        self.weights = rt.zeroed((SEGMENTS, 2 * MIB), np.uint8)
        np.asarray(self.weights)[...] = 1
        rt.advise(self.weights, uvm.Advice.READ_MOSTLY)
        self.stream = 0
        stream = None if device.ordinal is None else lambda: self.stream
        names = ["weight"] * SEGMENTS
        self.pager = _native.Pager(
            device._native, self.weights._memory, names, 0, steps, 10, stream
        )

    def is_resident(self, segment):
        return 0 in self.rt.query(self.weights[segment : segment + 1]).chunks[0]

    def keeps(self, segments):
        """Whether those are on the device after whatever is not lent has been crowded out."""
        for other in [self.rt.zeroed(2 * MIB, np.uint8) for _ in range(SEGMENTS)]:
            self.rt.stream().prefetch(other, self.rt.device()).wait()
        return all(map(self.is_resident, segments))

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


def test_the_latest_addresses_stay_valid_as_far_as_they_fit(gpu):
    model = Model(gpu, STEPS[:1])
    for first in range(0, SEGMENTS, 3):
        model.pager.expose((first, first + 1, first + 2))
        assert model.keeps(range(max(first - 3, 0), first + 3))


def test_an_address_is_valid_again_with_the_next_although_that_had_to_be_unpacked(gpu):
    model = Model(gpu, STEPS[:1])
    model.pager.expose((1, 2, 3, 4))
    model.pager.operate(tuple(range(5, SEGMENTS)), (11,), lambda: None)
    model.pager.expose((9, 10, 11))
    assert model.keeps([1, 2, 3, 4, 9, 10, 11])


def test_a_table_that_is_only_looked_up_stays_on_the_host(gpu):
    model, table = Model(gpu), tuple(range(5))

    def in_place():
        return gpu.query(model.weights[:5]).bytes_in_place

    def layers():
        reached = model.pager.look_up(table, in_place)
        assert all(model.pager.call(1, step, model.is_resident, *step) for step in STEPS[4:])
        return reached

    assert [model.pager.call(0, (), layers) for _ in range(8)][-1] == 8 * MIB
    before = gpu.counters()
    model.pager.call(0, (), layers)
    assert gpu.counters().since(before).migrations == 0
    assert model.pager.operate(table, (), in_place) == 0


def test_a_lookup_is_declined_if_its_table_cannot_be_pinned():
    model = Model(open_gpu("16M", pinned_limit="4M"), STEPS[:1])
    assert model.pager.look_up(tuple(range(SEGMENTS)), pytest.fail) is None
    assert model.passes(1)


@contextlib.contextmanager
def capturing(model):
    """Has the model's work go to a stream that is being captured. The capture must survive."""
    driver = ctypes.CDLL("libcuda.so.1")
    context, stream, graph = (ctypes.c_void_p() for _ in range(3))
    assert not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    assert not driver.cuCtxSetCurrent(context)
    assert not driver.cuStreamCreate(ctypes.byref(stream), 1)
    assert not driver.cuStreamBeginCapture_v2(stream, 0)
    model.stream = stream.value
    yield
    model.stream = 0
    assert not driver.cuStreamEndCapture(stream, ctypes.byref(graph))


def test_what_a_graph_may_use_stays_until_the_pager_is_closed(gpu):
    model = Model(gpu, STEPS[:5])
    with capturing(model):
        assert model.pager.operate((0, 7), (), model.is_resident, 7)
        assert not model.pager.rebudget(-100 * MIB)
        assert model.pager.look_up((8, 9), pytest.fail) is None
        with pytest.raises(uvm.Error, match="cannot write"):
            model.pager.operate((0,), (0,), pytest.fail)
    model.passes(6)
    model.pager.rebudget(-100 * MIB)
    assert all(map(model.is_resident, [0, 1, 2, 3, 4, 7]))
    with pytest.raises(uvm.Error, match="leaves no room"):
        model.pager.expose((8, 9, 10))
    model.pager.close()
    assert model.pager.rebudget(-100 * MIB)
    assert model.pager.budget() == 4 * MIB


def test_a_graph_is_refused_weights_that_do_not_fit(gpu):
    model = Model(gpu)
    with capturing(model):
        for use in (lambda: model.passes(1), lambda: model.pager.expose((0,))):
            with pytest.raises(uvm.Error, match="they take 24 MiB: raise the budget of 16 MiB"):
                use()
    assert not model.pager.has_graphs()
    assert model.passes(2) >= SEGMENTS


def test_a_capture_can_take_back_memory_that_was_given_up(gpu):
    model = Model(gpu, STEPS[:5])
    assert model.pager.rebudget(-100 * MIB)
    with capturing(model):
        assert model.pager.rebudget(100 * MIB)
        assert model.pager.operate((4,), (), model.is_resident, 4)

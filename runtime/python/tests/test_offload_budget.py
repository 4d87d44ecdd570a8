"""With no budget, the weights take what is free and give way to activations."""

import contextlib
import io
import sys

import pytest
import torch
from models import moved, offloaded_and_plain, stack
from torch import nn

from uvm import GIB, MIB
from uvm.torch import _offload, _yielding, offload

pytestmark = pytest.mark.usefixtures("inference")


class Card:
    """Stands in for the memory of a GPU, which a thread device's weights and others share."""

    def __init__(self, size):
        self.size, self.others, self.cached, self.offloaded = size, 0, 0, None

    def weights(self):
        return self.offloaded.query().bytes_at(0) if self.offloaded else 0

    def free(self, _=None):
        return self.size - self.others - self.cached - self.weights()


CARD = Card(0)


@torch.library.custom_op("uvm_tests::with_workspace", mutates_args=())
def with_workspace(x: torch.Tensor) -> torch.Tensor:
    if CARD.free() + CARD.cached < len(x) * MIB:
        raise torch.cuda.OutOfMemoryError("no room for the workspace")
    CARD.cached = max(CARD.cached, len(x) * MIB)
    return x.clone()


class Hungry(nn.Module):
    def forward(self, x):
        return with_workspace(x)


@pytest.fixture
def model(monkeypatch):
    CARD.__init__(60 * MIB)
    monkeypatch.setattr(_yielding, "free_memory", CARD.free)
    model = stack(20).append(Hungry())
    CARD.offloaded, model.__dict__["plain"] = offloaded_and_plain(model, None, "cpu")
    return model


def check(model, rows):
    x = torch.randn(rows, 728)
    assert torch.equal(model(x), model.plain[:-1](x))


def test_a_model_that_fits_stays(device):
    model, x = stack(4), torch.randn(728, device=device)
    offloaded, plain = offloaded_and_plain(model, None, device)
    assert torch.equal(model(x), plain(x))
    assert moved(offloaded, lambda: model(x)) == 0


def test_an_operation_that_runs_out_of_memory_gets_the_weights_room(model):
    check(model, 1)
    assert CARD.weights() == 42 * MIB
    check(model, 40)
    assert 8 * MIB <= CARD.weights() <= 20 * MIB


def test_a_layer_that_is_called_by_itself_is_watched_too(model, monkeypatch):
    watched = []

    def watch(_, func, types, args=(), kwargs=None):
        watched.append(func)
        return func(*args, **(kwargs or {}))

    monkeypatch.setattr(_yielding._Retrying, "__torch_dispatch__", watch)
    with torch.no_grad():
        model[0](torch.randn(2, 728))
    assert torch.ops.aten.addmm.default in watched


def test_the_weights_follow_what_others_take_and_give_back(model):
    check(model, 1)
    CARD.others = 30 * MIB
    for _ in range(2):
        check(model, 1)
        assert 5 * MIB <= CARD.free() <= 8 * MIB
    CARD.others = 0
    for _ in range(2):
        check(model, 1)
    assert CARD.weights() == 42 * MIB


def test_a_hopeless_operation_fails_as_usual_and_costs_nothing_afterwards(model):
    with pytest.raises(torch.cuda.OutOfMemoryError):
        check(model, 70)
    for _ in range(2):
        check(model, 1)
    assert CARD.weights() == 42 * MIB


@pytest.mark.usefixtures("gpu")
def test_a_real_card_gives_way(run):
    run(f"""
        import copy, torch, uvm.torch

        class Hungry(torch.nn.Module):
            def forward(self, x):
                return x + torch.zeros(len(x) * {MIB}, dtype=torch.uint8, device=x.device)[-1]

        torch.set_grad_enabled(False)
        layers = [torch.nn.Linear(8192, 8192, False, "cuda") for _ in range(6)]
        model, x = torch.nn.Sequential(*layers, Hungry()), torch.randn(1200, 8192, device="cuda")
        expected = model(x)
        model.cpu()
        torch.cuda.empty_cache()
        size = torch.cuda.mem_get_info()[0] - 2 * {GIB}
        taken = torch.empty(size, dtype=torch.uint8, device="cuda")
        offloaded = uvm.torch.offload(model)
        model(x[:1])
        assert offloaded.query().bytes_at(0) == 1536 * {MIB}
        assert torch.equal(model(x), expected)
        assert offloaded.query().bytes_at(0) < {GIB}
    """)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_long_steps_show_progress_on_a_terminal(monkeypatch, is_terminal):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(_offload, "_QUIET", 0)
    offload(stack(2, torch.bfloat16), "4M", compress=True).remove()
    shown = [step for step in ["Measuring", "Offloading", "Restoring"] if step in stderr.getvalue()]
    assert len(shown) == (3 if is_terminal else 0)


def test_memory_that_was_given_up_is_taken_back_if_the_weights_in_use_need_it(monkeypatch):
    class Owner(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.layers = nn.Parameter(torch.ones(MIB)), stack(3)

        def forward(self, x):
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                with_workspace(torch.empty(100))
            return self.layers(x)

    CARD.__init__(60 * MIB)
    monkeypatch.setattr(_yielding, "free_memory", CARD.free)
    model, x = Owner(), torch.randn(728)
    CARD.offloaded, plain = offloaded_and_plain(model, None, "cpu")
    assert torch.equal(model(x), plain(x))

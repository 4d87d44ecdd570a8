"""Models whose weights are not simply one parameter for each layer, used once in each pass."""

import copy
import json
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import torch
from models import moved, offloaded_and_plain, stack
from torch import nn

from uvm import MIB
from uvm.torch import offload

pytestmark = pytest.mark.usefixtures("inference")


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("packed", torch.randint(-3, 4, (1024, 1024), dtype=torch.int8))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return (x @ self.packed.float()).tanh()


def test_weights_in_buffers_are_under_the_budget(device):
    model, x = nn.Sequential(*(Packed() for _ in range(12))), torch.randn(1024, device=device)
    offloaded, plain = offloaded_and_plain(model, "6M", device)
    assert torch.equal(model(x), plain(x))
    assert offloaded.nbytes == 12 * MIB
    assert offloaded.runtime.counters().bytes_to_host == 0
    offloaded.remove()
    torch.testing.assert_close(model.state_dict(), plain.cpu().state_dict())
    assert type(model[0].packed) is torch.Tensor


class Experts(nn.Module):
    """Sixteen experts of one chunk each."""

    def __init__(self, is_fused):
        super().__init__()
        experts = [nn.Parameter(torch.randn(512, 512, dtype=torch.float64) / 23) for _ in range(16)]
        self.experts = nn.Parameter(torch.stack(experts)) if is_fused else nn.ParameterList(experts)

    def forward(self, x, chosen):
        return sum(x @ self.experts[expert] for expert in chosen)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("budget", ["16M", "40M"])
def test_only_the_experts_that_run_are_moved(device, is_fused, budget):
    model = nn.ModuleList(Experts(is_fused) for _ in range(3))
    offloaded, plain = offloaded_and_plain(model, budget, device)
    x = torch.randn(512, dtype=torch.float64, device=device)

    def forward(layers):
        return sum(layer(x, chosen) for layer, chosen in zip(layers, routes, strict=True))

    model.forward, costs = lambda: forward(model), []
    for _ in range(20):
        routes = torch.randint(16, (3, 2)).tolist()
        costs.append(moved(offloaded, lambda: torch.testing.assert_close(model(), forward(plain))))
    assert sum(costs[10:]) <= 10 * 6 * 2 * MIB


class TwoTables(nn.Module):
    """Sixteen experts, with two matrices of one chunk each."""

    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(16, 1024, 512)) for _ in range(2))

    def forward(self, x, expert, between):
        hidden = self.up[expert] @ x
        between()
        return hidden @ self.down[expert]


def test_an_experts_second_matrix_comes_along_with_its_first(device):
    model, x = TwoTables(), torch.randn(512, device=device)
    offloaded, plain = offloaded_and_plain(model, "20M", device)
    for expert in range(8):
        model(x, expert, lambda: None)

    def wait_for_it():
        deadline = time.monotonic() + 60
        while offloaded.query(model.down[12]).bytes_at(0) < 2 * MIB:
            assert time.monotonic() < deadline
            time.sleep(0.001)

    assert not offloaded.query(model.down[12]).bytes_at(0)
    assert torch.equal(model(x, 12, wait_for_it), plain(x, 12, lambda: None))


LOOKUPS = {
    "embedding": lambda table, chosen: nn.functional.embedding(chosen, table, padding_idx=9000),
    "index": lambda table, chosen: table[chosen],
    "index_select": lambda table, chosen: table.index_select(0, chosen.flatten()),
}


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_few_rows_of_a_table_move_alone(device, lookup, compress):
    model = nn.Embedding(16000, 1024, dtype=torch.bfloat16)
    offloaded, plain = offloaded_and_plain(model, "10M", device, compress=compress)
    chosen = torch.tensor([[15999, 9000, 15999]], device=device)
    model.forward = lambda: LOOKUPS[lookup](model.weight, chosen)
    for _ in range(8):
        assert torch.equal(model(), LOOKUPS[lookup](plain.weight, chosen))
    # Only requests that were under way when the order was learnt can still arrive.
    assert moved(offloaded, lambda: [model() for _ in range(3)]) <= 4 * MIB


@pytest.mark.parametrize("budget", ["10M", "36M"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_gpu_reads_many_rows_of_a_table_where_it_is(gpu, budget, is_tied):
    model = nn.Sequential(nn.Embedding(11000, 728), stack(8), nn.Linear(728, 11000, bias=False))
    model[2] = model[2] if is_tied else nn.Identity()
    model[2].weight = model[0].weight if is_tied else None
    offloaded, plain = offloaded_and_plain(model, budget, "cuda")

    def passes(count):
        for chosen in torch.randint(11000, (count, 3000), device="cuda"):
            assert torch.equal(model(chosen), plain(chosen))

    passes(8)
    if not is_tied:
        # The layers take 17 MiB, and the table 31.
        assert offloaded.query(model[0].weight).bytes_in_place > 0
        assert moved(offloaded, lambda: passes(2)) <= (0 if budget == "36M" else 2 * 18 * MIB)
    for each in [model, plain]:
        each[0].weight.mul_(2)
    passes(8)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(728, 728).requires_grad_(False)
        self.down, self.up = nn.Linear(728, 4, bias=False), nn.Linear(4, 728, bias=False)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x))).tanh()


def test_adapters_train_as_on_the_plain_model(device):
    model, x = nn.Sequential(*(Adapted() for _ in range(8))), torch.randn(5, 728, device=device)
    offloaded, plain = offloaded_and_plain(model, "10M", device)
    for each in [model, plain]:
        optimizer = torch.optim.AdamW(each.parameters())
        for _ in range(3):
            with torch.enable_grad():
                each(x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert offloaded.runtime.counters().bytes_to_host == 0


@pytest.mark.parametrize(
    "bundle",
    [
        list,
        nn.ModuleList,
        lambda parts: types.SimpleNamespace(
            components=dict(zip("abcd", [*parts, "a scheduler"], strict=True))
        ),
    ],
)
def test_the_part_of_a_pipeline_that_loops_stays_on_the_device(device, bundle):
    parts, x = [stack(8), stack(5), stack(6)], torch.randn(728, device=device)
    expected = copy.deepcopy(parts[1]).to(device)(x)
    offloaded = offload(bundle(parts), "20M", device=device)
    for _ in range(2):
        parts[0](x)
        for _ in range(3):
            assert torch.equal(parts[1](x), expected)
        # Only requests that were under way when the loop began can still arrive.
        assert moved(offloaded, lambda: [parts[1](x) for _ in range(5)]) <= 4 * MIB
        parts[2](x)


def test_a_trace_names_the_weights_and_gives_advice_for_a_model(run, tmp_path):
    run("""
        import os
        os.environ["UVM_TRACE"] = "trace.jsonl"
        import torch, uvm.torch
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, False) for _ in range(6)))
        uvm.torch.offload(model, "12M", device="cpu")
        for _ in range(4):
            model(torch.ones(1024))
    """)
    command = [Path(sys.executable).parent / "uvm", "report", "--json", tmp_path / "trace.jsonl"]
    report = json.loads(subprocess.check_output(command))
    copying = {line["source"] for line in report["lines"] if line["bytes_to_device"]}
    assert copying == {f"{layer}.weight" for layer in range(6)}
    assert 'offload(model, "24M")' in report["findings"][0]["advice"]


class Scaled(nn.Module):
    """Scales by a weight of its own, as a norm does, and then by one that it has no claim to."""

    def __init__(self, other):
        super().__init__()
        self.weight, self.others = nn.Parameter(torch.randn(728)), [other]

    def forward(self, x):
        return self.others[0].weight * (self.weight * x)


def test_scaling_by_a_weight_is_right_whether_or_not_its_module_is_running(device, compress):
    layers = stack()
    model = nn.Sequential(layers, Scaled(layers[0])).requires_grad_(False)
    offloaded, plain = offloaded_and_plain(model, "6M", device, compress=compress)
    x = torch.randn(728, device=device, requires_grad=True)
    assert torch.equal(model(x), plain(x))
    with torch.enable_grad():
        ours, theirs = (torch.autograd.grad(each(x).sum(), x)[0] for each in (model, plain))
    assert torch.equal(ours, theirs)
    assert offloaded.runtime.counters().faults == 0

"""Weights in the tensor subclasses of quantizers."""

import copy

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from uvm import MIB
from uvm.torch import offload

pytestmark = pytest.mark.usefixtures("inference")


def layers(make):
    return nn.Sequential(*(module for _ in range(12) for module in (make(1024, 1024), nn.Tanh())))


def with_torchao(_):
    quantization = pytest.importorskip("torchao.quantization")
    model = layers(nn.Linear)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    return model


def with_bitsandbytes_4bit(device):
    return layers(pytest.importorskip("bitsandbytes.nn").Linear4bit).to(device)


def with_bitsandbytes_8bit(device):
    kind = pytest.importorskip("bitsandbytes.nn").Linear8bitLt
    return layers(lambda *shape: kind(*shape, has_fp16_weights=False)).to(device)


class Scaled(nn.Parameter):
    def unpacked(self):
        return self.data * self.state.scale


class State:
    def __init__(self):
        self.scale = torch.rand(1024) / 1000


class ScaledLinear(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = Scaled(torch.randint(-99, 99, shape, dtype=torch.int8), requires_grad=False)
        self.weight.state = State()

    def forward(self, x):
        return x @ self.weight.unpacked()


def with_own_subclass(device):
    model = layers(ScaledLinear).to(device)
    for layer in model[::2]:
        layer.weight.state.scale = layer.weight.state.scale.to(device)
    return model


@pytest.mark.parametrize(
    "make", [with_torchao, with_bitsandbytes_4bit, with_bitsandbytes_8bit, with_own_subclass]
)
def test_they_are_under_the_budget_and_come_back_as_they_were(device, make):
    torch.manual_seed(1)
    plain, x = make(device).to(device), torch.randn(2, 1024, device=device)
    torch.manual_seed(1)
    model = make(device)
    kinds = [type(parameter) for parameter in model.parameters()]
    offloaded = offload(model, "4M", device=device)
    assert offloaded.nbytes >= 6 * MIB
    assert all(map(isinstance, model.to(device).parameters(), kinds))
    for _ in range(2):
        assert torch.equal(model(x), plain(x))
    assert torch.equal(copy.deepcopy(model[2])(x), plain[2](x))
    counters = offloaded.runtime.counters()
    assert counters.evictions > 0
    assert counters.faults == 0
    offloaded.remove()
    assert [type(parameter) for parameter in model.parameters()] == kinds
    assert torch.equal(model.to(device)(x), plain(x))


def test_wrappers_may_wrap_each_other(device):
    leaves = torch.randn(4, MIB)
    pairs = [TwoTensor(first.clone(), second.clone()) for first, second in leaves.split(2)]
    model = nn.ParameterList([nn.Parameter(TwoTensor(*pairs), requires_grad=False)])
    assert offload(model, "6M", device=device).nbytes == 16 * MIB
    doubled = 2 * model[0]
    assert doubled.device.type == device
    assert torch.equal(doubled.b.a.cpu(), 2 * leaves[2])

"""Small models for the tests of offloading."""

import copy

import torch
from torch import nn

from uvm.torch import offload


def stack(layers=12, dtype=torch.float32):
    """Layers of just over 2 MiB in float32, so that they straddle chunks."""
    pairs = [(nn.Linear(728, 728, dtype=dtype), nn.Tanh()) for _ in range(layers)]
    return nn.Sequential(*(module for pair in pairs for module in pair))


def offloaded_and_plain(model, budget, device, **options):
    plain = copy.deepcopy(model).to(device)
    return offload(model, budget, device=device, **options), plain


def moved(offloaded, work):
    before = offloaded.runtime.counters()
    work()
    return offloaded.runtime.counters().since(before).bytes_to_device


class Routed(nn.Module):
    """Runs the layers that it is told to."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(stack()[::2])

    def forward(self, x, route):
        for index in route:
            x = self.layers[index](x).tanh()
        return x

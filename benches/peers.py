"""Other ways to run a Llama on a GPU with `budget` bytes for its weights, each at its best.

Each takes a model that is on the GPU, and returns the one to call.
"""

import functools

import torch
from torch import nn


def size_of(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


class _OnHost:
    """Pinned memory, which a GPU reaches at the same address."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.pinned = torch.empty_like(weight, device="cpu", pin_memory=True).copy_(weight)
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": (weight.nbytes,),
            "typestr": "|u1",
            "data": (self.pinned.data_ptr(), False),
        }


def in_place(model: nn.Module, budget: int) -> nn.Module:
    """Kernels read what does not fit from the host. The embedding goes first, as it is free."""
    excess = size_of(model) - budget
    for weight in model.parameters():
        if excess > 0 and weight.dim() == 2:
            seen = torch.as_tensor(_OnHost(weight.data), device=weight.device)
            weight.data = seen.view(weight.dtype).view(weight.shape)
            excess -= weight.nbytes
    return model


def _groups(level: str, model: nn.Module, budget: int) -> nn.Module:
    """Diffusers' group offloading with a stream, of as few layers as will do, evenly spread."""
    from diffusers.hooks import apply_group_offloading

    body, layers, device = model.model, model.model.layers, model.device
    layer = size_of(layers[0])
    group = layer if level == "block_level" else max(it.nbytes for it in layers[0].parameters())
    count = min(len(layers), -((budget - 2 * group - size_of(model)) // layer))
    streamed = nn.ModuleList(layers[index * len(layers) // count] for index in range(count))
    # It takes all that it finds in a module, and prefetches only if there is more than blocks.
    everything, body._modules = body._modules, {"layers": streamed.cpu(), "norm": body.norm.cpu()}
    options = {"num_blocks_per_group": 1} if level == "block_level" else {}
    apply_group_offloading(
        body, device, offload_type=level, use_stream=True, record_stream=True, **options
    )
    body._modules = everything
    return model


def flextensor(model: nn.Module, budget: int) -> nn.Module:
    """NVIDIA's flextensor. It profiles the first passes, and then plans for some minutes."""
    import flextensor

    config = flextensor.OffloadConfig(
        include_patterns=["model.embed_tokens", "model.layers.*", "model.norm", "lm_head"],
        max_gpu_mem_fraction=budget / torch.cuda.mem_get_info()[1],
        min_blocks=2,
        profiling_iters=3,
    )
    model.cpu()
    torch.cuda.empty_cache()
    return flextensor.offload(model, config=config)


PEERS = {
    "in place": in_place,
    "Diffusers, blocks": functools.partial(_groups, "block_level"),
    "Diffusers, leaves": functools.partial(_groups, "leaf_level"),
    "flextensor": flextensor,
}

"""What the native shortcuts, which multiply by a weight without dispatching, know of PyTorch."""

import inspect

import torch
from torch.nn import Linear
from torch.utils._device import DeviceContext

from .. import _native


def _is_original(method: object) -> bool:
    """Whether the program had left that method of `Linear` alone when it imported this."""
    return inspect.isfunction(method) and inspect.getfile(method) == inspect.getfile(Linear)


class _Torch:
    tensor, layer, mul = torch.Tensor, Linear, torch.mul
    functional, linear = torch.nn.functional, torch._C._nn.linear
    forward = Linear.forward if _is_original(Linear.forward) else None
    global_hooks = torch.nn.modules.module
    clear_autocast_cache = torch.clear_autocast_cache
    set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
    """For this thread. Returns the one that it had."""
    is_grad_enabled = torch.is_grad_enabled
    interceptors = (
        torch._C._len_torch_dispatch_stack,
        torch._C._are_functorch_transforms_active,
        torch._C._is_tracing,
    )
    """Each says whether a mode, a transform or a tracer is given this thread's operations."""
    has_function_mode = torch._C._is_torch_function_mode_enabled

    @staticmethod
    def has_curious_mode() -> bool:
        """Whether such a mode may keep a weight's stand-in. `set_default_device` does not."""
        modes = torch.overrides._get_current_function_mode_stack()
        return any(type(mode) is not DeviceContext for mode in modes)


SHORTCUTS = _native.Shortcuts(_Torch)

"""PyTorch models whose weights are larger than the GPU memory they may use."""

from ._offload import Offload, Pipeline, offload

__all__ = ["Offload", "Pipeline", "offload"]

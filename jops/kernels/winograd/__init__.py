"""Convolution by minimal filtering, with direct sums wherever that would be less accurate."""

from jops.kernels.winograd.across import write_across
from jops.kernels.winograd.kernel_grad import write_kernel_grad
from jops.kernels.winograd.tiling import Tiling, cheapest, streaming

__all__ = ["Tiling", "cheapest", "streaming", "write_across", "write_kernel_grad"]

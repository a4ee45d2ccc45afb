"""Convolution as register tiles of products, for groups of any width."""

from jops.kernels.direct.across import cycles, write_across
from jops.kernels.direct.kernel_grad import write_kernel_grad

__all__ = ["cycles", "write_across", "write_kernel_grad"]

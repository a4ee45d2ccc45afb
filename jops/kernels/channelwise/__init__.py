"""Convolution with a channel in each lane, for depthwise layers and narrow groups."""

from jops.kernels.channelwise.across import write_across
from jops.kernels.channelwise.kernel_grad import write_kernel_grad
from jops.kernels.channelwise.layout import pack_for, refusal

__all__ = ["pack_for", "refusal", "write_across", "write_kernel_grad"]

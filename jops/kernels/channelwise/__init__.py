"""Convolution with a channel in each lane, for depthwise layers and narrow groups."""

from jops.kernels.channelwise.across import write_across
from jops.kernels.channelwise.kernel_grad import write_kernel_grad
from jops.kernels.channelwise.lanes import Lanes
from jops.kernels.channelwise.layout import refusal
from jops.kernels.channelwise.words import takes_words

__all__ = ["Lanes", "refusal", "takes_words", "write_across", "write_kernel_grad"]

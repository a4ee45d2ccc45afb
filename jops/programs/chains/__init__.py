"""Fuses the elementwise steps and the sums that follow a convolution, as JAX binds them.

Each primitive is still bound, so the function that is being traced holds true values. Beside
them a graph records how each came from a convolution. When anything else reads such a value,
it gets the same value from one fused step instead, and `jit` drops the steps that it skipped.
"""

from jops.programs.chains.recorder import ROOTS, Recorder

__all__ = ["ROOTS", "Recorder"]

"""Rearrangements of a kernel. A NumPy array stays one."""

import jax


def swap_channels(w: jax.Array, groups: int) -> jax.Array:
    """`(*taps, I, G * O) -> (*taps, O, G * I)`."""
    *taps, group_in, outputs = w.shape
    w = w.reshape(*taps, group_in, groups, outputs // groups)
    return w.swapaxes(-1, -3).reshape(*taps, outputs // groups, groups * group_in)


def flip_taps(w: jax.Array) -> jax.Array:
    return w.__array_namespace__().flip(w, tuple(range(w.ndim - 2)))


def adjoint_kernel(w: jax.Array, groups: int) -> jax.Array:
    """A convolution of a dilated input with `w` is the input gradient of one with this."""
    return flip_taps(swap_channels(w, groups))

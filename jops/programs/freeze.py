"""Makes a model ready for inference."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jops.programs import slicing, snapshots
from jops.programs.constants import Program
from jops.programs.interception import unfused


def freeze(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` as a plain jitted function, over a snapshot of the weights that it holds.

    It is accelerated, and whatever depends only on the weights is evaluated once. A scale or
    shift of each channel, such as a batch norm however it is written, is folded into the
    convolution before it. On a CPU, layers with large results run on slices of the batch, and
    the weights are packed once for the kernels. An export holds them unpacked.

    Args:
        fn: A module of Flax NNX, Equinox or Keras, a method of one, or a partial such as
            `functools.partial(model.apply, variables)`. Any other function is taken as it
            is, and reads what it closes over when it first meets each shape.

    Returns:
        A function with the arguments of `fn`. Those that are no arrays must be hashable.

    Raises:
        ValueError: When it is called, if the model changes its own state.

    Examples:
        >>> w = jnp.ones((2, 1, 1))
        >>> frozen = jops.freeze(lambda x: jax.nn.relu(jops.conv(x, w) * 2 - 7))
        >>> frozen(jnp.array([[[1.0], [2.0], [4.0]]])).ravel().tolist()
        [0.0, 5.0]
    """
    model = snapshots.taken(fn, "freeze")
    return over_arrays(lambda function, arrays: Program.of(function, arrays).run(arrays), model)


def over_arrays(run: Callable[..., Any], model: Callable[..., Any]) -> Callable[..., Any]:
    """Jits `run(function, arrays)`, where `function` is `model` of a call's arrays alone."""

    @functools.partial(jax.jit, static_argnums=0)
    def frozen(others: snapshots.Others, *arrays: jax.Array) -> Any:
        function = functools.partial(others.call, model)
        if unfused.value:  # Another tool is reading the steps.
            return run(function, arrays)
        return slicing.run(lambda *xs: run(function, xs), arrays)

    def call(*args: Any, **kwargs: Any) -> Any:
        arrays, others = snapshots.split_arrays((args, kwargs))
        return frozen(others, *arrays)

    return call

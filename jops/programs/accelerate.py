"""Replaces the stock convolutions and pools of a model with jops's."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jops.programs import modules
from jops.programs.interception import intercepted


def accelerate[Model](fn: Model) -> Model:
    """`fn`, with its stock convolutions and pools replaced by jops's.

    A module of Flax NNX, Flax Linen, Equinox or Keras gives an instance of its class that
    shares its attributes. So it has the same parameters under the same paths, trains alone
    or inside another module, and loads the same checkpoints. All of its methods are
    accelerated. Any other function gives a function.

    It reaches into `jit`, `scan`, `cond`, `while_loop`, `remat`, `shard_map` and custom
    derivatives, and works on either side of `jit` and `grad`. `fn` gets its arguments as
    they are, and may branch on them and change them. Nothing global changes.
    `summary(accelerate(fn), ...)` lists what was replaced and what was left.

    Examples:
        >>> def model(x, w):
        ...     return jax.lax.conv(x, w, (1,), "VALID")
        >>> x, w = jnp.array([[[1.0, 2.0, 4.0]]]), jnp.array([[[-1.0, 1.0]]])
        >>> jax.jit(jops.accelerate(model))(x, w).ravel().tolist()
        [1.0, 2.0]
    """
    result: Any
    if modules.library_of(fn):
        result = modules.accelerated(fn)
    elif not callable(fn):
        fix = " Write `jops.accelerate(fn.apply)`." if hasattr(fn, "apply") else ""
        raise TypeError(
            f"accelerate: `fn` must be callable, but got a {type(fn).__name__}.{fix}"
        )
    elif jax.tree_util.all_leaves([fn]):
        result = functools.wraps(fn, updated=())(intercepted(fn))
    else:
        # The weights that a callable pytree holds stay leaves, so that they still train.
        result = jax.tree_util.Partial(_call, fn)
    return result


def _call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return intercepted(fn)(*args, **kwargs)

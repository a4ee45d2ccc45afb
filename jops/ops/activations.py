"""The activations that an op takes by name."""

from collections.abc import Callable
from typing import Any

import jax

from jops.shapes.arguments import choice

type Activation = str | Callable[[jax.Array], jax.Array] | None

_NAMES = (
    *("identity", "relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "swish"),
    *("mish", "sigmoid", "hard_sigmoid", "hard_swish", "softplus", "tanh"),
)


def parse_activation(name: Any) -> str | None:
    """The name of a function in `jax.nn`, or None for one that does nothing."""
    parsed = choice(name, "activation", _NAMES)
    return None if parsed == "identity" else parsed


def by_name(activation: Activation) -> Activation:
    """The name of a function that has one, since a name can be fused with the sums."""
    return next((name for name in _NAMES if activation is getattr(jax.nn, name)), activation)


def as_function(activation: Activation) -> Callable[[jax.Array], jax.Array]:
    if callable(activation):
        return activation
    return getattr(jax.nn, choice(activation or "identity", "activation", _NAMES))

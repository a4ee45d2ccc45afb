"""ONNX's arithmetic, comparisons and activations."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import nn

from jops.compat.onnx.values import (
    Fixed,
    Known,
    axis_of,
    dtype_of,
    is_known,
    namespace,
    widened,
)
from jops.shapes.arguments import choice
from jops.shapes.dtypes import is_inexact


def _named(name: str) -> Callable[..., Any]:
    return lambda *arrays: getattr(namespace(*arrays), name)(*arrays)


def _of_all(name: str) -> Callable[..., Any]:
    return lambda *arrays: functools.reduce(_named(name), arrays)


def _div(a: Any, b: Any) -> Any:
    if is_inexact(a.dtype):
        return a / b
    if object in (a.dtype, b.dtype):
        return a // b
    return (a - namespace(a, b).fmod(a, b)) // b


def _pow(base: Any, exponent: Fixed) -> Any:
    if is_known(exponent) and exponent.ndim == 0 and float(exponent) in (2, 3):
        return base ** int(exponent)
    return (base**exponent).astype(base.dtype)


def _mod(a: Any, b: Any, *, fmod: int = 0) -> Any:
    return _named("fmod" if fmod else "mod")(a, b)


def _is_inf(x: Any, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return (jnp.isneginf(x) & bool(detect_negative)) | (jnp.isposinf(x) & bool(detect_positive))


def _clip(x: Any, min: Fixed = None, max: Fixed = None) -> Any:
    ends = [np.asarray(end, x.dtype) if isinstance(end, float) else end for end in (min, max)]
    is_plain = all(end is not None and is_known(end) and end.ndim == 0 for end in ends)
    if is_plain and is_inexact(x.dtype) and not is_known(x) and ends == [0, 6]:
        return nn.relu6(x)
    for name, end in zip(("maximum", "minimum"), ends, strict=True):
        x = x if end is None else _named(name)(x, end)
    return x


def _converted(x: Any, dtype: np.dtype, saturate: int) -> Any:
    if x.dtype == object:
        return x
    if saturate and dtype.name.startswith("float8"):
        largest = float(jnp.finfo(dtype).max)
        x = namespace(x).clip(x.astype(np.float32), -largest, largest)
    return x.astype(dtype if is_known(x) else jax.dtypes.canonicalize_dtype(dtype))


def _cast(x: Any, *, to: int, saturate: int = 1) -> Any:
    return _converted(x, dtype_of(to, "to"), saturate)


def _cast_like(x: Any, like: Any, *, saturate: int = 1) -> Any:
    return _converted(x, np.dtype(np.int64) if like.dtype == object else like.dtype, saturate)


def _selu(
    x: Any, *, alpha: float = 1.67326319217681885, gamma: float = 1.05070102214813232
) -> Any:
    return gamma * nn.elu(x, alpha)


def _gelu(x: Any, *, approximate: str = "none") -> Any:
    return nn.gelu(x, choice(approximate, "approximate", ("none", "tanh")) == "tanh")


def _dropout(x: Any, ratio: Known = 0.5, training_mode: Known = False, *, seed: int = 0) -> Any:
    if training_mode and ratio != 0:
        raise TypeError("`training_mode` draws random numbers. Export the model in eval mode.")
    return x, jnp.ones(x.shape, bool)


def _log_softmax(x: Any, axis: Any) -> Any:
    """The largest term is left out of the sum, so that a result near zero keeps its digits."""
    shifted = x - jax.lax.stop_gradient(x.max(axis, keepdims=True))
    terms = jnp.where(shifted == 0, jnp.expm1(shifted), jnp.exp(shifted))
    ties = (shifted == 0).sum(axis, keepdims=True) - 1
    return shifted - jnp.log1p(terms.sum(axis, keepdims=True) + ties)


def _along_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *, axis=-1: function(widened(x), axis_of(axis, x.ndim)).astype(x.dtype)


def _from_axis_on(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(x: Any, *, axis: int = 1) -> Any:
        return function(widened(x), tuple(range(axis_of(axis, x.ndim), x.ndim))).astype(x.dtype)

    return run


_AS_IN_NUMPY = (
    *("Abs", "Sign", "Floor", "Ceil", "Sqrt", "Exp", "Log", "Reciprocal", "IsNaN"),
    *("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Asin", "Acos", "Atan"),
    *("Asinh", "Acosh", "Atanh", "Add", "Equal", "Greater", "Less", "Where"),
)
_RENAMED = {
    **{"Neg": "negative", "Round": "rint", "Sub": "subtract", "Mul": "multiply"},
    **{"GreaterOrEqual": "greater_equal", "LessOrEqual": "less_equal"},
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
}
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: _named(name.lower()) for name in _AS_IN_NUMPY},
    **{name: _named(function) for name, function in _RENAMED.items()},
    "Sum": _of_all("add"),
    "Max": _of_all("maximum"),
    "Min": _of_all("minimum"),
    "Mean": lambda *arrays: _of_all("add")(*arrays) / len(arrays),
    "Div": _div,
    "Pow": _pow,
    "Mod": _mod,
    "Clip": _clip,
    "Cast": _cast,
    "CastLike": _cast_like,
    "Identity": lambda x: x,
}
ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "Erf": lambda x: jax.lax.erf(x),
    "IsInf": _is_inf,
    "Relu": lambda x: nn.relu(x),
    "LeakyRelu": lambda x, *, alpha=0.01: nn.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: jnp.where(x < 0, x * slope, x),
    "ThresholdedRelu": lambda x, *, alpha=1.0: jnp.where(x > alpha, x, 0),
    "Elu": lambda x, *, alpha=1.0: nn.elu(x, alpha),
    "Celu": lambda x, *, alpha=1.0: nn.celu(x, alpha),
    "Selu": _selu,
    "Gelu": _gelu,
    "Sigmoid": lambda x: nn.sigmoid(x),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: jnp.clip(alpha * x + beta, 0.0, 1.0),
    "HardSwish": lambda x: nn.hard_swish(x),
    "Swish": lambda x, *, alpha=1.0: x * nn.sigmoid(alpha * x),
    "Mish": lambda x: nn.mish(x),
    "Softplus": lambda x: nn.softplus(x),
    "Softsign": lambda x: nn.soft_sign(x),
    "Softmax": _along_axis(nn.softmax),
    "LogSoftmax": _along_axis(_log_softmax),
    "Dropout": _dropout,
}
OLDER = {
    "Softmax": (13, _from_axis_on(nn.softmax)),
    "LogSoftmax": (13, _from_axis_on(_log_softmax)),
}

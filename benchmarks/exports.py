"""Races of exported forward passes, which cannot use the kernels."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np

import jops.linen
from benchmarks import catalog, timing
from benchmarks.networks import NETWORKS
from benchmarks.suites import Result, raced


def _raced(name: str, functions: dict[str, Callable[..., Any]], *operands: Any) -> Result:
    """Each is exported for three platforms, with any batch in its first operand."""
    x, *others = operands
    spec = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("b"), *x.shape[1:]), x.dtype)
    contenders = {"unexported": timing.compiled(functions["jops"], *operands)}
    for label, function in functions.items():
        export = jax.export.export(jax.jit(function), platforms=["cpu", "cuda", "tpu"])
        stored = export(spec, *others).serialize()
        contenders[label] = timing.compiled(jax.export.deserialize(stored).call, *operands)
    return raced(name, "forward", contenders)


def results(only: str) -> Iterator[Result]:
    rng = np.random.default_rng(0)
    for layer in (each for each in catalog.FROM_NETWORKS if only in each.name):
        yield _raced(
            layer.name, {"jops": layer.jops, "stock": layer.stock}, *layer.operands(rng)
        )
    for name in (each for each in NETWORKS if only in each):
        network = NETWORKS[name]
        x = jnp.asarray(rng.standard_normal(network.shape, np.float32))
        ours, stock = (network.module(each, False) for each in (jops.linen, flax.linen))
        variables = jax.jit(stock.init)(jax.random.key(0), x)
        applies = (functools.partial(each.apply, variables) for each in (ours, stock))
        yield _raced(f"{name} network", dict(zip(("jops", "stock"), applies, strict=True)), x)

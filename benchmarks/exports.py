"""Races of exported forward passes, which cannot use the kernels."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jops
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
    for layer in (each for each in catalog.FROM_NETWORKS if re.search(only, each.name)):
        yield _raced(
            layer.name, {"jops": layer.jops, "stock": layer.stock}, *layer.operands(rng)
        )
    for name in (n for n in NETWORKS if re.search(only, n) and "no norms" not in n):
        network = NETWORKS[name]
        apply = functools.partial(network.module(False).apply, network.variables())
        yield _raced(name, {"jops": jops.freeze(apply), "stock": apply}, network.inputs(1))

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


def _raced(
    name: str, functions: dict[str, Callable[..., Any]], *operands: Any, any_size: bool = True
) -> Result:
    """Each is exported for three platforms with any batch, and jops's with any size too."""
    x, *others = operands
    batch, *sizes = jax.export.symbolic_shape(", ".join("bdhw"[: x.ndim - 1]))
    shapes = dict.fromkeys(functions, (batch, *x.shape[1:]))
    contenders = {"unexported": timing.compiled(functions["jops"], *operands)}
    for label, shape in (
        ({"symbolic": (batch, *sizes, x.shape[-1])} if any_size else {}) | shapes
    ).items():
        function = jax.jit(functions.get(label, functions["jops"]))
        export = jax.export.export(function, platforms=["cpu", "cuda", "tpu"])
        stored = export(jax.ShapeDtypeStruct(shape, x.dtype), *others).serialize()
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
        yield _raced(
            name,
            {"jops": jops.freeze(apply), "stock": apply},
            network.inputs(1),
            any_size=False,
        )

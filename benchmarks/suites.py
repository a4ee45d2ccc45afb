"""Races of layers and of whole networks."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np

import jops.linen
from benchmarks import layers, timing
from benchmarks.layers import Layer, training_step
from benchmarks.networks import NETWORKS, TorchOps


@dataclasses.dataclass(frozen=True)
class Result:
    """Seconds, compile seconds and temporary bytes, by contender."""

    name: str
    mode: str
    seconds: dict[str, float]
    compile_seconds: dict[str, float]
    temporary_bytes: dict[str, int]
    family: str = ""


def raced(
    name: str, mode: str, contenders: dict[str, timing.Contender], tolerance: float = 1e-4
) -> Result:
    """Contenders whose names share a first word count as one, at its best."""
    timing.race(contenders, tolerance)
    jax.clear_caches()
    best = {
        label.split()[0]: each
        for label, each in sorted(contenders.items(), key=lambda item: -item[1].seconds)
    }
    measures = ("seconds", "compile_seconds", "temporary_bytes")
    seconds, compile_seconds, temporary_bytes = (
        {k: getattr(c, measure) for k, c in best.items() if getattr(c, measure) is not None}
        for measure in measures
    )
    return Result(name, mode, seconds, compile_seconds, temporary_bytes)


def forward_and_training(
    name: str,
    functions: dict[str, Callable[..., jax.Array]],
    in_torch: Callable[..., Any],
    operands: list[jax.Array],
    tolerance: float = 1e-4,
) -> Iterator[Result]:
    rng = np.random.default_rng(1)
    for dy in (None, layers.random_like_result(rng, functions["jops"], *operands)):
        contenders = {
            label: timing.compiled(f, *operands)
            if dy is None
            else timing.compiled(training_step(f), dy, *operands)
            for label, f in functions.items()
        }
        contenders |= layers.torch_contenders(in_torch, operands, dy)
        yield raced(name, "forward" if dy is None else "training", contenders, tolerance)


def of_layers(catalog: Iterable[Layer]) -> Iterator[Result]:
    for layer in catalog:
        functions = {"jops": layer.jops, "stock": layer.stock}
        operands = layer.operands(np.random.default_rng(0))
        for result in forward_and_training(layer.name, functions, layer.torch, operands):
            yield dataclasses.replace(result, family=layer.family)


def of_networks(names: Iterable[str]) -> Iterator[Result]:
    for name in names:
        for training in (False, True):
            yield _network(name, training)


def _network(name: str, training: bool) -> Result:
    network, rng = NETWORKS[name], np.random.default_rng(0)
    x = jnp.asarray(rng.standard_normal(network.shape, np.float32))
    stock, ours = (network.module(each, training) for each in (flax.linen, jops.linen))
    variables = jax.jit(stock.init)(jax.random.key(0), x)
    parameters, structure = jax.tree.flatten(variables["params"])

    def run(apply: Any, x: jax.Array, *parameters: jax.Array) -> jax.Array:
        given = {**variables, "params": structure.unflatten(parameters)}
        return apply(given, x, mutable=["batch_stats"])[0]

    def in_torch(x: Any, *parameters: Any) -> Any:
        return network.function(TorchOps(parameters, training), x)

    applies = {
        "jops": ours.apply,
        "accelerate": jops.accelerate(stock.apply),
        "stock": stock.apply,
    }
    dy = layers.random_like_result(rng, functools.partial(run, stock.apply), x, *parameters)

    def contender(apply: Any) -> timing.Contender:
        jax.clear_caches()  # Or the second to compile would find the first one's traces.
        if not training:
            return timing.compiled(functools.partial(run, apply), x, *parameters)
        return timing.compiled(
            lambda dy, x, *p: training_step(functools.partial(run, apply, x))(dy, *p),
            dy,
            x,
            *parameters,
        )

    contenders = {label: contender(apply) for label, apply in applies.items()}
    contenders |= layers.torch_contenders(
        in_torch, [x, *parameters], dy if training else None, input_grad=False
    )
    # A ReLU that rounds the other way changes a whole path of the gradient.
    return raced(
        name, "training" if training else "forward", contenders, 3e-2 if training else 1e-4
    )

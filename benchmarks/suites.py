"""Races of layers."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from benchmarks import layers, timing
from benchmarks.layers import Layer, training_step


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
    name: str,
    mode: str,
    contenders: dict[str, timing.Contender],
    tolerance: float = 1e-4,
    warm_up: float = 0,
) -> Result:
    """Contenders whose names share a first word count as one, at its best."""
    timing.race(contenders, tolerance, warm_up)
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

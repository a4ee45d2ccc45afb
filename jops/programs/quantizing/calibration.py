"""Runs a model on its batches, to find ranges and to measure errors."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jops.programs import snapshots, work
from jops.programs.constants import Program
from jops.programs.jaxprs import live
from jops.programs.quantizing import layers
from jops.programs.quantizing.layers import Bytes, Key, Layer, Ranges
from jops.shapes.dtypes import is_inexact

MOST_BATCHES = 1000
_FOLDS = 4

Batch = tuple[list[Any], snapshots.Others]


def read(batches: Any) -> list[Batch]:
    if (
        not isinstance(batches, Iterable)
        or hasattr(batches, "shape")
        or isinstance(batches, str | dict)
    ):
        raise TypeError(
            "quantize_model: `batches` must be a list or an iterator of batches, not a "
            f"{type(batches).__name__}. For one batch `x`, write `[x]`."
        )
    every = list(map(_batch, itertools.islice(batches, MOST_BATCHES + 1), itertools.count()))
    if not every:
        raise ValueError("quantize_model: `batches` is empty. Give some typical inputs.")
    if len(every) > MOST_BATCHES:
        raise ValueError(
            f"quantize_model: `batches` has more than {MOST_BATCHES}. A few hundred examples "
            "are enough."
        )
    return every


def _batch(batch: Any, number: int) -> Batch:
    arguments = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
    arguments = jax.tree.map(lambda x: np.array(x) if hasattr(x, "__array__") else x, arguments)
    arrays, others = snapshots.split_arrays((arguments, {}))
    if not arrays or not all(x.size for x in arrays):
        raise ValueError(
            f"quantize_model: batch {number} of `batches` is empty, or has no array."
        )
    if not all(np.isfinite(x).all() for x in arrays if is_inexact(x.dtype)):
        raise ValueError(
            f"quantize_model: batch {number} of `batches` has a NaN or an infinity."
        )
    return arrays, others


def _floats(outputs: Any) -> list[Any]:
    return [y for y in jax.tree.leaves(outputs) if is_inexact(y.dtype)]


class Calibration:
    """`step` is called after each run of the model."""

    def __init__(
        self, model: Callable[..., Any], batches: Sequence[Batch], step: Callable[[], Any]
    ) -> None:
        # A single batch counts as two, each of which has the ranges of one half of it.
        self._parts = 2 if len(batches) == 1 else 1
        self._batches, self._step = [*batches] * self._parts, step
        self._program = functools.cache(
            lambda others, specs: Program.of(
                functools.partial(others.call, model), specs
            ).folded(specs)
        )
        self._observe = jax.jit(self._observed, static_argnums=0)
        self._compare = jax.jit(self._differences, static_argnums=0)
        self.layers: dict[Key, Layer] = {}
        self.products = 0
        self._expected: list[list[Any]] = []
        self._ranges: list[dict[Key, Ranges]] = []
        for number, (arrays, others) in enumerate(batches):
            outputs, seen = jax.device_get(self._observe(others, arrays))
            if not outputs:
                raise ValueError(
                    "quantize_model: `fn` gives no floats to compare. Let it give its logits."
                )
            if not all(np.isfinite(each).all() for each in jax.tree.leaves((outputs, seen))):
                raise ValueError(
                    f"quantize_model: `fn` meets a NaN or an infinity on batch {number} of "
                    "`batches`."
                )
            self._expected += [outputs] * self._parts
            self._ranges += seen
            step()
        self.bytes = self._bytes(self._ranges)

    def _bytes(self, ranges: Sequence[dict[Key, Ranges]]) -> dict[Key, Bytes]:
        """A layer that none of `ranges` has takes those of all batches."""
        rules = {}
        for key, layer in self.layers.items():
            own, every = (
                [each[key] for each in some if key in each] for some in (ranges, self._ranges)
            )
            rules[key] = Bytes.of(layer, functools.reduce(Ranges.joined, own or every))
        return rules

    def _folded(self, others: snapshots.Others, arrays: Sequence[Any]) -> Program:
        return self._program(
            others, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
        )

    def _observed(self, others: snapshots.Others, arrays: Sequence[Any]) -> Any:
        program = self._folded(others, arrays)
        ranges: list[dict[Key, Ranges]] = [{} for _ in range(self._parts)]

        def sums(layer: Layer) -> jax.Array:
            self.layers.setdefault(layer.key, layer.without_arrays())
            for part, each in enumerate(ranges):
                each[layer.key] = Ranges.of(layer.given.a, part, self._parts)
            return layer.as_it_is()

        self.products = self.products or sum(map(work.products, live(program.jaxpr)))
        return _floats(layers.run(program, arrays, sums)), ranges

    def _differences(
        self, others: snapshots.Others, arrays: Any, expected: Any, every: Any, chosen: Any
    ) -> Any:
        flags = dict(zip(self.layers, chosen, strict=True))
        program = self._folded(others, arrays)
        outputs = layers.run(
            program, arrays, lambda layer: every[layer.key].simulated(layer, flags[layer.key])
        )
        pairs = zip(_floats(outputs), expected, strict=True)
        wide = ((y.astype(np.float32), e.astype(np.float32)) for y, e in pairs)
        return jnp.array([[jnp.sum((y - e) ** 2), jnp.sum(e**2)] for y, e in wide])

    @functools.cached_property
    def _without_fold(self) -> list[Any]:
        """A batch is measured by the ranges of others, which clip it as they do new inputs."""
        folds = range(min(_FOLDS, len(self._batches)))
        others = (
            [r for i, r in enumerate(self._ranges) if i % _FOLDS != fold] for fold in folds
        )
        return [jax.device_put(self._bytes(each)) for each in others]

    def error(self, chosen: np.ndarray, most: int = MOST_BATCHES) -> float:
        """With the `chosen` layers in int8, over at `most` that many evenly spread batches."""
        totals: Any = 0
        for i in range(0, len(self._batches), -(-len(self._batches) // most)):
            (arrays, others), expected = self._batches[i], self._expected[i]
            totals += np.asarray(
                self._compare(
                    others, arrays, expected, self._without_fold[i % _FOLDS], list(chosen)
                ),
                float,
            )
            self._step()
        return float(
            np.sqrt(totals[:, 0] / np.maximum(totals[:, 1], np.finfo(np.float32).tiny)).max()
        )

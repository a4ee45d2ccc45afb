"""The convolutions of a folded program, and how each is done in bytes."""

import collections
import dataclasses
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jops.lowerings import chain, formulas
from jops.lowerings.conv.epilogue import Operands
from jops.primitives import fused
from jops.primitives.backward import fork_p
from jops.primitives.chain import chain_p
from jops.programs.constants import Program
from jops.shapes.formula import IDENTITY
from jops.shapes.geometry import ConvGeometry, ConvPass
from jops.shapes.sizes import MAX_INDEX

type Key = tuple[bytes, int]
"""A layer's weights, and how often they came before. It is the same for inputs of any size."""

# How far a channel's own range sets its step, against the widest channel's. The weights
# absorb the difference, which costs a depthwise layer nothing. The rest is headroom.
_OWN_SHARE, _OWN_SHARE_IF_DEPTHWISE = 0.5, 0.75
_NARROWEST = 2.0**-8
# For an input that was only seen to be zero. Any other value is then clipped, and errs.
_NO_STEP = 2.0**-40


@dataclasses.dataclass(frozen=True)
class Layer:
    eqn: JaxprEqn
    key: Key
    given: Operands

    @property
    def geometry(self) -> ConvGeometry:
        return self.eqn.params["geometry"]

    @property
    def is_transposed(self) -> bool:
        return self.eqn.params["conv_pass"] is ConvPass.INPUT_GRAD

    def sums(self, given: Operands, dtype: Any, result: Any) -> jax.Array:
        geometry = dataclasses.replace(self.geometry, dtype=np.dtype(dtype))
        params = {"geometry": geometry, "out_dtype": np.dtype(result), "implementation": None}
        return fused.bind(
            self.eqn.params["conv_pass"], given, IDENTITY, [np.dtype(result)], **params
        )[0]

    def without_arrays(self) -> "Layer":
        """One that can be kept after its trace has ended."""
        return dataclasses.replace(self, given=Operands(None, self.given.b))

    def as_it_is(self) -> jax.Array:
        return self.sums(self.given, self.geometry.dtype, np.float32)


def run(program: Program, arrays: Sequence[Any], sums: Callable[[Layer], jax.Array]) -> Any:
    """With `sums` in place of each layer."""
    counts: collections.Counter[bytes] = collections.Counter()

    # Formulas are written out, so that they fuse anew with the rounding that follows them.
    def override(eqn: JaxprEqn, operands: list[Any]) -> list[Any] | None:
        p = eqn.params
        if eqn.primitive is fork_p:
            return operands * 2
        if eqn.primitive is chain_p:
            return chain.in_jax(p["formula"], p["grid"], p["results"], operands)
        if not is_layer(eqn):
            return None
        digest = hashlib.sha256(p["weights"].array.tobytes()).digest()
        counts[digest] += 1
        given = fused.named(operands, p["weights"], p["epilogue"])
        total = sums(Layer(eqn, (digest, counts[digest]), given._replace(extras=())))
        values = formulas.evaluate(p["epilogue"].formula, [total, *given.extras], np.float32)
        return [y.astype(dtype) for y, dtype in zip(values, p["epilogue"].dtypes, strict=True)]

    return program.run(arrays, override)


def is_layer(eqn: JaxprEqn) -> bool:
    """Whether it is a convolution of floats with known weights, whose sums would fit int32."""
    if eqn.primitive is not fused.fused_p or not eqn.params["weights"]:
        return False
    g = eqn.params["geometry"]
    terms = math.prod(g.taps) * max(g.group_in, g.group_out)
    return g.dtype in formulas.FLOATS and terms * 255 * 127 < MAX_INDEX


class Ranges(NamedTuple):
    """Of each channel of a layer's input. They include zero."""

    low: Any
    high: Any
    total: Any
    count: Any

    @classmethod
    def of(cls, x: jax.Array, part: int, parts: int) -> "Ranges":
        """Of one of some equal `parts` of its cells. One cell leaves the first part none."""
        rows = x.reshape(-1, x.shape[-1]).astype(np.float32)
        rows = rows[part * len(rows) // parts : (part + 1) * len(rows) // parts]
        return cls(
            rows.min(0, initial=0), rows.max(0, initial=0), rows.sum(0), float(len(rows))
        )

    def joined(self, other: "Ranges") -> "Ranges":
        return Ranges(
            *(
                f(a, b)
                for f, a, b in zip(
                    (np.minimum, np.maximum, np.add, np.add), self, other, strict=True
                )
            )
        )


class Bytes(NamedTuple):
    """The sums are `conv(round(x / steps), weights) * scales + bias + correction`.

    Attributes:
        zero_point: What shifts the rounded input into the range of its bytes.
        correction: Takes out the mean error of the rounded weights.
    """

    steps: Any
    zero_point: Any
    weights: Any
    scales: Any
    correction: Any

    @classmethod
    def of(cls, layer: Layer, ranges: Ranges) -> "Bytes":
        weights = layer.given.b.array
        g, low, high = layer.geometry, ranges.low, ranges.high
        w = weights.astype(np.float32).reshape(-1, g.group_in, g.groups, g.group_out)
        w = w.transpose((0, 2, 3, 1) if layer.is_transposed else (0, 2, 1, 3))
        reach = np.maximum(high, -low)
        share = _OWN_SHARE_IF_DEPTHWISE if w.shape[2] == 1 else _OWN_SHARE
        units = np.maximum(reach / (reach.max() or 1), _NARROWEST) ** share
        low, high = (low / units).min(), (high / units).max()
        if layer.is_transposed:
            step, zero_point = max(high, -low) / 127 or _NO_STEP, 0
        else:
            step = (high - low) / 255 or _NO_STEP
            zero_point = np.rint(-low / step)
        steps = (units * step).astype(np.float32)
        w = w * steps.reshape(g.groups, -1, 1)
        scales = abs(w).max((0, 2), keepdims=True) / 127
        rounded = np.rint(w / np.where(scales == 0, 1, scales))
        means = (ranges.total / max(ranges.count, 1) / steps).reshape(g.groups, -1, 1)
        # An output of a transposed layer meets only some of the taps.
        phases = math.prod(each.stride for each in g.windows) if layer.is_transposed else 1
        correction = ((w - rounded * scales) * means).sum((0, 2)).ravel() / phases
        rounded = rounded.transpose((0, 3, 1, 2) if layer.is_transposed else (0, 2, 1, 3))
        rounded = np.ascontiguousarray(rounded.reshape(weights.shape), np.int8)
        return cls(
            steps,
            np.float32(zero_point),
            rounded,
            scales.ravel(),
            correction.astype(np.float32),
        )

    def rounded(self, layer: Layer) -> jax.Array:
        """The input's bytes, as floats."""
        x, (low, high) = layer.given.a, (-127.0, 127.0) if layer.is_transposed else (0.0, 255.0)
        y = x.astype(np.float32) * _per_channel(1 / self.steps, x)
        is_shifted = isinstance(self.zero_point, jax.core.Tracer) or self.zero_point
        y = lax.round(
            y + self.zero_point if is_shifted else y, lax.RoundingMethod.TO_NEAREST_EVEN
        )
        return lax.min(lax.max(y, np.float32(low)), np.float32(high))

    def _real(self, layer: Layer, sums: jax.Array) -> jax.Array:
        bias = (
            self.correction if layer.given.bias is None else self.correction + layer.given.bias
        )
        return sums * _per_channel(self.scales, sums) + _per_channel(bias, sums)

    def sums(self, layer: Layer, bytes_of_input: jax.Array) -> jax.Array:
        zero_point = np.array([self.zero_point], np.int32) if self.zero_point else None
        given = Operands(bytes_of_input, fused.Fixed(self.weights), zero_point=zero_point)
        return self._real(layer, layer.sums(given, np.int8, np.int32).astype(np.float32))

    def simulated(self, layer: Layer, is_on: jax.Array) -> jax.Array:
        """In floats, so that one compiled program serves every choice of layers."""
        x = jnp.where(is_on, self.rounded(layer) - self.zero_point, layer.given.a)
        w = jnp.where(is_on, self.weights, layer.given.b.array.astype(np.float32))
        neutral = self._replace(
            scales=jnp.where(is_on, self.scales, 1), correction=is_on * self.correction
        )
        return neutral._real(layer, layer.sums(Operands(x, w), np.float32, np.float32))


def _per_channel(values: Any, like: jax.Array) -> Any:
    return values.reshape(*[1] * (like.ndim - 1), -1)

"""Calibrates a model, and rewrites it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jops.programs import snapshots
from jops.programs.constants import Program
from jops.programs.freeze import over_arrays
from jops.programs.quantizing import calibration, choice, layers
from jops.programs.quantizing.layers import Bytes, Key, Layer
from jops.programs.quantizing.report import Choice, Report
from jops.programs.quantizing.spoiling import Spoiling
from jops.programs.rows import Place
from jops.shapes.arguments import frozen, positive_number
from jops.shapes.errors import in_terms_of

# The batches are only a sample, so other inputs may err a little more.
_MARGIN, _MARGIN_FOR_ONE_EXAMPLE = 0.9, 0.7
_BATCHES_PER_LAYER = 2


def quantize_model(
    fn: Callable[..., Any], batches: Iterable[Any], *, tolerance: float = 0.05
) -> Any:
    """`freeze(fn)` with its convolutions in int8, but for those that would hurt too much.

    It finds the range of each layer's input on `batches`, and measures what rounding each
    layer does to the outputs. Weights have a scale per channel. A layer hands bytes to the
    next, and the steps between them run in float32 inside its kernel.

    Args:
        fn: As for `freeze`.
        batches: Up to 1000 typical inputs, each an array or a tuple of `fn`'s arguments.
            A hundred images in all are usually enough.
        tolerance: The relative L2 error that any float output may have.

    Returns:
        A function with the arguments of `fn`. Its `.report` is a table of the layers.

    Raises:
        ValueError: There is no batch, or a NaN in one, or no convolution in `fn`.

    Examples:
        >>> x = jnp.sin(jnp.arange(64.0)).reshape(1, 16, 4)
        >>> small = jops.quantize_model(lambda x: jops.conv(x, jnp.ones((3, 4, 8))), [x])
        >>> small(x).shape, small.report.share
        ((1, 14, 8), 1.0)
    """
    from tqdm import tqdm  # It takes as long to import as the rest of jops.

    with in_terms_of("quantize_model"):
        limit = positive_number(frozen(tolerance, "tolerance"), "tolerance")
    model, every = snapshots.taken(fn, "quantize_model"), calibration.read(batches)
    with tqdm(desc="Calibrating", total=len(every), unit="run", leave=False) as bar:
        trial = calibration.Calibration(model, every, bar.update)
        if not (found := list(trial.layers.values())):
            raise ValueError(
                "quantize_model: `fn` has no convolution of floats with weights of its own, "
                "outside loops and branches. Weights that are arguments cannot be quantized."
            )
        if all(x.min() == x.max() for arrays, _ in every for x in arrays):
            raise ValueError(
                "quantize_model: `batches` holds only constants, which set no range. Give "
                "real inputs."
            )
        bar.set_description("Measuring layers")
        bar.reset(len(found) * _BATCHES_PER_LAYER)
        alone = np.array(
            [trial.error(row, _BATCHES_PER_LAYER) for row in np.eye(len(found), dtype=bool)]
        )
        bar.set_description("Choosing layers")
        bar.reset(np.inf)
        products = np.array([layer.geometry.products for layer in found], float)
        is_one = len(every) == 1 and all(layer.geometry.batch == 1 for layer in found)
        limit *= _MARGIN_FOR_ONE_EXAMPLE if is_one else _MARGIN
        chosen = choice.in_bytes(alone, products, trial.error, limit)
        error = trial.error(chosen)
    plan = {
        layer.key: trial.bytes[layer.key]
        for layer, is_on in zip(found, chosen, strict=True)
        if is_on
    }
    rows = (
        Choice(
            Place().at(layer.eqn).scope,
            layer.geometry.shape("w"),
            layer.geometry.products,
            layer.key in plan,
            float(each),
        )
        for layer, each in zip(found, alone, strict=True)
    )
    quantized: Any = over_arrays(lambda function, arrays: _run(plan, function, arrays), model)
    quantized.report = Report(
        tuple(rows), error, float(products[chosen].sum() / max(trial.products, products.sum()))
    )
    return quantized


def _run(plan: Mapping[Key, Bytes], function: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    rounded: dict[Any, tuple[Any, jax.Array]] = {}
    program = Program.of(function, arrays).folded(arrays)
    spoiling = Spoiling(program)

    def sums(layer: Layer) -> jax.Array:
        spoiling.watch(layer.eqn, layer.given.a)
        if (rule := plan.get(layer.key)) is None:
            return layer.as_it_is()
        # Layers that round one input alike share its bytes.
        x, dtype = layer.given.a, np.int8 if layer.is_transposed else np.uint8
        if (key := (id(x), dtype, rule.steps.tobytes())) not in rounded:
            rounded[key] = x, rule.rounded(layer).astype(dtype)
        return rule.sums(layer, rounded[key][1])

    return spoiling.applied(layers.run(program, arrays, sums))

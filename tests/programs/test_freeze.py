"""`freeze` and `quantize_model`, against the model as it was."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from tests import oracle
from tests.samples import normal

linen = pytest.importorskip("flax.linen")


class Network(linen.Module):
    training: bool = False

    @linen.compact
    def __call__(self, x):
        def unit(layer, x):
            return linen.BatchNorm(not self.training)(layer(x))

        x = linen.relu(unit(linen.Conv(32, (3, 3), 2), x))
        y = linen.hard_swish(unit(linen.Conv(32, (3, 3), feature_group_count=32), x))
        x = x + unit(linen.Conv(32, (3, 3), feature_group_count=2, name="<b>"), y)
        return unit(linen.ConvTranspose(8, (4, 4), (2, 2)), linen.max_pool(x, (2, 2), (2, 2)))


@pytest.fixture
def model(rng):
    shapes = jax.eval_shape(Network().init, jax.random.key(0), np.zeros((1, 16, 16, 3), "f"))

    def draw(w):
        return (
            rng.uniform(0.5, 1.5, w.shape).astype("f")
            if w.ndim == 1
            else normal(rng, *w.shape) / 8
        )

    return functools.partial(Network().apply, jax.tree.map(draw, shapes))


def exported(function, shape="b, h + 8, w + 8, 3"):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    return jax.export.export(jax.jit(function))(spec)


def kernel_calls(function, *arguments):
    text = jax.jit(function).lower(*arguments).as_text()
    return re.findall(r"custom_call @jops_(\w+?)_[0-9a-f]{24}.*-> \(tensor<\S*x(\w+)>", text)


def test_norms_are_folded_and_nothing_else_remains(rng, model):
    frozen, x = jops.freeze(model), normal(rng, 2, 16, 16, 3)
    expected = jax.jit(model)(x)
    oracle.assert_close(frozen(x), expected)
    assert len(kernel_calls(frozen, x)) == 5
    stored = exported(frozen)
    assert "rsqrt" not in stored.mlir_module()
    oracle.assert_close(stored.call(x), expected)


def test_it_is_a_snapshot(rng):
    nnx = pytest.importorskip("flax.nnx")
    rngs, x = nnx.Rngs(0), normal(rng, 2, 8, 8, 3)
    module = nnx.Sequential(nnx.Conv(3, 8, (3, 3), rngs=rngs), nnx.BatchNorm(8, rngs=rngs))
    with pytest.raises(ValueError, match=r"changes its state `layers.1.mean`.*eval\(\)"):
        jops.freeze(module)(x)
    module.eval()
    frozen, expected = jops.freeze(module), module(x)
    module.layers[0].kernel[...] = 2 * module.layers[0].kernel[...]
    oracle.assert_close(frozen(x), expected)


def test_modules_of_equinox_and_keras(rng):
    eqx, keras = pytest.importorskip("equinox"), pytest.importorskip("keras")
    layer, x = eqx.nn.Conv2d(3, 4, 3, key=jax.random.key(0)), normal(rng, 2, 3, 8, 3)
    oracle.assert_close(jax.vmap(jops.freeze(layer))(x), jax.vmap(layer)(x))
    stack = keras.Sequential(
        [keras.Input((3, 8, 3)), keras.layers.Conv2D(4, 3), keras.layers.BatchNormalization()]
    )
    oracle.assert_close(jops.freeze(stack)(x), stack(x))
    with pytest.raises(ValueError, match="training=False"):
        jops.freeze(stack)(x, training=True)


def test_a_scale_is_not_folded_past_another_reader(rng):
    w, x = normal(rng, 3, 16, 16), normal(rng, 2, 20, 16)
    y = oracle.conv(x, w, strides=[1], padding=[(0, 0)], dilation=[1])
    both = jops.freeze(lambda x: (lambda y: (y * 3 + 1, y))(jops.conv(x, w)))
    jax.tree.map(oracle.assert_close, both(x), (y * 3 + 1, y))


def test_closed_over_weights_are_packed_once_and_arguments_never(rng):
    w, x = normal(rng, 3, 3, 32, 40), normal(rng, 1, 6, 6, 32)
    text = jax.jit(lambda x: jops.conv(x, w)).lower(x).compile().as_text()
    assert f"f32[{w.size}]" not in text
    assert "f32[3,3,32,40]" not in text
    step = jax.jit(jops.conv)
    for each in (w, 2 * w):
        expected = oracle.conv(x, each, strides=(1, 1), padding=[(0, 0)] * 2, dilation=(1, 1))
        oracle.assert_close(step(x, each), expected)
        oracle.assert_close(jax.jit(lambda x, w=each: jops.conv(x, w))(x), expected)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_int8_from_layer_to_layer(rng, model):
    batches, x = normal(rng, 4, 8, 16, 16, 3), normal(rng, 3, 20, 12, 3)
    quantized, expected = jops.quantize_model(model, iter(batches)), jax.jit(model)(x)
    report = quantized.report
    assert 1e-4 < error(quantized(x), expected) < 0.05
    assert (report.share, [row.is_int8 for row in report.rows]) == (1, [True] * 4)
    assert "Network/<b>" in repr(report)
    assert "&lt;b&gt;" in report._repr_html_()
    rows = jops.summary(quantized, x).rows
    assert [("in int8" in row.notes) for row in rows] == [True, True, True, False, True]
    assert rows[0].shapes == (x.shape, (3, 3, 3, 32), (3, 10, 6, 32))
    calls = kernel_calls(quantized, x)
    assert len([name for name, _ in calls if name != "chain"]) == 5
    assert calls[1][1] == "ui8"
    stored = exported(quantized)
    assert "xi8>" in stored.mlir_module()
    assert error(stored.call(x), quantized(x)) < 2e-3


def test_a_layer_that_hurts_stays_in_float(rng):
    first, second = normal(rng, 2, 1, 8, 8)

    def model(x, offset):
        # The second layer sees a small signal on a large offset.
        y = jops.conv(x, first) + offset
        return jax.checkpoint(jops.conv)(y, second) - offset * second.sum((0, 1))

    x = normal(rng, 2, 4, 50, 8)
    quantized = jops.quantize_model(
        model, [(each, 1000.0) for each in x], tolerance=np.float32(0.03)
    )
    assert [row.is_int8 for row in quantized.report.rows] == [True, False]
    assert quantized.report.rows[1].error > 0.1
    unseen = normal(rng, 16, 50, 8), 1000.0
    assert 1e-3 < error(quantized(*unseen), model(*unseen)) < 0.03
    assert 1e-3 < quantized.report.error < 0.03


def test_one_example_sets_no_range_for_its_own_mean(rng):
    first, second = normal(rng, 2, 1, 16, 16)

    def model(x):
        return jops.conv(jops.conv(x, first).mean(1, keepdims=True), second)

    x = normal(rng, 9, 400, 16) + normal(rng, 9, 1, 16) / 8
    quantized = jops.quantize_model(model, [x[:1]])
    assert not quantized.report.rows[1].is_int8
    assert error(quantized(x[1:]), model(x[1:])) < 0.05


def test_a_single_batch_is_clipped_as_new_inputs_are(rng):
    w, x = normal(rng, 1, 64, 8), rng.standard_t(3, (256, 4, 64)).astype("f")
    quantized = jops.quantize_model(lambda x: jops.conv(x, w), [x[:4]])
    assert error(quantized(x[4:]), x[4:] @ w[0]) < 0.05


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_its_example(rng, model, bad):
    def three(x, y):
        return model(x), model(y), model(jnp.where(jnp.isfinite(x), x, 0))

    x, y = normal(rng, 2, 8, 16, 16, 3)
    quantized = jops.quantize_model(three, [(x, y), (y, x)])
    assert quantized.report.share == 1
    x[2, 5, 5, 1] = bad
    spoilt, *others = quantized(x, y)
    assert np.isnan(spoilt[2]).all()
    assert all(np.isfinite(each).all() for each in (np.delete(spoilt, 2, 0), *others))


def test_a_nan_passes_weights_that_are_arguments(rng):
    (first, second), x = normal(rng, 2, 1, 8, 8), normal(rng, 4, 50, 8)
    quantized = jops.quantize_model(
        lambda x, w: jops.conv(jops.conv(x, w), second), [(x, first)]
    )
    assert quantized.report.rows[0].is_int8
    x[1, 7, 0] = np.nan
    assert np.isnan(quantized(x, first)).all((1, 2)).tolist() == [False, True, False, False]


@pytest.mark.parametrize("step", [jnp.sqrt, jnp.log, lambda y: y / jax.nn.relu(y)])
def test_a_nan_that_arises_between_layers_spoils_its_example(rng, step):
    first, second = rng.uniform(0.5, 1, (2, 1, 8, 8)).astype("f")
    x = rng.uniform(0.5, 1, (4, 50, 8)).astype("f")
    quantized = jops.quantize_model(
        lambda x: jops.conv(step(jops.conv(x, first) - 1), second), [x]
    )
    assert quantized.report.share == 1
    x[2, 7] = 0
    assert np.isnan(quantized(x)).all((1, 2)).tolist() == [False, False, True, False]


ONES = np.ones((1, 5, 2), "f")


@pytest.mark.parametrize(
    ("batches", "kind", "message"),
    [
        ([], ValueError, "`batches` is empty"),
        ([ONES, ONES * np.nan], ValueError, "batch 1 of `batches` has a NaN"),
        ([ONES * 3e38], ValueError, "`fn` meets a NaN or an infinity on batch 0"),
        ([0 * ONES], ValueError, "only constants"),
        (ONES, TypeError, r"write `\[x\]`"),
        (itertools.repeat(ONES), ValueError, "more than 1000"),
    ],
)
def test_bad_batches(batches, kind, message):
    with pytest.raises(kind, match=message):
        jops.quantize_model(lambda x: jops.conv(x, np.ones((2, 2, 2), "f")), batches)


def test_nothing_to_quantize():
    with pytest.raises(ValueError, match="no convolution"):
        jops.quantize_model(jnp.sin, [ONES])

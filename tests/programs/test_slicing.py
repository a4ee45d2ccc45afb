"""Frozen models whose batch is large enough to be sliced, against the same stock code."""

import dataclasses
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from jops.codegen import machine
from tests import oracle
from tests.samples import normal

BATCH, SIZE, WIDE = 6, 64, 96
"""A wide array has 9 MB."""


@pytest.fixture(autouse=True)
def _one_worker():
    with machine.writing_for(dataclasses.replace(machine.host(), workers=1)):
        yield


def conv(x, w, stride=1):
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", None, None, layout)


def with_middle(rng, middle):
    first, second, last = (normal(rng, 1, 1, *n) / 4 for n in ((4, WIDE), (WIDE, 4), (4, 4)))

    def model(x):
        y = x + conv(middle(jax.nn.relu(conv(x, first) + 0.1)), second)
        return {"last": conv(conv(jnp.tanh(conv(y, first)), second), last, 2), "skip": y}

    return model


def loops(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text().count("stablehlo.while")


APART = {
    "nothing": lambda y: y,
    "excitation": lambda y: y * jax.nn.sigmoid(y.mean((1, 2), keepdims=True)),
    "layer norm": lambda y: (
        (y - y.mean(-1, keepdims=True)) * jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + 1)
    ),
    "pool": lambda y: jops.max_pool(y, 3, strides=1, padding=1),
    "swap": lambda y: y.transpose(0, 2, 1, 3),
    "a scale for each sample": lambda y: y * np.arange(BATCH, dtype="f").reshape(-1, 1, 1, 1),
}
MIXING = {
    "batch norm": lambda y: y - y.mean((0, 1, 2)),
    "reversal": lambda y: y[::-1],
    "reshape": lambda y: y.reshape(SIZE, BATCH, SIZE, WIDE).transpose(1, 0, 2, 3),
    "broadcast": lambda y: y + y.mean((1, 2, 3)).repeat(WIDE // BATCH),
    "square": lambda y: (
        y * (y.mean((1, 2, 3))[None] + jnp.ones((BATCH, 1))).sum(1)[:, None, None, None]
    ),
    "own weights": lambda y: conv(y, y[:, :1, :48].repeat(2, 2) / 500),
}


@pytest.mark.parametrize("name", APART | MIXING)
def test_values(rng, name):
    model, x = with_middle(rng, (APART | MIXING)[name]), normal(rng, BATCH, SIZE, SIZE, 4)
    frozen = jops.freeze(model)
    jax.tree.map(oracle.assert_close, frozen(x), jax.jit(model)(x))
    assert loops(frozen, x) == 1 or name in MIXING


def test_an_array_that_is_both_samples_and_weights(rng):
    first, x = normal(rng, 1, 4, 4), normal(rng, 4, 4, 4)
    wide, narrow = normal(rng, 1, 4, 32), normal(rng, 1, 32, 4)

    def model(x):
        y = jops.conv(jops.conv(x, first), x, padding=2**13)
        return jops.conv(jops.conv(y, wide), narrow)

    oracle.assert_close(jops.freeze(model)(x), model(x))
    assert loops(jops.freeze(model), x) == 1


@pytest.mark.parametrize("batch", [7, 48])
def test_temporary_memory_stops_growing_with_the_batch(rng, batch):
    model, x = with_middle(rng, APART["excitation"]), normal(rng, batch, SIZE, SIZE, 4)
    compiled = jax.jit(jops.freeze(model)).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * x.nbytes + 2**23
    jax.tree.map(oracle.assert_close, compiled(x), jax.jit(model)(x))


TRANSFORMS = {
    "grad": lambda f: jax.grad(lambda x: jnp.sin(f(x)["last"]).sum()),
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, -x])),
    "freeze": jops.freeze,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(rng, name):
    model, x = with_middle(rng, jnp.tanh), normal(rng, BATCH, SIZE, SIZE, 4)
    actual, expected = (TRANSFORMS[name](f)(x) for f in (jops.freeze(model), model))
    jax.tree.map(oracle.assert_close, actual, expected)


def test_exports_shards_and_summaries_keep_the_whole_batch(rng):
    model, x = with_middle(rng, APART["nothing"]), normal(rng, BATCH, SIZE, SIZE, 4)
    frozen, expected = jops.freeze(model), jax.jit(model)(x)
    assert loops(frozen, x) == 1
    stored = jax.export.export(jax.jit(frozen))(x)
    assert "stablehlo.while" not in stored.mlir_module()
    jax.tree.map(oracle.assert_close, stored.call(x), expected)
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    split = jax.jit(frozen, in_shardings=jax.NamedSharding(mesh, jax.P("data")))
    text = split.lower(x).compile().as_text()
    assert "all-gather" not in text
    assert " while(" not in text
    jax.tree.map(oracle.assert_close, split(x), expected)
    assert [row.shapes[0][0] for row in jops.summary(frozen, x).rows] == [BATCH] * 5


def test_weights_go_with_the_frozen_function(rng):
    ws, x = [normal(rng, 1, *n) / 8 for n in ((16, 512), (512, 16))], normal(rng, 6, 1024, 16)
    references, expected = list(map(weakref.ref, ws)), x @ ws[0][0] @ ws[1][0]
    frozen = jops.freeze(lambda x, ws=ws: jops.conv(jops.conv(x, ws[0]), ws[1]))
    lowered = jax.jit(frozen).lower(x)
    assert "stablehlo.while" in lowered.as_text()
    del frozen, ws
    gc.collect()
    oracle.assert_close(lowered.compile()(x), expected)
    del lowered
    gc.collect()
    assert [each() for each in references] == [None, None]

"""What the first format stored still opens, and means the same."""

import pathlib

import chex
import jax
import numpy as np
import pytest

from tests import oracle
from tests.samples import normal
from tests.stored import models

FOLDER = pathlib.Path(__file__).with_name("format_1")
ONES = {"strides": (1, 1), "dilation": (1, 1)}


def expected_layer(name, x, kernel, bias):
    if models.LAYERS[name][0] != "ConvTranspose":
        groups = {"conv": 2, "depthwise": 4, "fused": 1}[name]
        y = oracle.conv(x, kernel, **ONES, padding=[(1, 1), (0, 1)], groups=groups) + bias
        return y.clip(0) if name == "fused" else y
    if name == "torch":
        options = {"strides": (2, 2), "dilation": (1, 1), "padding": [(1, 1)] * 2, "groups": 2}
        return oracle.conv_grads(np.zeros((2, 19, 18, 6)), kernel, x, **options)[0] + bias
    dilated = np.zeros((2, 19, 19, 4))
    dilated[:, ::2, ::2] = x
    return oracle.conv(dilated, kernel, **ONES, padding=[(2, 1), (1, 1)]) + bias


@pytest.mark.parametrize("api", ["linen", "nnx"])
@pytest.mark.parametrize("name", models.LAYERS)
def test_parameters(rng, name, api):
    flax = pytest.importorskip(f"flax.{api}")
    from flax.serialization import msgpack_restore

    stored = msgpack_restore((FOLDER / f"{api}.msgpack").read_bytes())[name]
    x = normal(rng, 2, *models.SHAPE)
    if api == "linen":
        layer = models.linen_layer(name)
        chex.assert_trees_all_equal_shapes(layer.init(jax.random.key(0), x), stored)
        y, stored = layer.apply(stored, x), stored["params"]
    else:
        layer = models.nnx_layer(name)
        chex.assert_trees_all_equal_shapes(flax.to_pure_dict(flax.state(layer)), stored)
        flax.update(layer, stored)
        y = layer(x)
    oracle.assert_close(y, expected_layer(name, x, **stored))


@pytest.mark.parametrize("name", models.EXPORTS)
def test_exports(rng, name):
    exported = jax.export.deserialize(bytearray((FOLDER / f"{name}.jaxexport").read_bytes()))
    x, dense, thin = (normal(rng, *s) for s in [(2, *models.SHAPE), (3, 3, 4, 8), (3, 3, 1, 8)])
    valid = ONES | {"padding": [(0, 0)] * 2}
    first = oracle.conv(x, dense, **valid)
    second = oracle.conv(first, thin, **valid, groups=8)
    axes = oracle.sliding((6, 6), window=(2, 2), **valid | {"strides": (2, 2)})
    y = oracle.pool(second, axes, oracle.MAX[0])
    oracle.assert_close(exported.call(x, dense, thin), y)
    if models.EXPORTS[name][1]:
        dy = oracle.pool_grad(second, axes, np.ones_like(y), oracle.MAX[1])
        actual = jax.grad(lambda w: exported.call(x, dense, w).sum())(thin)
        oracle.assert_close(actual, oracle.conv_grads(first, thin, dy, **valid, groups=8)[1])

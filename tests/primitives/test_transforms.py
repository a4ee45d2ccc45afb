"""The ops under JAX's transformations, against the same functions in stock JAX."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jops
from tests import oracle
from tests.samples import normal

NUMBERS = ("NHWC", "HWIO", "NHWC")


def stock_conv(x, w, groups=1):
    return lax.conv_general_dilated(
        x, w, (2, 1), [(1, 1)] * 2, dimension_numbers=NUMBERS, feature_group_count=groups
    )


def stock_windows(x):
    return jnp.stack([x[:, i : i + 4 : 2, j : j + 4] for i in range(3) for j in range(2)])


SLIDING = {"strides": (2, 1), "padding": 1}
OPS = {  # jops, stock, kernel shape
    "conv": (functools.partial(jops.conv, **SLIDING), stock_conv, (3, 3, 4, 2)),
    "winograd": (
        functools.partial(jops.conv, **SLIDING, implementation="winograd"),
        stock_conv,
        (3, 3, 4, 2),
    ),
    **{
        name: (
            lambda x, w, name=name: jops.fused_conv(
                x, w, w[0, 0, 0], x[:, ::2, :, :2], activation=name, **SLIDING
            ),
            lambda x, w, name=name: getattr(jax.nn, name)(
                stock_conv(x, w) + w[:1, :1, :1] + x[:, ::2, :, :2]
            ),
            (3, 3, 4, 2),
        )
        for name in ("relu", "tanh")
    },
    "channels first": (
        lambda x, w: jops.conv(
            x.transpose(0, 3, 1, 2), w, **SLIDING, layout="NCHW", kernel_layout="HWIO"
        ).transpose(0, 2, 3, 1),
        stock_conv,
        (3, 3, 4, 2),
    ),
    "grouped": (
        functools.partial(jops.conv, **SLIDING, groups=2),
        functools.partial(stock_conv, groups=2),
        (3, 3, 2, 6),
    ),
    "depthwise": (
        functools.partial(jops.depthwise_conv, **SLIDING),
        functools.partial(stock_conv, groups=4),
        (3, 3, 1, 4),
    ),
    "transposed": (
        functools.partial(jops.conv_transpose, strides=2),
        lambda x, w: lax.conv_transpose(x, w, (2, 2), "VALID", transpose_kernel=True),
        (3, 2, 3, 4),
    ),
    "max": (
        lambda x, w: jops.max_pool(x * w, (3, 2), strides=(2, 1)),
        lambda x, w: stock_windows(x * w).max(0),
        (1, 1, 1, 4),
    ),
    "avg": (
        lambda x, w: jops.avg_pool(x * w, (3, 2), strides=(2, 1)),
        lambda x, w: stock_windows(x * w).mean(0),
        (1, 1, 1, 4),
    ),
}


def loss(f):
    return lambda x, w: jnp.sin(f(x, w)).sum()


def grads(f):
    return jax.grad(loss(f), (0, 1))


def several(x, axis=0):
    return jnp.stack([x, -0.5 * x, x * x], axis)


def scanned(f):
    return lambda x, w: lax.scan(lambda w, x: (0.9 * w, f(x, w)), w, several(x))[1]


TRANSFORMS = {
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (jnp.cos(x), w * w)),
    "grad": grads,
    "forward over reverse": lambda f: lambda x, w: jax.jvp(grads(f), (x, w), (x, w * w)),
    "reverse over reverse": lambda f: jax.grad(
        lambda x, w: sum((g * g).sum() for g in grads(f)(x, w)), (0, 1)
    ),
    "hessian": lambda f: jax.hessian(loss(f), 1),
    "vmap of x": lambda f: lambda x, w: jax.vmap(f, (2, None))(several(x, 2), w),
    "vmap of w": lambda f: lambda x, w: jax.vmap(grads(f), (None, 1))(x, several(w, 1)),
    "per-example gradients": lambda f: (
        lambda x, w: jax.vmap(grads(f), (0, None))(x[:, None], w)
    ),
    "nested vmap": lambda f: (
        lambda x, w: jax.vmap(jax.vmap(f), (0, None))(several(several(x)), several(w))
    ),
    "empty vmap": lambda f: (
        lambda x, w: jax.eval_shape(jax.vmap(f, (0, None)), x[:0, None], w).size + f(x, w)
    ),
    "scan": lambda f: grads(scanned(f)),
    "remat": lambda f: grads(jax.checkpoint(f)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("op", OPS)
def test_same_as_stock(rng, op, transform):
    ours, stock, shape = OPS[op]
    x, w = normal(rng, 2, 6, 5, 4), 0.3 * normal(rng, *shape)
    actual, expected = (jax.jit(TRANSFORMS[transform](f))(x, w) for f in (ours, stock))
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    jax.tree.map(oracle.assert_close, actual, expected)


@pytest.mark.parametrize("op", ["conv", "max"])
def test_without_jit(rng, op):
    ours, stock, shape = OPS[op]
    x, w = normal(rng, 2, 6, 5, 4), normal(rng, *shape)
    with jax.disable_jit():
        actual = grads(ours)(x, w)
    jax.tree.map(oracle.assert_close, actual, grads(stock)(x, w))


@pytest.mark.parametrize("op", OPS)
def test_strict_jax_settings(rng, op):
    ours, stock, shape = OPS[op]
    x, w = normal(rng, 2, 6, 5, 4), normal(rng, *shape)
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.enable_x64(),
    ):
        actual = jax.jit(grads(ours))(x, w)
    jax.tree.map(
        functools.partial(oracle.assert_close, tolerance=1e-5), actual, grads(stock)(x, w)
    )


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("op", [op for op in OPS if op != "winograd"])
def test_lowers_for_each_platform(op, platform):
    ours, _, shape = OPS[op]
    step = jax.export.export(
        jax.jit(jax.value_and_grad(loss(ours), (0, 1))), platforms=[platform]
    )
    text = step(np.ones((2, 6, 5, 4), "f"), np.ones(shape, "f")).mlir_module()
    # Locations name this test's own functions.
    text = "\n".join(line for line in text.splitlines() if not line.startswith("#loc"))
    assert "custom_call" not in text
    if platform != "cpu":
        assert ("reduce_window" if op in ("max", "avg") else "convolution") in text
        assert "gather" not in text


def test_the_definition_is_ordinary_jax():
    x, w = np.ones((1, 6, 6, 2), "f"), np.ones((2, 2, 2, 2), "f")
    for f in (jops.conv, jops.conv_transpose, lambda x, _, **k: jops.avg_pool(x, 2, **k)):
        text = str(jax.make_jaxpr(functools.partial(f, implementation="xla"))(x, w))
        assert "conv_general_dilated" in text
        assert "jops_" not in text


def test_abstract_evaluation_checks_the_rules():
    (call,) = jax.make_jaxpr(jops.conv)(np.ones((1, 5, 4), "f"), np.ones((2, 4, 6), "f")).eqns
    (eqn,) = (e for e in call.params["jaxpr"].eqns if "geometry" in e.params)
    with pytest.raises(jops.ShapeError, match="NWC"):
        jax.eval_shape(
            functools.partial(eqn.primitive.bind, **eqn.params),
            np.ones((1, 5, 3), "f"),
            np.ones((2, 4, 6), "f"),
        )

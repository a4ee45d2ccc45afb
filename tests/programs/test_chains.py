"""Norms, skips and activations under `accelerate`, against the same stock code."""

import functools
import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from jops.primitives import origins
from tests import oracle
from tests.samples import normal

linen = pytest.importorskip("flax.linen")

close = functools.partial(oracle.assert_close, tolerance=2e-4)
NORMS = {
    "batch": functools.partial(linen.BatchNorm, False),
    "group": functools.partial(linen.GroupNorm, 4),
    "layer": linen.LayerNorm,
    "two passes": functools.partial(linen.LayerNorm, use_fast_variance=False),
    "none": lambda: lambda x: x,
}


class Blocks(linen.Module):
    norm: str
    activation: str
    conv: type = linen.Conv

    @linen.compact
    def __call__(self, x):
        activation = getattr(jax.nn, self.activation)
        conv = functools.partial(self.conv, 16, (3, 3), use_bias=self.norm == "none")
        x = activation(NORMS[self.norm]()(conv()(x)))
        for _ in range(2):
            x = activation(x + NORMS[self.norm]()(conv()(x)))
        return x


def training_step(apply):
    def step(variables, x, dy):
        def run(params, x):
            return apply({**variables, "params": params}, x, mutable=["batch_stats"])

        y, pullback, statistics = jax.vjp(run, variables["params"], x, has_aux=True)
        return y, pullback(dy), statistics

    return jax.jit(step)


@pytest.mark.parametrize(
    ("norm", "activation", "library"),
    [
        ("batch", "relu", "stock"),
        ("batch", "hard_swish", "jops"),
        ("group", "silu", "stock"),
        ("layer", "gelu", "stock"),
        ("two passes", "relu6", "jops"),
        ("none", "leaky_relu", "stock"),
    ],
)
def test_a_training_step_leaves_no_large_array_to_xla(rng, norm, activation, library):
    stock, x = Blocks(norm, activation), normal(rng, 3, 10, 12, 16)
    ours = Blocks(norm, activation, {"stock": linen, "jops": jops.linen}[library].Conv)
    shapes = jax.eval_shape(stock.init, jax.random.key(0), x)
    arguments = (
        jax.tree.map(lambda w: normal(rng, *w.shape) / 8 + (w.ndim == 1), shapes),
        x,
        normal(rng, *x.shape),
    )
    compiled = training_step(jops.accelerate(ours.apply)).lower(*arguments).compile()
    jax.tree.map(close, compiled(*arguments), training_step(stock.apply)(*arguments))
    assert not re.findall(r"f32\[3,10,12,16\]\S* fusion", compiled.as_text())


def block(w, x):
    y = jax.lax.conv(x, w, (1, 1), "SAME")
    y = (y - y.mean((0, 2, 3), keepdims=True)) * jax.lax.rsqrt(y.var((0, 2, 3), keepdims=True))
    y = jnp.tanh(y + x)
    return jnp.concatenate([y * jax.nn.sigmoid(jax.lax.conv(y, w, (1, 1), "SAME")), y], 1)


def loss(f):
    return lambda w, x: jnp.sin(f(w, x)).mean()


TRANSFORMS = {
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (w, x[::-1])),
    "gradient of gradient": lambda f: jax.grad(
        lambda w, x: (jax.grad(loss(f))(w, x) ** 2).sum()
    ),
    "per example": lambda f: lambda w, x: jax.vmap(jax.grad(loss(f)), (None, 0))(w, x[:, None]),
    "mapped weights": lambda f: lambda w, x: jax.vmap(f, (0, None))(jnp.stack([w, -w]), x),
    "scan": lambda f: jax.grad(
        lambda w, x: jax.lax.scan(lambda x, _: (f(w, x)[:, :8], None), x, length=2)[0].std()
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations_with_channels_first(rng, name):
    w, x, transform = normal(rng, 8, 8, 3, 3) / 8, normal(rng, 4, 8, 12, 12), TRANSFORMS[name]
    jax.tree.map(
        close, jax.jit(transform(jops.accelerate(block)))(w, x), jax.jit(transform(block))(w, x)
    )


@pytest.mark.parametrize("mode", ["automatic", "shard_map"])
def test_a_split_batch(rng, mode):
    w, x = normal(rng, 8, 8, 3, 3) / 8, normal(rng, 8, 8, 12, 12)
    mesh, data = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,)), jax.P("data")

    def step(f):
        if mode == "shard_map":
            f = jax.shard_map(f, mesh=mesh, in_specs=(jax.P(), data), out_specs=data)
        return jax.jit(jax.grad(loss(f), (0, 1)))(
            w, jax.device_put(x, jax.NamedSharding(mesh, data))
        )

    jax.tree.map(close, step(jops.accelerate(block)), step(block))


def test_the_norms_of_equinox(rng):
    eqx, key = pytest.importorskip("equinox"), jax.random.key(0)

    class Model(eqx.Module):
        layers: tuple

        def __call__(self, x, state):
            first, batch, second, group = self.layers
            x, state = batch(first(x), state)
            return jax.nn.relu(group(second(jax.nn.relu(x)))), state

    convs = [eqx.nn.Conv2d(16, 16, 3, padding=1, use_bias=False, key=key)] * 2
    layers = (
        convs[0],
        eqx.nn.BatchNorm(16, "n", mode="batch"),
        convs[1],
        eqx.nn.GroupNorm(4, 16),
    )
    model, state = eqx.nn.make_with_state(Model)(layers)
    x = normal(rng, 4, 16, 9, 9)

    @eqx.filter_jit
    @functools.partial(eqx.filter_grad, has_aux=True)
    def step(model):
        y, after = jax.vmap(model, (0, None), (0, None), "n")(x, state)
        return (y * x).sum(), after

    jax.tree.map(
        close, *(jax.tree.leaves(step(each)) for each in (jops.accelerate(model), model))
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_floats(rng, dtype):
    w, x = normal(rng, 8, 8, 3, 3, dtype=dtype), normal(rng, 4, 8, 12, 12, dtype=dtype)
    step = lambda f: jax.jit(jax.value_and_grad(lambda w, x: f(w / 8, x).astype("f").std(), 1))  # noqa: E731
    actual, expected = (
        step(jops.accelerate(block))(w, x),
        step(block)(w.astype("f"), x.astype("f")),
    )
    assert actual[1].dtype == dtype
    jax.tree.map(functools.partial(oracle.assert_close, tolerance=5e-2), actual, expected)


def test_every_reader_of_a_value_gets_it(rng):
    def model(w, x):
        y = jax.lax.conv(x, w, (1, 1), "SAME")
        z = jax.nn.relu(y * 2)
        return y, z, z > 1, jnp.sort(z), {"sum": (y + z).sum(1)}

    w, x = np.rint(normal(rng, 8, 8, 3, 3)), np.rint(normal(rng, 4, 8, 12, 12))
    jax.tree.map(
        np.testing.assert_array_equal, jax.jit(jops.accelerate(model))(w, x), model(w, x)
    )


def test_no_tracer_outlives_a_backward_pass(rng):
    w, x = normal(rng, 8, 8, 3, 3), normal(rng, 4, 8, 12, 12)
    before = set(origins._origins)
    with jax.checking_leaks():
        assert jax.eval_shape(jax.grad(loss(jops.accelerate(block))), w, x).shape == w.shape
    gc.collect()
    assert set(origins._origins) <= before


def test_a_slope_is_read_from_the_sum_that_the_next_skip_needs(rng):
    def blocks(ws, x):
        for w in ws:
            x = x + jax.lax.conv(jax.nn.leaky_relu(x), w, (1,), "SAME")
        return jnp.sum(x * x)

    ws, x = list(normal(rng, 4, 32, 32, 1) / 6), normal(rng, 2, 32, 300)
    step = jax.jit(jax.grad(jops.accelerate(blocks)))
    jax.tree.map(close, step(ws, x), jax.grad(blocks)(ws, x))
    calls = re.findall(r"@jops_direct_[0-9a-f]{24}.*-> (.*)", step.lower(ws, x).as_text())
    assert max(results.count("2x300x32") for results in calls) == 2


@pytest.mark.parametrize(
    "activation",
    [jax.nn.silu, jax.nn.gelu, functools.partial(jax.nn.gelu, approximate=False), jax.nn.elu],
)
def test_a_stored_slope_gives_each_order_of_derivative_in_no_more_memory(rng, activation):
    def layers(ws, x):
        y = activation(jax.lax.conv(x, ws[0], (1,), "SAME") + ws[2])
        return jax.lax.conv(y, ws[1], (1,), "SAME")

    ws = normal(rng, 48, 16, 1) / 4, normal(rng, 16, 48, 1) / 6, normal(rng, 1, 48, 1)
    x = normal(rng, 2, 16, 300)

    def orders(f):
        first = jax.grad(loss(f), (0, 1))
        return first, jax.grad(lambda ws, x: (first(ws, x)[1] ** 2).sum() * 1e6)

    for ours, stock in zip(orders(jops.accelerate(layers)), orders(layers), strict=True):
        jax.tree.map(close, jax.jit(ours)(ws, x), jax.jit(stock)(ws, x))
    text = jax.jit(jax.grad(loss(jops.accelerate(layers)))).lower(ws, x).as_text()
    calls = re.findall(r"@jops_direct_[0-9a-f]{24}.*-> (.*)", text)
    assert max(results.count("2x300x48") for results in calls) <= 2

"""The ops that read cells by tables, under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from tests import oracle
from tests.samples import normal

W = np.linspace(-1, 1, 3 * 2 * 4 * 4, dtype="f").reshape(3, 2, 4, 4)


def deformed(x):
    # The points stay away from the cells, where their slopes jump.
    return jops.deform_conv(x, W, 0.5 + 0.2 * jnp.tanh(jnp.tile(x, 3)), padding="SAME")


OPS = {
    "unfold": lambda x: jops.unfold(
        x, (3, 2), padding="SAME", padding_mode=("symmetric", "zeros")
    ),
    "fold": lambda x: jops.fold(x, (x.shape[1] + 1, x.shape[2] + 1), 2),
    "resize": lambda x: jops.resize(x, scale=(1.5, 0.5), method="cubic", antialias=True),
    "pixel_shuffle": lambda x: jops.pixel_shuffle(x, 2),
    "deform_conv": deformed,
    "stream_conv": lambda x: jops.stream_conv(x, W, padding=1)[0],
    "stream_conv_transpose": lambda x: jops.stream_conv_transpose(x, W, strides=2)[0],
}
pytestmark = pytest.mark.parametrize("name", OPS)


def test_second_derivatives_and_vmap(rng, name):
    op, x = OPS[name], normal(rng, 3, 2, 6, 5, 4)
    first = jax.grad(lambda x: jnp.sin(op(x)).sum())
    slope = jax.jit(lambda x, v: jax.jvp(first, (x,), (v,))[1])(x[0], x[1])
    above, below = jax.jit(jax.vmap(first))(
        x[0] + np.array([1e-3, -1e-3], "f").reshape(2, 1, 1, 1, 1) * x[1]
    )
    oracle.assert_close(slope, (above - below) / 2e-3, 1e-2)


def test_export_with_symbolic_sizes_and_summary(rng, name):
    op, x = OPS[name], normal(rng, 2, 6, 5, 4)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, h + 2, w + 2, 4"), np.float32)
    exported = jax.export.export(jax.jit(op), platforms=["cpu", "cuda", "tpu"])(spec)
    oracle.assert_close(exported.call(x), op(x))
    assert [row.op for row in jops.summary(op, x).rows] == [name]


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_split_batch(rng, name, kind):
    op, x = OPS[name], normal(rng, 4, 6, 5, 4)
    mesh = jax.make_mesh((2,), ("data",), (getattr(jax.sharding.AxisType, kind),))
    y = jax.jit(op)(jax.device_put(x, jax.NamedSharding(mesh, jax.P("data"))))
    assert y.sharding.spec[0] == "data"
    oracle.assert_close(y, op(x))

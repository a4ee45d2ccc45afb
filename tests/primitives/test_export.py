"""Symbolic sizes, and exported functions."""

import functools
import re
import subprocess
import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jops
from jops.lowerings.conv import select
from tests import oracle
from tests.samples import flat, normal, row, taps


def unpooled(x, w):
    pooled = jops.max_pool(x, 2, return_indices=True)
    return jops.max_unpool(*pooled, 2, output_size=x.shape[1:-1])


OPS = {
    "conv": jops.conv,
    "strided": functools.partial(jops.conv, strides=2, padding=1, dilation=(1, 2)),
    "same": functools.partial(jops.conv, strides=(2, 3), padding="SAME"),
    "channels first": lambda x, w: jops.max_pool(
        jops.conv(x, w, out_layout="NCHW"), 2, layout="NCHW"
    ),
    "cropped": functools.partial(jops.conv, padding=[(-1, 4), (0, -1)]),
    "reflect": functools.partial(jops.conv, padding=2, padding_mode="reflect"),
    "circular": functools.partial(jops.conv, padding="SAME", padding_mode="circular"),
    "depthwise": functools.partial(jops.depthwise_conv, strides=2),
    "transposed": functools.partial(
        jops.conv_transpose, strides=2, padding=1, output_padding=1
    ),
    "transposed same": functools.partial(jops.conv_transpose, strides=3, padding="SAME"),
    "max": lambda x, w: jops.max_pool(x, 3, strides=2, padding="SAME"),
    "max ceil": lambda x, w: jops.max_pool(x, 2, ceil_mode=True),
    "avg ceil": lambda x, w: jops.avg_pool(x, 3, strides=2, padding=1, ceil_mode=True),
    "avg same": lambda x, w: jops.avg_pool(
        x, 3, strides=2, padding="SAME", count_include_pad=False
    ),
    "lp": lambda x, w: jops.lp_pool(x, 2, p=3),
    "global avg": lambda x, w: jops.global_avg_pool(x),
    "global max": lambda x, w: jops.global_max_pool(x),
    "adaptive avg": lambda x, w: jops.adaptive_avg_pool(x, (3, 11)),
    "adaptive max": lambda x, w: jops.adaptive_max_pool(x, (3, 11)),
    "unpool": unpooled,
    "chain": lambda x, w: jops.adaptive_avg_pool(
        jops.max_pool(jops.avg_pool(jops.conv(x, w), 2, strides=1), 2), 2
    ),
    "packed": lambda x, w: jops.convert_layout(x, "NHWC", "NCHW2c"),
}


@pytest.mark.parametrize("sizes", ["b, 9, 8, 4", "b, h, w, 4"])
@pytest.mark.parametrize("name", OPS)
def test_symbolic_sizes_with_gradients(rng, name, sizes):
    @jax.jit
    def step(x, w):
        y, pullback = jax.vjp(OPS[name], x, w)
        return y, pullback(jnp.cos(y))

    x, w = normal(rng, 3, 9, 8, 4), normal(rng, 3, 2, 4, 4)
    spec = jax.ShapeDtypeStruct(export.symbolic_shape(sizes), x.dtype)
    exported = export.export(step, platforms=["cpu", "cuda", "tpu"])(spec, w)
    actual = export.deserialize(exported.serialize()).call(x, w)
    # With fixed sizes, each of these ops is checked against the oracle elsewhere.
    jax.tree.map(functools.partial(oracle.assert_close, tolerance=1e-4), actual, step(x, w))


def test_symbolic_values_by_hand():
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("b, n, 1"), np.float32)

    def both(x):
        y = jops.conv(x, taps([1, 10, 100]), strides=2, padding="SAME")
        return y, jops.max_pool(x, (2,))

    y, pooled = export.export(jax.jit(both))(spec).call(row([1, 2, 3, 4, 5]))
    assert (flat(y), flat(pooled)) == ([210, 432, 54], [2, 4])
    b, n, _ = spec.shape
    assert jax.eval_shape(both, spec)[0].shape[0] == b
    up = jax.eval_shape(
        lambda x: jops.conv_transpose(x, taps([1] * 4), strides=2, padding=1), spec
    )
    assert up.shape == (b, 2 * n, 1)


@pytest.mark.parametrize("sizes", ["b, 9, 8, _", "b, h, w, _"])
@pytest.mark.parametrize("name", [lowering.name for lowering in select.PORTABLE])
def test_each_portable_lowering_takes_symbolic_sizes(rng, name, sizes):
    # A Fourier transform takes only a symbolic batch. JAX's own gradient needs fixed padding.
    if name in ("fft", "xla"):
        sizes = sizes.replace("h, w", "9, 8")
    groups = 1 if name == "planar" else 4
    x, w, dy = normal(rng, 3, 9, 8, groups), normal(rng, 3, 3, 1, 4), normal(rng, 3, 4, 6, 4)
    options = {"strides": (2, 1), "padding": [(0, 0)] * 2, "dilation": (1, 1), "groups": groups}

    def step(x, w, dy):
        y, pullback = jax.vjp(
            functools.partial(jops.conv, **options, implementation=name), x, w
        )
        return y, *pullback(dy)

    specs = list(export.symbolic_args_specs((x, w), (sizes, "...")))
    specs.append(jax.eval_shape(functools.partial(jops.conv, **options), *specs))
    expected = (oracle.conv(x, w, **options), *oracle.conv_grads(x, w, dy, **options))
    jax.tree.map(
        oracle.assert_close, export.export(jax.jit(step))(*specs).call(x, w, dy), expected
    )


RUNNER = """
import sys
sys.modules["jops"] = None  # Makes any import of it fail.
import numpy as np
from jax import export
folder = sys.argv[1]
model = export.deserialize(bytearray(open(f"{folder}/model", "rb").read()))
np.save(f"{folder}/y.npy", model.call(np.load(f"{folder}/x.npy")))
"""


def test_an_export_runs_without_jops(rng, tmp_path):
    x, dense, thin = (
        normal(rng, 5, 24, 24, 64),
        normal(rng, 3, 3, 64, 64),
        normal(rng, 3, 3, 1, 64),
    )

    @jax.jit
    def model(x):
        return jops.max_pool(jops.depthwise_conv(jops.conv(x, dense), thin), 2)

    spec = jax.ShapeDtypeStruct(export.symbolic_shape("b, 24, 24, 64"), x.dtype)
    exported = export.export(model, platforms=["cpu", "cuda", "tpu"])(spec)
    targets = set(re.findall(r"custom_call @(\w+)", exported.mlir_module()))
    assert all(name == "shape_assertion" or name.startswith("stablehlo") for name in targets)
    assert [row.lowering for row in jops.summary(model, spec).rows] == [
        "planar",
        "depthwise",
        "gathered",
    ]
    assert "stablehlo.gather" in exported.mlir_module()
    (tmp_path / "model").write_bytes(exported.serialize())
    np.save(tmp_path / "x.npy", x)
    subprocess.run([sys.executable, "-c", RUNNER, tmp_path], check=True, cwd=tmp_path)
    plain = {"strides": (1, 1), "padding": [(0, 0)] * 2, "dilation": (1, 1)}
    y = oracle.conv(oracle.conv(x, dense, **plain), thin, **plain, groups=64)
    oracle.assert_close(np.load(tmp_path / "y.npy"), y.reshape(5, 10, 2, 10, 2, 64).max((2, 4)))


def test_a_large_depthwise_window_with_a_symbolic_batch(rng):
    x, w = normal(rng, 2, 28, 28, 64), normal(rng, 9, 9, 1, 64)
    options = {"strides": (1, 1), "padding": [(4, 4)] * 2, "dilation": (1, 1), "groups": 64}
    specs = export.symbolic_args_specs((x, w), ("b, ...", "..."))
    exported = export.export(jax.jit(functools.partial(jops.conv, **options)))(*specs)
    oracle.assert_close(exported.call(x, w), oracle.conv(x, w, **options))


@pytest.mark.parametrize("name", ["conv", "depthwise", "lp", "chain"])
def test_an_input_smaller_than_the_window_is_refused(name):
    w, spec = (
        np.ones((3, 2, 4, 4), "f"),
        jax.ShapeDtypeStruct(export.symbolic_shape("b, h, w, 4"), np.float32),
    )
    exported = export.export(jax.jit(OPS[name]))(spec, w)
    with pytest.raises(ValueError, match="refining shapes") as error:
        export.deserialize(exported.serialize()).call(np.ones((1, 1, 9, 4), "f"), w)
    shown = "".join(traceback.format_exception(error.value))
    assert re.search(r"window spans [23] cells along axis H, but there are \d", shown)

"""On four CPU devices, values and gradients are those of one device."""

import functools
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jops
from jops.lowerings.conv import select
from tests import oracle
from tests.samples import flat, normal, row, taps

OPS = {  # function, kernel shape
    "conv": (functools.partial(jops.conv, padding="SAME"), (3, 3, 4, 8)),
    "channels first": (
        functools.partial(jops.conv, padding="SAME", out_layout="NCHW"),
        (3, 3, 4, 8),
    ),
    "grouped": (
        functools.partial(jops.conv, strides=2, padding=[(-1, 2), (1, 1)], groups=2),
        (3, 3, 2, 4),
    ),
    "depthwise": (functools.partial(jops.depthwise_conv, padding=1), (3, 3, 4, 1)),
    "transposed": (functools.partial(jops.conv_transpose, strides=3, padding=1), (3, 2, 4, 4)),
    "max": (lambda x, w: jops.max_pool(x * w, 3, strides=2, padding=1), (1, 1, 1, 4)),
    "avg": (lambda x, w: jops.avg_pool(x * w, 2, strides=1), (1, 1, 1, 4)),
    "adaptive": (lambda x, w: jops.adaptive_max_pool(x * w, (3, 5)), (1, 1, 1, 4)),
    "unpool": (
        lambda x, w: jops.max_unpool(*jops.max_pool(x * w, 2, return_indices=True), 2),
        (1, 1, 1, 4),
    ),
}
SPECS = {
    "batch": P(("a", "b")),
    "batch on half of the mesh": P("a"),
    "channels": P(None, None, None, "b"),
    "rows and batch": P("a", "b"),
}


def mesh_of(kind, shape=(2, 2)):
    return jax.make_mesh(
        shape, ("a", "b")[: len(shape)], (kind,) * len(shape), devices=jax.devices("cpu")
    )


def step_of(function):
    def step(x, w):
        y, pullback = jax.vjp(function, x, w)
        return y, *pullback(jnp.cos(y))

    return jax.jit(step)


@functools.cache
def on_one_device(op):
    rng = np.random.default_rng(0)
    x, w = normal(rng, 4, 8, 6, 4), 0.3 * normal(rng, *OPS[op][1])
    return x, w, jax.device_get(step_of(OPS[op][0])(x, w))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("op", OPS)
def test_sharded_input(op, spec, kind):
    x, w, expected = on_one_device(op)
    with jax.set_mesh(mesh_of(kind)):
        x = jax.device_put(x, SPECS[spec])
        compiled = step_of(OPS[op][0]).lower(x, w).compile()
        actual = compiled(x, w)
    jax.tree.map(oracle.assert_close, actual, expected)
    if spec.startswith("batch"):
        assert "all-gather" not in compiled.as_text()
        assert actual[0].sharding.is_equivalent_to(x.sharding, 4)


@pytest.mark.parametrize("mode", ["automatic", "explicit", "in_shardings"])
@pytest.mark.parametrize("op", OPS)
def test_each_shard_of_a_batch_runs_the_kernels(op, mode):
    x, w, expected = on_one_device(op)
    mesh = mesh_of(AxisType.Explicit if mode == "explicit" else AxisType.Auto, (4,))
    split, step = NamedSharding(mesh, P("a")), step_of(OPS[op][0])
    if mode == "in_shardings":
        step = jax.jit(step, in_shardings=(split, None))
    else:
        x = jax.device_put(x, split)
    compiled = step.lower(x, w).compile()
    jax.tree.map(oracle.assert_close, compiled(x, w), expected)
    assert 'custom_call_target="jops_' in compiled.as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_mesh_of_data_by_model(rng, kind):
    x, w, bias = normal(rng, 4, 8, 6, 4), normal(rng, 3, 3, 4, 8), normal(rng, 8)
    options = {"strides": (1, 1), "padding": [(1, 1)] * 2, "dilation": (1, 1)}
    specs = (P("a"), P(None, None, None, "b"), P("b"))
    placed = jax.device_put((x, w, bias), tuple(NamedSharding(mesh_of(kind), s) for s in specs))

    @jax.jit
    def step(*arrays):
        y, pullback = jax.vjp(functools.partial(jops.conv, **options), *arrays)
        return y, *pullback(y)

    compiled, y = step.lower(*placed).compile(), oracle.conv(x, w, **options) + bias
    expected = (y, *oracle.conv_grads(x, w, y, **options), y.sum((0, 1, 2)))
    jax.tree.map(oracle.assert_close, compiled(*placed), expected)
    assert "all-gather" not in compiled.as_text()
    assert ('target="jops_' in compiled.as_text()) == (kind == AxisType.Explicit)


@pytest.mark.parametrize("op", OPS)
def test_shard_map(op):
    x, w, expected = on_one_device(op)
    mapped = jax.shard_map(
        OPS[op][0], mesh=mesh_of(AxisType.Auto), in_specs=(P("a"), P()), out_specs=P("a")
    )
    jax.tree.map(oracle.assert_close, step_of(mapped)(x, w), expected)


def test_shard_map_over_channels_and_rows(rng):
    x, w = normal(rng, 2, 8, 6, 4), normal(rng, 2, 2, 4, 6)

    @jax.shard_map(
        mesh=mesh_of(AxisType.Auto),
        in_specs=(P(None, "a", None, "b"), P(None, None, "b")),
        out_specs=P(None, "a"),
    )
    def mapped(x, w):
        return jax.lax.psum(jops.conv(x, w, strides=2), "b")

    options = {"strides": (2, 2), "padding": [(0, 0)] * 2, "dilation": (1, 1)}
    y = oracle.conv(x, w, **options)
    jax.tree.map(
        oracle.assert_close,
        step_of(mapped)(x, w),
        (y, *oracle.conv_grads(x, w, np.cos(y), **options)),
    )


def test_explicit_result_sharding():
    x, w, (expected, *_) = on_one_device("conv")
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        x, wide = jax.device_put(x, P("a")), jax.device_put(w, P(None, None, None, "b"))
        assert jax.typeof(jops.conv(x, wide)).sharding.spec == P("a", None, None, "b")
        x, deep = (
            jax.device_put(x, P(None, None, None, "a")),
            jax.device_put(w, P(None, None, "a")),
        )
        y = jops.conv(x, deep, padding="SAME", out_sharding=P("b", "a"))
        assert jax.typeof(y).sharding.spec == P("b", "a", None, None)
    oracle.assert_close(y, expected)


def test_explicit_sharding_with_no_mesh_in_context():
    x, w, (expected, *_) = on_one_device("conv")
    x = jax.device_put(x, NamedSharding(mesh_of(AxisType.Explicit), P("a")))
    oracle.assert_close(OPS["conv"][0](x, w), expected)


@pytest.mark.parametrize("kernel", [P(), P(None, None, None, "b")], ids=str)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_per_example_gradients(kind, kernel):
    x, w, (*_, dw) = on_one_device("conv")
    grad = jax.vmap(lambda x, w: step_of(OPS["conv"][0])(x, w)[2], (0, None))
    with jax.set_mesh(mesh_of(kind)):
        operands = jax.device_put(x, P("a")), jax.device_put(w, kernel)
        compiled = jax.jit(grad).lower(*operands).compile()
        each = compiled(*operands)
    assert "all-gather" not in compiled.as_text()
    oracle.assert_close(np.sum(each, 0), dw)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
class TestFaultsOfStockXla:
    def test_grouped_gradient_with_an_unused_mesh_axis(self, kind):
        grad = jax.jit(jax.grad(lambda w, x: jops.conv(x, w, groups=2).sum()))
        with jax.set_mesh(mesh_of(kind)):
            assert flat(
                grad(jnp.ones((1, 1, 2)), jax.device_put(np.ones((2, 1, 2), "f"), P("a")))
            ) == [2, 2]

    def test_grouped_with_sharded_channels(self, kind):
        with jax.set_mesh(mesh_of(kind)):
            x = jax.device_put(np.ones((2, 2, 2), "f"), P(None, None, "b"))
            assert flat(jops.conv(x, jnp.ones((1, 1, 2)), groups=2)) == [1] * 8

    @pytest.mark.parametrize("name", ["gathered", "reduce_window"])
    def test_max_pool_gradient_across_shards(self, kind, name):
        grad = jax.jit(
            jax.grad(lambda x: jops.max_pool(x, (2,), strides=1, implementation=name).sum())
        )
        with jax.set_mesh(mesh_of(kind)):
            assert flat(grad(jax.device_put(row([0, 1, 2, 3]), P(None, "a")))) == [0, 1, 1, 1]

    @pytest.mark.parametrize("name", [None, *(lowering.name for lowering in select.PORTABLE)])
    def test_dilating_and_cropping_a_sharded_axis(self, kind, name):
        with jax.set_mesh(mesh_of(kind)):
            x = jax.device_put(row([1, 2]), P(None, "a"))
            y = jops.conv_transpose(
                x, taps([1]), strides=2, padding=[(1, 0)], implementation=name
            )
            oracle.assert_close(flat(y), [0, 2])
            y = jops.conv_general_dilated(
                x, taps([1]), (3,), [(2, 0)], (3,), None, ("NWC", "WIO", "NWC")
            )
            assert flat(y) == [0, 0]

    def test_windows_across_four_shards(self, kind):
        with jax.set_mesh(mesh_of(kind, (4,))):
            x = jax.device_put(row(range(1, 9)), P(None, "a"))
            assert flat(jops.conv(x, taps([1, 1, 1]), padding="SAME")) == [
                3,
                6,
                9,
                12,
                15,
                18,
                21,
                15,
            ]
            assert flat(jops.max_pool(x, (2,))) == [2, 4, 6, 8]


TRAINER = """
import sys
import jax, jax.numpy as jnp, numpy as np
port, count, rank, path = *map(int, sys.argv[1:4]), sys.argv[4]
jax.config.update("jax_platforms", "cpu")
if count > 1:
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, count, rank, coordinator_bind_address=address,
        cluster_detection_method="deactivate"
    )
import jops
from jops.lowerings.conv import select
rng = np.random.default_rng(0)
x = rng.standard_normal((4, 8, 8, 4), np.float32)
weights = [0.3 * rng.standard_normal(s, np.float32) for s in [(3, 3, 4, 4), (3, 3, 4, 1)]]
mesh = jax.sharding.Mesh(jax.devices()[:count], "data")
x = jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, jax.P("data")), x.__getitem__)

def loss(weights, x):
    y = jops.max_pool(jops.depthwise_conv(jops.conv(x, weights[0]), weights[1]), 2)
    return jnp.mean(y * y)

@jax.jit
def step(weights, x):
    return jax.tree.map(lambda w, g: w - 0.05 * g, weights, jax.grad(loss)(weights, x))

for _ in range(3):
    weights = step(weights, x)
np.savez(path, *(w.addressable_data(0) for w in weights))
"""


def test_two_processes_train_as_one(tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    runs = [(1, 0), (2, 0), (2, 1)]
    paths = [tmp_path / f"{count}-{rank}.npz" for count, rank in runs]
    processes = [
        subprocess.Popen([sys.executable, "-c", TRAINER, *map(str, (port, *run, path))])
        for run, path in zip(runs, paths, strict=True)
    ]
    try:
        assert [process.wait(120) for process in processes] == [0, 0, 0]
    finally:
        for process in processes:
            process.kill()
    alone, *together = (list(np.load(path).values()) for path in paths)
    for weights in together:
        jax.tree.map(oracle.assert_close, weights, alone)

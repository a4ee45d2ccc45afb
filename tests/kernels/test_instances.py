"""Fixed weights live outside XLA's program, for exactly as long as something may read them."""

import gc
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from jops.codegen import compiler
from tests import oracle
from tests.kernels.test_runtime import SAME, python
from tests.samples import normal

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="Kernels run on CPUs.")


def forget_programs():
    jax.clear_caches()
    gc.collect()


def test_a_program_holds_no_fixed_weights(rng):
    x, w = normal(rng, 1, 12, 12, 64), normal(rng, 3, 3, 64, 64)
    assert len(jax.jit(lambda x: jops.conv(x, w)).lower(x).as_text()) < w.size // 4


def test_layers_that_differ_only_in_their_weights_stay_apart(rng):
    x, kernels = normal(rng, 1, 12, 12, 32), list(normal(rng, 3, 3, 3, 32, 32))
    kernels.append(kernels[0].copy())
    results = jax.jit(lambda x: [jops.conv(x, w, **SAME) for w in kernels])(x)
    for y, w in zip(results, kernels, strict=True):
        oracle.assert_close(y, oracle.conv(x, w, **SAME))


@pytest.mark.parametrize("name", ["direct", "winograd"])
def test_a_lowering_keeps_the_weights_that_it_was_made_with(rng, name):
    # Cells of such different sizes make Winograd read the weights as they were given.
    x = normal(rng, 1, 12, 12, 32) * 10.0 ** rng.integers(-6, 6, (12, 12, 1)).astype("f")
    w = normal(rng, 3, 3, 32, 40)
    expected = oracle.conv(x, w, **SAME)
    lowered = jax.jit(lambda x: jops.conv(x, w, **SAME, implementation=name)).lower(x)
    w[:] = 0
    forget_programs()
    oracle.assert_close(lowered.compile()(x), expected)


def test_a_run_outlives_its_program():
    """The weights are large enough to be unmapped when they are freed."""

    def layers(x):
        w = np.full((1, 4096, 4096), 1 / 4096, "f")
        return jax.lax.fori_loop(0, 60, lambda _, x: jops.conv(x, w), x)

    y = jax.jit(layers)(jnp.ones((1, 64, 4096)))
    forget_programs()
    np.testing.assert_array_equal(y, 1)


FREED = """
import gc, jax, numpy as np, jops
def resident_after(count):
    for i in range(count):
        w = np.full((1, 4096, 4096), count + i, "f")
        layer = lambda x: jops.conv(x, w)
        lowered = jax.jit(jops.freeze(layer) if i % 3 else layer).lower(x)
        if i % 2:
            assert lowered.compile()(x)[0, 0, 0] == 4096 * (count + i)
        gc.collect()
    return int(open("/proc/self/statm").read().split()[1]) * 4096
x = np.ones((1, 2, 4096), "f")
print((-resident_after(2) + resident_after(12)) / 2**26)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's count of pages.")
def test_weights_are_freed_with_their_program():
    assert float(python(FREED).stdout) < 2


PARTITIONED = """
import gc, jax, numpy as np, jops
jax.config.update("jax_num_cpu_devices", 2)
from jax.experimental.custom_partitioning import custom_partitioning
from jops.codegen import loading
# A thread that is still packing would keep the weights by luck.
loading._in_background = lambda function, *arguments: function(*arguments)
w = np.ones((1, 64, 128), "f")
def on_shard(x):
    return jops.conv(x, w * 2)
layer = custom_partitioning(lambda x: jops.conv(x, jax.numpy.full(w.shape, 2.0)))
def partition(mesh, arguments, result):
    return mesh, on_shard, result.sharding, (arguments[0].sharding,)
layer.def_partition(partition, sharding_rule="n w i -> n w o")
mesh = jax.sharding.Mesh(jax.devices(), "n")
x = jax.device_put(np.ones((4, 5, 64), "f"), jax.NamedSharding(mesh, jax.P("n")))
gc.set_threshold(1, 1, 1)
print(jax.jit(layer)(x).mean())
"""


def test_fixed_weights_in_a_custom_partitioning():
    assert float(python(PARTITIONED).stdout) == 128


def test_a_kernel_that_fails_to_compile_is_an_error(rng, monkeypatch):
    def refuse(*_):
        raise RuntimeError("LLVM has refused.")

    causes = []
    monkeypatch.setattr(compiler, "load_kernels", refuse)
    monkeypatch.setattr(threading, "excepthook", causes.append)
    with pytest.raises(jax.errors.JaxRuntimeError, match="could not be compiled"):
        jops.conv(normal(rng, 1, 1013, 3), normal(rng, 2, 3, 59))
    for thread in threading.enumerate():
        if thread.name == "jops":
            thread.join()
    assert "LLVM has refused." in [str(each.exc_value) for each in causes]


INTERRUPTED = """
import os, signal, time, jax, numpy as np, jops
from jops.codegen import compiler
load = compiler.load_kernels
def interrupting(*arguments):
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGINT)
    return load(*arguments)
compiler.load_kernels = interrupting
signal.signal(signal.SIGINT, signal.default_int_handler)
w = np.ones((3, 64, 64), "f")
layer = jax.jit(lambda x: jops.conv(x, w))
try:
    layer(np.ones((1, 9, 64), "f"))
    time.sleep(5)
except KeyboardInterrupt:
    print(np.asarray(layer(np.ones((1, 9, 64), "f"))).mean())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It sends itself a signal.")
def test_an_interrupted_compilation_can_be_repeated():
    assert float(python(INTERRUPTED).stdout) == 3 * 64

"""Kernels among threads, caches, other processors and large arrays."""

import concurrent.futures
import ctypes
import dataclasses
import functools
import os
import pathlib
import re
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest

import jops
from jops.codegen import compiler, ffi, machine, runtime
from jops.codegen.storage import BFLOAT, UINT8
from jops.codegen.values import HALF, INT8, INT32
from jops.kernels import chain, channelwise, deform, direct, sampling, transposition, winograd
from jops.kernels.epilogue import Signature
from jops.kernels.pools import gather, scatter, separable
from jops.kernels.walk import Walk
from jops.shapes.formula import Tape
from jops.shapes.geometry import PoolGeometry
from jops.shapes.window import Window
from tests import oracle
from tests.kernels import cases
from tests.samples import normal, value_and_grads

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="Kernels run on CPUs.")
ROOT = str(pathlib.Path(__file__).parents[2])
SAME = {"strides": (1, 1), "padding": [(1, 1)] * 2, "dilation": (1, 1)}


def python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert run.returncode == 0, run.stderr
    return run


@pytest.mark.parametrize("workers", [1, 3, 8, 64])
@pytest.mark.parametrize(
    ("name", "groups"), [("direct", 1), ("winograd", 1), ("channelwise", 48)]
)
def test_results_repeat_among_python_threads(rng, name, groups, workers):
    x, w, dy = (
        normal(rng, 6, 40, 40, 48),
        normal(rng, 3, 3, 48 // groups, 48),
        normal(rng, 6, 40, 40, 48),
    )
    conv = functools.partial(jops.conv, **SAME, groups=groups, implementation=name)
    jax.clear_caches()
    with machine.writing_for(dataclasses.replace(machine.host(), workers=workers)):
        step = (
            jax.jit(lambda x, w, dy: value_and_grads(conv, (x, w), dy))
            .lower(x, w, dy)
            .compile()
        )
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        first, *others = pool.map(lambda _: jax.device_get(step(x, w, dy)), range(30))
    options = SAME | {"groups": groups}
    jax.tree.map(
        oracle.assert_close,
        first,
        (oracle.conv(x, w, **options), *oracle.conv_grads(x, w, dy, **options)),
    )
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, other, first)


def test_threads_may_write_kernels_at_once(rng):
    x = normal(rng, 1, 9, 9, 5)
    kernels = [normal(rng, 3, 3, 5, 17 + i // 2) for i in range(8)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for y, w in zip(
            pool.map(functools.partial(jops.conv, x, **SAME), kernels), kernels, strict=True
        ):
            oracle.assert_close(y, oracle.conv(x, w, **SAME))


MANY_THREADS = """
import jax, numpy as np, jops
# XLA's pool has at least a thread for each device.
jax.config.update("jax_num_cpu_devices", 64)
from jops.codegen import machine
import dataclasses
x, w = np.ones((16, 48, 48, 32), "f"), np.ones((3, 3, 32, 32), "f")
with machine.writing_for(dataclasses.replace(machine.host(), workers=64)):
    step = jax.jit(jax.grad(lambda w: jops.conv(x, w).sum()))
    assert all((np.asarray(step(w)) == 16 * 46 * 46).all() for _ in range(50))
"""


def test_more_threads_than_cores():
    python(MANY_THREADS)


CROWDED = """
import dataclasses, os, time, jax, numpy as np, jops
jax.config.update("jax_num_cpu_devices", 8)
from jops.codegen import machine
x, w = np.ones((16, 24, 24, 32), "f"), np.ones((3, 3, 32, 32), "f")
with machine.writing_for(dataclasses.replace(machine.host(), workers=8)):
    assert all((np.asarray(jops.conv(x, w)) == 9 * 32).all() for _ in range(300))
time.sleep(0.2)
print({len(os.sched_getaffinity(int(each))) for each in os.listdir("/proc/self/task")})
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Threads change cores only on Linux.")
def test_threads_that_change_cores_may_still_run_on_all():
    assert python(CROWDED).stdout.strip() == str({len(os.sched_getaffinity(0))})


FRAGMENTED = """
import ctypes, mmap, numpy as np, jops
from jops.kernels import direct
from jops.kernels.epilogue import Signature
from jops.kernels.walk import Walk
from jops.shapes.window import Window
from tests.kernels.cases import geometry_of

x, w = np.ones((2, 9, 9, 4), "f"), np.ones((3, 3, 4, 21), "f")
jops.conv(x, w).block_until_ready()
g = geometry_of(2, (9, 9), (Window(3, 1, 1, 1, 1),) * 2, 1, 4, 21)
program = direct.write_across(Walk(g), Signature())

libc = ctypes.CDLL(None)
libc.mmap.restype, libc.mmap.argtypes = ctypes.c_ssize_t, [ctypes.c_ssize_t] * 6
libc.munmap.argtypes = [ctypes.c_ssize_t] * 2
reserve = lambda size: libc.mmap(0, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
# Fills every gap above a large block, and frees single pages of the block, 4 GB apart.
block = reserve(16 << 32)
for bits in range(30, 11, -1):
    while block > 0 and reserve(1 << bits) > block:
        pass
for i in range(1, 16):
    libc.munmap(block + (i << 32), mmap.PAGESIZE)
print(program.load()(x, w)[0].sum())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It knows how Linux places mappings.")
def test_a_kernel_loads_into_a_fragmented_address_space():
    # Along each axis, the nine windows hold 25 cells in all.
    assert float(python(FRAGMENTED, PYTHONPATH=ROOT).stdout) == 2 * 25 * 25 * 4 * 21


CACHED = """
import sys, jax, numpy as np, jops
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append("cache_hits" in event))
x, w = np.ones((2, 9, 9, 4), "f"), np.ones((3, 3, 4, 20), "f")
fixed = np.full((1, 1, 20, 256), float(sys.argv[2]), "f")
step = jax.jit(lambda x, w: jops.conv(jops.max_pool(jops.conv(x, w), 2), fixed).sum())
print(float(step(x, w)), any(hits))
"""


def test_a_warm_compilation_cache_in_a_new_process(tmp_path):
    outputs = [python(CACHED, tmp_path, weight).stdout.split() for weight in (1, 1, 2)]
    once, twice = (f"{2 * 3 * 3 * 20 * 36 * 256 * weight}.0" for weight in (1, 2))
    assert outputs == [[once, "False"], [once, "True"], [twice, "False"]]


def test_arrays_past_two_gigabytes():
    @jax.jit
    def last_rows(ramp):
        x = jnp.broadcast_to(ramp[:, None, None, None], (130, 256, 256, 64))
        w, thin = jnp.ones((1, 1, 64, 16)), jnp.ones((3, 3, 64, 1))
        dw = jax.grad(lambda w: jops.conv(x, w, strides=8)[-1].sum())(w)
        results = (
            jops.conv(x, w, strides=2),
            jops.depthwise_conv(x, thin),
            jops.max_pool(x, 2),
        )
        return *(y[-1, -1, -1, -1] for y in results), dw[0, 0, 0, 0]

    assert list(map(float, last_rows(jnp.arange(130.0)))) == [
        129 * 64,
        129 * 9,
        129,
        129 * 32 * 32,
    ]


MANY_SHAPES = """
import resource, sys
from jops.codegen.loading import Code
from jops.kernels import direct
from jops.kernels.epilogue import Signature
from jops.kernels.walk import Walk
from jops.shapes.window import Window
from tests.kernels.cases import geometry_of

def peak_after(sizes):
    for n in sizes:
        g = geometry_of(2, (n, 20), (Window(3, 1, 1, 1, 1),) * 2, 1, 40, 72)
        program = direct.write_across(Walk(g), Signature(has_bias=True))
        Code.of(program.name, program.text).program.result()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

print(-peak_after(range(10, 20)) + peak_after(range(20, 120)))
"""


def test_kernels_keep_little_memory():
    pytest.importorskip("resource")
    # The three passes of a thousand shapes would keep thirty times as much as these hundred.
    assert 30 * int(python(MANY_SHAPES, PYTHONPATH=ROOT).stdout) < 200e6


ARM = machine.Machine(
    triple="aarch64-unknown-linux-gnu",
    cpu="neoverse-n1",
    features="",
    lanes=4,
    registers=32,
    workers=8,
)
AVX2 = machine.Machine(
    triple="x86_64-unknown-linux-gnu",
    cpu="haswell",
    features="",
    lanes=8,
    registers=16,
    workers=8,
)


def every_step():
    tape, y = Tape(1), 0
    for op in ("exp", "expm1", "logistic", "tanh", "erf", "erfc", "round", "relu6"):
        y = tape("max", tape(op, y), 0)
    return tape.formula(y, y, y)


@pytest.mark.parametrize(
    ("target", "features", "instruction"),
    [(ARM, "+i8mm", "usdot"), (AVX2, "+avxvnni", "vpdpbusd")],
    ids=["arm", "avx2"],
)
def test_bytes_use_the_dot_instructions_of_other_processors(target, features, instruction):
    target = dataclasses.replace(target, features=features)
    signature = Signature(UINT8, INT8, INT8, results=(INT32,))
    for algorithm, sizes in ((direct, (1, 8, 50)), (channelwise, (50, 1, 1))):
        with machine.writing_for(target):
            walk = Walk(cases.geometry_of(1, (20,), (Window(3),), *sizes))
            program = algorithm.write_across(walk, signature)
        assert instruction in compiler.compiled(program.text, target, assembly=True)


def test_bytes_are_multiplied_as_int16_where_x86_has_no_dot_instruction():
    with machine.writing_for(AVX2):
        walk = Walk(cases.geometry_of(1, (20,), (Window(3),), 1, 8, 50))
        program = direct.write_across(walk, Signature(UINT8, INT8, INT8, results=(INT32,)))
    assert "vpmaddwd" in compiler.compiled(program.text, AVX2, assembly=True)


@pytest.mark.parametrize(
    ("target", "instruction"), [(ARM, "fmla"), (AVX2, "vfmadd")], ids=["arm", "avx2"]
)
def test_every_kernel_compiles_for_other_processors(target, instruction):
    sliding = (Window(3, 1, 1, 1, 1),) * 2
    dense, thin = (
        cases.geometry_of(2, (20, 21), sliding, *sizes) for sizes in ((1, 33, 50), (35, 1, 1))
    )
    pool = PoolGeometry(op="pool", layout=None, sizes=(20, 21), windows=sliding)
    biased = Signature(has_bias=True)
    with machine.writing_for(target):
        programs = [
            direct.write_kernel_grad(Walk(dense), biased),
            channelwise.write_kernel_grad(Walk(thin), biased),
        ]
        programs.append(winograd.write_kernel_grad(winograd.cheapest(Walk(dense)), biased))
        for transposed in (False, True):
            programs.append(direct.write_across(Walk(dense, transposed), biased))
            programs.append(channelwise.write_across(Walk(thin, transposed), biased))
            programs.append(
                winograd.write_across(winograd.cheapest(Walk(dense, transposed)), biased)
            )
        others = [
            separable.write(name, pool, 2, 7).text
            for name in ("sum", "transposed_sum", "max", "argmax")
        ]
        others += [each.write(pool, 2, 7).text for each in (gather, scatter)]
        others.append(str(runtime.write(target)))
        others.append(transposition.write(2, 37, 21, HALF).text)
        programs.append(deform.write(dense, 3, 1, True))
        programs += [
            sampling.write(sampling.Sampling((9, 20, n), (30, 4), True, BFLOAT))
            for n in (1, 33)
        ]
        narrow = [((100, 37), each) for each in (HALF, BFLOAT, UINT8)]
        programs.append(chain.write(chain.Chain(every_step(), (100, 37), narrow[:1], narrow)))
    for program in programs:
        assembly = compiler.compiled(program.text, target, assembly=True)
        assert instruction in assembly
        assert not re.search(r"\t(bl|callq?)\s+(?!.*apart)", assembly)
    for text in others:
        assert "ret" in compiler.compiled(text, target, assembly=True)


def test_the_structures_are_those_of_the_header(tmp_path):
    if not shutil.which("c++"):
        pytest.skip("It needs a C++ compiler.")
    facts = [
        f"XLA_FFI_API_MAJOR == {ffi.VERSION[0]} && XLA_FFI_API_MINOR >= {ffi.VERSION[1]}",
        f"XLA_FFI_Extension_Metadata == {ffi.METADATA_EXTENSION}",
        f"XLA_FFI_ExecutionStage_INSTANTIATE == {ffi.INSTANTIATE}",
        f"XLA_FFI_Error_Code_INTERNAL == {ffi.ERROR_INTERNAL}",
    ]
    for name, kind in vars(ffi).items():
        if isinstance(kind, type) and issubclass(kind, ctypes.Structure):
            # The header's name for this one has changed, but it starts the next.
            c_name = (
                "decltype(XLA_FFI_Metadata_Extension::extension_base)"
                if name == "Extension"
                else f"XLA_FFI_{name}"
            )
            fields = (field for field, _ in kind._fields_ if not field.startswith("unused"))
            facts += [f"offsetof({c_name}, {f}) == {getattr(kind, f).offset}" for f in fields]
    lines = ['#include "xla/ffi/api/c_api.h"', *(f"static_assert({fact});" for fact in facts)]
    (tmp_path / "check.cc").write_text("\n".join(lines))
    include = pathlib.Path(jaxlib.__file__).with_name("include")
    command = [
        "c++",
        "-std=c++17",
        "-fsyntax-only",
        "-fpermissive",
        f"-I{include}",
        tmp_path / "check.cc",
    ]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert len(lines) > 50

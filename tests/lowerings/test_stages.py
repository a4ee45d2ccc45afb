"""What the lowerings ask of XLA's CPU compiler."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jops.lowerings.loops import vectorized
from jops.lowerings.stages import staged


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_only_a_cpu_gets_the_idle_loop(platform):
    traced = jax.jit(lambda y: vectorized(y, 2)).trace(jnp.ones((20_000, 8)))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.reduce" in text) == (platform == "cpu")


def test_the_idle_loop_joins_the_loop_of_its_stage():
    def doubled(x):
        return staged(lambda: vectorized(2 * x, 2))

    text = jax.jit(doubled).lower(jnp.ones((20_000, 8))).compile().as_text()
    assert " reduce(" in text
    assert text.count(" fusion(") == 1


def test_nothing_is_fused_across_a_stage():
    def two_steps(x):
        y = jnp.sin(x)
        return staged(lambda: y[1:] + y[:-1]) * 3

    assert jax.jit(two_steps).lower(jnp.ones(5000)).compile().as_text().count(" fusion(") == 3


@pytest.mark.parametrize("rows", [2, 20_000])
def test_a_stage_in_a_loop_with_a_tiny_state(rows):
    # XLA compiles a loop that it deems small as one kernel, by another emitter.
    def step(x, total):
        return total + staged(lambda: vectorized(total * x, 2))[0, 0]

    run = jax.jit(lambda x: lax.fori_loop(0, 3, lambda _, total: step(x, total), 1.0))
    assert run(jnp.ones((rows, 8))) == 8


def test_a_stage_is_exported_for_every_platform():
    doubled = jax.jit(lambda x: staged(lambda: vectorized(2 * x, 2)))
    x = np.arange(160_000, dtype=np.float32).reshape(-1, 8)
    exported = jax.export.export(doubled, platforms=["cpu", "cuda", "tpu"])(x)
    assert "custom_call" not in exported.mlir_module()
    np.testing.assert_array_equal(exported.call(x), 2 * x)

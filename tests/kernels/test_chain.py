"""Formulas in kernels, against NumPy and SciPy in float64, with each access checked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jops.lowerings import chain
from jops.lowerings.target import Target
from jops.shapes.formula import IDENTITY, Tape
from tests import oracle
from tests.kernels import cases
from tests.samples import normal

FUNCTIONS = {  # the function, and its largest relative error
    "exp": (np.exp, 3e-7),
    "expm1": (np.expm1, 5e-7),
    "logistic": (scipy.special.expit, 4e-7),
    "tanh": (np.tanh, 5e-7),
    "erf": (scipy.special.erf, 4e-7),
    # The square of a large operand is rounded before its exponential is taken.
    "erfc": (scipy.special.erfc, 1e-5),
    "round": (np.rint, 0),
    "relu": (lambda x: np.maximum(x, 0), 0),
    "relu6": (lambda x: np.clip(x, 0, 6), 0),
}
FLOAT32 = np.dtype(np.float32)


def run(rng, formula, grid, results, *operands):
    step = jax.jit(lambda *arrays: chain.run(formula, grid, results, Target("cpu"), arrays))
    with cases.checked(rng):
        compiled = step.lower(*operands).compile()
    assert "jops_chain" in compiled.as_text()
    return compiled(*operands)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(rng, name):
    x = normal(rng, 4000, 16) * 10 ** rng.uniform(-6, 2, (4000, 1)).astype("f")
    x[0, :10] = [0, -0.0, np.inf, -np.inf, np.nan, 88, 89.5, -200, 0.5, 2.5]
    (function, tolerance), tape = FUNCTIONS[name], Tape(1)
    (y,) = run(rng, tape.formula(tape(name, 0)), x.shape, [(x.shape, FLOAT32)], x)
    with np.errstate(over="ignore"):
        expected = function(x.astype(float))
        expected[expected > np.finfo("f").max] = np.inf
    np.testing.assert_allclose(y, expected, rtol=tolerance, atol=2e-38)


@pytest.mark.parametrize("name", ["max", "min"])
def test_a_nan_wins_from_either_side(rng, name):
    a, b = rng.choice([-1, 2, np.nan], (2, 300, 16)).astype("f")
    tape, results = Tape(2), [(a.shape, FLOAT32)] * 3
    formula = tape.formula(tape(name, 0, 1), tape(name, 0, 1.0), tape(name, 1.0, 1))
    extreme = getattr(np, f"{name}imum")
    expected = [extreme(a, b), extreme(a, 1), extreme(1, b)]
    np.testing.assert_array_equal(run(rng, formula, a.shape, results, a, b), expected)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_narrow_floats_round_to_even(rng, dtype):
    bits = rng.integers(2**32, size=(2000, 16), dtype=np.uint32)
    bits[::2] &= 0xFFFF8000 if dtype == jnp.bfloat16 else 0xFFFFF000
    x = bits.view("f")
    (y,) = run(rng, IDENTITY, x.shape, [(x.shape, np.dtype(dtype))], x)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(np.asarray(y, "f"), x.astype(dtype).astype("f"))


@pytest.mark.parametrize("sample", range(30))
def test_any_operand_repeats_and_any_result_is_summed(rng, sample):
    grid = (
        *rng.integers(1, 9, rng.integers(0, 3)).tolist(),
        0,
        cases.pick(rng, 8, 19, 64, 200),
    )
    grid = (*grid[:-2], 4096 // grid[-1] + int(rng.integers(1, 700)), grid[-1])

    def some_axes():
        return tuple(n if rng.random() < 0.5 else 1 for n in grid)

    dtype = cases.pick(rng, np.float32, jnp.bfloat16, np.float16, np.uint8)
    operands = (
        normal(rng, *grid, dtype=dtype),
        normal(rng, *some_axes()),
        normal(rng, *some_axes()),
    )
    tape, shapes = Tape(3), [grid, some_axes(), some_axes()]
    y = tape("abs", tape("add", tape("mul", 0, 1), 2))
    actual = run(rng, tape.formula(y, y, y), grid, [(s, FLOAT32) for s in shapes], *operands)
    x, scale, shift = map(oracle.wide, operands)
    for result, shape in zip(actual, shapes, strict=True):
        axes = tuple(axis for axis, n in enumerate(shape) if n == 1)
        oracle.assert_close(result, abs(x * scale + shift).sum(axes, keepdims=True))

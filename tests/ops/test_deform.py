"""Deformable convolution, against the oracle and against PyTorch's `grid_sample`."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from tests import oracle
from tests.samples import flat, geometry, normal, row, taps, value_and_grads


def operands(rng, rank, offset_groups, groups, channels):
    sizes, window, options = geometry(rng, rank)
    x, w = normal(rng, 2, *sizes, channels), normal(rng, *window, channels // groups, 4)
    options["groups"] = groups
    grid, count = oracle.conv(x, w, **options).shape[:-1], offset_groups * math.prod(window)
    return (
        x,
        w,
        2 * normal(rng, *grid, count * rank),
        normal(rng, 4),
        normal(rng, *grid, count),
    ), options


@pytest.mark.parametrize(
    ("rank", "offset_groups", "groups"), [(1, 1, 2), (2, 2, 1), (2, 3, 2), (3, 1, 1)]
)
def test_values(rng, rank, offset_groups, groups):
    (x, w, offsets, bias, mask), options = operands(rng, rank, offset_groups, groups, 18)
    expected = oracle.deform_conv(x, w, offsets, mask, **options) + bias
    oracle.assert_close(jops.deform_conv(x, w, offsets, bias, mask, **options), expected)


def test_gradients_of_every_array(rng):
    torch = pytest.importorskip("torch")
    shapes = ((2, 6, 7, 8), (5, 6, 3, 3), (2, 18, 7, 8), (5,), (2, 9, 7, 8))
    arrays, dy = [normal(rng, *shape) for shape in shapes], normal(rng, 2, 5, 7, 8)
    x, w, offsets, bias, mask = tensors = [
        torch.tensor(a, dtype=float, requires_grad=True) for a in arrays
    ]
    y = bias[:, None, None]
    for tap, (i, j) in enumerate(np.ndindex(3, 3)):
        rows = (torch.arange(7)[:, None] + i - 1 + offsets[:, 2 * tap]) / 3 - 1
        columns = (torch.arange(8) + j - 1 + offsets[:, 2 * tap + 1]) / 3.5 - 1
        read = torch.nn.functional.grid_sample(
            x, torch.stack([columns, rows], -1), align_corners=True
        )
        y = y + torch.einsum("nchw,oc->nohw", read * mask[:, tap, None], w[..., i, j])
    expected = (y.detach(), *torch.autograd.grad(y, tensors, torch.tensor(dy, dtype=float)))
    actual = value_and_grads(
        functools.partial(jops.deform_conv, padding=1, layout="NCHW"), arrays, dy
    )
    for a, e in zip(actual, expected, strict=True):
        oracle.assert_close(a, e.numpy())


def test_wild_offsets_read_nothing():
    run = functools.partial(
        jops.deform_conv, w=taps([1]), offsets=row([3e38, -np.inf, 2**31, np.nan, 0])
    )
    x = row([np.inf, 2, 3, 4, 5])
    np.testing.assert_array_equal(flat(run(x)), [0, 0, 0, np.nan, 5])
    assert flat(jax.grad(lambda x: run(x)[0, :3].sum())(jnp.ones_like(x)))[:3] == [0, 0, 0]


def test_memory_does_not_grow_with_the_taps():
    shapes = ((2, 32, 32, 64), (7, 7, 64, 64), (2, 32, 32, 98))
    specs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    step = jax.grad(lambda *a: (jops.deform_conv(*a, padding=3) ** 2).sum(), (0, 1, 2))
    memory = jax.jit(step).lower(*specs).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 6 * memory.argument_size_in_bytes


def test_errors():
    x, w = np.ones((1, 5, 5, 4), "f"), np.ones((3, 3, 4, 2), "f")
    with pytest.raises(jops.ShapeError, match=r"`offsets` has 9 channels.*needs 18"):
        jops.deform_conv(x, w, np.ones((1, 3, 3, 9), "f"))
    with pytest.raises(jops.ShapeError, match=r"`offsets` has shape.*\(1, 3, 3, 18\)"):
        jops.deform_conv(x, w, np.ones((1, 5, 5, 18), "f"))

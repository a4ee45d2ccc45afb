"""`unfold`, `fold`, `resize` and the shuffles, against the oracle and PyTorch in float64."""

import functools
import math

import jax
import numpy as np
import pytest

import jops
from jops.compat import torch as frontend
from tests import oracle
from tests.samples import flat, geometry, normal, row, value_and_grads

MODES = ("zeros", "reflect", "symmetric", "replicate", "circular")


@pytest.mark.parametrize("sample", range(8))
def test_unfold_is_a_convolution_with_an_identity_and_fold_its_adjoint(rng, sample):
    sizes, window, options = geometry(rng, 1 + sample % 3, crop=sample < 3)
    options["padding_mode"] = "zeros" if sample < 3 else rng.choice(MODES, len(sizes)).tolist()
    channels, taps = (1, 20, 3, 20, 20, 3, 1, 20)[sample], math.prod(window)
    x, w = (
        normal(rng, 5, *sizes, channels),
        np.tile(np.eye(taps).reshape(*window, 1, taps), channels),
    )
    y = oracle.conv(x, w, groups=channels, **options)
    dy = normal(rng, *y.shape)
    dx, _ = oracle.conv_grads(x, w, dy, groups=channels, **options)
    axis, spatial = (1, -1)[sample % 2], "DHW"[-len(sizes) :]
    options["layout"] = f"NC{spatial}" if axis == 1 else f"N{spatial}C"
    x, y, dy, dx = (np.moveaxis(each, -1, axis) for each in (x, y, dy, dx))
    actual = value_and_grads(functools.partial(jops.unfold, window=window, **options), (x,), dy)
    np.testing.assert_array_equal(actual[0], y)
    oracle.assert_close(actual[1], dx)
    oracle.assert_close(jops.fold(dy, sizes, window, **options), dx)


def test_integers_stay_exact():
    patches = jops.unfold(row([100, 101, 102], np.int8), (2,))
    assert (patches.dtype, flat(patches)) == (np.int8, [100, 101, 101, 102])
    assert flat(jops.fold(patches, (3,), (2,))) == [100, 202, 102]
    assert flat(jops.resize(row([2**30 + 1, 3], np.int32), (4,))) == [2**30 + 1] * 2 + [3] * 2


def test_a_nan_stays_in_the_outputs_that_read_it(rng):
    x = normal(rng, 1, 40, 16)
    x[0, 0] = np.nan
    run = functools.partial(jops.resize, output_size=(13,), method="linear", antialias=True)
    assert np.isfinite(run(x)[0, 2:]).all()
    assert np.isfinite(jax.vjp(run, x)[1](x[:, :13])[0][0, 6:]).all()


def test_nearest_with_whole_rows_of_channels(rng):
    x, dy = normal(rng, 2, 4, 6, 20), normal(rng, 2, 8, 3, 20)
    y, dx = value_and_grads(functools.partial(jops.resize, output_size=(8, 3)), (x,), dy)
    np.testing.assert_array_equal(y, x.repeat(2, 1)[:, :, ::2])
    oracle.assert_close(dx[:, :, ::2], dy[:, ::2] + dy[:, 1::2])
    assert not dx[:, :, 1::2].any()


def test_long_sums_do_not_drift():
    x = np.full((1, 200_000, 4), 0.1, "f")
    np.testing.assert_allclose(jops.resize(x, (2,), method="linear", antialias=True), 0.1, 1e-5)
    _, pullback = jax.vjp(lambda x: jops.resize(x, (200_000,)), x[:, :1])
    np.testing.assert_allclose(pullback(x)[0], 20_000, 1e-5)


def against_torch(rng, name, x, *arguments, **options):
    torch = pytest.importorskip("torch")
    # Its nearest cell depends on the precision of the data.
    is_nearest = "nearest" in options.get("mode", "")
    tensor = torch.tensor(
        x, dtype=torch.float32 if is_nearest else torch.float64, requires_grad=True
    )
    y = getattr(torch.nn.functional, name)(tensor, *arguments, **options)
    dy = normal(rng, *y.shape)
    (dx,) = torch.autograd.grad(y, tensor, torch.tensor(dy, dtype=y.dtype))
    actual = value_and_grads(
        lambda x: getattr(frontend, name)(x, *arguments, **options), (x,), dy
    )
    oracle.assert_close(actual[0], y.detach().numpy())
    oracle.assert_close(actual[1], dx.numpy())


@pytest.mark.parametrize("sample", range(4))
@pytest.mark.parametrize(
    "mode", ["nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area"]
)
def test_interpolate(rng, mode, sample):
    rank = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}.get(mode, 1 + sample % 3)
    x, options = normal(rng, 2, 3, *rng.integers(3, 24, rank)), {"mode": mode}
    if sample % 2:
        options["size"] = rng.integers(1, 30, rank).tolist()
    else:
        options["scale_factor"] = rng.choice([0.4, 0.7, 1.0, 1.5, 2.0, 2.3], rank).tolist()
        options["recompute_scale_factor"] = bool(rng.random() < 0.3)
    if "linear" in mode or mode == "bicubic":
        options |= {
            "align_corners": bool(rng.integers(2)),
            "antialias": rank == 2 and sample > 1,
        }
    against_torch(rng, "interpolate", x, **options)


@pytest.mark.parametrize(
    ("name", "shape", "arguments"),
    [
        ("unfold", (2, 3, 9, 8), ((3, 2), (1, 2), (1, 0), (2, 1))),
        ("unfold", (3, 9, 8), (3,)),
        ("fold", (2, 12, 30), ((9, 8), (3, 2), (1, 2), (1, 0), (2, 1))),
        ("fold", (8, 9), (4, 2)),
        ("pixel_shuffle", (2, 2, 18, 4, 5), (3,)),
        ("pixel_unshuffle", (3, 4, 6), (2,)),
        ("pad", (2, 3, 5, 6), ((1, -2, 0, 3, 2, 0), "constant", 1.5)),
        *(
            ("pad", (2, 3, 5, 6), ((1, 2, 3, 0), m))
            for m in ("reflect", "replicate", "circular")
        ),
    ],
)
def test_the_other_functions_of_torch(rng, name, shape, arguments):
    against_torch(rng, name, normal(rng, *shape), *arguments)


def test_shuffles_in_any_rank_and_layout(rng):
    x = normal(rng, 2, 3, 4, 5, 24)
    expected = x.reshape(2, 3, 4, 5, 4, 1, 2, 3).transpose(0, 1, 5, 2, 6, 3, 7, 4)
    y = jops.pixel_shuffle(x, (1, 2, 3))
    np.testing.assert_array_equal(y, expected.reshape(2, 3, 8, 15, 4))
    packed = (jops.convert_layout(each, "NDHWC", "NCDHW2c") for each in (y, x))
    np.testing.assert_array_equal(
        jops.pixel_unshuffle(next(packed), (1, 2, 3), layout="NCDHW2c"), next(packed)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jops.resize(x), "either `output_size` or `scale`"),
        (lambda x: jops.resize(x, 3, align_corners=True), "`align_corners` needs a `method`"),
        (lambda x: jops.resize(x, scale=0.1), "none of the 6 cells of axis H"),
        (lambda x: jops.fold(x, (9, 9), 2), "6 windows along axis H, but `output_size`"),
        (lambda x: jops.pixel_shuffle(x, 3), "4 channels.*9 cells of `factor`"),
        (lambda x: jops.pixel_unshuffle(x, 2), "5 cells along axis W.*multiple of 2"),
    ],
)
def test_errors(call, message):
    with pytest.raises(jops.ShapeError, match=message):
        jax.eval_shape(call, np.ones((1, 6, 5, 4), "f"))

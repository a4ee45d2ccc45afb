"""The PyTorch frontend against PyTorch, on random geometry, gradients included."""

import jax
import numpy as np
import pytest

import jops
from jops.compat import torch as ours
from tests import oracle
from tests.samples import normal, value_and_grads

torch = pytest.importorskip("torch")
theirs = torch.nn.functional

pytestmark = [
    pytest.mark.parametrize("sample", range(3)),
    pytest.mark.parametrize("rank", [1, 2, 3]),
]


def compare(rng, name, arrays, *arguments):
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    y = getattr(theirs, name)(*tensors, *arguments)
    dy = normal(rng, *y.shape)
    expected = (
        y.detach(),
        *torch.autograd.grad(y, tensors, torch.tensor(dy, dtype=torch.float64)),
    )
    actual = value_and_grads(lambda *a: getattr(ours, name)(*a, *arguments), arrays, dy)
    for a, e in zip(actual, expected, strict=True):
        oracle.assert_close(a, e.numpy())


def data(rng, rank, sample, channels=3):
    return normal(rng, *[2][: sample % 2], channels, *rng.integers(7, 10, rank))


def draw(rng, rank, low, high):
    return rng.integers(low, np.add(high, 1), rank).tolist()


def test_conv(rng, rank, sample):
    groups, window = int(rng.choice([1, 2, 4])), draw(rng, rank, 1, 4)
    arrays = data(rng, rank, sample, 4), normal(rng, 8, 4 // groups, *window), normal(rng, 8)
    stride, padding = (
        (1, "same") if sample == 2 else (draw(rng, rank, 1, 3), draw(rng, rank, 0, 3))
    )
    compare(rng, f"conv{rank}d", arrays, stride, padding, draw(rng, rank, 1, 2), groups)


def test_conv_transpose(rng, rank, sample):
    groups, stride, dilation = (
        int(rng.choice([1, 2, 4])),
        draw(rng, rank, 1, 3),
        draw(rng, rank, 1, 2),
    )
    arrays = (
        data(rng, rank, sample, 4),
        normal(rng, 4, 3, *draw(rng, rank, 1, 4)),
        normal(rng, 3 * groups),
    )
    extra = draw(rng, rank, 0, np.maximum(stride, dilation) - 1)
    compare(
        rng,
        f"conv_transpose{rank}d",
        arrays,
        stride,
        draw(rng, rank, 0, 2),
        extra,
        groups,
        dilation,
    )


def window_arguments(rng, rank, sample):
    window = draw(rng, rank, 1, 4)
    return (
        window,
        draw(rng, rank, 1, 3) if sample else window,
        draw(rng, rank, 0, np.array(window) // 2),
    )


def test_max_pool(rng, rank, sample):
    x, name = np.round(data(rng, rank, sample)), f"max_pool{rank}d"
    arguments = (*window_arguments(rng, rank, sample), draw(rng, rank, 1, 2), sample > 0)
    compare(rng, name, [x], *arguments)
    x[x > 1] = np.nan
    expected = getattr(theirs, name)(torch.tensor(x), *arguments, return_indices=True)
    for a, e in zip(getattr(ours, name)(x, *arguments, True), expected, strict=True):
        np.testing.assert_array_equal(a, e.numpy())


def test_avg_pool(rng, rank, sample):
    divisor = [-3] if rank > 1 and sample == 0 else []
    arguments = (*window_arguments(rng, rank, sample), True, sample == 1, *divisor)
    compare(rng, f"avg_pool{rank}d", [data(rng, rank, sample)], *arguments)


def test_lp_pool(rng, rank, sample):
    x, (window, stride, _) = abs(data(rng, rank, sample)), window_arguments(rng, rank, sample)
    window, stride = (each[0] if rank == 1 else each for each in (window, stride))
    compare(rng, f"lp_pool{rank}d", [x], [2, 1.5, np.inf][sample], window, stride, True)


@pytest.mark.parametrize("kind", ["avg", "max"])
def test_adaptive_pool(rng, rank, sample, kind):
    size = [None if rank > 1 and rng.random() < 0.3 else n for n in draw(rng, rank, 1, 11)]
    compare(rng, f"adaptive_{kind}_pool{rank}d", [data(rng, rank, sample)], size)


def test_max_unpool(rng, rank, sample):
    x = torch.tensor(data(rng, rank, sample))
    window, stride, padding = window_arguments(rng, rank, sample)
    y, indices = getattr(theirs, f"max_pool{rank}d")(
        x, window, stride, padding, return_indices=True
    )
    arguments = (window, stride, padding, x.shape if sample == 1 else x.shape[-rank:])
    expected = getattr(theirs, f"max_unpool{rank}d")(y, indices, *arguments)
    actual = getattr(ours, f"max_unpool{rank}d")(y.numpy(), indices.numpy(), *arguments)
    np.testing.assert_array_equal(actual, expected.numpy())


@pytest.mark.parametrize(
    "name", ["xla", "patches", "depthwise", "direct", "channelwise", "fft"]
)
def test_each_lowering(rng, rank, sample, name):
    groups, stride, padding = (
        4 if name == "depthwise" else sample % 2 + 1,
        draw(rng, rank, 1, 2),
        draw(rng, rank, 0, 2),
    )
    arrays = data(rng, rank, 1, 4), normal(rng, 8, 4 // groups, *draw(rng, rank, 2, 4))
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    y = getattr(theirs, f"conv{rank}d")(*tensors, None, stride, padding, 1, groups)
    expected = [t.detach().numpy() for t in (y, *torch.autograd.grad(y, tensors, y))]
    options = {
        "strides": stride,
        "padding": padding,
        "groups": groups,
        "layout": "NC" + "DHW"[-rank:],
    }
    actual = value_and_grads(
        lambda *a: jops.conv(*a, **options, implementation=name), arrays, expected[0]
    )
    jax.tree.map(oracle.assert_close, list(actual), expected)

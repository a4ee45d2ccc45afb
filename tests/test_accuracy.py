"""The documented rules of accuracy, by default and in exports, on layers of real sizes."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jops
from tests import oracle
from tests.samples import normal, value_and_grads


@dataclasses.dataclass(frozen=True)
class Layer:
    shape: tuple
    window: tuple
    outputs: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1

    def options(self, padding="centred"):
        spans = [self.dilation * (k - 1) for k in self.window]
        pairs = {"centred": lambda s: (s // 2, s - s // 2), "causal": lambda s: (s, 0)}
        return {
            "strides": [self.stride] * len(spans),
            "dilation": [self.dilation] * len(spans),
            "padding": [pairs.get(padding, lambda _: (0, 0))(s) for s in spans],
            "groups": self.groups,
        }

    def operands(self, rng, padding="centred"):
        x = normal(rng, *self.shape)
        w = normal(rng, *self.window, self.shape[-1] // self.groups, self.outputs)
        y = jax.eval_shape(functools.partial(jops.conv, **self.options(padding)), x, w)
        return x, w, normal(rng, *y.shape)


LAYERS = {
    "3x3": Layer((2, 30, 33, 64), (3, 3), 48),
    "3x3 deep": Layer((3, 9, 8, 144), (3, 3), 160),
    "5x5": Layer((2, 26, 27, 32), (5, 5), 32),
    "dilated": Layer((2, 29, 26, 32), (3, 3), 32, dilation=2),
    "strided": Layer((2, 34, 32, 32), (4, 4), 48, stride=2),
    "1x1": Layer((2, 30, 31, 40), (1, 1), 72),
    "stem": Layer((2, 65, 64, 3), (7, 7), 32, stride=2),
    "1-D": Layer((2, 1024, 64), (3,), 64),
    "long 1-D": Layer((2, 1500, 16), (129,), 16),
    "3-D": Layer((2, 9, 13, 12, 32), (3, 3, 3), 32),
    "groups": Layer((2, 28, 27, 64), (3, 3), 64, groups=8),
    "narrow groups": Layer((2, 28, 27, 32), (3, 3), 32, groups=16),
    "depthwise": Layer((2, 28, 29, 48), (3, 3), 48, groups=48),
    "blur": Layer((2, 64, 66, 3), (11, 11), 3, groups=3),
    "long depthwise": Layer((2, 3000, 8), (501,), 8, groups=8),
}


@pytest.fixture(params=LAYERS)
def layer(request):
    return LAYERS[request.param]


@pytest.fixture(params=["jit", "export"])
def form(request):
    return request.param


@functools.cache
def step(layer, form, padding="centred", precision=None, dtype=np.float32):
    """Gives the result and both gradients."""

    @jax.jit
    def run(x, w, dy):
        conv = functools.partial(jops.conv, **layer.options(padding), precision=precision)
        return value_and_grads(conv, (x, w), dy)

    specs = [x.astype(dtype) for x in layer.operands(np.random.default_rng(0), padding)]
    compiled = (
        (run if form == "jit" else jax.jit(jax.export.export(run)(*specs).call))
        .lower(*specs)
        .compile()
    )
    return lambda *arrays: [np.asarray(y) for y in compiled(*(a.astype(dtype) for a in arrays))]


def expected(x, w, dy, options):
    with np.errstate(all="ignore"):
        return oracle.conv(x, w, **options), *oracle.conv_grads(x, w, dy, **options)


def uneven(rng, x):
    """Regions of zeros and of very different sizes, and a few outliers."""
    cells = np.indices(x.shape[1:-1]).sum(0) // 11
    regions = rng.choice([0, 1e-6, 1e-2, 1, 1, 30, 1e5], (len(x), cells.max() + 1))[:, cells]
    outliers = np.where(rng.random(x.shape) < 2e-5, 1e9, 1)
    return (x * regions[..., None] * outliers).astype(np.float32)


def test_error_is_local(rng, layer, form):
    x, w, dy = layer.operands(rng)
    x, dy, options = uneven(rng, x), uneven(rng, dy), layer.options()
    bounds = oracle.conv_bounds(x, w, dy, **options)
    results = zip(step(layer, form)(x, w, dy), expected(x, w, dy, options), bounds, strict=True)
    for actual, exact, bound in results:
        assert (abs(actual - exact) <= 1e-5 * bound).all()


@pytest.mark.parametrize("name", ["3x3", "5x5", "1-D"])
def test_error_is_local_where_tiles_are_almost_too_uneven(rng, name):
    layer = LAYERS[name]
    x, w, dy = layer.operands(rng)
    # Alike channels, with weights of a large sum or a few large ones, round worst.
    for ratio, kernel in itertools.product((2, 5, 12, 30, 80), (w**7, w / 2 + 1)):
        x, dy = (
            np.broadcast_to(rng.choice([0.73, -0.73, ratio], (*a.shape[:-1], 1)), a.shape)
            for a in (x, dy)
        )
        check_filtered(layer, x, kernel, dy)


# Their sums are the longest, along one transformed axis and along two.
DEEP = {"1-D": Layer((2, 1536, 128), (3,), 16), "2-D": Layer((4, 36, 36, 128), (3, 3), 16)}


@functools.cache
def filtered(layer):
    """As `step`, by minimal filtering on any processor."""
    conv = functools.partial(jops.conv, **layer.options(), implementation="winograd")
    return jax.jit(lambda x, w, dy: value_and_grads(conv, (x, w), dy))


def check_filtered(layer, *arrays):
    arrays, options = [a.astype(np.float32) for a in arrays], layer.options()
    results = filtered(layer)(*arrays), expected(*arrays, options)
    for actual, exact, bound in zip(
        *results, oracle.conv_bounds(*arrays, **options), strict=True
    ):
        assert (abs(np.asarray(actual) - exact) <= 1e-5 * bound).all()


@pytest.mark.parametrize("name", DEEP)
@pytest.mark.parametrize("pattern", ["signs", "one large", "repeated"])
def test_error_is_local_where_cells_match_the_weights(rng, name, pattern):
    """No products cancel then, so the partial sums are as large as they can be."""
    layer = DEEP[name]
    x, w, dy = layer.operands(rng)
    channels = rng.choice([-1.0, 1.0], x.shape[-1])
    if pattern == "one large":
        channels[1:] *= 2e-4
    w = channels[:, None] * (1 + w / 5) * normal(rng, *layer.window, 1, layer.outputs)
    if pattern == "repeated":
        channels, w = abs(channels), np.broadcast_to(w[..., :1, :], w.shape)
    for ratio in (1, 2, 4, 8, 16):
        cells = rng.choice([0.73, -0.73, 0.73 * ratio], (*x.shape[:-1], 1))
        check_filtered(layer, cells * channels, w, dy)


@pytest.mark.parametrize("name", DEEP)
@pytest.mark.parametrize("noise", [0, 0.05])
def test_the_kernel_gradient_of_a_pattern_that_repeats(rng, name, noise):
    layer = DEEP[name]
    x, w, dy = layer.operands(rng)
    rank = len(layer.window)
    for ratio, period in itertools.product((1, 4, 9, 11), (4, 6)):
        cells, outputs = rng.choice([0.73, -0.73], period**rank), np.zeros(period**rank)
        cells[rng.integers(cells.size)] *= ratio
        outputs[rng.integers(outputs.size)] = 1
        copies = [n // period for n in x.shape[1:-1]]
        cells, outputs = (
            np.tile(pattern.reshape([period] * rank), copies)[..., None]
            * rng.uniform(1, 1.1, like.shape[-1])
            * (1 + noise * like)
            for pattern, like in ((cells, x), (outputs, dy))
        )
        check_filtered(layer, cells, w, outputs)


def test_16_bits_add_one_rounding(rng, layer):
    x, w, dy = layer.operands(rng)
    x, w, dy = (a.astype(jnp.bfloat16) for a in (uneven(rng, x), w, uneven(rng, dy)))
    options, actual = layer.options(), step(layer, "jit", dtype=jnp.bfloat16)(x, w, dy)
    bounds = oracle.conv_bounds(x, w, dy, **options)
    for a, exact, bound in zip(actual, expected(x, w, dy, options), bounds, strict=True):
        assert (abs(oracle.wide(a) - exact) <= 1.01e-5 * bound + 2**-8 * abs(exact)).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_stays_in_its_windows(rng, layer, form, bad):
    x, w, dy = layer.operands(rng)
    for array in (x, dy):
        array.flat[[0, *rng.integers(array.size, size=2)]] = bad
    actual, exact = step(layer, form)(x, w, dy), expected(x, w, dy, layer.options())
    for a, e in zip(actual[:2], exact[:2], strict=True):
        oracle.assert_close(a, e)


def test_whole_numbers_stay_whole(rng, layer, form):
    x, w, dy = (np.rint(3 * a) for a in layer.operands(rng))
    actual, exact = step(layer, form)(x, w, dy), expected(x, w, dy, layer.options())
    assert_array_equal(actual[0], exact[0])
    assert_array_equal(actual[1], exact[1])


def test_nothing_negative_comes_of_operands_that_are_not(rng, layer, form):
    x, w, dy = (abs(a) ** 8 * (rng.random(a.shape) < 0.05) for a in layer.operands(rng))
    y, dx, _ = step(layer, form)(x, w, dy)
    assert min(y.min(), dx.min()) >= 0


@pytest.mark.parametrize("other", [np.nan, 0, 1e9])
def test_samples_are_independent(rng, layer, form, other):
    x, w, dy = layer.operands(rng)
    before = step(layer, form)(x, w, dy)
    x[-1, 3:], dy[-1, 2:] = other, other
    for a, b in zip(step(layer, form)(x, w, dy)[:2], before, strict=False):
        assert_array_equal(a[:-1], b[:-1])


def check_unread_cells_do_not_count(rng, run, x, w, dy, options):
    """Changes all cells past the middle of the first axis, and then all before it."""
    before = run(x, w, dy)
    for late in (True, False):
        masks = [np.zeros(a.shape, bool) for a in (x, dy)]
        for mask in masks:
            mask[:, (np.arange(mask.shape[1]) > mask.shape[1] // 2) == late] = True
        reached = expected(masks[0], w != 0, masks[1], options)
        changed = [
            np.where(m, 3 * normal(rng, *a.shape), a)
            for m, a in zip(masks, (x, dy), strict=True)
        ]
        after = run(changed[0], w, changed[1])
        for a, b, count in zip(after[:2], before, reached, strict=False):
            assert (count == 0).any()
            assert_array_equal(a[count == 0], b[count == 0])


def test_a_cell_under_a_masked_tap_does_not_count(rng, layer, form):
    x, w, dy = layer.operands(rng)
    w[len(w) // 2 + 1 :] = 0
    check_unread_cells_do_not_count(rng, step(layer, form), x, w, dy, layer.options())


@pytest.mark.parametrize("padding", ["causal", "none"])
def test_no_cell_outside_a_window_that_is_not_centred_counts(rng, layer, padding):
    run, operands = step(layer, "jit", padding), layer.operands(rng, padding)
    check_unread_cells_do_not_count(rng, run, *operands, layer.options(padding))


def test_no_cell_outside_a_window_counts_at_the_highest_precision(rng, layer):
    run = step(layer, "jit", precision="highest")
    check_unread_cells_do_not_count(rng, run, *layer.operands(rng), layer.options())


def compiled(function, form, *operands):
    run = jax.jit(function)
    return (run if form == "jit" else jax.export.export(run)(*operands).call)(*operands)


@pytest.mark.parametrize(
    ("shape", "window", "outputs", "groups"),
    [
        ((8, 512, 512, 3), (1, 1), 3, 1),
        ((8, 256, 256, 3), (3, 3), 8, 1),
        ((64, 64, 64, 32), (3, 3), 32, 1),
        ((8, 256, 256, 16), (3, 3), 16, 16),
        ((4, 256, 256, 16), (3, 3), 16, 4),
        ((1, 2_000_003, 2), (3,), 2, 1),
        ((1, 2_000_003, 2), (3,), 2, 2),
    ],
)
def test_gradients_of_parameters_do_not_drift(form, shape, window, outputs, groups):
    # Equal terms round alike, so their errors add up.
    x, padding = np.full(shape, 0.3, "f"), [(k // 2, k // 2) for k in window]
    w, bias = np.ones((*window, shape[-1] // groups, outputs), "f"), np.ones(outputs, "f")

    def gradients(x, w, bias, dy):
        conv = functools.partial(jops.conv, x, padding=padding, groups=groups)
        return jax.vjp(conv, w, bias)[1](dy)

    dy = np.full((*shape[:-1], outputs), 0.7, "f")
    dw, dbias = compiled(gradients, form, x, w, bias, dy)
    reads = [n - abs(np.arange(k) - k // 2) for n, k in zip(shape[1:], window, strict=False)]
    counts = shape[0] * functools.reduce(np.multiply.outer, reads)[..., None, None]
    exact = counts * float(x.flat[0]) * float(dy.flat[0])
    np.testing.assert_allclose(dw, np.broadcast_to(exact, w.shape), rtol=1e-5)
    np.testing.assert_allclose(dbias, dy[..., 0].sum(dtype=float), rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "window", "groups"),
    [((1, 3, 3, 8192), (3, 3), 1), ((1, 1, 65536), (1,), 1), ((1, 40_000, 16), (40_000,), 16)],
)
def test_long_windows_do_not_drift(form, shape, window, groups):
    x, w = np.full(shape, 0.3, "f"), np.full((*window, shape[-1] // groups, 16), 0.7, "f")
    y = compiled(functools.partial(jops.conv, groups=groups), form, x, w)
    np.testing.assert_allclose(y, float(x.flat[0]) * w[..., 0].sum(dtype=float), rtol=1e-5)


POOLS = {
    "sum": (lambda x: jops.sum_pool(x, 1024), lambda x: x.sum((1, 2))),
    "mean": (lambda x: jops.avg_pool(x, 1024, strides=1), lambda x: x.mean((1, 2))),
    "global": (jops.global_avg_pool, lambda x: x.mean((1, 2))),
    "bins": (
        lambda x: jops.adaptive_avg_pool(x, (3, 1))[:, 0],
        lambda x: x[:, :342].mean((1, 2)),
    ),
    **{
        f"norm {p}": (
            functools.partial(jops.lp_pool, window=1024, p=p),
            lambda x, p=p: (x**p).sum((1, 2)) ** (1 / p),
        )
        for p in (1, 2, 3)
    },
}


@pytest.mark.parametrize("name", POOLS)
def test_large_pools_do_not_drift(rng, form, name):
    pool, exact = POOLS[name]
    x = 0.3 + 1e-5 * normal(rng, 1, 1024, 1024, 2)
    actual = np.ravel(compiled(pool, form, x))
    np.testing.assert_allclose(actual, exact(x.astype(float)).ravel(), rtol=1e-5)


@pytest.mark.parametrize(("window", "stride"), [(2, 2), (3, 1), (3, 2), (25, 1)])
def test_pools_keep_errors_in_their_windows(rng, form, window, stride):
    x = uneven(rng, normal(rng, 2, 40, 37, 20))
    options = {"window": [window] * 2, "strides": [stride] * 2, "dilation": [1, 1]}
    options["padding"] = [(window // 2, 0)] * 2
    axes, pool = (
        oracle.sliding((40, 37), **options),
        functools.partial(jops.sum_pool, **options),
    )
    bound = window**2 * oracle.pool(abs(x), axes, oracle.MAX[0])
    assert (
        abs(compiled(pool, form, x) - oracle.pool(x, axes, oracle.SUM[0])) <= 1e-5 * bound
    ).all()
    whole = np.rint(9 * normal(rng, *x.shape))
    assert_array_equal(compiled(pool, form, whole), oracle.pool(whole, axes, oracle.SUM[0]))


def test_a_blur_of_squares_has_a_root(rng):
    x = np.zeros((4, 128, 128, 3), "f")
    x[:, 40:80, 40:80] = rng.uniform(0, 255, (4, 40, 40, 3))
    bell = np.exp(-((np.arange(11, dtype="f") - 5) ** 2) / 4.5)
    w = np.tile(np.outer(bell, bell)[..., None, None], 3)

    def deviation(x):
        numbers = ("NHWC", "HWIO", "NHWC")
        blur = jax.lax.conv_general_dilated(x * x, w, (1, 1), "SAME", None, None, numbers, 3)
        return jnp.sqrt(1e-5 + blur)

    np.testing.assert_allclose(jops.accelerate(deviation)(x), deviation(x), rtol=1e-5)


def test_a_direct_signal_convolution_stays_direct(rng):
    x = abs(normal(rng, 5000)) * (np.arange(5000) % 2000 < 300)
    smooth = functools.partial(
        jax.scipy.signal.convolve, in2=np.ones(500, "f"), method="direct"
    )
    np.testing.assert_allclose(
        jops.accelerate(smooth)(x), np.convolve(x.astype(float), np.ones(500)), rtol=1e-5
    )

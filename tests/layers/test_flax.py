"""The layers against Flax's own, on random arguments."""

import importlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from tests import oracle
from tests.samples import normal

linen = pytest.importorskip("flax.linen")
serialization = pytest.importorskip("flax.serialization")


class Linen:
    """Builds and runs layers the same way for both of Flax's interfaces."""

    stock, name = linen, "linen"

    @staticmethod
    def build(cls, x, inputs, *args, **options):
        layer = cls(*args, **options)
        return layer.apply, layer.init(jax.random.key(1), x)


class Nnx:
    name = "nnx"

    def __init__(self):
        self.stock = pytest.importorskip("flax.nnx")

    def build(self, cls, x, inputs, *args, **options):
        nnx = self.stock
        graph, params, rest = nnx.split(
            cls(inputs, *args, **options, rngs=nnx.Rngs(1)), nnx.Param, ...
        )

        def apply(variables, *arrays):
            state = jax.tree.map(lambda leaf: leaf, params)
            nnx.replace_by_pure_dict(state, variables["params"])
            return nnx.merge(graph, state, rest)(*arrays)

        return apply, {"params": nnx.to_pure_dict(params)}


@pytest.fixture(params=[Linen, Nnx], ids=["linen", "nnx"])
def api(request):
    api = request.param()
    api.ours = importlib.import_module(f"jops.{api.name}")
    return api


def random_arguments(rng, transposed):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rank = pick(1, 2, 2, 3)

    def per_axis(*choices):
        return tuple(pick(*choices) for _ in range(rank))

    window, groups = per_axis(1, 2, 3, 4), 1 if transposed else pick(1, 2)
    pairs = per_axis((1, 2), (3, 0), 2)
    names = [
        "SAME",
        "VALID",
        "CIRCULAR",
        *([] if transposed else ["REFLECT", "CAUSAL" if rank == 1 else "SAME_LOWER"]),
    ]
    options = {
        "strides": pick(None, 2, per_axis(1, 2, 3)),
        "padding": pick(*names, 1, pairs, pairs),
        "kernel_dilation": pick(None, per_axis(1, 2)),
        "use_bias": pick(True, True, False),
        "bias_init": jax.nn.initializers.normal(1),
    }
    channels = (4 // groups, 6)
    if transposed:
        options["transpose_kernel"] = pick(False, True)
        channels = channels[::-1] if options["transpose_kernel"] else channels
    else:
        options["feature_group_count"] = groups
        if not isinstance(options["padding"], str):
            options["input_dilation"] = pick(1, per_axis(1, 2, 3))
            options["strides"] = pick(1, options["strides"])
    if rng.random() < 0.3:
        options["mask"] = jnp.asarray(rng.integers(2, size=(*window, *channels)), np.float32)
    x = normal(rng, *pick((), (2,), (2, 1)), *per_axis(7, 8), 4)
    return x, window[0] if rank == 1 else window, options


def outputs_and_gradients(apply, variables, x):
    def loss(variables, x):
        y = apply(variables, x)
        return jnp.sin(y).sum(), y

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(variables, x)


@pytest.mark.parametrize("sample", range(14))
@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_same_parameters_and_results(rng, api, name, sample):
    x, window, options = random_arguments(rng, name == "ConvTranspose")
    (ours, mine), (stock, theirs) = (
        api.build(getattr(m, name), x, 4, 6, window, **options) for m in (api.ours, api.stock)
    )
    assert serialization.to_bytes(mine) == serialization.to_bytes(theirs)
    loaded = serialization.from_bytes(mine, serialization.to_bytes(theirs))
    actual = outputs_and_gradients(ours, loaded, x)
    jax.tree.map(
        lambda a, e: oracle.assert_close(a, e, 1e-4),
        actual,
        outputs_and_gradients(stock, mine, x),
    )


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("options", [{"dtype": jnp.bfloat16}, {"param_dtype": jnp.float16}])
def test_dtypes(rng, api, name, options):
    x = normal(rng, 1, 6, 4)
    (ours, mine), (stock, theirs) = (
        api.build(getattr(m, name), x, 4, 2, 3, **options) for m in (api.ours, api.stock)
    )
    chex.assert_trees_all_equal(mine, theirs, strict=True)
    assert ours(mine, x).dtype == stock(theirs, x).dtype
    oracle.assert_close(ours(mine, x), stock(theirs, x), 2**-7)


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_partitioning_metadata(api, name):
    names = (None, None, "model")
    init = api.stock.with_partitioning(jax.nn.initializers.ones, names)
    mesh = jax.make_mesh(
        (2,), ("model",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
    )
    with jax.set_mesh(mesh):
        if api.name == "linen":
            variables = getattr(api.ours, name)(4, 3, kernel_init=init).init(
                jax.random.key(0), jnp.ones((1, 5, 2))
            )
            assert variables["params"]["kernel"].names == names
        else:
            layer = getattr(api.ours, name)(2, 4, 3, kernel_init=init, rngs=api.stock.Rngs(0))
            assert layer.kernel[...].sharding.spec == jax.P(*names)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Conv", {"padding": "REFLECT"}),
        ("Conv", {"padding": 1, "input_dilation": 2, "strides": 3}),
        (
            "Conv",
            {"conv_general_dilated": lambda *a, **k: 2 * jops.conv_general_dilated(*a, **k)},
        ),
        ("ConvTranspose", {"padding": "CIRCULAR", "strides": 2}),
    ],
)
def test_layout_changes_only_the_data(rng, api, name, options):
    x = normal(rng, 2, 5, 6, 4)
    first = x.transpose(0, 3, 1, 2)
    ours, mine = api.build(getattr(api.ours, name), first, 4, 3, 3, layout="NCHW", **options)
    stock, theirs = api.build(getattr(api.stock, name), x, 4, 3, (3, 3), **options)
    chex.assert_trees_all_equal(mine, theirs)
    oracle.assert_close(ours(mine, first), stock(theirs, x).transpose(0, 3, 1, 2))


def test_an_integer_kernel_size_is_one_axis(api):
    _, variables = api.build(api.ours.Conv, jnp.ones((1, 5, 5, 1)), 1, 2, np.int64(3))
    assert variables["params"]["kernel"].shape == (3, 1, 2)


def test_depthwise(rng, api):
    x = normal(rng, 2, 5, 6, 4)
    ours, mine = api.build(api.ours.DepthwiseConv, x, 4, (3, 2), 2, multiplier=2)
    stock, theirs = api.build(api.stock.Conv, x, 4, 8, (3, 2), 2, feature_group_count=4)
    chex.assert_trees_all_equal(mine, theirs)
    assert mine["params"]["kernel"].shape == (3, 2, 1, 8)
    oracle.assert_close(ours(mine, x), stock(theirs, x))


def test_fused(rng, api):
    x, options = normal(rng, 2, 5, 6, 4), {"bias_init": jax.nn.initializers.normal(1)}
    ours, mine = api.build(api.ours.FusedConv, x, 4, 4, (3, 3), activation="relu", **options)
    stock, theirs = api.build(api.stock.Conv, x, 4, 4, (3, 3), **options)
    chex.assert_trees_all_equal(mine, theirs)
    oracle.assert_close(ours(mine, x, x), np.maximum(stock(theirs, x) + x, 0))


@pytest.mark.parametrize("convention", ["torch", "flax"])
def test_transposed_with_groups_and_output_padding(rng, api, convention):
    x = normal(rng, 2, 4, 5, 4)
    apply, variables = api.build(
        api.ours.ConvTranspose,
        x,
        4,
        6,
        (3, 3),
        2,
        padding=1,
        output_padding=1,
        feature_group_count=2,
        convention=convention,
    )
    w = np.asarray(variables["params"]["kernel"])
    assert w.shape == ((3, 3, 3, 4) if convention == "torch" else (3, 3, 2, 6))
    if convention == "flax":
        w = w[::-1, ::-1].reshape(3, 3, 2, 2, 3).swapaxes(2, 4).reshape(3, 3, 3, 4)
    options = {"strides": (2, 2), "padding": [(1, 1)] * 2, "dilation": (1, 1), "groups": 2}
    oracle.assert_close(
        apply(variables, x), oracle.conv_grads(np.zeros((2, 8, 10, 6)), w, x, **options)[0]
    )


@pytest.mark.parametrize(
    "options", [{}, {"strides": (2, 1), "padding": "SAME"}, {"padding": ((1, 0), (2, 1))}]
)
@pytest.mark.parametrize("name", ["max_pool", "min_pool", "avg_pool"])
def test_pools(rng, api, name, options):
    x = normal(rng, 2, 7, 6, 3)
    if name == "avg_pool":
        options = options | {"count_include_pad": "strides" not in options}
    expected = getattr(linen.pooling, name)(x, (2, 3), **options)
    oracle.assert_close(getattr(api.ours, name)(x, (2, 3), **options), expected)


def test_flax_takes_the_drop_in_as_its_hook(rng, api):
    x = normal(rng, 2, 5, 6, 4)
    hooked, variables = api.build(
        api.stock.Conv, x, 4, 3, (3, 3), conv_general_dilated=jops.conv_general_dilated
    )
    stock, _ = api.build(api.stock.Conv, x, 4, 3, (3, 3))
    oracle.assert_close(hooked(variables, x), stock(variables, x))
    assert jops.summary(hooked, variables, x).rows[0].notes == ()
    assert "jops_conv[" in str(jax.make_jaxpr(hooked)(variables, x))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("Conv", [3]), ("ConvTranspose", [3]), ("FusedConv", [3]), ("DepthwiseConv", [])],
)
class TestEveryLayer:
    def test_takes_an_implementation(self, rng, api, name, arguments):
        x, cls = normal(rng, 2, 20, 4), getattr(api.ours, name)
        direct, variables = api.build(cls, x, 4, *arguments, (5,))
        fourier, _ = api.build(cls, x, 4, *arguments, (5,), implementation="fft")
        assert jops.summary(fourier, variables, x).rows[0].lowering == "fft"
        oracle.assert_close(fourier(variables, x), direct(variables, x))

    def test_says_when_channels_come_first(self, api, name, arguments):
        x = np.ones((2, 7, 6, 4), "f")
        apply, variables = api.build(getattr(api.ours, name), x, 4, *arguments, (3, 3))
        with pytest.raises(
            jops.ShapeError, match=f'^{name}: `inputs`.* layout="NCHW"'
        ) as error:
            apply(variables, x.transpose(0, 3, 1, 2))
        assert "kernel_layout" not in str(error.value)


def test_errors_name_the_arguments_of_the_layer(api):
    x = np.ones((1, 2, 9, 3), "f")

    def convolve():
        apply, variables = api.build(api.ours.Conv, x, 3, 4, (3, 3), padding="VALID")
        return apply(variables, x)

    with pytest.raises(
        jops.ShapeError, match=r"(?m)^Conv: `kernel_size` spans 3.*`inputs`.*`padding`\.$"
    ):
        convolve()
    with pytest.raises(jops.ShapeError, match=r"^max_pool: `window_shape` has 4 entries"):
        api.ours.max_pool(x, (1, 2, 2, 1))

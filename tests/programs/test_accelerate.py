import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jops
from tests import oracle
from tests.samples import normal

NUMBERS = ("NHWC", "HWIO", "NHWC")


def conv(x, w, **options):
    options = {
        "window_strides": (1, 1),
        "padding": "SAME",
        "dimension_numbers": NUMBERS,
    } | options
    return lax.conv_general_dilated(x, w, **options)


def pool(x, init, op, window=(1, 3, 2, 1), strides=(1, 2, 1, 1)):
    return lax.reduce_window(x, init, op, window, strides, "SAME")


def block(x, w):
    return pool(jnp.tanh(conv(x, w)), -np.inf, lax.max, strides=(1, 1, 1, 1))


@jax.custom_vjp
def with_own_vjp(x, w):
    return conv(x, w)


with_own_vjp.defvjp(
    lambda x, w: (conv(x, w), (x, w)),
    lambda saved, dy: (3 * conv(dy, saved[1]), jax.vjp(conv, *saved)[1](dy)[1]),
)


@jax.custom_jvp
def with_own_jvp(x, w):
    return conv(x, w)


with_own_jvp.defjvp(lambda p, t: (conv(*p), 2 * conv(t[0], p[1]) + conv(p[0], t[1])))


def mapped(x, w):
    mesh = jax.make_mesh((2,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu"))
    return jax.shard_map(block, mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"))(x, w)


MODELS = {
    "strided": functools.partial(conv, window_strides=(2, 3), rhs_dilation=(1, 2)),
    "depthwise": lambda x, w: conv(
        x, w[:, :, :1], feature_group_count=4, window_strides=(2, 2)
    ),
    "grouped": lambda x, w: conv(x, w[:, :, :2], feature_group_count=2),
    "transposed": lambda x, w: lax.conv_transpose(x, w, (2, 2), "SAME"),
    "channels first": lambda x, w: pool(
        lax.conv(x, w.reshape(2, 8, 3, 3), (1, 1), "SAME"), -np.inf, lax.max, (1, 1, 2, 2)
    ),
    "min": lambda x, w: pool(x * w[0, 0, 0], np.inf, lax.min),
    "sum": lambda x, w: pool(x * w[0, 0, 0], 0.0, lax.add),
    "window on every axis": lambda x, w: pool(x * w[0, 0, 0], 0.0, lax.add, (2, 2, 2, 2)),
    "jit": jax.jit(block),
    "remat": jax.checkpoint(block),
    "scan": lambda x, w: lax.scan(lambda x, w: (block(x, w), None), x, jnp.stack([w, -w]))[0],
    "cond": lambda x, w: lax.cond(x.sum() > 0, block, lambda x, w: -conv(x, w), x, w),
    "vmap": lambda x, w: jax.vmap(block)(x[:, None], jnp.stack([w, -w])),
    "custom_vjp": jax.jit(with_own_vjp),
    "custom_jvp": with_own_jvp,
    "shard_map": mapped,
}


def gradients(model):
    return jax.value_and_grad(lambda x, w: jnp.sin(model(x, w)).sum(), (0, 1))


def stock_ops(function, *args):
    return [
        row.op
        for row in jops.summary(function, *args).rows
        if any("stock" in n for n in row.notes)
    ]


@pytest.fixture
def operands(rng):
    return jnp.asarray(normal(rng, 2, 8, 7, 4)), jnp.asarray(0.3 * normal(rng, 3, 3, 4, 4))


@pytest.mark.parametrize("where", ["inside grad", "outside grad"])
@pytest.mark.parametrize("name", MODELS)
def test_same_numbers_and_nothing_left(operands, name, where):
    model = MODELS[name]
    fast = (
        gradients(jops.accelerate(model))
        if where == "inside grad"
        else jops.accelerate(gradients(model))
    )
    close = functools.partial(oracle.assert_close, tolerance=1e-4)
    jax.tree.map(close, jax.jit(fast)(*operands), jax.jit(gradients(model))(*operands))
    assert stock_ops(gradients(model), *operands)
    assert not stock_ops(fast, *operands)


@pytest.mark.parametrize("name", ["strided", "depthwise", "transposed"])
def test_gradients_of_jax_become_the_three_maps(operands, name):
    text = str(jax.make_jaxpr(jops.accelerate(gradients(MODELS[name])))(*operands))
    for primitive in ("jops_conv[", "jops_conv_kernel_grad["):
        assert primitive in text
    assert "jops_conv_input_grad[" in text


def test_while_loop_and_forward_mode(operands):
    def model(x, w):
        return jax.jvp(
            lambda x: lax.while_loop(
                lambda s: s[0] < 2, lambda s: (s[0] + 1, block(s[1], w)), (0, x)
            )[1],
            (x,),
            (x,),
        )

    jax.tree.map(oracle.assert_close, jops.accelerate(model)(*operands), model(*operands))
    assert not stock_ops(jops.accelerate(model), *operands)


def test_static_arguments_and_results(operands):
    def model(params, x, *, mode, repeats, activation):
        for _ in range(repeats):
            x = activation(conv(x, params["w"], padding=mode))
        return {"y": x, "mode": mode, "count": repeats}

    arguments = ({"w": operands[1], "name": "first"}, np.asarray(operands[0]))
    options = {"mode": "VALID", "repeats": 2, "activation": jax.nn.relu}
    result = jops.accelerate(model)(*arguments, **options)
    assert (result["mode"], type(result["count"])) == ("VALID", int)
    oracle.assert_close(result["y"], model(*arguments, **options)["y"])


def test_integer_windows_wrap_as_in_lax():
    def model(x):
        return pool(x, np.int8(0), lax.add), pool(x, np.int8(127), lax.min)

    x = jnp.arange(-128, 128, dtype=np.int8).reshape(2, 8, 4, 4)
    jax.tree.map(
        functools.partial(np.testing.assert_array_equal, strict=True),
        jops.accelerate(model)(x),
        model(x),
    )


@pytest.mark.parametrize(
    ("init", "op", "row"), [(0.0, lax.add, [2, 0]), (np.inf, lax.min, [1, np.inf])]
)
def test_a_dilated_input(init, op, row):
    def model(x):
        return lax.reduce_window(x, init, op, (2, 1), (2, 1), "VALID", base_dilation=(1, 2))

    np.testing.assert_array_equal(
        jops.accelerate(model)(jnp.ones((64, 128))), np.tile(row, (32, 128))[:, :255]
    )


def test_custom_rules_with_integers_and_closures(operands):
    def model(x, w):
        @jax.custom_vjp
        def shifted(x, steps):
            return jnp.roll(conv(x, jnp.ones_like(w)), steps, 1)

        shifted.defvjp(
            lambda x, steps: (shifted(x, steps), steps), lambda steps, dy: (dy * steps, None)
        )
        return jax.nn.softplus(shifted(jax.nn.relu(conv(x, w)), jnp.int32(2)) / 30)

    actual = jax.jit(gradients(jops.accelerate(model)))(*operands)
    jax.tree.map(oracle.assert_close, actual, gradients(model)(*operands))


def test_a_patch_embedding_is_not_taken_for_a_gradient():
    embed = functools.partial(conv, window_strides=(8, 8))
    text = str(
        jax.make_jaxpr(jops.accelerate(embed))(jnp.ones((1, 16, 16, 3)), jnp.ones((8, 8, 3, 4)))
    )
    assert "jops_conv[" in text


def test_summary_says_what_was_left_and_why(operands):
    def model(x, w):
        y = lax.reduce_window(conv(x, w), 1.0, lax.mul, (1, 2, 2, 1), (1, 1, 1, 1), "VALID")
        return jops.conv(y, w, implementation="xla")

    rows = jops.summary(jops.accelerate(model), *operands).rows
    assert [row.notes for row in rows] == [
        ("replaced by accelerate",),
        ("left as stock JAX: it reduces with a function or initial value of its own",),
        (),
    ]
    assert rows[2].lowering == "xla"


def test_a_jitted_function_compiles_once(operands, caplog):
    fast = jops.accelerate(jax.jit(block))
    fast(*operands)
    with jax.log_compiles():
        fast(*operands)
    assert "Compiling" not in caplog.text


def test_explicit_sharding(operands):
    x, w = operands
    expected = gradients(block)(x, w)
    with jax.set_mesh(
        jax.make_mesh((2,), ("a",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    ):
        actual = jax.jit(gradients(jops.accelerate(block)))(
            jax.device_put(np.asarray(x), P("a")), np.asarray(w)
        )
    jax.tree.map(functools.partial(oracle.assert_close, tolerance=1e-4), actual, expected)


def test_linen(operands):
    nn = pytest.importorskip("flax.linen")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.BatchNorm(not train)(nn.Conv(4, (3, 3))(x))
            return nn.avg_pool(nn.Dropout(0.5)(nn.relu(x), not train), (2, 2), (2, 2))

    x, key = operands[0], jax.random.key(0)
    arguments = (Model().init(key, x, False), x, True)
    options = {"mutable": ["batch_stats"], "rngs": {"dropout": key}}
    actual = jops.accelerate(Model().apply)(*arguments, **options)
    jax.tree.map(oracle.assert_close, actual, Model().apply(*arguments, **options))


@pytest.mark.parametrize(
    "style", ["module", "method", "argument", "training step", "inside jit"]
)
def test_nnx_state_is_updated(operands, style):
    nnx = pytest.importorskip("flax.nnx")

    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Conv(4, 4, (3, 3), rngs=rngs),
            nnx.BatchNorm(4, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
        )

    def loss(model, x):
        return jnp.sin(model(x)).sum()

    def train(model, x, wrap=lambda f: f):
        grads = nnx.grad(wrap(loss))(model, x)
        nnx.update(
            model, jax.tree.map(lambda p, g: p - 1e-3 * g, nnx.state(model, nnx.Param), grads)
        )
        return model(x)

    call = {
        "module": lambda wrap, model, x: wrap(model)(x),
        "method": lambda wrap, model, x: wrap(functools.partial(model.__call__, x))(),
        "argument": lambda wrap, model, x: wrap(loss)(x=x, model=model),
        "training step": lambda wrap, model, x: wrap(nnx.jit(train))(model, x),
        "inside jit": lambda wrap, model, x: nnx.jit(functools.partial(train, wrap=wrap))(
            model, x
        ),
    }[style]
    results = []
    for wrap in (jops.accelerate, lambda f: f):
        model = build()
        outputs = [call(wrap, model, operands[0]) for _ in range(2)]
        results.append(
            (
                outputs,
                nnx.state(model, nnx.BatchStat),
                nnx.state(model, nnx.RngCount),
                model.layers[0].kernel[...],
            )
        )
    jax.tree.map(functools.partial(oracle.assert_close, tolerance=1e-4), *results)


def test_equinox(operands):
    eqx = pytest.importorskip("equinox")
    key, x = jax.random.key(0), operands[0][0]
    layers = [
        eqx.nn.Conv2d(8, 4, 3, key=key),
        eqx.nn.Lambda(jax.nn.relu),
        eqx.nn.ConvTranspose2d(4, 2, 2, 2, key=key),
        eqx.nn.MaxPool2d(2),
        eqx.nn.AvgPool2d(2),
    ]
    model = eqx.nn.Sequential(layers)
    step = eqx.filter_value_and_grad(lambda model, x: jnp.sin(model(x)).sum())
    jax.tree.map(
        oracle.assert_close, eqx.filter_jit(jops.accelerate(step))(model, x), step(model, x)
    )
    assert not stock_ops(jops.accelerate(model), x)


def test_a_function_keeps_its_arguments_and_results(operands):
    @dataclasses.dataclass
    class Result:
        y: jax.Array

    def model(inputs, log):
        y = conv(inputs[1], inputs["a"])
        log.append(y if y.sum() > 0 else -y)
        return Result(y)

    inputs, log = {1: operands[0], "a": operands[1]}, []
    oracle.assert_close(jops.accelerate(model)(inputs, log).y, model(inputs, log).y)
    oracle.assert_close(*log)
    assert len(jops.summary(lambda inputs: conv(inputs[1], inputs["a"]), inputs).rows) == 1


def test_a_callable_pytree_keeps_its_leaves(operands):
    def gradient(model):
        return jax.tree.leaves(jax.grad(lambda m: jnp.sin(m(operands[0])).sum())(model))

    model = jax.tree_util.Partial(block, w=operands[1])
    assert not stock_ops(jops.accelerate(model), operands[0])
    oracle.assert_close(gradient(jops.accelerate(model)), gradient(model))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
class TestRulesOfTheUser:
    def test_symbolic_zeros(self, operands, wrap):
        power = jax.custom_jvp(jnp.power)

        @functools.partial(power.defjvp, symbolic_zeros=True)
        def _(primals, tangents):
            (a, b), (da, db) = primals, tangents
            slope = b * a ** (b - 1) * da
            is_zero = isinstance(db, jax.custom_derivatives.SymbolicZero)
            return a**b, slope if is_zero else slope + jnp.log(a) * a**b * db

        model = wrap(lambda x, w: power(conv(x, w) / 4, 2.0))
        actual = gradients(jops.accelerate(model))(*operands)
        assert np.isfinite(actual[1][1]).all()
        jax.tree.map(oracle.assert_close, actual, gradients(model)(*operands))

    def test_second_gradient_of_a_closure(self, operands, wrap):
        x, w = operands
        fixed = jax.custom_vjp(lambda x: jnp.sin(conv(x, w)))
        fixed.defvjp(lambda x: (fixed(x), x), lambda x, dy: (conv(dy * x, w),))

        def second(f):
            return jax.grad(lambda x: (jax.grad(lambda x: (f(x) ** 2).sum())(x) ** 2).sum())(x)

        oracle.assert_close(second(jops.accelerate(wrap(fixed))), second(fixed), 1e-4)


def test_an_eager_call_does_not_reuse_the_stock_executable():
    # Stock sums of bfloat16 stall at 256.
    total = jax.jit(lambda x: lax.reduce_window(x, 0.0, lax.add, (300,), (1,), "VALID"))
    x = jnp.ones(301, jnp.bfloat16)
    before = total(x)
    assert jops.accelerate(total)(x).tolist() == [300, 300]
    np.testing.assert_array_equal(total(x), before)


def test_dtypes_are_those_of_lax():
    def model(x):
        weak = jnp.broadcast_to(jnp.asarray(2.0), (1, 4, 4, 1))
        small = x.astype(jnp.float8_e4m3fn)
        wide = conv(small, small.reshape(4, 4, 1, 1), preferred_element_type=np.float32)
        return pool(weak, -np.inf, lax.max) * x.astype(jnp.bfloat16)[:, :2], wide

    x = jnp.arange(16.0).reshape(1, 4, 4, 1)
    same = functools.partial(np.testing.assert_array_equal, strict=True)
    jax.tree.map(same, jops.accelerate(model)(x), model(x))
    with jax.default_matmul_precision("BF16_BF16_F32"):
        jax.tree.map(same, jops.accelerate(model)(x), model(x))


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize(("policy", "count"), [("dots_saveable", 1), ("nothing_saveable", 2)])
def test_remat_saves_what_its_policy_says(operands, where, policy, count):
    remat = functools.partial(jax.checkpoint, policy=getattr(jax.checkpoint_policies, policy))
    model = (
        remat(jops.accelerate(block)) if where == "inside" else jops.accelerate(remat(block))
    )
    program = str(jax.make_jaxpr(gradients(model))(*operands))
    assert program.count("jops_conv[") + program.count("conv_pass=ConvPass.FORWARD") == count
    close = functools.partial(oracle.assert_close, tolerance=1e-4)
    jax.tree.map(close, gradients(model)(*operands), gradients(block)(*operands))


@pytest.fixture(params=["remat", "scan", "custom_vjp", "custom_jvp"])
def coming_default(request):
    setting = f"jax_{request.param}3"
    if setting not in jax.config.values:
        pytest.skip(f"This jax has no {setting}.")
    before = jax.config.values[setting]
    jax.config.update(setting, True)
    yield request.param
    jax.config.update(setting, before)


def test_the_coming_forms_of_transformations(operands, coming_default):
    if coming_default == "custom_vjp":
        model = jax.custom_vjp(lambda x, w: conv(x, w))
        model.defvjp(with_own_vjp.fwd, with_own_vjp.bwd)
    elif coming_default == "custom_jvp":
        model = jax.custom_jvp(lambda x, w: conv(x, w))
        model.defjvp(lambda p, t: (conv(*p), 2 * conv(t[0], p[1]) + conv(p[0], t[1])))
    else:
        model = jax.checkpoint(block) if coming_default == "remat" else MODELS["scan"]
    for function in (model, jax.jit(model)):
        assert stock_ops(function, *operands)
        assert not stock_ops(jops.accelerate(function), *operands)
        assert jops.summary(jops.accelerate(function), *operands).rows
    if coming_default != "scan":  # That one has no gradient yet.
        assert not stock_ops(gradients(jops.accelerate(model)), *operands)
    transform = gradients if coming_default != "scan" else lambda f: f
    close = functools.partial(oracle.assert_close, tolerance=1e-4)
    actual = jax.jit(transform(jops.accelerate(model)))(*operands)
    jax.tree.map(close, actual, jax.jit(transform(model))(*operands))


def test_summary_looks_inside_a_primitive_that_is_left(operands):
    def model(x, w):
        return lax.custom_linear_solve(lambda x: conv(x, w), x, lambda _, b: b, symmetric=True)

    notes = {row.notes for row in jops.summary(jops.accelerate(model), *operands).rows}
    assert notes == {("left as stock JAX: it is inside custom_linear_solve",)}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Kernels run on CPUs.")
@pytest.mark.parametrize(("padding", "is_centred"), [((1, 1), True), ((1, 0), False)])
def test_padding_that_no_window_reaches_still_centres_them(rng, padding, is_centred):
    def conv(x, w):
        return lax.conv_general_dilated(x, w, (2, 2), [padding] * 2)

    x, w = normal(rng, 8, 128, 48, 48), normal(rng, 128, 128, 3, 3)
    step = jax.jit(jops.accelerate(conv))
    assert ("jops_winograd" in step.lower(x, w).as_text()) == is_centred
    oracle.assert_close(step(x, w), conv(x, w))

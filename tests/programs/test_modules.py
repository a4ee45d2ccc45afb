"""Accelerated models of five libraries train as the unwrapped ones do."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jops
from tests import oracle
from tests.programs.test_accelerate import stock_ops

X = jnp.asarray(np.random.default_rng(0).standard_normal((4, 8, 8, 2), np.float32))
STEPS = 3


def unchanged(model):
    return model


def error(y):
    return jnp.mean((y - 1) ** 2)


def descended(parameters, gradients):
    return jax.tree.map(lambda p, g: p - 0.05 * g, parameters, gradients)


def assert_same(actual, expected):
    """The same values under the same paths."""
    actual, expected = (
        {jax.tree_util.keystr(k): v for k, v in jax.tree.leaves_with_path(tree)}
        for tree in (actual, expected)
    )
    assert list(actual) == list(expected)
    for path, value in expected.items():
        np.testing.assert_allclose(actual[path], value, rtol=1e-4, atol=1e-5, err_msg=path)


def assert_trains_alike(train):
    """`train(wrap)` gives its losses and then whatever else must match."""
    actual, expected = train(jops.accelerate), train(unchanged)
    assert actual[0][-1] < actual[0][0]
    assert_same(actual, expected)


def assert_replaced(function, *args):
    assert jops.summary(function, *args).rows
    assert not stock_ops(function, *args)


class TestEquinox:
    @pytest.fixture
    def eqx(self):
        return pytest.importorskip("equinox")

    @pytest.fixture
    def model(self, eqx):
        conv = eqx.nn.Conv2d(8, 4, 2, key=jax.random.key(0))
        return eqx.nn.Sequential(
            [conv, eqx.nn.Dropout(inference=True), eqx.nn.AvgPool2d((2, 1))]
        )

    @pytest.mark.parametrize("nested", [False, True])
    def test_trains(self, eqx, model, nested):
        def train(wrap):
            net, losses = eqx.nn.Sequential([wrap(model)]) if nested else wrap(model), []
            step = eqx.filter_jit(eqx.filter_value_and_grad(lambda m: error(jax.vmap(m)(X))))
            for _ in range(STEPS):
                loss, grads = step(net)
                net = eqx.apply_updates(net, jax.tree.map(lambda g: -0.05 * g, grads))
                losses.append(loss)
            assert bool(stock_ops(net, X[0])) == (wrap is unchanged)
            return losses, eqx.filter(net, eqx.is_array)

        assert_trains_alike(train)

    def test_is_still_the_module(self, eqx, model, tmp_path):
        fast = jops.accelerate(model)
        assert isinstance(fast, eqx.nn.Sequential)
        assert not eqx.nn.inference_mode(fast, False)[1].inference
        oracle.assert_close(jax.jit(fast)(X[0]), model(X[0]))
        assert_replaced(pickle.loads(pickle.dumps(jops.accelerate(model[0]))), X[0])
        for saved, like in ((fast, model), (model, fast)):
            eqx.tree_serialise_leaves(tmp_path / "weights.eqx", saved)
            blank = jax.tree.map(lambda a: 0 * a if eqx.is_array(a) else a, like)
            loaded = eqx.tree_deserialise_leaves(tmp_path / "weights.eqx", blank)
            oracle.assert_close(loaded(X[0]), model(X[0]))


class TestNnx:
    @pytest.fixture
    def nnx(self):
        return pytest.importorskip("flax.nnx")

    @pytest.fixture
    def build(self, nnx):
        class Backbone(nnx.Module):
            def __init__(self, seed=0):
                rngs = nnx.Rngs(seed)
                self.conv = nnx.Conv(2, 4, (3, 3), rngs=rngs)
                self.norm, self.drop = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

            def encode(self, x):
                return nnx.max_pool(self.conv(x), (2, 2))

            def __call__(self, x):
                return self.drop(self.norm(self.encode(x)))

        return Backbone

    @pytest.mark.parametrize("nested", [False, True])
    @pytest.mark.parametrize("jitted", [False, True])
    def test_trains(self, nnx, build, nested, jitted):
        def step(net):
            loss, grads = nnx.value_and_grad(lambda net: error(net(X)))(net)
            nnx.update(net, descended(nnx.state(net, nnx.Param), grads))
            return loss

        def train(wrap):
            net = nnx.Sequential(wrap(build())) if nested else wrap(build())
            losses = [(nnx.jit(step) if jitted else step)(net) for _ in range(STEPS)]
            net.eval()
            assert bool(stock_ops(net, X)) == (wrap is unchanged)
            return losses, net(X), nnx.state(net, nnx.Not(nnx.RngKey))

        assert_trains_alike(train)

    def test_is_still_the_module(self, nnx, build):
        model, other = build(), build(1)
        fast = jops.accelerate(model)
        assert isinstance(fast, build)
        assert jops.accelerate(fast) is fast
        assert_replaced(fast.encode, X)
        assert_replaced(copy.deepcopy(fast), X)
        assert stock_ops(model, X)
        nnx.update(fast, nnx.state(other))
        assert_same(model.conv.kernel[...], other.conv.kernel[...])
        model.eval(), other.eval()
        oracle.assert_close(jax.jit(fast)(X), other(X))

    def test_a_function_may_make_modules_and_change_those_it_closes_over(self, nnx, build):
        ours, stock = jops.accelerate(build)(), build()
        jops.accelerate(lambda x: ours(x))(X), stock(X)
        oracle.assert_close(ours(X), stock(X))
        assert_same(nnx.state(ours, nnx.BatchStat), nnx.state(stock, nnx.BatchStat))


class TestLinen:
    @pytest.fixture
    def build(self):
        nn = pytest.importorskip("flax.linen")

        class Backbone(nn.Module):
            @nn.compact
            def __call__(self, x, train=True):
                x = nn.BatchNorm(not train)(nn.Conv(2, (3, 3))(x))
                self.sow("intermediates", "normed", x)
                return nn.Dropout(0.1)(x, not train)

            def pooled(self, x):
                return nn.avg_pool(self(x, False), (2, 2))

        def build(where, wrap):
            class Compact(nn.Module):
                @nn.compact
                def __call__(self, x):
                    return wrap(Backbone())(wrap(nn.Conv(2, (1, 1)))(wrap(Backbone())(x)))

            class Setup(nn.Module):
                def setup(self):
                    self.backbone = wrap(Backbone())

                def __call__(self, x):
                    return self.backbone(self.backbone(x))

            return {
                "alone": lambda: wrap(Backbone()),
                "compact": Compact,
                "setup": Setup,
                "attribute": lambda: nn.Sequential([wrap(Backbone())]),
                "remat": lambda: wrap(nn.remat(Backbone)()),
            }[where]()

        return build

    @pytest.mark.parametrize("where", ["alone", "compact", "setup", "attribute", "remat"])
    def test_trains(self, build, where):
        def train(wrap):
            net, losses, key = build(where, wrap), [], jax.random.key(0)
            state = first = net.init(key, X)
            apply = functools.partial(
                net.apply, rngs={"dropout": key}, mutable=True, capture_intermediates=True
            )

            def loss(parameters, state):
                y, state = apply({**state, "params": parameters}, X)
                return error(y), state

            for _ in range(STEPS):
                step = jax.jit(jax.value_and_grad(loss, has_aux=True))
                (value, state), grads = step(state["params"], state)
                state["params"] = descended(state["params"], grads)
                losses.append(value)
            assert bool(stock_ops(apply, first, X)) == (wrap is unchanged)
            return losses, first, state

        assert_trains_alike(train)

    def test_is_still_the_module(self, build):
        model = build("alone", unchanged)
        fast, variables = jops.accelerate(model), model.init(jax.random.key(0), X)
        assert isinstance(fast, type(model))
        for method in ("pooled", fast.pooled, type(model).pooled):
            assert_replaced(functools.partial(fast.apply, method=method), variables, X)
        bound = model.bind(variables)
        oracle.assert_close(jax.jit(jops.accelerate(bound).pooled)(X), bound.pooled(X))
        actual = jax.jit(jops.accelerate(bound), static_argnums=1)(X, False)
        oracle.assert_close(actual, bound(X, False))


class TestKeras:
    @pytest.fixture
    def keras(self):
        return pytest.importorskip("keras")

    def build(self, keras):
        keras.utils.set_random_seed(0)
        layers = keras.layers
        return keras.Sequential(
            [
                keras.Input(X.shape[1:]),
                *(layers.Conv2D(4, 3), layers.BatchNormalization(), layers.MaxPool2D()),
                *(layers.Dropout(0.1), layers.GlobalAvgPool2D()),
            ]
        )

    @pytest.mark.parametrize("where", ["alone", "nested", "stateless_call"])
    def test_trains(self, keras, where):
        def train(wrap):
            net = self.build(keras)
            if where == "stateless_call":
                net.stateless_call = wrap(net.stateless_call)
            else:
                net = keras.Sequential([wrap(net)]) if where == "nested" else wrap(net)
            net.compile(keras.optimizers.SGD(0.05), "mse")
            history = net.fit(X, np.zeros((4, 4)), epochs=STEPS, shuffle=False, verbose=0)
            if where != "stateless_call":
                assert bool(stock_ops(net, X)) == (wrap is unchanged)
            return history.history["loss"], net.get_weights()

        assert_trains_alike(train)

    def test_is_still_the_model(self, keras, tmp_path):
        model, stock = self.build(keras), self.build(keras)
        fast = jops.accelerate(model)
        oracle.assert_close(fast(X, training=True), stock(X, training=True))
        oracle.assert_close(model(X), stock(X))
        fast.save(tmp_path / "model.keras")
        oracle.assert_close(keras.saving.load_model(tmp_path / "model.keras")(X), stock(X))


class TestHaiku:
    @pytest.fixture
    def hk(self):
        return pytest.importorskip("haiku")

    @pytest.mark.parametrize("where", ["apply", "function", "module"])
    def test_trains(self, hk, where):
        def train(wrap):
            at = {"apply": unchanged, "function": unchanged, "module": unchanged, where: wrap}

            def forward(x):
                x = hk.BatchNorm(True, True, 0.9)(at["module"](hk.Conv2D(4, 3))(x), True)
                return hk.dropout(hk.next_rng_key(), 0.1, x)

            net, key, losses = (
                hk.transform_with_state(at["function"](forward)),
                jax.random.key(0),
                [],
            )
            parameters, state = net.init(key, X)

            def loss(parameters, state):
                y, state = at["apply"](net.apply)(parameters, state, key, X)
                return error(y), state

            for _ in range(STEPS):
                step = jax.jit(jax.value_and_grad(loss, has_aux=True))
                (value, state), grads = step(parameters, state)
                parameters = descended(parameters, grads)
                losses.append(value)
            assert bool(stock_ops(loss, parameters, state)) == (wrap is unchanged)
            return losses, parameters, state

        assert_trains_alike(train)

    def test_a_transformed_pair_gets_the_line_that_works(self, hk):
        with pytest.raises(TypeError, match=r"jops\.accelerate\(fn\.apply\)"):
            jops.accelerate(hk.transform(lambda x: x))

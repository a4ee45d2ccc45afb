"""The ONNX frontend against ONNX's own node tests and ONNX Runtime."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jops.compat.onnx import run_node
from jops.compat.onnx.nodes import Node
from jops.compat.onnx.operators import ON_KNOWN_VALUES, OPERATORS, find
from jops.compat.onnx.values import Known, in_jax
from tests.samples import flat, normal

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")
make_node = onnx.helper.make_node

# This case's expected values count ceil mode's overhang in the divisor. PyTorch and
# ONNX Runtime do not, so it is compared with ONNX Runtime instead.
COUNTS_OVERHANG = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@functools.cache
def official_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    return [c for c in cases if len(c.model.graph.node) == 1 and "expanded" not in c.name]


def as_numpy(value):
    return (
        onnx.numpy_helper.to_array(value)
        if isinstance(value, onnx.TensorProto)
        else np.asarray(value)
    )


def with_runtime(node, *inputs):
    def typed(name, x):
        return onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
        )

    outputs = list(map(onnx.helper.make_empty_tensor_value_info, node.output))
    graph = onnx.helper.make_graph(
        [node], "one node", list(map(typed, node.input, inputs)), outputs
    )
    model = onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", 22)], ir_version=10
    )
    session = runtime.InferenceSession(model.SerializeToString())
    return session.run(None, dict(zip(node.input, inputs, strict=True)))


def is_in_scope(case):
    """Tensors of numbers, with no random draws. Narrow types are for the quantizers only."""
    graph = case.model.graph
    kinds = {each.type.tensor_type.elem_type for each in (*graph.input, *graph.output)}
    is_narrow = max(kinds) > onnx.TensorProto.BFLOAT16 and "Linear" not in graph.node[0].op_type
    is_missing = "scatternd_mean" in case.name  # jops refuses that reduction.
    is_random = "training_dropout" in case.name and "zero_ratio" not in case.name
    return not (kinds & {0, onnx.TensorProto.STRING} or is_narrow or is_missing or is_random)


@pytest.mark.parametrize("op", [op for op in OPERATORS if "." not in op])
def test_official_cases(op):
    cases = [case for case in official_cases() if case.model.graph.node[0].op_type == op]
    cases = list(filter(is_in_scope, cases))
    assert cases
    for case in cases:
        proto = case.model.graph.node[0]
        inputs, expected = (list(map(as_numpy, each)) for each in case.data_sets[0])
        if case.name == COUNTS_OVERHANG:
            expected = with_runtime(proto, *inputs)
        node = Node.of(proto, find(op, case.model.opset_import[0].version))
        given = dict(zip(filter(None, node.inputs), inputs, strict=True))
        known = {name: given.pop(name) for name in node.inputs_that_are(Known)}

        def run(given, node=node, known=known):
            return list(map(in_jax, node(*map((given | known).get, node.inputs))))

        with jax.enable_x64(any(each.dtype.itemsize == 8 for each in given.values())):
            # Known values take another path than traced ones.
            for results in (jax.jit(run)(given), *[run(given)] * (op in ON_KNOWN_VALUES)):
                for a, e in zip(results, expected, strict=True):
                    assert a.dtype == jax.dtypes.canonicalize_dtype(e.dtype), case.name
                    a, e = np.asarray(a).astype(float), e.astype(float)
                    np.testing.assert_allclose(
                        a, e, case.rtol, case.atol, err_msg=case.name, strict=True
                    )


def random_conv(rng, x_type, w_type):
    rank, groups = rng.integers(1, 4), int(rng.choice([1, 2, 8]))
    x = normal(rng, 2, 8, *rng.integers(6, 9, rank), dtype=x_type)
    # Without VNNI, ONNX Runtime adds pairs of uint8 x int8 products in 16 bits.
    w = normal(rng, 16, 8 // groups, *rng.integers(1, 4, rank), dtype=w_type) // 2
    sizes = {"strides": (1, 3, rank), "dilations": (1, 3, rank), "pads": (0, 3, 2 * rank)}
    return (
        x,
        w,
        {"group": groups}
        | {name: rng.integers(*each).tolist() for name, each in sizes.items()},
    )


PAIRS = [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)]


@pytest.mark.parametrize("sample", range(3))
@pytest.mark.parametrize(("x_type", "w_type"), PAIRS)
def test_conv_integer(rng, x_type, w_type, sample):
    x, w, attributes = random_conv(rng, x_type, w_type)
    inputs = (x, w, np.array(x.flat[0]), np.array(w.flat[0]))
    node = make_node("ConvInteger", list("abcd"), ["y"], **attributes)
    np.testing.assert_array_equal(
        jax.jit(functools.partial(run_node, node))(*inputs)[0],
        with_runtime(node, *inputs)[0],
        strict=True,
    )


@pytest.mark.parametrize("sample", range(3))
@pytest.mark.parametrize(("x_type", "w_type"), PAIRS)
def test_qlinear_conv(rng, x_type, w_type, sample):
    x, w, attributes = random_conv(rng, x_type, w_type)
    x_scale, w_scale, y_scale = (
        rng.uniform(*each).astype("f")
        for each in [(0.01, 0.1, ()), (0.01, 0.02, 16), (0.2, 0.4, ())]
    )
    bias = rng.integers(-5000, 5000, 16, np.int32)
    inputs = (
        x,
        x_scale,
        np.array(x.flat[0]),
        w,
        w_scale,
        np.array(w.flat[0]),
        y_scale,
        np.array(60, x_type),
        bias,
    )
    node = make_node("QLinearConv", list("abcdefghi"), ["y"], **attributes)
    np.testing.assert_array_equal(
        run_node(node, *inputs)[0], with_runtime(node, *inputs)[0], strict=True
    )


@pytest.mark.parametrize("order", [0, 1])
def test_indices_count_through_the_tensor(rng, order):
    node = make_node(
        "MaxPool",
        ["x"],
        ["y", "i"],
        kernel_shape=[2, 3],
        storage_order=order,
        pads=[1, 0, 0, 1],
    )
    x = normal(rng, 2, 3, 4, 5)
    jax.tree.map(np.testing.assert_array_equal, list(run_node(node, x)), with_runtime(node, x))


@pytest.mark.parametrize(
    "attributes",
    [
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"output_shape": [4]},
        {"output_shape": [6]},
        {"output_shape": [4], "output_padding": [1]},
    ],
    ids=str,
)
def test_transposed_sizes(attributes):
    node = make_node("ConvTranspose", ["x", "w"], ["y"], strides=[2], **attributes)
    inputs = np.array([[[1, 2]]], "f"), np.array([[[1, 10, 100]]], "f")
    np.testing.assert_array_equal(run_node(node, *inputs)[0], with_runtime(node, *inputs)[0])


def test_gradient_and_unnamed_input():
    node = make_node("Conv", ["x", "w", ""], ["y"])
    grad = jax.grad(lambda x, *rest: run_node(node, x, jnp.ones((1, 1, 2)), *rest)[0].sum())
    assert flat(grad(jnp.ones((1, 1, 3)))) == flat(grad(jnp.ones((1, 1, 3)), None)) == [1, 2, 1]


@pytest.mark.parametrize(
    ("node", "name"),
    [(("LSTM", {}), "LSTM"), (("MaxPool", {"kernel_shape": [2], "divisor": 2}), "divisor")],
)
def test_the_unsupported_is_named(node, name):
    with pytest.raises(TypeError, match=f"`{name}`"):
        run_node(make_node(node[0], ["x"], ["y"], **node[1]), jnp.ones((1, 1, 4)))


def test_a_channel_with_a_weight_scale_of_zero():
    one, zero = np.array(1, "f"), np.array(0, "B")
    x, w = np.full((1, 1, 2), 3, "B"), np.full((2, 1, 2), 2, "B")
    inputs = (x, one, zero, w, np.array([0, 1], "f"), zero, one, np.array(7, "B"))
    assert flat(run_node(make_node("QLinearConv", list("abcdefgh"), ["y"]), *inputs)[0]) == [
        7,
        19,
    ]


def test_a_wide_integer_convolution():
    ones = np.ones((1, 4096, 3, 3), "B")
    assert flat(run_node(make_node("ConvInteger", ["x", "w"], ["y"]), ones, ones)[0]) == [36864]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("INT4", [-8, -2, 0, 2, 7, 7]),
        ("UINT4", [0, 0, 0, 2, 7, 15]),
        ("INT2", [-2, -2, 0, 1, 1, 1]),
        ("UINT2", [0, 0, 0, 2, 3, 3]),
        ("FLOAT4E2M1", [-6, -1.5, 0.5, 2, 6, 6]),
    ],
)
def test_narrow_output_types(name, expected):
    number = getattr(onnx.TensorProto, name)
    node = make_node("QuantizeLinear", ["x", "s"], ["y"], output_dtype=number)
    (y,) = run_node(node, np.array([-9, -1.5, 0.5, 2.5, 6.6, 20], "f"), np.array(1, "f"))
    assert y.dtype == onnx.helper.tensor_dtype_to_np_dtype(number)
    assert flat(y.astype("f")) == expected


@pytest.mark.parametrize("dtype", ["float8_e8m0fnu", "int32"])
def test_scales_with_no_arithmetic_of_their_own(dtype):
    x, scale = np.array([-9.5, -2.5, 3.7, 100], "f"), np.array(2, dtype)
    node = make_node("QuantizeLinear", ["x", "s", "z"], ["y"])
    assert flat(run_node(node, x, scale, np.array(0, "b"))[0]) == [-5, -1, 2, 50]
    node = make_node("DequantizeLinear", ["x", "s"], ["y"])
    assert flat(run_node(node, np.array([-1.5, 3], "float8_e4m3fn"), scale)[0]) == [-3, 6]


@pytest.mark.parametrize("op", ["AveragePool", "LpPool"])
@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("size", [7, 9, 11, 12])
def test_same_padding_that_is_negative(op, auto_pad, size):
    node = make_node(op, ["x"], ["y"], kernel_shape=[2], strides=[6], auto_pad=auto_pad)
    x = np.arange(1, size + 1, dtype="f").reshape(1, 1, -1)
    np.testing.assert_allclose(run_node(node, x)[0], with_runtime(node, x)[0], rtol=1e-6)

"""Any argument of any public function may be wrong, and the error names it."""

import inspect
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jops

PACKAGE = pathlib.Path(jops.__file__).parent
X, W, ONES = np.ones((2, 6, 5, 4), "f"), np.ones((3, 2, 4, 4), "f"), np.ones(4, "f")
BYTES = {"x": X.astype(np.int8), "w": W.astype(np.int8)}
VALID = {
    **{
        name: {"x": X, "w": W}
        for name in (
            "conv",
            "conv_transpose",
            "depthwise_conv",
            "fused_conv",
            "stream_conv",
            "stream_conv_transpose",
        )
    },
    **{
        name: {"x": X, "window": 2}
        for name in ("max_pool", "avg_pool", "sum_pool", "lp_pool", "min_pool", "unfold")
    },
    "fold": {"patches": X, "output_size": (7, 6), "window": 2},
    "deform_conv": {"x": X, "w": W, "offsets": np.ones((2, 4, 4, 12), "f")},
    "resize": {"x": X, "output_size": 4, "method": "linear"},
    "pixel_shuffle": {"x": X, "factor": 2},
    "pixel_unshuffle": {"x": X, "factor": (2, 1)},
    **{name: {"x": X} for name in ("global_avg_pool", "global_max_pool")},
    **{name: {"x": X, "output_size": 4} for name in ("adaptive_avg_pool", "adaptive_max_pool")},
    **{name: {"x": X, "scale": 0.5} for name in ("quantize", "fake_quantize")},
    "dequantize": {"q": BYTES["x"], "scale": 0.5},
    "quantized_conv": BYTES | {"x_scale": 0.5, "w_scale": ONES, "out_scale": 2.0},
    "fold_batch_norm": {"w": W, "bias": None, "epsilon": 0.1, "kernel_layout": "HWIO"}
    | dict.fromkeys(("mean", "var", "scale", "offset"), ONES),
    "max_unpool": {"y": X, "indices": X.astype(int), "window": 2},
    "transpose": {"x": X, "perm": (0, 2, 1, 3)},
    "convert_layout": {"x": X, "source": "NHWC", "target": "NCHW2c"},
    "kernel_shape": {"in_channels": 4, "out_channels": 8, "window": (3, 3)},
    "conv_general_dilated": {"lhs": X, "rhs": W, "window_strides": (1, 1), "padding": "SAME"}
    | {"dimension_numbers": ("NHWC", "HWIO", "NHWC")},
}

PROGRAMS = {"accelerate": (), "freeze": (), "quantize_model": ([X],), "summary": ()}

small = st.integers(-3, 7)
arrays = st.builds(
    np.ones,
    st.lists(st.sampled_from([0, 1, 2, 4, 4, 5]), max_size=5),
    st.sampled_from(["f", "f", "e", "F", "b", "B", "i", "?", "U1", "O"]),
)
WRONG = st.one_of(
    small,
    arrays,
    st.lists(small | st.lists(small, max_size=3), max_size=4),
    st.text("NCHWDIOM.c24h", max_size=6),
    st.sampled_from(
        ["NCHW", "HWC", "...C", "C...W", "OIHW", "NHWC4c", "same", "xla", "int8", "relu"]
    ),
    st.sampled_from(
        [None, True, 1.5, -0.5, np.nan, 2**40, {}, {1}, b"NHWC", object(), np.int8, len]
    ),
)


def test_every_function_is_covered():
    assert {*VALID, *PROGRAMS, "ShapeError"} == set(jops.__all__)


@pytest.mark.parametrize("name", VALID)
@settings(max_examples=150)
@given(data=st.data())
def test_a_result_or_a_clear_error(name, data):
    function = getattr(jops, name)
    parameters = list(inspect.signature(function).parameters)
    changes = data.draw(
        st.dictionaries(st.sampled_from(parameters), WRONG, min_size=1, max_size=2)
    )
    if callable(changes.get("activation")):
        changes["activation"] = jnp.sin
    results = []
    try:
        # Tracing and lowering run all of jops's code, at a fraction of the cost of compiling.
        jax.jit(lambda: results.append(r := function(**VALID[name] | changes)) or r).lower()
    except (jops.ShapeError, TypeError) as error:
        message, source = str(error), inspect.trace()[-1].filename
        if isinstance(error, TypeError):
            assert pathlib.Path(source).is_relative_to(PACKAGE) or message.startswith(
                f"{name}: `"
            )
        assert set(re.findall(r"`(\w+)`", message)) & set(parameters), message
    else:
        given_empty = any(
            v.size == 0 if isinstance(v, np.ndarray) else "[]" in repr(v)
            for v in changes.values()
        )
        # The state of a stream may be empty.
        arrays = jax.tree.leaves(results)[: 1 if "stream" in name else None]
        assert given_empty or all(map(np.size, arrays))


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_must_be_callable(name):
    with pytest.raises(TypeError, match="`fn`"):
        getattr(jops, name)(3, *PROGRAMS[name])

"""Runs a function as it is, and replaces its stock ops as JAX binds them.

No value is wrapped or made abstract, so the function sees, stores and returns just what
it would have otherwise.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend import linear_util
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    Primitive,
    jaxprs_in_params,
    set_current_trace,
    take_current_trace,
)

from jops.programs import stock, subclasses
from jops.programs.jaxprs import HIGH_LEVEL, is_jops_call, opened

P = ParamSpec("P")
R = TypeVar("R")

SCOPE = "jops_accelerate"
CALLS = ("jit", "closed_call", "eval_jaxpr", "checkpoint", "remat2", "cond")
LOOPS = ("scan", "while")
WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "shard_map", HIGH_LEVEL)
"""These are bound with Python functions, and the others with traced programs."""
ENTERED = (*CALLS, *LOOPS, *WITH_RULES)

_HIGH_LEVEL_RULES = (
    *("expand", "jvp", "lin", "linearized", "transpose", "batch"),
    *("vjp_fwd", "vjp_bwd", "vjp_bwd_retval"),
)
# Without it, an eager call of a jitted function would find its stock executable.
_intercepting = jax.make_user_context(False)


def intercepted(fn: Callable[P, R]) -> Callable[P, R]:
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        with take_current_trace() as parent:
            pass
        if isinstance(parent, _Interceptor):
            return fn(*args, **kwargs)
        if parent not in _INTERCEPTORS:
            _INTERCEPTORS[parent] = _Interceptor(parent)
        with set_current_trace(_INTERCEPTORS[parent]), _intercepting(parent is _EAGER):
            return fn(*args, **kwargs)

    return run


class _Interceptor(jax.core.Trace):
    """Passes each primitive on to the trace that was current before it.

    It is equal to that trace, because an NNX object may change only in the trace that it
    was made in.
    """

    def __init__(self, parent: jax.core.Trace) -> None:
        super().__init__()
        self._parent, self._hash = weakref.ref(parent), hash(parent)
        self.requires_low = parent.requires_low
        self._last_pad: stock.Pad | None = None

    @property
    def parent_trace(self) -> Any:
        return self._parent()

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.parent_trace

    def __hash__(self) -> int:
        return self._hash

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parent_trace, name)

    def stage_value(self, val: Any) -> Any:
        with set_current_trace(self.parent_trace):
            return self.parent_trace.stage_value(val)

    def _bind(self, primitive: Primitive, args: Sequence[Any], **params: Any) -> Any:
        with set_current_trace(self.parent_trace), _intercepting(False):
            return primitive.bind(*args, **params)

    def process_primitive(self, primitive: Primitive, args: Any, params: Any, /) -> Any:
        pad, self._last_pad = self._last_pad, None
        if primitive.name in stock.NAMES:
            with set_current_trace(self.parent_trace), _intercepting(False):
                return _replaced(primitive, args, params, pad)
        if primitive.name == HIGH_LEVEL:
            rules = params["_prim"]
            params = {"_prim": subclasses.viewed_as(rules, _intercepted_rules(rules.__class__))}
        elif _has_stock_ops(primitive, params):
            params = {name: _rewritten(value) for name, value in params.items()}
        result = self._bind(primitive, args, **params)
        if primitive.name == "pad":
            self._last_pad = stock.Pad.of(result, args[0], args[1], params["padding_config"])
        return result

    def process_call(self, primitive: Any, f: Any, args: Any, params: Any, /) -> Any:
        return self._bind(primitive, args, subfuns=_wrapped(f), **params)

    def process_custom_jvp_call(self, primitive: Any, /, *operands: Any, **params: Any) -> Any:
        *functions, args = operands
        return self._bind(primitive, args, subfuns=_wrapped(*functions), **params)

    process_custom_vjp_call = process_custom_jvp_call

    def process_shard_map(self, primitive: Any, f: Any, args: Any, /, **params: Any) -> Any:
        return self._bind(primitive, args, subfuns=(intercepted(f),), **params)


# Each lives as long as its parent, since NNX objects made under it refer to it weakly.
_INTERCEPTORS: weakref.WeakKeyDictionary[Any, _Interceptor] = weakref.WeakKeyDictionary()
with jax.core.eval_context(), take_current_trace() as _EAGER:
    pass


def _replaced(
    primitive: Primitive, args: Sequence[Any], params: Mapping[str, Any], pad: stock.Pad | None
) -> Any:
    results, _ = primitive.abstract_eval(*map(jax.typeof, args), **params)
    op = stock.Op(primitive.name, params, tuple(map(jax.typeof, args)), results)
    if stock.refusal(op):
        return primitive.bind(*args, **params)
    with jax.named_scope(SCOPE):
        return stock.replace(op, args, pad)


def _wrapped(*functions: linear_util.WrappedFun) -> tuple[linear_util.WrappedFun, ...]:
    return tuple(
        linear_util.wrap_init(intercepted(f.call_wrapped), debug_info=f.debug_info)
        for f in functions
    )


@functools.cache
def _intercepted_rules(cls: type) -> type:
    if "intercepted" in vars(cls):
        return cls
    # JAX's base class asks which of its rules have been overridden.
    rules = set(_HIGH_LEVEL_RULES) & set(subclasses.public_methods(cls, cls.__mro__[-2]))
    return subclasses.subclass(cls, rules, lambda _, rule: intercepted(rule), intercepted=True)


def _has_stock_ops(primitive: Primitive, params: Mapping[str, Any]) -> bool:
    # A derivative of the user's may convolve even where its function does not.
    if primitive.name in (*stock.NAMES, *WITH_RULES):
        return True
    if primitive.name not in ENTERED or is_jops_call(primitive, params):
        return False
    return any(
        _has_stock_ops(eqn.primitive, eqn.params)
        for program in jaxprs_in_params(params)
        for eqn in program.eqns
    )


# JAX finds compiled code by the identity of a program, so each is rewritten once.
_REWRITTEN: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _rewritten(param: Any) -> Any:
    if type(param) is tuple:
        return tuple(map(_rewritten, param))
    if not isinstance(param, Jaxpr | ClosedJaxpr):
        return param
    if param not in _REWRITTEN:
        jaxpr = opened(param)
        run = functools.partial(jax.core.eval_jaxpr, jaxpr, getattr(param, "consts", ()))
        closed = jax.make_jaxpr(intercepted(run))(*(each.aval for each in jaxpr.invars))
        _REWRITTEN[param] = closed if isinstance(param, ClosedJaxpr) else opened(closed)
    return _REWRITTEN[param]

"""Runs a function as it is, and replaces its stock ops as JAX binds them.

No value is wrapped or made abstract, so the function sees, stores and returns just what
it would have otherwise. While it is staged, a `Recorder` also fuses what follows those ops.
"""

import contextlib
import functools
import operator
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import linear_util
from jax.extend.core import (
    Jaxpr,
    Primitive,
    jaxprs_in_params,
    set_current_trace,
    take_current_trace,
)

from jops.lowerings import formulas
from jops.ops.dispatch import PREFIX
from jops.primitives.base import is_staged
from jops.primitives.sampling import resample_p
from jops.programs import stock, subclasses
from jops.programs.chains import ROOTS, Recorder
from jops.programs.jaxprs import HIGH_LEVEL, is_jops_call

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
unfused = jax.make_user_context(False)
"""While it is set, each op stays a call of its own, as `summary` reads them."""


def intercepted[**P, R](fn: Callable[P, R], changes_weights: bool = False) -> Callable[P, R]:
    """With `changes_weights`, known scales of channels are folded into known weights."""

    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        with take_current_trace() as parent:
            pass
        if isinstance(parent, _Interceptor) and not changes_weights:
            return fn(*args, **kwargs)
        if parent not in _INTERCEPTORS:
            _INTERCEPTORS[parent] = _Interceptor(parent)
        # A step that is skipped would have run already, and accelerators fuse by themselves.
        is_fused = changes_weights or (jax.default_backend() == "cpu" and not unfused.value)
        is_fused = is_fused and parent is not _EAGER and is_staged()
        interceptor = _INTERCEPTORS[parent]
        with interceptor.recording(Recorder(changes_weights) if is_fused else None):
            with set_current_trace(interceptor), _intercepting(parent is _EAGER):
                result = fn(*args, **kwargs)
            return interceptor.fused_within(result)

    return run


def mark_as_shared(value: Any) -> None:
    """Says that more than one step will read a value."""
    with take_current_trace() as trace:
        if isinstance(trace, _Interceptor) and trace.recorder:
            trace.recorder.mark_as_shared(value)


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
        self.recorder: Recorder | None = None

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

    @contextlib.contextmanager
    def recording(self, recorder: Recorder | None) -> Iterator[None]:
        before, self.recorder = self.recorder, recorder
        try:
            yield
        finally:
            self.recorder = before

    @contextlib.contextmanager
    def _in_parent(self) -> Iterator[None]:
        with set_current_trace(self.parent_trace), _intercepting(False):
            yield

    def fused_within(self, result: Any) -> Any:
        """Lists and dicts keep their identity. Arrays in other objects stay unfused."""
        if not self.recorder:
            return result
        if type(result) in (list, dict):
            for key in list(result) if type(result) is dict else range(len(result)):
                result[key] = self.fused_within(result[key])
        elif type(result) is tuple:
            parts = tuple(map(self.fused_within, result))
            return result if all(map(operator.is_, parts, result)) else parts
        with self._in_parent():
            return self.recorder.fused(result)

    def _bind(self, primitive: Primitive, args: Sequence[Any], **params: Any) -> Any:
        with self._in_parent():
            return primitive.bind(
                *map(self.recorder.fused, args) if self.recorder else args, **params
            )

    def process_primitive(self, primitive: Primitive, args: Any, params: Any, /) -> Any:
        pad, self._last_pad = self._last_pad, None
        if primitive.name in stock.NAMES:
            return self._replace(primitive, args, params, pad)
        if self.recorder and primitive.name == "jit" and self._looks_inside(args, params):
            with set_current_trace(self):
                return jax.core.eval_jaxpr(params["jaxpr"], params["jaxpr"].consts, *args)
        if primitive.name == HIGH_LEVEL:
            rules = params["_prim"]
            params = {"_prim": subclasses.viewed_as(rules, _intercepted_rules(rules.__class__))}
        elif not is_jops_call(primitive, params) and _has_windows(primitive, params):
            params = {name: _rewritten(value) for name, value in params.items()}
        with self._in_parent():
            bind = functools.partial(primitive.bind, **params)
            result = (
                self.recorder.process(primitive, args, params, bind)
                if self.recorder
                else bind(*args)
            )
            if primitive.name == "pad":
                self._last_pad = stock.Pad.of(
                    result, args[0], args[1], params["padding_config"]
                )
        return result

    def _replace(
        self, primitive: Primitive, args: Any, params: Any, pad: stock.Pad | None
    ) -> Any:
        with self._in_parent():
            results, _ = primitive.abstract_eval(*map(jax.typeof, args), **params)
        op = stock.Op(primitive.name, params, tuple(map(jax.typeof, args)), results)
        if stock.refusal(op):
            return self._bind(primitive, args, **params)
        with (
            set_current_trace(self) if self.recorder else self._in_parent(),
            jax.named_scope(SCOPE),
        ):
            return stock.replace(op, args, pad)

    def _looks_inside(self, args: Sequence[Any], params: Mapping[str, Any]) -> bool:
        """Whether a jitted function is jops's or JAX's, and may start or continue a chain."""
        jaxpr = params["jaxpr"]
        if params["name"].startswith(PREFIX):
            return any(eqn.primitive in (*ROOTS, resample_p) for eqn in jaxpr.eqns)
        is_own = (jaxpr.debug_info.func_filename or "").startswith(jax.__path__[0] + os.sep)
        assert self.recorder
        return is_own and (len(jaxpr.eqns) <= 4 or any(map(self.recorder.is_chained, args)))

    def process_call(self, primitive: Any, f: Any, args: Any, params: Any, /) -> Any:
        return self._bind(primitive, args, subfuns=_wrapped(f), **params)

    def process_custom_jvp_call(self, primitive: Any, /, *operands: Any, **params: Any) -> Any:
        *functions, args = operands
        name = formulas.name_of_custom(functions[0].debug_info)
        formula = formulas.of_activation(name) if name else None
        if not (self.recorder and formula) or jax.typeof(args[0]).dtype not in formulas.FLOATS:
            return self._bind(primitive, args, subfuns=_wrapped(*functions), **params)

        def bind(x: Any) -> Any:
            return primitive.bind(x, subfuns=tuple(functions), **params)[0]

        with self._in_parent():
            return [self.recorder.elementwise(formula, args, bind)]

    process_custom_vjp_call = process_custom_jvp_call

    def process_shard_map(self, primitive: Any, f: Any, args: Any, /, **params: Any) -> Any:
        return self._bind(primitive, args, subfuns=(intercepted(f),), **params)


# Each lives as long as its parent, since NNX objects made under it refer to it weakly.
_INTERCEPTORS: weakref.WeakKeyDictionary[Any, _Interceptor] = weakref.WeakKeyDictionary()
with jax.core.eval_context(), take_current_trace() as _EAGER:
    pass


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


def _has_windows(primitive: Primitive, params: Mapping[str, Any]) -> bool:
    # A derivative of the user's may convolve even where its function does not.
    if primitive.name in (*stock.NAMES, *WITH_RULES):
        return True
    if primitive.name not in ENTERED or is_jops_call(primitive, params):
        return is_jops_call(primitive, params)
    return any(
        _has_windows(eqn.primitive, eqn.params)
        for program in jaxprs_in_params(params)
        for eqn in program.eqns
    )


# JAX finds compiled code by the identity of a program, so each is rewritten once.
_REWRITTEN: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _rewritten(param: Any) -> Any:
    if type(param) is tuple:
        return tuple(map(_rewritten, param))
    if not isinstance(param, Jaxpr):
        return param
    if unfused.value not in _REWRITTEN.setdefault(param, {}):
        run = functools.partial(jax.core.eval_jaxpr, param, param.consts)
        _REWRITTEN[param][unfused.value] = jax.make_jaxpr(intercepted(run))(*param.in_avals)
    return _REWRITTEN[param][unfused.value]

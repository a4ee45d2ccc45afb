"""Copies of models that later training does not change, and the arrays of a call."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jops.programs.modules import library_of


class Others(NamedTuple):
    """What is left of a call's arguments without their arrays."""

    structure: Any
    leaves: tuple[tuple[int, type, Any], ...]

    def call(self, function: Callable[..., Any], *arrays: jax.Array) -> Any:
        leaves = list(arrays)
        for position, _, leaf in self.leaves:
            leaves.insert(position, leaf)
        args, kwargs = self.structure.unflatten(leaves)
        return function(*args, **kwargs)


def split_arrays(call: tuple[Sequence[Any], dict[str, Any]]) -> tuple[list[Any], Others]:
    leaves, structure = jax.tree.flatten(call)
    kinds = jax.Array | np.ndarray | np.generic
    others = ((i, type(x), x) for i, x in enumerate(leaves) if not isinstance(x, kinds))
    return [x for x in leaves if isinstance(x, kinds)], Others(structure, tuple(others))


def taken(fn: Any, op: str) -> Callable[..., Any]:
    if not callable(fn) or (library_of(fn) == "flax.linen" and fn.scope is None):
        fix = f" Write `{op}(functools.partial(fn.apply, variables))`." * hasattr(fn, "apply")
        kind = type(fn).__name__
        raise TypeError(f"{op}: `fn` must be callable and hold its weights, not a {kind}.{fix}")
    restorers: list[Callable[[], None]] = []
    make = _copier(fn, op, restorers)

    def model(*args: Any, **kwargs: Any) -> Any:
        try:
            return make()(*args, **kwargs)
        finally:
            while restorers:
                restorers.pop()()

    return model


def _copier(value: Any, op: str, after: list[Callable[[], None]]) -> Callable[[], Any]:
    """Takes the snapshot now. Each call of the result builds an object from it."""
    copier = functools.partial(_copier, op=op, after=after)
    if type(value) is functools.partial:
        parts = copier((value.func, value.args, value.keywords))
        return lambda: _partial(*parts())
    if inspect.ismethod(value) and getattr(value.__self__, value.__name__, None) == value:
        owner = copier(value.__self__)
        return lambda: getattr(owner(), value.__name__)
    if library_of(value) == "flax.nnx":
        return _of_nnx(value, op, after)
    if library_of(value) == "keras":
        return _of_keras(value, op, after)
    leaves, structure = jax.tree.flatten(
        value, lambda x: x is not value and library_of(x) == "flax.nnx"
    )
    if len(leaves) == 1 and leaves[0] is value:
        copy = _copied(value)
        return lambda: copy
    makers = list(map(copier, leaves))
    return lambda: jax.tree.unflatten(structure, [make() for make in makers])


def _partial(function: Any, args: Any, keywords: Any) -> Any:
    return functools.partial(function, *args, **keywords)


def _copied(leaf: Any) -> Any:
    """A training step may donate the buffers of JAX's arrays."""
    if isinstance(leaf, jax.core.Tracer):
        return leaf
    if isinstance(leaf, jax.Array):
        return jax.device_put(leaf, may_alias=False)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _refuse_changes(paths: Sequence[str], op: str, fix: str) -> None:
    if paths:
        raise ValueError(f"{op}: the model changes its state `{paths[0]}`. {fix}")


def _of_nnx(module: Any, op: str, after: list[Callable[[], None]]) -> Callable[[], Any]:
    nnx: Any = sys.modules["flax.nnx"]
    graph, state = nnx.split(module)
    state = jax.tree.map(_copied, state)
    before = dict(jax.tree.leaves_with_path(state))

    def make() -> Any:
        copy = nnx.merge(graph, state, copy=True)

        def check() -> None:
            now = jax.tree.leaves_with_path(nnx.state(copy))
            changed = [path for path, leaf in now if leaf is not before.get(path)]
            names = [jax.tree_util.keystr(p[:-1], simple=True, separator=".") for p in changed]
            _refuse_changes(names, op, f"Call `model.eval()` before `{op}`.")

        after.append(check)
        return copy

    return make


def _of_keras(layer: Any, op: str, after: list[Callable[[], None]]) -> Callable[[], Any]:
    variables = [*layer.trainable_variables, *layer.non_trainable_variables]
    values = [(variable, _copied(variable.value)) for variable in variables]

    def make() -> Any:
        scope = sys.modules["keras"].StatelessScope(values).__enter__()
        before = [scope.get_current_value(variable) for variable in variables]

        def check() -> None:
            scope.__exit__(None, None, None)
            each = zip(variables, before, strict=True)
            changed = [v.path for v, value in each if scope.get_current_value(v) is not value]
            _refuse_changes(changed, op, "Call it with `training=False`.")

        after.append(check)
        return layer

    return make

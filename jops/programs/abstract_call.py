"""Traces a call without running it, and without changing its modules."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr

from jops.programs import subclasses
from jops.programs.interception import unfused

LAYER = "jops_layer:"
"""Starts the scope that holds an NNX module's path."""


def _mapped(tree: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """Maps the leaves of one kind. A dict keeps its order, so its keys need not sort."""

    def visit(node: Any) -> Any:
        if type(node) is dict:
            return {key: _mapped(value, kind, function) for key, value in node.items()}
        return function(node) if isinstance(node, kind) else node

    return jax.tree.map(
        visit, tree, is_leaf=lambda node: type(node) is dict or isinstance(node, kind)
    )


def _leaves(tree: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(tree, kind, lambda leaf: found.append(leaf) or leaf)  # type: ignore[func-returns-value]
    return found


def _filled(tree: Any, kind: Any, values: Any) -> Any:
    given = iter(values)
    return _mapped(tree, kind, lambda _: next(given))


def _unbound(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Brings out the arguments that a method or a partial holds."""
    if isinstance(fn, functools.partial):
        return _unbound(fn.func, fn.args + args, fn.keywords | kwargs)
    if inspect.ismethod(fn) and getattr(fn.__self__, fn.__name__, None) == fn:
        return functools.partial(_call_method, fn.__name__), (fn.__self__, *args), kwargs
    return fn, args, kwargs


def _call_method(name: str, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(instance, name)(*args, **kwargs)


def trace(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Jaxpr:
    """Only `jax.ShapeDtypeStruct`s become inputs. NNX objects are copied."""
    if not callable(fn):
        raise TypeError(f"`fn` must be callable, but got {fn!r}.")
    # Unless the caller has imported NNX, no argument can be one of its objects.
    nnx: Any = sys.modules.get("flax.nnx")
    stateful = (nnx.Pytree, nnx.Variable) if nnx else ()
    call = _unbound(fn, args, kwargs)
    objects = _leaves(call, stateful)
    graph, state = nnx.split(objects) if objects else (None, None)
    parts = (_mapped(call, stateful, lambda _: _Place()), state)

    def run(*arrays: jax.Array) -> list[jax.Array]:
        call, state = _filled(parts, jax.ShapeDtypeStruct, arrays)
        if objects:
            copies = nnx.merge(graph, state, copy=True)
            _name_layers(nnx, copies)
            call = _filled(call, _Place, copies)
        function, positional, named = call
        return _leaves(function(*positional, **named), jax.core.Tracer)

    with unfused(True):
        return jax.make_jaxpr(run)(*_leaves(parts, jax.ShapeDtypeStruct))


class _Place:
    """Where an NNX object was."""


def _name_layers(nnx: Any, objects: list[Any]) -> None:
    """NNX opens no named scopes, so each copy gets a class that opens its own."""
    for path, node in list(nnx.iter_graph(objects)):
        if path[1:] and isinstance(node, nnx.Module):
            scope = LAYER + ".".join(map(str, path[1:]))
            named = subclasses.subclass(
                type(node),
                subclasses.public_methods(type(node), nnx.Module),
                lambda _, method, scope=scope: jax.named_scope(scope)(method),  # type: ignore[misc]
            )
            object.__setattr__(node, "__class__", named)

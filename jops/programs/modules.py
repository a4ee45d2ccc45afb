"""Accelerates the modules of Flax, Equinox and Keras as instances of their own classes."""

import functools
import sys
from typing import Any

from jops.programs import subclasses
from jops.programs.interception import intercepted

_BASES = {"flax.nnx": "Module", "flax.linen": "Module", "equinox": "Module", "keras": "Layer"}
# Linen's `apply` can be given a method of the original class.
_INHERITED_ENTRIES = {"flax.linen": ("apply",)}


def library_of(value: Any) -> str | None:
    """A library that has not been imported has no instances."""
    for library, base in _BASES.items():
        if library in sys.modules and isinstance(value, getattr(sys.modules[library], base)):
            return library
    return None


def accelerated(module: Any) -> Any:
    if "_stock_class" in vars(type(module)):
        return module
    return subclasses.viewed_as(
        module, _accelerated_class(module.__class__, library_of(module))
    )


@functools.cache
def _accelerated_class(cls: Any, library: str) -> type:
    if library == "keras":
        # Keras's other methods reach the layers through this one, and keep their own `jit`.
        methods = ["call"]
    else:
        own = subclasses.public_methods(cls, getattr(sys.modules[library], _BASES[library]))
        methods = [*own, *_INHERITED_ENTRIES.get(library, ())]

    def __hash__(self: Any) -> int:
        # `jax.jit` hashes its function, which a module that holds arrays may refuse.
        try:
            return cls.__hash__(self)
        except TypeError:
            return id(self)

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        return accelerated, (subclasses.viewed_as(self, cls),)

    return subclasses.subclass(
        cls,
        methods,
        lambda _, method: intercepted(method),
        _stock_class=staticmethod(cls),
        __hash__=__hash__,
        __reduce_ex__=__reduce_ex__,
    )

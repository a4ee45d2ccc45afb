"""Changes what an object's methods do, and nothing else about it."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

Around = Callable[[str, Callable[..., Any]], Callable[..., Any]]
"""Takes a method's name and the bound method, and gives what is called in its place."""


def public_methods(cls: type, library: type = object) -> list[str]:
    """Those that `cls` and its bases define, apart from `library` and its bases."""
    owners = [base for base in cls.__mro__ if base not in library.__mro__]
    return sorted(
        name
        for name in {name for owner in owners for name in vars(owner)}
        if (name == "__call__" or not name.startswith("_"))
        and not isinstance(inspect.getattr_static(cls, name), staticmethod)
        and inspect.isfunction(getattr(cls, name, None))
    )


def subclass(cls: type, methods: Iterable[str], around: Around, **attributes: Any) -> type:
    """It has the name of `cls`, from which Linen and Keras make their paths."""

    def overriding(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(cls, name))
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return around(name, getattr(super(derived, self), name))(*args, **kwargs)

        # Linen would otherwise name the scope and capture the result a second time.
        vars(method)["nowrap"] = True
        return method

    names = {key: getattr(cls, key) for key in ("__module__", "__qualname__", "__doc__")}
    overrides = {name: overriding(name) for name in methods}
    metaclass: Any = type(cls)
    derived: Any = metaclass(cls.__name__, (cls,), names | overrides)
    # Linen replaces a `__hash__` that it finds when the class is made.
    for name, value in attributes.items():
        setattr(derived, name, value)
    return derived


def viewed_as[T](instance: T, cls: type) -> T:
    """An instance of `cls` that shares all attributes with `instance`."""
    view: Any = object.__new__(cls)
    object.__setattr__(view, "__dict__", vars(instance))
    return view

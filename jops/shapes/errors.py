"""The error that shape rules raise, and its wording for callers with other arguments."""

import contextlib
import re
from collections.abc import Iterator


class ShapeError(ValueError):
    """Shapes, layouts or window arguments do not fit together.

    It is raised while tracing, so `jax.jit` and `jax.eval_shape` raise it too.
    """

    _layout_advice = ""

    def advising(self, layouts: str) -> "ShapeError":
        """Adds a sentence that only a caller who chooses the layouts can use."""
        self.args = (f"{self}{layouts}",)
        self._layout_advice += layouts
        return self


@contextlib.contextmanager
def in_terms_of(caller: str | None, keep_layouts: bool = False, **names: str) -> Iterator[None]:
    """Rewords the errors of jops's functions for a layer or frontend that calls them.

    Args:
        caller: Its name, or None to leave the name of the function.
        keep_layouts: Whether it takes every layout that an error may suggest.
        **names: For each argument of the function, what the caller calls it.
    """
    try:
        yield
    except (ShapeError, TypeError) as error:
        message = str(error)
        if isinstance(error, ShapeError) and not keep_layouts:
            message = message.removesuffix(error._layout_advice)
        elif "layout" in names:
            message = re.sub(r'\blayout(?==")', names["layout"], message)
        message = re.sub(r"`(\w+)`", lambda name: f"`{names.get(name[1], name[1])}`", message)
        if caller and "`" in message:
            message = f"{caller}: {re.sub(_OP, '', message)}"
        error.args = (message,)
        raise


_OP = r"^\w+: "

"""Tables that print as text, and as HTML in Jupyter."""

import abc
import html
from typing import Any, ClassVar

from jops.shapes.layout import Shape


class Table(abc.ABC):
    headings: ClassVar[tuple[str, ...]]

    @abc.abstractmethod
    def _cells(self) -> list[list[str]]: ...

    @abc.abstractmethod
    def _total(self) -> str: ...

    def _lines(self) -> list[list[str]]:
        numbered = ([str(number), *cells] for number, cells in enumerate(self._cells(), 1))
        return [["#", *self.headings], *numbered]

    def __repr__(self) -> str:
        lines = self._lines()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*text, self._total()])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Any) -> str:
            items = (f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells)
            return f"<tr>{''.join(items)}</tr>"

        headings, *lines = self._lines()
        body = "".join(row("td", line) for line in lines)
        return (
            f"<table><caption>{html.escape(self._total())}</caption>"
            f"<thead>{row('th', headings)}</thead><tbody>{body}</tbody></table>"
        )


def times(shape: Shape) -> str:
    return "x".join(str(n) if isinstance(n, int) else f"({n})" for n in shape)


def amount(count: int) -> str:
    if isinstance(count, int):
        for unit, size in (("T", 10**12), ("G", 10**9), ("M", 10**6), ("k", 10**3)):
            if count >= size:
                return f"{count / size:.1f}{unit}"
    return str(count)

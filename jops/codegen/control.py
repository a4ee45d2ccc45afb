"""Loops, branches and variables.

`for i in loop(n)` runs its body once in Python, and `n` times in the kernel.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jops.codegen.function import writing
from jops.codegen.values import INDEX, Index, Value, as_value


class Variable:
    """A value that changes. LLVM keeps it in a register."""

    def __init__(self, initial: Any) -> None:
        self._like = as_value(initial)
        self._slot = writing().at_entry(f"alloca {self._like.type}", once=False)
        self.value = initial

    @property
    def value(self) -> Value:
        like = self._like
        name = writing().fresh(f"load {like.type}, ptr {self._slot}")
        return Value(name, like.element, like.lanes)

    @value.setter
    def value(self, value: Any) -> None:
        writing().effect(f"store {self._like.like(value)}, ptr {self._slot}")


def when(condition: Any) -> Iterator[None]:
    """`for _ in when(condition)` runs its body if the condition holds."""
    if not isinstance(condition, Value):
        yield from [None] * bool(condition)
        return
    f = writing()
    body, end = f.name("then"), f.name("end")
    f.effect(f"br {condition}, label %{body}, label %{end}")
    f.start(body)
    with f.scope():
        yield
    f.effect(f"br label %{end}")
    f.start(end)


def loop(
    start: Index, stop: Index = None, step: int = 1, is_hot: bool = False
) -> Iterator[Index]:
    """LLVM sees the step of a loop only if it `is_hot`.

    It would otherwise spend a third of its time on the addresses in loops, to no gain.
    """
    if stop is None:
        start, stop = 0, start
    if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
        yield from range(start, stop, step)
        return
    f = writing()
    for _ in when(start < stop):
        before, body, latch, end = f.block, f.name("body"), f.name("latch"), f.name("end")
        following = Value(f.name(), INDEX)
        f.effect(f"br label %{body}")
        f.start(body)
        sources = f"[{as_value(start).name}, %{before}], [{following.name}, %{latch}]"
        index = Value(f.fresh(f"phi i64 {sources}"), INDEX)
        with f.scope():
            yield index
        f.effect(f"br label %{latch}")
        f.start(latch)
        if is_hot:
            f.effect(f"{following.name} = add nsw {index}, {step}")
        else:
            f.effect(f'{following.name} = call i64 asm "", "=r,0"({index + step})')
        f.effect(f"br {following < stop}, label %{body}, label %{end}")
        f.start(end)


@contextlib.contextmanager
def while_(condition: Callable[[], Value]) -> Iterator[None]:
    f = writing()
    head = f.name("while")
    f.effect(f"br label %{head}")
    f.start(head)
    for _ in when(condition()):
        yield
        f.effect(f"br label %{head}")
        f.start(f.name("unreached"))


def grid(counts: Sequence[Index]) -> Iterator[tuple[Index, ...]]:
    """Nested loops, with the last innermost."""
    if not counts:
        yield ()
        return
    for first in loop(counts[0]):
        for rest in grid(counts[1:]):
            yield first, *rest


def pieces(count: Index, size: int) -> Iterator[tuple[Index, Index]]:
    """Starts and lengths: a loop over whole pieces, and a copy of its body for the rest."""
    rest = count % size
    for start in loop(0, count - rest, size):
        yield start, size
    for _ in when(rest > 0):
        yield count - rest, rest


def unravel(number: Index, counts: Sequence[Index]) -> tuple[Index, ...]:
    """The index in a row-major grid."""
    if not counts:
        return ()
    index: list[Index] = []
    for count in counts[:0:-1]:
        index.append(number % count)
        number = as_value(number) // count if isinstance(count, Value) else number // count
    is_single = isinstance(counts[0], int) and counts[0] == 1
    return 0 if is_single else number, *index[::-1]


def numbered(counts: Sequence[Index]) -> Iterator[tuple[Value, tuple[Index, ...]]]:
    """`enumerate(grid(counts))`."""
    number = Variable(0)
    for index in grid(counts):
        yield number.value, index
        number.value += 1


@contextlib.contextmanager
def interleaved() -> Iterator[None]:
    """Orders the arithmetic in its body by how many steps each one waits for.

    A processor looks too few steps ahead to overlap long chains that follow each other.
    """
    body = writing().body
    start, depths = len(body), dict[str, int]()
    yield

    def depth(line: str) -> int:
        name, *operands = re.findall(r"%v\d+", line)
        depths[name] = 1 + max((depths.get(each, 0) for each in operands), default=0)
        return depths[name]

    body[start:] = sorted(body[start:], key=depth)


def apart() -> Iterator[None]:
    """`for _ in apart()` writes its body as a function, which can only read outer values.

    With no outer loops around it, LLVM gives a register tile all the registers.
    """
    outer = writing()
    with outer.module.writing() as inner:
        yield
    text = "\n".join([*inner.prologue, *inner.body])
    defined = set(re.findall(r"^(%v\d+) =", text, re.MULTILINE))
    used = dict.fromkeys(name for name in re.findall(r"%[vp]\d+", text) if name not in defined)
    arguments = [f"{outer.module.types.get(name, 'ptr')} {name}" for name in used]
    name = outer.name("@apart")
    outer.module.close(inner, f"internal void {name}", arguments)
    outer.effect(f"call void {name}({', '.join(arguments)})")

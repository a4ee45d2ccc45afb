"""The text of an LLVM module, and of the function that is being written into it."""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator, Sequence

END_OF_DECLARATIONS = "; definitions"

_writing: contextvars.ContextVar["Function"] = contextvars.ContextVar("function")
# Without these, LLVM halves the vectors on processors that it tunes for 256 bits.
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'


class Module:
    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self._definitions: list[str] = []
        self.numbers = itertools.count()
        self.types: dict[str, str] = {}
        """Of each named value that is no pointer."""

    def define(self, text: str) -> None:
        self._definitions.append(text)

    @contextlib.contextmanager
    def function(
        self, name: str, result: str, parameters: Sequence[str], exported: bool = False
    ) -> Iterator["Function"]:
        """Its parameters are `%p0`, `%p1` and so on. Unless told otherwise, it returns zero."""
        with self.writing() as function:
            yield function
        signature = [f"{kind} %p{i}" for i, kind in enumerate(parameters)]
        self.close(function, f"{'' if exported else 'internal '}{result} @{name}", signature)

    @contextlib.contextmanager
    def writing(self) -> Iterator["Function"]:
        function = Function(self)
        token = _writing.set(function)
        try:
            yield function
        finally:
            _writing.reset(token)

    def close(self, function: "Function", head: str, signature: Sequence[str]) -> None:
        result = head.split()[-2]
        end = "ret void" if result == "void" else f"ret {result} zeroinitializer"
        start = f"define {head}({', '.join(signature)}) {_ATTRIBUTES} {{\nentry:"
        self.define("\n".join([start, *function.prologue, *function.body, end, "}"]))

    def __str__(self) -> str:
        return "\n".join([*self.declarations, END_OF_DECLARATIONS, *self._definitions])


class Function:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.prologue: list[str] = []
        self.body: list[str] = []
        self.block = "entry"
        self._known: list[dict[str, str]] = [{}]

    def name(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self.module.numbers)}"

    def effect(self, instruction: str) -> None:
        self.body.append(instruction)

    def fresh(self, instruction: str) -> str:
        """The result of an instruction that may give another each time."""
        name = self.name()
        self.body.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """Reuses an equal instruction that has surely run, which keeps modules small."""
        for known in reversed(self._known):
            if instruction in known:
                return known[instruction]
        name = self._known[-1][instruction] = self.fresh(instruction)
        return name

    def at_entry(self, instruction: str, once: bool = True) -> str:
        if once and instruction in self._known[0]:
            return self._known[0][instruction]
        name = self._known[0][instruction] = self.name()
        self.prologue.append(f"{name} = {instruction}")
        return name

    def start(self, block: str) -> None:
        self.block = block
        self.body.append(f"{block}:")

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Code that may not run."""
        self._known.append({})
        yield
        self._known.pop()


def writing() -> Function:
    return _writing.get()

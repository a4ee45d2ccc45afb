"""The two sides of a custom call in generated code: answering XLA, and calling it back."""

import contextlib
import ctypes
from collections.abc import Iterator

from jops.codegen import ffi
from jops.codegen.control import when
from jops.codegen.function import Module, writing
from jops.codegen.records import Record, address_of, call_address
from jops.codegen.values import INDEX, Index, Value


@contextlib.contextmanager
def handler(module: Module, name: str) -> Iterator[Record]:
    """Writes a function from a call frame to an error, or to zero."""
    with module.function(name, INDEX, [INDEX], exported=True):
        frame = Record(ffi.CallFrame, Value("%p0", INDEX))
        # XLA first calls a handler to learn which version of the interface it speaks.
        extension = frame.extension_start.follow(ffi.Metadata_Extension)
        for _ in when(~extension.address.equals(0)):
            for _ in when(extension.extension_base.type.get().equals(ffi.METADATA_EXTENSION)):
                metadata = extension.metadata.follow(ffi.Metadata)
                metadata.api_version.major_version.set(ffi.VERSION[0])
                metadata.api_version.minor_version.set(ffi.VERSION[1])
                metadata.traits.set(0)
                give(0)
        yield frame


def give(result: Index) -> None:
    """Returns from the function that is being written."""
    f = writing()
    f.effect(f"ret i64 {getattr(result, 'name', result)}")
    f.start(f.name("unreached"))


def fail(api: Record, message: str) -> None:
    """Returns an error from a handler."""
    name, size = writing().name("@message"), len(message) + 1
    writing().module.define(f'{name} = internal constant [{size} x i8] c"{message}\\00"')
    give(_call(api, "Error_Create", message=address_of(name), errc=ffi.ERROR_INTERNAL)[0])


def require(api: Record, function: str, **fields: Index) -> Record:
    """Calls XLA, and gives the arguments as it left them. The handler returns its error."""
    error, arguments = _call(api, function, **fields)
    for _ in when(~error.equals(0)):
        give(error)
    return arguments


def attempt(api: Record, function: str, **fields: Index) -> Value:
    """Calls XLA, and gives whether that failed."""
    error, _ = _call(api, function, **fields)
    for _ in when(~error.equals(0)):
        _call(api, "Error_Destroy", returns=False, error=error)
    return ~error.equals(0)


def _call(
    api: Record, function: str, returns: bool = True, **fields: Index
) -> tuple[Value, Record]:
    arguments = Record.on_stack(getattr(ffi, f"{function}_Args"))
    arguments.struct_size.set(ctypes.sizeof(arguments.kind))
    for name, value in fields.items():
        getattr(arguments, name).set(value)
    entry = getattr(api, f"XLA_FFI_{function}").get()
    return call_address(entry, arguments.address, returns=returns), arguments

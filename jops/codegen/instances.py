"""An instance is a kernel together with its fixed weights. This is its side in generated code.

XLA copies a constant many times while it compiles, at some 100 MB a second. So a program holds
only an instance's key. When XLA builds the executable, it takes a reference to the instance as
the state of that custom call, and drops it after the last run.
"""

import ctypes
import sys
from ctypes import c_int64, c_void_p

from jops.codegen import calls, ffi
from jops.codegen.control import Variable, loop, when, while_
from jops.codegen.function import Module
from jops.codegen.records import Record, address_of, call_address
from jops.codegen.values import INDEX, INT32, Index, Value, as_value, call, select

ALIGNMENT = 64
MOST_OPERANDS = 32
SHARED, PREPARED, WEIGHTS = range(2 * MOST_OPERANDS, 2 * MOST_OPERANDS + 3)
"""The buffers of a phase are the operands, then the results, and then these."""
Addresses = c_int64 * (WEIGHTS + 1)

Phase = ffi.structure("Phase", body=c_int64, items=c_int64)
"""`body(buffers, scratch, item)`."""
FIELDS = (
    *("workers", "shared_bytes", "scratch_bytes", "prepared_bytes", "kept_bytes"),
    *("fault", "sizes", "preparing", "count"),
)
Program = ffi.structure("Program", **dict.fromkeys(FIELDS, c_int64), phases=Phase * 0)
"""A kernel's last result holds its shared memory, and then each worker's scratch.

An instance holds the prepared memory, and then `kept_bytes` of the weights as they were given.
`sizes` is the address of the bytes in each result.
`fault` is zero, or the address of a flag that a checked kernel sets.
The `count` phases of a call are followed by `preparing` ones, which an instance runs once.
"""
_Instance = ffi.structure("Instance", references=c_int64, program=c_int64, memory=c_int64)
"""`program` is zero until it is ready to run, and `FAILED` if it never will be."""
FAILED = -1

TYPE_ID, FIND = "jops_type_id", "jops_find"
"""What Python supplies: XLA's number for an instance's type, and `key -> instance or zero`."""

_HUGE_PAGE, _MADV_HUGEPAGE = 2**21, 14
_GONE = "The lowering that held this jops kernel's weights is gone. Lower it again."
_FAILURE = "A jops kernel could not be compiled, or its weights did not fit in memory."


def write(module: Module, is_linux: bool) -> None:
    """`create()`, `start(instance, program, weights or 0)`, `release(instance)`, a handler."""
    module.define(f"@{TYPE_ID} = external global i64\ndeclare i64 @{FIND}(i64)")
    first, second, third = (f"%p{i}" for i in range(3))
    with module.function("jops_create", INDEX, [], exported=True):
        instance = Record(_Instance, _allocated(ctypes.sizeof(_Instance)))
        instance.references.set(1)
        instance.program.set(0)
        instance.memory.set(0)
        calls.give(instance.address)
    with module.function("jops_start", "void", [INDEX] * 3, exported=True):
        instance = Record(_Instance, Value(first, INDEX))
        program, weights = Record(Program, Value(second, INDEX)), Value(third, INDEX)
        outcome = Variable(program.address)
        for _ in when(~program.address.equals(FAILED) & ~weights.equals(0)):
            is_prepared = _try_preparing(instance, program, weights, is_linux)
            outcome.value = select(is_prepared, program.address, FAILED)
        instance.program.fetch_add(outcome.value)
    with module.function("jops_release", "void", [INDEX], exported=True):
        instance = Record(_Instance, Value(first, INDEX))
        for _ in when(instance.references.fetch_add(-1).equals(1)):
            call("void", "free", instance.memory.get())
            call("void", "free", instance.address)
    with calls.handler(module, "jops_instantiate") as frame:
        _instantiate(frame)


def _allocated(size: Index) -> Value:
    return Value(call(INDEX, "malloc", as_value(size)), INDEX)


def aligned(address: Value) -> Value:
    return (address + (ALIGNMENT - 1)) & -ALIGNMENT


def ask_for_huge_pages(start: Value, size: Value) -> None:
    """Small pages take longer to fault in than most kernels take to fill them. NumPy gives its
    large arrays the same advice.
    """
    for _ in when(size >= _HUGE_PAGE // 2):
        first, end = start & -_HUGE_PAGE, (start + size + (_HUGE_PAGE - 1)) & -_HUGE_PAGE
        call(INT32, "madvise", first, end - first, f"i32 {_MADV_HUGEPAGE}")


def _try_preparing(instance: Record, program: Record, weights: Value, is_linux: bool) -> Value:
    """Whether there was the memory for it."""
    size = program.prepared_bytes.get() + program.kept_bytes.get() + ALIGNMENT
    memory, scratch = _allocated(size), _allocated(program.scratch_bytes.get() + ALIGNMENT)
    instance.memory.set(memory)
    fits = ~memory.equals(0) & ~scratch.equals(0)
    for _ in when(fits):
        if is_linux:
            ask_for_huge_pages(memory, size)
        # Memory that a checked kernel reads before it writes spoils its result.
        for _ in when(~program.fault.get().equals(0)):
            call(INDEX, "memset", memory, "i32 255", size)
            call(INDEX, "memset", scratch, "i32 255", program.scratch_bytes.get() + ALIGNMENT)
        _prepare(instance, program, weights, aligned(scratch))
    call("void", "free", scratch)
    return fits


def _prepare(instance: Record, program: Record, weights: Value, scratch: Value) -> None:
    buffers = Record.on_stack(Addresses)
    find_memory(instance, program, buffers)
    call(INDEX, "memcpy", buffers[WEIGHTS].get(), weights, program.kept_bytes.get())
    buffers[WEIGHTS].set(weights)
    for number in loop(program.preparing.get()):
        phase = program.phases[program.count.get() + number]
        for item in loop(phase.items.get()):
            call_address(phase.body.get(), buffers.address, scratch, item, returns=False)


def find_memory(instance: Record, program: Record, buffers: Record) -> None:
    buffers[PREPARED].set(aligned(instance.memory.get()))
    buffers[WEIGHTS].set(buffers[PREPARED].get() + program.prepared_bytes.get())


def _state(frame: Record) -> dict[str, Index]:
    return {
        "ctx": frame.ctx.get(),
        "stage": ffi.INSTANTIATE,
        "type_id": address_of(f"@{TYPE_ID}"),
    }


def _instantiate(frame: Record) -> None:
    api = frame.api.follow(ffi.Api)
    key = frame.attrs.attrs.follow(c_void_p).follow(ffi.Scalar).value.follow(c_int64).get()
    instance = Record(_Instance, call_address(address_of(f"@{FIND}"), key))
    for _ in when(instance.address.equals(0)):
        calls.fail(api, _GONE)
    calls.require(api, "State_Set", **_state(frame), state=instance.address)
    instance.references.fetch_add(1)
    with while_(lambda: instance.program.acquire().equals(0)):
        call(INT32, *(("Sleep", "i32 1") if sys.platform == "win32" else ("usleep", "i32 200")))
    for _ in when(instance.program.get().equals(FAILED)):
        calls.fail(api, _FAILURE)


def of_call(frame: Record) -> tuple[Record, Record]:
    """The instance that a call runs, and its program."""
    state = calls.require(frame.api.follow(ffi.Api), "State_Get", **_state(frame)).state
    instance = state.follow(_Instance)
    return instance, instance.program.follow(Program)

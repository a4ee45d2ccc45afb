"""Which core runs a thread, as far as Linux tells, and lets a thread choose."""

import ctypes
from ctypes import c_int64

from jops.codegen.control import loop, when
from jops.codegen.records import Record
from jops.codegen.values import INDEX, INT32, Value, as_value, call

_WORDS = 16
Cores = c_int64 * _WORDS
"""A bit for each, as in `cpu_set_t`."""


def current() -> Value:
    """It is negative if unknown."""
    return Value(call(INT32, "sched_getcpu"), INT32).astype(INDEX)


def take_one(taken: Record) -> None:
    """Adds this thread's core to `taken`. If it is there already, the thread moves to another.

    In a virtual machine, Linux often wakes a thread on the core of the one that woke it, though
    others are idle. The two then take turns for some milliseconds.
    """
    for _ in when(_was_taken(taken)):
        allowed, free = Record.on_stack(Cores), Record.on_stack(Cores)
        _affinity("get", allowed)
        for i in loop(_WORDS):
            free[i].set(allowed[i].get() & ~taken[i].acquire())
        # With no core free, this fails and changes nothing.
        for _ in when(_affinity("set", free).equals(0)):
            _affinity("set", allowed)
            _was_taken(taken)


def _was_taken(taken: Record) -> Value:
    core = current() % (64 * _WORDS)
    bit = as_value(1) << core % 64
    return ~(taken[core // 64].fetch_or(bit) & bit).equals(0)


def _affinity(verb: str, cores: Record) -> Value:
    size = as_value(ctypes.sizeof(Cores))
    return Value(call(INT32, f"sched_{verb}affinity", "i32 0", size, cores.address), INT32)

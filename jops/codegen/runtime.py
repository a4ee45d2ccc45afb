"""What runs every kernel, and shares its items among threads.

A kernel is a list of phases, and a phase is a count of independent items. The threads are
XLA's own, and a task given to them may start late or never. So the caller works too, and a
thread waits only for items that another is already running.
"""

import ctypes
import sys
from collections.abc import Callable
from ctypes import c_int64
from typing import Any

from jops.codegen import calls, cores, ffi, instances
from jops.codegen.control import Variable, loop, when, while_
from jops.codegen.function import Module
from jops.codegen.instances import MOST_OPERANDS, SHARED, Addresses, Program
from jops.codegen.machine import Machine
from jops.codegen.records import Record, address_of, call_address
from jops.codegen.values import INDEX, INT32, Value, call, minimum, select

# Each has a cache line to itself, on processors whose lines are 128 bytes too.
_Counter = ffi.structure("Counter", count=c_int64, padding=c_int64 * 15)
_Job = ffi.structure(
    "Job",
    **dict.fromkeys(("program", "api", "ctx", "scratch", "helpers"), c_int64),
    buffers=Addresses,
    cores=cores.Cores,
    **dict.fromkeys(("references", "arrivals", "invitations", "invited"), c_int64),
    padding=c_int64 * 16,
    finished=_Counter,
    claimed=_Counter * 0,
)
"""One call. It is on the heap, because a late task outlives the call."""

_INVITATIONS_PER_THREAD = 3
_SPINS_BEFORE_YIELDING = 2000


def write(machine: Machine) -> Module:
    module = Module()
    instances.write(module, machine.is_linux)
    with module.function("task", "void", [INDEX]):
        job = Record(_Job, Value("%p0", INDEX))
        _work(job, machine)
        _release(job)
    with calls.handler(module, "jops_execute") as frame:
        _run(frame, machine)
    return module


def _run(frame: Record, machine: Machine) -> None:
    instance, program = instances.of_call(frame)
    api, workers = frame.api.follow(ffi.Api), program.workers.get()
    size = ctypes.sizeof(_Job) + ctypes.sizeof(_Counter) * workers * program.count.get()
    job = Record(_Job, Value(call(INDEX, "calloc", "i64 1", size), INDEX))
    threads = Record.on_stack(c_int64)
    for _ in when(workers > 1):
        # Without a pool of threads, the caller does all the work.
        calls.attempt(
            api, "ThreadPool_NumThreads", ctx=frame.ctx.get(), num_threads=threads.address
        )
    helpers = minimum(workers - 1, threads.get())
    job.program.set(program.address)
    job.api.set(api.address)
    job.ctx.set(frame.ctx.get())
    job.helpers.set(helpers)
    job.references.set(1)
    job.scratch.set(_read_buffers(frame, job.buffers) + program.shared_bytes.get())
    instances.find_memory(instance, program, job.buffers)
    # XLA maps a step's memory anew in each call.
    for i in loop(frame.rets.size.get() if machine.is_linux else 0):
        size = program.sizes.follow(Addresses)[i].get()
        instances.ask_for_huge_pages(job.buffers[MOST_OPERANDS + i].get(), size)

    items = _work(job, machine)
    _wait(lambda: job.finished.count.acquire() < items, machine)
    # XLA's context ends with this call, so no invitation may be under way after it.
    started = minimum(job.invitations.fetch_add(helpers), helpers)
    _wait(lambda: job.invited.acquire() < started, machine)
    _release(job)
    fault = program.fault.follow(c_int64)
    for _ in when(~fault.address.equals(0)):
        for _ in when(fault.get() > 0):
            calls.fail(api, "A jops kernel reached outside an array.")


def _read_buffers(frame: Record, buffers: Record) -> Value:
    """Fills in the buffers, and gives the address of the shared memory."""
    sides = (
        (0, frame.args.size, frame.args.args),
        (MOST_OPERANDS, frame.rets.size, frame.rets.rets),
    )
    for first, count, entries in sides:
        for i in loop(count.get()):
            buffers[first + i].set(entries.follow(Addresses)[i].follow(ffi.Buffer).data.get())
    workspace = buffers[MOST_OPERANDS + frame.rets.size.get() - 1].get()
    buffers[SHARED].set(instances.aligned(workspace))
    return buffers[SHARED].get()


def _invite(job: Record) -> None:
    """Each thread wakes a few more, since one would take long to wake dozens."""
    for _ in loop(_INVITATIONS_PER_THREAD):
        for _ in when(job.invitations.fetch_add(1) < job.helpers.get()):
            job.references.fetch_add(1)
            task = {"ctx": job.ctx.get(), "task": address_of("@task"), "data": job.address}
            has_failed = calls.attempt(job.api.follow(ffi.Api), "ThreadPool_Schedule", **task)
            for _ in when(has_failed):
                job.references.fetch_add(-1)
            job.invited.fetch_add(1)


def _work(job: Record, machine: Machine) -> Value:
    """Runs items until none is left to claim, and gives the count of all items."""
    if machine.is_linux:
        cores.take_one(job.cores)
    _invite(job)
    program, worker = job.program.follow(Program), job.arrivals.fetch_add(1)
    scratch = job.scratch.get() + worker * program.scratch_bytes.get()
    shares, home, earlier = program.workers.get(), _home(worker, machine), Variable(0)
    for number in loop(program.count.get()):
        _wait(lambda: job.finished.count.acquire() < earlier.value, machine)
        phase, ran = program.phases[number], Variable(0)
        items = phase.items.get()
        for turn in loop(shares):
            share = (home + turn) % shares
            first, end = share * items // shares, (share + 1) * items // shares
            claimed = job.claimed[number * shares + share].count
            with while_(_is_below(claimed, end - first)):
                item = first + claimed.fetch_add(1)
                for _ in when(item < end):
                    call_address(
                        phase.body.get(), job.buffers.address, scratch, item, returns=False
                    )
                    ran.value += 1
        job.finished.count.fetch_add(ran.value)
        earlier.value += items
    return earlier.value


def _is_below(counter: Record, limit: Value) -> Callable[[], Value]:
    return lambda: counter.acquire() < limit


def _home(worker: Value, machine: Machine) -> Value:
    """A core that starts on the same share in every kernel finds its data in its own cache."""
    if not machine.is_linux:
        return worker
    core = cores.current()
    return select(core < 0, worker, core)


def _wait(unfinished: Callable[[], Any], machine: Machine) -> None:
    spins = Variable(0)
    with while_(unfinished):
        spins.value += 1
        if machine.is_x86:
            call("void", "llvm.x86.sse2.pause")
        # The thread that is awaited may need this core.
        for _ in when(spins.value > _SPINS_BEFORE_YIELDING):
            call(INT32, "SwitchToThread" if sys.platform == "win32" else "sched_yield")


def _release(job: Record) -> None:
    for _ in when(job.references.fetch_add(-1).equals(1)):
        call("void", "free", job.address)

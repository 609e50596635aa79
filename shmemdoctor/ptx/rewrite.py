"""The ways in which a heal changes a kernel's PTX."""

import contextlib
import re

from shmemdoctor.ptx.accesses import Access, find_accesses, shared_array
from shmemdoctor.ptx.bounds import RegisterFlow
from shmemdoctor.ptx.buffers import Tracer, uses_of
from shmemdoctor.ptx.changes import MAILBOX_BYTES, Changes, Swapped, apply_changes
from shmemdoctor.ptx.moving import changes_for
from shmemdoctor.ptx.ordering import reorder
from shmemdoctor.ptx.placement import place
from shmemdoctor.ptx.stretches import stretches_of
from shmemdoctor.ptx.syntax import Function, UnswappableError, UntraceableError, parse
from shmemdoctor.ptx.threads import ThreadValues
from shmemdoctor.ptx.window import move_window

_MOST_BUFFERS = 1000
_BLOCK_SIZE = re.compile(r"(?=\.(reqntid|maxntid)\b)")


def swap(ptx: str, shared: int, limit: int, *, multiprocessors: int, capacity: int, traces: bool = True) -> Swapped:
    """Rewrite a kernel with `shared` bytes of dynamic shared memory to use at most `limit`, or raise UnswappableError.

    The card that will run it has `multiprocessors`, each with `capacity` bytes of shared memory. They size the swap
    space, and do not affect a result. A kernel that already fits is returned as it is. Only Triton's kernels, which
    have no races and whose threads all reach each barrier, allow that it `traces` their buffers.
    """
    if shared <= limit:
        return Swapped(ptx, shared, 0, 0)
    if "%swap_" in ptx:
        raise UnswappableError("it is already swapped")
    module = parse(with_all_registers(ptx))
    kernel, base = module.kernel, shared_array(module)
    flow = RegisterFlow(kernel, base)
    accesses = find_accesses(kernel, base, flow, shared)
    changes = None
    if traces:
        with contextlib.suppress(UntraceableError):
            changes = _move_buffers(kernel, ThreadValues(kernel, base, flow), accesses, shared, limit)
    changes = changes or move_window(kernel, flow, accesses, shared, limit)
    return apply_changes(module, base, changes, multiprocessors, capacity)


def with_late_loads(ptx: str, shared: int) -> str:
    """A kernel that fits, in the order that swap would give it. It stays as it is if that needs more than `shared`."""
    try:
        module = parse(ptx)
        kernel, base = module.kernel, shared_array(module)
        flow = RegisterFlow(kernel, base)
        accesses = find_accesses(kernel, base, flow, shared)
        changes = _move_buffers(kernel, ThreadValues(kernel, base, flow), accesses, shared, shared)
    except (UnswappableError, UntraceableError):
        return ptx
    return ptx if changes.swapped else apply_changes(module, base, changes, 0, 0).ptx


def with_all_registers(ptx: str) -> str:
    """Keep ptxas from spilling all but 32 or 64 registers for the sake of more resident blocks."""
    # A kernel that passes registers between its warps relies on the number that it starts with.
    if "setmaxnreg" in ptx or ".minnctapersm" in ptx:
        return ptx
    return _BLOCK_SIZE.sub(".minnctapersm 1\n", ptx, count=1)


def _move_buffers(kernel: Function, values: ThreadValues, accesses: list[Access], shared: int, limit: int) -> Changes:
    if limit < MAILBOX_BYTES:
        raise UntraceableError("there is no room for any")
    stretches = stretches_of(kernel)
    tracer = Tracer(stretches, uses_of(accesses, values, shared))
    buffers = tracer.buffers()
    if len(buffers) > _MOST_BUFFERS:
        raise UntraceableError("it has too many buffers to pack them in seconds")
    lines = reorder(stretches, buffers)
    tracer.note_clashes(buffers)
    return changes_for(place(buffers, kernel.loops, limit), lines)

"""Builds the binary that fits: with fewer stages, then with swap, and then with older matrix instructions.

Whichever that is also has its registers capped if they are too many, and is folded if its grid is too long.
The result depends only on the kernel, the GPU and the compiler: every rank builds the same, and so does `check`.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from shmemdoctor.healing import grids
from shmemdoctor.healing.blame import is_the_compilers
from shmemdoctor.healing.lowering import FirstIr, Lowering, Need
from shmemdoctor.healing.remembered import Built
from shmemdoctor.healing.room import (
    FIRST_WITH_PINNED_BUFFERS,
    WITH_TENSOR_MEMORY,
    Room,
    UnhealableError,
    most_registers,
)
from shmemdoctor.healing.telling import brief, summary_of
from shmemdoctor.model import Choice, Heal
from shmemdoctor.model.device import MAX_THREADS_PER_BLOCK
from shmemdoctor.ptx import UnswappableError, swap, with_all_registers, with_late_loads
from shmemdoctor.ptx.folding import UnfoldableError, fold
from shmemdoctor.system import debug

_LAST_WITHOUT = 89
_PIPELINED_COST = 8  # a byte costs so many times as much to swap in a pipeline, where only a window can move
_WARPS_WITH_ALL_REGISTERS = 8  # fill a multiprocessor's registers
_ALLOWED_REGISTERS = re.compile(r"^\s*\.maxnreg (\d+)", re.MULTILINE)


def build(
    program: FirstIr, room: Room, prefer: Choice | None, *, is_broken: bool = False, grid: tuple[int, ...] = ()
) -> Built:
    """A program that `is_broken` does not compile at its own depth. The heal of a long `grid` serves only such."""
    if program.options["num_warps"] * program.target.warp_size > MAX_THREADS_PER_BLOCK:
        raise UnhealableError(
            f"no block can have more than {MAX_THREADS_PER_BLOCK} threads, and fewer warps need an edit"
        )
    axis = _axis_to_fold(program, grid)
    shallowest = 1 if program.has_pipelines or (is_broken and program.can_be_recompiled) else program.depth
    depths = range(program.depth, shallowest - 1, -1)
    try:
        return _first_that_fits(Lowering(program, None, axis), depths[1:] if is_broken else depths, room, prefer)
    except UnhealableError as error:
        # Triton 3.6 fails in a pass, and not at the load, where one buffer is too large for tensor memory.
        may_help = program.target.arch in WITH_TENSOR_MEMORY if is_broken else _has_pinned_buffers(program)
        if not (may_help and program.can_be_recompiled):
            raise
        try:
            return _first_that_fits(Lowering(program, _LAST_WITHOUT, axis), depths, room, prefer)
        except UnhealableError as second:
            raise UnhealableError(f"{error}, and with older instructions {second}") from None


def _axis_to_fold(program: FirstIr, grid: tuple[int, ...]) -> int:
    axis, is_too_large = grids.kind_of(grid, program.target.backend)
    if not axis:
        return 0
    if program.target.backend != "cuda":
        raise UnhealableError("a grid can be folded only on NVIDIA's GPUs")
    if is_too_large:
        raise UnhealableError(f"its grid has more than the {grids.MOST_BLOCKS} blocks that a folded one can")
    if program.options["num_ctas"] * math.prod(program.options.get("cluster_dims") or ()) > 1:
        raise UnhealableError("folding its grid would break up its clusters")
    if program.options.get("launch_cooperative_grid"):
        raise UnhealableError("so many blocks cannot run at once, as those of a cooperative grid must")
    return axis


def _first_that_fits(lowering: Lowering, depths: Iterable[int], room: Room, prefer: Choice | None) -> Built:
    """Keeps as many stages as fit. Where none do, it swaps at the depth where that costs the least."""
    reasons: list[str] = []
    measured: Iterable[tuple[int, Need]] = _needs(lowering, depths, room, reasons)
    if prefer == "smallest":
        # If it fits as written, only its grid or its registers are at fault, and its stages stay.
        needs = dict(measured)
        own = [pair for pair in needs.items() if lowering.is_as_written(pair[0]) and room.holds(*pair[1])]
        measured = own or sorted(needs.items(), key=lambda pair: (pair[1], -pair[0]))
    oversized = {}
    for depth, need in measured:
        if not room.holds(*need):
            oversized[depth] = need
        elif built := _attempt(lowering, depth, room, reasons):
            return built
    for depth in _depths_to_swap(oversized, room, lowering.program):
        if built := _attempt(lowering, depth, room, reasons):
            return built
    raise UnhealableError(reasons[-1] if reasons else "it has no stages to give up")


def _depths_to_swap(oversized: dict[int, Need], room: Room, program: FirstIr) -> list[int]:
    """Returns the depth that should be the fastest, and then the smallest, which swap is less likely to refuse."""
    if not oversized:
        return []
    needs = {depth: need.shared for depth, need in oversized.items() if need.tensor_memory <= room.columns}
    if not needs:
        raise UnhealableError(f"it needs at least {min(oversized.values()).tensor_memory} columns of tensor memory")
    smallest = min(needs, key=needs.__getitem__)
    if program.target.backend != "cuda":
        least = needs[smallest]
        raise UnhealableError(f"it needs at least {least} B with any stages, and only NVIDIA's GPUs have swap")
    costs = {depth: (shared - room.limit) * (_PIPELINED_COST if depth > 1 else 1) for depth, shared in needs.items()}
    return list(dict.fromkeys([min(costs, key=costs.__getitem__), smallest]))


def _needs(lowering: Lowering, depths: Iterable[int], room: Room, reasons: list[str]) -> Iterator[tuple[int, Need]]:
    """Measures the deepest first. Those that could not fit even if all the need were stages' buffers come last."""
    can_swap_all = lowering.program.target.backend == "cuda" and not _has_pinned_buffers(lowering.program)
    pending = list(depths)
    while pending:
        depth = pending.pop(0)
        try:
            need = lowering.need(depth)
        except Exception as error:  # a pass has failed, or the backend refuses an option
            reasons.append(_reason_of(error))
            _log(lowering, depth, reasons[-1])
        else:
            _log(lowering, depth, f"it needs {need.shared} B, and {need.tensor_memory} columns of tensor memory")
            yield depth, need
            if depth == 1 and can_swap_all:
                return  # the rest would be slower to swap
            pending.sort(key=lambda other: need.shared * (other - 1) > room.limit * (depth - 1))


def _has_pinned_buffers(program: FirstIr) -> bool:
    return bool(program.target.backend == "cuda" and program.target.arch >= FIRST_WITH_PINNED_BUFFERS)


def _attempt(lowering: Lowering, depth: int, room: Room, reasons: list[str]) -> Built | None:
    try:
        text, metadata = lowering.assembly(depth)
        if registers := _cap_for(text, metadata["num_warps"]):
            lowering = Lowering(lowering.program.with_registers(registers), lowering.older_arch, lowering.long_axis)
            text, metadata = lowering.assembly(depth)
        shared, swapped, space = metadata["shared"], 0, 0
        if shared > room.limit:
            moved = swap(text, shared, room.limit, multiprocessors=room.multiprocessors, capacity=room.capacity)
            text, swapped, space = moved.ptx, moved.swapped, moved.space
            metadata = {**metadata, "shared": moved.shared}
        elif lowering.program.target.backend == "cuda" and not lowering.is_as_written(depth):
            text = _with_fewer_spills(text, metadata, depth, room)
        if lowering.long_axis:
            text = fold(text, lowering.long_axis)
        binary = lowering.binary(text, metadata)
        heal = Heal(metadata["shared"], depth, lowering.program.depth, swapped, space, lowering.is_older)
        heal = replace(heal, registers=registers, folded_axis=lowering.long_axis)
        built = Built(heal, json.loads(json.dumps(metadata, default=vars)), text, binary)
    except Exception as error:  # each release has other classes for its backend's errors
        reasons.append(_reason_of(error))
        _log(lowering, depth, reasons[-1])
        return None
    _log(lowering, depth, f"built, {summary_of(heal)}")
    return built


def _cap_for(assembly: str, warps: int) -> int | None:
    """By itself ptxas keeps to what a block can have. Only the author's `maxnreg` lets it take more."""
    allowed, cap = _ALLOWED_REGISTERS.search(assembly), most_registers(warps)
    return cap if allowed and int(allowed[1]) > cap else None


def _with_fewer_spills(ptx: str, metadata: dict[str, Any], depth: int, room: Room) -> str:
    """A tile that was too large for shared memory is often too large for the registers too."""
    if depth == 1:  # its operands pass through registers, and a pipeline could not be reordered
        ptx = with_late_loads(ptx, metadata["shared"])
    blocks = room.limit // max(1, metadata["shared"])
    # More registers for each thread must not cost a resident block.
    has_room = blocks == 1 or blocks * metadata["num_warps"] <= _WARPS_WITH_ALL_REGISTERS
    return with_all_registers(ptx) if has_room else ptx


def _log(lowering: Lowering, depth: int, outcome: str) -> None:
    instructions = " and older instructions" if lowering.is_older else ""
    debug.log("search", f"heal with {depth} stages{instructions}: {outcome}")


def _reason_of(error: Exception) -> str:
    """An error that says nothing of the kernel ends the building, or ranks would come to different heals."""
    if isinstance(error, (UnswappableError, UnfoldableError, UnhealableError)):
        return str(error)
    if not is_the_compilers(error):
        raise error
    return f"it does not compile ({brief(error)})"

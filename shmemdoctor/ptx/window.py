"""Moves one range of addresses, the window, for a kernel whose buffers cannot be traced. It needs only bounds.

The kernel goes on computing the addresses of all its shared memory, counted from 0, and each access translates its own.
If the window is from 16 to 48 KiB, then `ld.shared.b32 %r2, [%r1]` becomes, by what is known of %r1:

    below 16 KiB    ld.shared.b32 %r2, [base + %r1]
    in the window   ld.global.b32 %r2, [slot + %r1 - 16 KiB]
    from 48 KiB on  ld.shared.b32 %r2, [base + %r1 - 32 KiB]
    not known       a test at run time, and then one of these
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import groupby

from shmemdoctor.ptx.accesses import LOOP_TURNS, ROW_BYTES, UNIT, Access, round_up
from shmemdoctor.ptx.bounds import RegisterFlow
from shmemdoctor.ptx.changes import MAILBOX_BYTES, SHARED_SPACE, WARP_BARRIER, Changes
from shmemdoctor.ptx.syntax import Function, Instruction, UnswappableError

GRAIN = 1024  # swizzled buffers need this alignment, and keep it when they shift by the window's size
_SHUFFLED = re.compile(r"\.m8n8\..*\.b16")
_CACHE_HINT = ".L2::cache_hint"
_WORDS = ["%swap_w0", "%swap_w1", "%swap_w2", "%swap_w3"]


class Side(Enum):
    """Where an access falls, in every thread and at all times."""

    BELOW = auto()
    INSIDE = auto()
    ABOVE = auto()
    UNKNOWN = auto()


_COST = {Side.BELOW: 0, Side.ABOVE: 0, Side.INSIDE: 2, Side.UNKNOWN: 3}


@dataclass(frozen=True)
class Window:
    """The addresses that move. Those above them shift down to close the gap."""

    start: int
    size: int

    def place(self, span: range) -> Side:
        """Where the bytes of a span fall."""
        if span.stop <= self.start:
            return Side.BELOW
        if span.start >= self.start + self.size:
            return Side.ABOVE
        if self.start <= span.start and span.stop <= self.start + self.size:
            return Side.INSIDE
        return Side.UNKNOWN


def move_window(kernel: Function, flow: RegisterFlow, accesses: list[Access], shared: int, limit: int) -> Changes:
    """The changes that leave at most `limit` bytes of shared memory, or raise UnswappableError."""
    staging = kernel.threads * ROW_BYTES if any(_needs_staging(access.instruction) for access in accesses) else 0
    room = limit // ROW_BYTES * ROW_BYTES - staging
    if room < MAILBOX_BYTES:
        raise UnswappableError(f"even a swapped kernel needs {staging + MAILBOX_BYTES} bytes of shared memory")
    window = choose_window(accesses, kernel.loops, shared, room)
    kept = round_up(max(window.start, shared - window.size, MAILBOX_BYTES), ROW_BYTES)
    translator = _Translator(kernel, flow, window)
    return Changes(translator.translate(accesses), kept + staging, window.size, translator.setup(kept))


def choose_window(accesses: list[Access], loops: list[range], shared: int, room: int) -> Window:
    """The cheapest window that leaves at most `room` bytes, and avoids all that must stay."""
    weights: Counter[range] = Counter()
    for access in accesses:
        in_loop = any(access.instruction.start in loop for loop in loops)
        weights[_in_grains(access.span)] += LOOP_TURNS if in_loop else 1
    pinned = {_in_grains(access.span) for access in accesses if access.pinned_by}
    allowed = [window for window in _candidates(shared, room) if not any(_COST[window.place(span)] for span in pinned)]
    if not allowed:
        reasons = {access.pinned_by for access in accesses if access.pinned_by}
        # Barriers and maps take a few bytes, and are named only if nothing else is in the way.
        named = " and ".join(sorted(reasons - {"mbarriers", "tensor maps"} or reasons))
        raise UnswappableError(f"its buffers for {named} must stay in shared memory, and leave too little to move")

    def cost(window: Window) -> tuple[int, int]:
        return sum(weight * _COST[window.place(span)] for span, weight in weights.items()), window.size

    return min(allowed, key=cost)


def _in_grains(span: range) -> range:
    """A span widened to whole grains, which has the same place in any window."""
    return range(span.start // GRAIN * GRAIN, round_up(span.stop, GRAIN))


def _candidates(shared: int, room: int) -> list[Window]:
    """Windows that are large enough. One that ends where a buffer is likely to end leaves fewer accesses unknown."""
    top = round_up(shared, GRAIN)
    windows = []
    for start in range(0, room + 1, GRAIN):
        ends = {min(top, round_up(start + shared - room, unit)) for unit in (GRAIN, 4 * GRAIN, 16 * GRAIN)}
        windows += [Window(start, end - start) for end in sorted(ends)]
    return windows


def _needs_staging(instruction: Instruction) -> bool:
    """Whether the stand-in for an instruction passes its data through a row of real shared memory for each thread."""
    return instruction.is_matrix and not _SHUFFLED.search(instruction.opcode)


class _Translator:
    """The stand-ins of one kernel for one window."""

    def __init__(self, kernel: Function, flow: RegisterFlow, window: Window) -> None:
        self._kernel = kernel
        self._flow = flow
        self._window = window

    def setup(self, staging: int) -> str:
        """The registers that the stand-ins use. The rows for staging begin at the byte `staging` of the array."""
        return f"""
    .reg .b32 %swap_lane, %swap_row, %swap_column, %swap_staging, %swap_own, %swap_other, %swap_byte, %swap_inside;
    .reg .b64 %swap_origin, %swap_generic, %swap_d<3>;
    .reg .pred %swap_moved, %swap_above, %swap_active;
    bfe.u32 %swap_a0, %swap_base, 4, 14;
    cvt.u64.u32 %swap_origin, %swap_a0;
    mov.u32 %swap_lane, %laneid;
    shr.u32 %swap_row, %swap_lane, 2;
    and.b32 %swap_column, %swap_lane, 3;
    shl.b32 %swap_column, %swap_column, 2;
    mad.lo.u32 %swap_staging, %swap_thread, {ROW_BYTES}, %swap_base;
    add.u32 %swap_staging, %swap_staging, {staging};
"""

    def translate(self, accesses: list[Access]) -> dict[Instruction, list[str]]:
        """The code for each instruction that has an access."""
        code = {}
        moved = []
        for instruction, group in groupby(accesses, lambda access: access.instruction):
            own = list(group)
            if self._window.place(own[0].span) in (Side.BELOW, Side.ABOVE):
                code[instruction] = list(self._real(instruction, own))
            else:
                code[instruction] = list(self._moved(own[0]))
                moved.append(instruction)
        # A matrix instruction orders the accesses of its warp's lanes. Loads in a row need that only at both ends.
        for _, grouped in groupby(moved, lambda one: one.block if one.family == "ldmatrix" and not one.guard else one):
            run = list(grouped)
            if run[0].is_matrix:
                code[run[0]].insert(0, WARP_BARRIER)
                code[run[-1]].append(WARP_BARRIER)
        for instruction in moved:
            if instruction.guard and (instruction.is_matrix or instruction.family == "cp"):
                opposite = instruction.guard[1:] if instruction.guard.startswith("!") else f"!{instruction.guard}"
                label = f"$swap_skip_{instruction.start}"
                code[instruction] = [f"@{opposite} bra {label};", *code[instruction], f"{label}:"]
        return code

    def _real(self, instruction: Instruction, accesses: list[Access]) -> Iterator[str]:
        """The same instruction, for accesses that stay in shared memory."""
        operands = instruction.operands
        for at, access in enumerate(accesses):
            shift = self._window.size if self._window.place(access.span) is Side.ABOVE else 0
            if access.is_descriptor:
                yield f"add.s64 %swap_d{at}, {access.register}, %swap_origin;"
                yield f"sub.s64 %swap_d{at}, %swap_d{at}, {shift // UNIT};"
                operands[access.operand] = f"%swap_d{at}"
            else:
                yield f"cvt.u32.u32 %swap_a{at}, {access.register};"  # unlike mov, it takes a register of 64 bits too
                yield f"add.s32 %swap_a{at}, %swap_a{at}, %swap_base;"
                operands[access.operand] = f"[%swap_a{at}+{access.offset - shift}]"
                if ".shared" not in instruction.opcode:  # tcgen05.commit, which older Tritons give 64 bits
                    yield f"cvt.u64.u32 %swap_d{at}, %swap_a{at};"
                    operands[access.operand] = f"[%swap_d{at}+{access.offset - shift}]"
        if instruction.opcode.startswith("cp.async.mbarrier"):
            yield "fence.acq_rel.cta;"  # the arrival must also cover the copies that became plain stores
        yield _without_cache_hint(instruction, operands)

    def _moved(self, access: Access) -> Iterator[str]:
        """The stand-in for an access that is in the window, or may be."""
        instruction = access.instruction
        yield f"cvt.u32.u32 %swap_own, {access.register};"
        if instruction.is_matrix:
            yield from self._unless_real(access, self._staged if _needs_staging(instruction) else self._shuffled)
        elif instruction.family == "cp":
            yield from self._unless_real(access, self._copy)
        else:
            code, space, address = self._locate(access, "%swap_own")
            yield from code
            yield instruction.written(access.operands_at(address), SHARED_SPACE.sub(space, instruction.opcode))

    def _decide(self, access: Access, register: str) -> list[str]:
        """Code that sets %swap_moved, and the address for each outcome: %swap_inside the slot, or else %swap_a0."""
        return [
            f"add.s32 %swap_inside, {register}, {access.offset - self._window.start};",
            f"setp.lt.u32 %swap_moved, %swap_inside, {self._window.size};",
            f"setp.ge.s32 %swap_above, %swap_inside, {self._window.size};",
            f"selp.b32 %swap_a0, {access.offset - self._window.size}, {access.offset}, %swap_above;",
            f"add.s32 %swap_a0, %swap_a0, {register};",
            "add.s32 %swap_a0, %swap_a0, %swap_base;",
        ]

    def _locate(self, access: Access, register: str) -> tuple[list[str], str, str]:
        """Code that translates the address in `register`, with the state space and the operand to use after it."""
        if self._window.place(access.span) is Side.INSIDE:
            code = [f"cvt.s64.s32 %swap_global, {register};", "add.s64 %swap_global, %swap_global, %swap_slot;"]
            return code, ".global", f"[%swap_global+{access.offset - self._window.start}]"
        code = [
            *self._decide(access, register),
            "cvt.u64.u32 %swap_generic, %swap_a0;",
            "cvta.shared.u64 %swap_generic, %swap_generic;",
            "cvt.u64.u32 %swap_global, %swap_inside;",
            "add.s64 %swap_global, %swap_global, %swap_slot;",
            "cvta.global.u64 %swap_global, %swap_global;",
            "selp.b64 %swap_generic, %swap_global, %swap_generic, %swap_moved;",
        ]
        return code, "", "[%swap_generic]"

    def _unless_real(self, access: Access, stand_in: Callable[[Access], Iterator[str]]) -> Iterator[str]:
        """A slow stand-in, which is skipped at run time if the real instruction will do."""
        if self._window.place(access.span) is Side.INSIDE:
            yield from stand_in(access)
            return
        instruction = access.instruction
        slow, done = f"$swap_slow_{instruction.start}", f"$swap_done_{instruction.start}"
        yield from self._decide(access, "%swap_own")
        if instruction.is_matrix:  # the whole warp must go the same way
            yield "vote.sync.any.pred %swap_moved, %swap_moved, -1;"
        yield f"@%swap_moved bra {slow};"
        yield _without_cache_hint(instruction, access.operands_at("[%swap_a0]"))
        yield f"bra {done};"
        yield f"{slow}:"
        yield from stand_in(access)
        yield f"{done}:"

    def _shuffled(self, access: Access) -> Iterator[str]:
        """Matrices of 8 by 8. A lane holds 4 bytes of row lane/4 of each, and another lane has that row's address."""
        instruction = access.instruction
        loads = instruction.family == "ldmatrix"
        transposes = ".trans" in instruction.opcode
        for matrix, word in enumerate(instruction.operands[0 if loads else 1].strip("{}").split(",")):
            yield f"add.s32 %swap_other, %swap_row, {8 * matrix};"
            yield "shfl.sync.idx.b32 %swap_other, %swap_own, %swap_other, 31, -1;"
            yield "add.s32 %swap_other, %swap_other, %swap_column;"
            code, space, address = self._locate(access, "%swap_other")
            yield from code
            yield f"ld{space}.b32 %swap_w0, {address};" if loads else f"mov.b32 %swap_w0, {word};"
            if transposes:
                yield "movmatrix.sync.aligned.m8n8.trans.b16 %swap_w0, %swap_w0;"
            yield f"mov.b32 {word}, %swap_w0;" if loads else f"st{space}.b32 {address}, %swap_w0;"

    def _staged(self, access: Access) -> Iterator[str]:
        """Matrices of any shape. The real instruction works on copies of the rows."""
        instruction = access.instruction
        modifiers = instruction.opcode.split(".")
        matrices = next((count for count in (4, 2) if f"x{count}" in modifiers), 1)
        rows = matrices * (16 if "m16n16" in modifiers else 8)
        real = instruction.written(access.operands_at("[%swap_staging]"))
        row = _vector(_WORDS)
        code, space, address = self._locate(access, "%swap_own")
        yield from code
        yield from (f"mov.b32 {word}, 0;" for word in _WORDS)
        yield f"setp.lt.u32 %swap_active, %swap_lane, {rows};"  # the addresses of the other lanes mean nothing
        if instruction.family == "ldmatrix":
            yield f"@%swap_active ld{space}.v4.b32 {row}, {address};"
            yield f"st.shared.v4.b32 [%swap_staging], {row};"
            yield from (WARP_BARRIER, real, WARP_BARRIER)
        else:
            yield from (real, WARP_BARRIER)
            yield f"ld.shared.v4.b32 {row}, [%swap_staging];"
            yield f"@%swap_active st{space}.v4.b32 {address}, {row};"

    def _copy(self, access: Access) -> Iterator[str]:
        """A plain copy for cp.async. It lands at once, which an asynchronous copy may do too."""
        instruction = access.instruction
        operands = instruction.operands
        _, source, size, *present = operands[:-1] if _CACHE_HINT in instruction.opcode else operands
        words = _WORDS[: int(size, 0) // 4]
        kind = f".v{len(words)}.b32" if len(words) > 1 else ".b32"
        cache = ".cg" if ".cg." in instruction.opcode else ""
        load = f"ld.global{cache}{kind} {_vector(words)}, {source};"
        yield from (f"mov.b32 {word}, 0;" for word in words)
        if not present:
            yield load
        elif present[0].removeprefix("!") in self._kernel.predicates:  # it says to ignore the source
            yield f"@{present[0][1:]} {load}" if present[0].startswith("!") else f"@!{present[0]} {load}"
        elif not self._flow.value(present[0], instruction, 32).maybe & ~int(size, 0):  # all bytes or none
            yield f"setp.ne.u32 %swap_active, {present[0]}, 0;"
            yield f"@%swap_active {load}"
        else:
            yield from _load_bytes(words, source, present[0])
        code, space, address = self._locate(access, "%swap_own")
        yield from code
        yield f"st{space}{kind} {address}, {_vector(words)};"


def _load_bytes(words: list[str], source: str, count: str) -> Iterator[str]:
    """Load the first `count` bytes at `source` into words that hold zeros, and read no byte beyond them."""
    pointer, _, offset = source.strip("[]").partition("+")
    for byte in range(4 * len(words)):
        word = words[byte // 4]
        yield "mov.b32 %swap_byte, 0;"
        yield f"setp.gt.u32 %swap_active, {count}, {byte};"
        yield f"@%swap_active ld.global.u8 %swap_byte, [{pointer}+{int(offset or '0', 0) + byte}];"
        yield f"bfi.b32 {word}, %swap_byte, {word}, {byte % 4 * 8}, 8;"


def _without_cache_hint(instruction: Instruction, operands: list[str]) -> str:
    """An instruction with other operands. A cp.async loses its cache hint, which cannot affect a result.

    With the hint and a translated address, ptxas can emit an illegal instruction for sm_90.
    """
    if instruction.opcode.startswith(("cp.async.ca.", "cp.async.cg.")) and _CACHE_HINT in instruction.opcode:
        return instruction.written(operands[:-1], instruction.opcode.replace(_CACHE_HINT, ""))
    return instruction.written(operands)


def _vector(words: list[str]) -> str:
    return "{" + ", ".join(words) + "}"

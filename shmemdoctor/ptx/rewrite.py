"""Rewrites a kernel's text: a stand-in for each access to shared memory, and code that lends a block its slot."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

from shmemdoctor.ptx.accesses import UNIT, Access, Side, Window, choose_window, find_accesses, round_up, shared_array
from shmemdoctor.ptx.bounds import RegisterFlow
from shmemdoctor.ptx.syntax import Function, Instruction, UnswappableError, parse

_ROW_BYTES = 16  # of every matrix that ldmatrix and stmatrix know
_SHUFFLED = re.compile(r"\.m8n8\..*\.b16")
_SHARED = re.compile(r"\.shared(::cta)?")
_CACHE_HINT = ".L2::cache_hint"
_WARP_BARRIER = "bar.warp.sync -1;"
_WORDS = ["%swap_w0", "%swap_w1", "%swap_w2", "%swap_w3"]
_LOCK_BYTES = 128  # a cache line for each
# No multiprocessor from sm_70 on holds more.
_MOST_BLOCKS = 32
_MOST_THREADS = 2048

# Releasing here and acquiring in `_take_slot` orders one block's accesses before the next one's, wherever it runs.
_GIVE_BACK = "red.release.gpu.global.add.s32 [%swap_lock], -1;"
_MAILBOX_BYTES = 16  # the shared memory through which a block's threads learn their slot

Edit = tuple[int, int, str]  # the text from one position to another, and what replaces it


@dataclass(frozen=True)
class Swapped:
    """A kernel that takes the same arguments as before, and less shared memory."""

    ptx: str
    shared: int  # the dynamic shared memory to launch it with
    swapped: int  # the bytes of each block that live in global memory
    space: int  # all the global memory that its module takes for them


def swap(ptx: str, shared: int, limit: int, *, multiprocessors: int, capacity: int) -> Swapped:
    """Rewrite a kernel with `shared` bytes of dynamic shared memory to use at most `limit`, or raise UnswappableError.

    The card that will run it has `multiprocessors`, each with `capacity` bytes of shared memory. They size the swap
    space, and do not affect a result. A kernel that already fits is returned as it is.
    """
    if shared <= limit:
        return Swapped(ptx, shared, 0, 0)
    if "%swap_" in ptx:
        raise UnswappableError("it is already swapped")
    module = parse(ptx)
    kernel = module.kernel
    base = shared_array(module)
    flow = RegisterFlow(kernel, base)
    accesses = find_accesses(kernel, base, flow, shared)

    staging = kernel.threads * _ROW_BYTES if any(_needs_staging(access.instruction) for access in accesses) else 0
    room = limit // _ROW_BYTES * _ROW_BYTES - staging
    if room < _MAILBOX_BYTES:
        raise UnswappableError(f"even a swapped kernel needs {staging + _MAILBOX_BYTES} bytes of shared memory")
    window = choose_window(accesses, kernel.loops, shared, room)
    kept = round_up(max(window.start, shared - window.size, _MAILBOX_BYTES), _ROW_BYTES)
    # No more blocks than these run at a time, so none has to wait for a slot.
    blocks_each = max(1, min(_MOST_BLOCKS, _MOST_THREADS // kernel.threads, capacity // (kept + staging)))
    slots = max(1, multiprocessors) * blocks_each
    arrays = (  # the driver fills them with zeros when it loads them
        f".global .align 128 .b8 __swap_locks[{slots * _LOCK_BYTES}];\n"
        f".global .align 128 .b8 __swap_space[{slots * window.size}];\n"
    )

    translator = _Translator(kernel, flow, window)
    edits = _body_edits(kernel, base, translator.translate(accesses))
    prologue = _take_slot(base, slots, blocks_each, window.size) + translator.setup(base, kept)
    edits += [
        (kernel.start, kernel.start, arrays),
        (kernel.opening, kernel.opening + 1, _register_hint(kernel) + "{" + prologue),
        (kernel.closing, kernel.closing, _GIVE_BACK + "\n"),  # a body may end without `ret`
    ]
    return Swapped(_apply(module.text, edits), kept + staging, window.size, slots * (window.size + _LOCK_BYTES))


def _register_hint(kernel: Function) -> str:
    """The directive that keeps ptxas from spilling all but 32 registers for the sake of more resident blocks."""
    # A kernel that passes registers between its warps relies on the number that it starts with.
    passes_registers = any(instruction.opcode.startswith("setmaxnreg") for instruction in kernel.instructions)
    return "" if passes_registers or ".minnctapersm" in kernel.header else ".minnctapersm 1\n"


def _body_edits(kernel: Function, base: str, stand_ins: dict[Instruction, list[str]]) -> list[Edit]:
    """Put in the stand-ins, count addresses from 0, and give back the slot wherever a thread ends."""
    mention = re.compile(rf"(?<![\w$%]){re.escape(base)}(?![\w$])")
    edits = []
    for instruction in kernel.instructions:
        if instruction in stand_ins:
            code = stand_ins[instruction]
        elif instruction.family in ("ret", "exit"):
            code = [f"@{instruction.guard} {_GIVE_BACK}" if instruction.guard else _GIVE_BACK, instruction.written([])]
        elif base in instruction.arguments:
            code = [instruction.written(instruction.operands)]
        else:
            continue
        text = "\n\t".join(code)
        edits.append((instruction.start, instruction.end, mention.sub("0", text) if base in text else text))
    return edits


def _apply(text: str, edits: list[Edit]) -> str:
    """A text after edits that do not overlap."""
    pieces = []
    position = 0
    for start, end, replacement in sorted(edits):
        pieces += [text[position:start], replacement]
        position = end
    return "".join([*pieces, text[position:]])


def _needs_staging(instruction: Instruction) -> bool:
    """Whether the stand-in for an instruction passes its data through a row of real shared memory for each thread."""
    return _is_matrix(instruction) and not _SHUFFLED.search(instruction.opcode)


def _is_matrix(instruction: Instruction) -> bool:
    return instruction.family in ("ldmatrix", "stmatrix")


class _Translator:
    """The stand-ins of one kernel for one window."""

    def __init__(self, kernel: Function, flow: RegisterFlow, window: Window) -> None:
        self._kernel = kernel
        self._flow = flow
        self._window = window

    def setup(self, base: str, staging: int) -> str:
        """The registers that the stand-ins use. The rows for staging begin at the byte `staging` of the array."""
        return f"""
    .reg .b32 %swap_base, %swap_lane, %swap_row, %swap_column, %swap_staging;
    .reg .b32 %swap_a<4>, %swap_w<4>, %swap_own, %swap_other, %swap_byte, %swap_inside;
    .reg .b64 %swap_origin, %swap_global, %swap_generic, %swap_d<3>;
    .reg .pred %swap_moved, %swap_above, %swap_active;
    mov.u32 %swap_base, {base};
    bfe.u32 %swap_a0, %swap_base, 4, 14;
    cvt.u64.u32 %swap_origin, %swap_a0;
    mov.u32 %swap_lane, %laneid;
    shr.u32 %swap_row, %swap_lane, 2;
    and.b32 %swap_column, %swap_lane, 3;
    shl.b32 %swap_column, %swap_column, 2;
    mad.lo.u32 %swap_staging, %swap_thread, {_ROW_BYTES}, %swap_base;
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
            if _is_matrix(run[0]):
                code[run[0]].insert(0, _WARP_BARRIER)
                code[run[-1]].append(_WARP_BARRIER)
        for instruction in moved:
            if instruction.guard and (_is_matrix(instruction) or instruction.family == "cp"):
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
        if _is_matrix(instruction):
            yield from self._unless_real(access, self._staged if _needs_staging(instruction) else self._shuffled)
        elif instruction.family == "cp":
            yield from self._unless_real(access, self._copy)
        else:
            code, space, address = self._locate(access, "%swap_own")
            yield from code
            yield instruction.written(_with_address(access, address), _SHARED.sub(space, instruction.opcode))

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
        if _is_matrix(instruction):  # the whole warp must go the same way
            yield "vote.sync.any.pred %swap_moved, %swap_moved, -1;"
        yield f"@%swap_moved bra {slow};"
        yield _without_cache_hint(instruction, _with_address(access, "[%swap_a0]"))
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
        real = instruction.written(_with_address(access, "[%swap_staging]"))
        row = _vector(_WORDS)
        code, space, address = self._locate(access, "%swap_own")
        yield from code
        yield from (f"mov.b32 {word}, 0;" for word in _WORDS)
        yield f"setp.lt.u32 %swap_active, %swap_lane, {rows};"  # the addresses of the other lanes mean nothing
        if instruction.family == "ldmatrix":
            yield f"@%swap_active ld{space}.v4.b32 {row}, {address};"
            yield f"st.shared.v4.b32 [%swap_staging], {row};"
            yield from (_WARP_BARRIER, real, _WARP_BARRIER)
        else:
            yield from (real, _WARP_BARRIER)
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


def _with_address(access: Access, address: str) -> list[str]:
    """The operands of an access's instruction, with another address."""
    operands = access.instruction.operands
    operands[access.operand] = address
    return operands


def _take_slot(base: str, slots: int, blocks_each: int, size: int) -> str:
    """The kernel's first code. It sets %swap_slot, and %swap_thread to the thread's number in its block.

    Each running block holds one slot, of `size` bytes, of an array in the module.
    A slot's lock counts the threads that may still use it. One thread takes a free slot for its whole block, and every
    thread gives up its own share as it ends, so early returns need no barrier. The locks are all zero again after a
    launch. The multiprocessor's number is only where the search begins, since a block can move when it is preempted.

    The kernel's own code has not begun, so barrier 0 and the start of the shared array `base` are free.
    """
    return f"""
    .reg .b64 %swap_slot, %swap_lock;
    .reg .b32 %swap_thread;
    {{
    .reg .b32 %x, %y, %z, %width, %height, %depth, %threads, %index, %holders;
    .reg .pred %skip, %busy;
    mov.u32 %x, %tid.x;
    mov.u32 %y, %tid.y;
    mov.u32 %z, %tid.z;
    mov.u32 %width, %ntid.x;
    mov.u32 %height, %ntid.y;
    mov.u32 %depth, %ntid.z;
    mad.lo.u32 %swap_thread, %z, %height, %y;
    mad.lo.u32 %swap_thread, %swap_thread, %width, %x;
    setp.ne.u32 %skip, %swap_thread, 0;
    @%skip bra $swap_taken;
    mul.lo.u32 %threads, %width, %height;
    mul.lo.u32 %threads, %threads, %depth;
    mov.u32 %index, %smid;
    mul.lo.u32 %index, %index, {blocks_each};
$swap_seek:
    rem.u32 %index, %index, {slots};
    mov.u64 %swap_lock, __swap_locks;
    mad.wide.u32 %swap_lock, %index, {_LOCK_BYTES}, %swap_lock;
    atom.acquire.gpu.global.cas.b32 %holders, [%swap_lock], 0, %threads;
    setp.ne.u32 %busy, %holders, 0;
    @%busy add.u32 %index, %index, 1;
    @%busy bra $swap_seek;
    st.shared.b32 [{base}], %index;
$swap_taken:
    bar.sync 0;
    ld.shared.b32 %index, [{base}];
    bar.sync 0;
    mov.u64 %swap_lock, __swap_locks;
    mad.wide.u32 %swap_lock, %index, {_LOCK_BYTES}, %swap_lock;
    mov.u64 %swap_slot, __swap_space;
    mad.wide.u32 %swap_slot, %index, {size}, %swap_slot;
    }}
"""

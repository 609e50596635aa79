"""Writes changes into a kernel's text, with the code that lends each block its slot of global memory."""

import re
from dataclasses import dataclass

from shmemdoctor.ptx.syntax import Function, Instruction, Module

SHARED_SPACE = re.compile(r"\.shared(::cta)?")
WARP_BARRIER = "bar.warp.sync -1;"
MAILBOX_BYTES = 16  # the shared memory through which a block's threads learn their slot
_LOCK_BYTES = 128  # a cache line for each
# No multiprocessor from sm_70 on holds more.
_MOST_BLOCKS = 32
_MOST_THREADS = 2048

# Releasing here and acquiring in `_take_slot` orders one block's accesses before the next one's, wherever it runs.
_GIVE_BACK = "red.release.gpu.global.add.s32 [%swap_lock], -1;"

_Edit = tuple[int, int, str]  # the text from one position to another, and what replaces it


@dataclass(frozen=True)
class Changes:
    """New code for a kernel. It counts addresses from 0, while the real shared memory begins at %swap_base."""

    code: dict[Instruction, list[str]]  # what is written in place of each instruction
    shared: int
    swapped: int  # the size of the slot, which begins at %swap_slot
    setup: str = ""  # code that runs first
    table: tuple[int, ...] = ()  # the words of the array __swap_table


@dataclass(frozen=True)
class Swapped:
    """A kernel that takes the same arguments as before, and less shared memory."""

    ptx: str
    shared: int  # the dynamic shared memory to launch it with
    swapped: int  # the bytes of each block that live in global memory
    space: int  # all the global memory that its module takes for them


def apply_changes(module: Module, base: str, changes: Changes, multiprocessors: int, capacity: int) -> Swapped:
    """The changed kernel, whose shared memory is the array `base`."""
    kernel = module.kernel
    prologue = f"""{{
    .reg .b32 %swap_base, %swap_a<4>, %swap_w<4>;
    .reg .b64 %swap_global;
    mov.u32 %swap_base, {base};"""
    arrays, space = "", 0
    edits = _body_edits(kernel, base, changes)
    if changes.swapped:
        # No more blocks than these run at a time, so none has to wait for a slot.
        blocks_each = max(1, min(_MOST_BLOCKS, _MOST_THREADS // kernel.threads, capacity // changes.shared))
        slots = max(1, multiprocessors) * blocks_each
        arrays = (  # the driver fills them with zeros when it loads them
            f".global .align 128 .b8 __swap_locks[{slots * _LOCK_BYTES}];\n"
            f".global .align 128 .b8 __swap_space[{slots * changes.swapped}];\n"
        )
        space = slots * (changes.swapped + _LOCK_BYTES) + 4 * len(changes.table)
        prologue += _take_slot(base, slots, blocks_each, changes.swapped)
        edits.append((kernel.closing, kernel.closing, _GIVE_BACK + "\n"))  # a body may end without `ret`
    if changes.table:
        words = ",".join(map(str, changes.table))
        arrays += f".global .align 128 .u32 __swap_table[{len(changes.table)}] = {{{words}}};\n"
    edits += [(kernel.start, kernel.start, arrays), (kernel.opening, kernel.opening + 1, prologue + changes.setup)]
    return Swapped(edited(module.text, edits), changes.shared, changes.swapped, space)


def _body_edits(kernel: Function, base: str, changes: Changes) -> list[_Edit]:
    """Put in the new code, count addresses from 0, and give back the slot wherever a thread ends."""
    mention = re.compile(rf"(?<![\w$%]){re.escape(base)}(?![\w$])")
    edits = []
    for instruction in kernel.instructions:
        ends = changes.swapped and instruction.family in ("ret", "exit")
        if not (ends or instruction in changes.code or base in instruction.arguments):
            continue
        code = changes.code.get(instruction, [instruction.as_written])
        if ends:
            code = [f"@{instruction.guard} {_GIVE_BACK}" if instruction.guard else _GIVE_BACK, *code]
        text = "\n\t".join(code)
        edits.append((instruction.start, instruction.end, mention.sub("0", text) if base in text else text))
    return edits


def edited(text: str, edits: list[_Edit]) -> str:
    """A text after edits that do not overlap."""
    pieces = []
    position = 0
    for start, end, replacement in sorted(edits):
        pieces += [text[position:start], replacement]
        position = end
    return "".join([*pieces, text[position:]])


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

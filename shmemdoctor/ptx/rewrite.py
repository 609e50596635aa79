"""Swap a kernel: analyse it, choose a window, and edit its text."""

import re
from dataclasses import dataclass

from shmemdoctor.ptx.accesses import find_accesses, shared_array
from shmemdoctor.ptx.bounds import RegisterFlow
from shmemdoctor.ptx.syntax import Function, Instruction, UnswappableError, parse
from shmemdoctor.ptx.translation import (
    GIVE_BACK,
    MAILBOX_BYTES,
    ROW_BYTES,
    SwapSpace,
    Translator,
    needs_staging,
    resident_blocks,
)
from shmemdoctor.ptx.window import choose_window, round_up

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

    staging = kernel.threads * ROW_BYTES if any(needs_staging(access.instruction) for access in accesses) else 0
    room = limit // ROW_BYTES * ROW_BYTES - staging
    if room < MAILBOX_BYTES:
        raise UnswappableError(f"even a swapped kernel needs {staging + MAILBOX_BYTES} bytes of shared memory")
    window = choose_window(accesses, kernel.loops, shared, room)
    kept = round_up(max(window.kept(shared), MAILBOX_BYTES), ROW_BYTES)
    slots = SwapSpace(max(1, multiprocessors), resident_blocks(kernel.threads, kept + staging, capacity), window.size)

    translator = Translator(kernel, flow, window)
    edits = _body_edits(kernel, base, translator.translate(accesses))
    opening = _register_hint(kernel) + "{" + slots.take(base) + translator.setup(base, kept)
    edits += [
        (kernel.start, kernel.start, slots.declarations()),
        (kernel.opening, kernel.opening + 1, opening),
        (kernel.closing, kernel.closing, GIVE_BACK + "\n"),  # a body may end without `ret`
    ]
    return Swapped(_apply(module.text, edits), kept + staging, window.size, slots.space)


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
            code = [f"@{instruction.guard} {GIVE_BACK}" if instruction.guard else GIVE_BACK, instruction.written([])]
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

"""The bytes that `wgmma` and `tcgen05` read through a matrix descriptor.

A descriptor of 64 bits holds, in units of 16 bytes, an address at bit 0, a leading offset at bit 16 and a stride at bit
32. The layouts are those of "Canonical Layouts" in the PTX ISA.
"""

import re

from shmemdoctor.ptx.flow import Flow
from shmemdoctor.ptx.syntax import NAME, Instruction, UnswappableError, integer

UNIT = 16
REACH = UNIT << 14  # the address has 14 bits
ENDLESS = 1 << 32  # the size of a buffer whose end is not known
_DENSE_WGMMA = re.compile(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(\d+)\.")
_DENSE_TCGEN05 = re.compile(r"tcgen05\.mma\.cta_group::1\.kind::(f16|tf32|i8|f8f6f4)")
_ABSOLUTE_LEADING = 1 << 52  # the leading offset is a second address, which is not translated
_WIDE_ATOMS = 1 << 61  # a swizzle that only tcgen05 has
_SWIZZLE_BYTES = (16, 128, 64, 32)


def spans(instruction: Instruction, flow: Flow) -> dict[int, range]:
    """The position of each descriptor among an instruction's operands, with the bytes that its matrix can cover."""
    operands = instruction.operands
    # Both instructions have the operands d, a and b. Matrix a may be in registers or tensor memory instead.
    positions = [at for at in (1, 2) if at < len(operands) and operands[at][0] not in "{["]
    return {at: _span(instruction, at, flow) for at in positions}


def check_reach(descriptor: str, at: Instruction, flow: Flow, pointers: set[str]) -> None:
    """Refuse a descriptor that may be made from an address too large for it, since its top bits are then lost."""
    for step in flow.history(descriptor, at):
        if step.family not in ("mov", "add", "or", "selp"):
            addresses = pointers.intersection(NAME.findall(step.arguments.partition(",")[2]))
            if any(flow.value(address, step, 32).bounds(signed=False)[1] >= REACH for address in addresses):
                raise UnswappableError(f"its buffers for {at.family} lie beyond the reach of that instruction")


def _span(instruction: Instruction, position: int, flow: Flow) -> range:
    """The bytes that the matrix of one descriptor can cover."""
    low, high = flow.value(instruction.operands[position], instruction, 64).bounds(signed=False)
    if low >> 16 != high >> 16 or (high & 0xFFFF) * UNIT >= REACH or low & _ABSOLUTE_LEADING:
        return range(ENDLESS)
    first, last = (low & 0xFFFF) * UNIT, (high & 0xFFFF) * UNIT
    shape = _shape(instruction, position, flow)
    return range(first, last + _extent(low, *shape) if shape and not low & _WIDE_ATOMS else ENDLESS)


def _shape(instruction: Instruction, position: int, flow: Flow) -> tuple[int, bool] | None:
    """The rows of a dense matrix and whether it is transposed. None leaves only the start of a matrix known."""
    operands = instruction.operands
    if found := _DENSE_WGMMA.match(instruction.opcode):
        # Only elements of 16 bits can be transposed. The last two operands say so, for a and then for b.
        transposed = found[2] == "16" and integer(operands[position - 3]) != 0
        return 64 if position == 1 else int(found[1]), transposed
    found = _DENSE_TCGEN05.fullmatch(instruction.opcode)
    if found and (settings := flow.value(operands[3], instruction, 32).exact) is not None:
        rows = (settings >> 24 & 0x1F) * 16 if position == 1 else (settings >> 17 & 0x3F) * 8
        transposed = bool(settings >> (15 if position == 1 else 16) & 1)
        if found[1] == "f16" or not transposed:
            return rows, transposed
    return None


def _extent(descriptor: int, rows: int, transposed: bool) -> int:
    """The distance from the address of a matrix to its end, apart from the swizzle within 128 bytes."""
    leading = (descriptor >> 16 & 0x3FFF) * UNIT
    stride = (descriptor >> 32 & 0x3FFF) * UNIT
    line = _SWIZZLE_BYTES[descriptor >> 62]
    if line == UNIT:  # no swizzle: cores of 128 bytes, two along K
        return (rows // 8 - 1) * stride + leading + 128
    if transposed:  # 16 lines along K in two groups, each with as many rows as fit
        return (2 * rows - 1) // line * leading + stride + 7 * line + min(line, 2 * rows)
    return (rows // 8 - 1) * stride + 7 * line + 32  # a line for each row, of which K takes 32 bytes

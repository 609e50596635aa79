"""Writes the code for buffers that have been placed anew.

One that stays in shared memory gets another offset. One in global memory gets plain loads and stores. Every thread's
address there is known beforehand, and is read from a table. Most accesses differ only by a constant, so the table has
few rows, and ptxas reads each once.
"""

from collections.abc import Iterator

from shmemdoctor.ptx.accesses import ROW_BYTES
from shmemdoctor.ptx.buffers import Addresses, Buffer, Use
from shmemdoctor.ptx.changes import MAILBOX_BYTES, SHARED_SPACE, WARP_BARRIER, Changes
from shmemdoctor.ptx.ordering import Line
from shmemdoctor.ptx.placement import Placement, end_of, lines_of
from shmemdoctor.ptx.syntax import Instruction
from shmemdoctor.ptx.threads import WARP, PerThread

_FIND_OWN_COLUMN = """
    .reg .b64 %swap_column;
    mov.u64 %swap_column, __swap_table;
    mad.wide.u32 %swap_column, %swap_thread, 4, %swap_column;
"""


def changes_for(placement: Placement, lines: list[Line]) -> Changes:
    """The code for all uses, with that of `lines` in their new order."""
    table = _Table()
    stand_ins = {}
    for buffer, start in placement.kept.items():
        for use in buffer.uses:
            stand_ins[use.access.instruction] = _shifted(use, start - lines_of(buffer).start)
    for buffer, rows in placement.rows.items():
        for use in buffer.uses:
            stand_ins[use.access.instruction] = _moved(use, buffer, rows, table)
    code: dict[Instruction, list[str]] = {**stand_ins, **{instruction: [] for _, instruction in lines}}
    for place, instruction in lines:
        code[place] += stand_ins.get(instruction) or [instruction.as_written]
    shared, swapped = max(end_of(placement.kept), MAILBOX_BYTES), end_of(placement.moved)
    words = tuple(word for row in table.rows for word in row)
    return Changes(code, shared, swapped, _FIND_OWN_COLUMN if swapped else "", words)


def _shifted(use: Use, shift: int) -> list[str]:
    access = use.access
    return [
        f"cvt.u32.u32 %swap_a0, {access.register};",  # unlike mov, it takes a register of 64 bits too
        "add.s32 %swap_a0, %swap_a0, %swap_base;",
        access.instruction.written(access.operands_at(f"[%swap_a0+{access.offset + shift}]")),
    ]


class _Table:
    """Each row holds an address in the slot for every thread, less a constant."""

    def __init__(self) -> None:
        self.rows: dict[PerThread, int] = {}

    def locate(self, addresses: Addresses, offset: int, rows: dict[int, int]) -> tuple[list[str], str]:
        """Code that finds each thread's place in a moved buffer, and the operand to use after it."""
        old = {address: divmod(address + offset, ROW_BYTES) for address in set(addresses) if address is not None}
        new = {address: rows[row] + within for address, (row, within) in old.items()}
        least = min(new.values())
        entries: dict[int | None, int] = {address: place - least for address, place in new.items()}
        entries[None] = 0
        number = self.rows.setdefault(tuple(map(entries.__getitem__, addresses)), len(self.rows))
        code = [
            f"ld.global.nc.u32 %swap_global, [%swap_column+{4 * number * len(addresses)}];",
            "add.s64 %swap_global, %swap_global, %swap_slot;",
        ]
        return code, f"[%swap_global+{least}]"


def _moved(use: Use, buffer: Buffer, rows: dict[int, int], table: _Table) -> list[str]:
    instruction = use.access.instruction
    if not use.matrices:
        code, address = table.locate(use.addresses, use.access.offset, rows)
        opcode = SHARED_SPACE.sub(".global", instruction.opcode)
        return [*code, instruction.written(use.access.operands_at(address), opcode)]
    code = list(_matrices(use, rows, table))
    # A matrix instruction orders the accesses of its warp's lanes. A barrier for that would keep ptxas from
    # spreading the loads out, so there is one only where lanes may pass data to each other.
    is_passed_on = any(other.phase == use.phase and (other.stores or use.stores) for other in buffer.uses)
    return [WARP_BARRIER, *code, WARP_BARRIER] if is_passed_on else code


def _matrices(use: Use, rows: dict[int, int], table: _Table) -> Iterator[str]:
    """Of each matrix, a lane holds 4 bytes of the row lane/4, and another lane has that row's address."""
    instruction = use.access.instruction
    lanes = [(thread - thread % WARP, thread % WARP) for thread in range(len(use.addresses))]
    for matrix, word in enumerate(instruction.operands[1 if use.stores else 0].strip("{}").split(",")):
        starts = [use.addresses[warp + 8 * matrix + lane // 4] or 0 for warp, lane in lanes]
        addresses = tuple(start + thread % 4 * 4 for thread, start in enumerate(starts))
        code, address = table.locate(addresses, use.access.offset, rows)
        yield from code
        yield f"mov.b32 %swap_w0, {word};" if use.stores else f"ld.global.b32 %swap_w0, {address};"
        if ".trans" in instruction.opcode:
            yield "movmatrix.sync.aligned.m8n8.trans.b16 %swap_w0, %swap_w0;"
        yield f"st.global.b32 {address}, %swap_w0;" if use.stores else f"mov.b32 {word}, %swap_w0;"

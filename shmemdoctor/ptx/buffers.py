"""Finds a kernel's buffers, and which of them cannot share memory. It needs every thread's exact addresses.

A buffer is a set of uses of shared memory that exchange data with no use outside it: each load is joined with every
store that it may read. So a buffer can lie anywhere, and in any order, if all its uses agree. Two buffers clash if one
is written in a phase in which the other is used or holds data. The kernel is taken to be free of races.
"""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass, field
from operator import or_

from shmemdoctor.ptx.accesses import ROW_BYTES, Access
from shmemdoctor.ptx.stretches import Groups, Stretch
from shmemdoctor.ptx.syntax import Instruction, UntraceableError
from shmemdoctor.ptx.threads import WARP, ThreadValues

_PLAIN = re.compile(r"(?:ld|st)\.shared(?:::cta)?(?:\.v([24]))?\.[bsuf](8|16|32|64)")
_MATRIX = re.compile(r"(?:ld|st)matrix\.sync\.aligned(?=.*\.m8n8\.).*\.x([124])\..*b16")

Addresses = tuple[int | None, ...]  # for each thread, or None where it surely takes no part


@dataclass(eq=False)
class Use:
    """A load or a store. The offset of its access is added to each thread's address."""

    access: Access
    addresses: Addresses
    matrices: int  # of 8 rows each, or 0 for a plain access
    touched: int  # a bit for each byte that it may touch
    is_certain: bool  # it touches them all, whatever its guard
    phase: int = 0

    @property
    def stores(self) -> bool:
        return self.access.instruction.family in ("st", "stmatrix")


@dataclass(eq=False)
class Buffer:
    """Uses that exchange data, with the buffers that it must not overlap."""

    uses: list[Use]
    clashes: set["Buffer"] = field(default_factory=set, repr=False)

    @functools.cached_property
    def extent(self) -> range:
        """The bytes from its first to its last, where the compiler has put them."""
        touched = functools.reduce(or_, (use.touched for use in self.uses))
        return range(first_byte(touched), touched.bit_length())

    @functools.cached_property
    def written_in(self) -> set[int]:
        """The phases that store to it."""
        return {use.phase for use in self.uses if use.stores}


def first_byte(touched: int) -> int:
    return (touched & -touched).bit_length() - 1


def uses_of(accesses: list[Access], values: ThreadValues, shared: int) -> dict[Instruction, Use]:
    """Each access with its addresses in every thread, or raise UntraceableError."""

    @functools.cache
    def shape(addresses: Addresses, width: int) -> tuple[int, int]:
        """The least address, and the bytes that are touched from there on."""
        starts = {address for address in addresses if address is not None}
        least = min(starts, default=0)
        if any((start - least) % width or start - least >= shared for start in starts):
            raise UntraceableError("its addresses are not aligned, or lie too far apart")
        return least, sum((1 << width) - 1 << start - least for start in starts)

    uses = {}
    for access in accesses:
        instruction = access.instruction
        width, matrices = _width_and_matrices(instruction)
        addresses: Addresses | None = values.of(access.register, instruction, 32, signed=True)
        if addresses is None:
            raise UntraceableError(f"the address of a {instruction.opcode} depends on more than the thread")
        guard = values.of(instruction.guard.removeprefix("!"), instruction, 1) if instruction.guard else None
        if guard:
            skips = int(instruction.guard.startswith("!"))
            addresses = tuple(None if holds == skips else one for one, holds in zip(addresses, guard, strict=True))
        # The further lanes of a load count too, since sm_75 demands that their addresses stay valid.
        if instruction.family == "stmatrix":
            addresses = tuple(one if thread % WARP < 8 * matrices else None for thread, one in enumerate(addresses))
        least, touched = shape(addresses, width)
        first = least + access.offset
        if first < 0 or first % width or first + touched.bit_length() > shared or not touched:
            raise UntraceableError(f"a {instruction.opcode} may lie outside its shared memory")
        uses[instruction] = Use(access, addresses, matrices, touched << first, bool(guard or not instruction.guard))
    return uses


def _width_and_matrices(instruction: Instruction) -> tuple[int, int]:
    """The bytes at each address, and how many matrices a warp loads or stores."""
    plain, matrix = _PLAIN.fullmatch(instruction.opcode), _MATRIX.fullmatch(instruction.opcode)
    if plain and int(plain[1] or 1) * int(plain[2]) <= 8 * ROW_BYTES:
        return int(plain[1] or 1) * int(plain[2]) // 8, 0
    if matrix and not instruction.guard:
        return ROW_BYTES, int(matrix[1])
    raise UntraceableError(f"it has a {instruction.opcode}")


Held = dict[Use, int]  # for the head of each group, the bytes that its loads may still read


class Tracer:
    """Follows the data of a kernel from its stores to its loads."""

    def __init__(self, stretches: list[Stretch], uses: dict[Instruction, Use]) -> None:
        self._stretches, self._uses = stretches, uses
        self._groups: Groups[Use] = Groups()

    def buffers(self) -> list[Buffer]:
        """The buffers, in the order of their first uses."""
        self._note_phases()
        clashing = self._clashing(self._held_at_ends(joins=True))
        # What clashes though the compiler has let it overlap is interleaved, or is passed on within a warp.
        extents = {head: Buffer(uses).extent for head, uses in self._groups.sets(self._uses.values()).items()}
        for one, other in clashing:
            if extents[one].start < extents[other].stop and extents[other].start < extents[one].stop:
                self._groups.join(one, other)
        return [Buffer(uses) for uses in self._groups.sets(self._uses.values()).values()]

    def note_clashes(self, buffers: list[Buffer]) -> None:
        """Tell each buffer its clashes, for the order that the instructions of the stretches have by now."""
        self._note_phases()
        by_head = {self._groups.head(buffer.uses[0]): buffer for buffer in buffers}
        for one, other in self._clashing(self._held_at_ends(joins=False)):
            if one is not other:
                by_head[one].clashes.add(by_head[other])
                by_head[other].clashes.add(by_head[one])

    def _note_phases(self) -> None:
        for stretch in self._stretches:
            for use in self._uses_in(stretch):
                use.phase = stretch.phase

    def _uses_in(self, stretch: Stretch) -> list[Use]:
        return [self._uses[instruction] for instruction in stretch.instructions if instruction in self._uses]

    def _held_at_ends(self, *, joins: bool) -> dict[Stretch, Held]:
        """Go backwards from each load until stores have covered its bytes, and perhaps join it with those."""
        uses = {stretch: self._uses_in(stretch) for stretch in self._stretches}
        at_top: dict[Stretch, Held] = {stretch: {} for stretch in self._stretches}
        at_end: dict[Stretch, Held] = {}
        has_grown = True
        while has_grown:
            has_grown = False
            for stretch in reversed(self._stretches):
                at_end[stretch] = self._merged(*(at_top[successor] for successor in stretch.successors))
                held = dict(at_end[stretch])
                for use in reversed(uses[stretch]):
                    if not use.stores:
                        held[use] = held.get(use, 0) | use.touched
                        continue
                    for reader, wanted in held.items():
                        if joins and wanted & use.touched:
                            self._groups.join(reader, use)
                    held = self._merged(held)
                    head = self._groups.head(use)
                    if head in held and use.is_certain and stretch.is_common:
                        held[head] &= ~use.touched
                before = self._merged(at_top[stretch])
                at_top[stretch] = self._merged(before, held)
                has_grown |= at_top[stretch] != before
        return at_end

    def _merged(self, *parts: Held) -> Held:
        merged: Held = {}
        for use, wanted in (pair for part in parts for pair in part.items() if pair[1]):
            head = self._groups.head(use)
            merged[head] = merged[head] | wanted if head in merged else wanted
        return merged

    def _clashing(self, held: dict[Stretch, Held]) -> set[tuple[Use, Use]]:
        """The heads of the groups that clash, in pairs."""
        written: dict[int, set[Use]] = defaultdict(set)
        present: dict[int, set[Use]] = defaultdict(set)
        for stretch in self._stretches:
            uses = self._uses_in(stretch)
            present[stretch.phase].update(map(self._groups.head, [*uses, *held[stretch]]))
            written[stretch.phase].update(self._groups.head(use) for use in uses if use.stores)
        return {(one, other) for phase in written for one in written[phase] for other in present[phase]}

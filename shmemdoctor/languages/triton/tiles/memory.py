"""Finds where a kernel loads what it stores, through one argument or through two that share memory."""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from shmemdoctor.languages.triton.kernel_source import Roles
from shmemdoctor.languages.triton.tiles.algebra import ZERO, Atom, Poly, Term
from shmemdoctor.languages.triton.tiles.reading import Load, Reading, Write
from shmemdoctor.tensors.arguments import tensors_of
from shmemdoctor.tensors.marks import storage_of


class Overlap(NamedTuple):
    """Says that a launch has given shared memory to a parameter that is written and to another that is read."""

    written: str
    read: str
    is_same_start: bool

    def __str__(self) -> str:
        return f"{self.written} {'starts at' if self.is_same_start else 'overlaps'} {self.read}"


def overlaps_of(roles: Roles, arguments: Mapping[str, Any]) -> tuple[Overlap, ...]:
    """A stored edit asks this at every launch, so the extents are worked out only within one storage."""
    sharing: dict[Any, list[tuple[str, Any]]] = {}
    for name in roles.written | roles.read:
        for tensor in tensors_of([arguments.get(name)]):
            sharing.setdefault(storage_of(tensor), []).append((name, tensor))
    found = set()
    for group in (group for group in sharing.values() if group[1:]):
        for written, target in (pair for pair in group if pair[0] in roles.written):
            for read, source in (pair for pair in group if pair[0] in roles.read):
                if read == written and source is target:  # two tensors of one tuple may overlap too
                    continue
                one, other = _extent(target), _extent(source)
                if max(one.start, other.start) < min(one.stop, other.stop):
                    is_alike = one.start == other.start and target.element_size() == source.element_size()
                    found.add(Overlap(written, read, is_alike))
    return tuple(sorted(found))


def _extent(tensor: Any) -> range:
    """Returns the bytes of its storage within which a tensor lies."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first, width = tensor.storage_offset(), tensor.element_size()
    return range(first * width, (first + span) * width) if tensor.numel() else range(0)


def check_memory(reading: Reading, gridded: Collection[Atom], overlaps: Collection[Overlap]) -> None:
    """A tile decides which accesses are in one program or trip, and so in order. Each must keep to its own elements."""
    for write in reading.writes:
        for load in reading.loads:
            for written in pointers_in(write.target, reading):
                for read in pointers_in(load.address, reading):
                    starts = {one.is_same_start for one in overlaps if one[:2] == (written, read)}
                    if written == read or starts:
                        shared = f"{read} is stored to" if written == read else f"{read} and {written} share memory"
                        _check_pair(reading, gridded, write, load, shared, is_same_start=False not in starts)
    stores = (write for write in reading.writes if write.operation == "store")
    for first, second in itertools.combinations(stores, 2):
        shift = second.target - first.target
        positions = (reading.position(index).atoms[0] for index in first.address.indexes if not shift.atoms)
        if any(_crosses(first.target, second.target, position, reading.old) for position in positions):
            reading.doubt("no tile may overwrite what another one stores", second.place)


def _check_pair(
    reading: Reading, gridded: Collection[Atom], write: Write, load: Load, shared: str, *, is_same_start: bool
) -> None:
    looped = (counter for counter in write.counters if counter in load.counters and counter in reading.indexes)
    starts = dict.fromkeys(reading.pointers, ZERO)
    target, source = (_plain(address, reading).replaced(starts) for address in (write.target, load.address))
    is_rewritten = any(_plain(other.target, reading) == _plain(load.address, reading) for other in reading.writes)
    for index in (*gridded, *looped):
        position = reading.position(index).atoms[0]
        crosses = _crosses(target, source, position, reading.old, is_own=is_rewritten) if is_same_start else None
        if crosses:
            reading.object_to(f"decides whether a load meets another tile's store, since {shared}", "harm", load.place)
        elif crosses is None:
            reading.doubt(f"no tile may load what another one stores, though {shared}", load.place)


def _crosses(target: Poly, source: Poly, position: Atom, tile: int, *, is_own: bool = False) -> bool | None:
    """Tells whether the load at one position is of the store at another. It is None if the code does not show it.

    `is_own` says that the position also stores to what it loads, as to the second half of a rotated row.
    """
    if position not in target.origins:
        return None
    if source == target:  # a remainder brings other tiles back to the same place
        return None if all(atom.name == "mod" for atom in target.atoms if position in atom.origins) else False
    stride, shift = target.coefficient(position), source - target
    if stride.terms and position not in shift.origins:
        rows = shift.divided_by(stride)
        if rows is not None and not rows.atoms and rows.offset.denominator == 1 and abs(rows.offset) < tile:
            return True
        # It is elsewhere in its own row, unless it goes back from the row's start or on by a length of the launch.
        leaves_row = not is_own and any(source.terms.get(term, 0) < 0 or _is_length(term) for term in shift.terms)
        return False if stride.atoms and not set(stride.atoms) & shift.origins and not leaves_row else None
    is_scalar = not any(atom.name == "arange" or atom.kind in ("position", "counter") for atom in source.origins)
    has_other_stride = stride.terms and position in source.atoms
    return None if is_scalar or has_other_stride or position not in shift.origins else True


def _is_length(term: Term) -> bool:
    is_scalar = not any(one.name == "arange" for atom in term for one in atom.origins)
    return len(term) == 1 and is_scalar and (term[0].kind == "argument" or term[0].name == "load")


def pointers_in(address: Poly, reading: Reading) -> Iterator[str]:
    """Yields the parameters into whose memory an address may point. What a load has given points nowhere."""
    for atom in address.atoms:
        if atom in reading.pointers:
            yield reading.pointers[atom]
        elif atom.kind == "either" or atom.name in ("where", "carried", "summed", "looped"):
            yield from dict.fromkeys(name for operand in atom.operands for name in pointers_in(operand, reading))


def _plain(address: Poly, reading: Reading) -> Poly:
    """Returns an address with one atom for all values that are computed in the same way."""

    @functools.cache
    def plain(poly: Poly) -> Poly:
        computed = (atom for atom in poly.atoms if atom.kind == "data" and atom.operands and atom.name != "carried")
        return poly.replaced({atom: reading.named("data", atom.name, *map(plain, atom.operands)) for atom in computed})

    return plain(address)

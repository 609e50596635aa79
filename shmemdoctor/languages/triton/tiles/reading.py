"""Keeps what a reading of a kernel has found, and checks each value that is used against the rule of positions."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shmemdoctor.languages.triton.tiles.algebra import (
    INFINITY,
    LANES,
    ONE,
    TILE,
    TILE_SIZE,
    ZERO,
    Atom,
    Partial,
    Poly,
    Term,
    opaque,
)

SHARED_LOOP = "a position with tiles from both the grid and a loop"
_LARGEST_FLOAT = 3.403e38  # anything beyond it is infinite in 32 bits


class NotUnderstoodError(Exception):
    """The kernel does something that the reading has no rule for."""


class SourceLine(NamedTuple):
    file: str
    line: int
    label: str
    """Names the line within its function, and so stays the same when the file around it changes."""


class Objection(NamedTuple):
    """Says why the tile is not pure.

    With the `kind` "chunk", something outside the kernel may share the tile's size. "value" is about these two sizes
    only, and "unknown" is no finding. "harm" remains whatever changes along with the tile. The others are "meaning",
    "extent" and "stride".
    """

    kind: str
    text: str
    place: SourceLine


@dataclass(frozen=True)
class Axis:
    size: Poly = ONE
    index: Atom | None = None
    """The axis runs over the tile with this index. With None, the values along it are all alike, or it is no tile."""

    @property
    def is_tile(self) -> bool:
        return TILE in self.size.atoms


@dataclass(frozen=True)
class Symbol:
    """What a scalar or a tensor of the kernel holds."""

    poly: Poly
    axes: tuple[Axis, ...] = ()

    @property
    def indexes(self) -> set[Atom]:
        return {axis.index for axis in self.axes if axis.index}


@dataclass(eq=False)
class Loop:
    counter: Atom
    start: Poly
    end: Poly
    step: Poly
    place: SourceLine
    updates: dict[Atom, Poly] = field(default_factory=dict)
    """Maps what each variable that builds on itself holds at a trip's start to what it holds at the end."""


class Load(NamedTuple):
    address: Poly
    counters: tuple[Atom, ...]
    place: SourceLine


class Write(NamedTuple):
    operation: str
    address: Symbol
    value: Symbol
    limits: frozenset[tuple[Atom, Poly]]
    counters: tuple[Atom, ...]
    """The counters of the loops around it."""
    place: SourceLine

    @property
    def target(self) -> Poly:
        """Returns the address without the mask."""
        return self.address.poly.atoms[0].operands[0]

    @property
    def mask(self) -> Poly:
        return self.address.poly.atoms[0].operands[1]


class Condition(NamedTuple):
    """A comparison, as its left side less its right. A scalar one decides a branch, and any other is a mask."""

    difference: Poly
    is_scalar: bool
    operator: str
    place: SourceLine


@dataclass
class Reading:
    """The findings of one pass over a kernel, in which the tile changes from `old` to `new`."""

    old: int
    new: int
    place: SourceLine = field(default=SourceLine("", 0, ""))
    is_trial: bool = False
    """While this is set, a loop's body is read only to learn what it carries, and no finding is kept."""
    objections: list[Objection] = field(default_factory=list)
    doubts: dict[SourceLine, str] = field(default_factory=dict)
    """At these places the code is right only if the data or the host keeps to what the text says."""
    indexes: dict[Atom, SourceLine] = field(default_factory=dict)
    """Each `index` that was met in `index * TILE + lane`."""
    coordinates: dict[Atom, SourceLine] = field(default_factory=dict)
    """These functions of program ids and counters are used as they are, not as the index of a tile."""
    loops: list[Loop] = field(default_factory=list)
    counters: list[Atom] = field(default_factory=list)
    """The counters of the loops around the present line."""
    writes: list[Write] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    pointers: dict[Atom, str] = field(default_factory=dict)
    """These atoms stand for tensors, each with the name of its parameter."""
    comparisons: list[Condition] = field(default_factory=list)
    tried_indexes: set[Atom] = field(default_factory=set)
    """Like `indexes`, with those that were met in a trial."""
    _interned: dict[object, Atom] = field(default_factory=dict)

    @property
    def masks(self) -> list[Poly]:
        return [one.difference for one in self.comparisons if not one.is_scalar]

    def object_to(self, text: str, kind: str = "meaning", place: SourceLine | None = None) -> None:
        self.keep(self.objections, Objection(kind, text, place or self.place))

    def doubt(self, text: str, place: SourceLine | None = None) -> None:
        if not self.is_trial:
            self.doubts.setdefault(place or self.place, text)

    def keep(self, findings: list[Any], finding: object) -> None:
        if not self.is_trial:
            findings.append(finding)

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        before, self.is_trial = self.is_trial, True
        try:
            yield
        finally:
            self.is_trial = before

    def named(self, kind: str, name: object = None, *operands: Poly) -> Poly:
        """Returns the same atom whenever it is asked for the same thing."""
        key = kind, name, operands
        if key not in self._interned:
            self._interned[key] = Atom(kind, name, operands)
        return Poly.of(self._interned[key])

    def position(self, index: Atom) -> Poly:
        return self.named("position", None, Poly.of(index))

    def tile_dependent(self, axes: tuple[Axis, ...] = ()) -> Symbol:
        """Returns an unknown that changes with the tile, so that any use of it is objected to."""
        return Symbol(self.named("group", None, opaque() * TILE_SIZE), axes)

    def lift(self, value: Any) -> Symbol:
        if isinstance(value, Symbol):
            return value
        if isinstance(value, float) and abs(value) > _LARGEST_FLOAT:
            return Symbol(INFINITY if value > 0 else -INFINITY)
        if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
            return Symbol(Poly.of(int(value)))
        if isinstance(value, (tuple, list)):
            raise NotUnderstoodError("a tuple in arithmetic")
        return Symbol(self.named("constant", repr(value)))

    def broadcast(self, *shapes: Sequence[Axis]) -> tuple[Axis, ...]:
        axes = []
        for back in range(max(map(len, shapes), default=0), 0, -1):
            real = [shape[-back] for shape in shapes if len(shape) >= back and shape[-back].size != ONE]
            indexes = list(dict.fromkeys(axis.index for axis in real if axis.index))
            if len({axis.size for axis in real}) > 1 and any(axis.is_tile for axis in real):
                self.object_to("must equal another size of the kernel", "extent")
            if len(indexes) > 1:
                self.object_to("pairs up lanes of different tiles")
            axes.append(Axis(real[0].size, next(iter(indexes), None)) if real else Axis())
        return tuple(axes)

    def settled(self, given: Any) -> Symbol:
        """Returns the value with each lane and its tile's start replaced by their position. No tile may be left."""
        value = self.lift(given)
        poly, axes = value.poly, list(value.axes)
        for lane in (lane for lane in LANES if lane in value.poly.atoms):
            # In `weight * (index * scale * TILE + lane)`, the index is among the `starts`, which multiply the tile.
            axis = axes[-1 - lane.name]
            weight, starts, scale = poly.coefficient(lane), poly.coefficient(TILE), axis.size.coefficient(TILE)
            found = [atom for atom in starts.atoms if starts.coefficient(atom) == weight * scale and _may_index(atom)]
            if not found or any(map(_is_vector, starts.atoms)):  # what multiplies a vector of rows is a row's length
                self.object_to("is used as arange() alone, which neither the grid nor a loop follows", "extent")
                poly -= weight * Poly.of(lane)
                continue
            index = axis.index if axis.index in found else found[0]
            axes[-1 - lane.name] = self.broadcast([axis], [Axis(axis.size, index)])[0]
            poly += weight * (scale * (self.position(index) - TILE_SIZE * Poly.of(index)) - Poly.of(lane))
            self.tried_indexes.add(index)
            if not self.is_trial:
                self.indexes.setdefault(index, self.place)
        bound = [axis.index for axis in axes if axis.index]
        # In split-K, one position has both a program's tile and a loop's.
        stepping = (source for atom in poly.coefficient(TILE).atoms for source in atom.sources)
        pairs = itertools.product(bound, stepping)
        if any({index.kind, other.kind} == {"program", "counter"} for index, other in pairs):
            raise NotUnderstoodError(SHARED_LOOP)
        if len(set(bound)) < len(bound):
            self.object_to("decides which elements meet, since two axes run over the same tile", "chunk")
        for atom in poly.atoms:
            if atom.sources and not self.is_trial:
                self.coordinates.setdefault(atom, self.place)
            elif not atom.sources and TILE in atom.leaves:
                self.object_to("reaches an address or a value by itself", "stride" if atom is TILE else "meaning")
        objected_to = {atom: ZERO for atom in poly.atoms if TILE in atom.leaves and not atom.sources}
        return Symbol(poly.replaced(objected_to), tuple(axes))

    def computed(self, operation: str, *given: Any, **fields: Any) -> Symbol:
        """Returns the result of an elementwise operation that is neither a sum nor a product."""
        operands = [self.settled(value) for value in given]
        found = frozenset().union(*(operand.poly.partials for operand in operands))
        is_linear = _is_linear(operation, [operand.poly for operand in operands])
        fields.setdefault("partials", found if is_linear else through_a_function(found, bends=is_linear is False))
        atom = Atom("data", operation, tuple(operand.poly for operand in operands), **fields)
        return self.settled(Symbol(Poly.of(atom), self.broadcast(*(operand.axes for operand in operands))))


def tuple_like(original: Any, items: Iterable[Any]) -> tuple[Any, ...]:
    """Returns the items as a tuple, which is a named one if the original is."""
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)


def _may_index(atom: Atom) -> bool:
    return bool(atom.sources) or any(leaf.kind == "data" for leaf in atom.leaves)


def _is_vector(atom: Atom) -> bool:
    return atom.name == "arange" or (atom.name == "load" and any(one.name == "arange" for one in atom.origins))


def is_reduction(value: Poly, over: Atom, how: str = "sum") -> bool:
    """Tells whether combining the value over all tiles gives the same for any tile.

    Each term of a sum must hold one tile's sum. An extreme may be shifted and scaled, but not negated or paired.
    """
    hows = {term: _hows_in(term, over) for term in value.terms}
    if how == "sum":
        return all(found == ["sum"] for found in hows.values())
    is_single = len([atom for atom in value.atoms if _hows_in((atom,), over)]) <= 1
    return is_single and all(found == [how] and value.terms[term] > 0 for term, found in hows.items() if found)


def has_product(value: Poly, over: Atom) -> bool:
    """Tells whether it multiplies one tile's sums with each other."""
    return any(_hows_in(term, over).count("sum") > 1 for term in value.terms)


def _hows_in(term: Term, over: Atom) -> list[str]:
    return [one.how for atom in term for one in atom.partials if one.over is over]


def _is_linear(operation: str, operands: list[Poly]) -> bool | None:
    """Tells whether the operation passes tiles' sums on as sums. It is None if it does, but along with other terms."""
    holding = [operand for operand in operands if operand.partials]
    if operation == "multiply" and len(holding) == 1:
        passed = holding
    else:
        passed = operands[{"truediv": slice(1), "where": slice(1, 3)}.get(operation, slice(0))]
        passed = operands if operation in ("reshape", "split", "join") else passed
    if len(holding) != sum(bool(operand.partials) for operand in passed):
        return False
    overs = {partial.over for operand in holding for partial in operand.partials}
    return all(is_reduction(operand, over) for operand in passed for over in overs) or None


def through_a_function(partials: Iterable[Partial], *, bends: bool, keeps: str = "") -> frozenset[Partial]:
    """Returns what is left of partial results after a function, which keeps those of the kind `keeps` as they are."""
    hows = {"sum": "bent" if bends else "other", **{how: how for how in ("running", "lanes", "bent", keeps)}}
    return frozenset(Partial(one.over, hows.get(one.how, "other")) for one in partials)

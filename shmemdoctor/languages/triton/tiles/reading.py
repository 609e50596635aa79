"""Keeps what a reading of a kernel has found, and checks each value that is used against the rule of positions."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shmemdoctor.languages.triton.tiles.algebra import LANES, ONE, TILE, TILE_SIZE, ZERO, Atom, Partial, Poly


class NotUnderstoodError(Exception):
    """The kernel does something that the reading has no rule for."""


class Place(NamedTuple):
    file: str
    line: int
    label: str
    """This names the line within its function, so it stays the same when the file around it changes."""


class Objection(NamedTuple):
    """Says why the tile is not pure.

    With the `kind` "chunk", something outside the kernel may share the tile's size. "value" is about these two sizes
    only, and "unknown" is no finding. The others are "meaning", "extent" and "stride".
    """

    kind: str
    text: str
    place: Place


@dataclass(frozen=True)
class Axis:
    size: Poly = ONE
    index: Atom | None = None
    """The axis runs over the tile with this index. With None, the values along it are all alike, or it is no tile."""

    @property
    def is_tile(self) -> bool:
        return TILE in self.size.atoms


@dataclass(frozen=True)
class Value:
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
    place: Place


class Write(NamedTuple):
    operation: str
    address: Value
    value: Value
    limits: frozenset[tuple[Atom, Poly]]
    counters: tuple[Atom, ...]
    """These are the counters of the loops around it."""
    place: Place


class Comparison(NamedTuple):
    difference: Poly
    is_scalar: bool
    place: Place


@dataclass
class Reading:
    old: int
    new: int
    place: Place = field(default=Place("", 0, ""))
    is_trial: bool = False
    """While this is set, a loop's body is read only to learn what it carries, and no finding is kept."""
    objections: list[Objection] = field(default_factory=list)
    doubts: dict[Place, str] = field(default_factory=dict)
    """At these places the code looks right, but only a test can tell."""
    indexes: dict[Atom, Place] = field(default_factory=dict)
    coordinates: dict[Atom, Place] = field(default_factory=dict)
    """These functions of program ids and counters are used as they are, not as the index of a tile."""
    loops: list[Loop] = field(default_factory=list)
    counters: list[Atom] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    tried_indexes: set[Atom] = field(default_factory=set)
    _interned: dict[object, Atom] = field(default_factory=dict)

    def object_to(self, text: str, kind: str = "meaning", place: Place | None = None) -> None:
        self.keep(self.objections, Objection(kind, text, place or self.place))

    def doubt(self, text: str, place: Place | None = None) -> None:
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

    def lift(self, value: Any) -> Value:
        if isinstance(value, Value):
            return value
        if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
            return Value(Poly.of(int(value)))
        if isinstance(value, (tuple, list)):
            raise NotUnderstoodError("a tuple in arithmetic")
        return Value(self.named("constant", repr(value)))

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

    def settled(self, given: Any) -> Value:
        """Returns the value with each lane and its tile's start replaced by their position. No tile may be left."""
        value = self.lift(given)
        poly, axes = value.poly, list(value.axes)
        for lane in (lane for lane in LANES if lane in value.poly.atoms):
            axis, weight, starts = axes[-1 - lane.name], poly.coefficient(lane), poly.coefficient(TILE)
            scale = axis.size.coefficient(TILE)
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
        if len(set(bound)) < len(bound):
            self.object_to("decides which elements meet, since two axes run over the same tile", "chunk")
        for atom in poly.atoms:
            if atom.sources and not self.is_trial:
                self.coordinates.setdefault(atom, self.place)
            elif not atom.sources and TILE in atom.leaves:
                self.object_to("reaches an address or a value by itself", "stride" if atom is TILE else "meaning")
        return Value(
            poly.replaced(lambda atom: ZERO if TILE in atom.leaves and not atom.sources else None), tuple(axes)
        )

    def computed(self, operation: str, *given: Any, **fields: Any) -> Value:
        """Returns the result of an elementwise operation that is neither a sum nor a product."""
        operands = [self.settled(value) for value in given]
        found = frozenset().union(*(operand.poly.partials for operand in operands))
        fields.setdefault("partials", frozenset(map(_through_a_function, found)))
        atom = Atom("data", operation, tuple(operand.poly for operand in operands), **fields)
        return self.settled(Value(Poly.of(atom), self.broadcast(*(operand.axes for operand in operands))))


def _may_index(atom: Atom) -> bool:
    return bool(atom.sources) or any(leaf.kind == "data" for leaf in atom.leaves)


def _is_vector(atom: Atom) -> bool:
    return atom.name == "arange" or (atom.name == "load" and any(one.name == "arange" for one in atom.origins))


def _through_a_function(partial: Partial) -> Partial:
    return partial if partial.how in ("running", "lanes") else Partial(partial.over, "other")

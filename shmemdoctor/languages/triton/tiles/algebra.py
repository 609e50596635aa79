"""Represents the values in a kernel as polynomials over atoms, which stand for all that is not a sum or a product."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

COMPOUNDS = ("floordiv", "cdiv", "mod", "min", "max", "either", "group")
"""Atoms of these kinds are scalar functions of their `operands`."""
_serials = itertools.count()


class Partial(NamedTuple):
    """A value holds a reduction over one tile of the index `over`, so it depends on the tile until all are combined.

    `how` is "sum", "max" or "min" for the reduction itself, "running" for a loop's result so far, "lanes" for a result
    that is still spread over a tile's lanes, "bent" for a function of a sum that is not linear, and "other" for any
    other function of those.
    """

    over: "Atom"
    how: str


@dataclass(frozen=True, eq=False)
class Atom:
    """A factor of a polynomial. It equals only itself.

    Its `kind` is "tile", "lane", "position", "program" (an id), "programs" (their number), "counter" (of a loop),
    "argument", "constant", one of COMPOUNDS, or "data" for a value that is not followed, such as a loaded one.
    """

    kind: str
    name: Any = None
    operands: tuple["Poly", ...] = ()
    partials: frozenset[Partial] = frozenset()
    limits: frozenset[tuple["Atom", "Poly"]] = frozenset()
    """As a mask, it is false wherever the position of one of these indexes is not below its bound."""
    serial: int = field(default_factory=lambda: next(_serials))
    leaves: frozenset["Atom"] = field(init=False, repr=False)
    """The atoms that a compound is made of. Any other atom is its own leaf."""
    origins: frozenset["Atom"] = field(init=False, repr=False)
    """All the atoms that it is computed from, through loads too."""

    def __post_init__(self) -> None:
        inner = [atom for operand in self.operands for atom in operand.atoms]
        leaves = frozenset().union(*(atom.leaves for atom in inner)) if self.kind in COMPOUNDS else frozenset([self])
        object.__setattr__(self, "leaves", leaves)
        object.__setattr__(self, "origins", frozenset([self]).union(*(atom.origins for atom in inner)))

    @property
    def sources(self) -> frozenset["Atom"]:
        """Returns the program ids and loop counters that it is a function of."""
        return frozenset(leaf for leaf in self.leaves if leaf.kind in ("program", "programs", "counter"))


Term = tuple[Atom, ...]


class Poly:
    """A polynomial: a weight for each product of atoms."""

    __slots__ = ("atoms", "terms")

    def __init__(self, terms: Mapping[Term, Fraction]) -> None:
        self.terms = {term: weight for term, weight in terms.items() if weight}
        self.atoms = tuple(dict.fromkeys(atom for term in self.terms for atom in term))

    @classmethod
    def of(cls, value: "Atom | int | Fraction") -> "Poly":
        return cls({(value,): Fraction(1)} if isinstance(value, Atom) else {(): Fraction(value)})

    @classmethod
    def _sum(cls, pairs: Iterable[tuple[Term, Fraction]]) -> "Poly":
        terms: dict[Term, Fraction] = {}
        for term, weight in pairs:
            terms[term] = terms[term] + weight if term in terms else weight
        return cls(terms)

    def __add__(self, other: "Poly") -> "Poly":
        return Poly._sum((*self.terms.items(), *other.terms.items()))

    def __neg__(self) -> "Poly":
        return Poly({term: -weight for term, weight in self.terms.items()})

    def __sub__(self, other: "Poly") -> "Poly":
        return self + -other

    def __mul__(self, other: "Poly") -> "Poly":
        pairs = itertools.product(self.terms.items(), other.terms.items())
        return Poly._sum((tuple(sorted(a + b, key=lambda atom: atom.serial)), x * y) for (a, x), (b, y) in pairs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    @property
    def offset(self) -> Fraction:
        return self.terms.get((), Fraction(0))

    @property
    def atom(self) -> Atom | None:
        """Returns the atom that the polynomial equals, if there is one."""
        return self.atoms[0] if self.atoms and self.terms == {self.atoms[:1]: 1} else None

    @property
    def leaves(self) -> frozenset[Atom]:
        return frozenset().union(*(atom.leaves for atom in self.atoms))

    @property
    def origins(self) -> frozenset[Atom]:
        return frozenset().union(*(atom.origins for atom in self.atoms))

    @property
    def partials(self) -> frozenset[Partial]:
        return frozenset().union(*(atom.partials for atom in self.atoms))

    def coefficient(self, atom: Atom) -> "Poly":
        """Returns the terms that hold the atom, each divided by it once."""
        found = ((term, term.index(atom), weight) for term, weight in self.terms.items() if atom in term)
        return Poly({term[:at] + term[at + 1 :]: weight for term, at, weight in found})

    def divided_by(self, divisor: "Poly") -> "Poly | None":
        """Returns None unless the divisor is a single term, whose atoms are in every term here."""
        if len(divisor.terms) != 1:
            return None
        ((term, weight),), quotient = divisor.terms.items(), self
        for atom in term:
            quotient = quotient.coefficient(atom)
        return quotient * Poly.of(1 / weight) if len(quotient.terms) == len(self.terms) else None

    def replaced(self, changes: Mapping[Atom, "Poly"]) -> "Poly":
        changes = {atom: new for atom, new in changes.items() if atom in self.atoms}
        if not changes:
            return self
        total = ZERO
        for term, weight in self.terms.items():
            product = Poly({tuple(atom for atom in term if atom not in changes): weight})
            for atom in (atom for atom in term if atom in changes):
                product *= changes[atom]
            total += product
        return total

    def at(self, tile: int) -> "Poly":
        return self.replaced({TILE: Poly.of(tile)})

    def is_multiple(self, divisor: "Poly", tile: int) -> bool:
        """Tells whether the divisor divides it for this value of the tile, whatever the other atoms are."""
        quotient = self.at(tile).divided_by(divisor.at(tile))
        return quotient is not None and all(weight.denominator == 1 for weight in quotient.terms.values())


TILE = Atom("tile")
LANES = tuple(Atom("lane", number) for number in range(8))
"""`LANES[k]` is `arange(TILE)` along a tensor's k-th axis from the right, which broadcasting leaves in place."""
ZERO, ONE, TILE_SIZE = Poly({}), Poly.of(1), Poly.of(TILE)
INFINITY = Poly.of(Atom("constant", "inf"))


def opaque(name: str | None = None, *operands: Poly, partials: Iterable[Partial] = ()) -> Poly:
    """Returns a new unknown, of which only its operands and the partial results in it are kept."""
    return Poly.of(Atom("data", name, operands, frozenset(partials)))

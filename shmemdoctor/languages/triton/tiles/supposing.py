"""Works out what a loop's trip computes if something is supposed of it: that it lies past the end, or is all masked.

A mask makes up for a range if the trips outside that range are *idle*: they write nothing and change no variable.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping

from shmemdoctor.languages.triton.tiles.algebra import INFINITY, ONE, TILE, TILE_SIZE, ZERO, Atom, Poly, opaque
from shmemdoctor.languages.triton.tiles.reading import Loop, Reading, Write

NAN = opaque("nan")
_VERY_NEGATIVE = -10_000  # a fill that kernels use for -inf, since its exponential is zero as well
_KEEP_ZERO = ("abs", "branch", "reshape", "sin", "split", "sqrt", "sum", "tanh", "truediv")
_INFINITIES = (INFINITY, -INFINITY)


class Supposition:
    """Simplifies values, given those of some atoms. Whatever stays unknown is taken to be finite."""

    def __init__(self, given: Mapping[Atom, Poly]) -> None:
        self._known = dict(given)

    def value(self, poly: Poly) -> Poly:
        terms = [_product([Poly.of(weight), *map(self._value_of, term)]) for term, weight in poly.terms.items()]
        unbounded = {term for term in terms if term in (NAN, *_INFINITIES)}
        if unbounded:
            return unbounded.pop() if len(unbounded) == 1 else NAN
        return sum(terms, ZERO)

    def _value_of(self, atom: Atom) -> Poly:
        if atom not in self._known:
            is_computed = atom.kind == "data" and atom.operands and atom.name != "carried"
            found = self._computed(atom, *map(self.value, atom.operands)) if is_computed else None
            self._known[atom] = Poly.of(atom) if found is None else found
        return self._known[atom]

    def _computed(self, atom: Atom, *values: Poly) -> Poly | None:
        name, first = atom.name, values[0]
        if name in ("lt", "le", "eq", "ne"):
            return self._compared(name, first)
        if name in ("and", "or_", "invert", "not_"):
            return self._logic(name, values)
        if name == "where":
            return self._chosen(atom, first, *map(self._fill, values[1:]))
        if name == "load":
            return self._fill(values[2]) if values[1] == ZERO else None
        if NAN in values:
            return NAN
        if name in ("summed", "looped"):  # an inner loop that changes nothing leaves what it started with
            return self.value(atom.operands[1].atoms[0].operands[0]) if first == values[1] else None
        if name == "multiply":
            return _product(list(values)) if {ZERO, *_INFINITIES} & set(values) else None
        if name in ("min", "max"):
            return _extreme(name, values)
        if re.fullmatch(r"(fast_)?exp(2|10)?f?", name):
            return {ZERO: ONE, -INFINITY: ZERO}.get(first)
        is_kept = (first == ZERO and name in _KEEP_ZERO) or (first in _INFINITIES and name in ("truediv", "sum"))
        return first if is_kept else None

    def _compared(self, name: str, difference: Poly) -> Poly | None:
        # The difference of two like infinities is NaN, though they are equal.
        signs = {NAN: 0, INFINITY: 1, -INFINITY: -1}
        if difference.atoms and difference not in signs:
            return None
        sign = signs.get(difference, difference.offset)
        return Poly.of(int({"lt": sign < 0, "le": sign <= 0, "eq": sign == 0, "ne": sign != 0}[name]))

    def _logic(self, name: str, values: tuple[Poly, ...]) -> Poly | None:
        deciding, neutral = (ZERO, ONE) if name == "and" else (ONE, ZERO)
        if name in ("invert", "not_"):
            return {ZERO: ONE, ONE: ZERO}.get(values[0])
        return deciding if deciding in values else neutral if set(values) == {neutral} else None

    def _chosen(self, atom: Atom, condition: Poly, one: Poly, other: Poly) -> Poly | None:
        if not condition.atoms:
            return one if condition.offset else other
        is_branch = getattr(atom.operands[0].atom, "name", None) == "branch"
        return one if one == other else NAN if is_branch and NAN in (one, other) else None

    def _fill(self, value: Poly) -> Poly:
        return value


class AtWorst(Supposition):
    """Also supposes that each open choice takes the side which has become infinite, as under `if window > 0:`."""

    def _chosen(self, atom: Atom, condition: Poly, one: Poly, other: Poly) -> Poly | None:
        sides = zip(atom.operands[1:], (one, other), strict=True)
        infinite = (value for written, value in sides if value in _INFINITIES and not is_infinite(written))
        return super()._chosen(atom, condition, one, other) or next(infinite, None)


class Beyond(Supposition):
    """Supposes that an index has reached a limit. `outward` is 1 if it is at least that, and -1 if at most."""

    def __init__(self, variable: Atom, limit: Poly, outward: int, *, trusts_end: bool = True) -> None:
        """A mask that only repeats a loop's moving end hides that loop's last tile, but cannot make up for the end."""
        super().__init__({})
        self._variable, self._limit, self._outward, self._trusts_end = variable, limit, outward, trusts_end
        self.has_exception = False
        """Says whether a mask that was false had been joined to another by an `or`."""

    def is_masked(self, write: Write) -> bool:
        adds_nothing = write.operation == "atomic_add" and self.value(write.value.poly) == ZERO
        return adds_nothing or self.value(write.mask) == ZERO

    def is_idle(self, loop: Loop, reading: Reading) -> bool:
        writes = (write for write in reading.writes if loop.counter in write.counters)
        is_unchanged = all(self.value(new) == Poly.of(old) for old, new in loop.updates.items())
        return is_unchanged and all(map(self.is_masked, writes))

    def _computed(self, atom: Atom, *values: Poly) -> Poly | None:
        found = super()._computed(atom, *values)
        if found is not None or atom.name not in ("lt", "le", "and"):
            return found
        # Two conditions may only fail together, as `key <= row` and `row < length` do for a key past the length.
        excesses = list(_excesses(atom))
        together = (one + other + ONE for one, other in itertools.combinations(excesses, 2))
        if any(map(self._is_never_negative, (*excesses, *together))):
            return ZERO
        return ONE if atom.name != "and" and self._is_never_negative(-excesses[0] - ONE) else None

    def _is_never_negative(self, excess: Poly) -> bool:
        slope = excess.coefficient(self._variable)
        rest = excess - slope * Poly.of(self._variable)
        if slope.atoms or slope.offset * self._outward <= 0 or self._variable in rest.origins:
            return False
        repeats_end = any(atom.name == "end" for atom in rest.atoms)
        return (self._trusts_end or not repeats_end) and is_never_negative(rest + slope * self._limit)

    def _logic(self, name: str, values: tuple[Poly, ...]) -> Poly | None:
        found = super()._logic(name, values)
        self.has_exception |= name == "or_" and found is None and ZERO in values
        return found

    def _fill(self, value: Poly) -> Poly:
        return -INFINITY if is_very_negative(value) else value


def _excesses(mask: Atom) -> Iterator[Poly]:
    """Yields integers that are all below zero wherever the mask is true."""
    if mask.name in ("lt", "le"):
        yield mask.operands[0] - Poly.of(int(mask.name == "le"))
    elif mask.name == "and" or (mask.name == "where" and mask.operands[2] == ZERO):
        parts = mask.operands if mask.name == "and" else mask.operands[:1]
        yield from (excess for part in parts if part.atom for excess in _excesses(part.atom))


def is_infinite(value: Poly) -> bool:
    return INFINITY.atom in value.atoms


def is_very_negative(value: Poly) -> bool:
    return value == -INFINITY or (not value.atoms and value.offset <= _VERY_NEGATIVE)


def _product(factors: list[Poly]) -> Poly:
    has_infinity = any(factor in _INFINITIES for factor in factors)
    if NAN in factors or (has_infinity and ZERO in factors):
        return NAN
    if has_infinity:  # an unknown factor is a scale, and so positive
        signs = (-1 if one == -INFINITY or (not one.atoms and one.offset < 0) else 1 for one in factors)
        return INFINITY * Poly.of(math.prod(signs))
    return functools.reduce(Poly.__mul__, factors)


def _extreme(name: str, values: tuple[Poly, ...]) -> Poly | None:
    """Takes one value for a reduction, and two for a choice."""
    neutral = -INFINITY if name == "max" else INFINITY
    if not values[1:]:
        return values[0] if values[0] in _INFINITIES or not values[0].atoms else None
    for kept, other in (values, values[::-1]):
        # A running extreme is never behind what it started from.
        start = kept.atom.operands[0] if kept.atom and kept.atom.name == "carried" else None
        if other in (neutral, kept, start):
            return kept
    has_floor = name == "max" and [value for value in values if not is_very_negative(value)]
    return has_floor[0] if has_floor and not has_floor[1:] else None


def is_never_negative(poly: Poly) -> bool:
    """Tells whether an integer is shown to be zero or more, by putting each atom at its worst."""
    for atom in sorted(poly.atoms, key=lambda one: -one.serial):  # an outer one first, so that its parts can cancel
        factor = poly.coefficient(atom)
        if atom is TILE or len(factor.terms) != 1 or set(factor.atoms) - {TILE}:
            continue
        combine, worst = _worst(atom, factor)
        if worst:
            return combine(is_never_negative(poly - factor * Poly.of(atom) + one) for one in worst)
    is_rising = all(atom is TILE or atom.kind == "program" for atom in poly.atoms)
    return is_rising and poly.offset > -1 and all(weight > 0 for term, weight in poly.terms.items() if term)


def _worst(atom: Atom, factor: Poly) -> tuple[Callable[[Iterator[bool]], bool], list[Poly]]:
    """Returns lower bounds of `factor * atom`, and whether any one of them holds or only their least."""
    what, operands = atom.name if atom.kind == "data" else atom.kind, atom.operands
    is_added = next(iter(factor.terms.values())) > 0
    if what in ("group", "end", "either") or (what in ("min", "max") and operands[1:]):
        return any if what == ("max" if is_added else "min") else all, [factor * one for one in operands]
    if what == "arange":
        return all, [ZERO if is_added else factor * (operands[0] - ONE)]
    if what == "position":
        return all, [factor * (operands[0] * TILE_SIZE + (ZERO if is_added else TILE_SIZE - ONE))]
    if what in ("floordiv", "cdiv") and (times := factor.divided_by(operands[1])):
        slack = {("floordiv", True): ONE - operands[1], ("cdiv", False): operands[1] - ONE}.get((what, is_added), ZERO)
        return all, [times * (operands[0] + slack)]
    return all, []


def cases_of(bound: Poly, kinds: tuple[str, ...]) -> list[Poly]:
    """Returns the values that a bound can have, with one for each operand of its choices of these kinds."""
    for atom in bound.atoms:
        options = list(atom.operands) if atom.kind in kinds else []
        if atom.kind in ("floordiv", "cdiv") and (wholes := cases_of(atom.operands[0], kinds))[1:]:
            options = [Poly.of(Atom(atom.kind, None, (one, atom.operands[1]))) if one.terms else ZERO for one in wholes]
        if options:
            return [case for option in options for case in cases_of(bound.replaced({atom: option}), kinds)]
    return [bound]

"""Checks that a loop over tiles combines them as if they were one: by sums, extremes or the running softmax."""

from collections.abc import Iterator, Mapping
from fractions import Fraction

from shmemdoctor.languages.triton.tiles.algebra import INFINITY, ONE, TILE_SIZE, ZERO, Atom, Poly, Term
from shmemdoctor.languages.triton.tiles.operations import guarded_by
from shmemdoctor.languages.triton.tiles.reading import Loop, Reading, Symbol, has_product, is_reduction
from shmemdoctor.languages.triton.tiles.supposing import (
    NAN,
    AtWorst,
    Beyond,
    Supposition,
    is_infinite,
    is_very_negative,
)

_NEVER, _MAYBE, _SURELY = range(3)
_OWN_WAY = "the loop combines its tiles in a way of its own, which must give the same for any split"


class Merging:
    def __init__(self, reading: Reading, loop: Loop, updates: Mapping[Atom, Symbol]) -> None:
        """`updates` maps what each variable holds at a trip's start to what it holds at the end."""
        self._reading, self._loop, self._updates = reading, loop, updates
        self._position = reading.position(loop.counter).atoms[0]
        self._extremes = [old for old in updates if self._is_extreme(old)]
        self._rises = [_unguarded(updates[old].poly) - Poly.of(old) for old in self._extremes]

    def check(self) -> None:
        self._check_empty_tiles()
        sums = [old for old in self._updates if old not in self._extremes and self._is_used(old)]
        for old in sums:
            self._check_sum(old, self._updates[old])
        # What a guard puts in the place of -inf cancels out of a softmax, but not out of a plain maximum.
        fills = (fill for old in self._extremes for fill in _fills(self._updates[old].poly))
        if not sums and not all(map(is_very_negative, fills)):
            self._reading.doubt("no tile may be wholly masked, since a constant then enters the loop's maximum")

    def _hows(self, *atoms: Atom) -> set[str]:
        """Returns the kinds of partial results, over this loop's tile, that the atoms hold."""
        return {one.how for atom in atoms for one in atom.partials if one.over is self._loop.counter}

    def _is_used(self, old: Atom) -> bool:
        """A variable that each trip sets before it uses it carries nothing."""
        written = (poly for write in self._reading.writes for poly in (write.address.poly, write.value.poly))
        return any(old in poly.origins for poly in (*written, *(new.poly for new in self._updates.values())))

    def _is_extreme(self, old: Atom) -> bool:
        atom = _unguarded(self._updates[old].poly).atom
        if atom is None or atom.name not in ("min", "max") or Poly.of(old) not in atom.operands:
            return False
        others = (operand for operand in atom.operands if operand != Poly.of(old))
        return all(is_reduction(operand, self._loop.counter, atom.name) for operand in others)

    def _is_rescaling(self, factor: Poly) -> bool:
        """Tells whether it is exp(old maximum - new maximum), in any base."""
        atom = _unguarded(factor).atom
        if atom is None or "exp" not in str(atom.name):
            return False
        power = _unguarded(atom.operands[0])
        return any(power == power.coefficient(new) * rise for rise in self._rises for new in rise.atoms)

    def _check_sum(self, old: Atom, new: Symbol) -> None:
        """Checks `new = factor * old + added`. The factor must be 1 or a rescaling, and `added` a tile's sum."""
        factor = new.poly.coefficient(old)
        added = new.poly - factor * Poly.of(old)
        is_lanewise, is_rescaled = self._loop.counter in new.indexes, self._is_rescaling(factor)
        is_scaled_too = not is_rescaled and any(self._is_rescaling(Poly.of(atom)) for atom in factor.atoms)
        is_scaled_too = is_scaled_too and len([atom for atom in factor.atoms if self._hows(atom)]) == 1
        if factor.terms and factor != ONE and (is_scaled_too or not self._hows(*factor.atoms)) and not is_lanewise:
            self._reading.object_to("decides how often the loop scales its result")
        # Only a term that knows the result so far, as in Welford's variance, can make up for a function of a tile.
        held = self._hows(*added.atoms)
        is_bent = held & {"bent", "min", "max"} or has_product(added, self._loop.counter)
        if is_bent and factor == ONE and "running" not in held:
            self._reading.object_to("decides what is reduced together before a function is applied", "harm")
        for term in added.terms:
            hows = [found for atom in term if (found := self._hows(atom))]
            if is_lanewise and not hows and any(self._position in atom.origins for atom in term) and factor == ONE:
                continue
            if not hows and not is_lanewise:
                self._reading.object_to("decides how often the loop adds a value")
            is_sum = hows == [{"sum", "running"} if is_rescaled else {"sum"}] and not is_lanewise
            if not is_sum or not (is_rescaled or factor == ONE):
                self._reading.doubt(_OWN_WAY)
        if is_rescaled and self._rate(added) != self._rate(factor):
            self._reading.doubt("what a tile adds must shrink with the running maximum just as the sum so far does")

    def _rate(self, value: Poly) -> Poly | None:
        """Returns r if the value is exp(r * new maximum) times something that does not know the maximum."""
        rates = set()
        for term in _unguarded(value).terms:
            found = [self._rate_of(atom) for atom in term]
            rates.add(None if None in found else sum(filter(None, found), ZERO))
        return rates.pop() if len(rates) == 1 else None

    def _rate_of(self, atom: Atom) -> Poly | None:
        if "running" not in self._hows(atom):
            return ZERO
        if "exp" in str(atom.name):
            power, base = _unguarded(atom.operands[0]), self._reading.named("constant", "2" in atom.name)
            news = [one for one in power.atoms if "running" in self._hows(one) and one not in self._extremes]
            is_new = len(news) == 1 and any(news[0] in rise.atoms for rise in self._rises)
            return power.coefficient(news[0]) * base if is_new else None
        if atom.name == "multiply":
            return self._rate(atom.operands[0] * atom.operands[1])
        parts = {"where": slice(1, 3), "truediv": slice(1), "sum": slice(1), "reshape": slice(1)}.get(atom.name)
        passed = [operand for operand in atom.operands[parts or slice(0)] if operand != ZERO]
        others = (one for operand in atom.operands if operand not in passed for one in operand.atoms)
        rates = set(map(self._rate, passed))
        return rates.pop() if len(rates) == 1 and "running" not in self._hows(*others) else None

    def _check_empty_tiles(self) -> None:
        """Without a guard, a softmax takes -inf from -inf in a row of a tile that is all masked."""
        reading = self._reading
        starts = {old: _starts_empty(old.operands[0]) for old in self._extremes}
        empty = {old: -INFINITY for old, start in starts.items() if start}
        for given, risk in self._ways_to_mask():
            if self._gives_nan(Supposition(given)):
                # Under a causal mask, that happens in each block whose rows outnumber the tile.
                if any(reading.new < rows <= reading.old for rows in self._rows_in(next(iter(given)))):
                    reading.object_to("is then below the rows of a block, whose masked tiles give NaN", "value")
                reading.doubt("no row of any tile may be wholly masked, since that gives NaN in the softmax")
            elif not risk or not self._gives_nan(AtWorst(given | empty)):
                continue
            elif risk == _SURELY and _SURELY in starts.values() and self._gives_nan(Supposition(given | empty)):
                reading.object_to("decides whether a row's first tile is wholly masked, which gives NaN", "harm")
            else:
                reading.doubt("no row's first tile may be wholly masked, since that gives NaN in the softmax")

    def _rows_in(self, mask: Atom) -> Iterator[Fraction]:
        """Yields the length of each range that the mask compares with the position."""
        tests = (atom.operands[0] for atom in mask.origins if atom.name in ("lt", "le") and atom.operands)
        compared = (atom for test in tests if self._position in test.atoms for atom in test.atoms)
        return (atom.operands[0].offset for atom in compared if atom.name == "arange")

    def _gives_nan(self, supposition: Supposition) -> bool:
        return any(supposition.value(new.poly) == NAN for new in self._updates.values())

    def _ways_to_mask(self) -> Iterator[tuple[dict[Atom, Poly], int]]:
        """Yields what makes scores -inf, and whether it can hide a smaller first tile where it spares a larger one."""
        maxima = {atom for old in self._extremes for atom in self._updates[old].poly.origins}
        for atom in sorted(maxima, key=lambda one: one.serial):
            if atom.kind != "data" or self._position not in atom.origins:
                continue
            if atom.name in ("where", "load") and any(map(is_infinite, atom.operands[1:])):
                mask, keeps = atom.operands[atom.name == "load"], is_infinite(atom.operands[2])
                if self._position in mask.origins and not self._hows(*mask.atoms):
                    given = {mask.atom: ZERO if keeps else ONE} if mask.atom else {atom: atom.operands[1 + keeps]}
                    yield given, self._hides_start(mask, keeps=keeps)
            elif atom.name in ("where", "load") and (fill := atom.operands[2].atom) and fill.kind == "argument":
                mask = atom.operands[atom.name == "load"]  # the host may pass -inf as the fill
                if mask.atom and self._position in mask.origins:
                    yield {mask.atom: ZERO, fill: -INFINITY}, min(_MAYBE, self._hides_start(mask, keeps=True))
            elif atom.name == "max" and not atom.operands[1:] and list(self._summands(atom.operands[0]))[1:]:
                for term, weight in atom.operands[0].terms.items():  # a loaded bias may hold -inf
                    if not all(map(_has_sum, self._summands(Poly({term: weight})))):
                        yield {next(filter(self._is_loaded, term)): -INFINITY if weight > 0 else INFINITY}, _MAYBE

    def _is_loaded(self, atom: Atom) -> bool:
        return any(one.name == "load" and self._position in one.operands[0].origins for one in atom.origins)

    def _summands(self, scores: Poly) -> Iterator[Term]:
        """Yields the terms of the scores that come from memory, through masks and functions of them."""
        for term in scores.terms:
            loaded = tuple(filter(self._is_loaded, term))
            name = loaded[0].name if loaded else None
            if loaded[1:] or name in ("load", "sum", "summed"):
                yield loaded
            elif loaded and name not in ("lt", "le", "eq", "ne"):
                passed = loaded[0].operands[1:] if name == "where" else loaded[0].operands
                yield from (found for operand in passed for found in self._summands(operand))

    def _hides_start(self, mask: Poly, *, keeps: bool) -> int:
        """A mask that keeps all positions up to some bound hides a first tile only if it hides every tile."""
        atom, position = mask.atom, self._position
        if position not in mask.origins:
            return _NEVER
        name, operands = (atom.name, atom.operands) if atom else (None, ())
        if name in ("invert", "not_") or (name == "where" and operands[1:] == (ONE, ZERO)):
            return self._hides_start(operands[0], keeps=keeps == (name == "where"))
        if name in ("and", "or_"):
            risks = [self._hides_start(operand, keeps=keeps) for operand in operands]
            return max(risks) if (name == "and") == keeps or min(risks) else min(max(risks), _MAYBE)
        slope = _slope(operands[0], position) * (1 if keeps else -1) if name in ("lt", "le") else 0
        if slope > 0:
            return _NEVER
        if not slope:
            return _SURELY if any(one.name == "load" and position in one.origins for one in mask.origins) else _MAYBE
        start = self._loop.start * (TILE_SIZE if self._loop.step == ONE else ONE)
        if Beyond(position, start, 1).value(mask) == (ONE if keeps else ZERO):
            return _NEVER
        rows = (one for one in operands[0].atoms if one is not position and one.name == "arange")
        return _SURELY if any(rows) else _MAYBE


def _has_sum(term: Term) -> bool:
    return any(one.name == "sum" for atom in term for one in atom.origins)


def _slope(poly: Poly, position: Atom) -> int:
    """Returns 1 if the value only rises with the position, -1 if it only falls, and otherwise 0."""
    slopes = set()
    for term, weight in poly.terms.items():
        if term == (position,):
            slopes.add(1 if weight > 0 else -1)
        elif any(position in atom.origins for atom in term):
            is_quotient = not term[1:] and term[0].name == "floordiv" and position not in term[0].operands[1].origins
            slopes.add(_slope(term[0].operands[0] * Poly.of(weight), position) if is_quotient else 0)
    return slopes.pop() if len(slopes) == 1 else 0


def _starts_empty(start: Poly) -> int:
    """Tells whether a maximum starts from -inf. One that a branch or an earlier loop may have left alone may do."""
    atom = start.atom
    if is_infinite(start):
        return _SURELY
    if atom and atom.name in ("looped", "carried"):
        carried = atom.operands[1].atoms[0] if atom.name == "looped" else atom
        return min(_MAYBE, _starts_empty(carried.operands[0]))
    if atom and (atom.name == "where" or atom.kind == "either"):
        return min(_MAYBE, max(map(_starts_empty, atom.operands[-2:])))
    return _MAYBE if any(one.name == "load" for one in start.origins) else _NEVER


def _guarded(atom: Atom) -> Poly | None:
    """Returns the value that the atom stands for, if it only keeps -inf away from it."""
    if atom.name == "where":
        return guarded_by(*atom.operands)
    floored = [operand for operand in atom.operands if not is_very_negative(operand)]
    return floored[0] if atom.name == "max" and len(atom.operands) == 2 and len(floored) == 1 else None


def _unguarded(poly: Poly) -> Poly:
    return poly.replaced({atom: _unguarded(value) for atom in poly.atoms if (value := _guarded(atom)) is not None})


def _fills(maximum: Poly) -> Iterator[Poly]:
    """Yields the constants that guards put into a running maximum."""
    for atom in (atom for atom in maximum.atoms if atom.partials and atom.name in ("where", "max")):
        if atom.name == "where":
            yield from (operand for operand in atom.operands[1:] if not operand.partials)
        yield from (fill for operand in atom.operands for fill in _fills(operand))

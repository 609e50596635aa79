"""Reads a loop: which variables step along with it, and whether the others combine its tiles as if they were one."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from shmemdoctor.languages.triton.tiles.algebra import ONE, TILE, TILE_SIZE, Atom, Partial, Poly, opaque
from shmemdoctor.languages.triton.tiles.merging import Merging
from shmemdoctor.languages.triton.tiles.reading import Loop, Reading, Symbol, tuple_like

Variables = dict[str, Any]
Slot = tuple[Any, ...]
"""A slot is a variable's name, followed by the path to one value inside it if it holds a tuple."""


class LoopReader:
    """Reads the body three times: to find the steps, to find the shapes of what is carried, and for good."""

    def __init__(
        self,
        reading: Reading,
        loop: Loop,
        before: Variables,
        assigned: Collection[str],
        body: Callable[[Variables], Variables],
    ) -> None:
        self._reading, self._loop, self._before, self._body = reading, loop, before, body
        self._first = {
            slot: reading.lift(value)
            for name in assigned
            if name in before
            for slot, value in _slots((name,), before[name])
        }
        self._steps: dict[Slot, Symbol] = {}

    def read(self) -> Variables:
        """Returns the variables as they are after the loop."""
        reading, loop = self._reading, self._loop
        reading.keep(reading.loops, loop)
        reading.counters.append(loop.counter)
        with reading.trial():
            self._find_steps()
            carried = self._carried({})
            shapes = self._run(carried)
        carried = self._carried(shapes)
        last = self._run(carried)
        reading.counters.pop()
        reading.place = loop.place
        last = {slot: reading.settled(last[slot]) for slot in carried}
        updates = {carried[slot].poly.atoms[0]: last[slot] for slot in carried}
        loop.updates = {old: new.poly for old, new in updates.items() if old in new.poly.origins}
        if loop.counter in reading.tried_indexes and not reading.is_trial:
            Merging(reading, loop, updates).check()
        ends = {slot: self._after(last[slot], carried[slot]) for slot in carried}
        return _filled(self._before, {**ends, **self._stepped(loop.end, is_end=True)})

    def _run(self, carried: dict[Slot, Symbol]) -> dict[Slot, Symbol]:
        after = self._body(_filled(self._before, {**self._stepped(variable_of(self._loop)), **carried}))
        found = dict(pair for name in {slot[0] for slot in self._first} for pair in _slots((name,), after[name]))
        return {slot: self._reading.lift(found[slot]) for slot in self._first}

    def _find_steps(self) -> None:
        """Finds the variables to which every trip adds the same, as to a pointer that advances."""
        self._first = {slot: value for slot, value in self._first.items() if "block_shape" not in slot}
        born = Atom("data").serial
        marks = {slot: Symbol(opaque(), value.axes) for slot, value in self._first.items()}
        for slot, last in self._run(marks).items():
            step = last.poly - marks[slot].poly
            is_new = (atom.kind == "data" and atom.serial > born for atom in step.leaves)
            if not any(is_new) and self._loop.counter not in step.origins:
                self._steps[slot] = Symbol(step, last.axes)

    def _stepped(self, reached: Poly, *, is_end: bool = False) -> dict[Slot, Symbol]:
        """Returns what the stepping variables hold once the loop's own variable has reached a value."""
        reading, loop, values = self._reading, self._loop, {}
        distance = reached - loop.start
        is_exact = not is_end or all(distance.is_multiple(loop.step, tile) for tile in (reading.old, reading.new))
        for slot, step in self._steps.items():
            rate = step.poly.divided_by(loop.step) if is_exact else None
            trips = reading.named("cdiv", None, distance, loop.step)
            moved = step.poly * trips if rate is None else rate * distance
            values[slot] = Symbol(self._first[slot].poly + moved, self._first[slot].axes or step.axes)
        return values

    def _carried(self, last: dict[Slot, Symbol]) -> dict[Slot, Symbol]:
        """Returns what stands, at the start of a trip, for each variable that does not simply step."""
        carried, counter = {}, self._loop.counter
        for slot in (slot for slot in self._first if slot not in self._steps):
            with self._reading.trial():
                later = self._reading.settled(last.get(slot, self._first[slot]))
            first = self._reading.settled(self._first[slot])
            partials = {one for one in first.poly.partials | later.poly.partials if one.over is not counter}
            if counter in later.indexes or any(one.over is counter for one in later.poly.partials):
                partials.add(Partial(counter, "running"))
            poly = opaque("carried", first.poly, later.poly, partials=partials)
            carried[slot] = Symbol(poly, self._reading.broadcast(first.axes, later.axes))
        return carried

    def _counts_trips(self, last: Symbol, old: Atom) -> bool:
        """Tells whether a trip changes the variable even where a mask on the tile's positions leaves nothing to do."""
        if self._loop.counter in self._reading.tried_indexes:  # `Merging` has judged it
            return False
        if old not in last.poly.origins:
            return self._loop.counter in last.poly.origins
        changes = (term for term, weight in last.poly.terms.items() if term != (old,) or weight != 1)
        factors = ([atom for atom in term if atom is not old] for term in changes)
        return not all(any(one.kind == "position" for atom in term for one in atom.origins) for term in factors)

    def _after(self, last: Symbol, carried: Symbol) -> Symbol:
        """Returns what a carried variable holds after the loop, from its values at a trip's end and start."""
        counter = self._loop.counter
        old, hows = carried.poly.atoms[0], {one.how for one in last.poly.partials if one.over is counter}
        is_last_tiles = old not in last.poly.origins and (bool(hows - {"running"}) or counter in last.indexes)
        if is_last_tiles or (TILE in (self._loop.end - self._loop.start).leaves and self._counts_trips(last, old)):
            return self._reading.tile_dependent(last.axes)
        partials = {one for one in last.poly.partials | carried.poly.partials if one.over is not counter}
        if counter in last.indexes:
            partials.add(Partial(counter, "lanes"))
        starts_at_zero = all(term[:1] and term[0].name == "summed" for term in old.operands[0].terms)
        name = "summed" if last.poly.coefficient(old) == ONE and starts_at_zero else "looped"
        axes = self._reading.broadcast(last.axes, carried.axes)
        return Symbol(opaque(name, last.poly, carried.poly, partials=partials), axes)


def variable_of(loop: Loop) -> Poly:
    """A loop that steps by the tile counts in positions, which are its counter times the tile."""
    return Poly.of(loop.counter) * (loop.step if loop.step == TILE_SIZE else ONE)


def _slots(path: Slot, value: Any) -> Iterator[tuple[Slot, Any]]:
    if isinstance(value, (tuple, list)):
        for key, item in zip(getattr(value, "_fields", range(len(value))), value, strict=True):
            yield from _slots((*path, key), item)
    elif isinstance(value, (Symbol, int, float)):
        yield path, value


def _filled(variables: Variables, values: dict[Slot, Symbol]) -> Variables:
    def fill(path: Slot, value: Any) -> Any:
        if not isinstance(value, (tuple, list)):
            return values.get(path, value)
        keys = getattr(value, "_fields", range(len(value)))
        return tuple_like(value, [fill((*path, key), item) for key, item in zip(keys, value, strict=True)])

    return {name: fill((name,), value) for name, value in variables.items()}

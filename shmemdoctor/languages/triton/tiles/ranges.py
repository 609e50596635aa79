"""Judges, once a kernel has been read, whether its loops, branches and writes cover the same range for either tile."""

import itertools
from collections.abc import Iterator

from shmemdoctor.languages.triton.tiles.algebra import COMPOUNDS, ONE, TILE, TILE_SIZE, ZERO, Atom, Poly
from shmemdoctor.languages.triton.tiles.memory import pointers_in
from shmemdoctor.languages.triton.tiles.reading import Condition, Loop, Reading, SourceLine, Write, is_reduction
from shmemdoctor.languages.triton.tiles.supposing import Beyond, cases_of

_MOST_TILES_OF_SLACK = 2  # a bound may be rounded by a tile or two; more than that is a size counted in tiles
HAS_A_TABLE = "is the size that a table of indexes was made for"
_DECIDES_TRIPS = "decides how many times a loop runs"
_TRIPS_DO_NOT_FOLLOW = "has a loop whose number of trips does not follow it"
_FILLS_PADDING = "decides how far past the end a store writes, since that store has no mask of its own"


class Ranges:
    """Checks a finished reading, and adds its objections and doubts to it.

    Most checks are of units. A bound counts either positions, as `n` does, or tiles, as `cdiv(n, TILE)` does. A loop
    over tiles must have bounds in the unit of its step, and any other loop must have them in positions.
    """

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self.spread = {loop.counter: loop for loop in reading.loops if _is_spread(loop)}
        """These loops share tiles out among the programs, so they count as part of the grid."""
        self._counted = {loop.counter for loop in reading.loops} - self.spread.keys()
        self.gridded = [index for index in reading.indexes if index not in self._counted]
        self.multiples: list[Poly] = []
        """Each of these sizes must be a multiple of the old tile, or a smaller tile would reach further."""

    def check(self) -> None:
        reading = self._reading
        for index, place in reading.indexes.items():
            is_loaded = any(leaf.kind == "data" for leaf in index.leaves)
            if is_loaded and TILE in index.leaves:
                reading.object_to("an index that is computed from the tile and from data", "unknown", place)
            elif is_loaded:
                reading.object_to(HAS_A_TABLE, "chunk", place)
            elif index.kind != "counter" and index.sources & self._counted:
                reading.object_to("an index that is computed from a loop's counter", "unknown", place)
        for loop in reading.loops:
            self._check_loop(loop)
        for comparison in reading.comparisons:
            if comparison.is_scalar:
                self._check_branch(comparison)
        for atom, place in reading.coordinates.items():
            if atom in reading.indexes or atom.sources & self._plain_indexes or self._counts_programs(atom):
                what = "a loop's counter" if atom.sources & self._counted else "the program's id"
                reading.object_to(f"scales {what}, which is also used by itself", "chunk", place)
            elif TILE in atom.leaves and atom.sources & self._counted:
                reading.object_to("decides how far a variable has stepped", place=place)
        for write in reading.writes:
            self._check_write(write)
        for index in self.gridded:
            self._check_counted_tiles(index)

    @property
    def _plain_indexes(self) -> set[Atom]:
        return {index for index in self._reading.indexes if index.kind in ("program", "counter")}

    def _counts_programs(self, atom: Atom) -> bool:
        return atom.kind == "programs" and any(
            source.kind == "program" and source.name == atom.name for index in self.gridded for source in index.sources
        )

    def _depends_on_tile(self, poly: Poly) -> bool:
        parts = set(_parts(poly))
        return TILE in parts or bool(parts & self._reading.indexes.keys()) or any(map(self._counts_programs, parts))

    def _use(self, poly: Poly, place: SourceLine) -> None:
        """Notes the coordinates in a bound or a condition, apart from the indexes of tiles."""
        for atom in poly.atoms:
            if atom.kind in COMPOUNDS and atom not in self._reading.indexes and not _is_coordinate(atom):
                for operand in atom.operands:
                    self._use(operand, place)
            elif atom.sources and atom not in self._reading.indexes:
                self._reading.coordinates.setdefault(atom, place)

    def _power(self, poly: Poly) -> int | None:
        """Returns how a bound scales with the tile: 0 for a position, -1 for a number of tiles, None for a mixture."""
        slack = poly.coefficient(TILE).offset
        terms = [term for term in poly.terms if term not in ((), (TILE,))]
        if not terms:
            return 1 if slack and poly.offset <= 0 else 0
        powers = [[self._power_of(atom) for atom in term] for term in terms]
        totals = {None if None in term else sum(filter(None, term)) for term in powers}
        total = totals.pop() if len(totals) == 1 else None
        is_rounded = abs(slack if total == 0 else poly.offset) <= _MOST_TILES_OF_SLACK and (total == 0 or not slack)
        return total if is_rounded else None

    def _power_of(self, atom: Atom) -> int | None:
        if atom is TILE:
            return 1
        if atom in self._reading.indexes or self._counts_programs(atom):
            return -1
        if atom.kind not in COMPOUNDS or _is_coordinate(atom):
            return 0
        powers = [self._power(operand) for operand in atom.operands if operand != ZERO]
        if atom.kind in ("floordiv", "cdiv") and len(powers) == 2:
            return None if powers[0] is None or powers[1] is None else powers[0] - powers[1]
        return powers[0] if len(set(powers)) == 1 else None

    def _check_loop(self, loop: Loop) -> None:
        reading, is_index = self._reading, loop.counter in self._reading.indexes
        if loop.counter in self.spread:
            counts_tiles = any(loop.counter in one.sources for one in self.gridded)
            if self._depends_on_tile(loop.end) and not counts_tiles:
                reading.object_to(_DECIDES_TRIPS, place=loop.place)
            elif counts_tiles and not self._depends_on_tile(loop.end):
                reading.object_to("has a loop whose number of trips the host works out", "chunk", loop.place)
            return
        if is_index and getattr(loop.end.atom, "name", None) == "while":
            reading.object_to("a `while` loop over tiles that does not simply count", "unknown", loop.place)
            return
        for bound in (loop.start, loop.end, loop.step):
            self._use(bound, loop.place)
        if not is_index and self._depends_on_tile(loop.step):
            reading.object_to("is the step of a loop whose trips are no tiles", place=loop.place)
        if is_index and loop.step not in (ONE, TILE_SIZE):
            reading.object_to("a loop that does not take the tiles one after another", "unknown", loop.place)
        unit = -1 if is_index and loop.step == ONE else 0
        bounds = [bound for bound in (loop.start, loop.end) if bound != ZERO and (unit or self._depends_on_tile(bound))]
        is_fixed_count = is_index and self._power(loop.end - loop.start) == unit + 1
        if any(self._power(bound) != unit for bound in bounds) or is_fixed_count:
            if not is_fixed_count and None in map(self._power, bounds):
                reading.object_to("a bound that mixes tiles with positions", "unknown", loop.place)
            else:
                reading.object_to(_TRIPS_DO_NOT_FOLLOW if is_index else _DECIDES_TRIPS, place=loop.place)
            return
        self._check_ends(loop)
        if is_index:
            self._check_last_tile(loop)

    def _check_counted_tiles(self, index: Atom) -> None:
        """Where the kernel counts the grid's tiles itself, a smaller last one ends sooner. Nothing may lie there."""
        reading, position = self._reading, self._reading.position(index).atoms[0]
        ends = (loop.end for counter, loop in self.spread.items() if counter in index.sources)
        counts = (atom for atom in index.origins.union(*(end.origins for end in ends)) if atom.kind == "cdiv")
        sizes = [count.operands[0] for count in counts if count.operands[1] == TILE_SIZE and is_size(count.operands[0])]
        ragged = [size for size in sizes if not size.is_multiple(TILE_SIZE, reading.old)]
        for write in (one for one in reading.writes if position in one.address.poly.origins | one.value.poly.origins):
            has_own_length = any(one is index and not is_size(size) for one, size in write.limits)
            if not sizes or has_own_length or any(Beyond(position, size, 1).is_masked(write) for size in sizes):
                continue
            if any({position, *size.leaves} <= mask.origins for size in ragged for mask in reading.masks):
                reading.doubt("what the grid's last tile holds past the end must count for nothing", write.place)
            else:
                self.multiples += sizes

    def _check_last_tile(self, loop: Loop) -> None:
        """The last tile may reach past the loop's end, and a larger one further. A mask must hide that part."""
        reading, count = self._reading, _count_of(loop)
        rounded = count.operands[0] if count and count.kind == "cdiv" else None
        if loop.step == ONE and rounded is None:
            return
        if self._depends_on_tile(loop.end) and any(one is not loop and _meets(loop, one) for one in reading.loops):
            return
        end, start = rounded or loop.end, ZERO if loop.step == ONE else loop.start
        position = reading.position(loop.counter).atoms[0]
        masks = [one.difference.origins for one in reading.comparisons if position in one.difference.origins]
        for bound in (bound for bound in cases_of(end, ("min", "either")) if bound != ZERO):
            sizes = {leaf for leaf in bound.leaves if leaf is not TILE}
            is_whole = (bound - start).is_multiple(TILE_SIZE, reading.old)
            if is_whole or Beyond(position, bound, 1).is_idle(loop, reading):
                continue
            if any(not sizes or sizes & mask for mask in masks):  # so the author expects a ragged end
                self._check_unmasked(loop.counter, [one for one in reading.writes if loop.counter in one.counters])
                reading.doubt("what a loop's last tile holds past the end must count for nothing", loop.place)
            elif is_size(bound - start):
                self.multiples.append(bound - start)
            elif bound.is_multiple(TILE_SIZE, reading.new) and not bound.is_multiple(TILE_SIZE, reading.old):
                reading.object_to("decides how far a loop reads past its end", "value", loop.place)
            else:
                reading.doubt(f"the length must be a multiple of {reading.old}, as no mask ends the loop", loop.place)

    def _check_unmasked(self, index: Atom, writes: list[Write]) -> None:
        """Objects to a store that fills its whole tile, unless another store may cover the rest of that tensor."""
        reading = self._reading
        targets = [set(pointers_in(write.target, reading)) for write in writes]
        for write, target in zip(writes, targets, strict=True):
            if write.operation == "store" and self._is_unmasked(write, index) and targets.count(target) == 1:
                reading.object_to(_FILLS_PADDING, "harm", write.place)

    def _is_unmasked(self, write: Write, index: Atom) -> bool:
        position = self._reading.position(index).atom
        return position in write.target.origins and position not in write.mask.origins

    def _check_ends(self, loop: Loop) -> None:
        """An end that moves with the tile must be the start of the next loop, or be made up for by a mask."""
        reading, loops = self._reading, self._reading.loops
        following = next((other for other in loops if other is not loop and _meets(loop, other)), None)
        if following:
            was, stays = ((following.start - loop.start).is_multiple(loop.step, n) for n in (reading.old, reading.new))
            if was and not stays:
                reading.object_to(f"must stay a multiple of {loop.step.at(reading.new).offset}", "value", loop.place)
        ends = {} if any(other is not loop and _meets(other, loop) for other in loops) else {-1: loop.start}
        if not following and not self._is_whole_range(loop):
            ends[1] = loop.end
        moving = {outward: end for outward, end in ends.items() if self._depends_on_tile(end)}
        # A mask can hide what a loop does too much, but cannot make up for what it leaves out.
        if any(_leaves_out(end, outward, loop.step == ONE) for outward, end in moving.items()):
            reading.object_to("decides how much a loop leaves out", place=loop.place)
        if following and self._depends_on_tile(following.start):
            reading.doubt("work moves between two loops, which must treat it alike", loop.place)
        if all([self._is_made_up_for(loop, outward) for outward in moving]):  # noqa: C419
            return
        reading.doubt("a loop's bounds move, and the masks must hide all that lies beyond them", loop.place)
        indexes = (atom for end in moving.values() for atom in _parts(end) if atom in reading.indexes)
        wanted = {reading.position(index).atom for index in indexes}
        counters = {other.counter for other in loops if other is loop or _meets(loop, other) or _meets(other, loop)}
        masks = {mask for mask in reading.masks if mask.origins & counters and wanted <= mask.origins}
        masked_ends = len(masks)
        if any(atom.name == "abs" for mask in masks for atom in mask.atoms):  # it bounds a distance on both sides
            masked_ends += 1
        if masked_ends < len(moving):
            reading.object_to("decides where a loop starts or ends, and no mask makes up for that", place=loop.place)

    def _is_made_up_for(self, loop: Loop, outward: int) -> bool:
        """Tells whether the trips beyond a loop's end (1) or before its start (-1) are idle, wherever that moves."""
        reading, is_index = self._reading, loop.counter in self._reading.indexes
        variable = reading.position(loop.counter).atoms[0] if is_index else loop.counter
        scale = TILE_SIZE if is_index and loop.step == ONE else ONE
        cases = cases_of(loop.end, ("min", "either")) if outward == 1 else cases_of(loop.start, ("max", "either"))
        for case in filter(self._depends_on_tile, cases):
            limit = case * scale if outward == 1 else case * scale - (ONE if is_index else loop.step)
            beyond = Beyond(variable, limit, outward, trusts_end=False)
            if not beyond.is_idle(loop, reading):
                if beyond.has_exception:
                    text = "decides where a loop starts or ends, and an `|` in its mask admits more than that"
                    reading.object_to(text, "harm", loop.place)
                return False
        # A start that moves by less than a step also moves the edges of the loop's own tiles.
        return outward == 1 or is_index or all(case.is_multiple(loop.step, reading.new) for case in cases)

    def _is_whole_range(self, loop: Loop) -> bool:
        """Tells whether the loop ends at a size that is only rounded to tiles."""
        count = _count_of(loop)
        if count is None or self._depends_on_tile(count.operands[0]):
            return False
        if count.kind == "floordiv":
            self.multiples.append(count.operands[0])
        return True

    def _check_branch(self, condition: Condition) -> None:
        reading, difference, place = self._reading, condition.difference, condition.place
        self._use(difference, place)
        if not self._depends_on_tile(difference):
            return
        indexes = [atom for atom in _parts(difference) if atom in reading.indexes]
        power = self._power(difference)
        if power is None and indexes:
            reading.object_to("a branch that mixes tiles with positions", "unknown", place)
        elif power not in (0, -1) or not indexes:
            reading.object_to("decides a branch", place=place)
        elif (limit := self._limit_in(condition, indexes[0])) is not None:
            beyond = Beyond(reading.position(indexes[0]).atoms[0], limit, 1)
            if all(map(beyond.is_masked, reading.writes)):
                return
            self._check_unmasked(indexes[0], reading.writes)
        # Skipping the tiles beyond a size is right only if a mask leaves out the rest of the tile that holds it.
        sizes = {leaf for leaf in difference.leaves if leaf.kind in ("argument", "data")}
        masks = (mask.origins for mask in reading.masks)
        if sizes and not any(sizes & mask and any(reading.position(i).atom in mask for i in indexes) for mask in masks):
            reading.object_to("decides which tiles are skipped, and no mask makes up for that", place=place)
        reading.doubt("other tiles take a branch, which must not matter to the result", place)

    def _limit_in(self, condition: Condition, index: Atom) -> Poly | None:
        """Returns the size, if a condition only asks whether a program's tile starts below it."""
        difference = condition.difference
        if condition.operator not in ("lt", "le") or index not in self.gridded:
            return None
        for sign, start in itertools.product((1, -1), (Poly.of(index) * TILE_SIZE, Poly.of(index))):
            # `start < limit` may also be written as `start <= limit - 1`, or be negated as `limit <= start`.
            limit = start - difference * Poly.of(sign) + Poly.of(int((condition.operator == "le") == (sign == 1)))
            count = limit.atom
            is_count = count and count.kind == "cdiv" and count.operands[1] == TILE_SIZE
            size = limit if TILE in start.atoms else count.operands[0] if count and is_count else None
            # A loop's counter is no size: such a branch looks for the diagonal, and skips no program.
            if size is not None and not self._depends_on_tile(size) and self._counted.isdisjoint(_parts(size)):
                return size
        return None

    def _check_write(self, write: Write) -> None:
        """A write must hold no partial result, and must go to another place for each tile that makes it."""
        reading, partials = self._reading, write.value.poly.partials
        around = {*self.gridded, *(counter for counter in write.counters if counter in reading.indexes)}
        combines = write.operation.removeprefix("atomic_").replace("add", "sum")
        spanned = write.address.indexes | write.value.indexes
        if write.address.poly.partials or any(one.how != combines or one.over in spanned for one in partials):
            reading.object_to("decides what is reduced together, and that partial result is stored", place=write.place)
        elif combines == "sum":
            self._check_added(write)
        elif not all(is_reduction(write.value.poly, one.over, combines) for one in partials):
            reading.doubt("the atomic must combine the tiles' results to the same for any split", write.place)
        if not spanned <= around:
            reading.object_to("is the width of a result that a loop adds up lane by lane", place=write.place)
        if around - spanned - {one.over for one in partials} and write.operation in ("atomic_add", "atomic_xor"):
            reading.object_to("decides how often a value is added", place=write.place)
        for index in (index for index in self.gridded if self._is_unmasked(write, index)):
            if any(is_size(mask - reading.position(index)) for mask in reading.masks):  # the last tile may be ragged
                reading.doubt(
                    "a store has no mask, so the grid must still cover any padding that it fills", write.place
                )

    def _check_added(self, write: Write) -> None:
        """Each term that an atomic adds must be a tile's sum, or else it is added once for each tile."""
        value = write.value.poly
        for over in {partial.over for partial in value.partials}:
            terms = (Poly({term: weight}) for term, weight in value.terms.items())
            for term in (term for term in terms if not is_reduction(term, over)):
                is_chosen = over in term.origins or any(atom.kind == "either" for atom in term.origins)
                if is_chosen and not term.partials:
                    self._reading.doubt(
                        "an atomic adds a value that is no tile's sum, which only one tile may do", write.place
                    )
                else:
                    self._reading.object_to("decides how often a value is added", place=write.place)


def _count_of(loop: Loop) -> Atom | None:
    """Returns the quotient, if the loop ends after as many tiles as some value divided by the tile."""
    count = (loop.end if loop.step == ONE else loop.end.divided_by(TILE_SIZE) or ZERO).atom
    return count if count and count.kind in ("cdiv", "floordiv") and count.operands[1] == TILE_SIZE else None


def _is_spread(loop: Loop) -> bool:
    """Tells whether the loop is a persistent one, which starts at the program's id and skips the others' tiles."""
    start = loop.start.atom
    return start is not None and start.kind == "program" and loop.step != ONE and TILE not in loop.step.leaves


def _is_coordinate(atom: Atom) -> bool:
    """Tells whether it splits a flat index, as `pid // cdiv(N, TILE)` does."""
    if atom.kind not in ("floordiv", "mod") or not any(part.sources for part in atom.operands[0].atoms):
        return False
    return not any(map(_is_in_positions, atom.operands))


def _is_in_positions(poly: Poly) -> bool:
    choices = (atom for atom in poly.atoms if atom.kind in ("min", "max", "either", "group"))
    return TILE in poly.atoms or any(_is_in_positions(operand) for atom in choices for operand in atom.operands)


def _leaves_out(bound: Poly, outward: int, counts_tiles: bool) -> bool:
    """Tells whether the bound is drawn in by some tiles. `outward` is 1 for a loop's end, and -1 for its start."""
    if outward * (bound.offset if counts_tiles else bound.coefficient(TILE).offset) < 0:
        return True
    for atom in (atom for atom in bound.atoms if atom.kind in COMPOUNDS and atom.kind not in ("mod", "group")):
        is_division = atom.kind in ("floordiv", "cdiv")
        parts = atom.operands[:1] if is_division else atom.operands
        if any(_leaves_out(part, outward, counts_tiles and not is_division) for part in parts if TILE in part.leaves):
            return True
    return False


def is_size(poly: Poly) -> bool:
    """Tells whether the launch's scalar arguments are enough to compute it."""
    return all(atom.kind == "argument" or (atom.kind in COMPOUNDS and atom.kind != "either") for atom in poly.origins)


def _parts(poly: Poly) -> Iterator[Atom]:
    """Yields the atoms, and those inside compounds. A coordinate is taken whole."""
    for atom in poly.atoms:
        yield atom
        if atom.kind in COMPOUNDS and not _is_coordinate(atom):
            yield from (part for operand in atom.operands for part in _parts(operand))


def _meets(first: Loop, second: Loop) -> bool:
    """Tells whether the second loop starts where the first one ends."""
    end = first.end.atom
    ends = [first.end, *(end.operands if end and end.kind == "min" else ())]
    start = second.start.atom
    starts = [second.start, *(start.operands if start and start.kind == "max" else ())]
    return any(one != ZERO and one in ends for one in starts)

"""Judges, once a kernel has been read, whether its loops, branches and writes cover the same range for either tile."""

from collections.abc import Iterator

from shmemdoctor.languages.triton.tiles.algebra import COMPOUNDS, ONE, TILE, TILE_SIZE, ZERO, Atom, Poly
from shmemdoctor.languages.triton.tiles.reading import Loop, Reading, SourceLine, Write

_MOST_TILES_OF_SLACK = 2  # a bound may be rounded by a tile or two; more than that is a size counted in tiles
_DECIDES_TRIPS = "decides how many times a loop runs"
_TRIPS_DO_NOT_FOLLOW = "has a loop whose number of trips does not follow it"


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
            if any(leaf.kind == "data" for leaf in index.leaves):
                reading.object_to("is the size that a table of indexes was made for", "chunk", place)
            elif index.kind != "counter" and index.sources & self._counted:
                reading.object_to("an index that is computed from a loop's counter", "unknown", place)
        for loop in reading.loops:
            self._check_loop(loop)
        for comparison in reading.comparisons:
            if comparison.is_scalar:
                self._check_branch(comparison.difference, comparison.place)
        for atom, place in reading.coordinates.items():
            if atom in reading.indexes or atom.sources & self._plain_indexes or self._counts_programs(atom):
                what = "a loop's counter" if atom.sources & self._counted else "the program's id"
                reading.object_to(f"scales {what}, which is also used by itself", "chunk", place)
            elif TILE in atom.leaves and atom.sources & self._counted:
                reading.object_to("decides how far a variable has stepped", place=place)
        for write in reading.writes:
            self._check_write(write)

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
            reading.object_to(_TRIPS_DO_NOT_FOLLOW if is_index else _DECIDES_TRIPS, place=loop.place)
            return
        self._check_ends(loop)
        if is_index:
            self._check_last_tile(loop)

    def _check_last_tile(self, loop: Loop) -> None:
        """The last tile may reach past the loop's end, and a larger one further. A mask must hide that part."""
        reading, count = self._reading, loop.end.atom
        if loop.step == ONE and not (count and count.kind == "cdiv" and count.operands[1] == TILE_SIZE):
            return
        if any(other is not loop and _meets(loop, other) for other in reading.loops):
            return
        end, start = (count.operands[0], ZERO) if count and loop.step == ONE else (loop.end, loop.start)
        position = reading.position(loop.counter).atom
        masks = [one.difference.origins for one in reading.comparisons if position in one.difference.origins]
        for bound in (bound for bound in _alternatives(end) if bound != ZERO):
            sizes = {leaf for leaf in bound.leaves if leaf is not TILE}
            if (bound - start).is_multiple(TILE_SIZE, reading.old) or any(not sizes or sizes & mask for mask in masks):
                continue
            if is_size(bound - start):
                self.multiples.append(bound - start)
            elif bound.is_multiple(TILE_SIZE, reading.new) and not bound.is_multiple(TILE_SIZE, reading.old):
                reading.object_to("decides how far a loop reads past its end", "value", loop.place)
            else:
                reading.doubt("no mask cuts the loop's last tile short", loop.place)

    def _check_ends(self, loop: Loop) -> None:
        """An end that moves with the tile must be the start of the next loop, or be made up for by a mask."""
        reading, loops = self._reading, self._reading.loops
        following = next((other for other in loops if other is not loop and _meets(loop, other)), None)
        if following:
            was, stays = ((following.start - loop.start).is_multiple(loop.step, n) for n in (reading.old, reading.new))
            if was and not stays:
                reading.object_to(f"must stay a multiple of {loop.step.at(reading.new).offset}", "value", loop.place)
        ends = [] if any(other is not loop and _meets(other, loop) for other in loops) else [loop.start]
        if not following and not self._is_whole_range(loop):
            ends.append(loop.end)
        moving = [end for end in ends if self._depends_on_tile(end)]
        # A mask can hide what a loop does too much, but cannot make up for what it leaves out.
        if any(_leaves_out(end, 1 if end is loop.end else -1, loop.step == ONE) for end in moving):
            reading.object_to("decides how much a loop leaves out", place=loop.place)
        if moving or (following and self._depends_on_tile(following.start)):
            reading.doubt("a loop's bounds are derived from the tile", loop.place)
        wanted = {reading.position(atom).atom for end in moving for atom in _parts(end) if atom in reading.indexes}
        counters = {other.counter for other in loops if other is loop or _meets(loop, other) or _meets(other, loop)}
        masks = {mask for mask in reading.masks if mask.origins & counters and wanted <= mask.origins}
        masked_ends = len(masks)
        if any(atom.name == "abs" for mask in masks for atom in mask.atoms):  # it bounds a distance on both sides
            masked_ends += 1
        if masked_ends < len(moving):
            reading.object_to("decides where a loop starts or ends, and no mask makes up for that", place=loop.place)

    def _is_whole_range(self, loop: Loop) -> bool:
        """Tells whether the loop ends at a size that is only rounded to tiles."""
        count = (loop.end if loop.step == ONE else loop.end.divided_by(TILE_SIZE) or ZERO).atom
        if count is None or count.kind not in ("cdiv", "floordiv") or count.operands[1] != TILE_SIZE:
            return False
        if self._depends_on_tile(count.operands[0]):
            return False
        if count.kind == "floordiv":
            self.multiples.append(count.operands[0])
        return True

    def _check_branch(self, difference: Poly, place: SourceLine) -> None:
        reading = self._reading
        self._use(difference, place)
        if not self._depends_on_tile(difference):
            return
        indexes = [atom for atom in _parts(difference) if atom in reading.indexes]
        power = self._power(difference)
        if power not in (0, -1) or not indexes:
            reading.object_to("decides a branch", place=place)
        # Skipping the tiles beyond a size is right only if a mask leaves out the rest of the tile that holds it.
        sizes = {leaf for leaf in difference.leaves if leaf.kind in ("argument", "data")}
        masks = (mask.origins for mask in reading.masks)
        if sizes and not any(sizes & mask and any(reading.position(i).atom in mask for i in indexes) for mask in masks):
            reading.object_to("decides which tiles are skipped, and no mask makes up for that", place=place)
        reading.doubt("a branch depends on the tile's edge", place)

    def _check_write(self, write: Write) -> None:
        """A write must hold no partial result, and must go to another place for each tile that makes it."""
        reading, partials = self._reading, write.value.poly.partials
        around = {*self.gridded, *(counter for counter in write.counters if counter in reading.indexes)}
        combines = write.operation.removeprefix("atomic_").replace("add", "sum")
        if write.address.poly.partials or any(one.how != combines for one in partials):
            reading.object_to("decides what is reduced together, and that partial result is stored", place=write.place)
        elif partials:
            reading.doubt("an atomic combines the tiles' results", write.place)
        spanned = write.address.indexes | write.value.indexes
        if not spanned <= around:
            reading.object_to("is the width of a result that a loop adds up lane by lane", place=write.place)
        if around - spanned - {one.over for one in partials}:
            if write.operation in ("atomic_add", "atomic_xor"):
                reading.object_to("decides how often a value is added", place=write.place)
            reading.doubt("every tile writes the same place", write.place)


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


def _alternatives(poly: Poly) -> list[Poly]:
    atom = poly.atom
    if atom is None or atom.kind not in ("min", "max", "either"):
        return [poly]
    return [one for operand in atom.operands for one in _alternatives(operand)]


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

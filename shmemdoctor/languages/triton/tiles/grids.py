"""Works out the grid that covers, with a smaller tile, exactly what the author's grid covers with theirs."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shmemdoctor.languages.triton.tiles.algebra import TILE, TILE_SIZE, Atom, Poly
from shmemdoctor.languages.triton.tiles.ranges import Ranges, is_size
from shmemdoctor.languages.triton.tiles.reading import NotUnderstoodError, Reading
from shmemdoctor.model.device import GRID_LIMITS

Grid = tuple[int, ...]
_MOST_PROGRAMS, _MOST_REMEMBERED = 1 << 23, 4096
_FUNCTIONS: dict[str, Any] = {
    "floordiv": np.floor_divide,
    "cdiv": lambda whole, divisor: -np.floor_divide(-whole, divisor),
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "group": lambda value: value,
}


class GridError(Exception):
    """No grid does the same work with the smaller tile."""


class Cover:
    """Knows how a kernel's programs map to tiles.

    An axis of the grid is *direct* if its id is the index of a tile, and then only grows with the tiles' number. An
    index is *flat* if it is computed, as `pid % cdiv(N, TILE)` is. Then sizes are tried for the axes that it comes
    from, until the list of every program's tile is the old list, cut finer.
    """

    def __init__(self, reading: Reading, ranges: Ranges) -> None:
        self._old, self._new, self._factor = reading.old, reading.new, reading.old // reading.new
        self._multiples = ranges.multiples
        self._direct = {index.name: _extents(index, reading) for index in ranges.gridded if index.kind == "program"}
        self._flat = [index for index in ranges.gridded if index.kind != "program"]
        # The program ids, persistent loops and axes from which a flat index, or another use of the tile, is computed.
        tiled = [*self._flat, *(atom for atom in reading.coordinates if TILE in atom.leaves)]
        self._sources = {source for atom in tiled for source in atom.sources}
        self._loops = [loop for counter, loop in ranges.spread.items() if counter in self._sources]
        self._sources |= {atom for loop in self._loops for atom in loop.start.atoms}
        self._axes = sorted({source.name for source in self._sources if source.kind != "counter"})
        self._coordinates = list(dict.fromkeys(part for atom in reading.coordinates for part in self._evaluable(atom)))
        # The sizes that are cut into tiles. Their old and new numbers of tiles suggest the sizes of the axes.
        self._sizes = [size for index in self._flat for size in _extents(index, reading)]
        roots = [*map(Poly.of, tiled), *(loop.end for loop in self._loops)]
        counts = (part for root in roots for part in root.origins if part.kind in ("cdiv", "floordiv"))
        self._sizes += [one.operands[0] for one in counts if one.operands[1] == TILE_SIZE and is_size(one.operands[0])]
        # All of that must follow from a launch's grid and its scalar arguments.
        used = [*map(Poly.of, (*self._flat, *self._coordinates)), *self._sizes, *self._multiples]
        used += [bound for loop in self._loops for bound in (loop.end, loop.step)]
        used += [size for sizes in self._direct.values() for size in sizes]
        leaves = {leaf for poly in used for leaf in poly.leaves}
        has_unknowns = any(leaf.kind in ("data", "constant", "counter") for leaf in leaves - ranges.spread.keys())
        if has_unknowns or self._direct.keys() & self._axes or not all(map(is_size, self._multiples)):
            raise NotUnderstoodError("how the programs and loops map to tiles")
        self._names = sorted(leaf.name for leaf in leaves if leaf.kind == "argument")
        self._remembered: dict[object, Grid] = {}

    @property
    def is_persistent(self) -> bool:
        return bool(self._loops)

    @property
    def axes(self) -> list[int]:
        """Returns the axes of the grid that count these tiles."""
        return sorted({*self._direct, *self._axes})

    def grid(self, old: Grid, arguments: Mapping[str, Any]) -> Grid:
        key = old, *map(arguments.get, self._names)
        if key not in self._remembered:
            if len(self._remembered) == _MOST_REMEMBERED:
                self._remembered.clear()
            self._remembered[key] = self._grid(old, arguments)
        return self._remembered[key]

    def programs(self, program: Grid, old: Grid, arguments: Mapping[str, Any]) -> list[Grid] | None:
        """Returns the new programs that do the work of one old program, or None where tiles are shared out anew."""
        if self._loops:
            return None
        new, factor = self.grid(old, arguments), self._factor
        places: list[Any] = [[at] for at in program]
        for axis in self._direct:
            places[axis] = range(program[axis] * factor, min((program[axis] + 1) * factor, new[axis]))
        if not self._axes:
            return list(itertools.product(*places))
        before, after = self._tiles(old, self._old, arguments), self._tiles(new, self._new, arguments)
        own = before[np.ravel_multi_index([program[a] for a in self._axes], [old[a] for a in self._axes])]
        matching = np.flatnonzero((self._coarse(after) == own).all(axis=1))
        flats = zip(*np.unravel_index(matching, [new[axis] for axis in self._axes]), strict=True)
        changes = [dict(zip(self._axes, map(int, flat), strict=True)) for flat in flats]
        return [
            tuple(one.get(a, at) for a, at in enumerate(rest)) for one in changes for rest in itertools.product(*places)
        ]

    def _grid(self, old: Grid, arguments: Mapping[str, Any]) -> Grid:
        if any(_number(size, arguments) % self._old for size in self._multiples):
            raise GridError(f"a loop without a mask covers a size that is no multiple of {self._old}")
        grid = list(old)
        for axis, sizes in self._direct.items():
            needed = (max(1, -(-_number(size, arguments) // self._new)) for size in sizes)
            grid[axis] = min([old[axis] * self._factor, *needed])
        new = self._flat_grid(old, tuple(grid), arguments) if self._axes and all(old) else tuple(grid)
        for axis, limit in enumerate(GRID_LIMITS):
            if new[axis] > limit:
                raise GridError(f"axis {axis} of the grid would need {new[axis]} programs, and may have {limit}")
        return new

    def _flat_grid(self, old: Grid, grid: Grid, arguments: Mapping[str, Any]) -> Grid:
        """Tries the sizes that an axis could plausibly take, and checks each by listing every program's tile."""
        sizes = [_number(size, arguments) for size in self._sizes]
        counts = [(-(-size // self._old), -(-size // self._new)) for size in sizes if size > 0]
        ratios = [*counts, *((a * c, b * d) for (a, b), (c, d) in itertools.combinations_with_replacement(counts, 2))]
        ratios += [(1, 1), (1, self._factor), (1, self._factor**2)]
        steps = [_number(loop.step, arguments) for loop in self._loops if is_size(loop.step)]
        options = [[*steps, *sorted({old[a] // x * y for x, y in ratios if old[a] % x == 0})] for a in self._axes]
        before = self._tiles(old, self._old, arguments)
        for chosen in itertools.product(*options):
            new = tuple(dict(zip(self._axes, chosen, strict=True)).get(axis, size) for axis, size in enumerate(grid))
            if self._covers(before, self._tiles(new, self._new, arguments), counts):
                return new
        raise GridError("no grid was found whose programs cover the same tiles")

    def _covers(self, before: Any, after: Any, counts: list[tuple[int, int]]) -> bool:
        """Tells whether each old tile is cut into new ones, each done once. Only a masked tail may be left out."""
        pieces = np.ones(len(before), np.int64)
        for column in range(len(self._flat)):
            old_count, new_count = (int(tiles[:, column].max(initial=-1)) + 1 for tiles in (before, after))
            if new_count != old_count * self._factor and (old_count, new_count) not in counts:
                return False
            pieces *= np.minimum(self._factor, new_count - before[:, column] * self._factor)
        if len(after) != pieces.sum() or len(after) * _distinct(before) != len(before) * _distinct(after):
            return False
        wanted, found = np.repeat(before, pieces, axis=0), self._coarse(after)
        return bool(np.array_equal(wanted[np.lexsort(wanted.T)], found[np.lexsort(found.T)]))

    def _coarse(self, tiles: Any) -> Any:
        """Replaces the index of each new tile by that of the old tile that holds it."""
        return tiles // np.array([self._factor] * len(self._flat) + [1] * (tiles.shape[1] - len(self._flat)))

    def _tiles(self, grid: Grid, tile: int, arguments: Mapping[str, Any]) -> Any:
        """Returns a row for each piece of work, with the indexes of its tiles and then its other coordinates."""
        shape = [grid[axis] for axis in self._axes]
        if math.prod(shape) > _MOST_PROGRAMS:
            raise GridError("the grid is too large to check")
        ids = dict(zip(self._axes, np.indices(shape).reshape(len(shape), -1), strict=True))
        known: dict[Atom, Any] = {TILE: tile, **{s: ids[s.name] for s in self._sources if s.kind == "program"}}
        for loop in self._loops:
            start, end, step = (_evaluate(one, known, arguments, grid) for one in (loop.start, loop.end, loop.step))
            trips = np.maximum(0, -(-(end - start) // step))
            known = {atom: np.repeat(value, trips) if np.ndim(value) else value for atom, value in known.items()}
            within = np.arange(trips.sum()) - np.repeat(np.cumsum(trips) - trips, trips)
            known[loop.counter] = np.repeat(start, trips) + within * step
        columns = [_evaluate(Poly.of(atom), known, arguments, grid) for atom in (*self._flat, *self._coordinates)]
        return np.stack(np.broadcast_arrays(*columns), axis=1)

    def _evaluable(self, atom: Atom) -> Iterator[Atom]:
        """Yields the coordinate, or its parts if it also depends on something that is unknown or does not change."""
        if atom.sources & self._sources:
            is_mixed = atom.sources - self._sources or any(leaf.kind in ("data", "constant") for leaf in atom.leaves)
            is_mixed = is_mixed or any(part.kind == "either" for part in atom.origins)
            if is_mixed and all(part.sources or TILE not in part.leaves for one in atom.operands for part in one.atoms):
                yield from (found for one in atom.operands for part in one.atoms for found in self._evaluable(part))
            else:
                yield atom


def _extents(index: Atom, reading: Reading) -> list[Poly]:
    """Returns the sizes beyond which every write is masked, so that no program is needed there."""
    masked = [{size for one, size in write.limits if one is index and is_size(size)} for write in reading.writes]
    return list(set.intersection(*masked)) if masked else []


def _distinct(rows: Any) -> int:
    return len(np.unique(rows, axis=0))


def _number(poly: Poly, arguments: Mapping[str, Any]) -> int:
    return int(_evaluate(poly, {}, arguments, ()))


def _evaluate(poly: Poly, known: Mapping[Atom, Any], arguments: Mapping[str, Any], grid: Grid) -> Any:
    def value_of(atom: Atom) -> Any:
        if atom in known:
            return known[atom]
        if atom.kind == "programs":
            return grid[atom.name]
        if atom.kind == "argument" and isinstance(arguments[atom.name], int):
            return arguments[atom.name]
        if atom.kind not in _FUNCTIONS:
            raise GridError("the programs' tiles depend on more than the launch's sizes")
        with np.errstate(all="ignore"):
            return _FUNCTIONS[atom.kind](*(_evaluate(one, known, arguments, grid) for one in atom.operands))

    terms = poly.terms.items()
    return sum(math.prod(map(value_of, term)) * weight.numerator // weight.denominator for term, weight in terms)

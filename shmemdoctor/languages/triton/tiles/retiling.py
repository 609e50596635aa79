"""Says whether changing some constexprs of a launch keeps its result, why, and which grid the new launch needs."""

import inspect
import itertools
import os
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shmemdoctor.languages.triton.kernel_source import describe_value, roles_of
from shmemdoctor.languages.triton.launcher_shims import Call, bound_arguments, constexpr_names, grid_of
from shmemdoctor.languages.triton.tiles import surroundings
from shmemdoctor.languages.triton.tiles.algebra import TILE_SIZE, opaque
from shmemdoctor.languages.triton.tiles.grids import Cover, Grid, GridError
from shmemdoctor.languages.triton.tiles.memory import Overlap, check_memory, overlaps_of
from shmemdoctor.languages.triton.tiles.operations import BlockPointer
from shmemdoctor.languages.triton.tiles.ranges import HAS_A_TABLE, Ranges
from shmemdoctor.languages.triton.tiles.reading import (
    NotUnderstoodError,
    Objection,
    Reading,
    SourceLine,
    Symbol,
    tuple_like,
)
from shmemdoctor.languages.triton.tiles.walker import Walker, unwrapped
from shmemdoctor.model import Safety

_STRONGEST_FIRST = ("chunk", "meaning", "extent", "stride", "harm", "value", "unknown")
_MOST_ORDERS = 6
_USUAL_WARPS = 4
_steps: dict[object, "TileChange"] = {}


@dataclass(frozen=True)
class TileChange:
    """Describes the change of one constexpr, with all the others held still."""

    name: str
    objection: Objection | None = None
    doubts: dict[SourceLine, str] = field(default_factory=dict)
    cover: Cover | None = None
    axes: tuple[int, ...] = ()
    """These axes of the grid count the tiles."""
    loops: tuple[SourceLine, ...] = ()
    """These loops run over the tiles."""
    all_objections: tuple[Objection, ...] = ()


@dataclass(frozen=True)
class Retiling:
    steps: tuple[TileChange, ...]
    outside: tuple[TileChange, ...] = ()
    """These hold what counts on a knob other than as a tile in the kernel, such as the host's code."""

    @classmethod
    def of(cls, call_with: Callable[[dict[str, int]], Call], changes: Mapping[str, int]) -> "Retiling":
        """Judges the changes one after another. `call_with` gives the call to the JIT function with some of them made.

        Where one tile must stay a multiple of another, only some orders pass, so a few are tried.
        """
        tries, written = [], call_with({})
        given = (name for name in changes if name in (*written.layer.arg_names, *written.named))
        # What the change sets itself follows nothing.
        followers = {name: surroundings.followers_of(written, name, changes[name]) - {*changes} for name in given}
        for order in itertools.islice(itertools.permutations(changes), _MOST_ORDERS):
            stages = [_described(call_with({name: changes[name] for name in order[:n]})) for n in range(len(order) + 1)]
            written = call_with({})  # again, since a config's hook changes the descriptors
            overlaps = overlaps_of(roles_of(written.layer), written.named)
            found = (
                _step(written.layer, _Change(name, *pair, followers.get(name, frozenset()), overlaps))
                for name, pair in zip(order, itertools.pairwise(stages), strict=True)
            )
            steps = tuple(step for step in found if step)
            retiling = cls(steps, tuple(_outside(written, name, changes[name], steps) for name in order))
            tries.append(retiling)
            if not retiling.objections or any(one.kind != "value" for _, one in retiling.objections):
                return retiling
        return tries[0]

    @property
    def objections(self) -> list[tuple[str, Objection]]:
        return [(step.name, step.objection) for step in (*self.steps, *self.outside) if step.objection]

    @property
    def is_beyond_mending(self) -> bool:
        """Tells whether an objection would remain, whichever numbers the host changed along with the tile."""
        found = (one for step in (*self.steps, *self.outside) for one in (step.objection, *step.all_objections) if one)
        return any(one.kind == "harm" or one.text == HAS_A_TABLE for one in found)

    @property
    def doubts(self) -> set[str]:
        """Returns the lines at which the code leaves a doubt, in a form that can be stored."""
        return {f"{step.name} {place.label}" for step in (*self.steps, *self.outside) for place in step.doubts}

    @property
    def axes(self) -> list[int]:
        return sorted({axis for step in self.steps for axis in step.axes})

    def grid(self, grid: Grid, arguments: Mapping[str, Any]) -> Grid:
        """Turns the author's grid into the one for the new tiles, or raises GridError."""
        for step in self.steps:
            grid = step.cover.grid(grid, arguments) if step.cover else grid
        return grid

    def programs(self, program: Grid, grid: Grid, arguments: Mapping[str, Any]) -> list[Grid] | None:
        """Returns the new programs that do the work of one of the author's, or None if that is not known."""
        programs = [program]
        for cover in (step.cover for step in self.steps):
            parts = [cover and cover.programs(one, grid, arguments) for one in programs]
            if cover is None or None in parts:
                return None
            programs, grid = [one for part in parts for one in part or ()], cover.grid(grid, arguments)
        return programs


@dataclass(frozen=True)
class _Runtime:
    """Stands for an argument whose value the compiler does not know. A tensor descriptor has a block shape."""

    block_shape: tuple[int, ...] = ()
    is_tensor: bool = False


class _Change(NamedTuple):
    """Holds all that a reading depends on, but for the source."""

    name: str
    before: dict[str, Any]
    after: dict[str, Any]
    followers: frozenset[str]
    overlaps: tuple[Overlap, ...]


def _described(call: Call) -> dict[str, Any]:
    """Returns the arguments as the compiler sees them. The depth of a pipeline cannot affect a result."""

    def outline(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple_like(value, map(outline, value))
        if value is None or type(value).__name__ == "constexpr" or isinstance(value, str) or callable(value):
            return unwrapped(value)
        return _Runtime(tuple(getattr(value, "block_shape", ())), hasattr(value, "data_ptr"))

    function, depths = call.layer, roles_of(call.layer).depths
    constexprs = set(constexpr_names(function))
    bound = {name: 1 if name in depths else value for name, value in bound_arguments(call).items()}
    return {name: unwrapped(value) if name in constexprs else outline(value) for name, value in bound.items()}


def _step(function: Any, change: _Change) -> TileChange | None:
    """Judges one change. Returns None if the kernel is given the same as before, so only its schedule changes."""
    before, after = describe_value(change.before), describe_value(change.after)
    if before == after and not change.followers:
        return None
    key = id(function.fn), function.src, change.name, before, after, change.followers, change.overlaps
    if key not in _steps:
        _steps[key] = _read(function, change)
    return _steps[key]


def _outside(written: Call, name: str, value: int, steps: Sequence[TileChange]) -> TileChange:
    reading = Reading(1, 1)
    if name == "num_warps":
        surroundings.check_warps(reading, written, written.keywords.get(name, _USUAL_WARPS))
    for step in (step for step in steps if step.name == name):
        surroundings.check_best_config(reading, written, name, value)
        if step.loops:
            surroundings.check_recomputations(reading, written.layer, name, step.loops)
    return TileChange(name, next(iter(reading.objections), None), reading.doubts)


def _read(function: Any, change: _Change) -> TileChange:
    code, (name, before, after, *_) = function.fn.__code__, change
    reading = Reading(
        before.get(name) or 1, after.get(name) or 1, SourceLine(code.co_filename, code.co_firstlineno, "")
    )
    start, cover = reading.place, None
    try:
        given = {
            other: _symbolic(reading, other, value, after[other]) for other, value in before.items() if other != name
        }
        if name in before:
            given[name] = Symbol(TILE_SIZE)
        bound = inspect.BoundArguments(inspect.signature(function.fn), OrderedDict(given))
        Walker(reading, function).call(bound.args, bound.kwargs)
        ranges = Ranges(reading)
        ranges.check()
        check_memory(reading, ranges.gridded, change.overlaps)
        _check_followers(reading, {other: given[other] for other in sorted(change.followers)}, start)
        cover = Cover(reading, ranges)
        if reading.old % reading.new and (reading.indexes or cover.axes):
            reading.object_to(f"can only be changed to a divisor of {reading.old}", "value", start)
    except NotUnderstoodError as error:
        reading.objections.append(Objection("unknown", str(error), reading.place))
    except Exception as error:  # code that the compiler would skip or refuse, or a use that no rule foresaw
        reading.objections.append(Objection("unknown", f"this code ({type(error).__name__})", reading.place))
    axes = {source.name for index in reading.indexes for source in index.sources if source.kind == "program"}
    counting = tuple(cover.axes if cover else axes)
    loops = tuple(dict.fromkeys(loop.place for loop in reading.loops if loop.counter in reading.indexes))
    objection = _chief_objection(reading)
    cover = None if objection else cover
    return TileChange(name, objection, reading.doubts, cover, counting, loops, tuple(reading.objections))


def _check_followers(reading: Reading, followers: Mapping[str, Any], start: SourceLine) -> None:
    """Judges the arguments that a heuristic derives from the tile, and that were read as if they stood still."""
    accesses = [(load.address, load.place) for load in reading.loads] + [(w.target, w.place) for w in reading.writes]
    for name, value in followers.items():
        atom = value.poly.atom if isinstance(value, Symbol) else None
        if place := next((place for address, place in accesses if atom in address.atoms), None):
            reading.object_to(f"reaches an address through {name}, which a heuristic derives from it", "harm", place)
        elif isinstance(value, bool):
            reading.doubt(
                f"both values of {name} must give the same, as it follows the tile", start._replace(label=name)
            )
        elif atom is None or atom.kind == "argument":
            reading.object_to(f"how {name} follows it", "unknown", start)


def _chief_objection(reading: Reading) -> Objection | None:
    chief = min(reading.objections, key=lambda one: _STRONGEST_FIRST.index(one.kind), default=None)
    extent = next((one for one in reading.objections if one.kind == "extent"), None)
    if extent and not reading.indexes:
        return Objection("extent", "must cover a whole row, since neither the grid nor a loop follows it", extent.place)
    # Only a range with a size of its own can be cut into other chunks. Otherwise the constant may be a model's width.
    is_bounded = any([atom.kind for atom in mask.atoms].count("position") == 1 for mask in reading.masks)
    return chief._replace(kind="meaning") if chief and chief.kind == "chunk" and not is_bounded else chief


def _symbolic(reading: Reading, name: str, before: Any, after: Any) -> Any:
    """Returns what the walker is given for an argument other than the tile, from its old and its new value."""
    if isinstance(before, _Runtime) and before.block_shape:
        pairs = zip(before.block_shape, after.block_shape, strict=True)
        block_shape = [
            Symbol(TILE_SIZE) if pair == (reading.old, reading.new) else _symbolic(reading, name, *pair)
            for pair in pairs
        ]
        base, *sizes = (Symbol(opaque()) for _ in range(1 + 2 * len(block_shape)))
        reading.pointers[base.poly.atoms[0]] = name.partition(".")[0]
        return BlockPointer(base, sizes[::2], sizes[1::2], [0] * len(block_shape), block_shape)
    if isinstance(before, _Runtime):
        argument = reading.named("argument", name) if name.isidentifier() else opaque()
        if before.is_tensor:
            reading.pointers[argument.atoms[0]] = name.partition(".")[0]
        return Symbol(argument)
    if isinstance(before, tuple):
        items = [_symbolic(reading, f"{name}.{n}", *pair) for n, pair in enumerate(zip(before, after, strict=True))]
        return tuple_like(before, items)
    if describe_value(before) == describe_value(after):
        return before
    if isinstance(before, bool):  # such as EVEN_K: both of its branches must hold
        text = f"both values of {name} must give the same, as it follows the tile"
        reading.doubt(text, reading.place._replace(label=name))
        return Symbol(opaque(name))
    raise NotUnderstoodError(f"how {name} follows it")


def facts_of(retiling: Retiling, original: Call) -> Safety:
    """Puts what the code says of a change into words. `original` is the author's call to the JIT function."""
    if not (retiling.steps or retiling.objections or retiling.doubts):
        return Safety("schedule_only")

    def line(place: SourceLine) -> str:
        is_own = place.file == original.layer.fn.__code__.co_filename
        return f"line {place.line}" + ("" if is_own else f" of {os.path.basename(place.file)}")

    findings = (*retiling.steps, *retiling.outside)
    objecting = [(step, step.objection) for step in findings if step.objection]
    if objecting:
        step, objection = min(objecting, key=lambda pair: (pair[1].kind == "unknown", pair[1].kind == "value"))
        if objection.kind == "unknown":
            what = f"{objection.text} on {line(objection.place)}"
            reason = f"{step.name} is not shown to be a tile, since {what} is not understood"
            return Safety("unknown", reason, tuple(step.name for step, _ in objecting))
        reason = f"{step.name} {objection.text}, {line(objection.place)}"
        if objection.kind == "value":
            return Safety("unsuitable", reason)
        return Safety("impure", reason, (step.name,), bool(step.axes), objection.kind == "chunk")
    try:
        if not original.keywords.get("warmup"):
            retiling.grid(grid_of(original), bound_arguments(original))
    except GridError as error:
        return Safety("unsuitable", str(error))

    def role(step: TileChange) -> str:
        parts = ["the grid"] if step.axes else []
        parts += [f"the loop on {line(place)}" for place in step.loops[:2]]
        cuts = " and ".join(parts)
        return f"{step.name} only cuts up {cuts}" if cuts else f"{step.name} does not reach the result"

    def has_twin(step: TileChange) -> bool:
        others = (other for other in retiling.steps if other is not step)
        is_mixed = any(one.cover is None or one.cover.is_persistent for one in retiling.steps)
        return any(is_mixed or (step.axes and other.axes) or (step.loops and other.loops) for other in others)

    doubted = [step for step in retiling.steps if step.doubts]
    alone = tuple(step.name for step in doubted if has_twin(step))
    watched: dict[str, dict[str, None]] = {}
    for step in findings:
        for place, text in step.doubts.items():
            watched.setdefault(text, {})[line(place)] = None
    names = " or ".join(dict.fromkeys(step.name for step in findings if step.doubts))
    listed = "; ".join(f"{text} ({', '.join(lines)})" for text, lines in watched.items())
    doubts = [f"with another {names}, {listed}"] if watched else []
    return Safety("doubtful" if doubts else "pure", "; ".join(doubts or map(role, retiling.steps)), alone)

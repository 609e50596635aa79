"""Tests an edit: runs a sample of programs with both settings on the CPU interpreter, and compares what they write.

The work is counted and not timed, so the answer does not depend on how busy the machine is.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shmemdoctor.languages.interface import InterpreterError, OutOfBoundsError
from shmemdoctor.languages.triton.interpreter import interpret
from shmemdoctor.languages.triton.kernel_source import describe_value
from shmemdoctor.languages.triton.launcher_shims import Call, bound_arguments, constexpr_names, grid_of
from shmemdoctor.languages.triton.tiles.grids import Grid, GridError
from shmemdoctor.languages.triton.tiles.retiling import Retiling
from shmemdoctor.model import Safety
from shmemdoctor.store.cache import FootprintCache
from shmemdoctor.system import debug
from shmemdoctor.system.digests import digest
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.arguments import bytes_of, map_tensors, on_plain_cpu
from shmemdoctor.tensors.lengthening import lengthened
from shmemdoctor.tensors.shadow import Data, Match, ShadowMemory, UncomputedError, Verdict, compare, differ_at_all

# A load or a store counts as one step, and as one more for each so many elements.
_STEPS, _ELEMENTS_PER_STEP = 12_000, 4096
_STEPS_IF_PURE = 3_000  # the code has decided, and the test is only a second opinion
_SMALL_GRID, _HASHED_BYTES = 64, 1 << 16
_INSTEAD_OF_ZERO = 0.25
_FIRST = (0, 0, 0)
_TOO_MUCH_WORK = "even one program is too much work for the CPU interpreter"
_SECOND_TRIES: dict[str, Data] = {"empty": "positive", "unclear": "positive", "integers": "jittered"}


class _Sample(NamedTuple):
    """Holds some of the author's programs, the new ones, and how the work of the two compares."""

    old: list[Grid]
    new: list[Grid]
    match: Match


class _OutOfStepsError(InterpreterError):
    pass


@dataclass
class _Budget:
    steps: int


class _Run:
    """Runs some programs of a call in a memory of their own, and counts what each one touches."""

    def __init__(
        self, call: Call, programs: Sequence[Grid], data: Data, budget: _Budget, shaken_after: float = math.inf
    ) -> None:
        """What is loaded after `shaken_after` loads gets other values, which shows whether it matters."""
        self.memory, self._budget, self._shaken_after = ShadowMemory(data), budget, shaken_after
        self.loads = self.elements = self.stored = 0
        self.accesses: list[int] = []
        self.writers: set[int] = set()
        constexprs = constexpr_names(call.layer)
        arguments: dict[str, Any] = {"grid": grid_of(call)}
        for name, value in bound_arguments(call).items():
            is_gate = type(value) is float and value == 0 and name not in constexprs  # it would hide what it scales
            view = functools.partial(self.memory.view, name)
            arguments[name] = _INSTEAD_OF_ZERO if is_gate else map_tensors(value, view)
        storages = [shadow.storage for shadow in self.memory.shadows]
        interpret(Call(call.layer, (), arguments), storages, math.inf, programs, self)

    @property
    def overwrites(self) -> bool:
        return self.stored > sum(len(shadow.written()) for shadow in self.memory.shadows)

    def program_starts(self) -> None:
        self.accesses.append(0)

    def accessed(self, addresses: Any, width: int, *, writes: bool) -> None:
        self._budget.steps -= 1 + addresses.size // _ELEMENTS_PER_STEP
        if self._budget.steps < 0:
            raise _OutOfStepsError(_TOO_MUCH_WORK)
        if addresses.size:
            try:
                self.memory.touch(addresses, width, writes=writes, shaken=self.loads >= self._shaken_after)
            except UncomputedError as error:
                raise InterpreterError(str(error)) from None
            self.accesses[-1] += 1
            self.elements += addresses.size
            if writes:
                self.stored += addresses.size
                self.writers.add(len(self.accesses))
            else:
                self.loads += 1


@dataclass(frozen=True)
class Experiment:
    """A test of an edit. `original` and `changed` are calls to the JIT function, each with its own grid."""

    original: Call
    changed: Call
    retiling: Retiling

    def conclude(self, cache: FootprintCache, kernels: str) -> Safety:
        """Runs the test, unless the cache has its result. `kernels` identifies the two kernels and the compiler."""
        with on_plain_cpu():
            key = digest(f"{kernels} {self._outline()}")
            result: Safety | None = cache.get(f"{key}-safety", Safety)
            if result is None:
                result = self._tested()
                cache.put(f"{key}-safety", result)
        return result

    def _tested(self) -> Safety:
        own_samples = self._samples()
        own = self._sampled(own_samples)
        if own.reason == _TOO_MUCH_WORK and self.retiling.objections:
            return self._sampled(self._guessed_samples())
        if own.reason == _TOO_MUCH_WORK:  # in a causal backward pass, the last programs have the least to do
            return self._sampled(own_samples[::-1]) if self.retiling.doubts else own
        longer = self._with_longer_inputs() if own.kind == "unknown" else None
        if longer is None:
            return own
        samples = longer._samples()
        result = longer._sampled(samples)
        debug.log("search", f"the test on longer inputs: {result.kind} {result.reason}")
        # The rows of a longer output overlap, and a grid that nobody understands has not grown with it.
        is_trusted = not self.retiling.objections and all(len(one.old) == 1 and one.match == "same" for one in samples)
        if result.is_refuted and is_trusted:
            return replace(result, reason=f"{result.reason} on longer inputs")
        return result if result.kind == "tested" else own

    def _sampled(self, samples: Sequence[_Sample]) -> Safety:
        is_decisive = self.retiling.doubts or self.retiling.objections
        budget, crossed = _Budget(_STEPS if is_decisive else _STEPS_IF_PURE), False
        reason = "no tested program has data beyond its first tile, so they would agree anyway"
        for sample in samples:
            try:
                verdict, crosses = self._compared(sample, budget, has_crossed=crossed)
            except InterpreterError as error:
                if crossed and isinstance(error, _OutOfStepsError):
                    break
                return Safety("unknown", str(error))
            if verdict.outcome in ("different", "integers"):
                return Safety("unsuitable", f"changes the result ({verdict.reason})")
            if verdict.outcome == "unclear":
                return Safety("unknown", verdict.reason)
            crossed |= crosses and verdict.outcome == "same"
            if crosses and verdict.outcome == "empty":
                reason = f"{verdict.reason}, which proves nothing"
        return Safety("tested") if crossed else Safety("unknown", reason)

    def _samples(self) -> list[_Sample]:
        old, new = grid_of(self.original), grid_of(self.changed)
        if not math.prod(old):
            return []
        chosen = _telling_programs(old)
        matched = [self.retiling.programs(program, old, bound_arguments(self.changed)) for program in chosen]
        if None not in matched:
            return [_Sample([one], others or [], "same") for one, others in zip(chosen, matched, strict=True)]
        if math.prod(new) > _SMALL_GRID and not self.retiling.objections:
            return [_Sample([_FIRST], [_FIRST], "overlap")]
        if math.prod(new) > _SMALL_GRID and new != old:
            return self._guessed_samples()
        before, after = (itertools.islice(itertools.product(*map(range, grid)), _STEPS + 1) for grid in (old, new))
        return [_Sample(list(before), list(after), "same")]

    def _guessed_samples(self) -> list[_Sample]:
        """Where the code does not say who does a program's work, it is sought at the same part of the new grid."""
        old, new = grid_of(self.original), grid_of(self.changed)

        def near(at: int, before: int, after: int) -> range:
            factor = 2 ** max(0, round(math.log2(after / before)))
            from_start, from_end = at * factor, after - (before - at) * factor
            return range(max(0, min(from_start, from_end)), min(after, max(from_start, from_end) + factor))

        # A grid that is only an upper bound ends in a program with nothing to do.
        programs = dict.fromkeys([_FIRST, *(tuple(max(0, size - back) for size in old) for back in (2, 1))])
        return [_Sample([one], list(itertools.product(*map(near, one, old, new))), "within") for one in programs]

    def _with_longer_inputs(self) -> "Experiment | None":
        """Returns the same test on inputs that give the first program more to do, if any are found."""
        own, changed = bound_arguments(self.original), bound_arguments(self.changed)
        constexprs, budget = constexpr_names(self.original.layer), _Budget(_STEPS)
        tiles = [own[name] for name in constexprs if type(own[name]) is int and own[name] != changed[name]]
        given = {name: value for name, value in own.items() if name not in constexprs}
        overwrites: list[bool] = []

        def work(arguments: dict[str, Any]) -> int:
            with contextlib.suppress(InterpreterError):
                run = _Run(_given(self.original, arguments), [_FIRST], "signed", budget)
                overwrites.append(run.overwrites)
                return run.elements if overwrites[-1] <= overwrites[0] else 0
            return 0

        # Whole tiles are added, since the host may have told the kernel that a length divides by one.
        longer = lengthened(given, 2 * max(tiles), work) if tiles else None
        if longer is None:
            return None
        original, edited = _given(self.original, longer), _given(self.changed, longer)
        if self.retiling.objections:
            return Experiment(original, edited, self.retiling)
        try:
            grid = self.retiling.grid(grid_of(original), bound_arguments(edited))
        except GridError:
            return None
        return Experiment(original, _given(edited, {"grid": grid}), self.retiling)

    def _compared(self, sample: _Sample, budget: _Budget, *, has_crossed: bool) -> tuple[Verdict, bool]:
        """Tries other data where the first says nothing, or where an integer may only have broken a tie otherwise."""
        old, new, match = sample

        def attempt(data: Data) -> tuple[Verdict, bool]:
            try:
                expected = _Run(self.original, old, data, budget)
            except OutOfBoundsError as error:
                raise InterpreterError(f"with the author's own setting it {error}") from None
            try:
                actual = _Run(self.changed, new, data, budget)
            except OutOfBoundsError as error:
                return Verdict("different", f"it {error}"), True
            verdict = compare(expected.memory, actual.memory, self.original.layer.src, match)
            is_one_program = len(old) == 1 and match == "same" and not self.retiling.objections
            crosses = self._crosses(expected, actual, is_one_program)
            doubts_a_loop = any(step.loops and step.doubts for step in self.retiling.steps)
            if crosses and is_one_program and doubts_a_loop and not has_crossed:
                crosses = self._later_tiles_matter(new, data, budget, expected.loads)
            return verdict, crosses

        first = attempt("signed")
        return attempt(_SECOND_TRIES[first[0].outcome]) if first[0].outcome in _SECOND_TRIES else first

    def _later_tiles_matter(self, programs: list[Grid], data: Data, budget: _Budget, loads: int) -> bool:
        """A mask may hide all that the added trips of a loop load. `loads` is how many the author's setting makes."""
        for program in reversed(programs):
            plain, shaken = (_Run(self.changed, [program], data, budget, after) for after in (math.inf, loads))
            if differ_at_all(plain.memory, shaken.memory):
                return True
        return False

    def _crosses(self, expected: _Run, actual: _Run, is_one_program: bool) -> bool:
        """Tells whether the data reached past the first of the smaller tiles, in the grid and in the loops."""
        if not is_one_program:
            return sum(actual.accesses) > sum(expected.accesses) or len(actual.writers) > len(expected.writers)
        in_grid = len(actual.writers) > 1 or not self.retiling.axes
        has_loops = any(step.loops for step in self.retiling.steps)
        return in_grid and (not has_loops or max(actual.accesses, default=0) > expected.accesses[0])

    def _outline(self) -> str:
        """Describes the arguments. Of their values, only indexes and lengths decide which work is done."""

        def outline(tensor: Any) -> object:
            storage = marks.storage_of(tensor)
            content = b"" if tensor.is_floating_point() else bytes_of(storage)[:_HASHED_BYTES].tobytes()
            layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), storage.nbytes()
            return f"{layout} {bool(marks.origins_of([storage]))} {digest(content)}"

        arguments = {name: map_tensors(value, outline) for name, value in bound_arguments(self.original).items()}
        return f"{describe_value(arguments)} {grid_of(self.original)} {grid_of(self.changed)}"


def _telling_programs(grid: Grid) -> list[Grid]:
    """Each axis takes a turn at its ragged edge, and a second program may be the first that has earlier tiles."""
    last = tuple(size - 1 for size in grid)
    edges = [tuple(at if axis == turn else 0 for axis, at in enumerate(last)) for turn in range(3) if last[turn]]
    inner = [tuple(min(1, at) for at in last), tuple(at // 2 for at in last)]
    return list(dict.fromkeys([_FIRST, *inner, *edges, last]))


def _given(call: Call, arguments: dict[str, Any]) -> Call:
    return Call(call.layer, (), {**call.named, **arguments})

"""Runs a launch on Triton's CPU interpreter, and so compares a candidate with its base config on a sample of programs.

Use a disposable process, as nothing here is undone. A comparison's work is counted and not timed, so its answer does
not depend on the grid's size or on how busy the machine is.
"""

import functools
import itertools
import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shmemdoctor.languages.interface import InterpreterError, OutOfBoundsError
from shmemdoctor.languages.triton.kernel_source import describe_value
from shmemdoctor.languages.triton.launcher_shims import Call, bound_arguments, constexpr_names, grid_of
from shmemdoctor.languages.triton.tiles.grids import Grid
from shmemdoctor.languages.triton.tiles.retiling import Retiling
from shmemdoctor.model import Safety
from shmemdoctor.store.cache import FootprintCache
from shmemdoctor.system.digests import digest
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.arguments import blank_like, bytes_of, map_tensors, on_plain_cpu, tensors_of
from shmemdoctor.tensors.shadow import Data, ShadowMemory, UncomputedError, Verdict, compare, differ_at_all

# A load or a store counts as one step, and as one more for each so many elements.
_STEPS, _ELEMENTS_PER_STEP = 12_000, 4096
_STEPS_IF_PURE = 3_000  # the code has decided, and the test is only a second opinion
_SMALL_GRID, _HASHED_BYTES = 64, 1 << 16
_INSTEAD_OF_ZERO = 0.25
_SECONDS_TO_REHEARSE = 1.0
_MAY_COME_OF_ZEROS = re.compile("AssertionError|ZeroDivisionError|ValueError|takes more than")
_SECOND_TRIES: dict[str, Data] = {"empty": "positive", "unclear": "positive", "integers": "jittered"}


def interpret(
    call: Call,
    storages: Sequence[Any],
    seconds: float,
    programs: Sequence[Grid] | None = None,
    observer: "_Run | None" = None,
) -> None:
    """Runs a call to a JIT function in place. It may touch only `storages`. An `observer` is told of each access."""
    try:
        from shmemdoctor.languages.triton import interpreter_patches
    except (ImportError, AttributeError) as error:
        raise InterpreterError("this Triton has no CPU interpreter") from error
    if not interpreter_patches.works():
        raise InterpreterError(f"this Triton's CPU interpreter does not work with NumPy {np.__version__}")
    if getattr(call.layer, "is_gluon", bool)():
        raise InterpreterError("the CPU interpreter does not run Gluon kernels")
    try:
        with on_plain_cpu(), np.errstate(all="ignore"):
            grid = grid_of(call)
            watch = interpreter_patches.Watch(grid, programs, storages, seconds, observer)
            interpreter_patches.run(call.layer, bound_arguments(call), watch)
    except Exception as error:
        cause: BaseException = error
        while not isinstance(cause, InterpreterError) and cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, InterpreterError):
            raise cause from None
        summary = " ".join(f"{type(cause).__name__}: {cause}".split())[:160]
        raise InterpreterError(f"the CPU interpreter stopped with {summary}") from error


def rehearsal(call: Call, grid: tuple[int, ...]) -> Callable[[], float]:
    """Returns what times the call's first program, on zeros."""
    layer = call.layer
    arguments = {name: map_tensors(value, blank_like) for name, value in bound_arguments(call).items()}
    # A made-up float would report its uses.
    arguments |= {name: float.__float__(value) for name, value in arguments.items() if isinstance(value, float)}
    storages = marks.storages_in(tensors_of(arguments.values()))

    def seconds() -> float:
        started = time.process_time()
        try:
            interpret(Call(layer, (), {**arguments, "grid": grid}), storages, _SECONDS_TO_REHEARSE, [(0, 0, 0)])
        except InterpreterError as error:
            if not isinstance(error, OutOfBoundsError) and not _MAY_COME_OF_ZEROS.search(str(error)):
                raise
        return time.process_time() - started

    return lambda: min(seconds(), seconds())  # the first also rewrites the kernel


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
        self.loads = 0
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

    def program_starts(self) -> None:
        self.accesses.append(0)

    def accessed(self, addresses: Any, width: int, *, writes: bool) -> None:
        self._budget.steps -= 1 + addresses.size // _ELEMENTS_PER_STEP
        if self._budget.steps < 0:
            raise _OutOfStepsError("even one program is too much work for the CPU interpreter")
        if addresses.size:
            try:
                self.memory.touch(addresses, width, writes=writes, shaken=self.loads >= self._shaken_after)
            except UncomputedError as error:
                raise InterpreterError(str(error)) from None
            self.accesses[-1] += 1
            if writes:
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
                result = self._sampled()
                cache.put(f"{key}-safety", result)
        return result

    def _sampled(self) -> Safety:
        is_decisive = self.retiling.doubts or self.retiling.objections
        budget, crossed = _Budget(_STEPS if is_decisive else _STEPS_IF_PURE), False
        reason = "no tested program has data beyond its first tile, so they would agree anyway"
        for old, new, same_work in self._samples():
            try:
                verdict, crosses = self._compared(old, new, same_work, budget, has_crossed=crossed)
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

    def _samples(self) -> list[tuple[list[Grid], list[Grid], bool]]:
        """Returns groups of the author's programs, each with the new ones, and whether they do the same work."""
        old, new = grid_of(self.original), grid_of(self.changed)
        if not math.prod(old):
            return []
        last = tuple(size - 1 for size in old)
        # Each axis takes a turn at its ragged edge, and a second program may be the first that has earlier tiles.
        edges = [tuple(at if axis == turn else 0 for axis, at in enumerate(last)) for turn in range(3) if last[turn]]
        inner = [tuple(min(1, at) for at in last), tuple(at // 2 for at in last)]
        chosen = list(dict.fromkeys([(0, 0, 0), *inner, *edges, last]))
        matched = [self.retiling.programs(program, old, bound_arguments(self.changed)) for program in chosen]
        if None not in matched:
            return [([program], others or [], True) for program, others in zip(chosen, matched, strict=True)]
        if math.prod(new) > _SMALL_GRID and not self.retiling.objections:
            return [([(0, 0, 0)], [(0, 0, 0)], False)]
        everything = [list(itertools.islice(itertools.product(*map(range, grid)), _STEPS + 1)) for grid in (old, new)]
        return [(everything[0], everything[1], True)]

    def _compared(
        self, old: list[Grid], new: list[Grid], same_work: bool, budget: _Budget, *, has_crossed: bool
    ) -> tuple[Verdict, bool]:
        """Tries other data where the first says nothing, or where an integer may only have broken a tie otherwise."""

        def attempt(data: Data) -> tuple[Verdict, bool]:
            try:
                expected = _Run(self.original, old, data, budget)
            except OutOfBoundsError as error:
                raise InterpreterError(f"with the author's own setting it {error}") from None
            try:
                actual = _Run(self.changed, new, data, budget)
            except OutOfBoundsError as error:
                return Verdict("different", f"it {error}"), True
            verdict = compare(expected.memory, actual.memory, self.original.layer.src, same_work=same_work)
            is_one_program = len(old) == 1 and same_work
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

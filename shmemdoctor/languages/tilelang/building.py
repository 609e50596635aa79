"""Builds the TileLang kernel that fits: with fewer stages, then with swap, and then with older instructions.

It starts from the function that the factory has made, so that need not be called again. `run` and `check` differ
only in the `Compile` that they pass: the first wants a kernel to launch, and the second has no GPU.
"""

import sys
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from shmemdoctor.healing.remembered import key_of
from shmemdoctor.healing.room import FIRST_WITH_PINNED_BUFFERS, Room, UnhealableError
from shmemdoctor.languages.interface import Compilation, Goal, Measure
from shmemdoctor.languages.tilelang import factories, internals
from shmemdoctor.languages.tilelang.compilation import TileLangCompilation, reason_of
from shmemdoctor.languages.tilelang.internals import kind_of, nodes_of, tir
from shmemdoctor.languages.tilelang.swapping import Compile, compile_for_device, is_swapped, swapped
from shmemdoctor.model import Choice, Footprint, Heal
from shmemdoctor.system import debug

_OLDER = dict.fromkeys(("tl.disable_tma_lower", "tl.disable_warp_specialized", "tl.disable_wgmma"), True)


@dataclass
class Written:
    """Holds all that TileLang was given for one kernel."""

    compilation: TileLangCompilation
    call: factories.FactoryCall | None
    outputs: Any
    backend: str | None
    host: Any

    @classmethod
    def of(cls, kernel: Any) -> "Written":
        options = kernel.adapter.result_idx or None, kernel.execution_backend, kernel.target_host
        return cls(TileLangCompilation.of_kernel(kernel), factories.call_of(kernel), *options)

    @classmethod
    def of_call(cls, function: Any, given: dict[str, Any], error: Exception) -> "Written":
        """`given` has the options of a call of `tilelang.compile` that has raised this error."""
        target = internals.find_target(given.get("target"))
        compilation = TileLangCompilation.of(function, target, given.get("pass_configs"), given.get("compile_flags"))
        options = map(given.get, ("out_idx", "execution_backend", "target_host"))
        return cls(compilation, factories.call_of(error), *options)

    @property
    def factory(self) -> str | None:
        return self.call.code.co_name if self.call else None

    @property
    def name(self) -> str:
        return internals.name_of(self.compilation.function, self.factory)

    def compile(self, changed: TileLangCompilation) -> Any:
        """Only the backend `tvm_ffi` compiles a kernel apart from its host code, as swap needs."""
        return sys.modules["tilelang.cache"].cached(
            changed.function,
            self.outputs,
            target=changed.target,
            target_host=self.host,
            execution_backend="tvm_ffi" if is_swapped(changed) else self.backend,
            pass_configs=changed.pass_configs,
            compile_flags=list(changed.flags) or None,
        )


@dataclass(frozen=True)
class HealCompilation(Compilation):
    """Builds the heal for `check`. As elsewhere in TileLang, fewer stages are followed only as far as their need."""

    written: TileLangCompilation
    room: Room
    prefer: Choice | None

    only_goal: ClassVar[Goal | None] = "binary"
    slowness: ClassVar[int] = 3 * TileLangCompilation.slowness

    @property
    def key(self) -> str:  # type: ignore[override]
        return key_of(self.written.key, self.room, self.prefer == "smallest", internals.has_nvcc())

    def measure(self, goal: Goal, scratch: str) -> Footprint:
        tried: list[Footprint] = []

        def measure(changed: Compilation, goal: Goal) -> Footprint:
            tried.append(measure_now(changed, goal))
            return tried[-1]

        def compile_(changed: TileLangCompilation) -> None:
            if is_swapped(changed):
                tried.append(changed.measure_during(lambda: compile_for_device(changed)))

        try:
            heal, _ = build(self.written, self.room, self.prefer, measure, compile_)
        except UnhealableError as error:
            return Footprint(unhealed=str(error))
        # The last is the healed function's, whose threads and tensor memory may pass their limits too.
        return replace(tried[-1], shared=heal.shared, heal=heal)


def build(
    written: TileLangCompilation, room: Room, prefer: Choice | None, measure: Measure, compile_: Compile
) -> tuple[Heal, Any]:
    """Returns the heal of a function that does not fit, and what `compile_` has made of it."""
    deepest = depth_of(written.function)
    as_written = Heal(0, deepest, deepest)
    try:
        return _first_that_fits(written, as_written, room, prefer, measure, compile_)
    except UnhealableError as error:
        is_older = _OLDER.items() <= written.pass_configs.items()
        if is_older or internals.arch_of(written.target) < FIRST_WITH_PINNED_BUFFERS:
            raise
        try:
            older = replace(as_written, has_older_instructions=True)
            return _first_that_fits(written, older, room, prefer, measure, compile_)
        except UnhealableError as second:
            raise UnhealableError(f"{error}, and with older instructions {second}") from None


def _first_that_fits(
    written: TileLangCompilation, start: Heal, room: Room, prefer: Choice | None, measure: Measure, compile_: Compile
) -> tuple[Heal, Any]:
    depths = range(1, start.stages + start.has_older_instructions)  # as it is written, it is known not to fit
    for depth in depths if prefer == "smallest" else reversed(depths):
        heal = replace(start, stages=depth)
        need = measure(_changed(written, heal), "allocation").shared
        debug.log("search", f"heal with {depth} stages: {f'it needs {need} B' if need else 'it does not compile'}")
        if need is not None and need <= room.limit:
            return rebuild(written, replace(heal, shared=need), room, compile_, swaps=False)
    return rebuild(written, replace(start, stages=1, shared=room.limit), room, compile_, swaps=True)


def rebuild(
    written: TileLangCompilation, heal: Heal, room: Room, compile_: Compile, *, swaps: bool
) -> tuple[Heal, Any]:
    """Compiles the function as the heal says. Its figures of swap are filled in, unless they are known."""
    changed = _changed(written, heal)
    try:
        return swapped(changed, heal, room, compile_) if swaps else (heal, compile_(changed))
    except (RuntimeError, ValueError) as error:  # as TVM's passes and nvcc fail
        raise UnhealableError(f"it does not compile ({reason_of(error)})") from None


def measure_now(compilation: Compilation, goal: Goal) -> Footprint:
    return compilation.measure(goal, "")


def depth_of(function: Any) -> int:
    """Returns the most stages that any loop has."""
    return max([1, *map(_stages_of, nodes_of(function.body))])


def _stages_of(node: Any) -> int:
    """A pipeline that the author has ordered by hand is left as it is."""
    is_planned = kind_of(node) == "For" and "tl_pipeline_order" not in node.annotations
    return int(node.annotations.get("num_stages", 0)) if is_planned else 0


def _changed(written: TileLangCompilation, heal: Heal) -> TileLangCompilation:
    def lowered(loop: Any) -> Any:
        if _stages_of(loop) <= heal.stages:
            return None
        notes = {**loop.annotations, "num_stages": tir().IntImm("int32", heal.stages)}
        return tir().For(
            loop.loop_var, loop.min, loop.extent, loop.kind, loop.body, loop.thread_binding, notes, step=loop.step
        )

    if heal.stages < heal.stages_before:
        written = replace(written, function=internals.transformed(written.function, "For", lowered))
    return replace(written, pass_configs=written.pass_configs | (_OLDER if heal.has_older_instructions else {}))

"""Describes the launch of a kernel that Inductor has generated or copied, and the changes that the user can make.

Keys a generated kernel by its code, and keeps its temporary file out of the results.

Has Inductor load a kernel with no compiler and no driver, to see which configs it tries or falls back to.
"""

import copy
import functools
import hashlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shmemdoctor.analysis.space import Candidate, Space
from shmemdoctor.languages.inductor import flex, internals
from shmemdoctor.languages.inductor.fixes import suggestions_for
from shmemdoctor.languages.inductor.provenance import Provenance, digest_of
from shmemdoctor.languages.interface import CaptureOptions, Effects, Goal, TileFacts
from shmemdoctor.languages.triton import compiler_shims
from shmemdoctor.languages.triton.capture import BoundConfig, InterceptedCall
from shmemdoctor.languages.triton.compilation import TritonCompilation
from shmemdoctor.languages.triton.compiler_shims import Request
from shmemdoctor.languages.triton.driver import StandIn
from shmemdoctor.languages.triton.identity import Identity, plain
from shmemdoctor.languages.triton.launch import TritonLaunch, overflow_error
from shmemdoctor.languages.triton.launcher_shims import Call, padded
from shmemdoctor.model import (
    Buffer,
    Cause,
    Config,
    Depth,
    Device,
    Dispatch,
    Edit,
    Excess,
    Fix,
    Footprint,
    Generated,
    Launch,
    Problem,
    Recipe,
    Setting,
)
from shmemdoctor.store.fixes import COMPILED, DIGEST_LENGTH

GENERATED = "generated code"
# It holds the device's index and the settings of the process, none of which reach the compiler.
_DECORATOR = re.compile(r"^@triton_heuristics\.\w+\(.*?^\)\n", re.DOTALL | re.MULTILINE)


def code_of(function: Any) -> str:
    """Returns the module that Inductor has written for a kernel, without its autotuner."""
    with open(function.fn.__code__.co_filename, encoding="utf-8") as file:
        return without_autotuner(file.read())


def without_autotuner(module: str) -> str:
    return _DECORATOR.sub(lambda found: "\n" * found[0].count("\n"), module)


def source_of(code: str) -> str:
    """A launch and its failure must agree on this, since heals and vetoes are found by it."""
    return _digest_of(code)[:DIGEST_LENGTH]


def _digest_of(code: str) -> str:
    lines = (line for line in flex.canonical(code).splitlines() if line.strip())
    return hashlib.sha256("\n".join((internals.VERSION, *lines)).encode()).hexdigest()


@dataclass(frozen=True)
class GeneratedCompilation(TritonCompilation):
    code: str
    is_candidate: bool
    """Max-autotune skips one of its candidates whatever its error."""

    @classmethod
    def of_code(
        cls, request: Request, code: str, device: Device, run_id: str, *, is_candidate: bool = False
    ) -> "GeneratedCompilation":
        source = Identity(_digest_of(code), f"generated {is_candidate}", volatile=False)
        key = TritonCompilation.keyed(request, device.warp_size, run_id, source).key
        return cls(request, key, device.warp_size, code, is_candidate)

    @property
    def stages(self) -> int:
        """A kernel may pipeline its loop by a constant instead of the option."""
        return int(max(self.request.options["num_stages"], self.request.constants.get("NUM_STAGES", 1)))

    def measure(self, goal: Goal, scratch: str) -> Footprint:
        found = super().measure(goal, scratch)
        return replace(found, buffers=tuple(map(self._without_file, found.buffers)))

    def explain(self, problem: Problem, compiler_output: str) -> Problem:
        problem = super().explain(problem, compiler_output)
        problem = replace(problem, message=problem.message.replace(self._file, GENERATED))
        if problem.kind in ("rejected", "error"):
            is_skipped = self.is_candidate or (problem.kind == "rejected" and "ptxas" in problem.message.lower())
            return replace(problem, kind="rejected" if is_skipped else "error")
        return problem

    @property
    def _file(self) -> str:
        return str(self.request.function.fn.__code__.co_filename)

    def _without_file(self, buffer: Buffer) -> Buffer:
        return replace(buffer, source=buffer.source and buffer.source.replace(self._file, GENERATED))


OWN_LAUNCHER = dict.fromkeys(("use_static_cuda_launcher", "use_static_triton_launcher"), False)
Overflow = Callable[[GeneratedCompilation], Excess | None]


class _Thread(threading.local):
    is_loading = False


thread = _Thread()


@dataclass
class Loaded:
    kernels: list[StandIn]
    """The first is the one whose need an error would print."""
    configs: list[Any]
    launchers: list[Any]
    abandoned: tuple[GeneratedCompilation, Excess] | None
    """Inductor has tried this first, and has made the kernels from it because it overflows."""
    host: "_Host"

    def launches(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[tuple[Any, ...]]:
        """Returns each config's grid and the arguments of its kernel, as Inductor's own launcher works them out."""
        return [launcher(*arguments, **keywords, stream=0) or self.host.last for launcher in self.launchers]


@dataclass
class _Host:
    overflow: Overflow
    overflowed: list[tuple[GeneratedCompilation, Excess]] = field(default_factory=list)
    has_fit: bool = False
    last: tuple[Any, ...] = ()
    is_launching: bool = True

    def load(self, kernel: StandIn) -> None:
        """Only a pipelined kernel is tried again, so no other keeps the script waiting for its figure."""
        compilation: Any = kernel.compilation
        if compilation.stages > 1 and not self.has_fit and (passed := self.overflow(compilation)):
            self.overflowed.append((compilation, passed))
            raise overflow_error(passed)
        self.has_fit = True

    def footprint(self, kernel: StandIn, depth: Depth) -> Footprint:
        return Footprint()

    def artifacts(self, kernel: StandIn) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, {}

    def launch(self, kernel: StandIn, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
        self.last = grid, arguments


def load(autotuner: Any, device: Device, run_id: str, overflow: Overflow, *, is_candidate: bool = False) -> Loaded:
    """The autotuner itself is left as it is."""
    code, host = code_of(autotuner.fn), _Host(overflow)

    def stand_in(request: compiler_shims.Request) -> StandIn:
        return StandIn(GeneratedCompilation.of_code(request, code, device, run_id, is_candidate=is_candidate), host)

    with compiler_shims.intercept(stand_in), torch._inductor.config.patch(internals.known(OWN_LAUNCHER)):
        results = _precompiled(autotuner)
        is_retried = bool(results) and not any(results[0].config is config for config in autotuner.configs)
        abandoned = host.overflowed[-1] if is_retried and host.overflowed else None
        host.has_fit = True
        results = results[-1:] + results[:-1] if len(host.overflowed) >= len(results) else results
        launchers = [_launcher_of(result, autotuner) for result in results]
    return Loaded([one.kernel for one in results], [one.config for one in results], launchers, abandoned, host)


def _launcher_of(result: Any, autotuner: Any) -> Any:
    launcher = result.make_launcher()
    if not (complete := getattr(autotuner, "_get_args_with_constexprs", None)):  # torch 2.8 passes the tiles too
        return launcher
    return lambda *arguments, **keywords: launcher(*complete(arguments, launcher), **keywords)


def _precompiled(autotuner: Any) -> list[Any]:
    twin = object.__new__(type(autotuner))
    vars(twin).update(vars(autotuner), compile_results=[], launchers=[], lock=threading.Lock())
    twin._dynamic_scale_rblock = lambda: None  # it only adds smaller tiles to a kernel that fits
    before, thread.is_loading = thread.is_loading, True
    try:
        twin.precompile()
    except Exception as error:
        if not internals.is_overflow(error):
            raise
    finally:
        thread.is_loading = before
    return list(twin.compile_results)


_INVALID = Problem("error", "flex attention refuses these tiles")


class GeneratedLaunch(TritonLaunch):
    """Inductor chooses the tiles of such a kernel, so only one of its options can change it."""

    overflow_name = "InductorError"
    healed_as = COMPILED
    is_replayable = False
    configs: list[GeneratedCompilation]  # type: ignore[assignment]

    def __init__(
        self, parts: Sequence[Loaded], meta: dict[str, Any], origin: Provenance, options: CaptureOptions
    ) -> None:
        """Each part is one module of code. Max-autotune has one for each candidate."""
        pairs = (pair for part in parts for pair in zip(part.kernels, part.configs, strict=True))
        super().__init__(InterceptedCall(None, [BoundConfig(*pair) for pair in pairs]), options)
        self._loaded, self._origin, self.source = parts[0], origin, source_of(self.configs[0].code)
        self._suggested = list(suggestions_for(origin, meta, self.configs[0].code))

    @property
    def is_backward(self) -> bool:
        return self._origin.graph.is_backward

    def called(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> "GeneratedLaunch":
        launch, names = copy.copy(self), self.function.arg_names
        launch.roles, bound = self.roles, []
        for config, (grid, values) in zip(
            self.intercepted.configs, self._loaded.launches(arguments, keywords), strict=True
        ):
            given = {**dict(zip(names, values, strict=True)), **config.kernel.request.constants, "grid": grid}
            bound.append(replace(config, call=Call(self.function, (), given), grid=padded(grid)))
        launch.intercepted = replace(self.intercepted, configs=bound)
        return launch

    def outline(self) -> Launch:
        origin, graph = self._origin, self._origin.graph
        kind: Any = "flex_attention" if origin.flex else "hand_written" if origin.hand_written else "fused"
        suggestions = tuple(self.recipe(values) for values in self._suggested)
        written = origin.flex.written if origin.flex else graph.options
        return replace(
            super().outline(),
            site=graph.site,
            caller=graph.caller,
            module=COMPILED,
            definition=next(iter(origin.lines), graph.site),
            autotuned=len(self.configs) > 1,
            constants={},
            causes=tuple(self._notes()),
            generated=Generated(kind, origin.operators, origin.lines, graph.is_backward, written, suggestions),
        )

    def recipe(self, options: Setting) -> Recipe:
        return recipe_for("options", self._origin.graph.digest, config=options)

    def dispatch(self, candidate: Candidate) -> Dispatch:
        dispatch = super().dispatch(candidate)
        return replace(dispatch, has_allocator=dispatch.has_allocator or internals.sets_allocator())

    def overflow_error(self, excess: Excess) -> Exception:
        error = super().overflow_error(excess)  # a second try lets Triton's own error through
        return error if self._loaded.abandoned else RuntimeError(f"No valid triton configs. OutOfResources: {error}")

    def space(self, usable: Sequence[int], *, below_listed: bool = False) -> Space:
        return Space([self._setting(base) for base in range(len(self.configs))], [], usable)

    def kernel(self, candidate: Candidate) -> GeneratedCompilation:
        base = self.configs[candidate.base]
        return self._varied(base, base.request.with_options(dict(candidate.changes))) if candidate.changes else base

    def unaligned(self, config: int) -> None:
        return None

    def narrowed(self, config: int) -> Iterator[Any]:
        return iter(())

    def for_device(self, config: int, device: Device) -> GeneratedCompilation | None:
        return None  # Inductor generates other code there

    def describe(self, candidate: Candidate, fix: Fix, launch: Launch) -> Fix:
        return fix

    def effects(self) -> Effects | None:
        found = super().effects()
        return found and found._replace(definition=f"{self.name} {self.source}")  # its file is new in each round

    def with_tensors(self, copy: Callable[[Any], Any]) -> "GeneratedLaunch":
        return self

    def _shown_configs(self, configs: Sequence[BoundConfig]) -> tuple[Config, ...]:
        return tuple(Config(self._setting(base)) for base in range(len(configs)))

    def _varied(self, base: GeneratedCompilation, request: Request, code: str | None = None) -> GeneratedCompilation:
        return GeneratedCompilation.of_code(request, code or base.code, self._options.device, self._options.run_id)

    def _setting(self, base: int) -> Setting:
        own = {name: plain(value) for name, value in self.intercepted.configs[base].config.kwargs.items()}
        schedule = {name: self.configs[base].request.options[name] for name in self.schedule}
        return {**flex.tiles_in(self.configs[base].code), **own, **schedule}

    def _notes(self) -> Iterator[Cause]:
        if self._loaded.abandoned:
            yield Cause("retried", retry_text(self._loaded))
        if (call := self._origin.flex) and call.candidates > 1 and len(self.configs) == 1:
            yield Cause(
                "candidate", f"this is one of max-autotune's {call.candidates} candidates, the least if none fits"
            )


class HandWrittenLaunch(GeneratedLaunch):
    """Its grid is traced into the graph, so only its stages and warps are turned."""

    def space(self, usable: Sequence[int], *, below_listed: bool = False) -> Space:
        return TritonLaunch.space(self, usable)

    def describe(self, candidate: Candidate, fix: Fix, launch: Launch) -> Fix:
        base, was = self._setting(candidate.base), fix.changed_from
        changes = {name: fix.setting[name] for name in was}
        setting = {**base, **changes}
        schedule = ", ".join(f"{name}={setting[name]}" for name in self.schedule)
        if tiles := self.intercepted.configs[candidate.base].config.kwargs if len(self.configs) > 1 else None:
            code = self._origin.hand_written.fn.__code__
            edit = Edit(
                self._options.sites.show(code.co_filename, code.co_firstlineno),
                f"add triton.Config({tiles}, {schedule})",
            )
        else:
            edit = Edit(launch.definition or launch.site, f"pass {schedule}")
        recipe = recipe_for(self.name, self._origin.signature, config=setting)
        return replace(fix, setting=setting, edits=(edit,), recipe=recipe)


class FlexLaunch(GeneratedLaunch):
    @functools.cached_property
    def _call(self) -> flex.FlexCall:
        assert self._origin.flex is not None
        return self._origin.flex

    def recipe(self, options: Setting) -> Recipe:
        return recipe_for(self._call.name, digest_of(self._call.outline), config=options)

    def space(self, usable: Sequence[int], *, below_listed: bool = False) -> Space:
        bases = [flex.paired(self._setting(base)) for base in range(len(self.configs))]
        return Space(bases, flex.knobs_for(bases[0], self.configs[0].code), usable)

    def compilation(self, candidate: Candidate) -> GeneratedCompilation | Problem:
        is_valid = flex.is_valid({**self._setting(candidate.base), **self._changes(candidate)})
        return self.kernel(candidate) if is_valid else _INVALID

    def kernel(self, candidate: Candidate) -> GeneratedCompilation:
        base, changes = self.configs[candidate.base], self._changes(candidate)
        request = base.request.with_options({name: changes.pop(name) for name in self.schedule if name in changes})
        if not changes:
            return self._varied(base, request)
        code, source = flex.retiled(base.code, changes), copy.copy(request.source)
        source.fn = getattr(torch._inductor.codecache.PyCodeCache.load(code), self.name)
        return self._varied(base, replace(request, source=source), code)

    def structure(self, candidate: Candidate) -> TileFacts:
        return TileFacts("schedule_only")  # Inductor derives the grid and the masks from these options itself

    def describe(self, candidate: Candidate, fix: Fix, launch: Launch) -> Fix:
        base, changes = self._setting(candidate.base), self._changes(candidate)
        values = {**{name: base[name] for name in self._pinned(changes) if name in base}, **changes}
        return replace(
            fix,
            setting={**base, **changes},
            changed_from={name: base[name] for name in changes},
            basis="option",
            listed=True,
            recipe=self.recipe(self._call.spelled(values)),
        )

    def _pinned(self, changes: dict[str, int]) -> Iterator[str]:
        """Yields what must be written down beside the changes, so that the options give this very kernel."""
        if self._call.candidates > 1:
            is_derived = flex.is_decoding(self.configs[0].code)
            yield from (name for name in self._setting(0) if not (name == "BLOCK_M" and is_derived))
        yield from ["num_stages"] if self._loaded.abandoned else []
        yield from (inner for outer, inner in flex.MULTIPLES if outer in changes)

    def _changes(self, candidate: Candidate) -> dict[str, int]:
        return flex.unpaired(dict(candidate.changes), self._setting(candidate.base))


def launch_of(
    parts: Sequence[Loaded], meta: dict[str, Any], origin: Provenance, options: CaptureOptions
) -> GeneratedLaunch:
    kind = FlexLaunch if origin.flex else HandWrittenLaunch if origin.hand_written else GeneratedLaunch
    return kind(parts, meta, origin, options)


def recipe_for(name: str, signature: str, *, config: Setting) -> Recipe:
    return Recipe(name, COMPILED, internals.VERSION, signature, signature, 0, {}, {}, config=config)


def retry_text(loaded: Loaded) -> str:
    assert loaded.abandoned is not None
    first, passed = loaded.abandoned
    need = f"with {first.stages} stages it needs {passed.required} B"
    return f"{need}, so torch {internals.VERSION} compiles it again with one"

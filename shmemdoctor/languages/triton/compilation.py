"""Keys one Triton kernel with one setting, and compiles it in a disposable process, as written or healed."""

import functools
import os
import re
import shutil
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import triton

from shmemdoctor.healing import early_stop, grids
from shmemdoctor.healing.remembered import key_of
from shmemdoctor.healing.room import Room, UnhealableError
from shmemdoctor.languages.common import cache_key
from shmemdoctor.languages.interface import CaptureOptions, Compilation, Goal
from shmemdoctor.languages.triton import buffers, compiler_shims, ir, triton2
from shmemdoctor.languages.triton.compiler_shims import Request, is_swallowed
from shmemdoctor.languages.triton.kernel_source import SourceDigest, describe_value, identity_of
from shmemdoctor.languages.triton.reuse import Branches, LaidOut, Reuse
from shmemdoctor.model import Buffer, Choice, Device, Footprint, Problem
from shmemdoctor.system.monkeypatches import Monkeypatches

_STAGE = "shmemdoctor-stage: "
_TELLING = re.compile(
    r"\berror\b ?:|LLVM ERROR|Assertion .* failed|UNREACHABLE|\bfatal\b|what\(\):|Pipeline failed", re.I
)
_GENERIC = "Failures have been detected while processing an MLIR pass pipeline"
_MAX_LINES = 5
_MAX_WIDTH = 300
build_identity = functools.cache(compiler_shims.build_identity)
_TOO_LONG = 2**17  # a dot of 256×256×256 on four warps, which did not compile in the 600 s that a heal may take
_NOT_IN_TIME = "its dots get no tensor cores, and are unrolled into more code than compiles within the time for a heal"


def _mark_stage(stage: str) -> None:
    """Writes the stage beside the compiler's own output, so that it is known even after an abort."""
    os.write(2, f"\n{_STAGE}{stage}\n".encode())


def _innermost_cause(error: BaseException) -> str:
    """Describes the innermost cause, since Triton wraps an error once for each function that it passes through."""
    position = ""
    while True:
        source = getattr(error, "src", None)
        lines = source.splitlines() if isinstance(source, str) else []
        number = getattr(getattr(error, "node", None), "lineno", 0)
        if 0 < number <= len(lines):
            position = f"\nat: {lines[number - 1].strip()}"
        if error.__cause__ is None:
            break
        error = error.__cause__
    text = str(getattr(error, "error_message", None) or error)
    kept = [line for line in text.splitlines() if line.strip() and not line.startswith("Repro command")]
    return f"{type(error).__name__}: {_few(kept)}{position}"


def _with_reason(problem: Problem, output: str) -> Problem:
    """Adds the stage, and the few lines that give the reason among the pages of IR that the compiler prints."""
    lines = output.splitlines()
    stage = next((line.removeprefix(_STAGE) for line in reversed(lines) if line.startswith(_STAGE)), None)
    telling = []
    for number, line in enumerate(lines):
        if "UNREACHABLE" in line and number:
            telling.append(lines[number - 1])  # llvm_unreachable prints its message on the line before
        if failed_pass := re.search(r"Pipeline failed while executing \[?`?(\w+)", line):
            telling.append(f"in the pass {failed_pass[1]}")
        elif _TELLING.search(line[:2000]) and _GENERIC not in line and line.strip() not in problem.message:
            telling.append(line)
    reason = _few([line for line in dict.fromkeys(telling) if line.strip() and not line.startswith(_STAGE)])
    return replace(problem, message=f"{problem.message}\n{reason}".strip(), stage=stage)


def _few(lines: list[str]) -> str:
    shortened = (
        line if len(line) <= _MAX_WIDTH else f"{line[: _MAX_WIDTH // 2]} ... {line[-_MAX_WIDTH // 2 :]}"
        for line in map(str.strip, lines[:_MAX_LINES])
    )
    return "\n".join(shortened)


class _CodeReady(BaseException):
    """Carries the IR out of the compiler, which would catch an Exception."""


@dataclass(frozen=True)
class TritonCompilation(Compilation):
    request: Request
    key: str
    warp_size: int

    @classmethod
    def of(cls, request: Request, options: CaptureOptions) -> "TritonCompilation":
        return cls.keyed(request, options.device.warp_size, options.run_id)

    @classmethod
    def keyed(
        cls, request: Request, warp_size: int, run_id: str, source: SourceDigest | None = None
    ) -> "TritonCompilation":
        source = source or identity_of(request.function, request.constants.values())
        key = cache_key(
            build_identity(),
            compiler_shims.compiler_environment(),
            request.target,
            source.digest,
            source.positions,
            request.argument_types,
            describe_value(request.constants),
            describe_value(request.options),
            run_id if source.volatile or compiler_shims.has_custom_pipeline() else "",  # no digest can capture these
        )
        return cls(request, key, warp_size)

    def pack(self) -> Sequence[object]:
        # Triton's own hash of the source is computed once here, instead of once in every worker.
        getattr(self.request.function, "cache_key", None)
        source = self.request.source
        return (self, self.request, *([source] if type(source).__name__.endswith("ASTSource") else []))

    @property
    def family(self) -> str:
        request = self.request
        if not self._is_plain:
            return self.key
        values = describe_value((request.constants, {**request.options, "num_stages": None}))
        return f"{id(request.function)} {request.target} {request.argument_types} {values}"

    @property
    def _is_plain(self) -> bool:
        """Tells whether it goes from Python through Triton's own stages, with nothing replaced or added."""
        request = self.request
        is_changed = request.options.get("ir_override") or request.options.get("instrumentation_mode")
        return not (request.function is None or is_changed or triton2.IS_ACTIVE or compiler_shims.has_custom_pipeline())

    def allocate_family(self, members: Sequence[Any], scratch: str, tell: Callable[[Any, Footprint], None]) -> bool:
        branches = Branches([member.request.options["num_stages"] for member in members])
        try:
            found = self._compile("allocation", scratch, branches)
            for index in branches.served if found.measured == "allocation" else ():
                LaidOut(scratch, members[index].key).keep(branches.text, found.shared)
                tell(members[index], found)
        finally:
            if branches.is_fork:
                os._exit(0)
        return not found.problem

    def measure(self, goal: Goal, scratch: str) -> Footprint:
        laid_out = LaidOut(scratch, self.key)
        if goal == "binary" and laid_out.load():
            found = self._compile(goal, scratch, laid_out)
            if found.shared == laid_out.shared:  # otherwise the whole compile has the last word
                return found
        reuse = Reuse()
        found = self._compile(goal, scratch, reuse)
        if goal == "allocation" and found.measured == "allocation" and self._is_plain:
            laid_out.keep(reuse.text, found.shared)
        return found

    def _compile(self, goal: Goal, scratch: str, reuse: Reuse) -> Footprint:
        folder, patches = _own_folder(scratch), Monkeypatches()
        _mark_stage("frontend")
        try:
            if triton2.IS_ACTIVE:
                return _on_triton2(patches, self.request, goal, self.warp_size)
            return _on_triton3(patches, self.request, goal, self.warp_size, reuse)
        except MemoryError:
            raise
        except OSError as error:
            return Footprint(problem=Problem("fault", f"the compiler could not run: {error}"))
        except Exception as error:
            kind: Literal["rejected", "error"] = "rejected" if is_swallowed(error) else "error"
            return Footprint(problem=Problem(kind, _innermost_cause(error)))
        finally:
            patches.close()
            shutil.rmtree(folder, ignore_errors=True)

    def explain(self, problem: Problem, compiler_output: str) -> Problem:
        return _with_reason(problem, compiler_output)


@dataclass(frozen=True)
class ModuleCompilation(TritonCompilation):
    """Describes a kernel whose module a generator has written. Its temporary file is kept out of the results."""

    code: str
    """This is the whole module."""

    def measure(self, goal: Goal, scratch: str) -> Footprint:
        found = super().measure(goal, scratch)
        return replace(found, buffers=tuple(map(self._located, found.buffers)))

    def explain(self, problem: Problem, compiler_output: str) -> Problem:
        problem = super().explain(problem, compiler_output)
        problem = replace(problem, message=self._without_file(problem.message))
        if problem.kind not in ("rejected", "error"):
            return problem
        return replace(problem, kind="rejected" if self._is_skipped(problem) else "error")

    @abstractmethod
    def _is_skipped(self, problem: Problem) -> bool:
        """Tells whether the generator's autotuner goes on after this problem."""

    def _located(self, buffer: Buffer) -> Buffer:
        return replace(buffer, source=buffer.source and self._without_file(buffer.source))

    def _without_file(self, text: str) -> str:
        return text.replace(self._file, "generated code")

    @property
    def _file(self) -> str:
        return str(self.request.function.fn.__code__.co_filename)


def _on_triton3(patches: Monkeypatches, request: Request, goal: Goal, warp_size: int, reuse: Reuse) -> Footprint:
    multiplied: set[str] = set()

    def on_stage(stage: str, module: Any) -> None:
        _mark_stage(stage)
        if goal == "allocation":
            reuse.on_stage(stage, module)
        if goal == "code" and stage == "ttgir":
            raise _CodeReady(ir.without_locations(ir.text_of(module)))
        if goal == "map" and stage == "ttgir":
            multiplied.update(buffers.multiplied_types(module))

    # A kernel can ask for the target as it is compiled, and a fork must not ask a real driver.
    patches.set(triton.runtime.driver.active, "get_current_target", lambda: request.target)
    compiler_shims.skip_saving_ir(patches)
    reuse.install(patches, request)
    progress = early_stop.CompileProgress(on_stage)
    early_stop.watch_stages(patches, request.target, progress)
    # Instrumentation allocates memory of its own in passes that the early stop skips.
    if goal in ("allocation", "map") and not request.options.get("instrumentation_mode"):
        early_stop.stop_before_lowering(patches, progress)
    try:
        return buffers.footprint_of(request.compile(), warp_size)
    except _CodeReady as ready:
        return Footprint(code=str(ready))
    except early_stop.Allocated:
        warps = early_stop.module_figure(progress.module, "total-num-warps") or request.options["num_warps"]
        shared = early_stop.module_figure(progress.module, "shared")
        mapped = buffers.read(progress, shared, multiplied) if goal == "map" and shared else ()
        least = request.options.get("min_shared_mem") or 0  # Triton adds this after lowering
        if shared is not None and least > shared:
            if goal == "map":
                mapped = (*mapped, Buffer(shared, least - shared, "minimum"))
            shared = least
        return Footprint(
            shared=shared,
            scratch=early_stop.scratch_of(progress.module),
            tensor_memory=early_stop.module_figure(progress.module, "tensor_memory_size"),
            threads=warps * warp_size,
            measured=None if shared is None else "allocation",
            buffers=mapped,
        )


def _on_triton2(patches: Monkeypatches, request: Request, goal: Goal, warp_size: int) -> Footprint:
    if goal in ("code", "map"):
        return Footprint()
    shared, cubin = triton2.measure(patches, request.compile, _mark_stage, whole=goal == "binary")
    registers, spills = buffers.nvidia_usage(cubin) if cubin else (None, None)
    threads = request.options["num_warps"] * warp_size
    return Footprint(shared, None, threads, "binary" if cubin else "allocation", registers, spills)


def artifacts_of(request: Request, scratch: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the metadata and the code of each stage."""
    _own_folder(scratch)
    kernel = request.compile()
    return kernel.metadata._asdict(), dict(kernel.asm)


def _own_folder(scratch: str) -> str:
    folder = tempfile.tempdir = tempfile.mkdtemp(dir=scratch)
    compiler_shims.use_folder(folder)
    return folder


@dataclass(frozen=True)
class HealCompilation(Compilation):
    written: TritonCompilation
    room: Room
    prefer: Choice | None
    is_broken: bool
    grid: tuple[int, ...]
    key: str

    only_goal: ClassVar[Goal | None] = "binary"
    slowness: ClassVar[int] = 5  # it tries each depth, and then compiles a kernel that may be huge to the end

    def pack(self) -> Sequence[object]:
        return (self, *self.written.pack())

    def measure(self, goal: Goal, scratch: str) -> Footprint:
        from shmemdoctor.healing import building, kernels, lowering

        request, folder = self.written.request, _own_folder(scratch)
        try:
            with Monkeypatches() as patches:
                patches.set(triton.runtime.driver.active, "get_current_target", lambda: request.target)
                program = lowering.FirstIr.of_source(request.source, request.target, request.options)
                if not self.is_broken and lowering.Lowering(program).unrolled_products() >= _TOO_LONG:
                    return Footprint(unhealed=_NOT_IN_TIME)
                built = building.build(program, self.room, self.prefer, is_broken=self.is_broken, grid=self.grid)
            kernel = kernels.new_kernel(request.source, request.target, built)
            return replace(buffers.footprint_of(kernel, self.written.warp_size), heal=built.heal)
        except UnhealableError as error:
            return Footprint(unhealed=str(error))
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def healing_of(
    written: TritonCompilation,
    device: Device,
    prefer: Choice | None,
    grid: tuple[int, ...] = (),
    *,
    is_broken: bool = False,
) -> HealCompilation | None:
    """A kernel that is given as a file of IR has no source to build it from here."""
    if triton2.IS_ACTIVE or written.request.function is None:
        return None
    room = Room.of(written.request.target.arch, device.shared_memory, device.multiprocessors)
    key = key_of(
        written.key, room, prefer == "smallest", is_broken, grids.kind_of(grid, written.request.target.backend)
    )
    return HealCompilation(written, room, prefer, is_broken, grid, key)

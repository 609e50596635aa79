"""Keys one Triton kernel with one setting for the cache, and compiles it in a disposable process."""

import functools
import hashlib
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import triton

from shmemdoctor._version import __version__
from shmemdoctor.healing import early_stop
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.interface import CaptureOptions, Compilation, Goal
from shmemdoctor.languages.triton.compat import triton2
from shmemdoctor.languages.triton.compat.compiler import binaries, buffers, caches, diagnostics, ir_text
from shmemdoctor.languages.triton.compat.compiler.errors import is_swallowed
from shmemdoctor.languages.triton.compat.requests import Request
from shmemdoctor.languages.triton.source.identity import Identity, describe_value, identity_of
from shmemdoctor.model import Buffer, Footprint, Problem

build_identity = functools.cache(caches.build_identity)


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
        cls, request: Request, warp_size: int, run_id: str, source: Identity | None = None
    ) -> "TritonCompilation":
        source = source or identity_of(request.function, request.constants.values())
        parts = (
            __version__,
            build_identity(),
            caches.compiler_environment(),
            str(request.target),
            source.digest,
            source.positions,
            request.argument_types,
            describe_value(request.constants),
            describe_value(request.options),
            run_id if source.volatile or caches.has_custom_pipeline() else "",  # no digest can capture these
        )
        key = hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()
        return cls(request, key, warp_size)

    def pack(self) -> Sequence[object]:
        # Triton's own hash of the source is computed once here, instead of once in every worker.
        getattr(self.request.function, "cache_key", None)
        source = self.request.source
        return (self, self.request, *([source] if type(source).__name__.endswith("ASTSource") else []))

    def measure(self, goal: Goal, scratch: str) -> Footprint:
        folder, patches = own_folder(scratch), Monkeypatches()
        diagnostics.mark_stage("frontend")
        try:
            return (_on_triton2 if triton2.IS_ACTIVE else _on_triton3)(patches, self.request, goal, self.warp_size)
        except MemoryError:
            raise
        except OSError as error:
            return Footprint(problem=Problem("fault", f"the compiler could not run: {error}"))
        except Exception as error:
            kind: Literal["rejected", "error"] = "rejected" if is_swallowed(error) else "error"
            return Footprint(problem=Problem(kind, diagnostics.describe(error)))
        finally:
            patches.close()
            shutil.rmtree(folder, ignore_errors=True)

    def explain(self, problem: Problem, compiler_output: str) -> Problem:
        return diagnostics.with_reason(problem, compiler_output)


def _on_triton3(patches: Monkeypatches, request: Request, goal: Goal, warp_size: int) -> Footprint:
    multiplied: set[str] = set()

    def on_stage(stage: str, module: Any) -> None:
        diagnostics.mark_stage(stage)
        if goal == "code" and stage == "ttgir":
            raise _CodeReady(ir_text.without_locations(ir_text.text_of(module)))
        if goal == "map" and stage == "ttgir":
            multiplied.update(buffers.multiplied_types(module))

    # A kernel can ask for the target as it is compiled, and a fork must not ask a real driver.
    patches.set(triton.runtime.driver.active, "get_current_target", lambda: request.target)
    caches.skip_saving_ir(patches)
    progress = early_stop.Progress(on_stage)
    early_stop.watch_stages(patches, request.target, progress)
    # Instrumentation allocates memory of its own in passes that the early stop skips.
    if goal in ("allocation", "map") and not request.options.get("instrumentation_mode"):
        early_stop.stop_before_lowering(patches, progress)
    try:
        return binaries.footprint_of(request.compile(), warp_size)
    except _CodeReady as ready:
        return Footprint(code=str(ready))
    except early_stop.Allocated:
        warps = early_stop.module_figure(progress.module, "total-num-warps") or request.options["num_warps"]
        shared = early_stop.module_figure(progress.module, "shared")
        mapped = buffers.read(progress, shared, multiplied) if goal == "map" and shared else ()
        if (
            shared is not None and (least := request.options.get("min_shared_mem") or 0) > shared
        ):  # added after lowering
            mapped, shared = (*mapped, Buffer(shared, least - shared, "minimum")) if goal == "map" else (), least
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
    shared, cubin = triton2.measure(patches, request.compile, diagnostics.mark_stage, whole=goal == "binary")
    registers, spills = binaries.nvidia_usage(cubin) if cubin else (None, None)
    threads = request.options["num_warps"] * warp_size
    return Footprint(shared, None, threads, "binary" if cubin else "allocation", registers, spills)


def artifacts_of(request: Request, scratch: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the metadata and the code of each stage."""
    own_folder(scratch)
    kernel = request.compile()
    return kernel.metadata._asdict(), dict(kernel.asm)


def own_folder(scratch: str) -> str:
    folder = tempfile.tempdir = tempfile.mkdtemp(dir=scratch)
    caches.use_folder(folder)
    return folder

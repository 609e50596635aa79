"""One compilation, as it runs in a disposable process."""

import shutil
import tempfile
from typing import Any, Literal

from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.triton.compat import triton2
from shmemdoctor.languages.triton.compat.compiler import binaries, buffers, caches, diagnostics, early_stop
from shmemdoctor.languages.triton.compat.compiler.errors import is_swallowed
from shmemdoctor.languages.triton.compat.requests import Request
from shmemdoctor.model import Footprint, Problem

Goal = Literal["allocation", "map", "binary"]


def compile_here(request: Request, goal: Goal, warp_size: int, scratch: str) -> Footprint:
    folder, patches = _own_folder(scratch), Monkeypatches()
    diagnostics.mark_stage("frontend")
    try:
        return (_on_triton2 if triton2.IS_ACTIVE else _on_triton3)(patches, request, goal, warp_size)
    except MemoryError:
        raise
    except OSError as error:
        return Footprint(problem=Problem("fault", f"the compiler could not run: {error}"))
    except Exception as error:
        return Footprint(problem=Problem("rejected" if is_swallowed(error) else "error", diagnostics.describe(error)))
    finally:
        patches.close()
        shutil.rmtree(folder, ignore_errors=True)


def _on_triton3(patches: Monkeypatches, request: Request, goal: Goal, warp_size: int) -> Footprint:
    multiplied: set[str] = set()

    def on_stage(stage: str, module: Any) -> None:
        diagnostics.mark_stage(stage)
        if goal == "map" and stage == "ttgir":
            multiplied.update(buffers.multiplied_types(module))

    caches.skip_saving_ir(patches)
    progress = early_stop.Progress(on_stage)
    early_stop.watch_stages(patches, request, progress)
    # Instrumentation allocates memory of its own in passes that the early stop skips.
    if goal != "binary" and not request.options.get("instrumentation_mode"):
        early_stop.stop_before_lowering(patches, progress)
    try:
        return binaries.footprint_of(request.compile(), warp_size)
    except early_stop.Allocated:
        warps = early_stop.module_figure(progress.module, "total-num-warps") or request.options["num_warps"]
        shared = early_stop.module_figure(progress.module, "shared")
        return Footprint(
            shared=shared,
            tensor_memory=early_stop.module_figure(progress.module, "tensor_memory_size"),
            threads=warps * warp_size,
            measured=None if shared is None else "allocation",
            buffers=buffers.read(progress, shared, multiplied) if goal == "map" and shared else (),
        )


def _on_triton2(patches: Monkeypatches, request: Request, goal: Goal, warp_size: int) -> Footprint:
    if goal == "map":
        return Footprint()
    shared, cubin = triton2.measure(patches, request.compile, diagnostics.mark_stage, whole=goal == "binary")
    registers, spills = binaries.nvidia_usage(cubin) if cubin else (None, None)
    threads = request.options["num_warps"] * warp_size
    return Footprint(shared, None, threads, "binary" if cubin else "allocation", registers, spills)


def artifacts_of(request: Request, scratch: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The metadata and the code of each stage."""
    _own_folder(scratch)
    kernel = request.compile()
    return kernel.metadata._asdict(), dict(kernel.asm)


def _own_folder(scratch: str) -> str:
    folder = tempfile.tempdir = tempfile.mkdtemp(dir=scratch)
    caches.use_folder(folder)
    return folder

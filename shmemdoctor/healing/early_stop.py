"""Stops the real compiler once memory is allocated, without copying its list of passes."""

import contextlib
import re
import tempfile
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton.compiler
from triton._C import libtriton

from shmemdoctor.system.monkeypatches import Monkeypatches

_LOWERING = "add_to_llvmir"
TO_LLVM = "to_module"


class Allocated(BaseException):
    """Carries the module out of the compiler. It is no Exception, which the compiler would catch."""


@dataclass
class CompileProgress:
    """Records how far the compiler has come."""

    on_stage: Callable[[str, Any], object] = lambda *_: None
    module: Any = None
    allocation_pass: Callable[[Any], object] | None = None
    """Adds the pass that allocates shared memory to a pass manager."""


def watch_stages(patches: Monkeypatches, target: Any, progress: CompileProgress) -> None:
    backend = type(triton.compiler.make_backend(target))
    add_stages = backend.add_stages

    def watched(name: str, stage: Callable[..., Any]) -> Callable[..., Any]:
        def run(module: Any, *arguments: Any) -> Any:
            progress.on_stage(name, module)
            progress.module = module
            return stage(module, *arguments)

        return run

    def add_watched_stages(self: Any, stages: dict[str, Any], *arguments: Any, **options: Any) -> None:
        add_stages(self, stages, *arguments, **options)
        stages.update({name: watched(name, stage) for name, stage in stages.items()})

    patches.set(backend, "add_stages", add_watched_stages)


def stop_before_lowering(patches: Monkeypatches, progress: CompileProgress) -> None:
    """After the allocation of shared memory only other allocations run, and then `Allocated` is raised.

    Stopping right at that pass would miss tensor memory and the scratch of warp specialization. Other threads
    compile as ever.
    """

    def add_or_skip(name: str, add: Callable[..., Any], manager: Any, *arguments: Any, **options: Any) -> Any:
        if name == _LOWERING and progress.allocation_pass:
            run_passes(manager, progress.module)
            raise Allocated
        if name.startswith("add_allocate_shared_memory"):
            progress.allocation_pass = lambda other: add(other, *arguments, **options)
        is_skipped = name.startswith("add_") and "alloc" not in name and progress.allocation_pass
        return None if is_skipped else add(manager, *arguments, **options)

    patches.enter_context(diverting(add_or_skip))


def pausing(module: Any, on_allocated: Callable[[], object] | None) -> contextlib.AbstractContextManager[None]:
    """Inside this block, `on_allocated` is called before the module is lowered. It may raise to end the compile.

    The same passes run in the same order, in two batches. Without `on_allocated` the first batch is left out, which
    resumes a module that was stopped here.
    """
    first = rest = None

    def divide(name: str, call: Callable[..., Any], manager: Any, *arguments: Any, **options: Any) -> Any:
        nonlocal first, rest
        if name == _LOWERING and first is None:
            if on_allocated:
                run_passes(manager, module)
                on_allocated()
            first, rest = manager, libtriton.ir.pass_manager(module.context)
            rest.enable_debug()
        return call(rest if manager is first else manager, *arguments, **options)

    return diverting(divide)


def is_stopping() -> bool:
    return _thread.divert is not None


class _Thread(threading.local):
    divert: Callable[..., Any] | None = None


_thread = _Thread()
_hooked: set[str] = set()
_hooking = threading.Lock()


@contextlib.contextmanager
def diverting(divert: Callable[..., Any]) -> Iterator[None]:
    """Gives `divert` each call with which this thread adds a pass, runs its passes, or hands a module to LLVM."""
    if not _hooked:
        _hook_passes()
    # Without the pass to stop at, skipping the others would ruin the full compile that then has to answer.
    before, _thread.divert = _thread.divert, divert if _LOWERING in _hooked else None
    try:
        yield
    finally:
        _thread.divert = before


def _hook_passes() -> None:
    """The hooks stay for good. Taking them away would pull them from under another thread's compile."""

    def hooked(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def diverted(*arguments: Any, **options: Any) -> Any:
            divert = _thread.divert
            return divert(name, call, *arguments, **options) if divert else call(*arguments, **options)

        return diverted

    with _hooking:
        if _hooked:
            return
        members = [(module, name) for module in _native_modules() for name in vars(module) if name.startswith("add_")]
        for owner, name in [*members, (libtriton.ir.pass_manager, "run"), (libtriton.llvm, TO_LLVM)]:
            setattr(owner, name, hooked(name, getattr(owner, name)))
        _hooked.update({name for _, name in members})


def run_passes(manager: Any, module: Any) -> None:
    with contextlib.suppress(TypeError):  # from 3.6 the run takes a name
        manager.run(module, "allocation")
        return
    manager.run(module)


def module_figure(module: Any, name: str) -> int | None:
    """The dialect is `ttg` from 3.3, and `triton_gpu` before."""
    values = (module.get_int_attr(f"{dialect}.{name}") for dialect in ("ttg", "triton_gpu"))
    return next((int(value) for value in values if value is not None), None)


def figures_of(module: Any, metadata: dict[str, Any]) -> dict[str, Any]:
    """Returns what lowering this allocated module will put into its metadata, of all that decides whether it fits."""
    return {
        "shared": max(module_figure(module, "shared") or 0, metadata.get("min_shared_mem") or 0),
        "tmem_size": module_figure(module, "tensor_memory_size"),
        "num_warps": module_figure(module, "total-num-warps") or metadata["num_warps"],
    }


def scratch_of(module: Any) -> int:
    """From 3.8 the total is worked out only while lowering, so the allocations are added up here."""
    if (total := module_figure(module, "global_scratch_memory_size")) is not None:
        return total
    return sum(map(int, re.findall(r"ttg\.global_scratch_alloc .*?\bnbytes = (\d+)", str(module))))


def parsed(text: str, stage: str, context: Any) -> Any:
    with tempfile.TemporaryDirectory(prefix="shmemdoctor-") as folder:
        path = Path(folder, f"kernel.{stage}")
        path.write_text(text, encoding="utf-8")
        module = libtriton.ir.parse_mlir_module(str(path), context)
    module.context = context
    return module


def end_threads(context: Any) -> None:
    """A context's threads would hang a later fork of the program."""
    if hasattr(context, "disable_multithreading"):
        context.disable_multithreading()


def _native_modules() -> Iterator[types.ModuleType]:
    pending: list[types.ModuleType] = [libtriton]
    while pending:
        module = pending.pop()
        yield module
        pending += [child for child in vars(module).values() if isinstance(child, types.ModuleType)]

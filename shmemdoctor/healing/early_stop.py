"""Stops the real compiler once memory is allocated, without copying its list of passes."""

import contextlib
import re
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import triton.compiler
from triton._C import libtriton

from shmemdoctor.system.monkeypatches import Monkeypatches

_LOWERING = "add_to_llvmir"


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
    owner = threading.get_ident()

    def hooked(name: str, add: Callable[..., Any]) -> Callable[..., Any]:
        def add_or_skip(manager: Any, *arguments: Any, **options: Any) -> None:
            if threading.get_ident() != owner:
                add(manager, *arguments, **options)
                return
            if name == _LOWERING and progress.allocation_pass:
                run_passes(manager, progress.module)
                raise Allocated
            if name.startswith("add_allocate_shared_memory"):
                progress.allocation_pass = lambda other: add(other, *arguments, **options)
            if "alloc" in name or not progress.allocation_pass:
                add(manager, *arguments, **options)

        return add_or_skip

    members = ((module, name, add) for module in _pass_modules() for name, add in vars(module).items())
    adders = [(module, name, add) for module, name, add in members if name.startswith("add_")]
    # Without the pass to stop at, skipping the others would ruin the full compile that then has to answer.
    if any(name == _LOWERING for _, name, _ in adders):
        for module, name, add in adders:
            patches.set(module, name, hooked(name, add))


def run_passes(manager: Any, module: Any) -> None:
    with contextlib.suppress(TypeError):  # from 3.6 the run takes a name
        manager.run(module, "allocation")
        return
    manager.run(module)


def module_figure(module: Any, name: str) -> int | None:
    """The dialect is `ttg` from 3.3, and `triton_gpu` before."""
    values = (module.get_int_attr(f"{dialect}.{name}") for dialect in ("ttg", "triton_gpu"))
    return next((int(value) for value in values if value is not None), None)


def scratch_of(module: Any) -> int:
    """From 3.8 the total is worked out only while lowering, so the allocations are added up here."""
    if (total := module_figure(module, "global_scratch_memory_size")) is not None:
        return total
    return sum(map(int, re.findall(r"ttg\.global_scratch_alloc .*?\bnbytes = (\d+)", str(module))))


def _pass_modules() -> Iterator[types.ModuleType]:
    homes: list[Any] = [libtriton, getattr(libtriton, "nvidia", None), getattr(libtriton, "amd", None)]
    pending = [home.passes for home in homes if hasattr(home, "passes")]
    while pending:
        module = pending.pop()
        yield module
        pending += [child for child in vars(module).values() if isinstance(child, types.ModuleType)]

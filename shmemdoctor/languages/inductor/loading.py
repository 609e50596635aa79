"""Has Inductor load a kernel with no compiler and no driver, to see which configs it tries or falls back to."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from shmemdoctor.languages.inductor import flex, internals
from shmemdoctor.languages.triton import compiler_shims
from shmemdoctor.languages.triton.compilation import ModuleCompilation, TritonCompilation
from shmemdoctor.languages.triton.compiler_shims import Request
from shmemdoctor.languages.triton.driver import StandIn
from shmemdoctor.languages.triton.kernel_source import SourceDigest
from shmemdoctor.languages.triton.launch import overflow_error
from shmemdoctor.model import Depth, Device, Excess, Footprint, Problem
from shmemdoctor.store.fixes import DIGEST_LENGTH
from shmemdoctor.system.digests import digest

# It holds the device's index and the settings of the process, none of which reach the compiler.
_DECORATOR = re.compile(r"^@triton_heuristics\.\w+\(.*?^\)\n", re.DOTALL | re.MULTILINE)
OWN_LAUNCHER = dict.fromkeys(("use_static_cuda_launcher", "use_static_triton_launcher"), False)


def code_of(function: Any) -> str:
    """Returns the module that Inductor has written for a kernel, without its autotuner."""
    with open(function.fn.__code__.co_filename, encoding="utf-8") as file:
        module = file.read()
    return _DECORATOR.sub(lambda found: "\n" * found[0].count("\n"), module)


def source_of(code: str) -> str:
    """Returns the digest by which heals and vetoes are found. A launch and its failure must agree on it."""
    return _digest_of(code)[:DIGEST_LENGTH]


def _digest_of(code: str) -> str:
    lines = (line for line in flex.canonical(code).splitlines() if line.strip())
    return digest("\n".join((internals.VERSION, *lines)))


@dataclass(frozen=True)
class GeneratedCompilation(ModuleCompilation):
    is_candidate: bool
    """Max-autotune skips one of its candidates whatever its error."""

    @classmethod
    def of_code(
        cls, request: Request, code: str, device: Device, run_id: str, *, is_candidate: bool = False
    ) -> "GeneratedCompilation":
        source = SourceDigest(_digest_of(code), f"generated {is_candidate}", volatile=False)
        key = TritonCompilation.keyed(request, device.warp_size, run_id, source).key
        return cls(request, key, device.warp_size, code, is_candidate)

    @property
    def stages(self) -> int:
        """A kernel may pipeline its loop by a constant instead of the option."""
        return int(max(self.request.options["num_stages"], self.request.constants.get("NUM_STAGES", 1)))

    def _is_skipped(self, problem: Problem) -> bool:
        return self.is_candidate or (problem.kind == "rejected" and "ptxas" in problem.message.lower())


Overflow = Callable[[GeneratedCompilation], Excess | None]


class _Thread(threading.local):
    is_loading = False


thread = _Thread()


@dataclass
class Loaded:
    """Holds what Inductor has made of one kernel's configs."""

    kernels: list[StandIn]
    """The first is the one whose need an error would print."""
    configs: list[Any]
    launchers: list[Any]
    abandoned: tuple[GeneratedCompilation, Excess] | None
    """Inductor has tried this first, and has made the kernels from it because it overflows."""
    host: "_LoadingHost"

    def launches(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[tuple[Any, ...]]:
        """Returns each config's grid and the arguments of its kernel, as Inductor's own launcher works them out."""
        return [launcher(*arguments, **keywords, stream=0) or self.host.last for launcher in self.launchers]


@dataclass
class _LoadingHost:
    """Plays the driver while Inductor loads a kernel."""

    overflow: Overflow
    overflowed: list[tuple[GeneratedCompilation, Excess]] = field(default_factory=list)
    has_fit: bool = False
    last: tuple[Any, ...] = ()
    is_launching: bool = True

    def load(self, kernel: StandIn) -> None:
        """Only a pipelined kernel is tried again, so no other keeps the script waiting for its figure."""
        compilation: Any = kernel.compilation
        passed = self.overflow(compilation) if compilation.stages > 1 and not self.has_fit else None
        if passed:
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
    """Loads a copy of the autotuner, which is itself left as it is."""
    code = code_of(autotuner.fn)
    host = _LoadingHost(overflow)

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
    complete = getattr(autotuner, "_get_args_with_constexprs", None)  # torch 2.8 passes the tiles too
    if not complete:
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

"""Keeps the compiler from repeating its work, for configs that differ only in their stages and for a binary."""

import contextlib
import ctypes
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import triton.compiler
from triton._C import libtriton

from shmemdoctor.healing import early_stop
from shmemdoctor.languages.triton.compiler_shims import Request
from shmemdoctor.system.monkeypatches import Monkeypatches

_BEFORE_LOWERING = ("ttir", "ttgir")
_fork = ctypes.PyDLL(None).fork  # `os.fork` would run the handlers of the program and of its libraries


class Reuse:
    """Follows one compile, and notes its IR with layouts and pipelines."""

    text = ""

    def install(self, patches: Monkeypatches, request: Request) -> None:
        """Changes how the compile will go."""

    def on_stage(self, stage: str, module: Any) -> None:
        if stage == "llir":
            self.text = str(module)


class Branches(Reuse):
    """Compiles for several values of `num_stages` at once, by forking where the compiler first reads that option.

    Nothing before can depend on it, and a fork has the very module that its own compile would have made. A copy would
    list each value's uses in another order, which some passes go by. The forks run one after another.
    """

    def __init__(self, depths: Sequence[int]) -> None:
        self._depths = depths
        self.served = list(range(len(depths)))
        """This process's result holds for the depths at these indices."""
        self.is_fork = False
        self._module: Any = None
        self._filling = self._finished = self._rest = None
        self._diversion = contextlib.ExitStack()

    def install(self, patches: Monkeypatches, request: Request) -> None:
        options = triton.compiler.make_backend(request.target).parse_options(dict(request.options))
        stages = property(self._read, lambda options, depth: vars(options).update(num_stages=depth))
        patches.set(type(options), "num_stages", stages)
        patches.callback(self._diversion.close)

    def on_stage(self, stage: str, module: Any) -> None:
        super().on_stage(stage, module)
        self._diversion.close()
        self._module = module if stage == "ttgir" else None
        if stage == "ttgir":
            self._diversion.enter_context(early_stop.diverting(self._divert))

    def _divert(self, name: str, call: Callable[..., Any], manager: Any, *arguments: Any, **options: Any) -> Any:
        self._filling = None if name == "run" else manager
        return call(self._rest if manager is self._finished else manager, *arguments, **options)

    def _read(self, options: Any) -> int:
        others, self.served = self.served[1:], self.served[:1]
        if others and self._module is not None and early_stop.is_stopping():
            self._run_passes_so_far()
            self._branch(others)
        return self._depths[self.served[0]]

    def _run_passes_so_far(self) -> None:
        """A pass manager cannot be emptied, so another takes its place."""
        if (manager := self._filling) is not None:
            early_stop.run_passes(manager, self._module)
            self._finished, self._rest = manager, libtriton.ir.pass_manager(self._module.context)
        early_stop.end_threads(self._module.context)

    def _branch(self, others: list[int]) -> None:
        for index in others:
            pid = _fork()
            if pid == 0:
                self.served, self.is_fork = [index], True
                return
            if pid > 0:
                os.waitpid(pid, 0)


class LaidOut(Reuse):
    """Keeps the IR that an allocation has seen for the rest of a probe, so that its binary is only lowered from it."""

    def __init__(self, scratch: str, key: str) -> None:
        self._path = Path(scratch, f"laid-out-{key}")

    def keep(self, text: str, shared: int | None) -> None:
        with contextlib.suppress(OSError):
            self._path.write_bytes(zlib.compress(f"{shared}\n{text}".encode(), 1))

    def load(self) -> bool:
        try:
            shared, _, self.text = zlib.decompress(self._path.read_bytes()).decode().partition("\n")
        except (OSError, zlib.error):
            return False
        self.shared = int(shared)
        return True

    def install(self, patches: Monkeypatches, request: Request) -> None:
        def skip_stages(add_stages: Any, backend: Any, stages: dict[str, Any], *arguments: Any, **options: Any) -> None:
            add_stages(backend, stages, *arguments, **options)
            stages.update({name: lambda module, _: module for name in _BEFORE_LOWERING if name in stages})

        patches.set(type(request.source), "make_ir", lambda *given: early_stop.parsed(self.text, "ttgir", given[-1]))
        patches.wrap(type(triton.compiler.make_backend(request.target)), "add_stages", skip_stages)

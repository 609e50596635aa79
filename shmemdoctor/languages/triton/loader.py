"""Loads and launches Triton's kernels on the local GPU, with Triton's own checks against the driver's limits."""

import functools
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import triton
from triton.runtime.autotuner import OutOfResources

from shmemdoctor.healing import kernels, rebuilding
from shmemdoctor.healing.healer import ASSEMBLERS, Healer, HealPolicy
from shmemdoctor.healing.room import REAL_LIMIT
from shmemdoctor.healing.triton_hooks import hook_loading
from shmemdoctor.languages.common import assigned
from shmemdoctor.languages.interface import CaptureOptions, Launcher
from shmemdoctor.languages.triton import capture, compiler_shims
from shmemdoctor.languages.triton.compilation import TritonCompilation
from shmemdoctor.languages.triton.compiler_shims import target_of
from shmemdoctor.languages.triton.fixes import guard_admissions
from shmemdoctor.languages.triton.launcher_shims import Call, OtherLaunchError, bound_arguments, grid_of, variable_names
from shmemdoctor.languages.triton.override import Override
from shmemdoctor.model import Device, Footprint, Observation, Recipe
from shmemdoctor.ptx import with_all_registers
from shmemdoctor.store.fixes import EditEntry
from shmemdoctor.system.monkeypatches import Monkeypatches

_HUGE = 15_000  # lines of PTX
HEALER = Healer(HealPolicy(), remembers=False)
"""This is `run`'s own healer. It heals what its policy names as that loads, and the rest when told to."""


def aim_driver(patches: Monkeypatches, device: Device) -> None:
    """Makes Triton generate code for `device`, and refuse a kernel that passes its limit."""
    driver = triton.runtime.driver.active
    # Fixed even for the card itself: a kernel can ask for the target while a fork compiles it.
    patches.set(driver, "get_current_target", lambda: target_of(device))
    if device.local_index is None:
        real = functools.cache(driver.utils.get_device_properties)

        def properties(_index: int) -> dict[str, Any]:
            return {**real(0), "max_shared_mem": device.shared_memory, REAL_LIMIT: real(0)["max_shared_mem"]}

        patches.set(driver.utils, "get_device_properties", properties)


def load_all_from_ptx(patches: Monkeypatches) -> None:
    """The driver takes PTX where it takes a binary, and compiles it for the card that it has."""

    def load(initialise: Any, compiled: Any) -> None:
        if getattr(compiled, "module", None) is None:
            compiled.kernel = compiled.asm["ptx"].encode()
        initialise(compiled)

    patches.wrap(triton.compiler.CompiledKernel, "_init_handles", load)


def assemble_for(patches: Monkeypatches, host: Device) -> None:
    """Makes ptxas write its binary for the card that is there, so the driver need not compile the PTX once more.

    ptxas still refuses what the PTX's own target lacks. Every cache keeps these binaries under keys of their own.
    """
    card = triton.compiler.make_backend(target_of(host))
    assemble = card.make_cubin

    def make_cubin(_own: Any, _backend: Any, ptx: str, metadata: Any, options: Any, _arch: int) -> Any:
        # Without the hint, a newer card's ptxas takes minutes over the huge kernels of a T4.
        if ptx.count("\n") > _HUGE:
            ptx = with_all_registers(ptx)
        return assemble(ptx, metadata, options, card.target.arch)

    patches.wrap(type(card), "make_cubin", make_cubin)
    patches.wrap(type(card), "hash", lambda own, backend: f"{own(backend)}-on-{host.arch}")
    ASSEMBLERS.append(host.arch)


class _Thread(threading.local):
    heals = True


class TritonLoader:
    def __init__(self, options: CaptureOptions) -> None:
        self._options, self._folder = options, os.path.join(options.folder, "triton")
        self._built: dict[str, Any] = {}
        self._loadable: dict[str, Any] = {}
        self._overrides: dict[tuple[int, str], Override] = {}
        self._recording = threading.RLock()
        self._thread = _Thread()

    def install(self, patches: Monkeypatches) -> "TritonLoader":
        compiler_shims.use_folder(self._folder)
        aim_driver(patches, self._options.device)
        if self._options.host and self._options.host.arch != self._options.device.arch:
            load_all_from_ptx(patches)
        HEALER.policy.prefer = self._options.prefer
        hook_loading(patches, HEALER)
        return self

    def build(self, compilation: TritonCompilation) -> Any:
        if compilation.key not in self._built:
            compiler_shims.use_folder(self._folder)
            self._built[compilation.key] = compilation.request.compile()
        return self._built[compilation.key]

    def load(self, compilation: TritonCompilation, *, heals: bool = False) -> tuple[Observation, Exception | None]:
        try:
            compiled = self.loadable(compilation) if heals else self.build(compilation)
            compiled._init_handles()
        except OutOfResources as error:
            return Observation(False, error.required, error.limit, f"OutOfResources: {error}"), error
        return Observation(True, compiled.metadata.shared, self._options.device.shared_memory), None

    def loadable(self, compilation: TritonCompilation) -> Any:
        """Returns the kernel, healed if need be. That is a copy, so that another launch still sees the overflow."""
        if compilation.key not in self._loadable:
            request = compilation.request
            with HEALER.insisting(request.name):
                try:
                    compiled = self.build(compilation)
                except Exception as error:
                    compiled = rebuilding.recompile(HEALER, request.source, request.target, request.options, error)
                    if compiled is None:
                        raise
                compiled = kernels.unloaded_copy(compiled)
                compiled._init_handles()
            self._loadable[compilation.key] = compiled
        return self._loadable[compilation.key]

    def as_written(self) -> AbstractContextManager[None]:
        return assigned(self._thread, heals=False)

    def launcher(self, compilation: TritonCompilation, call: Call) -> Launcher:
        """Returns what makes a call to the JIT function with this kernel."""
        values = bound_arguments(call)
        names = values if hasattr(call.layer, "device_caches") else variable_names(call.layer)  # the first from 3.3
        grid, arguments = grid_of(call), [values[name] for name in names]
        if not self._thread.heals:
            as_written = self.build(compilation)
            return lambda: as_written[grid](*arguments)
        compiled = self.loadable(compilation)

        def launch() -> None:
            with HEALER.insisting(compilation.request.name):  # a long grid is healed only as it is launched
                compiled[grid](*arguments)

        return launch

    def edited_launcher(self, call: Call, recipe: Recipe) -> Launcher | None:
        """Gives the script's call to the override that `run --fixes` would make of the recipe, and records its launch.

        So what is executed is what a fixes file gives. Returns None if the override refuses the call.
        """
        with self._recording:  # threads share the override, and one must not record the launch of another
            made = self._recorded(self._override(call.layer, recipe), call)
        if made is None:
            return None
        stand_in, changed = made
        return self.launcher(stand_in.compilation, changed)

    def _recorded(self, override: Override, call: Call) -> tuple[Any, Call] | None:
        made = []

        def record(run: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            with capture.muted():
                kernel = run(*arguments, **keywords)
            made.append((kernel, Call(override.admission.function, arguments, keywords)))
            return kernel

        try:
            if not override.matches(call.arguments, call.keywords, is_exact=True):
                return None
            with Monkeypatches() as patches:
                patches.wrap(override.admission.function, "run", record)
                override.launch(call.arguments, call.keywords)
        except OtherLaunchError:
            return None
        return made[-1]  # any earlier one was a dry run

    def _override(self, layer: Any, recipe: Recipe) -> Override:
        key = id(layer), repr(recipe)  # the override keeps the layer alive
        if key not in self._overrides:
            guard_admissions()
            device = self._options.device
            entry = EditEntry(recipe, device.arch, triton.__version__, limit=device.shared_memory)
            # With no figures, it takes only the specialization for which the recipe was found.
            self._overrides[key] = Override(layer, entry, lambda *_: Footprint(), (), tell=lambda _: None)
        return self._overrides[key]

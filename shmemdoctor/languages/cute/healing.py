"""Brings CuTe DSL's overflows to the healer, as a function is compiled. The DSL's own caches get no healed module."""

import functools
import importlib
import inspect
from dataclasses import dataclass, field, replace
from typing import Any

from shmemdoctor.healing import remembered, telling
from shmemdoctor.healing.healer import Healer, sparing, tell_started
from shmemdoctor.healing.room import Room, UnhealableError
from shmemdoctor.languages.cute import internals, modules, swapping
from shmemdoctor.model import Heal
from shmemdoctor.system.digests import digest
from shmemdoctor.system.monkeypatches import Monkeypatches


def install(patches: Monkeypatches, healer: Healer) -> None:
    if not internals.moved_hook():
        hooks = _Hooks(healer)
        patches.wrap(internals.find(internals.LAUNCHER), "launch", hooks.note_name)
        patches.wrap(internals.find(internals.DSL), "compile_and_cache", hooks.compile)


class _Healed(BaseException):
    """Carries a healed module out of the DSL, which would catch an Exception, and cache the one as written."""


@dataclass
class _Hooks:
    healer: Healer
    _names: dict[str, str] = field(default_factory=dict)
    """This has the author's name for each kernel's symbol."""
    _healed: dict[str, Any] = field(default_factory=dict)
    """A function is traced at each direct call. This has the compiled one for each trace's hash."""

    def note_name(self, launch: Any, launcher: Any, /, *arguments: Any, **keywords: Any) -> Any:
        result = launch(launcher, *arguments, **keywords)
        self._names[launcher._launch_name] = internals.name_of(launcher.funcBody)
        return result

    def compile(self, compile_: Any, dsl: Any, /, *arguments: Any, **keywords: Any) -> Any:
        call = inspect.signature(compile_).bind(dsl, *arguments, **keywords)
        given, target = call.arguments, internals.target_of(dsl)
        if given["module_hash"] in self._healed:
            return self._healed[given["module_hash"]]
        if given["no_jit_engine"] or not (dsl.num_kernels and dsl._runtime_can_run_compiled(dsl.envar.arch, target)):
            return compile_(*call.args, **call.kwargs)  # it is not to run here
        traced = swapping.Traced.of(dsl, given)
        try:
            with Monkeypatches() as patches, telling.afterwards():  # the DSL swallows the output of a failed compile
                patches.wrap(dsl.compiler_provider, "jit", functools.partial(self._jit, traced))
                return compile_(*call.args, **call.kwargs)
        except _Healed as stopped:
            lowered = stopped.args[0]
        except Exception as error:
            needs = {symbol: refusal.size for symbol, refusal in modules.overflows_in(error).items()}
            lowered = self._heal(traced, needs, type(error).__name__) if needs else None
            if lowered is None:
                raise
        function = _compile_as(lowered, compile_, dsl, call)
        if given["module_hash"]:
            self._healed[given["module_hash"]] = function
        return function

    def _jit(self, traced: swapping.Traced, jit: Any, module: Any, *rest: Any, **given: Any) -> Any:
        """Every module that is to run comes here, also from the DSL's files."""
        needs = modules.oversized_in(str(module))
        if needs and (lowered := self._heal(traced, needs, "DSLCudaRuntimeError")):
            raise _Healed(lowered)
        return jit(module, *rest, **given)

    def _heal(self, traced: swapping.Traced, needs: dict[str, int], error_name: str) -> str | None:
        """Returns the lowered module in which every kernel fits. If there is none, the user has been told why."""
        symbol, need = next(iter(needs.items()))
        name = self._names.get(symbol, symbol)
        with sparing(name):
            if not self.healer.wants(name, error_name):
                return None
            room = current_room()
            tell_started(name, telling.overflow(need, room.limit))
            key = remembered.key_of(digest(traced.bytecode), traced.pipeline, internals.version(), room)
            built = known = remembered.recall(key)
            if built is None:
                try:
                    text, heals = swapping.build(traced, room)
                except UnhealableError as error:
                    telling.gave_up(name, str(error))
                    return None
                about = {"name": name, "target": {"arch": traced.arch}}
                built = remembered.Built(_together(list(heals.values())), about, text, b"")
                remembered.remember(key, built)
            self.healer.announce(name, built.heal, is_remembered=known is not None)
            return built.assembly
        return None


def _together(heals: list[Heal]) -> Heal:
    most = max(heals, key=lambda heal: heal.swapped)
    return replace(most, space=sum(heal.space for heal in heals))


def _compile_as(lowered: str, compile_: Any, dsl: Any, call: inspect.BoundArguments) -> Any:
    """Has the DSL make its function of a module that is lowered already."""

    def run_passes(original: Any, module: Any, _pipeline: str, *rest: Any, **given: Any) -> Any:
        modules.replace_contents(module, lowered)
        return original(module, modules.NO_PASSES, *rest, **given)

    call.arguments["no_cache"] = True
    with Monkeypatches() as patches:
        patches.wrap(dsl.compiler_provider, "compile", run_passes)
        return compile_(*call.args, **call.kwargs)


def current_room() -> Room:
    """The DSL takes its target from the first GPU too."""
    runtime = importlib.import_module("cutlass.base_dsl.runtime.cuda")
    names = ("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", "MULTIPROCESSOR_COUNT")
    attributes = (getattr(runtime.cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}") for name in names)
    return Room.of(None, *map(runtime.get_device_attribute, attributes))

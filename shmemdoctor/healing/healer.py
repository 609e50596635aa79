"""Decides which overflows are the tool's to heal, and heals them. The builder is loaded only for the first."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shmemdoctor.errors import ShmemdoctorError
from shmemdoctor.healing import kernels, telling
from shmemdoctor.healing.telling import Message
from shmemdoctor.source import sites
from shmemdoctor.system import debug

if TYPE_CHECKING:
    from shmemdoctor.healing.remembered import Built
    from shmemdoctor.model import Choice
    from shmemdoctor.store.fixes import EditEntry, HealEntry

# Code in these places tries several binaries, and goes on without those that fail.
_CHOOSERS = ("/torch/_inductor/runtime/triton_heuristics.py", "/helion/autotuner/")
# These are read at the start, since torch sets one of them itself at some starts, and not at others.
ASSEMBLERS = [os.environ.get(name) for name in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")]
"""These tell apart the binaries of one PTX. A card that passes for another adds its own architecture."""


@dataclass
class HealPolicy:
    """Holds what the user has asked to have healed in this process."""

    covers_all: bool = False
    named: set[str] = field(default_factory=set)
    """A fixes file has a heal for each of these kernels."""
    always: set[str] = field(default_factory=set)
    """These are healed even where the program catches their error."""
    prefer: "Choice | None" = None
    write_fixes: str | None = None

    def covers(self, name: str) -> bool:
        return self.covers_all or name in self.named or name in self.always

    def save(self, entry: "EditEntry | HealEntry") -> None:
        """Adds an entry to the fixes file. This happens in the middle of a launch, which nothing here may stop."""
        from shmemdoctor.store.fixes import add_fixes

        try:
            add_fixes([entry], (), Path(self.write_fixes or ""))
        except ShmemdoctorError as error:
            telling.warn(Message.HEAL_NOT_SAVED.text(error=error))


class _Thread(threading.local):
    is_choosing = False
    """Says whether Triton's autotuner is trying a config."""
    skipped: int | None = None
    """This is the need of the last kernel that was left to it."""
    assembly = ""
    """This is the code of the last heal."""
    insists_as: str | None = None
    """Where a chooser has found nothing, this is the name under which its kernels are healed after all."""


@dataclass
class Healer:
    policy: HealPolicy
    remembers: bool = True
    thread: _Thread = field(default_factory=_Thread)
    _lock: "threading.RLock" = field(default_factory=threading.RLock)
    _hopeless: set[str | None] = field(default_factory=set)

    def load(self, kernel: Any, load: Callable[[Any], None]) -> None:
        """Loads a kernel with Triton's own `load`, after giving it a binary that fits if it needs one."""
        room = kernels.current_room()
        if kernels.trouble_of(kernel, room):
            with self._lock:
                trouble = kernels.trouble_of(kernel, room)  # another thread may have healed it meanwhile
                if trouble and not self._load_healed(kernel, trouble, load):
                    _refuse(kernel, load)
        load(kernel)

    def recompile(self, source: Any, target: Any, options: dict[str, Any], error: Exception) -> Any:
        """Returns a kernel with fewer stages in place of one that has failed in the backend, or None."""
        name, kind = kernels.name_of(source), type(error).__name__
        # Triton's own autotuner skips a config for an error of ptxas, and ends at any other.
        is_skipped = self._is_on_trial() and (kind == "PTXASError" or not self.thread.is_choosing)
        if is_skipped or not self.wants(name, kind):
            return None
        trouble = f"does not compile ({telling.brief(error)})"
        with self._lock:
            found = self._built(name, trouble, source, target, options, is_broken=True)
        if found is None:
            return None
        self._announce(name, *found)
        return kernels.new_kernel(source, target, found[0])

    def wants(self, kernel: str, error_name: str, name: str | None = None) -> bool:
        """Tells whether a failure is to be healed. The policy knows the kernel by `name`, if that is another."""
        from shmemdoctor.source.catching import tries_another_way

        name = name or kernel
        if self.thread.insists_as or name in self.policy.always:
            return True
        if not self.policy.covers(name):
            debug.log("search", f"nobody has asked to have {name} healed")
            return False
        with sparing(kernel):
            if not tries_another_way(error_name):
                return True
            _tell_left_to_caller(kernel, name)
        return False

    @contextlib.contextmanager
    def insisting(self, name: str) -> Iterator[None]:
        """Inside this block every overflow is healed, since the chooser that meets it has found nothing that fits."""
        debug.log("search", f"no config of {name} works, so some are healed")
        before, self.thread.insists_as = self.thread.insists_as, name
        try:
            yield
        finally:
            self.thread.insists_as = before

    def _is_on_trial(self) -> bool:
        if self.thread.insists_as:
            return False
        return self.thread.is_choosing or any(place in path for path in sites.paths() for place in _CHOOSERS)

    def _load_healed(self, kernel: Any, trouble: str, load: Callable[[Any], None]) -> bool:
        if self._is_on_trial():
            self.thread.skipped = kernel.metadata.shared
            debug.log("search", f"a config that {trouble} is left to its autotuner")
            return False
        name = kernels.name_of(kernel.src)
        if not self.wants(name, "OutOfResources"):
            return False
        found = self._built(name, trouble, kernel)
        if found is None:
            return False
        built, is_remembered = found
        healed = kernels.fields_with(built, kernel.metadata.target, getattr(kernel, "so_far", kernel).asm)
        as_written = dict(vars(kernel))
        vars(kernel).update({"metadata_group": {}} | as_written | healed)  # an unfinished kernel has no files
        try:
            load(kernel)
        except RuntimeError as error:  # the driver's, as when there is no memory left for the swap space
            kernel.__dict__ = as_written
            space = f", with {built.heal.space} B of swap space," if built.heal.space else ""
            telling.gave_up(name, f"its new binary{space} could not be loaded ({error})")
            return False
        self._announce(name, built, is_remembered)
        return True

    def _built(self, name: str, trouble: str, *given: Any, is_broken: bool = False) -> "tuple[Built, bool] | None":
        """Returns the heal and whether it was remembered. If there is none, the user has been told why.

        `given` is the compiled kernel, or the source, target and options of one that `is_broken`.
        """
        with sparing(name):
            from shmemdoctor.healing import building, lowering, remembered

            key = None
            try:
                program = lowering.FirstIr.of_source(*given) if is_broken else lowering.FirstIr.of_kernel(*given)
                room = kernels.current_room()
                key = remembered.key_of(program.identity, ASSEMBLERS, room, self.policy.prefer == "smallest", is_broken)
                if key in self._hopeless:
                    debug.log("search", f"healing {name} has failed before, and is not tried again")
                    return None
                tell_started(name, trouble)
                built = remembered.recall(key) if self.remembers else None
                debug.log("search", f"the heal of {name} is {'remembered' if built else 'to be built'} as {key}")
                if built:
                    return built, True
                built = building.build(program, room, self.policy.prefer, is_broken=is_broken)
            except lowering.UnhealableError as error:
                self._hopeless.add(key)
                telling.gave_up(name, str(error))
                return None
            if self.remembers:
                remembered.remember(key, built)
            return built, False
        return None

    def _announce(self, kernel: str, built: "Built", is_remembered: bool) -> None:
        self.thread.assembly = built.assembly
        telling.healed(kernel, built.heal, is_remembered=is_remembered)
        if self.policy.write_fixes:
            from shmemdoctor.store.fixes import HealEntry

            name = self.thread.insists_as or kernel
            self.policy.save(HealEntry(name, name in self.policy.always, telling.summary_of(built.heal)))


@contextlib.contextmanager
def sparing(kernel: str) -> Iterator[None]:
    """Whatever goes wrong in this block, the program gets its own error and no other."""
    try:
        yield
    except Exception as error:
        if kernels.is_the_programs(error):
            raise
        telling.gave_up(kernel, f"healing it failed ({telling.brief(error)})")


def tell_started(kernel: str, trouble: str) -> None:
    telling.say(Message.HEALING.text(place=_place_of(kernel), trouble=trouble))


@functools.cache
def _tell_left_to_caller(kernel: str, name: str) -> None:
    """`name` is the one that `--always` takes for this kernel."""
    telling.say(Message.LEFT_TO_CALLER.text(place=_place_of(kernel), name=name))


def _place_of(kernel: str) -> str:
    frame = next(sites.authored_frames(), None)
    if frame is None:  # as on autograd's thread, for a kernel that Inductor has generated
        return kernel
    site = f"{frame.f_code.co_filename}:{frame.f_lineno}"
    with contextlib.suppress(OSError):  # the working folder may be gone
        site = sites.Sites(os.getcwd()).shorten(site)
    return f"{kernel} at {site.rpartition('-packages' + os.sep)[2]}"


def _refuse(kernel: Any, load: Callable[[Any], None]) -> None:
    """Raises Triton's own error. From 3.5 the kernel would raise that for good, though a later load may be healed."""
    if hasattr(kernel, "so_far"):  # Triton would first make its launcher, for which it had to be finished
        raise kernels.refusal_of(kernel, kernels.current_room())
    try:
        load(kernel)
    finally:
        vars(kernel)["_run"] = None

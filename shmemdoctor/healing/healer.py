"""Decides which failures are the tool's to heal, in any language. It imports no compiler."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from shmemdoctor.errors import ShmemdoctorError
from shmemdoctor.healing import blame, telling
from shmemdoctor.healing.telling import Message
from shmemdoctor.source import sites
from shmemdoctor.system import debug

if TYPE_CHECKING:
    from shmemdoctor.model import Choice, Heal
    from shmemdoctor.store.fixes import EditEntry, HealEntry

# Code in these places tries several binaries, and goes on without those that fail.
_INDUCTOR, _HELION = "/torch/_inductor/runtime/triton_heuristics.py", "/helion/autotuner/"
TIMERS = ("_inductor/select_algorithm.py", "_inductor/autotune_process.py", "_inductor/scheduler.py")
"""Code in these files times kernels that may never be used."""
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
    lock: "threading.RLock" = field(default_factory=threading.RLock)
    hopeless: set[str | None] = field(default_factory=set)
    """Building the heals with these keys has failed."""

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
        before, self.thread.insists_as = self.thread.insists_as, name
        try:
            yield
        finally:
            self.thread.insists_as = before

    def announce(self, kernel: str, heal: "Heal", *, is_remembered: bool) -> None:
        """Tells the user of a heal that has been loaded, and notes it in the fixes file if one is being written."""
        telling.healed(kernel, heal, is_remembered=is_remembered)
        if self.policy.write_fixes:
            from shmemdoctor.store.fixes import HealEntry

            name = self.policy_name(kernel)
            self.policy.save(HealEntry(name, name in self.policy.always, telling.summary_of(heal)))

    def is_on_trial(self) -> bool:
        """Tells whether the running code would go on without a kernel that does not load."""
        if self.thread.insists_as:
            return False
        return self.thread.is_choosing or _is_below(_INDUCTOR, _HELION)

    def is_dispensable(self) -> bool:
        """Tells whether it would go on after any error. Triton's and Inductor's autotuners end at most."""
        return not self.thread.insists_as and _is_below(_HELION, *TIMERS)

    def wants_launch(self, kernel: str) -> bool:
        """Tells whether a kernel that loads, and that the driver would refuse to launch, is to be healed."""
        return not self.is_dispensable() and self.wants(kernel, "RuntimeError", self.policy_name(kernel))

    def policy_name(self, kernel: str) -> str:
        """Returns the name by which the policy knows the kernel that is being compiled or launched."""
        from shmemdoctor.model.launch import COMPILED

        return self.thread.insists_as or (COMPILED if _is_below(_INDUCTOR) else kernel)


def _is_below(*places: str) -> bool:
    return any(place in path for path in sites.paths() for place in places)


@contextlib.contextmanager
def sparing(kernel: str) -> Iterator[None]:
    """Whatever goes wrong in this block, the program gets its own error and no other."""
    try:
        yield
    except Exception as error:
        if blame.is_the_programs(error):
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

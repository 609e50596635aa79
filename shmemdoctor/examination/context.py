"""Holds what every process of one run knows."""

import contextlib
import functools
import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from shmemdoctor.languages.interface import CaptureOptions, Language
from shmemdoctor.model import Device, Notice, Veto
from shmemdoctor.options import Options
from shmemdoctor.protocol import Channel, Noticed, Plan, Task
from shmemdoctor.source.sites import Sites, is_installed
from shmemdoctor.system import locks
from shmemdoctor.system.processes import pause_after

_LOCAL_WORLD_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_GONE_ON_A_GPU = ("device-query", "unsupported", "host-tensor", "decided-by-timing")
_ASKS_FOR_AN_EDIT = (*_GONE_ON_A_GPU, "cuda-extension")
_LAUNCHER = re.compile(
    r"(?:torchrun|torch\.distributed|accelerate|deepspeed)\b.*? --(?:nproc.per.node|num.processes|num.gpus)[ =](\d+)"
)


@dataclass
class Scope:
    """Holds the process that runs the user's code, the test that it is in, if any, and what has been said of that."""

    pid: int = 0
    test: str | None = None
    said: set[Noticed] = field(default_factory=set)
    faults: list[BaseException] = field(default_factory=list)
    is_muted: Callable[[], bool] = bool
    """Tells whether the program has been asked to stop, so that what goes wrong in it now is no finding."""
    is_superseded: Callable[[], bool] = bool
    """Tells whether a later round has taken the place of this process's, so that its gaps no longer count."""


@dataclass(frozen=True)
class Context:
    plan: Plan
    task: Task
    channel: Channel
    sites: Sites
    languages: Mapping[str, Language]
    scope: Scope = field(default_factory=Scope)
    learnt: list[Veto] = field(default_factory=list)
    """A process that waits for its examiners keeps their vetoes here, for the next ones."""

    @property
    def options(self) -> Options:
        return self.plan.options

    @property
    def vetoes(self) -> tuple[Veto, ...]:
        return (*self.options.vetoes, *self.task.rerun.vetoes, *self.learnt)

    @property
    def device(self) -> Device:
        return self.task.device

    @property
    def in_script(self) -> bool:
        """This is true in every process of the program, and false in this tool's forks of them."""
        return os.getpid() == self.scope.pid

    @property
    def gpus(self) -> int:
        """A launcher tells its workers how many they are, and is told so itself by a flag."""
        program = self.task.program
        flag = _LAUNCHER.search(" ".join((program.target, *program.arguments, *sys.orig_argv)))
        sizes = (*(os.environ.get(name, "") for name in _LOCAL_WORLD_SIZES), flag[1] if flag else "")
        return self.options.gpus or next((int(size) for size in sizes if size.isdecimal()), 1) or 1

    def capture_options(self, folder: str | os.PathLike[str]) -> CaptureOptions:
        run_id = f"{self.plan.folder} {self.channel.task}"
        task, options = self.task, self.options
        tune = (*options.tune, *task.tune)
        return CaptureOptions(
            self.device, self.sites, str(folder), run_id, tune, task.host, task.rerun.pastes, options.prefer
        )

    def gap(self, code: str, message: str, site: str | None = None, advice: str | None = None) -> None:
        if code in _ASKS_FOR_AN_EDIT and site and is_installed(site):
            advice = _advice_in_library(site, can_execute=code in _GONE_ON_A_GPU and not self.task.host)
        self._say("gap", code, message, site, advice)

    def unanswered(self, what: str, site: str | None = None) -> None:
        """This is said at the touch, since the script may catch the error and go on as if there were no GPU."""
        message = f"{what} needs a real GPU, so the script may have taken another path than it would there"
        site = self.sites.here() if site is None else site or None
        self.gap("device-query", message, site, "ask torch.cuda instead, or use --execute on a GPU")

    def fault(self, error: BaseException) -> None:
        """This is said at once, since the script may catch the error and go on by another path."""
        self.scope.faults.append(error)
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = f"shmemdoctor itself failed with {error!r:.300} in {os.path.basename(place.filename)}:{place.lineno}"
        self.gap("tool-fault", message, self.sites.here(), "the script is not at fault: please report this")

    @contextlib.contextmanager
    def blame(self) -> Iterator[None]:
        """Nothing in this block should raise an error, so any is this tool's fault."""
        try:
            yield
        except Exception as error:
            self.fault(error)
            raise

    def warn(self, code: str, message: str, site: str | None = None, advice: str | None = None) -> None:
        self._say("warning", code, message, site, advice)

    def _say(
        self, kind: Literal["gap", "warning"], code: str, message: str, site: str | None, advice: str | None
    ) -> None:
        if (self.in_script and self.scope.is_muted()) or self.scope.is_superseded():
            return
        tests = (self.scope.test,) if self.scope.test else ()
        if (event := Noticed(Notice(code, message, site, advice, tests), kind)) not in self.scope.said:
            self.scope.said.add(event)
            self.channel.send(event)


def _advice_in_library(site: str, *, can_execute: bool) -> str:
    """Nobody can be asked to edit a line of an installed library."""
    library = re.split(r"[/.:]", site.rpartition("-packages/")[2])[0]
    way = f"this is inside {library}: choose a backend or a setting that does without it, if there is one"
    return f"{way}, or check with --execute on a machine that has a GPU" if can_execute else way


class Outlook:
    """Tells the examiners of a run whether one of its launches fails, so that `scan` compiles no more binaries.

    That saves an eighth of the processor time of a scan of two GPUs: it takes 92 s with this, and 105 s without.
    A process that may yet find a failure holds a shared lock, which ends with it and is not passed to its forks.
    """

    def __init__(self, folder: Path) -> None:
        self._failure, self._trial, self._path = folder / "failure", folder / "trial", folder / "outlook"

    @functools.cached_property
    def _lock(self) -> int:
        return os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)

    def keep_open(self) -> None:
        locks.lock_byte(self._lock, shared=True)

    def note_trial(self) -> None:
        """The script only tries a launch, so from here on a failure may be one that it gets past."""
        self._trial.touch()

    def note_failure(self) -> None:
        if not self._trial.exists():
            self._failure.touch()

    @property
    def has_failure(self) -> bool:
        return self._failure.exists()

    def wait(self, heartbeat: Callable[[], object]) -> None:
        """Waits until there is a failure, or no other process can find one."""
        locks.unlock(self._lock, 0)
        started = time.monotonic()
        while not self.has_failure and locks.is_locked(self._lock, 0):
            heartbeat()
            time.sleep(pause_after(started))

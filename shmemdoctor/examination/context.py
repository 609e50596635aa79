"""Holds what every process of one run knows."""

import contextlib
import os
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from shmemdoctor.languages.interface import CaptureOptions, Language
from shmemdoctor.model import Device, Notice, Veto
from shmemdoctor.protocol import Channel, Noticed, Plan, Task
from shmemdoctor.source.sites import Sites


@dataclass
class Scope:
    """Holds the process that runs the user's code, the test that it is in, if any, and what has been said of that."""

    pid: int = 0
    test: str | None = None
    said: set[Noticed] = field(default_factory=set)
    faults: list[BaseException] = field(default_factory=list)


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
    def vetoes(self) -> tuple[Veto, ...]:
        return (*self.task.vetoes, *self.learnt)

    @property
    def device(self) -> Device:
        return self.task.device

    @property
    def in_script(self) -> bool:
        """This is false in a fork of the script, whether the script's own or an examiner."""
        return os.getpid() == self.scope.pid

    def capture_options(self, folder: str | os.PathLike[str]) -> CaptureOptions:
        run_id = f"{self.plan.folder} {self.channel.task}"
        return CaptureOptions(self.device, self.sites, str(folder), run_id, self.task.tune, self.task.host)

    def gap(self, code: str, message: str, site: str | None = None, advice: str | None = None) -> None:
        self._say("gap", code, message, site, advice)

    def unanswered(self, what: str, site: str | None = None) -> None:
        """This is said at the touch, since the script may catch the error and go on as if there were no GPU."""
        message = f"{what} needs a real GPU, so the script may have taken another path than it would there"
        self.gap(
            "device-query", message, site or self.sites.here(), "ask torch.cuda instead, or use --execute on a GPU"
        )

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
        tests = (self.scope.test,) if self.scope.test else ()
        if (event := Noticed(Notice(code, message, site, advice, tests), kind)) not in self.scope.said:
            self.scope.said.add(event)
            self.channel.send(event)

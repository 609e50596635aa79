"""What every process of one run knows."""

from dataclasses import dataclass, field
from typing import Literal

from shmemdoctor.model import Device, Notice
from shmemdoctor.probe.sites import Sites
from shmemdoctor.protocol import Channel, Noticed, Plan, Task


@dataclass
class Scope:
    """The test that is running, if any, and what has been said of it."""

    test: str | None = None
    said: set[Noticed] = field(default_factory=set)


@dataclass(frozen=True)
class Context:
    plan: Plan
    task: Task
    channel: Channel
    sites: Sites
    build: str
    """Identifies this installation of Triton."""
    scope: Scope = field(default_factory=Scope)

    @property
    def device(self) -> Device:
        return self.task.device

    def gap(self, code: str, message: str, site: str | None = None, advice: str | None = None) -> None:
        self._say("gap", code, message, site, advice)

    def warn(self, code: str, message: str, site: str | None = None, advice: str | None = None) -> None:
        self._say("warning", code, message, site, advice)

    def _say(
        self, kind: Literal["gap", "warning"], code: str, message: str, site: str | None, advice: str | None
    ) -> None:
        tests = (self.scope.test,) if self.scope.test else ()
        if (event := Noticed(Notice(code, message, site, advice, tests), kind)) not in self.scope.said:
            self.scope.said.add(event)
            self.channel.send(event)

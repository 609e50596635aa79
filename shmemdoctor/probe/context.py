"""What every process of one run knows."""

from dataclasses import dataclass

from shmemdoctor.model import Device, Notice
from shmemdoctor.probe.sites import Sites
from shmemdoctor.protocol import Channel, Noticed, Plan, Task


@dataclass(frozen=True)
class Context:
    plan: Plan
    task: Task
    channel: Channel
    sites: Sites
    build: str
    """Identifies this installation of Triton."""

    @property
    def device(self) -> Device:
        return self.task.device

    def gap(self, code: str, message: str, site: str | None = None, advice: str | None = None) -> None:
        self.channel.send(Noticed(Notice(code, message, site, advice)))

    def warn(self, code: str, message: str, site: str | None = None, advice: str | None = None) -> None:
        self.channel.send(Noticed(Notice(code, message, site, advice), "warning"))

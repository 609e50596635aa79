"""Holds the plan that a command gives a probe, and the events with which the probe answers, through one journal."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Literal, get_args

from shmemdoctor.model import Device, Launch, Notice, Paste, Protection, Setting, SuiteItem, Veto
from shmemdoctor.model.codec import DecodeError, decode, encode
from shmemdoctor.options import Options
from shmemdoctor.system.journal import Journal, lines_after, records_in

PRECOMPILED = "precompiled"
"""A warning with this code holds only the name of an operator. A run lists them all in one."""
Ending = Literal["ended", "abandoned", "timeout", "quiet", "interrupted"]


@dataclass(frozen=True)
class Program:
    kind: Literal["script", "module", "notebook", "command", "case", "suite"]
    target: str
    arguments: tuple[str, ...] = ()
    folder: str | None = None
    """This is its working folder, if that is not the command's."""


@dataclass(frozen=True)
class Spread:
    """Describes how a test suite is shared out, as pytest-xdist's `-n` and `--dist` say."""

    workers: int = 1
    dist: str = "load"
    path: tuple[str, ...] = ()
    """This is where the user's pytest finds modules."""


@dataclass(frozen=True)
class Trial:
    """Describes a setting to confirm for one launch."""

    launch: str
    """This is its `outline`, which does not depend on the order in which processes launch."""
    ordinal: int
    """This counts the launches with that outline."""
    setting: Setting


@dataclass(frozen=True)
class Rerun:
    """Says what differs when a program is run again, to confirm a fix. In a first run nothing does."""

    vetoes: tuple[Veto, ...] = ()
    """The first runs have ruled out these knobs."""
    pastes: tuple[Paste, ...] = ()
    """The program is compiled as if these were written into it."""
    trials: tuple[Trial, ...] = ()
    """Only these settings are examined, if there are any."""
    overlay: str | None = None
    """This folder holds patched files under their whole paths. The program runs those in place of its own."""


@dataclass(frozen=True)
class Task:
    """Describes one program on one device. What holds for all the tasks of a command is in `Options`."""

    subject: str
    program: Program
    device: Device
    tune: tuple[str, ...] = ()
    """A case's manifest says that these constexprs are safe to make smaller."""
    host: Device | None = None
    """This local GPU executes the program."""
    tolerance: tuple[float, ...] = ()
    """A case that is executed may differ from its reference by these, relative and absolute."""
    spread: Spread = Spread()
    roomier: tuple[Device, ...] = ()
    """A launch for which nothing fits is also measured for these devices."""
    diagnoses: bool = True
    """Says whether a failure gets its memory map, causes and fixes. If not, it also ends the run's compiling."""
    uses_torch_compile: bool = False
    """If this is known beforehand, the runs share one import of it."""
    rerun: Rerun = Rerun()

    @property
    def name(self) -> str:
        return f"{self.subject} on {self.device.name}"


@dataclass(frozen=True)
class Allowances:
    """Holds what the user lets a checked program do for real, which is all that the sandbox knows of the options."""

    paths: tuple[str, ...] = ()
    """Changes at and below these are real. They have no links."""
    network: bool = False
    has_sandbox: bool = True

    @classmethod
    def of(cls, options: Options) -> "Allowances":
        return cls(options.allow_write, options.allow_network, options.sandbox)


@dataclass(frozen=True)
class Plan:
    """Holds all that one probe is given."""

    FILE = "plan.json"
    tasks: tuple[Task, ...]
    folder: str
    """The folder is private to this probe, and is removed after it."""
    cache: str
    jobs: int
    """This machine can compile so many kernels at once, within what the options ask."""
    options: Options = field(default_factory=Options)

    @property
    def stop_file(self) -> Path:
        """The command makes this file to stop the programs. What they have launched is still measured."""
        return Path(self.folder, "stop")

    def end_file(self, supervisor: int) -> Path:
        """A supervisor makes this file once its program has ended, so that the next need not wait for its remedies."""
        return Path(self.folder, f"ended-{supervisor}")

    def write(self) -> None:
        options = {one.name: getattr(self.options, one.name) for one in fields(Options)}  # not what `Settings` adds
        data = encode({**vars(self), "options": options})
        Path(self.folder, self.FILE).write_text(json.dumps(data))

    @classmethod
    def read(cls, folder: str) -> "Plan":
        return decode(cls, json.loads(Path(folder, cls.FILE).read_text()))


@dataclass(frozen=True)
class Ready:
    triton: str


@dataclass(frozen=True)
class Unusable:
    """The probe cannot work here at all."""

    reason: str


@dataclass(frozen=True)
class Found:
    """Tells of a launch as far as it is known. A later event with the same index replaces it."""

    index: int
    launch: Launch
    as_written: Launch | None = None
    """Where a fixes file has the launch healed, this is how it ends if the program catches the error instead."""
    round_name: str = ""
    """An examiner may outlast its round."""


@dataclass(frozen=True)
class LaunchRelied:
    """Says whether the script only tried a launch (a warm-up, or inside a handler for the error) or relies on it."""

    index: int
    tentative: bool
    survived: bool = False
    """Says whether the script is known to get past it if it overflows."""


@dataclass(frozen=True)
class LaunchCaught:
    """The script would answer this launch's overflow with a way of its own, so `run` would leave the error to it."""

    index: int


@dataclass(frozen=True)
class LaunchInProcess:
    """A process makes a launch for the first time."""

    index: int
    rank: int | None
    ordinal: int
    """The process has made this many other launches before."""
    triton: str | None
    """A child may belong to another environment than the probe."""


@dataclass(frozen=True)
class Noticed:
    notice: Notice
    kind: Literal["gap", "warning", "no_target"] = "gap"


@dataclass(frozen=True)
class TargetSupported:
    """Every compiler supports the task's device, so its figures hold."""


@dataclass(frozen=True)
class Printed:
    text: str


@dataclass(frozen=True)
class Compiled:
    count: int = 1


@dataclass(frozen=True)
class Abandoned:
    """From here to the next round, the script runs on wrong values."""

    site: str


@dataclass(frozen=True)
class Stopped:
    """The program no longer runs, though its launches may still be examined."""

    ending: Ending


@dataclass(frozen=True)
class Contained:
    """Says how a round of the program was kept from harm, and the paths whose changes were thrown away."""

    protection: Protection
    discarded: tuple[str, ...] = ()


@dataclass(frozen=True)
class Restarted:
    """The script starts again, in place of the round of this name."""

    reason: str
    round_name: str


@dataclass(frozen=True)
class Collected:
    tests: tuple[str, ...]


@dataclass(frozen=True)
class LaunchInTest:
    """A test makes a launch, or only tries it. There is no test during collection."""

    index: int
    test: str | None
    tentative: bool


@dataclass(frozen=True)
class ItemEnded:
    item: SuiteItem


@dataclass(frozen=True)
class Finished:
    pass


SuiteEvent = Collected | LaunchInTest | ItemEnded
RoundEvent = Abandoned | Stopped | Contained | Restarted
LaunchEvent = Found | LaunchRelied | LaunchCaught | LaunchInProcess
ProbeEvent = Ready | Unusable | TargetSupported
Event = ProbeEvent | Noticed | Printed | Compiled | Finished | RoundEvent | LaunchEvent | SuiteEvent
_EVENTS = {event.__name__: event for event in get_args(Event)}


@dataclass(frozen=True)
class Channel:
    folder: str
    task: int = -1

    @property
    def path(self) -> Path:
        return Path(self.folder, "events")

    def send(self, event: Event) -> None:
        Journal(self.path).append(self.task, type(event).__name__, encode(event))


@dataclass
class Inbox:
    channel: Channel
    _offset: int = field(default=0, init=False)

    def receive(self) -> Iterator[tuple[int, Event]]:
        """Yields the whole events that have come since the last call, each with its task."""
        lines = lines_after(self.channel.path, self._offset)
        self._offset += len(lines)
        for task, name, data in records_in(lines):
            try:
                yield task, decode(_EVENTS[name], data)
            except DecodeError as error:
                yield task, Noticed(Notice("tool-fault", f"a result could not be read: {error}"))

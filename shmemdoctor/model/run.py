"""Describes one script or case on one device with one Triton, and a report of several."""

from dataclasses import dataclass, field
from typing import Literal

from shmemdoctor.model.device import Device
from shmemdoctor.model.fix import Evidence
from shmemdoctor.model.footprint import Setting
from shmemdoctor.model.launch import Launch
from shmemdoctor.model.patch import Patch

RunVerdict = Literal["fits", "fails", "broken", "incomplete", "not_applicable"]
Answer = Literal["runs", "runs_healed", "does_not_run", "not_known"]
Protection = Literal["full", "no_wall", "off"]


@dataclass(frozen=True)
class Notice:
    """Describes a gap or a warning."""

    code: str
    message: str
    site: str | None = None
    advice: str | None = None
    tests: tuple[str, ...] = ()

    def __str__(self) -> str:
        text = f"{self.site}: {self.message}" if self.site else self.message
        return f"{text}; {self.advice}" if self.advice else text


@dataclass(frozen=True)
class SuiteItem:
    """Describes a test, as it ran on the virtual GPU. This says nothing of its numerics."""

    id: str
    end: Literal["finished", "skipped", "stopped"]
    site: str | None = None
    detail: str = ""
    """This is why it was skipped, or the traceback with which it stopped."""


@dataclass(frozen=True)
class Sandbox:
    """Describes what kept the program from changing the user's files."""

    protection: Protection
    """With `no_wall` the kernel has no Landlock, so writes were only redirected. `off` comes from --no-sandbox."""
    discarded: tuple[str, ...] = ()
    """The changes to these paths were thrown away. A folder stands for all in it, and at most 100 are listed."""
    discarded_count: int = 0


@dataclass(frozen=True)
class Coverage:
    """Describes how a model was put through an engine."""

    model: str
    engine: str
    version: str
    """This is the engine's."""
    layers: int
    """The whole model has so many. It is 0 if its config does not say."""
    kept_layers: int
    weights: int | None
    """This estimates the bytes of the whole model's weights."""
    gpus: int = 1
    """So many GPUs share the weights."""
    gpu_memory: int = 0
    """Each has so many bytes, or 0 if that is not known."""
    covered: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    refusal: str | None = None
    """This is why the engine itself does not take the model on this GPU."""


@dataclass(frozen=True)
class Run:
    subject: str
    """This is the script, module, command, case or file. In a sweep it has the arguments."""
    device: Device
    triton: str | None
    """This version has measured it. CUDA C++ has none."""
    verdict: RunVerdict
    executed: bool = False
    exhaustive: bool = True
    """This is false under --quick."""
    gaps: tuple[Notice, ...] = ()
    """These are reasons why kernels may have been missed. A run with a gap never fits."""
    warnings: tuple[Notice, ...] = ()
    launches: tuple[Launch, ...] = ()
    """They are in the order in which they were first seen, each once."""
    executed_on: str | None = None
    """This is the local card. If it is not `device`, it ran that device's code, and timings are its own."""
    compilations: int = 0
    """This is how often the compiler ran; everything else came from the cache."""
    program: str | None = None
    """This is the script, module or command of a check, without its arguments."""
    arguments: tuple[str, ...] = ()
    sweep: dict[str, str] = field(default_factory=dict)
    """These are the swept values, by name."""
    tests: tuple[SuiteItem, ...] = ()
    stopped_when_quiet: float | None = None
    """The program was stopped, after it had launched nothing new for so many seconds."""
    command: tuple[str, ...] = ()
    """These words start the program from the working folder, where that is known."""
    sandbox: Sandbox | None = None
    """This is None where no program was run, and in older reports."""
    coverage: Coverage | None = None
    """Only the check of a model has this."""

    @property
    def answer(self) -> Answer | None:
        """Returns whether the model runs, if this is the check of one."""
        if self.coverage is None:
            return None
        failures = [launch for launch in self.launches if launch.stops_a_plain_start]
        was_cut_off = any(gap.code == "interrupted" for gap in self.gaps)  # perhaps before it had a heal
        is_hopeless = any(not launch.heal and (launch.unhealed or not was_cut_off) for launch in failures)
        if self.coverage.refusal or is_hopeless:
            return "does_not_run"
        if not self.is_complete:
            return "not_known"
        return "runs_healed" if failures else "runs"

    @property
    def has_failure(self) -> bool:
        if not self.launches or (self.coverage and self.coverage.refusal):
            return self.verdict in ("fails", "broken")
        return any(launch.is_failure for launch in self.launches)

    @property
    def is_complete(self) -> bool:
        return not self.gaps and not any(launch.is_unmeasured for launch in self.launches)


@dataclass(frozen=True)
class Expectation:
    """Describes one statement of a case's manifest, set against what was measured."""

    case: str
    device: str
    statement: str
    outcome: Literal["holds", "violated", "unchecked"]
    detail: str = ""

    def __str__(self) -> str:
        where = f" on {self.device}" if self.device else ""
        return f"{self.case}{where} ({self.statement}): {self.detail}"


@dataclass(frozen=True)
class CaseNote:
    """Holds what a case's manifest tells the reader."""

    name: str
    title: str
    source: str
    cause: str
    fix: str


@dataclass(frozen=True)
class Portable:
    """Describes one setting for a launch on all the devices that were checked."""

    subject: str
    triton: str | None
    kernel: str
    site: str
    setting: Setting | None
    """This is None where no setting was found."""
    shared: dict[str, int]
    """Each device's figure comes from a binary."""
    evidence: Evidence | None = None
    number: int | None = None
    """So many launches of this kernel at this line come before it. With None, it is about none of them."""


@dataclass(frozen=True)
class VersionChange:
    """Describes a launch that fits with one Triton and not with the next one checked, or the other way round."""

    subject: str
    device: str
    kernel: str
    change: Literal["starts_fitting", "stops_fitting"]
    before: str
    after: str
    fix: str
    """The launch fits with this one of the two."""
    torch: str | None
    """This is the torch release that pins it."""
    fixes_run: bool
    """Says whether every other launch fits with it too."""


@dataclass(frozen=True)
class Comparison:
    """Describes the figure in a public report, beside the first failure that was measured."""

    case: str
    device: str
    triton: str
    reported_required: int | None
    reported_available: int | None
    reported_error: str | None
    verdict: str
    required: int | None
    available: int
    error: str | None
    matches: bool | None
    """This is None if the failure could not be measured."""
    way_out: str


@dataclass(frozen=True)
class Report:
    runs: tuple[Run, ...]
    command: str = "check"
    cases: tuple[CaseNote, ...] = ()
    expectations: tuple[Expectation, ...] = ()
    """These come from scan --smoke."""
    portable: tuple[Portable, ...] = ()
    versions: tuple[VersionChange, ...] = ()
    """These come from a check with several Tritons."""
    reported: tuple[Comparison, ...] = ()
    """These come from --as-reported."""
    patch: Patch | None = None

    @property
    def has_failure(self) -> bool:
        return any(run.has_failure for run in self.runs)

    @property
    def is_complete(self) -> bool:
        return all(run.is_complete for run in self.runs)

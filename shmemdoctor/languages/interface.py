"""Defines what a kernel language gives the rest of the tool, and what it gets in return.

A language must write the abstract methods. For each of the others, the default is what "not known" looks like.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

from shmemdoctor.analysis.estimate import UnmodelledError, Work
from shmemdoctor.analysis.space import Candidate, Kind, Space
from shmemdoctor.languages.stored_fixes import StoredFixes
from shmemdoctor.model import (
    Choice,
    Depth,
    Device,
    Dispatch,
    Excess,
    Fix,
    Footprint,
    Launch,
    Observation,
    Paste,
    Problem,
    Safety,
    Setting,
    Variation,
)
from shmemdoctor.source.sites import Sites
from shmemdoctor.store.cache import FootprintCache
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.system.workers import Outcome

T = TypeVar("T")
Goal = Literal["code", "allocation", "map", "binary"]
Launcher = Callable[[], object]


class InterpreterError(Exception):
    """The CPU interpreter gave no result, for the reason in the message."""


class OutOfBoundsError(InterpreterError):
    """The kernel touched memory outside its tensors."""


@dataclass(frozen=True)
class CaptureOptions:
    """Holds what a language must know of the run in which it captures launches."""

    device: Device
    sites: Sites
    folder: str
    """This is a scratch folder for the process that runs the script."""
    run_id: str
    """A key that holds this text is shared with no other run."""
    tune: tuple[str, ...] = ()
    host: Device | None = None
    """This is the local GPU that executes the script, if one does."""
    pastes: tuple[Paste, ...] = ()
    prefer: Choice | None = None

    @property
    def is_impersonated(self) -> bool:
        """Tells whether the script is executed on a GPU with another architecture or limit than the device's."""
        return self.host is not None and self.host.kind != self.device.kind


class Effects(NamedTuple):
    """Describes what a launch reads and writes. One that `follows_addresses` can write memory beyond its arguments."""

    definition: str
    arguments: Mapping[str, Any]
    written: Collection[str]
    constants: Collection[str]
    follows_addresses: bool


class Compilation(ABC):
    """Describes one kernel with one setting. Its `key` is a digest of all that its footprint depends on."""

    key: str
    only_goal: ClassVar[Goal | None] = None
    """One run of the compiler with this goal answers every other."""
    slowness: ClassVar[int] = 1
    """It may take this many times as long as the usual limit for a compile."""

    @abstractmethod
    def measure(self, goal: Goal, scratch: str) -> Footprint:
        """Runs the compiler at least as far as `goal`. This is called in a disposable process."""

    @property
    def family(self) -> str:
        """Compilations of one family share the first part of the compiler's work."""
        return self.key

    def allocate_family(self, members: Sequence[Any], scratch: str, tell: Callable[[Any, Footprint], None]) -> bool:
        """Tells the allocations of some of `members`, perhaps from forks. The first is this compilation.

        This is called in a disposable process, and returns whether that can take more work.
        """
        return True

    def explain(self, problem: Problem, compiler_output: str) -> Problem:
        return problem

    def pack(self) -> Sequence[object]:
        """Returns the parts that can be pickled for a running worker. For any other part, a new one is forked."""
        return ()


Measure = Callable[[Compilation, Goal], Footprint]


class Rival(NamedTuple):
    """Describes one config as the autotuner has tried it, and as a later launch would use it if it has won."""

    tried: Compilation
    reused: Compilation | None
    """This is None if the later call does not even take it."""
    dispatch: Dispatch


class Inheritance(NamedTuple):
    """Describes a launch that has the autotune key of an earlier one, at `site`, and so gets its winner."""

    site: str
    key: tuple[str, ...]
    differing: tuple[str, ...]
    """These arguments are compiled in with other values than at the earlier launch."""
    rivals: Sequence[Rival]
    later_site: str | None = None
    """A language whose own frames are on the stack gives the user's line."""


class Variants(ABC):
    """Gives the launches that differ from one config of a launch in some `values`, with an edit's `changes` made."""

    arguments: Setting
    """These are its own values. A tensor is given as its dtype."""
    tensors: tuple[str, ...]
    """These arguments are tensors, and the kernel does not ask whether they are."""

    @property
    @abstractmethod
    def variations(self) -> Sequence[Variation]:
        """Returns those worth trying, unmeasured. The last two of the lengths vary them all together."""

    @abstractmethod
    def compilation(self, values: Setting, changes: Mapping[str, int]) -> Compilation | None:
        """Returns None where the author's own code refuses the values."""

    @abstractmethod
    def doubts(self, values: Setting, changes: Mapping[str, int]) -> set[str] | None:
        """Returns all that the kernel's code has against the changes, or None if it cannot be read for the values."""

    @abstractmethod
    def is_tested(self, name: str) -> bool:
        """Tells whether the compiler chooses the kernel's code by this argument."""


class CapturedLaunch(ABC):
    """Describes a launch as the script made it, with one compilation for each config that the author wrote."""

    language: ClassVar[str]
    compiler: ClassVar[str]
    """Messages name the compiler and its version with this text."""
    overflow_name: ClassVar[str]
    """A script names this exception to catch an overflow."""
    schedule: ClassVar[Mapping[str, Kind]]
    """These options of the compiler may take any value without changing the result."""
    name: str
    configs: Sequence[Compilation]
    source = ""
    """This digest of the kernel's code is the same at all of its launches."""
    leads: tuple[str, ...] = ()
    """With each of these knobs, it also turns what the host derives from it."""

    @abstractmethod
    def outline(self) -> Launch:
        """Describes the launch before anything is measured. This is called while the launch is on the stack."""

    @abstractmethod
    def space(self, usable: Sequence[int], *, below_listed: bool = False) -> Space:
        """Returns the settings near the `usable` configs. `below_listed` adds tiles smaller than any of theirs."""

    @abstractmethod
    def compilation(self, candidate: Candidate) -> Compilation | Problem:
        """Returns a problem where the author's own code rules the candidate out."""

    @abstractmethod
    def overflow_error(self, excess: Excess) -> Exception:
        """Returns what a real launch would raise."""

    def error_line(self, launch: Launch) -> str | None:
        """Returns the last line of that error for a launch that fails, unless it is Triton's."""
        return None

    def dispatch(self, candidate: Candidate) -> Dispatch:
        """Returns what this call asks of the driver with this setting. It is asked at every call."""
        return Dispatch(unknown=("grid", "cluster", "cooperative_grid"))

    def dispatches(self) -> list[Dispatch]:
        return [self.dispatch(Candidate(base)) for base in range(len(self.configs))]

    def overlaps(self) -> tuple[str, ...]:
        """Says which of its arguments share memory, if that can make an edit unsafe."""
        return ()

    def inheritance(self) -> Inheritance | None:
        """Returns how this launch gets its config, if an autotuner has chosen that at an earlier one."""
        return None

    def unaligned(self, config: int) -> Compilation | None:
        """Returns the config as if nothing were known of its arguments' alignment."""
        return None

    def narrowed(self, config: int) -> Iterable[tuple[tuple[str, ...], Compilation]]:
        """Yields sets of fp32 arguments, the likeliest first, each with the config that has them in 16 bits."""
        return ()

    def healing(self, config: int, prefer: Choice | None, *, is_broken: bool = False) -> Compilation | None:
        """Returns the config as `run` would rebuild it. Its footprint has the `heal`, or says why there is none."""
        return None

    @property
    def healed_as(self) -> str:
        """Returns the name by which a fixes file asks for its heal."""
        return self.name

    def led_by_host(self) -> "CapturedLaunch | None":
        """Returns the launch as one that may have `leads`. This is called while the launch is on the stack."""
        return None

    def untried_tiles(self, config: int) -> Sequence[str]:
        """Returns the values that look like tiles, and that are searched only if `--tune` names them."""
        return ()

    def looks_like_width(self, step: Candidate) -> bool:
        """Tells whether the knob that a step turns is a dimension of the data, over which nothing is seen to move."""
        return False

    def why_unsearched(self, config: int) -> str:
        """Says what the search could not turn, where a user would expect it to."""
        return ""

    def for_device(self, config: int, device: Device) -> Compilation | None:
        """Returns the config as it would be compiled for another device of the same vendor."""
        return None

    def variants(self, config: int) -> Variants | None:
        """Returns the launches around this one. Without them, no patch is written."""
        return None

    def structure(self, candidate: Candidate) -> Safety:
        """Returns what the kernel's code says about the knobs that the candidate changes."""
        tiles = tuple(name for name, _ in candidate.changes if name not in self.schedule)
        if tiles:
            return Safety("unknown", f"the code of {self.compiler} is not read", tiles)
        return Safety("schedule_only")

    def compare(self, candidate: Candidate, cache: FootprintCache) -> Safety:
        """Compares the candidate with its base config on the CPU: it is "tested", "unsuitable" or "unknown".

        This is called in a disposable process.
        """
        return Safety("unknown", f"{self.compiler} has no CPU interpreter")

    def work(self, candidate: Candidate, code: str) -> Work:
        """Returns what the launch does with this setting, given the `code` of its footprint."""
        raise UnmodelledError(f"the code of {self.compiler} is not read")

    def describe(self, candidate: Candidate, fix: Fix, launch: Launch) -> Fix:
        """Adds what only the language knows: the values that follow from the change, and how to make it."""
        return fix

    @abstractmethod
    def effects(self) -> Effects | None:
        """Returns None if the launch has no arguments to read or write."""

    def interpreter(self) -> Callable[[Sequence[Any], float], None]:
        """Returns what runs the launch on the CPU, in place, given the only storages that it may touch and seconds."""
        raise InterpreterError(f"{self.compiler} has no CPU interpreter for this kernel")

    def rehearsal(self) -> Callable[[], float]:
        """Returns what times one block of the launch on that interpreter. It holds none of the program's tensors."""
        try:
            self.interpreter()
        except InterpreterError as error:
            reason = str(error)
        else:
            return float

        def refuse() -> float:
            raise InterpreterError(reason)

        return refuse

    def launcher(self, candidate: Candidate, fix: Fix | None, loader: Any) -> Launcher | None:
        """Returns what makes the launch on the local GPU with this setting, or None if the launch cannot take it.

        `loader` is its own language's, if that has one.
        """
        return None

    def healed_launcher(self, config: int, loader: Any) -> Launcher | None:
        """Returns what makes the launch with its heal. A language with a `loader` heals there."""
        return self.launcher(Candidate(config), None, loader)

    @property
    def has_several_kernels(self) -> bool:
        """Tells whether a part of the launch may have run when the driver refuses another."""
        return False

    def is_refusal(self, error: Exception) -> bool:
        """Tells whether a launcher's error is the driver's refusal."""
        return isinstance(error, RuntimeError)

    def with_tensors(self, copy: Callable[[Any], Any]) -> "CapturedLaunch":
        """Returns the launch with each of its tensors passed through `copy`."""
        return self


class LaunchSink(Protocol):
    """A language reports here what the script does with its kernels. Each method may raise the overflow error."""

    def launched(self, launch: CapturedLaunch, *, warmup: bool = False) -> None: ...

    def loaded(self, launch: CapturedLaunch) -> None:
        """The script loads a kernel without launching it."""

    def generated(self, launch: CapturedLaunch, *, is_optional: bool = False) -> Launch | None:
        """A code generator loads this, and may have another way. On a real GPU, the findings are returned."""

    def warn(self, code: str, message: str, site: str | None = None, advice: str | None = None) -> None: ...

    def gap(self, code: str, message: str, site: str | None = None, advice: str | None = None) -> None: ...

    def footprint(self, compilation: Compilation, depth: Depth) -> Footprint:
        """Measures at once, because the script asks for a figure."""

    def blame(self) -> AbstractContextManager[None]:
        """Reports an error in the block as this tool's own, even if the script goes on to catch it."""

    def isolated(self, work: Callable[[], T]) -> Outcome[T]:
        """Does the work in a disposable process."""


class Loader(Protocol):
    """Puts kernels on the local GPU. It is given only its own language's compilations."""

    def build(self, compilation: Any) -> object:
        """Compiles to a binary, and keeps that where a later call finds it, also from another process."""

    def load(self, compilation: Any, *, heals: bool = False) -> tuple[Observation, Exception | None]:
        """Returns what the driver did, and the error if it refused."""

    def as_written(self) -> AbstractContextManager[None]:
        """A launcher that is made in this block meets the driver's refusal, and heals nothing."""


class Language(ABC):
    """Hooks one kernel language. Its module waits for the program to import any library that is no dependency."""

    name: str
    version: str
    asserts: Sequence[tuple[Any, str]] = ()
    """Tests compare tensors with these functions, each given as a module and a name."""

    @abstractmethod
    def capture(self, patches: Monkeypatches, options: CaptureOptions, sink: LaunchSink) -> None:
        """Sends every launch to `sink`, until the patches are undone."""

    def obstacle(self) -> str | None:
        """Returns why its kernels cannot be captured with the installed version, if they cannot."""
        return None

    def prepare(self, scratch: str) -> None:
        """Does once, in the probe, the work that every fork should inherit."""

    def preload(self) -> None:
        """Loads, in the probe, what every launch or compile would load in a fork of its own."""

    def preload_torch_compile(self) -> None:
        """Imports what `torch.compile` would, once for the runs of several devices."""

    def pretend(self, patches: Monkeypatches, device: Device) -> None:
        """Makes the language believe in a GPU that is not there."""

    def loader(self, patches: Monkeypatches, options: CaptureOptions) -> Loader | None:
        """Aims the language at the local GPU. There is none where only a launch shows whether a kernel fits."""
        return None

    def execute_as(self, patches: Monkeypatches, device: Device, host: Device) -> None:
        """Makes the language's own launches run on `host` with the code and the limits of `device`."""

    def trivial_kernel(self, options: CaptureOptions) -> Compilation | None:
        """Returns a kernel that compiles wherever the language supports the device at all."""
        return None

    def apply(self, fixes: StoredFixes, measure: Measure) -> None:
        """Makes the launches that the fixes name use their settings, for the rest of this process.

        There is at least one entry. `measure` compiles in a disposable process.
        """

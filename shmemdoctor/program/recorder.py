"""Receives the launches of one process of the program, numbers them, and has each new one examined."""

import contextlib
import functools
import math
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from shmemdoctor.analysis.verdicts import excess, fits, shape_refusal
from shmemdoctor.examination.context import Context, Outlook
from shmemdoctor.examination.examiner import Examiner, check_winners, feed_watchdog
from shmemdoctor.examination.measuring import Measurer
from shmemdoctor.examination.turns import Turns
from shmemdoctor.healing import grids
from shmemdoctor.languages.interface import CapturedLaunch, Compilation
from shmemdoctor.model import Depth, Dispatch, Footprint, Launch
from shmemdoctor.program.children import report_unwatched
from shmemdoctor.program.rounds import Round
from shmemdoctor.protocol import Found, LaunchCaught, LaunchInProcess, LaunchInTest, LaunchRelied
from shmemdoctor.source.catching import is_expected, tries_another_way
from shmemdoctor.system import processes
from shmemdoctor.system.locks import unlock
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.system.slots import wait_for_seat
from shmemdoctor.system.workers import Outcome

T = TypeVar("T")


class Gpu(Protocol):
    """A recorder uses the virtual or the real GPU through this. `examine` comes first, once for each index."""

    def examine(self, index: int, launch: CapturedLaunch) -> None: ...

    def execute(self, index: int, launch: CapturedLaunch) -> None: ...

    def findings(self, index: int) -> Launch | None:
        """Returns them if the script has waited for them."""


class Recorder:
    def __init__(self, context: Context, round_: Round, gpu: Gpu, *, examines_alone: bool = False) -> None:
        """With `examines_alone`, `gpu` must examine a launch even if another process has made it before."""
        self._context, self._round, self._gpu = context, round_, gpu
        self._examines_alone = examines_alone
        self.warn, self.gap = context.warn, context.gap
        self.launches = 0
        self._measurer = Measurer(context.plan, context.channel)
        self._lock = threading.RLock()
        self._indices: dict[tuple[str, ...], int] = {}
        self._most_blocks: dict[tuple[str, ...], int] = {}
        self._by_allocator: dict[tuple[tuple[str, ...], bool], bool] = {}
        self._tentative: set[int] = set()
        self._loaded: set[int] = set()
        self._guarded: set[int] = set()
        self._chosen: set[int] = set()
        self._made: set[tuple[int, int | None]] = set()
        self._ties: set[LaunchInTest] = set()

    def install(self, patches: Monkeypatches) -> None:
        for language in self._context.languages.values():
            language.capture(patches, self._context.capture_options(self._round.folder), self)

    def launched(self, launch: CapturedLaunch, *, warmup: bool = False) -> None:
        if not self._context.in_script:
            what = f"a fork made by compiled code launches {launch.name}"
            report_unwatched(self._context, what, self._context.sites.here())
            return
        is_guarded = not warmup and self._is_guarded(launch)
        error = self._expected_error(launch) if is_guarded else None
        self.launches += 1
        index = self._record(launch, tentative=warmup or error is not None, is_loaded=not warmup)
        if not warmup:
            self._note_choice(index, is_guarded=is_guarded)
        if error:
            raise error
        if not warmup:
            self._gpu.execute(index, launch)

    def loaded(self, launch: CapturedLaunch) -> None:
        error = self._expected_error(launch) if self._is_guarded(launch) else None
        # Loading alone raises the error, so a script that does not expect it relies on the kernel from here.
        self._record(launch, tentative=error is not None)
        if error:
            raise error

    def generated(self, launch: CapturedLaunch, *, is_optional: bool = False) -> Launch | None:
        error = self._expected_error(launch) if not is_optional and self._is_guarded(launch) else None
        index = self._record(launch, tentative=is_optional or error is not None)
        if is_optional or error:
            self._context.channel.send(LaunchRelied(index, tentative=True, survived=True))
        if error:
            raise error
        return self._gpu.findings(index)

    def footprint(self, compilation: Compilation, depth: Depth) -> Footprint:
        (allocation,) = self._measure_now([compilation], "allocation")
        if depth == "allocation" or not fits(allocation, self._context.device):
            return allocation  # compiling an oversized kernel to the end can take minutes
        return self._measure_now([compilation], depth)[0]

    def blame(self) -> contextlib.AbstractContextManager[None]:
        return self._context.blame()

    def isolated(self, work: Callable[[], T]) -> Outcome[T]:
        return self._measurer.pool.run_alone(work, self._context.options.timeout)

    def _record(self, launch: CapturedLaunch, *, tentative: bool, is_loaded: bool = True) -> int:
        """Returns the launch's index, or -1 in a round that no longer counts."""
        with self._lock, self._context.blame():
            return -1 if self._round.is_abandoned else self._index_of(launch, tentative=tentative, is_loaded=is_loaded)

    def _index_of(self, launch: CapturedLaunch, *, tentative: bool, is_loaded: bool) -> int:
        identity = self._identity(launch)
        is_new = identity not in self._indices
        index, is_first = self._round.firsts.index_of(identity) if is_new else (self._indices[identity], False)
        if is_loaded:  # first, so that a failure that the program catches is never announced
            self._note_load(index, launch)
        if is_new:
            self._indices[identity] = index
            if tentative:
                self._tentative.add(index)
            self._context.channel.send(LaunchRelied(index, tentative))
            if tentative and not self._context.task.diagnoses:
                Outlook(self._round.folder).note_trial()
            if is_first:
                self._round.note_news()
            if is_first or self._examines_alone:
                self._gpu.examine(index, launch)
        elif index in self._tentative and not tentative:
            self._tentative.remove(index)
            self._context.channel.send(LaunchRelied(index, tentative=False))
        self._note_maker(index, tentative=tentative)
        inheritance = launch.inheritance()
        if inheritance and not self._context.options.only_captures:
            check_winners(launch, inheritance, lambda all_: self._measure_now(all_, "allocation"), self._context)
        return index

    def _note_maker(self, index: int, *, tentative: bool) -> None:
        """Tells once of each rank and each test that makes the launch."""
        rank = _rank()
        if (index, rank) not in self._made:
            triton = self._context.languages.get("triton")
            version = triton.version if triton else None
            self._context.channel.send(LaunchInProcess(index, rank, len(self._made), version))
            self._made.add((index, rank))
        tie = LaunchInTest(index, self._context.scope.test, tentative)
        if self._context.task.program.kind == "suite" and tie not in self._ties:
            self._ties.add(tie)
            self._context.channel.send(tie)

    def _identity(self, launch: CapturedLaunch) -> tuple[str, ...]:
        """Calls that compile alike are one launch, unless the driver or an edit may refuse one and not another."""
        keys, dispatches = tuple(config.key for config in launch.configs), launch.dispatches()
        if dispatches[0].is_cooperative:
            blocks = max(math.prod(one.grid) for one in dispatches)
            self._most_blocks[keys] = blocks = max(blocks, self._most_blocks.get(keys, 0))
            keys += (f"{blocks} at once",)
        oversized = (shape_refusal(one, self._context.device) for one in dispatches)
        # On AMD the limit depends on the block's threads, so each grid near it is judged.
        is_amd = self._context.device.is_amd
        keys += tuple(f"{n} {one.cause if is_amd else one.cause.code}" for n, one in enumerate(oversized) if one)
        # Each long axis has a heal of its own.
        keys += tuple(f"{n} {grids.kind_of(one.grid)}" for n, one in enumerate(dispatches) if grids.long_axis(one.grid))
        keys += (*dispatches[0].unknown, *launch.overlaps())
        return (*keys, "other allocator") if self._differs_by_allocator(launch, keys, dispatches[0]) else keys

    def _differs_by_allocator(self, launch: CapturedLaunch, keys: tuple[str, ...], dispatch: Dispatch) -> bool:
        """Whether a call has an allocator matters only to a kernel that needs scratch memory."""
        call = keys, dispatch.has_allocator
        if call not in self._by_allocator:
            now = str(dispatch.has_allocator)
            at_first, _ = self._round.firsts.offer("allocator", " ".join(keys), now)
            footprints = self._measure_now(launch.configs, "allocation") if now != at_first else []
            self._by_allocator[call] = any(footprint.scratch for footprint in footprints)
        return self._by_allocator[call]

    def _measure_now(self, compilations: Sequence[Compilation], depth: Depth) -> list[Footprint]:
        with self._lock, self._round.clock_stopped(), contextlib.closing(self._measurer.pool):
            return self._measurer.measure(compilations, depth)

    def _is_guarded(self, launch: CapturedLaunch) -> bool:
        with self._context.blame():
            return is_expected(launch.overflow_name)

    def _expected_error(self, launch: CapturedLaunch) -> Exception | None:
        """A script that catches the overflow gets it, so that its fallback is checked too."""
        with self._context.blame():
            if self._is_healed(launch):
                return None
        footprints, device = self._measure_now(launch.configs, "allocation"), self._context.device
        passed = excess(footprints[0], device)
        if passed and passed.resource == "threads" and not launch.dispatches()[0].checks_threads:
            return None
        return launch.overflow_error(passed) if passed and not any(fits(one, device) for one in footprints) else None

    def _note_load(self, index: int, launch: CapturedLaunch) -> None:
        """`run` decides at a kernel's first load whether an overflow is left to the program."""
        if index in self._loaded:
            return
        self._loaded.add(index)
        is_long = any(grids.long_axis(one.grid) for one in launch.dispatches())
        error_name = "RuntimeError" if is_long else launch.overflow_name
        if launch.healed_as not in self._context.options.always_healed and tries_another_way(error_name):
            self._context.channel.send(LaunchCaught(index))

    def _note_choice(self, index: int, *, is_guarded: bool) -> None:
        """A setting that is launched inside a handler for the error, and later outside it, was tried and chosen."""
        if is_guarded:
            self._guarded.add(index)
        elif index in self._guarded and index not in self._chosen:
            self._chosen.add(index)
            self._context.channel.send(LaunchRelied(index, tentative=True))

    def _is_healed(self, launch: CapturedLaunch) -> bool:
        options, name = self._context.options, launch.healed_as
        return name in options.always_healed or (name in options.healed and not tries_another_way(launch.overflow_name))


def _rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None


def _let_go_of_locks(keeping: int) -> None:
    """A fork shares the program's locks on files, which would keep out the program, or its next start, for as long."""
    with open(os.devnull, "r+b") as nothing:
        for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {keeping}:
            with contextlib.suppress(OSError), open(f"/proc/self/fdinfo/{descriptor}", "rb") as details:
                if b"FLOCK" in details.read():
                    os.dup2(nothing.fileno(), descriptor)  # not closed, since an object still holds the number


class BackgroundExaminers:
    """Has each launch examined in a fork, while the program goes on."""

    def __init__(self, context: Context, round_: Round) -> None:
        self._context, self._round = context, round_
        self._ordinals: Counter[str] = Counter()
        self._outlook = None if context.task.diagnoses else Outlook(round_.folder)
        self._seat: int | None = None

    def examine(self, index: int, captured: CapturedLaunch) -> None:
        context, launch = self._context, captured.outline()
        context.channel.send(Found(index, launch))
        place, trials = launch.identity.outline, context.task.rerun.trials
        trial = next((t for t in trials if (t.launch, t.ordinal) == (place, self._ordinals[place])), None)
        self._ordinals[place] += 1
        is_beside_the_point = context.task.rerun.pastes and not launch.generated
        if context.options.only_captures or (trials and not trial) or is_beside_the_point:
            return
        examiner = Examiner(index, launch, captured, context, trial, self._needs_binary, self._round.folder.name)
        if self._outlook:
            self._outlook.keep_open()
        if not trial and examiner.answer_from_cache():
            self._note(examiner)
            return
        with self._round.clock_stopped():
            seat = wait_for_seat(context.plan.folder, context.plan.jobs + 1)
        log = os.path.join(context.plan.folder, "examiners.log")
        processes.fork_apart(functools.partial(self._run, examiner, seat), self._round.spare, log)
        os.close(seat)

    def _run(self, examiner: Examiner, seat: int) -> None:
        self._seat = seat
        _let_go_of_locks(keeping=seat)
        if self._outlook:
            self._outlook.keep_open()
        examiner.run(Turns(self._context, examiner.launch, seat).wait)
        self._note(examiner)

    def _note(self, examiner: Examiner) -> None:
        if self._outlook and examiner.found.launch.verdict == "fails":
            self._outlook.note_failure()

    def _needs_binary(self) -> bool:
        """Where only the run's verdict is wanted, one failure makes it idle to prove that another launch compiles."""
        if self._outlook is None:
            return True
        if self._seat is not None:
            unlock(self._seat)  # or the script could not get to the launch that fails
            self._outlook.wait(feed_watchdog)
        return not self._outlook.has_failure

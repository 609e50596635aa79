"""Measures one launch and searches for its fix, in a fork that holds the kernel and its arguments as they were.

Examines a launch while the program waits for the answer, in a fork that leaves the real GPU alone.

An autotune key can leave out what changes the footprint, so that a cached winner overflows on a later launch.

Makes the extra measurements from which the causes of a failure are derived.
"""

import fcntl
import os
import pickle
import signal
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shmemdoctor.analysis.causes import Observations, Step, causes_of
from shmemdoctor.analysis.ranking import with_recommendation
from shmemdoctor.analysis.search import Search
from shmemdoctor.analysis.space import Candidate, Kind, Space, bulk_of
from shmemdoctor.analysis.verdicts import excess, fits, judge, refusal_of, shape_refusal
from shmemdoctor.examination.context import Context
from shmemdoctor.examination.measuring import Measurer, NotCachedError
from shmemdoctor.examination.remedies import Healed, Prescriber, Shortlist, heal_of
from shmemdoctor.languages.interface import CapturedLaunch, Compilation, Inheritance
from shmemdoctor.model import Buffer, Cause, Device, Dispatch, Fix, Footprint, Launch, Setting
from shmemdoctor.protocol import Found, Trial
from shmemdoctor.source.sites import excerpts_for
from shmemdoctor.system import processes


def observe(
    captured: CapturedLaunch,
    space: Space,
    search: Search,
    measurer: Measurer,
    footprints: Sequence[Footprint],
    first: int,
) -> Observations:
    """`first` is the config whose need the error prints."""

    def need(compilation: Compilation | None) -> int | None:
        return measurer.measure_one(compilation, "allocation").shared if compilation else None

    candidates = [step for name in space.knobs if (step := space.step_down(first, name))]
    steps = tuple(
        Step(name, space.knobs[name].kind, int(space.bases[first][name] or 0), value, found.shared)
        for candidate, found in zip(candidates, search.evaluator.measure(candidates), strict=True)
        for name, value in candidate.changes
        if found.shared is not None
    )
    needs = ((names, need(compilation)) for names, compilation in captured.narrowed(_least(footprints)))
    narrowed, narrow_need = next((pair for pair in needs if pair[1] is not None), ((), None))
    return Observations(steps, need(captured.unaligned(first)), narrowed, narrow_need)


def room_elsewhere(
    captured: CapturedLaunch, measurer: Measurer, context: Context, footprints: Sequence[Footprint]
) -> tuple[tuple[str, int], ...]:
    """Returns the larger devices on which the least config fits as it is, each with its need there."""
    pairs = [
        (device, one) for device in context.task.roomier if (one := captured.for_device(_least(footprints), device))
    ]
    measured = zip(pairs, measurer.measure([one for _, one in pairs], "allocation"), strict=True)
    return tuple((device.name, found.shared or 0) for (device, _), found in measured if fits(found, device))


def _least(footprints: Sequence[Footprint]) -> int:
    return min((found.shared, index) for index, found in enumerate(footprints) if found.shared is not None)[1]


_WATCHDOG_SECONDS = 120


class Examiner:
    def __init__(
        self,
        index: int,
        launch: Launch,
        captured: CapturedLaunch,
        context: Context,
        trial: Trial | None,
        needs_binary: Callable[[], bool] = lambda: True,
    ) -> None:
        """`needs_binary` is asked once a config fits. If it says no, the launch stays incomplete."""
        self.found, self._trial, self._needs_binary = Found(index, launch), trial, needs_binary
        self._captured, self._context = captured, context
        self.candidates: dict[str, Candidate] = {}
        """These are the candidates behind the fixes, by `key_of`."""
        # The user's heuristics run in this process. If one hangs, the alarm ends it.
        self._measurer = Measurer(context.plan, context.channel, heartbeat=feed_watchdog)

    def answer_from_cache(self) -> bool:
        """Judges in the script's own process, which saves a fork. Returns False if there is more to do."""
        self._measurer.may_compile = False
        try:
            self._judge()
            return not self._wants_diagnosis and not self._context.options.verbose
        except NotCachedError:
            return False
        finally:
            self._measurer.may_compile = True

    def run(self) -> None:
        start_watchdog()
        try:
            if self._trial:
                self._try(self._trial)
            else:
                self._examine()
        except Exception as error:
            traceback.print_exc()
            launch = self.found.launch
            self._context.gap("tool-fault", f"examining {launch.kernel} failed: {error!r}", launch.site)
        finally:
            self._measurer.pool.close()

    def _judge(self) -> list[Footprint]:
        dispatches, device = self._captured.dispatches(), self._context.device
        # Only a binary shows how many blocks run at once.
        is_cooperative = any(one.is_cooperative for one in dispatches)
        refusable = [one for one in dispatches if _may_be_refused(one, device)]
        quick = self._context.options.quick
        if is_cooperative or not quick:
            footprints = self._all_configs(whole=is_cooperative or any(one.skipped for one in refusable))
        elif refusable:  # one config that the driver refuses ends an autotune
            footprints = self._measurer.measure(self._captured.configs, "allocation")
        else:
            footprints = self._first_fit()
        launch = judge(self._launch, footprints, device, dispatches, quick=quick)
        if self._captured.healed_as in self._context.options.healed and (healed := self._heal(launch, footprints)).heal:
            self.found, footprints = replace(self.found, as_written=launch), healed.footprints
            launch = replace(judge(launch, footprints, device, dispatches, quick=quick), heal=healed.heal)
            launch = replace(launch, resource=None) if launch.verdict == "fits" else launch
        self.found = replace(self.found, launch=launch)
        self._publish()
        return footprints

    def _heal(self, launch: Launch, footprints: list[Footprint]) -> Healed:
        return heal_of(launch, self._captured, footprints, self._measurer, self._context.options.prefer)

    def _examine(self) -> None:
        footprints = self._judge()
        if self._wants_diagnosis:
            self._diagnose(footprints)
        elif self._context.options.verbose and _has_map(self._launch):
            self._publish(buffers=self._map([found.shared for found in footprints].index(self._launch.required)))

    @property
    def _launch(self) -> Launch:
        return self.found.launch

    @property
    def _wants_diagnosis(self) -> bool:
        context = self._context
        return context.task.diagnoses and not context.options.quick and _may_have_fix(self._launch)

    def _publish(self, **findings: Any) -> None:
        launch = replace(self._launch, **findings)
        if launch.verdict in ("fails", "broken"):
            error = self._captured.error_line(launch) if launch.verdict == "fails" else None
            launch = replace(launch, excerpts=excerpts_for(launch, self._context.sites), error=error)
        self.found = replace(self.found, launch=launch)
        self._context.channel.send(self.found)

    def _first_fit(self) -> list[Footprint]:
        kernels, configs = self._captured.configs, self._launch.configs
        footprints = [Footprint()] * len(kernels)
        for index in sorted(range(len(kernels)), key=lambda i: _bulk(configs[i].setting, self._captured.schedule)):
            found = footprints[index] = self._measurer.measure_one(kernels[index], "allocation")
            if fits(found, self._context.device) or (found.problem and found.problem.kind != "rejected"):
                break
        return footprints

    def _all_configs(self, *, whole: bool) -> list[Footprint]:
        kernels, device = self._captured.configs, self._context.device
        footprints = self._measurer.measure(kernels, "allocation")
        if any(found.measured == "binary" for found in footprints):
            message = f"{self._captured.compiler} could not be stopped early, so every config is compiled to the end"
            self._context.warn("no-early-stop", message, advice="the figures are exact, but this is slow")
        if any(found.problem and found.problem.kind != "rejected" for found in footprints):
            return footprints
        fitting = [index for index, found in enumerate(footprints) if fits(found, device)]
        if fitting and not whole and not self._needs_binary():
            return footprints
        fitting.sort(key=lambda i: _effort(footprints[i]))
        if fitting and self._context.options.confirm:
            footprints = self._with_crashes_of_oversized(footprints)
        batches = [fitting] if whole or self._context.options.confirm else [[index] for index in fitting]
        for batch in batches:
            binaries = self._measurer.measure([kernels[index] for index in batch], "binary")
            for index, binary in zip(batch, binaries, strict=True):
                footprints[index] = replace(footprints[index], problem=binary.problem) if binary.problem else binary
            if any(fits(found, device) or (found.problem and found.problem.kind != "rejected") for found in binaries):
                break
        return footprints

    def _with_crashes_of_oversized(self, footprints: list[Footprint]) -> list[Footprint]:
        """An autotuner compiles an oversized config to the end before it skips it."""
        oversized = [index for index, found in enumerate(footprints) if excess(found, self._context.device)]
        binaries = self._measurer.measure([self._captured.configs[index] for index in oversized], "binary")
        problems = {index: one.problem for index, one in zip(oversized, binaries, strict=True) if one.problem}
        if unfinished := sum(not problem.is_final for problem in problems.values()):
            message = f"{unfinished} oversized configs of {self._launch.kernel} were not compiled to the end in time"
            advice = "raise --timeout, or remove them: the autotuner compiles them too"
            self._context.gap("slow-config", message, self._launch.site, advice)
        fatal = {index: problem for index, problem in problems.items() if problem.kind in ("error", "crash")}
        return [replace(found, problem=fatal.get(index, found.problem)) for index, found in enumerate(footprints)]

    def _diagnose(self, footprints: list[Footprint]) -> None:
        """Each finding is published as it comes, so that it survives whatever happens to the next step."""
        device, overflows = self._context.device, self._launch.verdict == "fails"
        first = next((index for index, found in enumerate(footprints) if excess(found, device)), 0)
        self._publish(search="cut_short", buffers=self._map(first) if overflows else ())
        if self._context.options.finds_heal:
            healed = self._heal(self._launch, footprints)
            self._publish(heal=healed.heal, unhealed=healed.reason)
        usable = [index for index, found in enumerate(footprints) if not (overflows and found.problem)]
        search = self._prescribe(usable)
        if overflows:
            observed = observe(self._captured, self._captured.space(usable), search, self._measurer, footprints, first)
            if not self._launch.closest:
                roomier = room_elsewhere(self._captured, self._measurer, self._context, footprints)
                untried, unsearched = tuple(self._captured.untried_tiles(first)), self._captured.why_unsearched(first)
                observed = replace(observed, roomier=roomier, untried=untried, unsearched=unsearched)
            self._publish(causes=(*self._launch.causes, *causes_of(self._launch, observed, device)))
        if (fix := self._launch.fix) and (refused := search.evaluator.refusal(self.candidates[key_of(fix)])):
            next_ = Cause("refused-next", f"once it fits, the driver refuses it: {refused.cause.message}")
            self._publish(causes=(*self._launch.causes, next_), remedy=refused.remedy)

    def _prescribe(self, usable: list[int]) -> Search:
        prescriber = Prescriber(self._captured, self._launch, self._measurer, self._context)
        options = self._context.options
        is_timed = self._context.task.host is not None and options.retiles
        while True:  # looking for the smallest or the fastest setting may rule out a knob of another
            search, closest = prescriber.closest(usable)
            self._publish(closest=closest, smallest=None)
            smallest = search.smallest() or closest
            if prescriber.vetoes_any((closest, smallest), search):
                continue
            if not closest or (closest.spills_heavily and smallest and (smallest.spills or 0) < (closest.spills or 0)):
                closest = smallest
            self._publish(closest=closest, smallest=smallest)
            shortlist = Shortlist(search, [])
            if closest and options.finds_fastest:
                shortlist = prescriber.shortlist(usable, search, closest, is_timed=is_timed)
            if not prescriber.vetoes_any((closest, smallest, *shortlist.fixes), shortlist.search):
                break
        launch = shortlist.added_to(prescriber.with_findings(self._launch, search), is_timed=is_timed)
        self.found = replace(self.found, launch=with_recommendation(launch, options.prefer))
        self._publish()
        found = [(search.candidate_of(fix), fix) for fix in (closest, smallest) if fix]
        self.candidates = {key_of(fix): candidate for candidate, fix in (*found, *shortlist.entries)}
        if closest is None:
            self._publish(author_fix=prescriber.author_fix(usable, search))
        return search

    def _map(self, index: int) -> tuple[Buffer, ...]:
        buffers = self._measurer.measure_one(self._captured.configs[index], "map").buffers
        if not buffers and (shared := self._launch.configs[index].shared):
            message = f"{self._captured.compiler} gave no memory map for {self._launch.kernel}"
            self._context.warn("no-map", message, self._launch.site)
            return (Buffer(0, shared, "unattributed"),)
        return tuple(
            replace(found, source=found.source and self._context.sites.shorten(found.source)) for found in buffers
        )

    def _try(self, trial: Trial) -> None:
        """The answer travels as the launch's `closest`."""
        space = self._captured.space(range(len(self._captured.configs)))
        space = space.reaching(trial.setting, self._captured.schedule)
        if candidate := space.nearest({**space.bases[0], **trial.setting}):
            search = Prescriber(self._captured, self._launch, self._measurer, self._context).search_in(space)
            if fits(search.evaluator.measure([candidate])[0], self._context.device):
                self._publish(closest=search.confirm(candidate))


def key_of(fix: Fix) -> str:
    return repr((fix.setting, fix.changed_from))


def start_watchdog() -> None:
    """A fork must not run the program's handlers either."""
    for number in (signal.SIGALRM, signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    feed_watchdog()


def feed_watchdog() -> None:
    signal.alarm(_WATCHDOG_SECONDS)


def _may_have_fix(launch: Launch) -> bool:
    """No setting avoids an error in the kernel's own code, nor a launch that the driver refuses."""
    is_late = launch.problem is not None and launch.problem.stage not in (None, "frontend", "ttir")
    return (launch.verdict == "fails" and not launch.is_refused) or (launch.verdict == "broken" and is_late)


def _has_map(launch: Launch) -> bool:
    """The compiler's map is of the kernel as it was written, and so not of a heal."""
    return launch.resource in (None, "shared_memory") and bool(launch.required) and not launch.heal


def _may_be_refused(dispatch: Dispatch, device: Device) -> bool:
    return shape_refusal(dispatch, device) is not None or not dispatch.checks_threads


def _effort(footprint: Footprint) -> tuple[float, int]:
    """Compile time grows with the share of a tile that each thread handles."""
    threads = footprint.threads or 1
    return (footprint.shared or 0) / threads, -threads


def _bulk(setting: Setting, schedule: Mapping[str, Kind]) -> int:
    """Orders configs so that the one most likely to fit comes first. No verdict rests on it."""
    return bulk_of(value for name, value in setting.items() if schedule.get(name) != "warps")


@dataclass
class Examined:
    found: Found
    candidates: dict[str, Candidate] = field(default_factory=dict)
    error: Exception | None = None
    """Loading the author's own setting raised this."""


def examine_and_wait(examiner: Examiner, folder: Path, hide_gpu: Callable[[], object]) -> Examined:
    answer = folder / f"examined-{examiner.found.index}"

    def examine() -> None:
        hide_gpu()
        examiner.run()
        answer.write_bytes(pickle.dumps(Examined(examiner.found, examiner.candidates)))

    with open(f"{answer}.lock", "w") as lock:  # ranks that make the same launch share one answer
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if not answer.exists():
            os.waitpid(processes.fork(examine), 0)
    return pickle.loads(answer.read_bytes()) if answer.exists() else Examined(examiner.found)


MeasureAll = Callable[[Sequence[Compilation]], list[Footprint]]


def check_winners(launch: CapturedLaunch, inheritance: Inheritance, measure: MeasureAll, context: Context) -> None:
    """Leaves a gap if any config that can win fails here. Timing picks the winner, so that is no pass."""
    device, rivals = context.device, inheritance.rivals
    footprints = iter(measure([rival.reused for rival in rivals if rival.reused]))
    reused = [next(footprints) if rival.reused else Footprint() for rival in rivals]
    failing = [
        index
        for index, (rival, footprint) in enumerate(zip(rivals, reused, strict=True))
        if not fits(footprint, device) or refusal_of(footprint, rival.dispatch, device)
    ]
    if not failing:
        return
    can_win = [fits(footprint, device) for footprint in measure([rival.tried for rival in rivals])]
    stale = [reused[index] for index in failing if can_win[index]]
    if not stale or not any(fits(footprint, device) for footprint in measure(launch.configs)):
        return  # a launch that fails with every config is reported as that
    most = max(footprint.shared or 0 for footprint in stale)
    needs = f" (up to {most} B against {device.shared_memory})" if most > device.shared_memory else ""
    message = (
        f"{launch.name} reuses the autotune winner of {inheritance.site}, since the key [{', '.join(inheritance.key)}] "
        f"is the same, and {len(stale)} of the {sum(can_win)} configs that can win there do not fit here{needs}"
    )
    differing = ", ".join(inheritance.differing) or "what differs between the two launches, such as their alignment,"
    advice = f"add {differing} to the autotune key, or remove those configs"
    advice += ". Under `shmemdoctor run`, a winner that overflows is healed" if needs else ""
    context.gap("autotune-key", message, inheritance.later_site or context.sites.here(), advice)

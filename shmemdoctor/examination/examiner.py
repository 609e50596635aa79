"""Examines one launch: measures it, judges it, explains it, and goes through the table of remedies.

This happens in a fork, which holds the kernel and its arguments as they were.
"""

import pickle
import signal
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from shmemdoctor.analysis.causes import KnobStep, Observations, causes_of
from shmemdoctor.analysis.space import Candidate, Kind, bulk_of
from shmemdoctor.analysis.verdicts import excess, fits, judge, refusal_of, shape_refusal
from shmemdoctor.examination.context import Context
from shmemdoctor.examination.edits import try_setting
from shmemdoctor.examination.examination import Examination, key_of
from shmemdoctor.examination.heals import has_healable_limit, heal_of
from shmemdoctor.examination.measuring import Measurer, NotCachedError
from shmemdoctor.examination.remedies import HEAL, REMEDIES, RemedyStep
from shmemdoctor.languages.interface import CapturedLaunch, Compilation, Inheritance
from shmemdoctor.model import Buffer, Cause, Device, Dispatch, Footprint, Launch, Setting
from shmemdoctor.protocol import Found, Trial
from shmemdoctor.system import debug, locks, processes
from shmemdoctor.system.slots import Purpose

MeasureAll = Callable[[Sequence[Compilation]], list[Footprint]]
_WATCHDOG_SECONDS = 120


class Examiner(Examination):
    def __init__(
        self,
        index: int,
        launch: Launch,
        captured: CapturedLaunch,
        context: Context,
        trial: Trial | None,
        needs_binary: Callable[[], bool] = lambda: True,
        round_name: str = "",
    ) -> None:
        """`needs_binary` is asked once a config fits. If it says no, the launch stays incomplete."""
        # The user's heuristics run in this process. If one hangs, the alarm ends it.
        measurer = Measurer(context.plan, context.channel, heartbeat=feed_watchdog)
        super().__init__(Found(index, launch, round_name=round_name), captured, context, measurer)
        self._trial, self._needs_binary = trial, needs_binary
        self._wait_for_turn: Callable[[Purpose], None] | None = None

    def answer_from_cache(self) -> bool:
        """Judges in the script's own process, which saves a fork. If there is more to do, it tells nothing.

        News of a failure may end the script, and with it the remedies that no fork has taken over yet.
        """
        self.measurer.may_compile = False
        try:
            launch = self._judged()
        except NotCachedError:
            return False
        finally:
            self.measurer.may_compile = True
        if self._wants_remedies(launch) or self.context.options.verbose:
            return False
        self.publish(launch)
        return True

    def run(self, wait_for_turn: Callable[[Purpose], None] | None = None) -> None:
        """Without `wait_for_turn`, the program waits for the remedies, so they are as urgent as a verdict."""
        self._wait_for_turn = wait_for_turn
        for number in (signal.SIGALRM, signal.SIGCHLD, signal.SIGTERM):  # a fork must not run the program's handlers
            signal.signal(number, signal.SIG_DFL)
        feed_watchdog()
        try:
            if self._trial:
                try_setting(self, self._trial.setting)
            else:
                self._examine()
        except Exception as error:
            traceback.print_exc()
            self.context.gap("tool-fault", f"examining {self.launch.kernel} failed: {error!r}", self.launch.site)
        finally:
            self.measurer.pool.close()

    def _examine(self) -> None:
        self.publish(self._judged())
        wants_remedies = self._wants_remedies(self.launch)
        if not wants_remedies or self.launch.is_refused:  # no setting avoids a refusal
            if wants_remedies:
                self._seek(HEAL)
            if self.context.options.verbose and _has_map(self.launch):
                needs = [found.shared for found in self.footprints]
                self.publish(buffers=self._map(needs.index(self.launch.required)))
            return
        overflows = self.launch.verdict == "fails"
        printed = next((index for index, one in enumerate(self.footprints) if excess(one, self.context.device)), 0)
        self.publish(search="cut_short", buffers=self._map(printed) if overflows else ())
        for remedy in REMEDIES:
            self._seek(remedy)
            if self.launch.heal and not self.context.options.edits_healed:
                self.publish(search="skipped")
                break
        if overflows:  # last, since the causes also say why no remedy was found
            self._add_causes(printed)
        self._add_next_refusal()

    def _seek(self, remedy: RemedyStep) -> None:
        if remedy.is_wanted(self):
            self._turn_to(remedy.purpose)
            debug.log("search", f"{self.launch.kernel}: looking for {remedy.name}")
            remedy.add(self)

    def _turn_to(self, purpose: Purpose) -> None:
        pool = self.measurer.pool
        if self._wait_for_turn and pool.purpose != purpose:
            pool.close()  # many examiners may wait, and each idle worker holds memory
            signal.alarm(0)
            self._wait_for_turn(purpose)
            feed_watchdog()
            pool.purpose = purpose

    def _wants_remedies(self, launch: Launch) -> bool:
        return self.context.task.diagnoses and not self.context.options.quick and _may_have_fix(launch)

    def _judged(self) -> Launch:
        dispatches, device, options = self.captured.dispatches(), self.context.device, self.context.options
        self.footprints = self._measure(dispatches)
        launch = judge(self.launch, self.footprints, device, dispatches, quick=options.quick)
        if self.captured.healed_as in options.healed:  # a fixes file asks for its heal, so that is what is judged
            healed = heal_of(self, launch)
            if healed.heal:
                self.found, self.footprints = replace(self.found, as_written=launch), healed.footprints
                unjudged = replace(self.launch, heal=healed.heal, remedy=None)
                launch = judge(unjudged, self.footprints, device, dispatches, quick=options.quick)
        return launch

    def _measure(self, dispatches: Sequence[Dispatch]) -> list[Footprint]:
        is_cooperative = any(one.is_cooperative for one in dispatches)  # only a binary shows how many run at once
        refusable = [one for one in dispatches if _may_be_refused(one, self.context.device)]
        if is_cooperative or not self.context.options.quick:
            return self._all_configs(whole=is_cooperative or any(one.skipped for one in refusable))
        if refusable:  # one config that the driver refuses ends an autotune
            return self.measurer.measure(self.captured.configs, "allocation")
        return self._first_fit()

    def _first_fit(self) -> list[Footprint]:
        kernels, configs = self.captured.configs, self.launch.configs
        footprints = [Footprint()] * len(kernels)
        for index in sorted(range(len(kernels)), key=lambda i: _bulk(configs[i].setting, self.captured.schedule)):
            found = footprints[index] = self.measurer.measure_one(kernels[index], "allocation")
            if fits(found, self.context.device) or _is_fatal(found):
                break
        return footprints

    def _all_configs(self, *, whole: bool) -> list[Footprint]:
        kernels, device = self.captured.configs, self.context.device
        footprints = self.measurer.measure(kernels, "allocation")
        if any(found.measured == "binary" for found in footprints):
            message = f"{self.captured.compiler} could not be stopped early, so every config is compiled to the end"
            self.context.warn("no-early-stop", message, advice="the figures are exact, but this is slow")
        if any(_is_fatal(found) for found in footprints):
            return footprints
        fitting = [index for index, found in enumerate(footprints) if fits(found, device)]
        if fitting and not whole and not self._needs_binary():
            return footprints
        fitting.sort(key=lambda i: _effort(footprints[i]))
        if fitting and self.context.options.confirm:
            footprints = self._with_crashes_of_oversized(footprints)
        batches = [fitting] if whole or self.context.options.confirm else [[index] for index in fitting]
        for batch in batches:
            binaries = self.measurer.measure([kernels[index] for index in batch], "binary")
            for index, binary in zip(batch, binaries, strict=True):
                footprints[index] = replace(footprints[index], problem=binary.problem) if binary.problem else binary
            if any(fits(found, device) or _is_fatal(found) for found in binaries):
                break
        return footprints

    def _with_crashes_of_oversized(self, footprints: list[Footprint]) -> list[Footprint]:
        """An autotuner compiles an oversized config to the end before it skips it."""
        oversized = [index for index, found in enumerate(footprints) if excess(found, self.context.device)]
        binaries = self.measurer.measure([self.captured.configs[index] for index in oversized], "binary")
        problems = {index: one.problem for index, one in zip(oversized, binaries, strict=True) if one.problem}
        if unfinished := sum(not problem.is_final for problem in problems.values()):
            message = f"{unfinished} oversized configs of {self.launch.kernel} were not compiled to the end in time"
            advice = "raise --timeout, or remove them: the autotuner compiles them too"
            self.context.gap("slow-config", message, self.launch.site, advice)
        fatal = {index: problem for index, problem in problems.items() if problem.kind in ("error", "crash")}
        return [replace(found, problem=fatal.get(index, found.problem)) for index, found in enumerate(footprints)]

    def _map(self, index: int) -> tuple[Buffer, ...]:
        buffers = self.measurer.measure_one(self.captured.configs[index], "map").buffers
        if not buffers and (shared := self.launch.configs[index].shared):
            message = f"{self.captured.compiler} gave no memory map for {self.launch.kernel}"
            self.context.warn("no-map", message, self.launch.site)
            return (Buffer(0, shared, "unattributed"),)
        return tuple(
            replace(found, source=found.source and self.context.sites.shorten(found.source)) for found in buffers
        )

    def _add_causes(self, printed: int) -> None:
        """Makes the extra measurements that causes are derived from. The error shows the need of config `printed`."""
        captured, device = self.captured, self.context.device

        def need(compilation: Compilation | None) -> int | None:
            return self.measurer.measure_one(compilation, "allocation").shared if compilation else None

        space = captured.space(self.usable)
        candidates = list(filter(None, (space.step_down(printed, name) for name in space.knobs)))
        steps = tuple(
            KnobStep(name, space.knobs[name].kind, int(space.bases[printed][name] or 0), value, found.shared)
            for candidate, found in zip(candidates, self.evaluator().measure(candidates), strict=True)
            for name, value in candidate.changes
            if found.shared is not None
        )
        _, least = min((one.shared, index) for index, one in enumerate(self.footprints) if one.shared is not None)
        needs = ((names, need(compilation)) for names, compilation in captured.narrowed(least))
        narrowed, narrow_need = next((pair for pair in needs if pair[1] is not None), ((), None))
        observed = Observations(steps, need(captured.unaligned(printed)), narrowed, narrow_need)
        if not self.launch.closest:
            observed = replace(
                observed,
                roomier=self._room_elsewhere(least),
                untried=tuple(captured.untried_tiles(printed)),
                unsearched=captured.why_unsearched(printed),
            )
        self.publish(causes=(*self.launch.causes, *causes_of(self.launch, observed, device)))

    def _room_elsewhere(self, config: int) -> tuple[tuple[str, int], ...]:
        """Returns the larger devices on which the config fits as it is, each with its need there."""
        pairs = ((device, self.captured.for_device(config, device)) for device in self.context.task.roomier)
        known = [(device, compilation) for device, compilation in pairs if compilation]
        measured = zip(known, self.measurer.measure([one for _, one in known], "allocation"), strict=True)
        return tuple((device.name, found.shared or 0) for (device, _), found in measured if fits(found, device))

    def _add_next_refusal(self) -> None:
        fix = self.launch.fix
        refused = self.evaluator().refusal(self.candidates[key_of(fix)]) if fix else None
        if refused:
            cause = Cause("refused-next", f"once it fits, the driver refuses it: {refused.cause.message}")
            self.publish(causes=(*self.launch.causes, cause), remedy=refused.remedy)


def feed_watchdog() -> None:
    signal.alarm(_WATCHDOG_SECONDS)


def _is_fatal(footprint: Footprint) -> bool:
    """Tells whether a config has a problem that an autotuner does not skip."""
    return footprint.problem is not None and footprint.problem.kind != "rejected"


def _may_have_fix(launch: Launch) -> bool:
    """Nothing avoids an error in the kernel's own code, or a dtype that the GPU lacks, which has its `remedy`."""
    if launch.verdict == "broken":
        is_late = launch.problem is not None and launch.problem.stage not in (None, "frontend", "ttir")
        return is_late and not launch.remedy
    return launch.verdict == "fails" and (not launch.is_refused or has_healable_limit(launch))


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
    """Examines a launch while the program waits, in a fork that leaves the real GPU alone."""
    answer = folder / f"examined-{examiner.found.index}"

    def examine() -> None:
        hide_gpu()
        examiner.run()
        answer.write_bytes(pickle.dumps(Examined(examiner.found, examiner.candidates)))

    with open(f"{answer}.lock", "w") as lock:  # ranks that make the same launch share one answer
        locks.lock_byte(lock)
        if not answer.exists():
            processes.run_in_fork(examine)
    return pickle.loads(answer.read_bytes()) if answer.exists() else Examined(examiner.found)


def check_winners(launch: CapturedLaunch, inheritance: Inheritance, measure: MeasureAll, context: Context) -> None:
    """Leaves a gap if a config that can win an earlier launch with the same autotune key fails at this one.

    A key can leave out what changes the footprint. Timing picks the winner, so that is no pass.
    """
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

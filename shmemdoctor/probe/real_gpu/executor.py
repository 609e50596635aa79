"""Launches for real. A launch that overflows is recorded, and then goes on with its heal."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from shmemdoctor.analysis.limits import fits
from shmemdoctor.analysis.observed import with_observation, with_outcome
from shmemdoctor.analysis.space import Candidate
from shmemdoctor.examination.context import Context
from shmemdoctor.examination.examiner import Examiner, key_of
from shmemdoctor.examination.live import Examined, examine_and_wait
from shmemdoctor.examination.measuring import Measurer
from shmemdoctor.examination.timing import timed
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.interface import CapturedLaunch
from shmemdoctor.model import Choice, Excess, Fix, Launch, Notice
from shmemdoctor.probe.program.rounds import Round
from shmemdoctor.probe.program.script import summary_of
from shmemdoctor.probe.real_gpu.card import Card
from shmemdoctor.probe.virtual_gpu import answer_for_device
from shmemdoctor.protocol import Found
from shmemdoctor.tensors.host_copy import host_copier

Remedy = Literal[Choice, "heal"]


class Executor:
    def __init__(self, context: Context, round_: Round, card: Card) -> None:
        self._context, self._round, self._card = context, round_, card
        self.examined: dict[int, Examined] = {}
        self.choice: Remedy | None = None
        """A launch that overflows goes on with this, if it has it."""
        self.timings: dict[int, float] | None = None
        """If this is set, each launch that uses a heal or an edit is timed. That launches it many times."""

    def publish(self, index: int, launch: Launch) -> None:
        examined = self.examined[index]
        examined.found = replace(examined.found, launch=launch)
        self._context.channel.send(examined.found)

    def findings(self, index: int) -> Launch:
        return self.examined[index].found.launch

    def examine(self, index: int, captured: CapturedLaunch) -> None:
        """The script waits for the examiner, because what is launched depends on its answer."""
        context, outline = self._context, captured.outline()
        measurer = Measurer(context.plan, context.channel)
        context.channel.send(Found(index, outline))
        with self._round.clock_stopped():
            with contextlib.closing(measurer.pool):
                footprints = measurer.measure(captured.configs, "allocation")
            works = any(fits(one, context.device) for one in footprints) and not any(one.problem for one in footprints)
            copy = captured if works else captured.with_tensors(host_copier())
            examiner = Examiner(index, outline, copy, context, None)
            hide_gpu = functools.partial(answer_for_device, Monkeypatches(), context)
            self.examined[index] = examine_and_wait(examiner, self._round.folder, hide_gpu)
            context.learnt.extend(self.examined[index].found.launch.vetoes)
            self._observe(index, captured)
            if self.findings(index).shortlist:
                self._time_shortlist(index, captured)

    def _time_shortlist(self, index: int, captured: CapturedLaunch) -> None:
        candidates = self.examined[index].candidates

        def launcher_of(fix: Fix, copy: Callable[[Any], Any]) -> Callable[[], None] | None:
            return self._card.launcher(captured.with_tensors(copy), candidates[key_of(fix)], fix)

        with self._card.alone():
            launch = timed(self.findings(index), captured.effects(), launcher_of, self._context.task.prefer)
        self.publish(index, launch)

    def _observe(self, index: int, captured: CapturedLaunch) -> None:
        examined, launch = self.examined[index], self.examined[index].found.launch
        if self._shows_at_launch(launch) or (config := _decisive_config(launch)) is None:
            return
        fails = launch.verdict == "fails"
        heals = not fails and launch.heal is not None
        observation, examined.error = self._card.observe(captured, config, is_oversized=fails, heals=heals)
        self._note(index, *with_observation(launch, config, observation))

    def execute(self, index: int, captured: CapturedLaunch) -> None:
        examined, launch = self.examined[index], self.examined[index].found.launch
        is_unseen = launch.observed is None and launch.verdict in ("fits", "fails")
        if launch.is_refused or (is_unseen and self._shows_at_launch(launch)):
            try:
                self._try_as_written(index, captured)
                return
            except Exception as error:
                if error is not examined.error or not self._edit_for(launch):
                    raise
        fix = self._edit_for(launch)
        candidate = examined.candidates.get(key_of(fix)) if fix else None
        if candidate is None and launch.heal:
            fix, candidate = None, Candidate(launch.heal.config)
        elif candidate is None and launch.verdict != "fails":
            candidate = _fitting_config(launch)
        with self._round.clock_stopped():
            launcher = self._card.launcher(captured, candidate, fix) if candidate else None
        if launcher is None:
            raise examined.error or _error_of(launch, captured)
        launcher()
        if (fix or launch.heal) and self.timings is not None and index not in self.timings:
            self.timings[index] = self._card.milliseconds(launcher)

    def _edit_for(self, launch: Launch) -> Fix | None:
        """Returns the edit that a launch goes on with. Unless one is asked for, that is at most fewer stages."""
        if self.choice == "heal" or not (self.choice or self._context.task.retiles):
            return None if launch.heal else launch.fewer_stages
        chosen: Fix | None = getattr(launch, self.choice or "fix")
        return chosen or launch.fix

    def _shows_at_launch(self, launch: Launch) -> bool:
        """Tells whether loading the kernel says nothing of this outcome."""
        return launch.is_refused or launch.language not in self._card.loaders

    def _try_as_written(self, index: int, captured: CapturedLaunch) -> None:
        """The driver refuses a launch at once, so making it shows whether the prediction holds."""
        examined, launch = self.examined[index], self.examined[index].found.launch
        if launch.resource == "cooperative_grid" and self._context.device != self._context.task.host:
            examined.error = RuntimeError(launch.causes[0].message)  # this card has other multiprocessors
            raise examined.error
        failing = (Candidate(n) for n, one in enumerate(launch.configs) if one.resource == launch.resource)
        candidate = next(failing) if launch.verdict == "fails" else _fitting_config(launch)
        with self._round.clock_stopped():
            launcher = self._card.launcher(captured, candidate, None) if candidate else None
        if launcher is None:
            return
        try:
            launcher()
        except Exception as error:
            if captured.is_refusal(error):
                examined.error = error
                self._note(index, *with_outcome(launch, summary_of(error)))
            raise
        self._note(index, *with_outcome(launch, None))

    def _note(self, index: int, launch: Launch, notice: Notice | None) -> None:
        self.publish(index, launch)
        if notice:
            self._context.gap(notice.code, notice.message, notice.site, notice.advice)


def _fitting_config(launch: Launch) -> Candidate | None:
    usable = [number for number, config in enumerate(launch.configs) if config.fits]
    return Candidate(max(usable, key=lambda n: launch.configs[n].measured == "binary")) if usable else None


def _decisive_config(launch: Launch) -> int | None:
    """Returns the one whose need the error prints, or the one that is launched."""
    for number, config in enumerate(launch.configs):
        if config.resource if launch.verdict == "fails" else config.fits and config.measured == "binary":
            return number
    return None


def _error_of(launch: Launch, captured: CapturedLaunch) -> Exception:
    if launch.verdict == "fails" and launch.resource:
        return captured.overflow_error(Excess(launch.resource, launch.required or 0, launch.available or 0))
    reason = launch.problem.message if launch.problem else "not measured"
    return RuntimeError(f"{launch.kernel} cannot be launched: {reason}")

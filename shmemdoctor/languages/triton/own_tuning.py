"""Follows a tuner that the program has written itself, which times one launch in several settings and keeps the best.

Every time is the same here, so any setting may be the winner. A later launch in one of them is tried in the others too.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import torch

from shmemdoctor.analysis.space import Candidate
from shmemdoctor.analysis.verdicts import excess, fits
from shmemdoctor.languages.interface import CaptureOptions, LaunchSink
from shmemdoctor.languages.triton.compilation import TritonCompilation
from shmemdoctor.languages.triton.launch import TritonLaunch
from shmemdoctor.made_up.timed import Timing, timer
from shmemdoctor.model import Problem
from shmemdoctor.source.catching import is_expected, is_forgiven
from shmemdoctor.tensors.arguments import tensors_of

Numbers = frozenset[tuple[str, int]]


@dataclass
class _Contest:
    """Holds the settings in which one line has timed one kernel on the same inputs."""

    timed_at: tuple[str, int]
    last: Timing | None = None
    settings: dict[Numbers, TritonCompilation] = field(default_factory=dict)
    cleared: set[str] = field(default_factory=set)
    """These are the keys of the later launches that have been tried in all of them."""

    def enter(self, launch: TritonLaunch, timing: Timing) -> None:
        # Launches that are timed together are steps of one piece of work, and no rivals.
        numbers = _numbers_of(launch)
        if timing is not self.last and numbers not in self.settings:
            self.settings[numbers] = launch.configs[0]
            self.cleared.clear()
        self.last = timing


class OwnTuning:
    def __init__(self, options: CaptureOptions, sink: LaunchSink) -> None:
        self._options, self._sink = options, sink
        self._contests: defaultdict[object, dict[object, _Contest]] = defaultdict(dict)
        self._trials: set[str] = set()

    def follow(self, launch: TritonLaunch) -> None:
        timing = timer.running
        if not (timing or self._contests) or launch.intercepted.tuner or launch.intercepted.warmup:
            return
        contests = self._contests[launch.function]
        if contests and not self._is_trial(launch, timing):
            for contest in list(contests.values()):
                self._try_rivals(launch, contest)
        if timing:
            key = (timing.started_at, _inputs_of(launch))
            contests.setdefault(key, _Contest(timing.started_at)).enter(launch, timing)

    def _is_trial(self, launch: TritonLaunch, timing: Timing | None) -> bool:
        """Tells whether the program has tried this very launch: by a tuner's line again, or ready for it to fail."""
        key, contests = launch.configs[0].key, list(self._contests[launch.function].values())
        is_tuned_again = timing and any(timing.started_at == contest.timed_at for contest in contests)
        if key not in self._trials and (is_tuned_again or is_expected(launch.overflow_name) or is_forgiven()):
            self._trials.add(key)
        return key in self._trials

    def _try_rivals(self, launch: TritonLaunch, contest: _Contest) -> None:
        own = launch.configs[0]
        if len(contest.settings) < 2 or own.key in contest.cleared:
            return
        contest.cleared.add(own.key)
        untuned = frozenset.intersection(*contest.settings)
        rivals = {numbers - untuned: timed for numbers, timed in contest.settings.items()}
        numbers = _numbers_of(launch)
        is_winner = any(tuned <= numbers for tuned in rivals)
        if not (is_winner and self._fits(own)):
            return
        if any(own.key == timed.key for timed in rivals.values()) and not launch.is_replayable:
            return  # it is the very binary that was timed, as any other winner would be
        for tuned, timed in rivals.items():
            doubt = self._doubt(launch, tuned)
            if doubt and self._fits(timed):
                self._leave_gap(launch.name, contest, tuned, doubt)
                return

    def _doubt(self, launch: TritonLaunch, tuned: Numbers) -> str | None:
        """Says why the launch is not known to fit in this setting."""
        changes_tiles = any(name not in launch.schedule for name, _ in tuned - _numbers_of(launch))
        if changes_tiles and not launch.is_replayable:  # as by a handle, where only the options can be turned
            return "could not be measured here"
        here = launch.compilation(Candidate(0).changed(**dict(tuned)))
        if isinstance(here, Problem):
            return None
        passed = excess(self._sink.footprint(here, "allocation"), self._options.device)
        return None if passed is None else "does not fit here"

    def _fits(self, compilation: TritonCompilation) -> bool:
        return fits(self._sink.footprint(compilation, "allocation"), self._options.device)

    def _leave_gap(self, kernel: str, contest: _Contest, tuned: Numbers, doubt: str) -> None:
        setting = " ".join(f"{name}={value}" for name, value in sorted(tuned))
        timed_at = self._options.sites.show(*contest.timed_at)
        message = (
            f"{kernel} is launched in one of the settings that the program has timed at {timed_at}, "
            f"and {setting}, which may be the fastest there, {doubt}"
        )
        advice = "time the settings again for this launch, or leave that one out"
        self._sink.gap("decided-by-timing", message, self._options.sites.here(), advice)


def _numbers_of(launch: TritonLaunch) -> Numbers:
    """Returns all that a tuner may turn: the integer constexprs, the warps and the stages."""
    request = launch.configs[0].request
    values = {name: request.constants[name] for name in launch.integer_constexprs(set(request.constants))}
    values |= {name: request.options.get(name) for name in launch.schedule}
    return frozenset((name, value) for name, value in values.items() if type(value) is int)


def _inputs_of(launch: TritonLaunch) -> object:
    """Returns what stays the same while a tuner tries its settings."""
    call = launch.intercepted.configs[0].call
    tensors = tensors_of(call.named.values() if call else ())
    flags = [(name, value) for name, value in launch.configs[0].request.constants.items() if type(value) is bool]
    with torch._C.DisableTorchFunction():
        return *((tensor.dtype, tuple(tensor.shape)) for tensor in tensors), *flags

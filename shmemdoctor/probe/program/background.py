"""Has each new launch examined in a fork, while the script goes on."""

import functools
import os
from collections import Counter

from shmemdoctor.examination.context import Context
from shmemdoctor.examination.examiner import Examiner, feed_watchdog
from shmemdoctor.examination.outlook import Outlook
from shmemdoctor.isolation import processes
from shmemdoctor.isolation.slots import leave_seat, wait_for_seat
from shmemdoctor.languages.interface import CapturedLaunch
from shmemdoctor.probe.program.rounds import Round
from shmemdoctor.protocol import Found


class BackgroundExaminers:
    def __init__(self, context: Context, round_: Round) -> None:
        self._context, self._round = context, round_
        self._ordinals: Counter[str] = Counter()
        self._outlook = None if context.task.diagnoses else Outlook(round_.folder)
        self._seat: int | None = None

    def examine(self, index: int, captured: CapturedLaunch) -> None:
        context, launch = self._context, captured.outline()
        context.channel.send(Found(index, launch))
        place, trials = launch.outline, context.task.trials
        trial = next((t for t in trials if (t.launch, t.ordinal) == (place, self._ordinals[place])), None)
        self._ordinals[place] += 1
        is_beside_the_point = context.task.pastes and not launch.generated
        if context.plan.thoroughness == "capture" or (trials and not trial) or is_beside_the_point:
            return
        examiner = Examiner(index, launch, captured, context, trial, self._needs_binary)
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
        if self._outlook:
            self._outlook.keep_open()
        examiner.run()
        self._note(examiner)

    def _note(self, examiner: Examiner) -> None:
        if self._outlook and examiner.found.launch.verdict == "fails":
            self._outlook.note_failure()

    def _needs_binary(self) -> bool:
        """Where only the run's verdict is wanted, one failure makes it idle to prove that another launch compiles."""
        if self._outlook is None:
            return True
        if self._seat is not None:
            leave_seat(self._seat)  # or the script could not get to the launch that fails
            self._outlook.wait(feed_watchdog)
        return not self._outlook.has_failure

"""Inside the script's process: hands each new launch to an examiner, and answers what the script asks of a kernel."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from triton.runtime.autotuner import OutOfResources

from shmemdoctor.analysis.limits import excess, fits
from shmemdoctor.examination.context import Context
from shmemdoctor.examination.examiner import Examiner
from shmemdoctor.examination.measuring import Measurer, TritonCompilation
from shmemdoctor.isolation import processes
from shmemdoctor.isolation.slots import wait_for_seat
from shmemdoctor.languages.triton.capture import BoundConfig, Capture, InterceptedCall
from shmemdoctor.languages.triton.compat import requests
from shmemdoctor.languages.triton.compat.launcher import tuning
from shmemdoctor.languages.triton.compat.launcher.layers import Call
from shmemdoctor.languages.triton.compat.launcher.stand_in import StandIn
from shmemdoctor.languages.triton.compilation import artifacts_of
from shmemdoctor.languages.triton.launch import TritonLaunch, keyed
from shmemdoctor.model import Depth, Footprint
from shmemdoctor.probe.program.rounds import Round
from shmemdoctor.protocol import Found, LaunchInTest, LaunchRelied, SharedWinner
from shmemdoctor.source import sites
from shmemdoctor.source.handlers import handles_out_of_resources

Numbering = Callable[[tuple[str, ...]], tuple[int, bool]]
"""Gives a launch its index among those of several processes, and says whether this process is the first to make it."""


class Recorder(contextlib.ExitStack):
    def __init__(
        self,
        context: Context,
        round_: Round,
        execute: Callable[[BoundConfig], None],
        numbering: Numbering | None = None,
    ) -> None:
        """`execute` stands for the kernel's run."""
        super().__init__()
        self._context, self._round, self._execute = context, round_, execute
        self._numbering = numbering or (lambda _: (len(self._indices), True))
        self._ties: set[LaunchInTest] = set()
        self.launches = 0
        self._capture = Capture(self)
        self._measurer = Measurer(context)
        self._lock = threading.RLock()
        self._indices: dict[tuple[str, ...], int] = {}
        self._ordinals: Counter[tuple[str, str]] = Counter()
        self._warmed: dict[str, int] = {}
        self._tentative: set[int] = set()
        self._first_with_key: dict[str, int] = {}
        self._sharing: set[tuple[int, int]] = set()
        self._examiners: list[int] = []
        self._artifacts: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}

    def __enter__(self) -> "Recorder":
        self.enter_context(requests.intercept(self._stand_in))
        self.enter_context(self._capture)
        return self

    @property
    def is_launching(self) -> bool:
        return self._capture.is_launching

    def _stand_in(self, request: requests.Request) -> Any:
        return StandIn(request, TritonCompilation.of(request, self._context).key, self)

    def launched(self, captured: InterceptedCall) -> None:
        if not self._context.in_script:
            self._context.gap(
                "child-process",
                f"a child process launches {captured.variants[0].kernel.name}",
                self._context.sites.here(),
                "check the child's work as a script of its own",
            )
            return
        error = None if captured.warmup else self._expected_error(captured.variants)
        index, self.launches = -1, self.launches + 1
        if not self._round.is_abandoned:
            with self._lock:
                index = self._record(captured, tentative=captured.warmup or error is not None)
        if error:
            raise error
        if not captured.warmup:
            self._run(index, captured)

    def _run(self, index: int, captured: InterceptedCall) -> None:
        self._execute(captured.variants[0])

    def _record(self, captured: InterceptedCall, *, tentative: bool) -> int:
        identity = tuple(variant.kernel.hash for variant in captured.variants)
        index = self._indices.get(identity)
        if index is None and captured.call is None:
            index = self._warmed.get(identity[0])
        if index is None:
            index, is_first = self._numbering(identity)
            self._indices[identity] = index
            if tentative:
                self._tentative.add(index)
                self._warmed.update(dict.fromkeys(identity if len(identity) == 1 else (), index))
                self._context.channel.send(LaunchRelied(index, tentative=True))
            if is_first:
                self._examine(index, captured)
        elif index in self._tentative and not tentative:
            self._tentative.remove(index)
            self._context.channel.send(LaunchRelied(index, tentative=False))
        tie = LaunchInTest(index, self._context.scope.test, tentative)
        if self._context.task.program.kind == "suite" and tie not in self._ties:
            self._ties.add(tie)
            self._context.channel.send(tie)
        if captured.tuning_key:
            earlier = self._first_with_key.setdefault(captured.tuning_key, index)
            if earlier != index and (earlier, index) not in self._sharing:
                self._sharing.add((earlier, index))
                self._context.channel.send(SharedWinner(earlier, index, tuple(tuning.key_names(captured.tuner))))
        return index

    def _examine(self, index: int, captured: InterceptedCall) -> None:
        context = self._context
        subject = TritonLaunch(captured, self._capture, context)
        launch = subject.outline()
        context.channel.send(Found(index, launch))
        place = launch.kernel, launch.site
        trial = next(
            (t for t in context.task.trials if (t.kernel, t.site, t.ordinal) == (*place, self._ordinals[place])), None
        )
        self._ordinals[place] += 1
        if context.plan.thoroughness == "capture" or (context.task.trials and not trial):
            return
        examiner = Examiner(index, launch, subject, context, trial)
        if not trial and examiner.answer_from_cache():
            return
        with self._round.clock_stopped():
            seat = wait_for_seat(context.plan.folder, context.plan.jobs + 1)
        pid = processes.fork(examiner.run)
        os.close(seat)
        self._round.spare(pid)
        self._examiners = [pid, *(other for other in self._examiners if not processes.has_ended(other))]

    def _measure_now(self, variants: list[BoundConfig], depth: Depth) -> list[Footprint]:
        with self._lock, self._round.clock_stopped(), contextlib.closing(self._measurer.pool):
            return self._measurer.measure([keyed(variant) for variant in variants], depth)

    def _expected_error(self, variants: list[BoundConfig]) -> Exception | None:
        """A script that catches OutOfResources gets it, so that its fallback is checked too."""
        watched = (frame for frame in sites.frames() if "OutOfResources" in frame.f_code.co_names)
        if not any(handles_out_of_resources(f) and not sites.is_machinery(f.f_code.co_filename) for f in watched):
            return None
        footprints = self._measure_now(variants, "allocation")
        passed = excess(footprints[0], self._context.device)
        if not passed or any(fits(footprint, self._context.device) for footprint in footprints):
            return None
        error: Exception = OutOfResources(passed.required, passed.available, passed.resource.replace("_", " "))
        return error

    def footprint(self, kernel: StandIn, depth: Depth) -> Footprint:
        if depth == "binary" and not fits(allocation := self.footprint(kernel, "allocation"), self._context.device):
            return allocation  # compiling an oversized kernel to the end can take minutes
        (footprint,) = self._measure_now([BoundConfig(kernel)], depth)
        if footprint.problem:
            raise RuntimeError(f"{kernel.name} does not compile: {footprint.problem.message}")
        return footprint

    def artifacts(self, kernel: StandIn) -> tuple[dict[str, Any], dict[str, Any]]:
        if kernel.hash not in self._artifacts:
            plan = self._context.plan
            outcome = self._measurer.pool.run_alone(lambda: artifacts_of(kernel.request, plan.folder), plan.timeout)
            if outcome.value is None:
                raise RuntimeError(f"{kernel.name} does not compile: {outcome.detail}")
            self._artifacts[kernel.hash] = outcome.value
        return self._artifacts[kernel.hash]

    def load(self, kernel: StandIn) -> None:
        if error := self._expected_error([BoundConfig(kernel)]):
            raise error
        # Loading alone raises the error, so the script relies on this kernel from here on.
        if not self._round.is_abandoned:
            with self._lock:
                self._record(InterceptedCall(None, [BoundConfig(kernel)]), tentative=False)

    def launch(self, kernel: StandIn, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
        if self._capture.is_launching:
            return
        function, call = kernel.request.function, None
        if function is not None:
            constants = kernel.request.constants
            names = function.arg_names
            if len(arguments) < len(names):  # before 3.3 the constexprs are left out
                names = [name for index, name in enumerate(names) if index not in function.constexprs]
            call = Call(function, (), {**constants, **dict(zip(names, arguments, strict=False)), "grid": grid})
        self.launched(InterceptedCall(None, [BoundConfig(kernel, call=call)]))

"""Launches for real. A launch that overflows is recorded, and then goes on with its working setting."""

import functools
import os
import pickle
from dataclasses import dataclass, replace
from typing import Any, Literal

from triton.runtime.autotuner import OutOfResources

from shmemdoctor.analysis.limits import fits
from shmemdoctor.analysis.observed import with_observation
from shmemdoctor.analysis.space import Candidate
from shmemdoctor.examination.context import Context
from shmemdoctor.examination.examiner import Examiner
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.isolation import processes
from shmemdoctor.languages.inductor import language as inductor
from shmemdoctor.languages.triton.capture import BoundConfig, InterceptedCall
from shmemdoctor.languages.triton.compat.launcher import loading, tuning
from shmemdoctor.languages.triton.compat.launcher.driver import install_driver
from shmemdoctor.languages.triton.compat.launcher.layers import grid_follows
from shmemdoctor.languages.triton.compat.requests import Request
from shmemdoctor.languages.triton.launch import TritonLaunch
from shmemdoctor.model import Launch
from shmemdoctor.probe.program.recorder import Recorder
from shmemdoctor.probe.program.rounds import Round
from shmemdoctor.probe.real_gpu.card import Card
from shmemdoctor.probe.virtual_gpu.apis import cuda_api
from shmemdoctor.protocol import Found, LaunchRelied
from shmemdoctor.tensors.host_copy import on_host

Choice = Literal["closest", "smallest"]


@dataclass
class Examined:
    found: Found
    candidates: dict[str, Candidate]
    is_replayable: bool
    error: Exception | None = None
    """What loading the author's own setting raised."""

    @property
    def launch(self) -> Launch:
        return self.found.launch


class Executor(Recorder):
    def __init__(self, context: Context, round_: Round, card: Card) -> None:
        super().__init__(context, round_, lambda _: None)
        self._card = card
        self.examined: dict[int, Examined] = {}
        self.choice: Choice = "closest"
        self.timings: dict[int, float] | None = None
        """If set, each launch that uses a working setting is timed. That launches it many times."""
        self._choices_of_inductor: list[int] = []

    def publish(self, index: int, launch: Launch) -> None:
        examined = self.examined[index]
        examined.found = replace(examined.found, launch=launch)
        self._context.channel.send(examined.found)

    def survived(self) -> None:
        """The script has come to its end, so Inductor found something else wherever one of its choices overflowed."""
        for index in self._choices_of_inductor:
            self._context.channel.send(LaunchRelied(index, tentative=True, survived=True))

    def _stand_in(self, request: Request) -> Any:
        kernel = super()._stand_in(request)
        if self._capture.is_launching or not inductor.is_compiling():
            return kernel
        is_choice = inductor.has_alternatives()
        with self._lock:
            index = self._record(InterceptedCall(None, [BoundConfig(kernel)]), tentative=is_choice)
        if is_choice:
            self._choices_of_inductor.append(index)
        elif fix := self.examined[index].candidates.get("closest"):
            request = request.with_options(dict(fix.changes))
        if (error := self.examined[index].error) and is_choice:
            raise error
        return self._card.compile(request)

    def _examine(self, index: int, captured: InterceptedCall) -> None:
        """Waits for the examiner: what is launched depends on its answer."""
        context = self._context
        subject = TritonLaunch(captured, self._capture, context)
        outline = subject.outline()
        context.channel.send(Found(index, outline))
        if not any(fits(found, context.device) for found in self._measure_now(captured.variants, "allocation")):
            subject = TritonLaunch(on_host(captured), self._capture, context)
        answer = self._round.folder / f"examined-{index}"

        def examine() -> None:
            patches = Monkeypatches()
            install_driver(patches, context.device)
            cuda_api.install(patches, context.device)
            examiner = Examiner(index, outline, subject, context, None)
            examiner.run()
            is_replayable = bool(examiner.candidates) and subject.is_replayable
            answer.write_bytes(pickle.dumps(Examined(examiner.found, examiner.candidates, is_replayable)))

        with self._round.clock_stopped():
            os.waitpid(processes.fork(examine), 0)
            self.examined[index] = (
                pickle.loads(answer.read_bytes()) if answer.exists() else Examined(Found(index, outline), {}, False)
            )
            self._observe(index, subject)

    def _observe(self, index: int, subject: TritonLaunch) -> None:
        examined = self.examined[index]
        if (config := _decisive_config(examined.launch)) is None:
            return
        observation, examined.error = self._card.observe(
            subject.kernels[config], is_oversized=examined.launch.verdict == "fails"
        )
        launch, notice = with_observation(examined.launch, config, observation)
        self.publish(index, launch)
        if notice:
            self._context.gap(notice.code, notice.message, notice.site, notice.advice)

    def _run(self, index: int, captured: InterceptedCall) -> None:
        examined, subject = self.examined[index], TritonLaunch(captured, self._capture, self._context)
        launch, fix = examined.launch, getattr(examined.launch, self.choice)
        candidate = examined.candidates.get(self.choice)
        if candidate is None and launch.verdict != "fails":
            usable = [number for number, config in enumerate(launch.configs) if config.fits]
            candidate = Candidate(max(usable, key=lambda n: launch.configs[n].measured == "binary")) if usable else None
        if candidate is None:
            raise _error_of(examined)
        variant = captured.variants[candidate.base]
        vars(subject)["is_replayable"] = examined.is_replayable
        # A config that was not the last to be bound needs its hook run again.
        replays = captured.call and (
            examined.is_replayable or not variant.call or (variant.config and variant.config.pre_hook)
        )
        call = subject.call(candidate) if replays else variant.call
        if call is None or (
            fix and fix.recipe and not all(grid_follows(call, name) for name in fix.recipe.grid_follows)
        ):
            raise _error_of(examined)
        with self._round.clock_stopped():
            compiled = self._card.compiled(subject.kernel(candidate))
        if captured.tuner and variant.config:
            captured.tuner.best_config = tuning.changed_config(variant.config, dict(candidate.changes))
        loading.launch(compiled, call)
        if fix and self.timings is not None and index not in self.timings:
            self.timings[index] = self._card.milliseconds(functools.partial(loading.launch, compiled, call))


def _decisive_config(launch: Launch) -> int | None:
    """The one whose need the error prints, or the one that is launched."""
    for number, config in enumerate(launch.configs):
        if config.resource if launch.verdict == "fails" else config.fits and config.measured == "binary":
            return number
    return None


def _error_of(examined: Examined) -> Exception:
    launch = examined.launch
    if launch.verdict == "fails":
        return examined.error or OutOfResources(
            launch.required, launch.available, str(launch.resource).replace("_", " ")
        )
    return RuntimeError(
        f"{launch.kernel} cannot be launched: {launch.problem.message if launch.problem else 'not measured'}"
    )

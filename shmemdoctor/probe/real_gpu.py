"""Executes a program on the local GPU, which may pass for another device.

A launch that overflows is recorded, and then goes on with its heal or its edit. A known case is run with each of those,
compared with its torch reference, and timed.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from shmemdoctor.analysis.space import Candidate
from shmemdoctor.analysis.verdicts import fits
from shmemdoctor.examination.context import Context
from shmemdoctor.examination.examination import key_of
from shmemdoctor.examination.examiner import Examined, Examiner, examine_and_wait
from shmemdoctor.examination.measuring import Measurer
from shmemdoctor.languages import abilities_for
from shmemdoctor.languages.interface import CapturedLaunch, Launcher, Loader
from shmemdoctor.model import Choice, Excess, Execution, Fix, Launch, Notice, Observation, Refusal, Resource
from shmemdoctor.probe.timing import milliseconds, timed
from shmemdoctor.program.rounds import Round
from shmemdoctor.program.script import case_function, summary_of
from shmemdoctor.protocol import Found
from shmemdoctor.running.edits import describe_as
from shmemdoctor.system import locks
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.system.workers import Pool
from shmemdoctor.tensors.arguments import host_copier
from shmemdoctor.virtual_gpu import answer_for_device

Remedy = Literal[Choice, "heal"]
_CHOICES: tuple[Remedy, ...] = ("heal", "closest", "smallest", "fastest")
_OVERSIZED_SECONDS = 120


def select_card(context: Context) -> None:
    """Leaves only the host visible, before anything has started CUDA. A launcher needs the other GPUs too."""
    host = context.task.host
    assert host is not None
    if host.local_index or not (context.gpus > 1 or context.task.program.kind == "command"):
        is_hip = host.is_amd and "HIP_VISIBLE_DEVICES" in os.environ
        variable = "HIP_VISIBLE_DEVICES" if is_hip else "CUDA_VISIBLE_DEVICES"
        os.environ[variable] = host.entry_in(os.environ.get(variable))


_REPORT_IT = "please report this, with the output of `shmemdoctor env`"


class Card:
    def __init__(self, context: Context, folder: Path) -> None:
        assert context.task.host is not None
        self._context, self._host, self._folder = context, context.task.host, folder
        self.loaders: dict[str, Loader] = {}

    def install(self, patches: Monkeypatches) -> None:
        torch.cuda.init()
        for name, language in self._context.languages.items():
            if loader := language.loader(patches, self._context.capture_options(self._folder)):
                self.loaders[name] = loader
        if self._context.device != self._host:
            describe_as(patches, self._context.device)

    def observe(
        self, launch: CapturedLaunch, config: int, *, is_oversized: bool, heals: bool
    ) -> tuple[Observation, Exception | None]:
        """Loads one config, and returns what the driver did."""
        loader, compilation, plan = self.loaders[launch.language], launch.configs[config], self._context.plan
        if is_oversized:  # which can hang or crash the compiler, so a worker builds it first
            seconds = min(_OVERSIZED_SECONDS, plan.options.timeout)
            outcome = Pool(plan.folder, plan.jobs).run_alone(lambda: bool(loader.build(compilation)), seconds)
            if not outcome.value:
                return Observation(None, error=f"the full compile {outcome.last_line}"), None
        return loader.load(compilation, heals=heals)

    def launcher(self, launch: CapturedLaunch, candidate: Candidate, fix: Fix | None) -> Launcher | None:
        return launch.launcher(candidate, fix, self.loaders.get(launch.language))

    def launcher_as_written(self, launch: CapturedLaunch, candidate: Candidate) -> Launcher | None:
        loader = self.loaders.get(launch.language)
        with loader.as_written() if loader else contextlib.nullcontext():
            return launch.launcher(candidate, None, loader)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Waits until no other run of this probe is timing a launch on the same GPU."""
        with open(os.path.join(self._context.plan.folder, f"gpu-{self._host.local_index}"), "w") as lock:
            locks.lock_byte(lock)
            yield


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

        def launcher_of(fix: Fix, copy: Callable[[Any], Any]) -> Launcher | None:
            return self._card.launcher(captured.with_tensors(copy), candidates[key_of(fix)], fix)

        with self._card.alone():
            launch = timed(self.findings(index), captured.effects(), launcher_of, self._context.options.prefer)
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
        would_run_twice = launch.heal is not None and captured.has_several_kernels
        if launch.is_refused or (is_unseen and self._shows_at_launch(launch) and not would_run_twice):
            try:
                self._try_as_written(index, captured)
                return
            except Exception as error:
                if error is not examined.error or not (launch.heal or self._edit_for(launch)):
                    raise
        fix = self._edit_for(launch)
        candidate = examined.candidates.get(key_of(fix)) if fix else None
        with self._round.clock_stopped():
            if candidate is None and launch.heal:
                launcher = captured.healed_launcher(launch.heal.config, self._card.loaders.get(launch.language))
            else:
                candidate = candidate or (_fitting_config(launch) if launch.verdict != "fails" else None)
                launcher = self._card.launcher(captured, candidate, fix) if candidate else None
        if launcher is None:
            raise examined.error or _error_of(launch, captured)
        launcher()
        if (fix or launch.heal) and self.timings is not None and index not in self.timings:
            with self._card.alone():
                self.timings[index] = milliseconds(launcher)

    def _edit_for(self, launch: Launch) -> Fix | None:
        """Returns the edit that a launch goes on with. Unless one is asked for, that is at most fewer stages."""
        if self.choice == "heal" or not (self.choice or self._context.options.retiles):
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
            launcher = self._card.launcher_as_written(captured, candidate) if candidate else None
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


def with_observation(launch: Launch, config: int, observation: Observation) -> tuple[Launch, Notice | None]:
    """Sets the prediction beside what loading `config` did. Where they differ, a notice keeps it from passing."""
    if observation.loaded is None:
        return replace(launch, observed=observation), None
    fails = launch.verdict == "fails"
    required = launch.required if fails else launch.configs[config].shared
    predicted = not fails, required, launch.available
    agrees = (observation.loaded, observation.required, observation.available) == predicted
    observed = replace(launch, observed=replace(observation, predicted=required, agrees=agrees))
    if agrees:
        return observed, None
    message = (
        f"THE PREDICTION WAS WRONG: {launch.kernel} should have {'failed' if fails else 'loaded'} with {required} of "
        f"{launch.available}, and on the GPU it {'loaded' if observation.loaded else 'failed'} with "
        f"{observation.required} of {observation.available}"
    )
    notice = Notice("prediction-differs", message, launch.site, _REPORT_IT)
    if observation.loaded:
        return observed, notice
    others: tuple[Resource, ...] = ("tensor_memory", "threads")
    resource = next((name for name in others if name.replace("_", " ") in str(observation.error)), None)
    figures = replace(observed, required=observation.required, available=observation.available)
    return replace(figures, verdict="fails", resource=resource or "shared_memory"), notice


def with_outcome(launch: Launch, refusal: str | None) -> tuple[Launch, Notice | None]:
    """Sets the prediction beside the launch as written. The driver gives no figures, only an error if it refuses."""
    fails = launch.verdict == "fails"
    observed = replace(launch, observed=Observation(not refusal, error=refusal, agrees=bool(refusal) == fails))
    if bool(refusal) == fails:
        return observed, None
    expected, seen = ("refused", "launched") if fails else ("launched", "refused")
    message = f"THE PREDICTION WAS WRONG: the driver should have {expected} {launch.kernel}, and {seen} it"
    notice = Notice("prediction-differs", message, launch.site, _REPORT_IT)
    return replace(observed, verdict="incomplete") if refusal else observed, notice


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


def verify_case(context: Context, executor: Executor) -> None:
    run = case_function(context.task.program, "run")
    expected = _tensors(case_function(context.task.program, "reference")())
    for choice in _CHOICES:
        if choice != "heal" and not _served_by(choice, executor):  # the first run finds the launches
            continue
        executor.choice, executor.timings = choice, None
        try:
            error, correct = _compare(_tensors(run()), expected, *context.task.tolerance)
        except RuntimeError as refusal:
            if any(one.error is refusal and one.found.launch.is_refused for one in executor.examined.values()):
                return  # the case has failed as predicted, and no setting avoids that
            raise
        fixed = _served_by(choice, executor)
        if not correct:
            remedy = "its heal" if choice == "heal" else f"its {choice} setting"
            setting = remedy if fixed else "its own setting"
            context.gap("wrong-result", f"with {setting} the case differs from its reference by {error:.3g}")
        if not fixed:
            continue
        timings: dict[int, float] = {}
        executor.timings = timings
        run()
        for index in fixed:
            execution = Execution(correct, error if error < float("inf") else None, timings.get(index))
            executor.publish(index, _with_execution(executor.examined[index].found.launch, choice, execution))


def _served_by(choice: Remedy, executor: Executor) -> list[int]:
    return [index for index, examined in executor.examined.items() if _is_run(examined, choice)]


def _is_run(examined: Examined, choice: Remedy) -> bool:
    launch = examined.found.launch
    if choice == "heal":
        return launch.heal is not None
    fix = getattr(launch, choice)
    return fix is not None and key_of(fix) in examined.candidates and not abilities_for(launch).edits_are_options


def _with_execution(launch: Launch, choice: Remedy, execution: Execution) -> Launch:
    if choice == "heal":
        heal = replace(launch.heal, execution=execution) if launch.heal and execution.correct else None
        return replace(launch, heal=heal, unhealed=None if heal else "it gives a wrong result on the GPU")
    fix = getattr(launch, choice)
    if execution.correct:
        changes: dict[str, Any] = {choice: replace(fix, evidence="executed", execution=execution)}
    else:
        refusal = Refusal(fix.setting, fix.changed_from, fix.shared, "gives a wrong result on the GPU")
        changes = {choice: None, "rejected": (*launch.rejected, refusal)}
        changes |= {"recommended": "closest"} if launch.recommended == choice else {}
    return replace(launch, **changes)


def _tensors(result: Any) -> list[Any]:
    results = result if isinstance(result, (tuple, list)) else [result]
    return [tensor.detach().double().cpu() for tensor in results if isinstance(tensor, torch.Tensor)]


def _compare(actual: list[Any], expected: list[Any], rtol: float, atol: float) -> tuple[float, bool]:
    if not actual or [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        return float("inf"), False
    pairs = list(zip(actual, expected, strict=True))
    error = max(float((one - other).abs().nan_to_num(float("inf"), float("inf")).max()) for one, other in pairs)
    return error, all(torch.allclose(one, other, rtol=rtol, atol=atol) for one, other in pairs)

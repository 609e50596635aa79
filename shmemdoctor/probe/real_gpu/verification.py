"""Runs a case with its heal and each working setting, compares the result with its torch reference, and times it."""

from dataclasses import replace
from typing import Any

import torch

from shmemdoctor.examination.context import Context
from shmemdoctor.examination.examiner import key_of
from shmemdoctor.examination.live import Examined
from shmemdoctor.model import Execution, Launch, Refusal
from shmemdoctor.probe.program.script import case_function
from shmemdoctor.probe.real_gpu.executor import Executor, Remedy

_CHOICES: tuple[Remedy, ...] = ("heal", "closest", "smallest", "fastest")


def verify_case(context: Context, executor: Executor) -> None:
    run, expected = (
        case_function(context.task.program, "run"),
        _tensors(case_function(context.task.program, "reference")()),
    )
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
            setting = "its own setting" if not fixed else "its heal" if choice == "heal" else f"its {choice} setting"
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
    """A graph of `torch.compile` is compiled once, with its heal."""
    launch = examined.found.launch
    if choice == "heal":
        return launch.heal is not None
    fix = getattr(launch, choice)
    return fix is not None and key_of(fix) in examined.candidates and not launch.generated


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

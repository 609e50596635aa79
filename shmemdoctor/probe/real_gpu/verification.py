"""Runs a case with each working setting, compares the result with its torch reference, and times it."""

from dataclasses import replace
from typing import Any

import torch

from shmemdoctor.examination.context import Context
from shmemdoctor.examination.examiner import key_of
from shmemdoctor.examination.live import Examined
from shmemdoctor.model import Choice, Execution, Launch, Refusal
from shmemdoctor.probe.program.script import case_function
from shmemdoctor.probe.real_gpu.executor import Executor

_CHOICES: tuple[Choice, ...] = ("closest", "smallest", "fastest")


def verify_case(context: Context, executor: Executor) -> None:
    run, expected = (
        case_function(context.task.program, "run"),
        _tensors(case_function(context.task.program, "reference")()),
    )
    for choice in _CHOICES:
        if choice == "fastest" and not any(one.found.launch.fastest for one in executor.examined.values()):
            return
        executor.choice, executor.timings = choice, None
        try:
            error, correct = _compare(_tensors(run()), expected, *context.task.tolerance)
        except RuntimeError as refusal:
            if any(one.error is refusal and one.found.launch.is_refused for one in executor.examined.values()):
                return  # the case has failed as predicted, and no setting avoids that
            raise
        fixed = [index for index, examined in executor.examined.items() if _was_run(examined, choice)]
        if not correct:
            setting = f"its {choice} setting" if fixed else "its own setting"
            context.gap("wrong-result", f"with {setting} the case differs from its reference by {error:.3g}")
        if not fixed:
            return
        timings: dict[int, float] = {}
        executor.timings = timings
        run()
        for index in fixed:
            execution = Execution(correct, error if error < float("inf") else None, timings.get(index))
            executor.publish(index, _with_execution(executor.examined[index].found.launch, choice, execution))


def _was_run(examined: Examined, choice: Choice) -> bool:
    """A graph of `torch.compile` is compiled once, with its closest setting."""
    fix = getattr(examined.found.launch, choice)
    is_known = fix is not None and key_of(fix) in examined.candidates
    return is_known and (choice == "closest" or not examined.found.launch.generated)


def _with_execution(launch: Launch, choice: Choice, execution: Execution) -> Launch:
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

"""Finds the compiler's real reason among the pages of IR that it prints when it fails."""

import os
import re
from dataclasses import replace

from shmemdoctor.model import Problem

_STAGE = "shmemdoctor-stage: "
_TELLING = re.compile(
    r"\berror\b ?:|LLVM ERROR|Assertion .* failed|UNREACHABLE|\bfatal\b|what\(\):|Pipeline failed", re.I
)
_GENERIC = "Failures have been detected while processing an MLIR pass pipeline"
_MAX_LINES = 5
_MAX_WIDTH = 300


def mark_stage(stage: str) -> None:
    """Writes the stage beside the compiler's own output, so that it is known even after an abort."""
    os.write(2, f"\n{_STAGE}{stage}\n".encode())


def describe(error: BaseException) -> str:
    """Describes the innermost cause, since Triton wraps an error once for each function that it passes through."""
    position = ""
    while True:
        node, source = getattr(error, "node", None), getattr(error, "src", None)
        if isinstance(source, str) and 0 < getattr(node, "lineno", 0) <= len(lines := source.splitlines()):
            position = f"\nat: {lines[getattr(node, 'lineno', 0) - 1].strip()}"
        if error.__cause__ is None:
            break
        error = error.__cause__
    text = str(getattr(error, "error_message", None) or error)
    kept = [line for line in text.splitlines() if line.strip() and not line.startswith("Repro command")]
    return f"{type(error).__name__}: {_few(kept)}{position}"


def with_reason(problem: Problem, output: str) -> Problem:
    """Adds the stage, and what the compiler printed about the failure."""
    lines = output.splitlines()
    stage = next((line.removeprefix(_STAGE) for line in reversed(lines) if line.startswith(_STAGE)), None)
    telling = []
    for number, line in enumerate(lines):
        if "UNREACHABLE" in line and number:
            telling.append(lines[number - 1])  # llvm_unreachable prints its message on the line before
        if failed_pass := re.search(r"Pipeline failed while executing \[?`?(\w+)", line):
            telling.append(f"in the pass {failed_pass[1]}")
        elif _TELLING.search(line[:2000]) and _GENERIC not in line and line.strip() not in problem.message:
            telling.append(line)
    reason = _few([line for line in dict.fromkeys(telling) if line.strip() and not line.startswith(_STAGE)])
    return replace(problem, message=f"{problem.message}\n{reason}".strip(), stage=stage)


def _few(lines: list[str]) -> str:
    shortened = (
        line if len(line) <= _MAX_WIDTH else f"{line[: _MAX_WIDTH // 2]} ... {line[-_MAX_WIDTH // 2 :]}"
        for line in map(str.strip, lines[:_MAX_LINES])
    )
    return "\n".join(shortened)

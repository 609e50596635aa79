"""Keys a generated kernel by its code, and keeps its temporary file out of the results."""

import hashlib
import re
from dataclasses import dataclass, replace
from typing import Any

from shmemdoctor.files.fixes import DIGEST_LENGTH
from shmemdoctor.languages.inductor import flex, internals
from shmemdoctor.languages.interface import Goal
from shmemdoctor.languages.triton.compat.requests import Request
from shmemdoctor.languages.triton.compilation import TritonCompilation
from shmemdoctor.languages.triton.source.identity import Identity
from shmemdoctor.model import Buffer, Device, Footprint, Problem

GENERATED = "generated code"
# It holds the device's index and the settings of the process, none of which reach the compiler.
_DECORATOR = re.compile(r"^@triton_heuristics\.\w+\(.*?^\)\n", re.DOTALL | re.MULTILINE)


def code_of(function: Any) -> str:
    """Returns the module that Inductor has written for a kernel, without its autotuner."""
    with open(function.fn.__code__.co_filename, encoding="utf-8") as file:
        return without_autotuner(file.read())


def without_autotuner(module: str) -> str:
    return _DECORATOR.sub(lambda found: "\n" * found[0].count("\n"), module)


def source_of(code: str) -> str:
    """A launch and its failure must agree on this, since heals and vetoes are found by it."""
    return _digest_of(code)[:DIGEST_LENGTH]


def _digest_of(code: str) -> str:
    lines = (line for line in flex.canonical(code).splitlines() if line.strip())
    return hashlib.sha256("\n".join((internals.VERSION, *lines)).encode()).hexdigest()


@dataclass(frozen=True)
class GeneratedCompilation(TritonCompilation):
    code: str
    is_candidate: bool
    """Max-autotune skips one of its candidates whatever its error."""

    @classmethod
    def of_code(
        cls, request: Request, code: str, device: Device, run_id: str, *, is_candidate: bool = False
    ) -> "GeneratedCompilation":
        source = Identity(_digest_of(code), f"generated {is_candidate}", volatile=False)
        key = TritonCompilation.keyed(request, device.warp_size, run_id, source).key
        return cls(request, key, device.warp_size, code, is_candidate)

    @property
    def stages(self) -> int:
        """A kernel may pipeline its loop by a constant instead of the option."""
        return int(max(self.request.options["num_stages"], self.request.constants.get("NUM_STAGES", 1)))

    def measure(self, goal: Goal, scratch: str) -> Footprint:
        found = super().measure(goal, scratch)
        return replace(found, buffers=tuple(map(self._without_file, found.buffers)))

    def explain(self, problem: Problem, compiler_output: str) -> Problem:
        problem = super().explain(problem, compiler_output)
        problem = replace(problem, message=problem.message.replace(self._file, GENERATED))
        if problem.kind in ("rejected", "error"):
            is_skipped = self.is_candidate or (problem.kind == "rejected" and "ptxas" in problem.message.lower())
            return replace(problem, kind="rejected" if is_skipped else "error")
        return problem

    @property
    def _file(self) -> str:
        return str(self.request.function.fn.__code__.co_filename)

    def _without_file(self, buffer: Buffer) -> Buffer:
        return replace(buffer, source=buffer.source and buffer.source.replace(self._file, GENERATED))

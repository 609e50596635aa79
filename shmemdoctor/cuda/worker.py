"""Runs a CUDA C++ case in a process of its own, which the compiler, the script or the GPU may ruin.

Arguments: a scratch folder for the answer, the case's script, and as JSON a question and what is allowed.
"""

import functools
import json
import math
import os
import runpy
import sys
from pathlib import Path
from typing import Any

from shmemdoctor.cuda import binaries
from shmemdoctor.cuda.judging import judge
from shmemdoctor.cuda.kernel import Kernel, LaunchError
from shmemdoctor.errors import UnsupportedSystemError
from shmemdoctor.model import Device
from shmemdoctor.model.codec import decode, encode
from shmemdoctor.protocol import Allowances, Channel
from shmemdoctor.sandbox.enclosure import start
from shmemdoctor.sandbox.policy import SandboxPolicy, Witness
from shmemdoctor.system import processes


def main() -> None:
    folder, script, question, allowed = sys.argv[1], Path(sys.argv[2]), *map(json.loads, sys.argv[3:5])
    processes.end_with_parent()
    processes.adopt_orphans()
    work = functools.partial(_answer, Path(folder, "answer.json"), script, question)
    pid, sandbox = start(
        work, SandboxPolicy(folder, decode(Allowances, allowed)), Path(folder), Witness(Channel(folder))
    )
    status = os.waitpid(pid, 0)[1]
    processes.kill_descendants(sparing=lambda: sandbox)
    for tracer in sandbox:
        os.waitpid(tracer, 0)
    code = os.waitstatus_to_exitcode(status)
    sys.exit(code if code >= 0 else 128 - code)


def _answer(answer: Path, script: Path, question: dict[str, Any]) -> None:
    try:
        binaries.targets()
    except UnsupportedSystemError:
        answer.write_text(json.dumps({"unavailable": True}))
        return
    names = runpy.run_path(str(script), run_name="standalone")
    kernel = names.get("KERNEL")
    if not isinstance(kernel, Kernel):
        raise LookupError(f"{script.name} defines no KERNEL")
    if "devices" in question:
        line = next((n for n, text in enumerate(script.read_text().splitlines(), 1) if text.startswith("KERNEL")), 1)
        judged = [judge(kernel, decode(Device, device), f"{script.name}:{line}") for device in question["devices"]]
        answer.write_text(json.dumps({"launches": encode(judged)}))
    else:
        chosen = decode(Kernel, question["kernel"]) if question["kernel"] else kernel
        answer.write_text(json.dumps(_execute(chosen, names["reference"](), *question["tolerance"])))


def _execute(kernel: Kernel, expected: list[float], rtol: float, atol: float) -> dict[str, Any]:
    try:
        pairs = list(zip(kernel.launch(), map(float, expected), strict=True))
    except LaunchError as error:
        return {"error": str(error)}
    correct = all(math.isclose(one, other, rel_tol=rtol, abs_tol=atol) for one, other in pairs)
    return {"correct": correct, "max_error": max(abs(one - other) for one, other in pairs) if correct else None}

"""Runs a CUDA C++ case in a process of its own, which the compiler, the script or the GPU may ruin.

Arguments: a file for the answer, the case's script, and a question as JSON.
"""

import json
import math
import runpy
import sys
from pathlib import Path
from typing import Any

from shmemdoctor.cuda import nvrtc
from shmemdoctor.cuda.driver import LaunchError
from shmemdoctor.cuda.judging import judge
from shmemdoctor.cuda.kernel import Kernel
from shmemdoctor.errors import UnsupportedSystemError
from shmemdoctor.model import Device
from shmemdoctor.model.codec import decode, encode


def main() -> None:
    answer, script, question = Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])
    try:
        nvrtc.targets()
    except UnsupportedSystemError:
        answer.write_text(json.dumps({"unavailable": True}))
        return
    names = runpy.run_path(str(script), run_name="standalone")
    if not isinstance(kernel := names.get("KERNEL"), Kernel):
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

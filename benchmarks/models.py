"""Times `check --model` on two cores, from an empty cache: models.py [--gemma] PYTHON [PYTHON ...]

Each PYTHON is that of an environment with shmemdoctor and one engine: vLLM, SGLang, or else transformers with fla.
With --gemma, it leaves out the three models of real size.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODELS = Path(__file__).with_name("models")
SMALL = [("gemma512", "t4"), ("gemma512", "a100")]
LARGE = [("hybrid", "rtx4090"), ("moe-fp8", "a100"), ("mla", "rtx4090")]
FIND_ENGINE = "import importlib.util as u; print(next(filter(u.find_spec, ('vllm', 'sglang', 'transformers'))))"


def measure(python: str, engine: str, model: str, device: str) -> str:
    command = [python, "-m", "shmemdoctor", "check", "-d", device, "--model", MODELS / model, "--engine", engine]
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "SHMEMDOCTOR_CACHE_DIR": cache}
        started = time.monotonic()
        done = subprocess.run([*command, "--format", "json"], capture_output=True, text=True, env=environment)
        seconds = time.monotonic() - started
    (run,) = json.loads(done.stdout)["runs"]
    coverage, starts = run["coverage"], 1 + done.stderr.count("starts again")
    heals = sum(bool(launch.get("heal")) for launch in run["launches"])
    reason = coverage.get("refusal") or next(iter(run["gaps"]), "")
    return (
        f"{engine + ' ' + coverage['version']:22}{model:10}{device:9}{seconds:5.0f} s  exit {done.returncode}, "
        f"{starts} start, {len(run['launches'])} launches, {heals} healed, {len(run['gaps'])} gaps  {reason[:100]}"
    )


def main() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for python in (word for word in sys.argv[1:] if word != "--gemma"):
        engine = subprocess.check_output([python, "-c", FIND_ENGINE], text=True).strip()
        for model, device in SMALL if "--gemma" in sys.argv else SMALL + LARGE:
            print(measure(python, engine, model, device), flush=True)


if __name__ == "__main__":
    main()

"""Times a cold check that ends in a smaller tile, at one sequence length and at ten times that. fix_time.py"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = Path(__file__).with_name("workloads") / "long_attention.py"


def timed(tokens):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "shmemdoctor", "check", "--no-config", "-d", "rtx4090", "--format", "json"]
        started, environment = time.monotonic(), {**os.environ, "SHMEMDOCTOR_CACHE_DIR": cache}
        done = subprocess.run([*command, SCRIPT, str(tokens)], capture_output=True, env=environment)
        seconds = time.monotonic() - started
    fix = json.loads(done.stdout)["runs"][0]["launches"][0]["closest"]
    print(f"{tokens} tokens: {seconds:.1f} s, {fix['setting']} ({fix['basis']})")
    return seconds


if __name__ == "__main__":
    short, long = timed(4096), timed(40960)
    print(f"ten times the sequence takes {long / short:.2f} times as long")

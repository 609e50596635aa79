"""Times the wait for each of `check`'s answers, beside `--quick`. first_answer.py ["DEVICE SCRIPT ARGS..." ...]

It needs the libraries in launches/requirements.txt, and no GPU. Each command starts with an empty cache.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FOLDER = Path(__file__).resolve().with_name("launches")
PROGRAMS = (
    "rtx4090 mamba_kernels.py mamba2 256 fp32",  # four failures, among many autotuned launches
    "t4 sglang_kernels.py mla_decode 512 fp16",  # no edit fits
)
ENDED = "the program has ended"
WRAPPER = f"""\
import os, runpy, sys
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
print({ENDED!r})
"""
COLUMNS = ("first line", "first heal", "last heal", "program ends", "command ends", "CPU")


def follow(device, script, *arguments, flags):
    """Returns the seconds for each of the columns, and the launches that fail."""
    with tempfile.TemporaryDirectory() as folder:
        wrapper, report = Path(folder, "program.py"), Path(folder, "report.json")
        wrapper.write_text(WRAPPER)
        command = [sys.executable, "-m", "shmemdoctor", "check", "--no-config", "-d", device, "--format", "json"]
        command += ["-o", report, *flags, wrapper, FOLDER / script, *arguments]
        environment = {**os.environ, "SHMEMDOCTOR_CACHE_DIR": f"{folder}/cache"}
        started, spent = time.monotonic(), sum(os.times()[2:4])
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
            lines = [(time.monotonic() - started, line) for line in process.stderr]
        totals = time.monotonic() - started, sum(os.times()[2:4]) - spent
        found, heals, ends = (
            [seconds for seconds, line in lines if line.startswith(opening)] for opening in ("found:", "heal:", ENDED)
        )
        if process.returncode != 1 or not ends:
            sys.exit(f"{script} {' '.join(arguments)} did not fail as expected:\n{''.join(line for _, line in lines)}")
        (run,) = json.loads(report.read_text())["runs"]
    moments = min(found, default=None), min(heals, default=None), max(heals, default=None), ends[-1], *totals
    return moments, [launch for launch in run["launches"] if launch["verdict"] == "fails"]


def main():
    print(" " * 10 + "".join(f"{name:>14}" for name in COLUMNS))
    for program in sys.argv[1:] or PROGRAMS:
        print(program)
        for name, flags in (("--quick", ["--quick"]), ("check", [])):
            moments, failing = follow(*program.split(), flags=flags)
            cells = "".join(f"{'' if seconds is None else f'{seconds:.1f} s':>14}" for seconds in moments)
            heals, edits = (sum(bool(launch[key]) for launch in failing) for key in ("heal", "closest"))
            print(f"  {name:8}{cells}  failures {len(failing)}, heals {heals}, edits {edits}", flush=True)


if __name__ == "__main__":
    main()

"""Whole-process times on two cores, side by side. Run `benchmarks/install-libraries` first."""

import argparse
import compileall
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from shmemdoctor.devices import COMMON

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
WORKLOADS = {"mamba": ["mamba_scan.py", "128", "float32"], "gated-delta": ["gated_delta.py", "128"]}
TOOL = [sys.executable, "-m", "shmemdoctor"]


class Timing(NamedTuple):
    wall: float
    processor: float
    """This counts all processes, and depends less on what else the machine does."""
    output: str = ""
    rows: float = 0
    """A scan had filled in all rows but its last after so long."""
    starts: int = 1


def timed(command: list, cache: str | None = None) -> Timing:
    """With an empty cache, unless one is given."""
    with tempfile.TemporaryDirectory() as empty:
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "SHMEMDOCTOR_CACHE_DIR": cache or empty, "PYTHONPATH": path}
        started, spent = time.time(), sum(os.times()[2:4])
        done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
        timing = Timing(time.time() - started, sum(os.times()[2:4]) - spent, done.stdout)
    timing = timing._replace(starts=1 + done.stderr.count("the program starts again"))
    if done.returncode > 1:
        sys.exit(f"{command} exited {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    filled = dict(re.findall(r"^filled (\S+) (\S+)$", done.stderr, re.MULTILINE))  # the last cell of each row
    return timing._replace(rows=sorted(map(float, filled.values()))[-2] - started) if filled else timing


def median(timings: list[Timing]) -> Timing:
    figures = ("wall", "processor", "rows")
    return Timing(**{name: statistics.median(getattr(one, name) for one in timings) for name in figures})


def check(workload: list, *options: str, devices: str = "h100") -> list:
    return [*TOOL, "check", "--format", "json", "--device", devices, *options, *workload]


def row(name: str, timing: Timing, remark: str = "") -> None:
    print(f"  {name:34}{timing.wall:8.2f} s {timing.processor:8.2f} s of CPU  {remark}", flush=True)


def against_stock(workload: list, repeats: int) -> None:
    stock = timed([sys.executable, HERE / "baselines.py", "stock", *workload])
    row(f"stock compile of {stock.output.split()[-1]} configs", stock)
    cold = median([timed(check(workload)) for _ in range(repeats)])
    row("check, cold", cold, f"{stock.wall / cold.wall:.1f} times as fast as stock (target: 10)")


def against_capture(workload: list) -> None:
    capture = timed([sys.executable, HERE / "baselines.py", "capture", *workload])
    row("capture alone", capture)
    with tempfile.TemporaryDirectory() as cache:
        timed(check(workload), cache)
        warm, second = timed(check(workload), cache), timed(check(workload, devices="h200"), cache)
    for name, timing in (("--quick, cold", timed(check(workload, "--quick"))), ("check, warm", warm)):
        row(name, timing, f"{timing.wall / capture.wall:.2f} times the capture")
    row("H200 after H100", second, f"{json.loads(second.output)['runs'][0]['compilations']} compilations")


def eight_devices(workload: list) -> None:
    each = [timed(check(workload, "--quick", devices=name)) for name in COMMON]
    row("--quick, eight separate runs", Timing(sum(one.wall for one in each), sum(one.processor for one in each)))
    row("--quick, eight devices in one run", timed(check(workload, "--quick", devices="common")))


def scans(repeats: int) -> None:
    colds, warms = [], []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as cache:
            for timings in (colds, warms):
                timings.append(timed([sys.executable, HERE / "watched_scan.py"], cache))
    cold, warm = median(colds), median(warms)
    row("scan, cold", cold, f"(target: 40 s); all rows but the last after {cold.rows:.1f} s (target: 15 s)")
    row("scan, warm", warm, f"(target: 6 s); all rows but the last after {warm.rows:.1f} s")


def main() -> None:
    parts = ["start", *WORKLOADS, "capture", "devices", "scan"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    compileall.compile_dir(ROOT / "shmemdoctor", quiet=1)  # as an install does
    print(f"torch {version('torch')}, Triton {version('triton')}, {len(os.sched_getaffinity(0))} cores")
    scripts = {name: [HERE / "workloads" / script, *rest] for name, (script, *rest) in WORKLOADS.items()}
    for part in options.only or parts:
        print(part)
        if part == "start":
            for command in ("--help", "devices", "cases"):
                row(command, median([timed([*TOOL, command]) for _ in range(9)]))
        elif part == "capture":
            against_capture(scripts["gated-delta"])
        elif part == "devices":
            eight_devices(scripts["mamba"])
        elif part == "scan":
            scans(options.repeats)
        else:
            against_stock(scripts[part], options.repeats)


if __name__ == "__main__":
    main()

"""Whole-process times on two cores, side by side. Run `benchmarks/install-libraries` first."""

import argparse
import compileall
import json
import os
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
EARLIER = "cee3bcd"  # the commit whose scan the targets are set against
WORKLOADS = {"mamba": ["mamba_scan.py", "128", "float32"], "gated-delta": ["gated_delta.py", "128"]}
TOOL = [sys.executable, "-m", "shmemdoctor"]


class Timing(NamedTuple):
    wall: float
    processor: float
    """This counts all processes, and depends less on what else the machine does."""
    output: str = ""


def timed(command: list, cache: str | None = None, checkout: Path = ROOT) -> Timing:
    """With an empty cache, unless one is given."""
    with tempfile.TemporaryDirectory() as empty:
        path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "SHMEMDOCTOR_CACHE_DIR": cache or empty, "PYTHONPATH": path}
        started, spent = time.perf_counter(), sum(os.times()[2:4])
        done = subprocess.run(command, env=environment, cwd=checkout, capture_output=True, text=True)
        timing = Timing(time.perf_counter() - started, sum(os.times()[2:4]) - spent, done.stdout)
    if done.returncode > 1:
        sys.exit(f"{command} exited {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return timing


def median(timings: list[Timing]) -> Timing:
    return Timing(statistics.median(one.wall for one in timings), statistics.median(one.processor for one in timings))


def check(workload: list, *options: str, devices: str = "h100") -> list:
    return [*TOOL, "check", "--format", "json", "--device", devices, *options, *workload]


def row(name: str, timing: Timing, remark: str = "") -> None:
    print(f"  {name:34}{timing.wall:8.2f} s {timing.processor:8.2f} s of CPU  {remark}", flush=True)


def one_device(workload: list, repeats: int) -> None:
    stock = timed([sys.executable, HERE / "baselines.py", "stock", *workload])
    row(f"stock compile of {stock.output.split()[-1]} configs", stock)
    samples: dict[str, list[Timing]] = {
        "capture alone": [],
        "default, cold": [],
        "--quick, cold": [],
        "default, warm": [],
    }
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as cache:
            samples["capture alone"].append(timed([sys.executable, HERE / "baselines.py", "capture", *workload]))
            samples["default, cold"].append(timed(check(workload), cache))
            samples["--quick, cold"].append(timed(check(workload, "--quick")))
            samples["default, warm"].append(timed(check(workload), cache))
            second = timed(check(workload, devices="h200"), cache)
    usual = {name: median(timings) for name, timings in samples.items()}
    capture, cold = usual["capture alone"], usual["default, cold"]
    row("capture alone", capture)
    row("default, cold", cold, f"{stock.wall / cold.wall:.1f} times faster than stock")
    for name in ("--quick, cold", "default, warm"):
        row(name, usual[name], f"{usual[name].wall / capture.wall:.2f} times the capture")
    row("H200 after H100", second, f"{json.loads(second.output)['runs'][0]['compilations']} compilations")


def eight_devices(workload: list) -> None:
    each = [timed(check(workload, "--quick", devices=name)) for name in COMMON]
    row("--quick, eight separate runs", Timing(sum(one.wall for one in each), sum(one.processor for one in each)))
    row("--quick, eight devices in one run", timed(check(workload, "--quick", devices="common")))


def scans() -> None:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", EARLIER], cwd=ROOT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        compileall.compile_dir(Path(folder, "shmemdoctor"), quiet=1)
        old_cold, old_warm = cold_and_warm(Path(folder))
    row(f"{EARLIER}, cold", old_cold)
    row(f"{EARLIER}, warm", old_warm)
    cold, warm = cold_and_warm(ROOT)
    row("scan, cold", cold, f"{cold.wall / old_cold.wall:.2f} of the earlier cold")
    shares = f"{warm.wall / old_cold.wall:.2f} of the earlier cold, {warm.wall / old_warm.wall:.2f} of its warm"
    row("scan, warm", warm, shares)


def cold_and_warm(checkout: Path) -> tuple[Timing, Timing]:
    with tempfile.TemporaryDirectory() as cache:
        return timed([*TOOL, "scan"], cache, checkout), timed([*TOOL, "scan"], cache, checkout)


def main() -> None:
    parts = ["start", *WORKLOADS, "devices", "scan"]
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
        elif part == "devices":
            eight_devices(scripts["mamba"])
        elif part == "scan":
            scans()
        else:
            one_device(scripts[part], options.repeats)


if __name__ == "__main__":
    main()

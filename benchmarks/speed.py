"""Whole-process times on two cores, side by side. Run `benchmarks/install-libraries` first."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from shmemdoctor.devices import COMMON

HERE = Path(__file__).parent
WORKLOADS = {"mamba": ["mamba_scan.py", "128", "float32"], "gated-delta": ["gated_delta.py", "128"]}
TOOL = [sys.executable, "-m", "shmemdoctor"]


def timed(command: list, cache: str | None = None) -> tuple[float, str]:
    """With an empty cache, unless one is given."""
    with tempfile.TemporaryDirectory() as empty:
        started = time.perf_counter()
        environment = {**os.environ, "SHMEMDOCTOR_CACHE_DIR": cache or empty}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - started
    if done.returncode > 1:
        sys.exit(f"{command} exited {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return seconds, done.stdout


def check(workload: list, *options: str, devices: str = "h100") -> list:
    return [*TOOL, "check", "--format", "json", "--device", devices, *options, *workload]


def row(name: str, seconds: float, remark: str = "") -> None:
    print(f"  {name:34}{seconds:8.2f} s  {remark}", flush=True)


def one_device(workload: list, repeats: int) -> None:
    stock, configs = timed([sys.executable, HERE / "baselines.py", "stock", *workload])
    row(f"stock compile of {configs.split()[-1]} configs", stock)
    samples: dict[str, list[float]] = {
        "capture alone": [],
        "default, cold": [],
        "--quick, cold": [],
        "default, warm": [],
    }
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as cache:
            samples["capture alone"].append(timed([sys.executable, HERE / "baselines.py", "capture", *workload])[0])
            samples["default, cold"].append(timed(check(workload), cache)[0])
            samples["--quick, cold"].append(timed(check(workload, "--quick"))[0])
            samples["default, warm"].append(timed(check(workload), cache)[0])
            second, report = timed(check(workload, devices="h200"), cache)
    median = {name: statistics.median(times) for name, times in samples.items()}
    row("capture alone", median["capture alone"])
    row("default, cold", median["default, cold"], f"{stock / median['default, cold']:.1f} times faster than stock")
    for name in ("--quick, cold", "default, warm"):
        row(name, median[name], f"{median[name] / median['capture alone']:.2f} times the capture")
    row("H200 after H100", second, f"{json.loads(report)['runs'][0]['compilations']} compilations")


def eight_devices(workload: list) -> None:
    row("--quick, eight separate runs", sum(timed(check(workload, "--quick", devices=name))[0] for name in COMMON))
    row("--quick, eight devices in one run", timed(check(workload, "--quick", devices="common"))[0])


def main() -> None:
    parts = ["start", *WORKLOADS, "devices", "scan"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    print(f"torch {version('torch')}, Triton {version('triton')}, {len(os.sched_getaffinity(0))} cores")
    scripts = {name: [HERE / "workloads" / script, *rest] for name, (script, *rest) in WORKLOADS.items()}
    for part in options.only or parts:
        print(part)
        if part == "start":
            for command in ("--help", "devices", "cases"):
                row(command, statistics.median(timed([*TOOL, command])[0] for _ in range(9)))
        elif part == "devices":
            eight_devices(scripts["mamba"])
        elif part == "scan":
            row("scan, cold", timed([*TOOL, "scan"])[0])
        else:
            one_device(scripts[part], options.repeats)


if __name__ == "__main__":
    main()

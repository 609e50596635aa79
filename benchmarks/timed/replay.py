"""Sets the recommended setting against the best time that was recorded. replay.py [OPTION ...] [NAME ...]

Each start is a setting of times/NAME.json that is too large for an H100, or for one with the 99 KiB of a consumer card.
The times were recorded with Triton 3.6, which must come first on the path.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from shmemdoctor.checking.progress import Progress
from shmemdoctor.checking.session import run_tasks
from shmemdoctor.devices import find_device
from shmemdoctor.devices.detection import detect
from shmemdoctor.options import Options
from shmemdoctor.protocol import Program, Task

FOLDER = Path(__file__).parent
LIMITS = (232448, 101376)


def starts_of(rows, limit, count):
    """Spreads the starts evenly over the settings that need up to twice the limit."""
    oversized = [row["setting"] for row in rows if limit < (row["shared"] or 0) <= 2 * limit]
    return [oversized[(2 * n + 1) * len(oversized) // (2 * count)] for n in range(min(count, len(oversized)))]


def tasks_of(table, count, host):
    script, argument = table["command"]
    for limit in LIMITS:
        device = replace(host or find_device("h100"), shared_memory=limit, local_index=None)
        for start in starts_of(table["rows"], limit, count):
            words = (argument, *(f"{name}={value}" for name, value in start.items()))
            yield start, Task(" ".join(words), Program("script", str(FOLDER / script), words), device, host=host)


def ratios(rows, start, launch):
    """Returns the times of the recommended and the closest setting, as multiples of the best that is safe."""
    turned = {name for fix in (launch.closest, launch.smallest, launch.fastest) if fix for name in fix.changed_from}
    tiles = [name for name in start if not name.startswith("num_")]

    def is_in_space(setting):
        return all(setting[name] <= start[name] if name in turned else setting[name] == start[name] for name in tiles)

    timed = [row for row in rows if "ms" in row and row["shared"] <= launch.available]
    best = min((row["ms"] for row in timed if is_in_space(row["setting"])), default=None)
    settings = (
        {**start, **{name: fix.setting[name] for name in fix.changed_from}} for fix in (launch.fix, launch.closest)
    )
    return [next((row["ms"] / best for row in timed if row["setting"] == one), None) for one in settings]


def summary(values):
    known = [value for value in values if value]
    missing = f", {len(values) - len(known)} not recorded" * (len(known) < len(values))
    return f"{statistics.geometric_mean(known):.2f} (worst {max(known):.2f}{missing})" if known else missing


def replay(name, table, options):
    pairs = list(tasks_of(table, options.starts, detect().gpus[0] if options.execute else None))
    found = []
    for (start, task), run in zip(pairs, run_tasks([task for _, task in pairs], Options(), Progress()), strict=True):
        launch = run.launches[-1]
        if launch.fix:
            found.append(ratios(table["rows"], start, launch))
        if options.verbose or run.gaps or not launch.fastest:
            speed = launch.fastest.speed if launch.fastest else launch.unmodelled
            chosen = launch.fix and (launch.fix.setting, found[-1][0])
            print(" ", task.subject, launch.available, chosen, speed, launch.untimed or "", *run.gaps)
    recommended, closest = zip(*found, strict=True)
    print(f"{name}, {len(found)} starts: recommended {summary(recommended)}, closest {summary(closest)}", flush=True)
    return recommended


def cost(name, table, options):
    """Times a cold search with and without `fastest`. A check that searches nothing is taken off both."""

    def seconds(task, **options):
        with tempfile.TemporaryDirectory() as os.environ["SHMEMDOCTOR_CACHE_DIR"]:
            began = time.perf_counter()
            run_tasks([task], Options(**options), Progress())
            return time.perf_counter() - began

    found = []
    for _, task in tasks_of(table, options.starts, None):
        bare = seconds(task, quick=True)
        found.append((seconds(task, finds_fastest=False) - bare, seconds(task) - bare))
    times = ", ".join(f"{before:.1f} s to {after:.1f} s" for before, after in found)
    print(f"{name}: the search goes from {times}", flush=True)
    return [after / before for before, after in found]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(path.stem for path in FOLDER.glob("times/*.json")))
    parser.add_argument("--starts", type=int, default=4, help="how many to take for each limit")
    parser.add_argument("--execute", action="store_true", help="time the shortlist on the local GPU")
    parser.add_argument("--cost", action="store_true", help="measure what finding the fastest adds to the search")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    tables = {name: json.loads((FOLDER / "times" / f"{name}.json").read_text()) for name in options.names}
    measure = cost if options.cost else replay
    print("all:", summary([one for name, table in tables.items() for one in measure(name, table, options)]))


if __name__ == "__main__":
    main()

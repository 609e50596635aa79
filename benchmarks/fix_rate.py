"""Counts the failing launches of real libraries that get an edit. fix_rate.py [--reports FOLDER] [WORD ...]

It needs the libraries in launches/requirements.txt, and no GPU. Words select the entries whose names hold any of them.
"""

import argparse
import collections
import contextlib
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

FOLDER = Path(__file__).resolve().with_name("launches")


def name_of(entry):
    return "-".join([entry["script"].partition("_")[0], *entry["args"], entry["device"]])


def run_python(words, stem, seconds):
    """Runs with the entry's own caches, and keeps what is printed in STEM.out and STEM.err."""
    caches = {name: str(stem.with_name("cache")) for name in ("SHMEMDOCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    environment = os.environ | caches | {"OMP_NUM_THREADS": "1"}
    with stem.with_suffix(".out").open("w") as out, stem.with_suffix(".err").open("w") as err:
        program = psutil.Popen([sys.executable, *words], stdout=out, stderr=err, env=environment)
    try:
        program.wait(seconds)
    except psutil.TimeoutExpired:
        for process in (*program.children(recursive=True), program):  # a compiler would keep its core
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        program.wait()


def failing_launches(entry, folder, seconds):
    """Checks the entry, and writes its edits to fixes.toml. Returns None if that did not end in a report."""
    words = ["-m", "shmemdoctor", "check", "--no-config", "--jobs", "4", "-d", entry["device"], "--format", "json"]
    words += ["--retile", "--write-fixes", folder / "fixes.toml", FOLDER / entry["script"], *entry["args"]]
    run_python(words, folder / "check", seconds)
    with contextlib.suppress(json.JSONDecodeError):
        (run,) = json.loads((folder / "check.out").read_text())["runs"]
        failing = [launch for launch in run["launches"] if launch["verdict"] in ("fails", "broken")]
        return failing if failing or run["verdict"] == "fits" else None
    return None


def edit_of(launch):
    return launch[launch["recommended"] or "closest"] or launch["closest"]


def change_of(fix):
    return ", ".join(f"{name} {was} -> {fix['setting'][name]}" for name, was in fix["changed_from"].items())


def outcome_of(launch):
    """Returns what a failing launch is counted as, and the details."""
    if fix := edit_of(launch):
        return f"edit ({fix['basis']})", change_of(fix)
    if fix := launch["unproven_fix"]:
        return "unproven candidate", f"{change_of(fix)} ({fix['reason']})"
    if fix := launch["author_fix"]:
        return "author's edit", change_of(fix)
    reasons = [refusal["reason"] for refusal in (*launch["rejected"], *launch["unproven"])]
    return "no edit", "; ".join([f"search {launch['search']}, least {launch['least']} B", *reasons])


def examine(entry, options, follow_up):
    """Prints the entry's results as soon as it has them, and returns what is to be counted."""
    started, folder = time.monotonic(), options.reports / name_of(entry)
    folder.mkdir(parents=True)
    launches = failing_launches(entry, folder, options.timeout)
    checked = time.monotonic() - started
    if launches is None:
        rows = [(kernel, "NOT CHECKED", f"see {folder}") for kernel in entry["kernels"]]
    else:
        rows = [(launch["kernel"], *outcome_of(launch)) for launch in launches]
        rows += follow_up(entry, folder, launches, options.timeout - checked)
    lines = [f"{name_of(entry)}: checked in {checked:.0f} s, done in {time.monotonic() - started:.0f} s"]
    lines += [f"  {': '.join(row)}" for row in rows]
    print("".join(f"{line}\n" for line in lines), end="", flush=True)
    return [(entry["script"].partition("_")[0], outcome) for _, outcome, _ in rows]


def main(description=__doc__, follow_up=lambda *_: []):
    """`follow_up` may add rows of a kernel, an outcome and its details to those of an entry."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--reports", type=Path, help="keep each entry's report, fixes file and output in this folder")
    parser.add_argument("--jobs", type=int, default=max(1, os.cpu_count() * 3 // 4), help="entries at once")
    parser.add_argument("--timeout", type=float, default=480, help="seconds for each entry")
    options = parser.parse_args()
    options.reports = (options.reports or Path(tempfile.mkdtemp(prefix="edits-"))).resolve()
    entries = json.loads((FOLDER / "corpus.json").read_text())
    chosen = [entry for entry in entries if any(word in name_of(entry) for word in options.words or [""])]
    chosen.sort(key=lambda entry: -entry["seconds"])  # roughly what it took before
    with ThreadPoolExecutor(options.jobs) as pool:
        rows = [row for found in pool.map(lambda entry: examine(entry, options, follow_up), chosen) for row in found]
    print(f"{len(chosen)} programs, whose reports are in {options.reports}")
    for outcome in sorted({outcome for _, outcome in rows}):
        libraries = collections.Counter(library for library, one in rows if one == outcome)
        shares = ", ".join(f"{library} {count}" for library, count in sorted(libraries.items()))
        print(f"{libraries.total():4} {outcome}: {shares}")
    return [outcome for _, outcome in rows]


if __name__ == "__main__":
    main()

"""Counts the failing launches of real libraries that get an edit. fix_rate.py [--reports FOLDER] [WORD ...]

It needs the libraries in launches/requirements.txt, and no GPU. Words select the entries that hold them all.
"""

import argparse
import collections
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).with_name("launches")


def examine(entry, reports):
    name = "-".join([entry["script"].partition("_")[0], *entry["args"], entry["device"]])
    command = [sys.executable, "-m", "shmemdoctor", "check", "--no-config", "-d", entry["device"], "--format", "json"]
    command += ["--retile", "--write-fixes", reports / f"{name}.toml"] if reports else []
    started = time.monotonic()
    done = subprocess.run([*command, FOLDER / entry["script"], *entry["args"]], capture_output=True, text=True)
    if reports:
        (reports / f"{name}.json").write_text(done.stdout)
    (run,) = json.loads(done.stdout)["runs"]
    failing = [launch for launch in run["launches"] if launch["verdict"] in ("fails", "broken")]
    lines = [f"  {launch['kernel']}: {': '.join(outcome_of(launch))}" for launch in failing]
    print(f"{name}, {time.monotonic() - started:.0f} s", *lines, sep="\n", flush=True)
    return [outcome_of(launch)[0] for launch in failing]


def outcome_of(launch):
    if fix := launch["closest"] or launch["author_fix"]:
        change = ", ".join(f"{name} {was} -> {fix['setting'][name]}" for name, was in fix["changed_from"].items())
        return "fix" if launch["closest"] else "author's edit", f"{change} ({fix['basis']})"
    reasons = [refusal["reason"] for refusal in (*launch["rejected"], *launch["unproven"])]
    return "no fix", "; ".join([f"search {launch['search']}, least {launch['least']} B", *reasons])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--reports", type=Path, help="keep each report and fixes file here")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    entries = json.loads((FOLDER / "corpus.json").read_text())
    chosen = [entry for entry in entries if all(word in json.dumps(entry) for word in options.words)]
    with ThreadPoolExecutor(options.jobs) as pool:
        results = pool.map(lambda entry: examine(entry, options.reports), chosen)
        counts = collections.Counter(outcome for outcomes in results for outcome in outcomes)
    print(f"{counts.total()} failing launches:", ", ".join(f"{count} {what}" for what, count in counts.most_common()))


if __name__ == "__main__":
    main()

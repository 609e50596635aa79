"""Counts the failing launches of real libraries that get a heal. heal_rate.py [WORD ...]

It needs the libraries in launches/requirements.txt, and no GPU. Words select the entries that hold them all.
Each program is checked with a fixes file that has its failing kernels healed, which leaves out the search for edits.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FOLDER = Path(__file__).with_name("launches")
CHECK = [sys.executable, "-m", "shmemdoctor", "check", "--no-config", "--quick", "--format", "json"]


def heals_of(entry):
    """Returns the heal of each launch that overflows, or None where it has none."""
    started = time.monotonic()
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as fixes:
        fixes.write("format = 3\n" + "".join(f'[[heal]]\nkernel = "{name}"\n' for name in entry["kernels"]))
        fixes.flush()
        words = ["-d", entry["device"], "--fixes", fixes.name, FOLDER / entry["script"], *entry["args"]]
        (run,) = json.loads(subprocess.run([*CHECK, *words], capture_output=True).stdout)["runs"]
    launches = [one for one in run["launches"] if one["heal"] or one["verdict"] != "fits"]
    print(entry["script"], *entry["args"], entry["device"], f"{time.monotonic() - started:.0f} s: {run['verdict']}")
    for launch in launches:
        heal = launch["heal"]
        how = heal and f"stages {heal['stages_before']} -> {heal['stages']}, {heal['swapped']} B swapped"
        print(f"  {launch['kernel']}: {how or 'NO HEAL'}", flush=True)
    return [launch["heal"] for launch in launches]


if __name__ == "__main__":
    entries = json.loads((FOLDER / "corpus.json").read_text())
    chosen = [entry for entry in entries if all(word in json.dumps(entry) for word in sys.argv[1:])]
    heals = [heal for entry in chosen for heal in heals_of(entry)]
    swaps = sum(bool(heal and heal["swapped"]) for heal in heals)
    print(f"{len(heals)} launches overflow; {len(heals) - heals.count(None)} get a heal, and {swaps} of those swap")

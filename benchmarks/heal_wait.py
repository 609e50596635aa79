"""On an H100 or H200: counts the programs of launches/ that end in time under `run`, as the GPU that each fails on.

heal_wait.py [--jobs N] [--timeout SECONDS] [WORD ...]

Each program has one core and empty caches. Words select the programs that hold any of them.
It needs the libraries in launches/requirements.txt.
"""

import argparse
import concurrent.futures
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from shmemdoctor.devices import find_device

FOLDER = Path(__file__).with_name("launches")
CACHES = ("SHMEMDOCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")


def title_of(entry: dict) -> str:
    return " ".join([entry["script"], *entry["args"], entry["device"]])


def ends_in_time(entry: dict, cores: queue.Queue, timeout: float) -> bool:
    core = cores.get()
    os.sched_setaffinity(0, {core})  # this thread's, which the program inherits
    command = [sys.executable, "-m", "shmemdoctor", "run", "-d", entry["device"], FOLDER / entry["script"]]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, tempfile.TemporaryFile() as output:
        environment = os.environ | {name: os.path.join(folder, name) for name in CACHES} | {"OMP_NUM_THREADS": "1"}
        started = time.monotonic()
        program = subprocess.Popen(
            [*command, *entry["args"]], stdout=output, stderr=output, env=environment, start_new_session=True
        )
        try:
            end = program.wait(timeout)
        except subprocess.TimeoutExpired:
            os.killpg(program.pid, signal.SIGKILL)  # with its ptxas, which would keep the core
            program.wait()
            end = "timeout"
        seconds = time.monotonic() - started
        output.seek(0)
        lines = output.read().decode(errors="replace").splitlines()
    cores.put(core)
    heals = sum(line.startswith("shmemdoctor: healed") for line in lines)
    last = [f"\n    {line[:160]}" for line in lines[-3:]] if end else []
    print(f"{seconds:4.0f} s, exit {end}, {heals} heals: {title_of(entry)}{''.join(last)}\n", end="", flush=True)
    return end == 0


def main() -> None:
    allowed = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--jobs", type=int, default=min(16, len(allowed)))
    parser.add_argument("--timeout", type=float, default=240)
    options = parser.parse_args()
    entries = json.loads((FOLDER / "corpus.json").read_text())
    chosen = [entry for entry in entries if any(word in title_of(entry) for word in options.words or [""])]
    chosen = [entry for entry in chosen if not find_device(entry["device"]).is_amd]  # the card cannot pass for one
    # The longest start first: those of the libraries that autotune, and then the huge kernels of a T4.
    chosen.sort(key=lambda entry: (entry["script"].startswith(("sglang", "vllm")), entry["device"] != "t4"))
    cores: queue.Queue = queue.Queue()
    for core in allowed:
        cores.put(core)
    with concurrent.futures.ThreadPoolExecutor(min(options.jobs, len(allowed))) as pool:
        ended = list(pool.map(lambda entry: ends_in_time(entry, cores, options.timeout), chosen))
    print(f"{sum(ended)} of {len(ended)} programs end without an error within {options.timeout:.0f} s")


if __name__ == "__main__":
    main()

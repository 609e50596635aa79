"""On a real GPU: times every setting of some workloads of library_launch.py. record.py FOLDER NAME ...

Each workload gets FOLDER/NAME.json. Settings are compiled side by side, and timed one at a time.
"""

import functools
import itertools
import json
import multiprocessing
import os
import queue
import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import library_launch
import torch
import triton

COMPILE_SECONDS = 45
WORKERS = max(1, len(os.sched_getaffinity(0)) - 1)
prepare = functools.cache(library_launch.prepare)


def give_up(*_):
    raise TimeoutError


def measure(name, setting, card):
    launch, _ = prepare(name)
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(COMPILE_SECONDS)
    try:
        compiled = launch(setting, warmup=True)
    except Exception as error:
        return {"setting": setting, "shared": None, "error": type(error).__name__}
    finally:
        signal.alarm(0)
    row = {"setting": setting, "shared": compiled.metadata.shared}
    with card:
        try:
            launch(setting)
        except triton.OutOfResources:
            return row
        ms = triton.testing.do_bench(lambda: launch(setting), warmup=2, rep=12, return_mode="median")
    return {**row, "registers": compiled.n_regs, "spills": compiled.n_spills, "ms": round(ms, 4)}


def work(waiting, done, card):
    while True:
        try:
            name, setting = waiting.get_nowait()
            done.put((name, measure(name, setting, card)))
        except queue.Empty:
            return
        except torch.AcceleratorError as error:  # CUDA is of no more use to this process
            done.put((name, {"setting": setting, "shared": None, "error": str(error).splitlines()[0]}))
            return


def keep_working(context, waiting, done, card):
    while not waiting.empty():
        (worker := context.Process(target=work, args=(waiting, done, card), daemon=True)).start()
        worker.join()


def main(folder, names):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ThreadPoolExecutor(WORKERS) as keepers:
        waiting, done, card, missing = manager.Queue(), manager.Queue(), manager.Lock(), Counter()
        for name in names:
            knobs = library_launch.WORKLOADS[name][-1]
            for values in itertools.product(*knobs.values()):
                waiting.put((name, dict(zip(knobs, values, strict=True))))
                missing[name] += 1
        for _ in range(WORKERS):
            keepers.submit(keep_working, context, waiting, done, card)
        rows = {name: [] for name in names}
        while missing.total():
            name, row = done.get()
            rows[name].append(row)
            missing[name] -= 1
            if not missing[name]:
                table = {"gpu": torch.cuda.get_device_name(), "triton": triton.__version__}
                table["command"] = ["library_launch.py", name]
                table["rows"] = sorted(rows[name], key=lambda row: list(row["setting"].values()))
                Path(folder, f"{name}.json").write_text(json.dumps(table, separators=(",", ":")) + "\n")
                print(name, len(rows[name]), "settings", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])

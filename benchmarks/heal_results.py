"""On an H100 or H200: compares each heal of launches/, bit for bit, with the same kernel in real shared memory.

heal_results.py [--jobs N] [--timeout SECONDS] [WORD ...]

Each program runs under `run`, as the GPU that it fails on. Every tensor of each healed launch is compared with what the
kernel as written leaves, or, where that is too large for this card too, with what the heal leaves without its swap.
A swap is also timed against the latter. The control is the heal with all blocks on one slot of the swap space.
To save time, an autotuner is given only its smallest config. Words select the programs that hold any of them.
It needs the libraries in launches/requirements.txt.
"""

import argparse
import collections
import concurrent.futures
import copy
import json
import math
import os
import re
import runpy
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from shmemdoctor.devices import find_device

FOLDER = Path(__file__).with_name("launches")
LARGEST_CONTROL = 1_500_000  # the driver takes minutes over more PTX than this


def compare_heals(script, *arguments):
    """Runs in the healed program, and prints a line of JSON for each heal."""
    import on_gpu
    import torch
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    from shmemdoctor.healing import kernels
    from shmemdoctor.tensors.arguments import tensors_of

    run, tune = JITFunction.run, Autotuner.run

    def compare(kernel, grid, values):
        written, need = copy.copy(kernel), kernel.metadata.shared
        kernel._init_handles()
        heal, ptx = on_gpu.heals[-1], kernel.asm["ptx"]
        sources = {"healed": (ptx, heal.shared)}
        if heal.swapped:
            sources["real"] = on_gpu.swaps[-1]
        if heal.stages != heal.stages_before and need <= on_gpu.ROOM:
            sources["written"] = written.asm["ptx"], need
        if heal.swapped and len(ptx) < LARGEST_CONTROL:
            sources["control"] = re.sub(r"mad\.wide\.u32 %swap_slot, .*;", "", ptx), heal.shared
        variants = {name: on_gpu.loaded(kernel, *one) for name, one in sources.items() if one[1] <= on_gpu.ROOM}
        real, control = variants.get("real"), variants.get("control")
        reference = real if heal.stages == heal.stages_before else variants.get("written")
        stores = [
            torch.empty(0, dtype=torch.uint8, device="cuda").set_(one.untyped_storage()) for one in tensors_of(values)
        ]
        inputs = [store.clone() for store in stores]

        def restore():
            for store, before in zip(stores, inputs, strict=True):
                store.copy_(before)

        def result(variant):
            variant[grid](*values)
            outputs = [store.clone() for store in stores]
            restore()
            return outputs

        def is_same(one, other):
            return all(all(map(torch.equal, result(one), result(other))) for _ in range(3))

        row = {"kernel": kernel.name, "need": need, "stages": [heal.stages_before, heal.stages]}
        row |= {"swapped": heal.swapped, "writes": not all(map(torch.equal, result(kernel), inputs))}
        if real:
            times = [on_gpu.milliseconds(one, grid, values) for one in (variants["healed"], real)]
            row["slowdown"] = round(times[0] / times[1], 2)
            restore()
        if reference and not is_same(reference, reference):
            grid, row["one block"] = (1, 1, 1), True  # its blocks add to one output, in an order that varies
        if reference:
            row["repeatable"] = is_same(reference, reference)
            row["as written"] = is_same(kernel, reference)
        if real and not row.get("as written"):
            row["unswapped"] = is_same(kernel, real)
        if control and math.prod(grid) > 1:
            row["control"] = is_same(control, kernel)
        print(json.dumps(row), flush=True)

    def run_compared(function, *given, grid, warmup, **options):
        kernel = run(function, *given, grid=grid, warmup=True, **options)
        if kernel.module is None and kernels.excess_of(kernel, kernels.current_room()):
            compare(kernel, *on_gpu.prepared(function, given, grid, options))
        return run(function, *given, grid=grid, warmup=warmup, **options)

    def tune_smallest(tuner, *given, **options):
        def bulk(config):
            return (
                math.prod(one for one in config.kwargs.values() if type(one) is int),
                config.num_stages,
                -config.num_warps,
            )

        tuner.configs = [min(tuner.configs, key=bulk)]
        return tune(tuner, *given, **options)

    JITFunction.run, Autotuner.run = run_compared, tune_smallest
    on_gpu.watch_heals()
    sys.argv, sys.path[0] = [script, *arguments], str(FOLDER)
    runpy.run_path(script, run_name="__main__")
    torch.cuda.synchronize()


def _title(entry):
    return " ".join([entry["script"], *entry["args"], entry["device"]])


def examine(entry, timeout):
    command = [sys.executable, "-m", "shmemdoctor", "run", "-d", entry["device"], __file__, "compare"]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "output"), "w+") as output:
        caches = {"TRITON_CACHE_DIR": folder, "SHMEMDOCTOR_CACHE_DIR": folder}
        words = [*command, FOLDER / entry["script"], *entry["args"]]
        try:
            end = subprocess.run(
                words, stdout=output, stderr=output, env=os.environ | caches, timeout=timeout
            ).returncode
        except subprocess.TimeoutExpired:
            end = "timeout"
        output.seek(0)
        lines = output.read().splitlines()
    rows = [line for line in lines if line.startswith('{"kernel"')]
    title = f"{_title(entry)}: exit {end}, {len(rows)} heals for {len(entry['kernels'])} failures"
    print(title, *rows, *(lines[-4:] if end else ()), sep="\n  ", flush=True)
    return list(map(json.loads, rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--timeout", type=float)
    options = parser.parse_args()
    entries = json.loads((FOLDER / "corpus.json").read_text())
    chosen = [entry for entry in entries if any(word in _title(entry) for word in options.words or [""])]
    chosen = [entry for entry in chosen if not find_device(entry["device"]).is_amd]  # the card cannot pass for one
    chosen.sort(key=lambda entry: (entry["device"] != "t4", -len(entry["kernels"])))  # the slowest start first
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        rows = [row for found in pool.map(lambda entry: examine(entry, options.timeout), chosen) for row in found]
    print(f"{len(rows)} heals, of which {sum(bool(row['swapped']) for row in rows)} swap")
    for key in ("writes", "one block", "repeatable", "as written", "unswapped", "control"):
        print(f"{key}:", dict(collections.Counter(row[key] for row in rows if key in row)))
    slowdowns = [row["slowdown"] for row in rows if "slowdown" in row] or [math.nan]
    print(f"{len(slowdowns)} swaps against real shared memory: {statistics.geometric_mean(slowdowns):.2f}", end=", ")
    print(f"from {min(slowdowns)} to {max(slowdowns)}")
    fewer = [row["as written"] for row in rows if row["stages"][0] != row["stages"][1] and row.get("repeatable")]
    print(f"with fewer stages: {fewer.count(True)} gave the same bits, and {fewer.count(False)} did not")


if __name__ == "__main__":
    compare_heals(*sys.argv[2:]) if sys.argv[1:2] == ["compare"] else main()

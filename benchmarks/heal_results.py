"""On an H100 or H200: compares each heal of launches/, bit for bit, with the same kernel in real shared memory.

heal_results.py [--jobs N] [--timeout SECONDS] [WORD ...]

Each program runs under `run`, as the GPU that it fails on. Every tensor of each healed launch is compared with what the
kernel as written leaves, or, where that is too large for this card too, with what the heal leaves without its swap.
The control is the heal with all blocks on one slot of the swap space. To save time, an autotuner is given only its
smallest config. Words select the programs that hold any of them.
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
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).with_name("launches")
LARGEST_CONTROL = 1_000_000  # the driver takes minutes over more PTX than this


def compare_heals(script, *arguments):
    """Runs in the healed program, and prints a line of JSON for each heal."""
    import torch
    import triton
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    from shmemdoctor.healing import kernels, telling
    from shmemdoctor.healing.lowering import FirstIr, Lowering
    from shmemdoctor.tensors.arguments import tensors_of

    driver, heals = triton.runtime.driver.active, []
    run, tune = JITFunction.run, Autotuner.run

    def launcher(kernel, ptx, shared):
        """Loads PTX with this card's own limit."""
        torch.cuda.set_device(0)
        module, function, *_ = driver.utils.load_binary(kernel.name, ptx.encode(), shared, 0)
        variant = copy.copy(kernel)
        variant.metadata = kernel.metadata._replace(shared=shared)
        variant.packed_metadata = triton.compiler.make_backend(kernel.metadata.target).pack_metadata(variant.metadata)
        vars(variant).update(module=module, function=function, _run=driver.launcher_cls(kernel.src, variant.metadata))
        return variant

    def compare(kernel, grid, values):
        written, room = copy.copy(kernel), kernels.current_room().capacity - 1024
        with concurrent.futures.ThreadPoolExecutor() as pool:
            is_loadable = written.metadata.shared <= room
            reference = is_loadable and pool.submit(launcher, written, written.asm["ptx"], written.metadata.shared)
            kernel._init_handles()
            heal, ptx = heals[-1], kernel.asm["ptx"]
            on_one_slot = re.sub(r"mad\.wide\.u32 %swap_slot, .*;", "", ptx)
            has_control = on_one_slot != ptx and len(ptx) < LARGEST_CONTROL
            control = has_control and pool.submit(launcher, kernel, on_one_slot, heal.shared)
        stores = [
            torch.empty(0, dtype=torch.uint8, device="cuda").set_(one.untyped_storage()) for one in tensors_of(values)
        ]
        inputs = [store.clone() for store in stores]

        def result(variant):
            variant[grid](*values)
            outputs = [store.clone() for store in stores]
            for store, before in zip(stores, inputs, strict=True):
                store.copy_(before)
            return outputs

        def is_same(one, other):
            return all(all(map(torch.equal, result(one), result(other))) for _ in range(3))

        row = {"kernel": kernel.name, "need": written.metadata.shared, "stages": [heal.stages_before, heal.stages]}
        row |= {"swapped": heal.swapped, "writes": not all(map(torch.equal, result(kernel), inputs))}
        if reference and not is_same(reference.result(), reference.result()):
            grid, row["one block"] = (1, 1, 1), True  # its blocks add to one output, in an order that varies
        if reference:
            row["repeatable"] = is_same(reference.result(), reference.result())
            row["as written"] = is_same(kernel, reference.result())
        if heal.swapped and heal.stages != heal.stages_before and not row.get("as written"):
            text, metadata = Lowering(FirstIr.of_kernel(written)).assembly(heal.stages)
            if metadata["shared"] <= room:
                row["unswapped"] = is_same(kernel, launcher(kernel, text, metadata["shared"]))
        if control and math.prod(grid) > 1:
            row["control"] = is_same(control.result(), kernel)
        print(json.dumps(row), flush=True)

    def run_compared(function, *given, grid, warmup, **options):
        kernel = run(function, *given, grid=grid, warmup=True, **options)
        if kernel.module is None and kernels.trouble_of(kernel, kernels.current_room()):
            bound = function.device_caches[0][-1](*given, **options)[0]
            compare(kernel, (*(grid(bound) if callable(grid) else grid), 1, 1)[:3], list(bound.values()))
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
    CUDABackend.make_cubin = lambda *_: b""  # this card is given the PTX
    telling.healed = lambda _name, heal, **_: heals.append(heal)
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
    chosen.sort(key=lambda entry: (entry["device"] != "t4", -len(entry["kernels"])))  # the slowest start first
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        rows = [row for found in pool.map(lambda entry: examine(entry, options.timeout), chosen) for row in found]
    print(f"{len(rows)} heals, of which {sum(bool(row['swapped']) for row in rows)} swap")
    for key in ("writes", "one block", "repeatable", "as written", "unswapped", "control"):
        print(f"{key}:", dict(collections.Counter(row[key] for row in rows if key in row)))
    fewer = [row["as written"] for row in rows if row["stages"][0] != row["stages"][1] and row.get("repeatable")]
    print(f"with fewer stages: {fewer.count(True)} gave the same bits, and {fewer.count(False)} did not")


if __name__ == "__main__":
    compare_heals(*sys.argv[2:]) if sys.argv[1:2] == ["compare"] else main()

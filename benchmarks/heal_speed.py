"""On an H100 or H200: times heals of real size, as an RTX 4090 and as a T4.

heal_speed.py [--timeout SECONDS] [NAME ...]

The starts are settings of timed/times/NAME.json that are too large. Each heal is set against its own PTX in real shared
memory, and against the fastest of 24 settings that may fit. Those are also timed with `.minnctapersm 1`.
"""

import argparse
import concurrent.futures
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).with_name("timed")
NAMES = "attention_forward_128 attention_forward_256 matmul_float16 matmul_float32 sglang_prefill mamba_scan"
LIMITS = {"t4": 65536, "rtx4090": 101376}
STARTS, RIVALS, PROCESSES = 6, 24, 3
sys.path.insert(0, str(FOLDER))


def measure(script, argument, role, settings):
    """Runs under `run -d`, and prints a line of JSON for each setting that suits its role."""
    import on_gpu
    from triton.runtime.jit import JITFunction

    from shmemdoctor.healing import kernels
    from shmemdoctor.ptx import with_all_registers

    def time_launch(function, *given, grid, warmup, **options):
        kernel = run(function, *given, grid=grid, warmup=True, **options)
        row = {"setting": setting, "need": kernel.metadata.shared}
        if bool(kernels.trouble_of(kernel, kernels.current_room())) != (role == "start"):
            return
        if role == "start":
            kernel._init_handles()
            row |= {"stages": on_gpu.heals[-1].stages, "swapped": on_gpu.heals[-1].swapped}
        texts = {"ms": kernel.asm["ptx"]}
        if row.get("swapped") and on_gpu.swaps[-1][1] <= on_gpu.ROOM:
            texts["real"] = on_gpu.swaps[-1][0]
        for name, text in texts.items():
            variant = on_gpu.loaded(kernel, text, 0)
            row[name] = on_gpu.milliseconds(variant, *on_gpu.prepared(function, given, grid, options))
            row.setdefault("spills", 4 * variant.n_spills)
        if role == "rival" and row["spills"]:
            variant = on_gpu.loaded(kernel, with_all_registers(texts["ms"]), 0)
            row["hinted"] = on_gpu.milliseconds(variant, *on_gpu.prepared(function, given, grid, options))
        print(json.dumps(row), flush=True)

    prepare, run = importlib.import_module(Path(script).stem).prepare, JITFunction.run
    if script == "library_launch.py":
        launch, _ = prepare(argument)
    else:
        function, grid, arguments, fixed = prepare(argument)
        launch = lambda setting: function[grid](*arguments, **fixed, **setting)  # noqa: E731
    on_gpu.watch_heals()
    JITFunction.run = time_launch
    for setting in json.loads(settings):
        launch(setting)


def spread(items, count):
    count = min(count, len(items))
    return [items[(2 * n + 1) * len(items) // (2 * count)] for n in range(count)]


def batches_of(rows, device):
    """The recorded needs and times are an H100's, so they only suggest what to try."""
    limit, needs = LIMITS[device], [row for row in rows if row["shared"]]
    by_time = sorted((row for row in needs if "ms" in row), key=lambda row: row["ms"])
    if device == "t4":  # it has no pipelines, and its order of speed is another
        unstaged = [row for row in by_time if row["setting"]["num_stages"] == 1]
        rivals = spread([row for row in unstaged if row["shared"] <= limit], RIVALS)
    else:
        rivals = [row for row in by_time if row["shared"] <= 1.25 * limit][:RIVALS]
    starts = spread([row for row in needs if limit < row["shared"] <= 2 * limit], STARTS)
    size = 1 if device == "t4" else STARTS  # one of its kernels can take minutes
    yield from (("start", starts[at : at + size]) for at in range(0, len(starts), size))
    yield from (("rival", rivals[at::PROCESSES]) for at in range(PROCESSES))


def run_batch(command, device, role, rows, timeout):
    words = [sys.executable, "-m", "shmemdoctor", "run", "-d", device, __file__, "measure", *command, role]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        done = subprocess.run(
            ["timeout", str(timeout), *words, json.dumps([row["setting"] for row in rows])],
            env=os.environ | {"TRITON_CACHE_DIR": folder, "SHMEMDOCTOR_CACHE_DIR": folder},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        reason = "out of time" if done.returncode == 124 else done.stderr[-300:]
        print(f"not all measured: {role} of {command} on {device}, {rows[0]['setting']}: {reason}", flush=True)
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"setting"')]


def report(found):
    ratios = {}
    for (name, device), roles in found.items():
        if not roles["rival"]:
            continue
        best = min(roles["rival"], key=lambda row: row["ms"])
        with_hint = min(row.get("hinted", row["ms"]) for row in roles["rival"])
        print(f"{name} as {device}: {len(roles['rival'])} fit, and {list(best['setting'].values())} takes", end=" ")
        print(f"{best['ms']:.3f} ms. With .minnctapersm 1 the best takes {with_hint:.3f} ms")
        for row in roles["start"]:
            own = {"all": row["ms"] / best["ms"], device: row["ms"] / best["ms"]}
            own["swapped" if row["swapped"] else "by stages"] = own["all"]
            if "real" in row:
                kind = "attention" if "attention" in name or "prefill" in name else "others"
                own[f"{kind}, against real shared memory"] = row["ms"] / row["real"]
            for key, ratio in own.items():
                ratios.setdefault(key, []).append(ratio)
            real = f", {row['ms'] / row['real']:.2f} of real shared memory" if "real" in row else ""
            heal = f"{row['stages']} stages, {row['swapped']} B swapped, {row['spills']} B spilled"
            print(f"  {list(row['setting'].values())}: {heal}, {own['all']:.2f} of the best{real}")
    for key, values in ratios.items():
        print(f"{key}: {len(values)} heals, {statistics.geometric_mean(values):.2f}, at worst {max(values):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES.split())
    parser.add_argument("--timeout", type=int, default=300)
    options = parser.parse_args()
    tables = {name: json.loads((FOLDER / "times" / f"{name}.json").read_text()) for name in options.names}
    found = {(name, device): {"start": [], "rival": []} for device in LIMITS for name in tables}
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        batches = [
            (found[name, device][role], pool.submit(run_batch, table["command"], device, role, rows, options.timeout))
            for device in LIMITS
            for name, table in tables.items()
            for role, rows in batches_of(table["rows"], device)
        ]
        for results, batch in batches:
            results += batch.result()
    report(found)


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["measure"] else main()

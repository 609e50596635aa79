"""Prediction against a real GPU. Run `benchmarks/install-libraries` first.

Each workload runs once under plain `check`, and once on the GPU with nothing of shmemdoctor in its process. Every
kernel that Triton's loader sees there must have been predicted, with the same bytes and the same outcome.
"""

import json
import os
import runpy
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
WORKLOADS = [
    [HERE / "workloads/mamba_scan.py", "128", "float32"],
    [HERE / "workloads/mamba_scan.py", "64", "bfloat16"],
    [HERE / "workloads/gated_delta.py", "128"],
    [HERE / "workloads/attention.py", "64"],
    [HERE / "workloads/attention.py", "256"],
    *([script] for script in sorted(HERE.parent.glob("cases/*/standalone.py")) if "triton.jit" in script.read_text()),
]


def record_loads(report: str, script: str, *arguments: str) -> None:
    import triton
    from triton.compiler import CompiledKernel

    loads, load = {}, CompiledKernel._init_handles

    def recording(kernel):
        figures = [kernel.src.name, kernel.metadata.num_stages, kernel.metadata.num_warps, kernel.metadata.shared]
        loads.setdefault(kernel.hash, [*figures, False])
        load(kernel)
        loads[kernel.hash][-1] = kernel.module is not None

    CompiledKernel._init_handles = recording
    sys.argv = [script, *arguments]
    try:
        runpy.run_path(script, run_name="__main__")
    except triton.OutOfResources as error:
        print(error)
    Path(report).write_text(json.dumps(list(loads.values())))


def compare(workload: list) -> tuple[int, int, list]:
    import shmemdoctor

    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "loads.json")
        environment = {**os.environ, "TRITON_CACHE_DIR": folder}
        with subprocess.Popen(
            [sys.executable, __file__, report, *workload], env=environment, stdout=subprocess.DEVNULL
        ):
            (run,) = shmemdoctor.check(workload[0], workload[1:], devices="local").runs
        seen = Counter(map(tuple, json.loads(report.read_text())))
    predicted = Counter(
        (launch.kernel, config.setting["num_stages"], config.threads // 32, config.shared, config.fits)
        for launch in run.launches
        for config in launch.configs
        if config.shared is not None
    )
    refused = sum(count for (*_, loaded), count in seen.items() if not loaded)
    return seen.total(), refused, list((seen - predicted).elements())


def main() -> int:
    subprocess.run([sys.executable, "-m", "shmemdoctor", "env"], check=True)
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 2)) as threads:
        results = list(threads.map(compare, WORKLOADS))
    for (script, *arguments), (total, refused, differences) in zip(WORKLOADS, results, strict=True):
        name = " ".join([f"{script.parent.name}/{script.name}", *arguments])
        print(f"{name:52}{total:5} kernels{refused:4} refused{len(differences):4} differ", *differences, sep="\n  ")
    total, differing = sum(result[0] for result in results), sum(len(result[2]) for result in results)
    print(f"{total} kernels, {sum(result[1] for result in results)} of them refused by the GPU; {differing} differ")
    return int(bool(differing) or total < 300)


if __name__ == "__main__":
    sys.exit(record_loads(*sys.argv[1:]) if sys.argv[1:] else main())

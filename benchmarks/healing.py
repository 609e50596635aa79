"""What `shmemdoctor run` costs, beside the same work without it. With no GPU, a stand-in loads the kernels.

healing.py [waits]

`waits` sets each heal beside one stock compile of the healed kernel, and measures nothing else.
"""

import functools
import gc
import itertools
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

RUN = [sys.executable, "-m", "shmemdoctor", "run"]
TILES = {"BM": 128, "BN": 256, "BK": 64, "num_warps": 8}  # with six stages, more than any GPU has
REPEATS = 3
# Each launch has a kernel, its tiles, its warps and its stages.
WAITS = {
    "rtx4090": [
        ("matmul", (128, 128, 64), 4, 3),  # which fits
        ("matmul", (128, 256, 64), 8, 4),
        ("matmul", (128, 256, 64), 8, 6),
        ("attention", (128, 128, 64), 8, 4),
        ("attention", (256, 64, 64), 4, 3),
        ("matmul", (128, 128, 256), 8, 3),
        ("attention", (256, 128, 128), 8, 3),
    ],
    "t4": [
        ("matmul", (16, 32, 1024), 8, 3),
        ("attention", (256, 32, 64), 8, 3),
    ],
}
START = """
import os, statistics, subprocess, sys, time
def once(environment):
    started = time.perf_counter(); subprocess.run([sys.executable, "-c", "pass"], env=environment)
    return 1e3 * (time.perf_counter() - started)
plain = {name: value for name, value in os.environ.items() if name not in ("SHMEMDOCTOR_RUN", "PYTHONPATH")}
print(*(statistics.median(side) for side in zip(*[(once(plain), once(None)) for _ in range(41)])))
"""


def prepared():
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests/scripts"))
    import torch
    from kernels import copied, matmul, operands

    if not (has_gpu := torch.cuda.is_available()):
        import stand_in_gpu

        stand_in_gpu.launches = type("Forgetful", (), {"append": lambda *_: None})()
    given = operands(256, device="cuda" if has_gpu else "cpu")
    copied(given[0])  # the driver and the compiler have started
    return matmul, given


def first_launch() -> None:
    """Without the healer, it does what a program would do by hand: compile with fewer stages until one loads."""
    from triton.runtime.errors import OutOfResources

    (kernel, given), started = prepared(), time.perf_counter()
    if "SHMEMDOCTOR_RUN" in os.environ:
        kernel[(2, 1)](*given, **TILES, num_stages=6)
    for stages in () if "SHMEMDOCTOR_RUN" in os.environ else range(6, 0, -1):
        try:
            kernel[(2, 1)](*given, **TILES, num_stages=stages)
            break
        except OutOfResources:
            continue
    print(time.perf_counter() - started)


def later_launches() -> None:
    """Times a launch with Triton's own loader and with the healer's, in turns."""
    import triton

    import shmemdoctor

    (kernel, given), compiled = prepared(), triton.compiler.CompiledKernel
    stock = compiled._init_handles
    shmemdoctor.heal()
    healing = compiled._init_handles
    wide = {**TILES, "BM": 16, "BN": 16, "BK": 4096, "num_stages": 1}
    sides = {
        "without": (stock, {**TILES, "num_stages": 2}),  # which fits any GPU
        "fits": (healing, {**TILES, "num_stages": 2}),
        "fewer stages": (healing, {**TILES, "num_stages": 6}),
        "swapped": (healing, wide),
    }
    times: dict[str, list[float]] = {name: [] for name in sides}
    for name in itertools.chain.from_iterable(list(itertools.permutations(sides)) * 20):
        compiled._init_handles, options = sides[name]
        times[name].append(timeit.timeit(functools.partial(kernel[(1, 1)], *given, **options), number=100) * 1e4)
    print(*map(statistics.median, times.values()))


def one_wait(kernel, given: tuple, options: dict, *, heals: bool) -> tuple[float, int, int, bool]:
    """Returns the processor time to a loaded binary, the runs of ptxas, the stages, and whether it swaps."""
    import triton

    import shmemdoctor

    def spent() -> float:
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    runs = []
    sys.addaudithook(lambda event, words: event == "subprocess.Popen" and runs.append("--gpu-name" in str(words[1])))
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(SHMEMDOCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=folder)
        if heals:
            shmemdoctor.heal()
        started = spent()
        compiled = kernel.warmup(*given, **options, grid=(1,))
        if heals or compiled.metadata.shared <= triton.runtime.driver.active.get_device_properties()["max_shared_mem"]:
            compiled._init_handles()
        return spent() - started, sum(runs), compiled.metadata.num_stages, "swap" in compiled.asm["ptx"]


def waits_on(device: str) -> None:
    """Each side runs in a fork, with empty caches. Its first heal also loads the builder."""
    os.environ.update(STAND_IN=device, CUDA_VISIBLE_DEVICES="")
    matmul, given = prepared()
    sys.path.insert(0, str(Path(__file__).with_name("timed")))
    from attention_forward import attention_forward

    kernels = {"matmul": (matmul, given), "attention": (attention_forward, (*given[:3], given[0], 4096))}
    gc.freeze()  # or a fork would copy all of torch at its first collection

    def forked(*arguments, heals: bool):
        reading, writing = multiprocessing.Pipe(duplex=False)
        work = functools.partial(one_wait, *arguments, heals=heals)
        child = multiprocessing.get_context("fork").Process(target=lambda: writing.send(work()))
        child.start()
        child.join()
        return reading.recv() if child.exitcode == 0 else sys.exit(1)

    for name, tiles, warps, depth in WAITS[device]:
        kernel, operands = kernels[name]
        launch, options = (kernel, (*operands, *tiles)), {"num_warps": warps, "num_stages": depth}
        pairs = []
        for _ in range(REPEATS):
            healed, runs, stages, swaps = forked(*launch, options, heals=True)
            pairs.append((forked(*launch, {**options, "num_stages": stages}, heals=False)[0], healed))
        stock, healed = map(statistics.median, zip(*pairs, strict=True))
        title = f"{device} {name} {'×'.join(map(str, tiles))}, stages {depth} -> {stages}{', swap' if swaps else ''}"
        print(f"{title:56}{stock:7.2f}{healed:7.2f}{healed / stock:7.2f}{runs:7}", flush=True)


def waits() -> None:
    print(f"{'seconds of processor time':56}{'stock':>7}{'run':>7}{'ratio':>7}{'ptxas':>7}", flush=True)
    for device in WAITS:
        with tempfile.TemporaryDirectory() as folder:
            words, environment = (
                [sys.executable, __file__, "waits_on", device],
                os.environ | {"TRITON_CACHE_DIR": folder},
            )
            if (done := subprocess.run(words, env=environment, stderr=subprocess.PIPE, text=True)).returncode:
                sys.exit(done.stderr)


def figures(command: list, folder: str) -> list[float]:
    caches = {"SHMEMDOCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
    done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
    return list(map(float, done.stdout.split())) or sys.exit(done.stderr)


def main() -> None:
    def row(name: str, without: float, with_it: float, unit: str) -> None:
        print(f"{name:36}{without:9.2f}{with_it:9.2f} {unit}", flush=True)

    print(f"{'':36}{'without':>9}{'with':>9}")
    own = [sys.executable, __file__]
    with tempfile.TemporaryDirectory() as by_hand, tempfile.TemporaryDirectory() as healing:
        row("interpreter start", *figures([*RUN, "--", sys.executable, "-c", START], healing), "ms")
        for name in ("a heal by stages, cold", "the same at the next start"):
            first = [*own, "first_launch"]
            row(name, *figures(first, by_hand), *figures([*RUN, "--", *first], healing), "s")
        stock, *others = figures([*own, "later_launches"], healing)
    for name, figure in zip(("fits", "is healed by stages", "is healed by swap"), others, strict=True):
        row(f"a launch that {name}", stock, figure, "µs")
    waits()


if __name__ == "__main__":
    globals()[sys.argv[1] if sys.argv[1:] else "main"](*sys.argv[2:])

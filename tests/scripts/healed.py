"""Makes launches that fail in each way on an RTX 4090, and prints what became of them as JSON.

With STAND_IN, its driver is a stand-in that notes each launch. On a real GPU, each product is compared with torch's.
"""

import concurrent.futures
import functools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
import unittest.mock

import torch
import triton
import triton.language as tl
from kernels import matmul, operands, tile, tiles
from triton.runtime.errors import OutOfResources

IS_REAL = "STAND_IN" not in os.environ
if IS_REAL:
    launches = []
else:
    from stand_in_gpu import launches

SMALL = {"BM": 32, "BN": 32, "BK": 256}  # each stage needs 32 KiB
WIDE = {"BM": 32, "BN": 32, "BK": 1024}  # one stage needs 128 KiB
SCALE = tl.constexpr(1.0)


@triton.jit
def ranged(a, b, c, M, N, K, DEPTH: tl.constexpr):
    at, inner = tl.arange(0, 32), tl.arange(0, 256)
    rows, columns = tl.program_id(0) * 32 + at[:, None], tl.program_id(1) * 32 + at[None, :]
    total = tl.zeros((32, 32), tl.float32)
    for start in tl.range(0, K, 256, num_stages=DEPTH):
        total += tl.dot(
            tl.load(a + rows * K + start + inner[None, :]), tl.load(b + (start + inner[:, None]) * N + columns)
        )
    tl.store(c + rows * N + columns, (total * SCALE).to(c.dtype.element_ty))


def multiplied(launch, size=256, dtype=torch.float16):
    a, b, c, *sizes = operands(size, dtype, "cuda" if IS_REAL else "cpu")
    launch(a, b, c, *sizes)
    if IS_REAL:
        torch.testing.assert_close(c, a @ b, atol=0.5, rtol=0.02)


def fresh():
    """Returns the kernel with nothing compiled."""
    return triton.jit(matmul.fn)


def deep():
    for size in (256, 256, 512):
        multiplied(lambda *given: matmul[tiles](*given, **SMALL, num_stages=5), size)


def wide():
    multiplied(lambda *given: matmul[(8, 8)](*given, **WIDE, num_stages=1))


def direct_run():
    multiplied(lambda *given: fresh().run(*given, **SMALL, num_stages=5, grid=tiles, warmup=False))


def loop_depth():
    multiplied(lambda *given: ranged[(8, 8)](*given, DEPTH=6, num_stages=2))


def kept_handle():
    """The handle must compute what it was compiled for, though a global has changed before it is loaded."""

    def launch(*given):
        global SCALE
        handle = triton.jit(ranged.fn).warmup(*given, DEPTH=6, num_stages=2, grid=(1,))
        SCALE = tl.constexpr(2.0)
        handle[(8, 8, 1)](*given, 6)
        SCALE = tl.constexpr(1.0)

    multiplied(launch)


def threads():
    kernel = fresh()
    handle = kernel.warmup(*operands(256, device="cuda" if IS_REAL else "cpu"), **SMALL, num_stages=8, grid=(1,))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(multiplied, [lambda *given: handle[(8, 8, 1)](*given, *SMALL.values())] * 4))


def hooks():
    calls = []
    config = tile(32, 32, 256, 5, pre_hook=lambda _: calls.append("hook"))
    kernel = triton.heuristics({"K": lambda given: calls.append("heuristic") or given["M"]})(fresh())
    kernel = triton.autotune([config], key=[])(kernel)
    multiplied(lambda *given: kernel[tiles](*given[:-1]))
    assert calls == ["hook", "heuristic"], calls


def no_config_fits():
    configs = [tile(32, 32, 256, 9, warps) for warps in (1, 2)] + [tile(32, 32, 256, 6), tile(32, 32, 256, 5)]
    tuned = triton.autotune([*configs, tile(16, 32, 256, 7), tile(32, 16, 256, 7)], key=["M"])(fresh())
    multiplied(lambda *given: tuned[tiles](*given))
    assert tuned.best_config not in configs[:3]


def one_config_fits():
    tuned = triton.autotune([tile(32, 32, 256, 7), tile(32, 32, 64, 2)], key=["M"])(fresh())
    multiplied(lambda *given: tuned[tiles](*given))


def cached_winner():
    tuned = triton.autotune([tile(32, 32, 256, 5), tile(32, 32, 256, 6)], key=[])(fresh())
    for size in (250, 256, 250):  # loads are pipelined only where they are aligned
        multiplied(lambda *given: tuned[tiles](*given), size, torch.bfloat16)


def own_fallback():
    def launch(*given):
        for stages in (6, 2):
            try:
                return kernel[tiles](*given, **SMALL, num_stages=stages)
            except OutOfResources as error:
                last = error
        raise last

    kernel = fresh()
    multiplied(launch)


def last_fallback():
    def launch(*given):
        for stages in (6, 5):
            try:
                return kernel[tiles](*given, **SMALL, num_stages=stages)
            except OutOfResources as error:
                last = error
        raise last

    kernel = fresh()
    multiplied(launch)


def unknown_fallback():
    def launch(*given):
        for stages in iter((6, 5)):
            try:
                return kernel[tiles](*given, **SMALL, num_stages=stages)
            except OutOfResources:
                continue
        sys.exit("nothing fits")

    kernel = fresh()
    multiplied(launch)


def served():
    """A server answers each request's error, and goes on."""

    def answer():
        multiplied(lambda *given: matmul[(8, 8)](*given, BM=32, BN=32, BK=2048, num_stages=1))

    for _ in range(2):
        try:
            answer()
        except Exception as error:
            launches.append(str(error).partition(". ")[0])


def failing_backend():
    backend = type(triton.compiler.make_backend(triton.runtime.driver.active.get_current_target()))
    add_stages = backend.add_stages

    def add_failing_stage(self, stages, options, *language):
        add_stages(self, stages, options, *language)
        if options.num_stages > 2:
            stages["ptx"] = functools.partial(lambda make, _source, metadata: make(None, metadata), stages["ptx"])

    backend.add_stages = functools.wraps(add_stages)(add_failing_stage)
    multiplied(lambda *given: matmul[tiles](*given, BM=16, BN=16, BK=16, num_stages=3))
    backend.add_stages = add_stages


def gluon():
    from gluon_kernels import staged

    x = torch.randn(32768, device="cuda" if IS_REAL else "cpu")
    staged[(1,)](x, out := torch.empty_like(x))
    assert not IS_REAL or torch.equal(out, x)


def descriptors():
    """On Hopper its buffers must be real, and one stage of them is more than there is."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    def launch(a, b, c, *_):
        left, right = TensorDescriptor.from_tensor(a, [64, 256]), TensorDescriptor.from_tensor(b, [256, 256])
        described[(4,)](left, right, c, num_warps=8)

    multiplied(launch, dtype=torch.float32)


@triton.jit
def described(left, right, c):
    rows = tl.program_id(0) * 64
    total = tl.dot(left.load([rows, 0]), right.load([0, 0]))
    tl.store(c + (rows + tl.arange(0, 64)[:, None]) * 256 + tl.arange(0, 256)[None, :], total)


def stored_winner():
    tuned = triton.autotune([tile(32, 32, 1024, 1), tile(32, 32, 256, 5)], key=["M"], cache_results=True)(fresh())
    multiplied(lambda *given: tuned[tiles](*given), 512)
    launches[:] = [[one["BK"] for one in launches]]


def preempted():
    """A signal's handler raises while ptxas runs: first for a kernel that fits, and then for a heal."""

    def handle(*_):
        raise TimeoutError if len(launches) else LookupError

    def wait(process, *given, wait=subprocess.Popen.wait, **options):
        is_healing = any(frame.filename.endswith("building.py") for frame in traceback.extract_stack())
        if "--gpu-name" in str(process.args) and is_healing == bool(launches) and process.returncode is None:
            wait(process)
            signal.raise_signal(signal.SIGALRM)
        return wait(process, *given, **options)

    signal.signal(signal.SIGALRM, handle)
    with unittest.mock.patch.object(subprocess.Popen, "wait", wait):
        for stages in (3, 9):
            try:
                multiplied(lambda *given: matmul[tiles](*given, BM=16, BN=16, BK=256, num_stages=stages))  # noqa: B023
            except (LookupError, TimeoutError) as error:
                launches.append(type(error).__name__)
    multiplied(lambda *given: matmul[tiles](*given, BM=16, BN=16, BK=256, num_stages=9))


def without_compiler():
    """Whatever is compiled from here on fails."""
    backend = type(triton.compiler.make_backend(triton.runtime.driver.active.get_current_target()))
    backend.make_ttir = backend.make_ttgir = backend.make_llir = backend.make_cubin = None


def outcome(name):
    launches.clear()
    print(f"== {name}", file=sys.stderr, flush=True)
    globals()[name]()
    return list(launches)


if __name__ == "__main__":
    if sys.argv[1] == "ranks":
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            print(json.dumps(pool.map(outcome, ["deep"] * 2, chunksize=1)))
    else:
        print(json.dumps({name: outcome(name) for name in sys.argv[1:]}))

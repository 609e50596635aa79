"""Makes launches that pass a limit other than shared memory's, and prints what became of them as JSON.

With STAND_IN, the driver is a stand-in that notes each launch. On a real GPU, each result is compared with torch's.
"""

import itertools
import json
import os
import sys

import torch
import triton
import triton.language as tl
from kernels import matmul
from limit_kernels import accumulate, doubled_by_hand, ids_of, note_ids, persistent, softmax, widen

IS_REAL = "STAND_IN" not in os.environ
DEVICE = "cuda" if IS_REAL else "cpu"
if IS_REAL:
    launches = []
else:
    from stand_in_gpu import launches


def fresh(kernel):
    return triton.jit(kernel.fn)


def agree(actual, expected, **tolerance):
    """`expected` is a function, which the stand-in has no use for."""
    if IS_REAL:
        torch.testing.assert_close(actual, expected().to(actual), **tolerance)


def noted(launch, grid):
    out = torch.full((grid[0] * grid[1] * grid[2], 8), -1, dtype=torch.int32, device=DEVICE)
    launch(out)
    blocks = itertools.product(*map(range, reversed(grid)))
    agree(out, lambda: torch.tensor([ids_of(x, y, z, grid) for z, y, x in blocks]))


def refused(launch):
    try:
        launch()
    except Exception as error:
        launches.append(str(error).partition(". ")[0])


def each_axis():
    for grid in ((2, 65535, 1), (3, 70000, 2), (2, 3, 4), (1, 65536, 1), (2, 3, 66000), (3, 70000, 2)):
        noted(note_ids[grid], grid)
    note_ids[(0, 70000)](torch.empty(8, dtype=torch.int32, device=DEVICE))


def kept_handle():
    handle = fresh(note_ids).warmup(torch.empty(8, dtype=torch.int32, device=DEVICE), grid=(1,))
    noted(handle[(1, 70000, 1)], (1, 70000, 1))


def autotuned():
    calls = []
    configs = [triton.Config({}, num_warps=warps) for warps in (1, 2)]
    tuned = triton.autotune(configs, key=[])(fresh(note_ids))
    noted(tuned[(1, 70000, 1)], (1, 70000, 1))
    noted(tuned[lambda _: calls.append("grid") or (1, 80000, 1)], (1, 80000, 1))
    assert calls == ["grid"]


def own_fallback():
    kernel, out = fresh(note_ids), torch.empty(70000, 8, dtype=torch.int32, device=DEVICE)
    try:
        kernel[(1, 70000)](out)
    except RuntimeError:
        kernel[(70000, 1)](out)


def too_many_blocks():
    refused(lambda: note_ids[(65535, 65537)](torch.empty(8, dtype=torch.int32, device=DEVICE)))


def clusters():
    x = torch.empty(256, device=DEVICE)
    refused(lambda: widen[(1, 70000)](x, x, 256, num_ctas=2))


def swapped():
    """It overflows on an RTX 4090, and has its long grid only later."""
    a = torch.randn(32, 1024, dtype=torch.float16, device=DEVICE)
    for tiles in (2, 66000):
        b = torch.randn(1024, 32 * tiles, dtype=torch.float16, device=DEVICE) if IS_REAL else a
        c = torch.empty(32, 32 * tiles, dtype=torch.float16, device=DEVICE)
        matmul[(1, tiles)](a, b, c, 32, 32 * tiles, 1008, BM=32, BN=32, BK=1024, num_stages=1)
        agree(c, lambda: a.flatten()[: 32 * 1008].view(32, 1008) @ b[:1008], atol=0.5, rtol=0.02)  # noqa: B023


def hooked():
    calls = []
    triton.knobs.runtime.launch_enter_hook.add(calls.append)
    noted(fresh(note_ids)[(1, 70000, 1)], (1, 70000, 1))
    triton.knobs.runtime.launch_enter_hook.remove(calls.append)
    assert len(calls) == 1


def captured():
    kernel = fresh(note_ids)

    def replay(out):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            kernel[(2, 70000, 1)](out)
        graph.replay()

    noted(replay, (2, 70000, 1))


@triton.jit
def chain(counts):
    """Each block waits for the one before it, as in a scan with look-back."""
    own = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    before = tl.atomic_add(counts + own, 0)
    while before == 0:
        before = tl.atomic_add(counts + own, 0)
    tl.atomic_xchg(counts + own + 1, before + 1)


def waiting():
    counts = torch.zeros(2 * 66000 + 1, dtype=torch.int32, device=DEVICE)
    counts[0] = 1
    chain[(2, 66000)](counts, num_warps=1)
    agree(counts, lambda: torch.arange(1, len(counts) + 1))


@triton.jit
def described_rows(x, y):
    """Each block keeps its descriptor in its own part of the global scratch."""
    start = tl.program_id(1) * 256
    tile = tl.make_tensor_descriptor(x + start, [8, 32], [32, 1], [8, 32]).load([0, 0])
    tl.store(y + start + tl.arange(0, 8)[:, None] * 32 + tl.arange(0, 32)[None, :], tile)


def scratch():
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=DEVICE))
    x = torch.randn(70000, 256, device=DEVICE)
    described_rows[(1, 70000)](x, y := torch.empty_like(x))
    agree(y, lambda: x)


def softened(kernel, **options):
    x = torch.randn(2, 65536, device=DEVICE)
    kernel[(2,)](x, y := torch.empty_like(x), COLUMNS=65536, **options)
    agree(y, lambda: x.softmax(1))


def registers():
    for _ in range(2):
        softened(softmax, num_warps=32, maxnreg=255)


def registers_autotuned():
    configs = [triton.Config({}, num_warps=32, maxnreg=most) for most in (255, 200)]
    softened(triton.autotune(configs, key=[])(fresh(softmax)))


def registers_to_spare():
    x = torch.randn(1024, device=DEVICE)
    widen[(1,)](x, x, 1024, num_warps=32, maxnreg=255)


def too_many_threads():
    x = torch.randn(2048, device=DEVICE)
    refused(lambda: widen[(1,)](x, x, 2048, num_warps=64))


def registers_and_stages():
    a, b = (torch.randn(512, 512, dtype=torch.float16, device=DEVICE) for _ in range(2))
    options = {"num_warps": 32, "num_stages": 9, "maxnreg": 255}
    matmul[(2, 2)](a, b, c := torch.empty_like(a), 512, 512, 512, BM=256, BN=256, BK=32, **options)
    agree(c, lambda: a @ b, atol=0.5, rtol=0.02)


def specialised():
    from gluon_specialised import halves

    x = torch.randn(512, device=DEVICE)
    halves[(1,)](x, y := torch.empty_like(x), maxnreg=248)
    agree(y, lambda: x + 1)


def halves_of(*shapes):
    return [torch.randn(shape, dtype=torch.float16, device=DEVICE) for shape in shapes]


def tensor_memory_stages():
    persistent[(1,)](*halves_of((8192, 32), (32, 256), (8192, 256)), 32, M=256, N=256, num_warps=8, num_stages=2)


def tensor_memory():
    accumulate[(1,)](*halves_of((256, 32), (32, 512), (256, 512)), 32, M=256, N=512, num_warps=8, num_stages=2)


def tensor_memory_autotuned():
    configs = [triton.Config({}, num_warps=8, num_stages=stages) for stages in (2, 3)]
    tuned = triton.autotune(configs, key=[])(fresh(accumulate))
    tuned[(1,)](*halves_of((256, 32), (32, 512), (256, 512)), 32, M=256, N=512)


def fp8():
    x = torch.empty(128, dtype=torch.float8_e4m3fn, device=DEVICE)
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 128)], key=[])(widen)
    refused(lambda: tuned[(1,)](x, torch.empty(128, device=DEVICE)))


def bf16():
    x = torch.empty(128, dtype=torch.bfloat16, device=DEVICE)
    refused(lambda: doubled_by_hand[(1,)](x, x))


def outcome(name):
    launches.clear()
    print(f"== {name}", file=sys.stderr, flush=True)
    globals()[name]()
    return list(launches)


if __name__ == "__main__":
    results = {name: outcome(name) for name in sys.argv[1:]}
    print(f"\n{json.dumps(results)}")  # Triton prints the PTX that ptxas has refused

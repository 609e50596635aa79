"""Compiles kernels on a stand-in for the driver, and prints as JSON what each case saw and what the compiler did."""

import collections
import concurrent.futures
import hashlib
import json
import os
import re
import sys
from unittest import mock

import torch
import triton
import triton.language as tl
from kernels import copy, matmul, operands, tile, tiles
from stand_in_gpu import launches
from triton._C.libtriton import llvm, passes
from triton.backends.compiler import GPUTarget

GIVEN = operands(256, device="cpu")
SCALE = tl.constexpr(3.0)
work = []


def count(home, name, title):
    original = getattr(home, name)
    setattr(home, name, lambda *given, **more: work.append(title) or original(*given, **more))


count(passes.ttir, "add_convert_to_ttgpuir", "layout")
count(llvm, "to_module", "llvm")
sys.addaudithook(
    lambda event, given: event == "subprocess.Popen" and "--gpu-name" in str(given) and work.append("ptxas")
)


@triton.jit
def scaled(a, b):
    rows, inner = tl.arange(0, 32), tl.arange(0, 1024)
    left, right = tl.load(a + rows[:, None] * 1024 + inner[None, :]), tl.load(a + inner[:, None] * 32 + rows[None, :])
    tl.store(b + rows[:, None] * 32 + rows[None, :], tl.dot(left, right) * SCALE)


def compiled(stages):
    return triton.jit(matmul.fn).warmup(*GIVEN, BM=32, BN=32, BK=256, num_stages=stages, grid=(1,))


def described(kernel):
    return [hashlib.sha256(kernel.asm["ptx"].encode()).hexdigest(), str(kernel.metadata), sorted(kernel.asm)]


def fitting():
    return described(compiled(2))


def caught():
    kernel = compiled(5)
    try:
        kernel[(8, 8, 1)](*GIVEN)
    except triton.OutOfResources as error:
        return [str(error), error.required, kernel.metadata.shared, kernel.metadata.num_warps, kernel.name]


def tuned():
    tuner = triton.autotune([tile(32, 32, 256, 6), tile(32, 32, 64, 2)], key=[])(triton.jit(matmul.fn))
    tuner[tiles](*GIVEN)
    return str(tuner.best_config)


def read_later():
    global SCALE
    kernel = scaled.warmup(*GIVEN[:2], grid=(1,))
    SCALE = tl.constexpr(5.0)
    return [described(kernel), len(kernel.kernel) > 0, "0f40400000" in kernel.asm["ptx"]]


def read_with_other_variables():
    """Triton files a late compile under the variables of that moment."""

    def product():
        given = operands(256, torch.float32, device="cpu")
        return triton.jit(matmul.fn).warmup(*given, BM=16, BN=16, BK=64, num_stages=16, grid=(1,))

    with mock.patch.dict(os.environ, TRITON_F32_DEFAULT="tf32"):
        early = product()
    with mock.patch.dict(os.environ, TRITON_F32_DEFAULT="ieee"):
        return [bool(early.asm["ptx"]), len(early.metadata), ".tf32" in product().asm["ptx"]]


def other_target():
    kernel = triton.compile(compiled(5).src, GPUTarget("cuda", 80, 32), {"num_stages": 5})
    return [type(kernel).__name__, described(kernel)]


def threads():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        kernels = list(pool.map(compiled, (7, 3, 8, 4)))
    return [described(one) if one.metadata.num_stages < 5 else one.metadata.shared for one in kernels]


def twins():
    x = torch.empty(64)
    return [described(copy.warmup(x, x, 64, BLOCK=64, num_stages=stages, grid=(1,))) for stages in (1, 2, 3)]


def healed():
    kernel = triton.jit(matmul.fn)[tiles](*GIVEN, BM=32, BN=32, BK=256, num_stages=9)
    return kernel.metadata.num_stages


def healed_without_loop():
    kernel = triton.jit(scaled.fn)[(1,)](GIVEN[0], torch.empty(1024))
    return "swap" in kernel.asm["ptx"]


def huge():
    from shmemdoctor.healing import room

    room._QUICK_LINES = 100
    launches.clear()
    configs = [tile(16, 16, 256, 9, warps) for warps in (2, 4, 8)]
    triton.autotune(configs, key=[])(triton.jit(matmul.fn))[tiles](*GIVEN)
    return len({one["binary"] for one in launches})


def on_another_card():
    from shmemdoctor.devices import find_device
    from shmemdoctor.languages.triton import loader
    from shmemdoctor.system.monkeypatches import Monkeypatches

    loader._HUGE, cards = 100, []
    loader.assemble_for(Monkeypatches(), find_device("h100"))
    sys.addaudithook(
        lambda event, given: event == "subprocess.Popen" and cards.extend(re.findall(r"=sm_\d+", str(given[1])))
    )
    compiled(2)
    healed()
    return cards


def outcome(name):
    work.clear()
    return {"saw": globals()[name](), "work": collections.Counter(work)}


print(json.dumps({name: outcome(name) for name in sys.argv[1:]}))

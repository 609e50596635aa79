"""Heals TileLang's kernels on a stand-in for a GPU with 99 KiB. Usage: tilelang_healed.py ARCH SCENE...

The driver refuses what the host code asks too much for, and notes the rest. Only a swapped kernel goes through nvcc.
"""

import json
import re
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import tilelang
import torch
from tiled import counted_copy, pipelined_copy, product, undecorated
from tilelang.jit.adapter.base import BaseKernelAdapter

import shmemdoctor

LIMIT, ARCH = 101376, int(sys.argv[1])
launches, backend = [], "tvm_ffi"


def sizes_in(adapter):
    sizes = re.findall(r"v_int64\) = \(+int64_t\)(\d{5,})\)", adapter.get_host_source())
    return max(map(int, sizes))


def refuse(size):
    if size > LIMIT and backend == "nvrtc":
        raise RuntimeError(f"Failed to set max dynamic shared memory size to {size} for kernel gemm_kernel: 1")
    if size > LIMIT:
        raise RuntimeError(f"Failed to set the allowed dynamic shared memory size to {size}")


def stand_in(adapter):
    def launch(*_):
        if adapter.prim_func.attrs["global_symbol"] == "main" and len(adapter.params) == 3 and not adapter.result_idx:
            launches.append("counted")
        refuse(sizes_in(adapter))
        launches.append(sizes_in(adapter))

    if backend == "cython":
        refuse(sizes_in(adapter))
    adapter.func = launch


def compile_cuda(code, kind, *rest, **given):
    return real_compile(code, kind, *rest, **given) if kind == "ptx" else bytearray(b"as written")


real_compile, tilelang.contrib.nvcc.compile_cuda = tilelang.contrib.nvcc.compile_cuda, compile_cuda
BaseKernelAdapter._post_init = stand_in
tilelang.profiler.Profiler.do_bench = lambda profiler, *_, **__: profiler.adapter() or 1.0
for name in ("current_device", "set_device", "_exchange_device", "_maybe_exchange_device", "synchronize"):
    setattr(torch.cuda, name, lambda *_: 0)
torch.cuda.is_available = lambda: True
torch.cuda.get_device_capability = lambda *_: divmod(ARCH, 10)
torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(
    shared_memory_per_block_optin=LIMIT, multi_processor_count=128, major=ARCH // 10, minor=ARCH % 10
)
shmemdoctor.heal(write_fixes="fixes.toml")


def tuned(*configs):
    tuner = tilelang.autotune(configs=list(configs), supply_prog=lambda _: [], cache_input_tensors=False)
    tuner(product)(1024)()


def deep():
    kernel = product(1024, depth=128, stages=4)
    kernel(), kernel(), kernel.get_profiler().adapter()
    launches.append(sizes_in(kernel.adapter))


def literal():
    tilelang.compile(undecorated(1024).with_attr("note", 1), out_idx=[-1]).get_profiler().adapter()


def caught():
    try:
        product(1024, depth=256, stages=2)()
    except RuntimeError:
        product(1024, depth=64, stages=2)()


def with_backend(name, factory, *arguments):
    global backend
    backend = name
    factory(*arguments)()
    backend = "tvm_ffi"


def in_threads(kernel):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: kernel(), range(2)))


def wrapped():
    kernel = product(1024, depth=128, stages=4)
    kernel.torch_function = lambda: launches.append("own") or kernel.adapter.func()
    kernel()


def compiled():
    kernel = product(512)
    torch.cuda.is_available = lambda: False
    torch.compile(lambda x: kernel(x) or x + 1, backend="eager")(torch.ones(2))
    torch.cuda.is_available = lambda: True
    launches.append(torch._dynamo.utils.counters["frames"]["total"])


SCENES = {
    "deep": deep,
    "literal": literal,
    "caught": caught,
    "insisted": lambda: (shmemdoctor.heal(always=["product"]), caught()),
    "no_config": lambda: tuned({"depth": 256, "stages": 2}, {"depth": 64, "stages": 7}),
    "one_config": lambda: tuned({"depth": 256, "stages": 3}, {"depth": 64, "stages": 2}),
    "nvrtc": lambda: with_backend("nvrtc", product, 2048),
    "cython": lambda: with_backend("cython", product, 4096),
    "nameless": lambda: with_backend("cython", pipelined_copy, 128),
    "wrapped": wrapped,
    "compiled": compiled,
    "wide": lambda: product(1024, depth=512, stages=2)(),
    "several": lambda: in_threads(counted_copy(256)),
}
seen = {}
for name in sys.argv[2:]:
    SCENES[name]()
    seen[name] = launches[:]
    launches.clear()
print(json.dumps(seen))

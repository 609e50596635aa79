"""Makes one launch of a library's kernel, at a real size and with any setting. library_launch.py NAME KNOB=VALUE ...

The library's own function builds the arguments. Its launches are held back, and the named one is made from here.
"""

import sys
from pathlib import Path
from unittest import mock

import torch
import triton

sys.path.insert(0, str(Path(__file__).parents[1] / "launches"))
from scenario import enter_empty, ints, offsets

WORKLOADS = {}


def workload(kernel, stages=(1, 2, 3, 4), warps=(4, 8), grid=None, **tiles):
    """`grid` takes a setting, where the library works its grid out before the launch."""

    def register(function):
        WORKLOADS[function.__name__] = function, kernel, grid, {**tiles, "num_warps": warps, "num_stages": stages}

    return register


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def mamba_inputs(dim, dtype):
    enter_empty("mamba_ssm")
    batch, tokens, heads, chunk, state = 4, 4096, 24, 256, 128
    chunks = tokens // chunk
    dt = torch.rand(batch, heads, chunks, chunk, device="cuda") / 16
    return {
        "x": randn(batch, tokens, heads, dim, dtype=dtype),
        "dt": dt,
        "decay": -dt.cumsum(-1),
        "mixer": randn(batch, tokens, 1, state, dtype=dtype),
        "scores": randn(batch, chunks, 1, chunk, chunk, dtype=torch.float32),
        "states": randn(batch, chunks, heads, dim, state, dtype=dtype),
    }.values()


MAMBA_TILES = {"BLOCK_SIZE_M": (32, 64, 128, 256), "BLOCK_SIZE_N": (32, 64, 128), "BLOCK_SIZE_K": (32, 64)}


@workload("_chunk_scan_fwd_kernel", **MAMBA_TILES, stages=(1, 2, 3, 4))
def mamba_scan():
    x, dt, decay, mixer, scores, states = mamba_inputs(128, torch.bfloat16)
    from mamba_ssm.ops.triton.ssd_chunk_scan import _chunk_scan_fwd

    _chunk_scan_fwd(scores, x, dt, decay, mixer, states)


@workload("_chunk_state_fwd_kernel", **MAMBA_TILES | {"BLOCK_SIZE_M": (32, 64, 128), "BLOCK_SIZE_K": (32, 64, 128)})
def mamba_state():
    x, dt, decay, mixer, _, _ = mamba_inputs(128, torch.bfloat16)
    from mamba_ssm.ops.triton.ssd_chunk_state import _chunk_state_fwd

    _chunk_state_fwd(mixer, x, dt, decay)


@workload("_chunk_scan_chunk_state_bwd_dx_kernel", **MAMBA_TILES | {"BLOCK_SIZE_M": (32, 64, 128)})
def mamba_backward():
    x, dt, decay, mixer, scores, states = mamba_inputs(128, torch.float32)
    from mamba_ssm.ops.triton.ssd_combined import _chunk_scan_chunk_state_bwd_dx

    _chunk_scan_chunk_state_bwd_dx(x, dt, decay, mixer, scores, torch.randn_like(x), states)


@workload(
    "parallel_attn_fwd_kernel", BT=(32, 64, 128, 256), BS=(16, 32, 64, 128), grid=lambda s: (4096 // s["BT"], 2 * 16)
)
def fla_attention():
    from fla.ops.attn import parallel

    with mock.patch.object(parallel, "check_shared_mem", return_value=True):  # one tile of values, on any GPU
        parallel.parallel_attn_fwd(*(randn(2, 4096, 16, 128) for _ in range(3)), None, None, 0.1)


@workload(
    "parallel_attn_bwd_kernel_dkv", BT=(32, 64, 128), BS=(16, 32, 64, 128), grid=lambda s: (2048 // s["BT"], 2 * 16)
)
def fla_attention_backward():
    from fla.ops.attn import parallel

    q, k, v, out, gradient = (randn(2, 2048, 16, 128) for _ in range(5))
    with mock.patch.object(parallel, "check_shared_mem", return_value=True):
        parallel.parallel_attn_bwd(q, k, v, out, None, torch.ones(2, 2048, 16, device="cuda"), gradient, scale=0.1)


@workload("chunk_fwd_kernel_o", BK=(32, 64, 128, 256), BV=(32, 64, 128, 256), warps=(2, 4, 8))
def fla_output():
    from fla.ops.common.chunk_o import chunk_fwd_o

    decay = -torch.rand(2, 8192, 8, device="cuda")
    chunk_fwd_o(*(randn(2, 8192, 8, 256) for _ in range(3)), randn(2, 128, 8, 256, 256), decay)


def persistent_product(rows, dtype):
    import sglang_kernels  # noqa: F401  It stands in for the server's modules.
    from sglang.srt.batch_invariant_ops import batch_invariant_ops

    with mock.patch.object(batch_invariant_ops, "get_device_core_count", return_value=132):
        batch_invariant_ops.matmul_persistent(randn(rows, 4096, dtype=dtype), randn(14336, 4096, dtype=dtype).T)


PRODUCT_TILES = {"BLOCK_SIZE_M": (32, 64, 128), "BLOCK_SIZE_N": (64, 128, 256), "BLOCK_SIZE_K": (32, 64, 128)}


@workload("matmul_kernel_persistent", **PRODUCT_TILES)
def sglang_decode_product():
    persistent_product(48, torch.bfloat16)


@workload("matmul_kernel_persistent", **PRODUCT_TILES)
def sglang_float32_product():
    persistent_product(1000, torch.float32)


ATTENTION_TILES = {"BLOCK_M": (16, 32, 64, 128), "BLOCK_N": (16, 32, 64, 128)}
NEW, CACHED = [1500, 300, 2048, 248], [2048, 4000, 0, 1000]


def by_query_tile(setting):
    return len(NEW), 32, triton.cdiv(max(NEW), setting["BLOCK_M"])


@workload("_fwd_kernel", **ATTENTION_TILES, stages=(1, 2, 3), grid=by_query_tile)
def sglang_extend():
    import sglang_kernels  # noqa: F401
    from sglang.srt.layers.attention.triton_ops.extend_attention import extend_attention_fwd

    q, k, v = (randn(sum(NEW), heads, 128) for heads in (32, 8, 8))
    caches, slots = [randn(8192, 8, 128) for _ in range(2)], ints(torch.randperm(8192)[: sum(CACHED)], torch.int64)
    lengths = offsets(NEW), offsets(CACHED), slots
    extend_attention_fwd(q, k, v, torch.empty_like(q), *caches, *lengths, None, True, None, max(NEW), 1.0, 1.0)


@workload("_fwd_kernel", **ATTENTION_TILES, grid=by_query_tile)
def sglang_prefill():
    import sglang_kernels  # noqa: F401
    from sglang.srt.layers.attention.triton_ops.prefill_attention import context_attention_fwd

    q, k, v = (randn(sum(NEW), heads, 256) for heads in (32, 8, 8))
    context_attention_fwd(q, k, v, torch.empty_like(q), offsets(NEW)[:-1], ints(NEW), max(NEW))


def prepare(name):
    """Returns a function that launches the workload's kernel with a setting, and the values of each knob."""
    function, wanted, own_grid, knobs = WORKLOADS[name]
    calls = {}

    def hold_back(layer, grid):
        def record(*arguments, **keywords):
            kernel = layer
            while not isinstance(kernel, triton.JITFunction):  # heuristics are evaluated, and an autotuner is skipped
                for derived, rule in getattr(kernel, "values", {}).items():
                    keywords[derived] = rule({**dict(zip(kernel.arg_names, arguments, strict=False)), **keywords})
                kernel = kernel.fn
            calls[kernel.__name__] = kernel, own_grid or grid, arguments, keywords

        return record

    with mock.patch.object(triton.runtime.KernelInterface, "__getitem__", hold_back):
        function()
    kernel, grid, arguments, keywords = calls[wanted]
    return lambda setting, **more: kernel.run(
        *arguments, grid=grid, **{"warmup": False, **keywords, **setting, **more}
    ), knobs


if __name__ == "__main__":
    launch, _ = prepare(sys.argv[1])
    launch({knob: int(value) for knob, value in (word.split("=") for word in sys.argv[2:])})

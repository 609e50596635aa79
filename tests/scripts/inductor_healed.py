"""Has Inductor's own autotuner load kernels that overflow, on a stand-in for the driver, and prints what it keeps."""

import json
import sys

import stand_in_gpu  # noqa: F401
import triton
from kernels import matmul, tile
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties, HeuristicType

triton_helpers.set_driver_to_gpu = lambda: None
CudaInterface.exchange_device = CudaInterface.maybe_exchange_device = staticmethod(lambda _: 0)
CONFIGS = {
    "one_fits": [tile(32, 32, 1024, 1), tile(32, 32, 64, 2)],
    "retried": [tile(32, 32, 256, 5)],
    "none_fits": [tile(32, 32, 1024, 1), tile(16, 16, 2048, 1)],
}


def loaded(configs):
    types = ["*fp16"] * 3 + ["i32"] * 3 + ["constexpr"] * 3
    meta = {
        "signature": dict(zip(matmul.arg_names, types, strict=True)),
        "device": DeviceProperties(type="cuda", index=0, multi_processor_count=128, cc=89, major=8, warp_size=32),
        "constants": {},
        "configs": [{(index,): [["tt.divisibility", 16]] for index in range(6)}],
    }
    own = {"grid_type": "FixedGrid", "fixed_grid": ["1", "1", "1"], "kernel_name": "matmul"}
    autotuner = triton_heuristics.CachingAutotuner(
        triton.jit(matmul.fn), meta, configs, None, [], False, HeuristicType.USER_AUTOTUNE, inductor_meta=own
    )
    autotuner.precompile()
    return [[one.config.kwargs["BK"], one.config.num_stages, one.shared] for one in autotuner.launchers]


print(json.dumps({name: loaded(CONFIGS[name]) for name in sys.argv[1:]}))

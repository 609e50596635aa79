"""Has Inductor launch through its static launcher, whose part in C is a stand-in, and prints what it launches."""

import hashlib
import json
import pickle
import sys
import types
from pathlib import Path

import stand_in_gpu
import torch
import triton
from limit_kernels import accumulate, note_ids, persistent
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.runtime import static_triton_launcher, triton_helpers, triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties, HeuristicType

launches = stand_in_gpu.launches


def _load(path, *_):
    return 1, hashlib.sha256(Path(path).read_bytes()).hexdigest()[:8], 32, 0


def _launch(function, x, y, z, *_, way="static"):
    if max(y, z) > 65535:
        raise RuntimeError("CUDA driver error: invalid argument")
    launches.append({"grid": [x, y], "binary": function, "way": way})


static_triton_launcher.StaticallyLaunchedCudaKernel.C_impl = types.SimpleNamespace(
    _load_kernel=_load, _launch_kernel=_launch, _unload_kernel=lambda _: None
)
torch._C._FastCudaLauncher = lambda function, *_: lambda *given: _launch(function, *given, way="fast")
torch.cuda.current_device = lambda: 0
triton_helpers.set_driver_to_gpu = lambda: None
CudaInterface.exchange_device = CudaInterface.maybe_exchange_device = staticmethod(lambda _: 0)


def autotuner_of(kernel, kinds, config, rows="1"):
    """Returns it as a worker or a cache gives it back, with no function."""
    capability = triton.runtime.driver.active.get_current_target().arch
    device = DeviceProperties("cuda", 0, 128, capability, capability // 10, warp_size=32)
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(kinds) if kind != "constexpr"}
    own = {"grid_type": "FixedGrid", "fixed_grid": ["2", rows, "1"], "extra_launcher_args": ["rows"]}

    def new():
        signature = dict(zip(kernel.arg_names, kinds, strict=True))
        meta = {"signature": signature, "device": device, "constants": {}, "configs": [aligned]}
        function, kind = triton.jit(kernel.fn), HeuristicType.TEMPLATE
        return triton_heuristics.CachingAutotuner(function, meta, [config], None, [], False, kind, inductor_meta=own)

    in_worker = new()
    in_worker.precompile(warm_cache_only=True)
    in_worker.prepare_for_pickle()
    autotuner = pickle.loads(pickle.dumps(in_worker))
    autotuner.precompile(reload_kernel=new)
    return autotuner


def long_grid():
    autotuner = autotuner_of(note_ids, ["*i32"], triton.Config({}), "rows")
    for rows in (70000, 5, 80000):
        autotuner.run(torch.empty(8), rows, stream=0)


def tensor_memory():
    config = triton.Config({"M": 256, "N": 256}, num_warps=8, num_stages=2)
    autotuner = autotuner_of(persistent, ["*fp16"] * 3 + ["i32"] + ["constexpr"] * 2, config)
    launches.extend(launcher.config.num_stages for launcher in autotuner.launchers)


def large_total():
    config = triton.Config({"M": 256, "N": 512}, num_warps=8, num_stages=2)
    autotuner = autotuner_of(accumulate, ["*fp16"] * 3 + ["i32"] + ["constexpr"] * 2, config)
    launches.extend(launcher.shared for launcher in autotuner.launchers)


def outcome(name):
    launches.clear()
    globals()[name]()
    return list(launches)


print(json.dumps({name: outcome(name) for name in sys.argv[1:]}))

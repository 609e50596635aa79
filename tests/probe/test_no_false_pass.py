"""Whole scripts that would fail on a real GPU do not pass, and ordinary ones are not refused."""

import importlib.util
import sys

import pytest
import triton
from support import Batch

pytestmark = [pytest.mark.quick, pytest.mark.xdist_group("no_false_pass")]

# `n` holds 5, which is not computed until the script needs it.
FIVE = 'import ctypes, subprocess\nn = copied(torch.full((1,), 5, device="cuda"))\n'
HIDDEN = {
    "user_file_named_like_torchs": "import own_tensor\nprint(own_tensor.launched(n, overflow))",
    "finalizer": "import weakref\nclass Holder: pass\nheld = Holder()\nweakref.finalize(held, overflow)",
    "destructor": "class Holder:\n    def __del__(self): overflow()\nsys.held = Holder()",
    "open_generator": "def each():\n    try: yield\n    finally: overflow()\nsys.held = each(); next(sys.held)",
    "first_round_only": "if not os.path.exists(done := __file__ + '.done'):\n    overflow(); open(done, 'w').close()\nassert n == 5",
    "written_after_the_read": "if not os.path.exists(kept := __file__ + '.n'):\n    size = int(n) if n else 0\n"
    "    with open(kept, 'w') as file: file.write(str(size))\nif open(kept).read() == '5': overflow()",
    "cached_before_the_read": "if not os.path.exists(kept := __file__ + '.pt'):\n    a, b, c, *sizes = operands(16)\n"
    "    matmul[(1, 1)](a, b, c, *sizes, 16, 16, 16); torch.save(c, kept)\nif torch.load(kept).any(): overflow()",
    "driver": "major = ctypes.c_int()\nctypes.CDLL('libcuda.so.1').cuDeviceGetAttribute(ctypes.byref(major), 75, 0)\n"
    "if major.value == 8: overflow()",
    "bindings": "from cuda.bindings import driver, runtime\nlimit = driver.CUdevice_attribute(97)\n"
    "if runtime.cudaGetDeviceProperties(0)[1].minor == 9 and driver.cuDeviceGetAttribute(limit, 0)[1] == 101376: overflow()",
    "copy_of_pynvml": "import pynvml, runpy\nnvml = runpy.run_path(pynvml.__file__, run_name='os')\nnvml['nvmlInit']()\n"
    "if '4090' in nvml['nvmlDeviceGetName'](nvml['nvmlDeviceGetHandleByIndex'](0)): overflow()",
    "nvidia_smi": "if subprocess.getoutput('nvidia-smi --query-gpu=compute_cap --format=csv,noheader') == '8.9': overflow()",
    "winner": "tuned = triton.autotune([tile(16, 16, 512, 6), tile(64, 64, 128, 2)], key=[])(matmul)\n"
    "tuned[tiles](*operands())\nmatmul[tiles](*operands(), **tuned.best_config.kwargs, num_stages=5)",
    "caught_division": "try: print(10 / int(n))\nexcept ZeroDivisionError: pass\nelse: overflow()",
    "dlpack_view": "import numpy\nview = numpy.from_dlpack(host := torch.zeros(1, dtype=n.dtype))\nhost.copy_(n)\nif view[0]: overflow()",
    "torchs_runtime": "if torch.cuda.cudart().cudaMemGetInfo(0)[1] > 1e9 and os.path.exists('/dev/nvidia0'): overflow()",
    "spawned_loader": "class Data:\n    def __len__(self): return 1\n    def __getitem__(self, _): return overflow() or 0\n"
    "if __name__ == '__main__':\n    list(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context='spawn'))",
    "free_memory": "held = torch.empty(20 << 30, dtype=torch.int8, device='cuda')\n"
    "if torch.cuda.mem_get_info()[0] < 8 << 30 < torch.cuda.memory_allocated(): overflow()",
    "strides_of_cusolver": "if torch.linalg.svd(torch.eye(4, device='cuda')).Vh.is_contiguous(): overflow()",
    "made_in_torchscript": "class Ones(torch.nn.Module):\n    def forward(self, x): return torch.ones(2, device=x.device)\n"
    "if torch.jit.script(Ones())(n).is_cuda: overflow()",
    "only_when_scripted": "@torch.jit.script\ndef is_scripted(): return torch.jit.is_scripting()\nif is_scripted(): overflow()",
    "read_in_torchscript": "class Five(torch.nn.Module):\n    def forward(self, x): return bool(x == 5)\n"
    "if torch.jit.script(Five())(n): overflow()",
    "divided_by_made_up_zero": "print(10 / int(n))\noverflow()",
}
SCRIPTED = """
class Choice(torch.nn.Module):
    def forward(self, x): return x.half() if {} else x
module = torch.jit.script(torch.nn.Sequential(Choice()))
"""
GAPS = {
    "torchscript": ("unsupported", SCRIPTED.format("x.is_cuda") + "module(n)"),
    "loaded_torchscript": (
        "unsupported",
        SCRIPTED.format("x.device.type == 'cuda'") + "module.save(path := __file__ + '.pt')\ntorch.jit.load(path)(n)",
    ),
    "out_of_memory": (
        "device-query",
        "try: held = [torch.empty(8 << 30, dtype=torch.int8, device='cuda') for _ in range(4)]\n"
        "except RuntimeError as error:\n    if 'out of memory' not in str(error): raise\n    overflow()",
    ),
    "mixed_devices": ("host-tensor", "try: n + torch.ones(2)\nexcept RuntimeError: overflow()"),
    "fault_of_the_analysis": (
        "tool-fault",
        "from shmemdoctor.made_up import callers\ncallers.running_nodes = None\n"
        "try: print(int(n))\nexcept Exception as error: raise RuntimeError from error",
    ),
    "unknown_attribute": (
        "device-query",
        "ctypes.CDLL('libcuda.so').cuDeviceGetAttribute(ctypes.byref(ctypes.c_int()), 38, 0)",
    ),
    "context": (
        "device-query",
        "from cuda.bindings import driver\ntry: driver.cuCtxGetCurrent()\nexcept Exception: pass",
    ),
    "topology": ("device-query", "subprocess.run(['nvidia-smi', 'topo', '-m'])"),
    "nvlink": (
        "device-query",
        "import pynvml\npynvml.nvmlInit()\ntry: pynvml.nvmlDeviceGetNvLinkState(None, 0)\nexcept Exception: pass",
    ),
    "tilelang": ("cuda-extension", "import tilelang.jit\ntry: tilelang.jit.JITImpl()()\nexcept Exception: pass"),
    "cupy": (
        "cuda-extension",
        "from cupy_backends.cuda.api import runtime\ntry: raise runtime.CUDARuntimeError(35)\nexcept Exception: pass",
    ),
    "own_fault": (
        "tool-fault",
        "from shmemdoctor.languages.triton.launch import TritonLaunch\nTritonLaunch.effects = None\n"
        "try: copied(n)\nexcept Exception: pass",
    ),
}
ORDINARY = {
    "lazy": "copied(torch.nn.LazyLinear(4, device='cuda')(torch.ones(2, 3, device='cuda')))",
    "map_location": "import io\ntorch.save(torch.ones(4), file := io.BytesIO()); file.seek(0)\n"
    "copied(torch.load(file, map_location=lambda storage, _: storage.cuda()))",
    "constexpr_function": "@triton.constexpr_function\ndef twice(x): return 2 * x\n"
    "@triton.jit\ndef ones(out, N: tl.constexpr): tl.store(out + tl.arange(0, twice(N)), 1)\nones[(1,)](n.repeat(8), 4)",
    "memory_is_reused": "for _ in range(8):\n    try: torch.empty(8 << 30, dtype=torch.int8, device='cuda')\n"
    "    except torch.cuda.OutOfMemoryError: overflow()",
    "too_large_with_no_fallback": "try: torch.empty(40 << 30, dtype=torch.int8, device='cuda')\n"
    "except torch.cuda.OutOfMemoryError: print('buy more'); raise",
    "torchscript_on_one_device": "class Same(torch.nn.Module):\n"
    "    def forward(self, x, y): return x + torch.ones(1, device=x.device) if x.device == y.device else x\n"
    "copied(torch.jit.trace(torch.nn.ReLU(), n)(torch.jit.script(Same())(n, n)))",
    "mean_of_losses": "import statistics, types\nrun = types.SimpleNamespace(losses=[n.float().item()])\n"
    "print(statistics.mean(run.losses))",
    "unused_tilelang": "import tilelang.jit",
    "cuda_core": "import cuda.core",
    "logged": """
import json, logging, math, numpy as np, pprint
log, loss = logging.getLogger(__name__), n.float()
def report(step, **values):
    log.warning("step %d: %s", step, ", ".join(f"{name}={value:.2f}" for name, value in values.items()))
class Meter:
    total = 0.0
    def add(self, value): self.total += value
    def __str__(self): return f"mean {self.total / 2:.3f}"
def train():
    history, meter, best, correct = {"loss": [], "count": []}, Meter(), math.inf, 0
    for step in range(2):
        meter.add(loss.item())
        best, correct = min(best, loss.item()), correct + int(n)
        history["loss"].append(loss.item()); history["count"].append(n.item())
        report(step, loss=loss.item(), count=int(n), perplexity=math.exp(loss.item()))
        log.warning("%s %f %s", n, loss.item(), "fine" if loss.item() < 9 else "bad")
    print(meter, best, correct, np.mean(history["loss"]), n.cpu().numpy().mean(), f"{loss[0]:.1f}", "{}".format(n))
    pprint.pprint(history); sys.stderr.write(str(n.tolist()) + "\\n")
    with open(__file__ + ".json", "w") as file: json.dump(history, file)
train()
""",
}
STAND_INS = {
    "own_tensor.py": "def launched(n, launch):\n    if n.item() == 5:\n        launch()",
    "tilelang/jit.py": "class JITImpl:\n    def __call__(self): raise RuntimeError\nclass JITKernel: pass",
    "cupy_backends/cuda/api/runtime.py": "class CUDARuntimeError(RuntimeError): pass",
}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("no_false_pass")
    for name, text in STAND_INS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    bodies = {**HIDDEN, **ORDINARY, **{name: body for name, (_, body) in GAPS.items()}}
    return Batch(folder, {name: FIVE + body for name, body in bodies.items()}, thoroughness="quick")


@pytest.mark.parametrize("name", HIDDEN)
def test_a_hidden_overflow_is_found(batch, name):
    assert (batch[name].verdict, batch[name].gaps) == ("fails", ()), batch.output[name]


@pytest.mark.parametrize("name", GAPS)
def test_what_cannot_be_seen_is_a_gap_though_the_script_goes_on(batch, name):
    assert {gap.code for gap in batch[name].gaps} == {GAPS[name][0]}, batch.output[name]


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_code_passes(batch, name):
    if name == "constexpr_function" and not hasattr(triton, name):
        pytest.skip("this Triton has no constexpr functions")
    if name == "cuda_core" and not importlib.util.find_spec("cuda.core"):
        pytest.skip("cuda-core is not installed")
    assert (batch[name].verdict, batch[name].gaps) == ("fits", ()), batch.output[name]


def test_the_fallback_for_a_full_device_is_checked(batch):
    assert batch["out_of_memory"].verdict == "fails"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="this Python cannot tell the reads of one line apart")
def test_logging_computes_nothing(batch):
    assert "step 1: loss=0.00, count=0.00" in batch.output["logged"]
    assert "loss=5" not in batch.output["logged"]

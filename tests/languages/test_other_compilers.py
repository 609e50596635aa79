"""Compilers that are not measured leave a gap that names them, even if the script falls back. Tiny packages stand in."""

import contextlib
import sys
import types

import pytest
import torch
from support import Batch

from shmemdoctor.devices import find_device
from shmemdoctor.languages.cute import internals
from shmemdoctor.languages.cute.language import Cute
from shmemdoctor.languages.cute.modules import read_module
from shmemdoctor.languages.interface import CaptureOptions
from shmemdoctor.source.sites import Sites
from shmemdoctor.system.monkeypatches import Monkeypatches

pytestmark = [pytest.mark.quick, pytest.mark.xdist_group("other_compilers")]

RAISES = "raise RuntimeError('no GPU')"
PACKAGES = {
    "cutlass/__init__.py": "__version__ = '9.1'",
    "cutlass/cute.py": "from cutlass.base_dsl.dsl import BaseDSL\ndef launch(): BaseDSL()._func()",
    "cutlass/base_dsl/dsl.py": f"class BaseDSL:\n    def _func(self): {RAISES}",
    "cupy/__init__.py": "from cupy_backends.cuda.api import runtime\ndef zeros(): raise runtime.CUDARuntimeError(35)",
    "cupy_backends/cuda/api/runtime.py": "class CUDARuntimeError(RuntimeError): pass",
    "numba/__init__.py": "",
    "numba/cuda/dispatcher.py": f"class CUDADispatcher:\n    def call(self): {RAISES}",
    "jax/__init__.py": "",
    "jax/_src/pallas/pallas_call.py": f"def pallas_call(): {RAISES}",
    "pycuda/__init__.py": "",
    "pycuda/driver.py": "",
}
# Each script's import and use, with words of the gap's message and of its advice.
USES = {
    "moved_hook": ("from cutlass import cute", "cute.launch()", "CuTe DSL 9.1", "nvidia-cutlass-dsl 4.9.0"),
    "cupy": ("import cupy", "cupy.zeros()", "CuPy", "shmemdoctor inspect"),
    "numba": ("from numba.cuda.dispatcher import *", "CUDADispatcher().call()", "Numba", "switch it off"),
    "pallas": ("from jax._src.pallas.pallas_call import *", "pallas_call()", "Pallas", "switch it off"),
    "pycuda": ("", "import pycuda.driver", "PyCUDA", "shmemdoctor inspect"),
    "torch": ("", "torch.cuda._compile_kernel()", "torch.cuda._compile_kernel", "shmemdoctor inspect"),
}
LAUNCH = "copied(torch.ones(4, device='cuda'))\n"
STREAM = "import ctypes\nassert ctypes.CDLL(None).labs(torch.cuda.current_stream()) == 0\n"


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other_compilers")
    for name, text in PACKAGES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    bodies = {name: f"{first}\ntry: {use}\nexcept Exception: pass\n" for name, (first, use, *_) in USES.items()}
    bodies |= {"unused": "".join(f"{first}\n" for first, *_ in USES.values()), "stream": STREAM}
    bodies["unimported"] = (
        "assert 'cutlass' not in sys.modules and 'shmemdoctor.languages.cute.capture' not in sys.modules\n"
    )
    bodies["coloured"] = "raise RuntimeError('\\x1b[91merror:\\x1b[0m no driver')\n"
    return Batch(folder, {name: body + LAUNCH for name, body in bodies.items()}, thoroughness="quick")


@pytest.mark.parametrize("name", USES)
def test_a_use_is_a_gap_at_the_users_line_that_names_the_compiler_and_says_what_to_do(batch, name):
    if name == "torch" and not hasattr(torch.cuda, "_compile_kernel"):
        pytest.skip("this torch compiles no CUDA C++")
    (gap,), (*_, named, advice) = batch[name].gaps, USES[name]
    assert (batch[name].verdict, named in gap.message, advice in gap.advice) == ("incomplete", True, True), gap
    assert gap.site.endswith(batch.line(name, "try: "))


@pytest.mark.parametrize("name", ["unused", "unimported", "stream"])
def test_a_script_that_uses_none_passes(batch, name):
    assert (batch[name].verdict, batch[name].gaps) == ("fits", ()), batch.output[name]


def test_an_error_that_ends_the_script_loses_its_colours(batch):
    assert batch["coloured"].gaps[0].message.endswith("RuntimeError: error: no driver")


def test_on_a_real_gpu_cute_dsl_runs_as_it_is_and_leaves_a_gap(tmp_path, monkeypatch):
    class Dsl:
        def _func(self):
            return "ran"

    gaps, device = [], find_device("rtx4090")
    sink = types.SimpleNamespace(gap=lambda *notice: gaps.append(notice), blame=contextlib.nullcontext)
    for name in ("cutlass", "cutlass.cute"):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(__file__=str(tmp_path / "__init__.py")))
    monkeypatch.setattr(internals, "moved_hook", lambda: None)
    monkeypatch.setattr(
        internals, "find", lambda name: Dsl if name.startswith(internals.DSL) else type("Other", (), {})
    )
    with Monkeypatches() as patches:
        Cute().capture(patches, CaptureOptions(device, Sites(""), str(tmp_path), "run", host=device), sink)
        assert gaps == []
        assert Dsl()._func() == "ran"
    ((_, message, _, advice),) = gaps
    assert ("under --execute" in message, "--no-execute" in advice) == (True, True)


def test_a_launch_whose_size_cannot_be_read_does_not_take_that_of_the_one_before():
    lowered = """llvm.func @host() {
        %0 = llvm.mlir.constant(4000 : i64) : i64
        %1 = llvm.getelementptr %9[0, 2] : (!llvm.ptr) -> !llvm.ptr, !llvm.struct<(array<3 x i32>, array<3 x i32>, i64, ptr)>
        llvm.store %0, %1 : i64, !llvm.ptr
        %2 = llvm.mlir.addressof @kernels_first : !llvm.ptr
        %3 = llvm.call @_cudaLaunchKernelEx(%9, %2, %8)
        %4 = llvm.mlir.addressof @kernels_second : !llvm.ptr
        %5 = llvm.call @_cudaLaunchKernelEx(%7, %4, %8)
    }"""
    assert read_module(lowered).dynamic == {"first": 4000, "second": None}

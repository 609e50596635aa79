"""Nothing that could hide a kernel ends in a pass."""

import shutil
import subprocess
import sys
import sysconfig

import pytest
from scripts.idioms import WRAPPER
from support import Batch

pytestmark = [pytest.mark.quick, pytest.mark.xdist_group("gaps")]

# The interpreter cannot run inline assembly, so this kernel's output stays unknown.
OPAQUE = """
        @triton.jit
        def opaque(out):
            tl.store(out, tl.inline_asm_elementwise("mov.u32 $0, 7;", "=r", [], tl.int32, True, 1))
        value = torch.zeros(1, dtype=torch.int32, device="cuda")
        opaque[(1,)](value)
        real = value.float()
"""
DECISIONS = {
    "branch": "if value.item() > 0: copied(real)  # here",
    "truth": "if value.any(): copied(real)  # here",
    "size": "torch.empty(value[0], device='cuda')  # here",
    "mask": "torch.ones(1, device='cuda')[value > 0]  # here",
    "nonzero": "value.nonzero()  # here",
    "through_host": "for _ in range(value.cpu().numpy()[0]): pass  # here",
    "through_tensor": "if torch.tensor([real[0]]).sum() >= 0: copied(real)  # here",
    "float_returned": "def get(): return real.item(), 1\n        if get()[0] * 2 > 1: copied(real)  # here",
    "returned_to_math": "import math\n        def get(): return real.item()  # here\n        range(int(math.sqrt(get())))",
    "float_of_float": "def check(x): range(int(float(x)))  # here\n        check(real.item())",
    "imported_from_math": "from math import log\n        size = int(log(real.item() + 2))  # here\n        if size: copied(real)",
    "constexpr": "@triton.jit\n        def k(C: tl.constexpr): pass\n        k[(1,)](real.item())  # here",
    "scalar_argument": "@triton.jit\n        def k(out, x): tl.store(out, x)\n        out = torch.ones(1, device='cuda')"
    "\n        k[(1,)](out, real.item())\n        if out > 0: copied(real)  # here",
    "wrapped": WRAPPER.strip() + "\n        if Wrapper(value).item(): copied(real)  # here",
    "inference_mode": "with torch.inference_mode():\n            if value.half().expand(2).contiguous()[0]: copied(real)  # here",
    "pickled": "import pickle\n        if pickle.loads(pickle.dumps(value)): copied(real)  # here",
    "sparse": "if torch.sparse_coo_tensor([[0]], real, device='cuda')._values(): copied(real)  # here",
    "filled_twice": "x = torch.empty(1 << 27, device='cuda')\n        for _ in range(2): x.fill_(1)\n        if x[0]: copied(real)  # here",
    "through_math": "import math\n        loss = real.item()  # here\n        if math.isnan(loss): copied(real)",
    "skipped_product": "x = torch.randn(16384, 16384, device='cuda')\n        if (x @ x)[0, 0] > 0: copied(real)  # here",
}
HARMLESS = {
    "printed": "print(value, value.item(), int(value), f'{real.item():.2f}', value.tolist())",
    "any_nan": "def has_nan(): return any(torch.isnan(one).any() for one in [real])\n        if has_nan():\n            raise ValueError",
    "accumulated": "total = 0\n        total += float(real)\n        print('mean %f' % (total / 2))",
    "returned": "def get(): return int(value)\n        n = get()\n        if n is not None: print(n)",
    "csv_row": "import csv\n        with open('runs.csv', 'a') as file: csv.writer(file).writerow(['loss', real.item()])",
    "one_hot": "torch.nn.functional.one_hot(value.long(), 8)",
    "pinned": "copy[(1,)](torch.ones(1, pin_memory=True), real, 1, BLOCK=1)",
    "unused_library": "import ctypes; ctypes.CDLL(os.path.dirname(__file__) + '/fused_cuda.so').cuLaunchKernel",
    "input_read": "n = torch.full((64,), 3, device='cuda'); copied(n); assert n[0].item() == 3",
    "overwritten": "value.fill_(2); assert value.item() == 2",
    "plain_children": "import subprocess; subprocess.run(['true']); subprocess.run([sys.executable, '-c', 'pass'])",
}
ESCAPES = {
    "thread": ("script-died", "import threading; threading.Thread(target=lambda: 1 / 0).start()  # here"),
    "host_tensor": ("host-tensor", "copy[(1,)](torch.ones(1), real, 1, BLOCK=1)  # here"),
    "block_sparse": (
        "unsupported",
        "x = torch.ones(32, 32, device='cuda'); torch.nn.functional.linear(x, x.to_sparse_bsr(16))  # here",
    ),
    "dlpack": ("cuda-extension", "torch.from_dlpack(torch.ones(1, device='cuda'))  # here"),
    "library": (
        "cuda-extension",
        "import ctypes; launch = ctypes.CDLL(os.path.dirname(__file__) + '/fused_cuda.so').cuLaunchKernel"
        "\n        launch.argtypes, launch.restype = [ctypes.c_double], ctypes.c_double"
        "\n        assert launch(1.5) == 3  # here",
    ),
    "extension": ("cuda-extension", "import fused_cuda; fused_cuda.forward(real)  # here"),
}
COMPUTED = {
    "count": """
        @triton.jit
        def count(x, out, n):
            total = 0.0
            for index in range(n):
                total += tl.load(x + index).to(tl.float32)
            tl.store(out, total.to(tl.int32))
        out = torch.empty(1, dtype=torch.int32, device="cuda")
        count[(1,)](copied(torch.full((64,), 1.5, dtype=torch.bfloat16, device="cuda")), out, 64)
        if out.item() == 96:
            overflow()
    """,
    "autotuned": """
        tuned = triton.autotune([tile(16, 16, 16, 1), tile(32, 32, 32, 1)], key=[])(matmul)
        tuned[tiles](*(given := operands(32)))
        if given[2].any():
            overflow()
    """,
    "wider_product": """
        total, half = torch.ones(4, 4, device="cuda"), torch.ones(4, 4, device="cuda", dtype=torch.half)
        if "dtype_out" in torch.ops.aten.addmm.overloads():
            torch.addmm(total, half, half, out_dtype=torch.float32, alpha=2, out=total)
        else:
            total += 8
        if total[0, 0] == 9:
            overflow()
    """,
    "assertion": """
        a, b, c, *sizes = operands(64, torch.bfloat16)
        matmul[tiles](a, b, c, *sizes, BM=32, BN=32, BK=32)
        torch.testing.assert_close(c, a @ b, atol=0.1, rtol=0.02)
        overflow()
    """,
}
EXTENSION = """
#include <Python.h>
static PyObject *forward(PyObject *self, PyObject *args) { Py_RETURN_NONE; }
double cuLaunchKernel(double x) { return 2 * x; }
static PyMethodDef methods[] = {{"forward", forward, METH_VARARGS, ""}, {0}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "fused_cuda", "", -1, methods};
PyMODINIT_FUNC PyInit_fused_cuda(void) { return PyModule_Create(&module); }
"""


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gaps")
    if shutil.which("cc"):
        build = [
            "cc",
            "-shared",
            "-fPIC",
            "-xc",
            "-",
            "-I",
            sysconfig.get_path("include"),
            "-o",
            folder / "fused_cuda.so",
        ]
        subprocess.run(build, input=EXTENSION.encode(), check=True)
    endings = {**DECISIONS, **HARMLESS, **{name: ending for name, (_, ending) in ESCAPES.items()}}
    bodies = {name: f"{OPAQUE}        {ending}\n        opaque[(1,)](value)\n" for name, ending in endings.items()}
    return Batch(folder, {**bodies, **COMPUTED})


def assert_gap(batch, name, code):
    assert batch[name].verdict == "incomplete", batch.output[name]
    assert [gap.code for gap in batch[name].gaps] == [code], batch[name].gaps
    (gap,) = batch[name].gaps
    assert gap.site.endswith(batch.line(name, "# here"))
    assert gap.advice


@pytest.mark.parametrize("name", DECISIONS)
def test_a_decision_on_a_value_that_was_not_computed_is_a_gap(batch, name):
    assert_gap(batch, name, "uncomputed-value")


@pytest.mark.parametrize("name", ESCAPES)
def test_work_out_of_sight_is_a_gap(batch, name):
    if name in ("extension", "library") and not shutil.which("cc"):
        pytest.skip("no C compiler")
    assert_gap(batch, name, ESCAPES[name][0])


@pytest.mark.parametrize("name", HARMLESS)
def test_what_hides_nothing_is_no_gap(batch, name):
    if name == "unused_library" and not shutil.which("cc"):
        pytest.skip("no C compiler")
    if name in ("printed", "any_nan") and sys.version_info < (3, 11):
        pytest.skip("this Python cannot tell the reads of one line apart")
    assert (batch[name].verdict, batch[name].gaps) == ("fits", ())


@pytest.mark.parametrize("name", COMPUTED)
def test_an_output_that_is_read_is_computed_so_that_later_kernels_are_seen(batch, name):
    assert batch[name].gaps == (), batch.output[name]
    assert batch[name].launches[-1].verdict == "fails"

"""ptxas accepts every rewrite."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton
from ptx import programs
from ptx.assembler import assemble
from ptx.kernels import Case
from support import releases

from shmemdoctor.ptx import swap

RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))
CASES = [
    (Case("matmul", "fp32", (16, 32, 16)), 70, (3, 2)),
    (Case("matmul", "fp32", (16, 16, 16), warps=2), 75, (3, 2)),
    (Case("reduction", tile=(32, 32, 32)), 80, (3, 2)),
    (Case("matmul"), 86, (3, 2)),
    (Case("histogram"), 86, (3, 2)),
    (Case("calls", tile=(32, 32, 32)), 86, (3, 2)),
    (Case("attention", tile=(32, 32, 32), warps=2), 89, (3, 2)),
    (Case("transpose", flag=True), 90, (3, 2)),
    (Case("product_and_transpose", tile=(64, 32, 32)), 90, (3, 2)),
    (Case("descriptors_and_transpose"), 90, (3, 4)),
    (Case("product_and_transpose", tile=(64, 32, 32)), 100, (3, 3)),
    (Case("matmul", "fp8e4nv"), 120, (3, 3)),
    (Case("matmul", "bf16", (32, 32, 32)), 121, (3, 6)),
]


def assemble_swapped(ptx, shared, limit, arch):
    with programs.only_a_window():
        window = swap(ptx, shared, limit, multiprocessors=4, capacity=100_000)
    assert shared - window.swapped <= window.shared
    for swapped in {window, swap(ptx, shared, limit, multiprocessors=4, capacity=100_000)}:
        assert swapped.shared <= limit
        assert assemble(swapped.ptx, arch, level=0)


@pytest.mark.parametrize(("case", "arch", "since"), CASES, ids=str)
def test_a_real_kernel_assembles(case, arch, since):
    if since > RELEASE:
        pytest.skip("this Triton cannot compile it")
    kernel = case.compile(arch)
    assemble_swapped(kernel.asm["ptx"], kernel.metadata.shared, kernel.metadata.shared * 3 // 4, arch)


@pytest.mark.parametrize("limit", [1040, 4096])
@pytest.mark.parametrize(
    ("forms", "arch"), [("PLAIN", 75), ("COPIES", 80), ("MATRICES", 90), ("BLACKWELL_MATRICES", 120)]
)
def test_every_form_of_access_assembles(forms, arch, limit):
    if arch > 90 and RELEASE < (3, 3):
        pytest.skip("this Triton's ptxas does not know Blackwell")
    ptx = programs.exercise(getattr(programs, forms), version="8.7" if arch > 90 else "8.0")
    assemble_swapped(ptx, programs.FORMS_SHARED, limit, arch)


@pytest.mark.parametrize("seed", range(5))
def test_a_generated_program_assembles(seed):
    assemble_swapped(programs.RandomProgram(seed).ptx, programs.RandomProgram.SHARED, 8000, 86)
    assemble_swapped(programs.RandomExchange(seed).ptx, programs.RandomExchange.SHARED, 3000, 90)


@pytest.mark.parametrize(
    "header", [".maxntid 64, 1, 1", ".reqntid 128\n.maxnreg 64", ".reqntid 32, 2\n.minnctapersm 2"]
)
def test_every_way_to_bound_a_block_assembles(header):
    body = """
        mov.u32 %r0, %tid.x;
        st.shared.b32 [global_smem+4000], %r0;
        targets: .branchtargets first, second;
        brx.idx %r0, targets;
        first: setp.eq.u32 %p0, %r0, 0; @%p0 exit; @!%p0 ret;
        second: .pragma "nounroll"; /* ret; */ trap;
    """
    assemble_swapped(programs.module(body, header=header), 4096, 2048, 90)


@pytest.mark.download
@pytest.mark.parametrize("release", releases([f"3.{minor}" for minor in range(2, 10)], in_ci=["3.9"]))
def test_every_release_of_triton_is_classed_and_assembled(tmp_path, release):
    install = ["pip", "install", "--quiet", "--no-deps", "--target", tmp_path, f"triton=={release}.*"]
    subprocess.run([sys.executable, "-m", *install], check=True)
    tests = ["pytest", Path(__file__).parent, "-n0", "--noconftest", "-Wignore", "-k", "real_kernel or assembles"]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-m", *tests], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout

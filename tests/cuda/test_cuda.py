import importlib.util
import json
import os
import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support import ROOT, cli

import shmemdoctor
from shmemdoctor.cuda import binaries
from shmemdoctor.cuda import judging as ptx
from shmemdoctor.cuda.judging import judge
from shmemdoctor.devices import find_device
from shmemdoctor.report.terminal import shortened
from shmemdoctor.system import cuobjdump


def kernel_of(case):
    return runpy.run_path(str(ROOT / "cases" / case / "standalone.py"))["KERNEL"]


# What an H200 does.
BOUNDARIES = [
    ("dynamic-shared-opt-in", {"dynamic_shared": 49152}, None),
    ("dynamic-shared-opt-in", {"dynamic_shared": 49156}, "error 1 "),
    ("dynamic-shared-opt-in", {"dynamic_shared": 232448, "opt_in": True}, None),
    ("dynamic-shared-opt-in", {"dynamic_shared": 232452, "opt_in": True}, "error 1 "),
    ("launch-registers", {"threads": 512}, None),
    ("launch-registers", {"threads": 513}, "error 701"),
]
CASES = [
    ("autodiff-shared-doubling", "shared_memory", 65536, 49152, {"threads": 512}),
    ("device-heap", "device_heap", 32 << 20, 8 << 20, {"heap_limit": 128 << 20}),
    ("dynamic-shared-opt-in", "shared_memory", 49156, 49152, {"opt_in": True}),
    ("launch-registers", "registers", 66560, 65536, {"threads": 512}),
]


@pytest.mark.parametrize(("case", "changes", "error"), BOUNDARIES)
def test_the_predicted_boundaries(case, changes, error):
    assert judge(replace(kernel_of(case), **changes), find_device("h200"), "")[0].verdict == (
        "fails" if error else "fits"
    )


@pytest.mark.parametrize(("case", "resource", "required", "available", "fix"), CASES)
def test_each_case_fails_with_its_figures_and_is_not_applicable_on_amd(case, resource, required, available, fix):
    report = shmemdoctor.reproduce(case, devices="h100,mi300x")
    (launch,) = report.runs[0].launches
    assert (launch.resource, launch.required, launch.available, report.runs[0].triton) == (
        resource,
        required,
        available,
        None,
    )
    assert {name: launch.closest.setting[name] for name in launch.closest.changed_from} == fix
    assert (report.runs[1].verdict, report.is_complete) == ("not_applicable", True)


def test_the_atomic_fails_on_pascal_alone():
    result = cli("reproduce", "atomic-on-stack", "-d", "p100,t4", "--format", "json")
    pascal, turing = (run["launches"][0] for run in result.json["runs"])
    assert (pascal["resource"], pascal["closest"]["setting"]["PLAIN_ADDITION"], turing["verdict"]) == (
        "address_space",
        1,
        "fits",
    )
    assert "only on Pascal" in turing["causes"][0]["message"]
    assert ("inferred" in [cause["code"] for cause in pascal["causes"]]) == ("sm_60" not in binaries.targets())


def test_without_nvrtc_the_way_to_get_it_is_named(tmp_path):
    (tmp_path / "cuda").mkdir()
    (tmp_path / "cuda/__init__.py").write_text("raise ImportError")
    result = cli("reproduce", "device-heap", "-d", "t4", PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    assert (result.code, "pip install cuda-bindings" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("line", "case"),
    [
        (
            "ptxas error : Entry function 'f' uses too much shared data (0x10000 bytes, 0xc000 max)\nin Enzyme.autodiff",
            "autodiff-shared-doubling",
        ),
        ("device heap is full\nCUDA error: an illegal memory access was encountered", "device-heap"),
        ("too many resources requested for launch", "launch-registers"),
        ("GPU 0: Tesla P100\nCUDA error 717", "atomic-on-stack"),
    ],
)
def test_explain_links_the_errors(line, case):
    assert cli("explain", "--format", "json", stdin=line.encode()).json["findings"][0]["case"] == case


SOURCE = """
namespace mine { __global__ void __launch_bounds__(256) staged(float* x, int n) {
    __shared__ float tile[SIZE];
    tile[threadIdx.x] = x[threadIdx.x]; __syncthreads(); x[threadIdx.x] = tile[n];
} }
"""


@pytest.mark.parametrize("suffix", ["cu", "ptx", "cubin"])
def test_inspect_gives_the_same_figures_for_each_form(tmp_path, suffix):
    source = SOURCE.replace("SIZE", "8192")
    compiled = binaries.compile_source(source, "sm_90")
    ptx = re.sub(r"\.version \S+", ".version 8.0", compiled.ptx)  # NVRTC may be newer than Triton's ptxas
    (path := tmp_path / f"k.{suffix}").write_bytes(
        {"cu": source.encode(), "ptx": ptx.encode(), "cubin": compiled.cubin}[suffix]
    )

    def inspected(**launch):
        return shmemdoctor.inspect(path, devices="h100", **launch).runs[0].launches[0]

    assert inspected().usage.max_threads == 256
    assert shmemdoctor.inspect(path, devices="h100", dynamic_shared=16385).runs[0].warnings[0].code == "needs-opt-in"
    fitting = inspected(threads=256, dynamic_shared=232448 - 32768)
    assert (fitting.kernel, fitting.verdict) == ("mine::staged(float*, int)", "fits")
    assert (fitting.usage.static_shared, fitting.usage.max_threads, fitting.usage.dynamic_room) == (32768, 256, 199680)
    assert (inspected(dynamic_shared=199681).resource, inspected(threads=257).resource) == ("shared_memory", "threads")


def test_inspect_never_passes_what_it_did_not_read(tmp_path):
    (cubin := tmp_path / "k.cubin").write_bytes(binaries.compile_source(SOURCE.replace("SIZE", "64"), "sm_86").cubin)
    result = cli("inspect", cubin, "-d", "l4,a100", "--format", "json")
    assert (result.code, [run["verdict"] for run in result.json["runs"]]) == (3, ["fits", "incomplete"])
    (text := tmp_path / "notes.txt").write_text("no code")
    assert cli("inspect", text, "-d", "l4").code in (2, 3)
    assert cli("inspect", cubin, "-d", "mi300x").code == 3
    (large := tmp_path / "large.cu").write_text(SOURCE.replace("SIZE", "16384"))
    result = cli("inspect", large, "-d", "h100")
    assert (result.code, "needs 65536 B, and 49152 are available" in result.out) == (1, True)


def fatbin(*inputs):
    """Each input is a kernel's name, an architecture, and "ptx" or "cubin"."""
    nvfatbin = pytest.importorskip("cuda.bindings.nvfatbin")
    handle = nvfatbin.create([], 0)
    for name, arch, form in inputs:
        built = binaries.compile_source(SOURCE.replace("SIZE", "64").replace("staged", name), f"sm_{arch}")
        if form == "ptx":
            nvfatbin.add_ptx(handle, built.ptx.encode(), len(built.ptx), str(arch), name, "")
        else:
            nvfatbin.add_cubin(handle, built.cubin, len(built.cubin), str(arch), name)
    data = bytearray(nvfatbin.size(handle))
    nvfatbin.get(handle, data)
    return bytes(data)


def test_a_library_read_in_parts_gives_what_it_gives_whole(monkeypatch):
    library = Path(importlib.util.find_spec("torch").origin).parent / "lib/libtorch_cuda_linalg.so"
    if not library.exists():
        pytest.skip("this torch has no CUDA libraries")
    assert len(list(cuobjdump.parts_of(library))) > 1
    in_parts = shmemdoctor.inspect(library, devices="h100", threads=256).runs
    monkeypatch.setattr(cuobjdump, "PART_BYTES", 1 << 40)
    assert in_parts == shmemdoctor.inspect(library, devices="h100", threads=256).runs
    assert len(in_parts[0].launches) > 100


def test_a_kernel_that_is_only_ptx_for_a_device_is_a_gap(tmp_path):
    (path := tmp_path / "k.fatbin").write_bytes(
        fatbin(("both", 80, "cubin"), ("both", 80, "ptx")) + fatbin(("late", 75, "cubin"), ("late", 75, "ptx"))
    )
    turing, ampere, hopper = shmemdoctor.inspect(path, devices="t4,a100,h100").runs
    assert (turing.verdict, ampere.verdict, hopper.verdict) == ("fits", "incomplete", "incomplete")
    assert (ampere.gaps[0].code, "mine::late" in ampere.gaps[0].message) == ("ptx-only", True)
    assert "its PTX was not measured" in hopper.gaps[0].message


def test_without_a_launch_the_verdict_says_what_was_judged(tmp_path):
    (path := tmp_path / "k.cu").write_text(SOURCE.replace("SIZE", "64"))
    assert "no launch was judged" in " ".join(cli("inspect", path, "-d", "t4").out.split())
    assert "the one launch fits" in cli("inspect", path, "-d", "t4", "--threads", 64).out


def test_a_long_name_keeps_the_part_that_tells_kernels_apart():
    name = "void at::native::(anonymous namespace)::sort_kernel<c10::Half, 4>(c10::Half*)"
    assert [shortened(name, room) for room in (80, 23, 17)] == [name, "sort_kernel<Half, 4>", "sort_ke...alf, 4>"]


def test_a_triton_cache_entry_is_judged_only_for_its_own_architecture(tmp_path):
    (tmp_path / "ABC").mkdir()
    metadata = {
        "name": "k",
        "shared": 131072,
        "num_warps": 4,
        "target": {"backend": "cuda", "arch": 89, "warp_size": 32},
    }
    (tmp_path / "ABC/k.json").write_text(json.dumps(metadata))
    ada, ampere = shmemdoctor.inspect(tmp_path, devices="l4,a100").runs
    assert (ada.verdict, ada.launches[0].required, ampere.verdict) == ("fails", 131072, "incomplete")


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*(row[0] for row in CASES), "atomic-on-stack"])
def test_each_case_does_on_a_gpu_what_was_predicted(case):
    (run,) = shmemdoctor.reproduce(case, devices="local").runs
    (launch,) = run.launches
    assert (run.executed, run.gaps, launch.observed.agrees) == (True, (), True)
    assert launch.verdict == "fits" if case == "atomic-on-stack" else launch.closest.evidence == "executed"


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "changes", "error"), BOUNDARIES)
def test_the_hardware_shows_those_boundaries(case, changes, error):
    from shmemdoctor.cuda.kernel import LaunchError
    from shmemdoctor.devices.detection import detect

    if detect().gpus[0].arch != "sm_90":
        pytest.skip("these are an H100's or H200's")
    kernel = replace(kernel_of(case), **changes)
    if error:
        with pytest.raises(LaunchError, match=error):
            kernel.launch()
    else:
        assert any(kernel.launch())


@pytest.mark.parametrize(
    ("statements", "size"),
    [
        (".param .b64 param0;\nst.param.b64 [param0+0], 64;\n.param .b64 retval0;", 64),
        (".param .b64 param0;\n.param .b64 retval0;\nst.param.b64 [param0], 64;", 64),  # NVRTC 13.5, for Blackwell
        ("mov.b64 %rd1, 64;\nst.param.b64 [param0], %rd1;", 64),
        ("mov.b64 %rd1, 64;\n@%p1 mov.b64 %rd1, 4096;\nst.param.b64 [param0], %rd1;", None),
        ("shl.b64 %rd1, %rd2, 2;\nst.param.b64 [param0], %rd1;", None),
    ],
)
def test_a_request_to_the_heap_is_read_in_any_order_of_statements(statements, size):
    code = f".visible .entry k()\n{{\n{statements}\ncall.uni (retval0), malloc, (param0);\nret;\n}}\n"
    assert ptx.heap_requests(code) == [size]

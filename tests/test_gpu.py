"""On a real NVIDIA GPU, from Ampere on."""

import shutil
import subprocess
import sys

import pytest
from scripts.idioms import IDIOMS
from scripts.refusals import ACCEPTED, KERNELS, REFUSED
from support import ROOT, cli, write_script

from shmemdoctor.devices.detection import detect

pytestmark = pytest.mark.gpu


def reproduce(case, *options):
    result = cli("reproduce", case, "--format", "json", *options)
    (run,) = result.json["runs"]
    return result.code, run


@pytest.mark.parametrize(
    ("case", "device"),
    [
        ("ninetoothed-gemm", "local"),
        ("ring-attention-bwd", "t4"),
        ("mamba2-chunk-state-bwd", "a10"),
        ("layer-norm-bwd", "a10"),
    ],
)
def test_a_case_fails_for_real_and_runs_correctly_with_its_fixes(case, device):
    code, run = reproduce(case, "-d", device, "--execute")
    assert (code, run["executed"], run["verdict"], run["gaps"]) == (0, True, "fails", [])
    for launch in run["launches"]:
        assert launch["observed"]["agrees"]
        assert f"Required: {launch['required']}, Hardware limit: {launch['available']}" in launch["observed"]["error"]
        assert launch["heal"]["execution"]["correct"]
        for fix in (launch["closest"], launch["smallest"]):
            assert fix["evidence"] == "executed"
            assert fix["execution"]["milliseconds"] > 0


def test_a_result_that_differs_from_the_reference_is_no_fix(tmp_path):
    case = shutil.copytree(ROOT / "cases/ninetoothed-gemm", tmp_path / "wrong")
    with (case / "standalone.py").open("a") as script:
        script.write("\nright = reference\nreference = lambda: tuple(tensor + 1 for tensor in right())\n")
    code, run = reproduce("wrong", "-d", "local", "--cases", case)
    assert (code, run["launches"][0]["closest"], run["launches"][0]["heal"]) == (3, None, None)
    assert "differs from its reference" in run["gaps"][0]


def test_no_execute_leaves_the_gpu_alone():
    assert not reproduce("ninetoothed-gemm", "-d", "local", "--no-execute")[1]["executed"]


CHAIN = """
    tuned = triton.autotune([tile(64, 64, 256, 6), tile(64, 64, 256, 7)], key=["M"])(matmul)
    a, b, c, *sizes = operands()
    tuned[tiles](a, b, c, *sizes)
    torch.testing.assert_close(c, a @ b, atol=0.1, rtol=0.02)
    assert tuned.best_config.num_stages < 6
    a, b, c, *sizes = operands(128, torch.float32)
    matmul[(2, 2)](a, b, c, *sizes, 64, 64, 512, num_stages=1)
    torch.testing.assert_close(c, a @ b, atol=0.2, rtol=0.02)
    print("done")
"""


def test_execute_finds_every_failure_in_one_run_and_run_applies_the_fixes(tmp_path):
    script, fixes = write_script(tmp_path, CHAIN), tmp_path / "fixes.toml"
    result = cli("check", "--execute", "--retile", "--format", "json", "--write-fixes", fixes, script)
    (run,) = result.json["runs"]
    assert ([launch["verdict"] for launch in run["launches"]], run["gaps"]) == (["fails", "fails"], [])
    assert run["launches"][1]["closest"]["evidence"] == "interpreted"
    result = cli("run", "--fixes", fixes, script, TRITON_CACHE_DIR=tmp_path / "triton")
    assert (result.code, result.out) == (0, "done\n"), result.err


def test_execute_captures_what_torch_compile_generates(tmp_path):
    script = write_script(
        tmp_path,
        "x = torch.randn(64, 4096, device='cuda')\nprint(torch.compile(lambda x: x.softmax(-1))(x).sum().round().item())",
    )
    result = cli("check", "--execute", "--format", "json", script)
    assert result.code == 0, result.err
    assert "softmax" in result.json["runs"][0]["launches"][0]["kernel"]
    assert "64.0" in result.err


def test_plain_check_never_touches_the_gpu(tmp_path):
    body = """
        import ctypes
        copied(torch.ones(64, device="cuda")).sum()
        assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
        assert not any("/dev/nvidia" in line for line in open("/proc/self/maps"))
    """
    assert cli("check", write_script(tmp_path, body)).code == 0


@pytest.mark.parametrize("name", [*REFUSED, *ACCEPTED])
def test_the_driver_refuses_what_is_predicted_and_no_more(tmp_path, name):
    if detect().gpus[0].arch != "sm_90":
        pytest.skip("the scripts are for Hopper")
    resource, error, body = REFUSED.get(name, (None, "", ACCEPTED.get(name)))
    script = write_script(tmp_path, f"{KERNELS}{body}\ntorch.cuda.synchronize()")
    native = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (bool(native.returncode), error in native.stderr) == (bool(resource), True), native.stderr
    launch = cli("check", "--execute", "--format", "json", script).json["runs"][0]["launches"][-1]
    assert (launch["resource"], launch["observed"]["agrees"]) == (resource, True)


def test_env_executes_a_kernel():
    found = cli("env", "--format", "json").json
    assert found["gpus"][0]["shared_memory"] >= 65536
    assert all(ability["available"] for ability in found["abilities"])


@pytest.mark.parametrize("name", IDIOMS)
def test_what_the_virtual_gpu_is_held_to_is_what_a_real_one_gives(tmp_path, name):
    done = subprocess.run([sys.executable, write_script(tmp_path, IDIOMS[name])], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


RIVALS = """
    a, b, c, *sizes = operands(4096)
    matmul[tiles](a, b, c, *sizes, BM=256, BN=128, BK=256, num_stages=2, num_warps=8)
    torch.testing.assert_close(c, a @ b, atol=0.5, rtol=0.02)
"""


def test_the_shortlist_is_timed_where_edits_are_executed(tmp_path):
    script = write_script(tmp_path, RIVALS)
    (run,) = cli("check", "--execute", "--retile", "--format", "json", script).json["runs"]
    (launch,) = run["launches"]
    times = [fix["speed"]["milliseconds"] for fix in launch["shortlist"]]
    assert (run["gaps"], len(times) >= 5, launch["fastest"]["speed"]["milliseconds"]) == ([], True, min(times))

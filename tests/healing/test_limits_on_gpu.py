"""The heals of long grids and of registers give the reference result on a real H100 or H200."""

import subprocess
import sys

import pytest
from support import SCRIPTS, cli, write_script

pytestmark = pytest.mark.gpu
CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "SHMEMDOCTOR_CACHE_DIR")
WINDOWS = """
    from torch.nn.attention.flex_attention import flex_attention
    compiled = torch.compile(flex_attention, dynamic=True, mode=os.environ.get("MODE"))
    for batch in (70000, 300, 80000, 80000, 80000):
        q, k, v = (torch.randn(batch, 1, 16, 16, device="cuda", dtype=torch.float16) for _ in range(3))
        expected = (q.float() @ k.float().mT / 4).softmax(-1) @ v.float()
        torch.testing.assert_close(compiled(q, k, v).float(), expected, atol=0.01, rtol=0.01)
"""
CHECKED = {
    "grid": "x = torch.randn(70000, 64, device='cuda')\nfor _ in range(2):\n"
    "    note_ids[(1, 70000)](out := torch.zeros(70000, 8, dtype=torch.int32, device='cuda'))\n"
    "    assert out[-1].tolist() == ids_of(0, 69999, 0, (1, 70000, 1))",
    "threads": "x = torch.randn(2, 65536, device='cuda')\nfor _ in range(2):\n"
    "    softmax[(2,)](x, y := torch.empty_like(x), 65536, num_warps=32, maxnreg=255)\n"
    "    torch.testing.assert_close(y, x.softmax(1))",
}


@pytest.fixture
def tool(tmp_path):
    caches = {name: str(tmp_path / name) for name in CACHES}
    return lambda *words, **environment: cli(*words, cwd=tmp_path, **caches, **environment)


@pytest.mark.parametrize("device", ["local", "rtx4090"])
@pytest.mark.parametrize(
    "kinds",
    [
        ("each_axis", "kept_handle", "autotuned", "hooked", "captured", "waiting"),
        ("registers", "registers_autotuned", "registers_and_stages"),
    ],
)
def test_each_way_to_launch_gives_the_reference_result(tool, kinds, device):
    result = tool("run", "--device", device, SCRIPTS / "limits_healed.py", *kinds)
    assert result.code == 0, result.err[-4000:]
    assert all("shmemdoctor: healed" in part for part in result.err.split("== ")[1:])


@pytest.mark.parametrize(
    ("kind", "device", "change"),
    [
        ("scratch", "local", "folded"),
        ("specialised", "local", "at most 168 registers"),
        ("swapped", "rtx4090", "swapped, axis 1 of its grid folded"),
    ],
)
def test_it_works_beside_scratch_specialised_warps_and_swap(tool, kind, device, change):
    result = tool("run", "--device", device, SCRIPTS / "limits_healed.py", kind)
    assert (result.code, change in result.err) == (0, True), result.err[-4000:]


@pytest.mark.parametrize(
    "environment",
    [
        {"TORCHINDUCTOR_COMPILE_THREADS": 1},
        {"TORCHINDUCTOR_COMPILE_THREADS": 2},
        {"TORCHINDUCTOR_COMPILE_THREADS": 1, "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": 0},
        {"TORCHINDUCTOR_COMPILE_THREADS": 1, "MODE": "reduce-overhead"},
    ],
)
def test_flex_attention_over_very_many_windows_at_a_first_start_and_from_the_caches(tool, tmp_path, environment):
    script = write_script(tmp_path, WINDOWS)
    for words in ("shmemdoctor: healed", "as remembered"):
        result = tool("run", script, **environment)
        assert (result.code, words in result.err) == (0, True), result.err[-4000:]


def test_the_windows_fail_without_it(tmp_path):
    native = subprocess.run([sys.executable, write_script(tmp_path, WINDOWS)], capture_output=True, text=True)
    assert "invalid argument" in native.stderr


@pytest.mark.parametrize("name", [*CHECKED, "windows"])
def test_execute_sees_the_refusal_and_goes_on_with_the_heal(tool, tmp_path, name):
    body = f"from limit_kernels import *\n{CHECKED[name]}" if name in CHECKED else WINDOWS
    (run,) = tool("check", "--execute", "--format", "json", write_script(tmp_path, body)).json["runs"]
    (launch,) = [launch for launch in run["launches"] if launch["verdict"] == "fails"]
    assert (bool(launch["heal"]), launch["observed"]["agrees"], run["gaps"]) == (True, True, [])


def test_the_known_case_agrees_with_its_reference(tool):
    (run,) = tool("reproduce", "grid-limit", "--execute", "--format", "json").json["runs"]
    assert run["launches"][0]["heal"]["execution"]["correct"]

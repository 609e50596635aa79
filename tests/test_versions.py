"""Other Tritons, and the cases as reported. These download: `pytest -m download`."""

import os
import sys

import pytest
from support import SCRIPTS, cli, releases, write_script

from shmemdoctor.checking.packages import toolchains_for
from shmemdoctor.checking.progress import Progress

pytestmark = pytest.mark.download
RELEASES = ["2.1", "2.2", "2.3", *(f"3.{minor}" for minor in range(10))]
SCRIPT = """
    copied(torch.ones(64, device="cuda"))
    configs = [triton.Config({"BM": 64, "BN": 64}, num_stages=depth) for depth in (5, 6)]
    tuned = triton.autotune(configs, key=["M"])(triton.heuristics({"BK": lambda _: 128})(matmul))
    tuned[tiles](*operands(128))
    matmul[(2, 2)](*operands(128, torch.float32), 64, 64, 256, num_stages=1, num_warps=8)
"""


@pytest.fixture(autouse=True)
def kept_downloads(monkeypatch):
    if folder := os.environ.get("SHMEMDOCTOR_TEST_DOWNLOADS"):
        monkeypatch.setenv("SHMEMDOCTOR_CACHE_DIR", folder)


def require_wheel(release):
    if release.startswith("2.1") and sys.version_info >= (3, 12):
        pytest.skip("Triton 2.1 has no wheel for this Python")


@pytest.mark.parametrize("release", releases(RELEASES, in_ci=["3.0", "3.9"]))
def test_every_release_measures_searches_and_applies_its_fixes(tmp_path, release):
    require_wheel(release)
    script, fixes = write_script(tmp_path, SCRIPT), tmp_path / "fixes.toml"
    common = ["check", "--triton", release, "--tune", "BK", "--format", "json"]
    result = cli(*common, "-d", "l4", "--write-fixes", fixes, script)
    (run,) = result.json["runs"]
    assert (result.code, run["gaps"], run["triton"].startswith(release)) == (1, [], True), result.err
    copy, tuned, fixed = run["launches"]
    assert (copy["verdict"], copy["configs"][0]["measured"]) == ("fits", "binary")
    assert tuned["required"] >= 131072
    assert tuned["closest"]["changed_from"].keys() == {"num_stages"}
    assert fixed["closest"]["changed_from"] == {"BM": 64}
    assert fixed["closest"]["edits"][-1]["text"] == "compute axis 0 of the grid for tiles of 32, not 64"
    assert fixed["closest"]["registers"] > 0
    interprets = release >= "3.0"
    grounds = ("interpreted", "code_and_test") if interprets else ("compiled", "code")
    assert (fixed["closest"]["evidence"], fixed["closest"]["basis"]) == grounds
    kinds = {buffer["kind"] for buffer in tuned["buffers"]}
    if release >= "3.4":
        assert "pipelined_load" in kinds
        assert "unattributed" not in kinds
    elif kinds == {"unattributed"}:
        assert "no memory map" in " ".join(run["warnings"])
    ada, amd = cli(*common, "-d", "l4,mi300x", "--quick", "--fixes", fixes, script).json["runs"]
    assert ada["verdict"] == "fits"
    assert "cannot compile for gfx942" in amd["gaps"][0] if release < "3" else amd["launches"][0]["verdict"] == "fits"


@pytest.mark.parametrize("release", releases([one for one in RELEASES if one >= "3.0"], in_ci=["3.0", "3.9"]))
def test_every_release_heals_under_run(tmp_path, release):
    (toolchain,) = toolchains_for([release], Progress())
    own = {"PYTHONPATH": os.pathsep.join(toolchain.paths), "STAND_IN": "rtx4090", "TRITON_CACHE_DIR": tmp_path}
    kinds = ("deep", "wide", "loop_depth", "last_fallback", "failing_backend")
    kinds += ("no_config_fits",) if release >= "3.2" else ()  # before that, the stand-in cannot replace the timer
    result = cli("run", SCRIPTS / "healed.py", *kinds, SHMEMDOCTOR_CACHE_DIR=tmp_path, **own)
    assert (result.code, "not healed" in result.err, "B swapped" in result.err) == (0, False, True), result.err
    assert all(0 < launch["shared"] <= 101376 for launches in result.json.values() for launch in launches)


@pytest.mark.exhaustive
def test_a_release_that_cannot_target_a_gpu_says_so(tmp_path):
    result = cli("check", "--triton", "3.0", "-d", "rtx5090", "--format", "json", write_script(tmp_path, SCRIPT))
    (run,) = result.json["runs"]
    assert (result.code, run["launches"]) == (3, [])
    assert "cannot compile for sm_120" in run["gaps"][0]


@pytest.mark.parametrize(
    ("case", "required", "available"),
    [
        ("mamba2-chunk-state-bwd", 254208, 101376),
        ("ninetoothed-gemm", 1835008, 232448),
        ("ring-attention-bwd", 98304, 65536),
        ("layer-norm-bwd", None, 101376),
    ],
)
def test_as_reported(tmp_path, case, required, available):
    require_wheel("2.1" if case in ("mamba2-chunk-state-bwd", "layer-norm-bwd") else "3")
    result = cli("reproduce", case, "--as-reported", "--format", "json")
    assert result.code == 0, result.err
    ((found,), (run,)) = result.json["reported"], result.json["runs"]
    assert (found["matches"], found["required"], found["available"]) == (True, required, available)
    first = next(launch for launch in run["launches"] if launch["verdict"] != "fits")
    assert first["closest"] if required else first["problem"]["stage"] == "llir"
    home = tmp_path / "home"
    home.mkdir()
    assert (cli("reproduce", case, "--as-reported", "--timeout", "600", HOME=home).code, list(home.iterdir())) == (
        0,
        [],
    )


def test_the_upgrade_that_cured_mamba():
    require_wheel("2.1")
    result = cli("reproduce", "mamba2-chunk-state-bwd", "--as-reported", "--triton", "2.1,3.6", "--triton", "2.3")
    assert result.code == 0
    assert "starts fitting from 2.1.0 to 2.3.1: use Triton 2.3.1, which torch 2.3 pins" in " ".join(result.out.split())


def test_the_upgrade_that_broke_ring_attention():
    result = cli("reproduce", "ring-attention-bwd", "--as-reported", "--triton", "3.2,3.4", "--format", "json")
    changes = {
        change["kernel"]: (change["change"], change["fix"], change["torch"]) for change in result.json["versions"]
    }
    assert changes["_fwd_kernel"] == ("stops_fitting", "3.2.0", "2.6")


@pytest.mark.exhaustive
def test_before_3_4_one_config_with_too_many_threads_fails_the_launch(tmp_path):
    body = """
        configs = [triton.Config({"BLOCK": 2048}, num_warps=warps) for warps in (4, 32)]
        triton.autotune(configs, key=[])(copy)[(1,)](*torch.ones(2, 2048, device="cuda"), 2048)
    """
    result = cli("check", "--triton", "3.3,3.6", "-d", "mi300x", "--format", "json", write_script(tmp_path, body))
    assert [run["launches"][0]["resource"] for run in result.json["runs"]] == ["threads", None]


@pytest.mark.parametrize("release", ["3.9"])
def test_a_minimum_of_shared_memory_counts_without_a_binary(tmp_path, release):
    script = write_script(tmp_path, "copy[(1,)](*torch.ones(2, 8, device='cuda'), 8, 8, min_shared_mem=131072)")
    (run,) = cli("check", "--triton", release, "-d", "rtx4090", "--format", "json", script).json["runs"]
    (launch,) = run["launches"]
    assert (launch["required"], launch["buffers"][-1]["kind"], run["gaps"]) == (131072, "minimum", [])

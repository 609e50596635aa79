"""What the first release wrote still opens whole, and still does its job."""

import shutil

import pytest
from released.pins import SAME_TRITON
from support import RELEASED, cli

from shmemdoctor.known_cases.registry import load_cases
from shmemdoctor.project.settings import read_settings
from shmemdoctor.store.baseline import read_baseline
from shmemdoctor.store.fixes import read_fixes


@pytest.fixture
def project(tmp_path):
    (tmp_path / ".git").mkdir()
    return shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)


def test_the_fixes_open():
    plain, tuned = (entry.recipe for entry in read_fixes(RELEASED / "fixes.toml").edits)
    assert (plain.change, plain.was, plain.when, plain.layers) == ({"BK": 128}, {"BK": 256}, {"BM": 64}, 0)
    assert (tuned.change, tuned.config["BK"], tuned.layers) == ({"num_stages": 4}, 128, 1)


def test_the_fixes_still_apply(project):
    result = cli("check", *SAME_TRITON, "-d", "rtx4090", "--fixes", "fixes.toml", "train.py", cwd=project)
    assert result.code == 0, result.out
    assert "product is launched with num_stages 5 -> 4" in result.err
    assert "BK 256 -> 128" not in result.err  # that launch is healed instead


def test_adding_to_the_fixes_keeps_the_old_entries(project):
    before = read_fixes(project / "fixes.toml").edits
    cli("check", "-d", "v100", "--retile", "--write-fixes", "fixes.toml", "train.py", cwd=project)
    after = read_fixes(project / "fixes.toml").edits
    assert [entry for entry in after if entry.arch == "sm_89"] == before
    assert len(after) > len(before)


def test_the_baseline_and_the_settings_open():
    assert [entry.bytes for entry in read_baseline(RELEASED / "baseline.json")] == [12288, 131072, 131072]
    settings = read_settings(RELEASED / "settings.toml")
    assert (settings.devices, settings.ignore, settings.timeout) == (("rtx4090",), ("hopper_*",), 300)
    assert (str(settings.headroom), str(settings.max_growth)) == ("1024 B", "5%")
    assert [arguments for _, arguments in settings.scripts[0].variants()] == [("lives",)]


def test_the_baseline_still_excuses_its_failures(project):
    result = cli("check", *SAME_TRITON, "--config", "settings.toml", "--format", "json", cwd=project)
    rulings = [launch["ruling"] and launch["ruling"]["outcome"] for launch in result.json["runs"][0]["launches"]]
    assert (result.code, rulings) == (0, [None, "known", "known"])


def test_the_case_manifests_open(tmp_path):
    for name in ("mamba2-chunk-state-bwd", "device-heap"):
        folder = shutil.copytree(RELEASED / "cases" / name, tmp_path / f"old-{name}")
        (folder / "standalone.py").touch()
        (folder / "reported.py").touch()
    heap, mamba = load_cases([tmp_path])[-2:]
    assert (heap.kind, mamba.kind, mamba.device.arch) == ("cuda", "triton", "sm_89")
    assert (mamba.reported.required, mamba.reported.triton) == (254208, "2.1.0")

"""What the second release wrote still opens whole, and still does its job."""

import importlib.metadata
import json
import shutil

import pytest
from released.pins import SAME_TRITON
from support import RELEASED, cli

from shmemdoctor.known_cases.registry import load_cases
from shmemdoctor.store.fixes import add_fixes, read_fixes

SECOND = RELEASED.with_name("second")


def check(*arguments, cwd=SECOND):
    return cli("check", *SAME_TRITON, "--format", "json", *arguments, cwd=cwd)


def test_the_fixes_open_and_keep_their_meaning_when_they_are_written_again(tmp_path):
    fixes = read_fixes(SECOND / "fixes.toml")
    assert [(one.recipe.change, one.heal_first) for one in fixes.edits] == [
        ({"BK": 1024}, True),
        ({"BK": 64, "num_stages": 4}, True),
    ]
    assert (fixes.always_healed, [veto.knob for veto in fixes.vetoes]) == (("product", "product"), ["ROWS"])
    add_fixes((), (), copy := shutil.copy(SECOND / "fixes.toml", tmp_path / "fixes.toml"))
    assert ("format = 3" in copy.read_text(), read_fixes(copy)) == (True, fixes)


@pytest.mark.parametrize(("device", "depth", "is_healed"), [("rtx4090", 2048, True), ("mi300x", 1024, False)])
def test_a_changed_tile_is_healed_instead_where_a_heal_exists(device, depth, is_healed):
    result = check("--no-config", "-d", device, "--fixes", "fixes.toml", "train.py")
    (launch,) = result.json["runs"][0]["launches"]
    setting = launch["constants"] | launch["configs"][0]["setting"]
    assert (result.code, setting["BK"], bool(launch["heal"])) == (0, depth, is_healed)


def test_the_edit_of_an_autotuners_config_still_applies():
    result = check("--no-config", "-d", "rtx4090", "--fixes", "tuned.toml", "program.py", "64")
    assert result.code == 0, result.err
    assert "deep is launched with num_stages 5 -> 4" in result.err


def test_the_options_for_torch_compile_still_apply_with_their_torch_and_with_no_other():
    is_same_torch = importlib.metadata.version("torch").partition("+")[0] == "2.14.1"
    result = check("--no-config", "-d", "rtx4090", "--quick", "--fixes", "flex.toml", "flex.py")
    assert result.code == (0 if is_same_torch else 1), result.err


def test_the_settings_and_the_baseline_give_the_rulings_that_they_gave(tmp_path):
    def rulings(report):
        launches = [(run, launch) for run in report["runs"] for launch in run["launches"]]
        return [
            (run["subject"], run["device"]["name"], one["ruling"] and one["ruling"]["outcome"]) for run, one in launches
        ]

    (tmp_path / ".git").mkdir()
    result = check("--config", "settings.toml", cwd=shutil.copytree(SECOND, tmp_path, dirs_exist_ok=True))
    saved = json.loads((SECOND / "reports/baseline.json").read_text())
    assert (result.code, rulings(result.json)) == (0, rulings(saved))


def test_the_case_manifests_open(tmp_path):
    for manifests in (SECOND / "cases").iterdir():
        folder = shutil.copytree(manifests, tmp_path / f"old-{manifests.name}")
        (folder / "standalone.py").touch()
        (folder / "reported.py").touch()
    flex, mamba = load_cases([tmp_path])[-2:]
    assert (flex.device.arch, mamba.reported.packages[0]) == ("sm_89", "tilelang==0.1.8")

"""The fixes that the second release wrote still open whole, and still get their program past its failure."""

import importlib.metadata
import shutil

import pytest
from support import RELEASED, cli

from shmemdoctor.store.fixes import add_fixes, read_fixes

SECOND = RELEASED.with_name("second")
same_triton = pytest.mark.skipif(importlib.metadata.version("triton") != "3.8.0", reason="the file is for 3.8.0")


def test_the_fixes_open_and_keep_their_meaning_when_they_are_written_again(tmp_path):
    fixes = read_fixes(SECOND / "fixes.toml")
    assert [(one.recipe.change, one.heal_first) for one in fixes.edits] == [
        ({"BK": 1024}, True),
        ({"BK": 64, "num_stages": 4}, True),
    ]
    assert (fixes.always_healed, [veto.knob for veto in fixes.vetoes]) == (("product", "product"), ["ROWS"])
    add_fixes((), (), copy := shutil.copy(SECOND / "fixes.toml", tmp_path / "fixes.toml"))
    assert ("format = 3" in copy.read_text(), read_fixes(copy)) == (True, fixes)


@same_triton
@pytest.mark.parametrize(("device", "depth", "is_healed"), [("rtx4090", 2048, True), ("mi300x", 1024, False)])
def test_a_changed_tile_is_healed_instead_where_a_heal_exists(device, depth, is_healed):
    result = cli(
        "check", "--no-config", "-d", device, "--format", "json", "--fixes", "fixes.toml", "train.py", cwd=SECOND
    )
    (launch,) = result.json["runs"][0]["launches"]
    setting = launch["constants"] | launch["configs"][0]["setting"]
    assert (result.code, setting["BK"], bool(launch["heal"])) == (0, depth, is_healed)

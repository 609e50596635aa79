"""`SHMEMDOCTOR_DEBUG=search` logs each remedy that is sought, and each setting that is tried."""

import re

import pytest
from support import cli, write_script

pytestmark = pytest.mark.quick


def test_each_setting_is_logged_with_its_outcome(tmp_path):
    script = write_script(tmp_path, "overflow()")
    result = cli("check", "-d", "rtx4090", "--format", "json", script, SHMEMDOCTOR_DEBUG="search")
    (launch,) = result.json["runs"][0]["launches"]
    lines = re.findall(rf"^shmemdoctor debug search \[\d+\]: {launch['kernel']}:? (.*)", result.err, re.MULTILINE)
    assert [line for line in lines if line.startswith("looking")] == ["looking for a heal", "looking for edits"]
    assert f"{launch['configs'][0]['setting']} is healed to {launch['heal']['shared']} B" in lines
    fix = launch["closest"]
    outcomes = [line.partition("} ")[2] for line in lines if line.startswith(str(fix["setting"]))]
    assert {f"allocation: {fix['shared']} B", f"binary: {fix['shared']} B"} <= set(outcomes)
    assert any(outcome.startswith("safety: ") for outcome in outcomes)

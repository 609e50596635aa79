"""The search, the map, the causes and the reports, on a toy language in a process that cannot import Triton."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from shmemdoctor.report import FORMATS

pytestmark = [pytest.mark.quick, pytest.mark.xdist_group("toy")]


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    command = [sys.executable, Path(__file__).with_name("toy.py"), tmp_path_factory.mktemp("toy"), *FORMATS]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def launches(done):
    (run,) = json.loads(json.loads(done.stdout)["json"])["runs"]
    assert (run["gaps"], run["warnings"]) == ([], [])
    return {launch["kernel"]: launch for launch in run["launches"]}


def test_each_launch_is_judged(launches):
    assert [(launches[name]["verdict"], launches[name]["required"]) for name in ("small", "deep")] == [
        ("fits", 65536),
        ("fails", 262144),
    ]


def test_the_search_turns_knobs_by_their_kind_and_not_their_name(launches):
    closest = launches["deep"]["closest"]
    assert (closest["setting"]["depth"], closest["changed_from"], closest["listed"]) == (1, {"depth": 4}, True)


def test_the_map_and_the_causes_come_from_the_languages_footprints(launches):
    assert [(one["size"], one["copies"], one["source"]) for one in launches["deep"]["buffers"]] == [
        (262144, 4, "toy.py:1")
    ]
    causes = {cause["code"]: cause["message"] for cause in launches["deep"]["causes"]}
    assert "keeps 4 copies" in causes["pipeline-copies"]
    assert "depth 4 → 3 saves 65536 B" in causes["knob-effect"]
    assert "groups 4 → 2" in causes["knob-no-effect"]


def test_a_doubt_that_no_test_can_look_at_is_told(launches):
    fix = launches["untested"]["unproven_fix"]
    assert (launches["untested"]["closest"], fix["basis"], fix["evidence"]) == (None, "unproven", "compiled")
    assert fix["reason"] == "they look like tiles, and the test gave no answer: Toy 1.0 has no CPU interpreter"


def test_without_evidence_no_tile_is_changed(launches):
    launch, reason = launches["unread"], "the code of Toy 1.0 is not read"
    assert (launch["closest"], launch["smallest"]) == (None, None)
    assert {refusal["reason"] for refusal in launch["unproven"]} == {f"is unproven: {reason}"}


def test_with_an_interpreter_the_safe_tile_is_changed_and_the_other_is_rejected(launches):
    launch = launches["tested"]
    assert (launch["closest"]["changed_from"], launch["closest"]["evidence"]) == ({"ROWS": 512}, "interpreted")
    assert [refusal["changed_from"] for refusal in launch["rejected"]] == [{"WIDTH": 512}]
    assert [(veto["knob"], veto["reason"]) for veto in launch["vetoes"]] == [("WIDTH", "cuts the row short")]


def test_a_script_that_catches_the_languages_own_error_gets_it(done):
    assert done.stderr == "caught 196608\n"


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_reports_the_failure(done, name):
    report = json.loads(done.stdout)[name]
    assert "deep" in report
    assert "262144" in report

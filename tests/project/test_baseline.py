from dataclasses import replace
from pathlib import Path

import pytest

from shmemdoctor import write_baseline
from shmemdoctor.analysis.verdicts import judge, run_verdict
from shmemdoctor.devices import find_device
from shmemdoctor.errors import UsageError
from shmemdoctor.model import Config, Footprint, Launch, Notice, Report, Run, SuiteItem
from shmemdoctor.project.rulings import ruled
from shmemdoctor.project.settings import Settings
from shmemdoctor.store.baseline import read_baseline

pytestmark = pytest.mark.quick
T4 = find_device("t4")


def launch(kib, head=64, block=32, tests=()):
    outline = Launch("k", "a.py:1", "incomplete", configs=(Config({"B": block}),), constants={"H": head}, tests=tests)
    return judge(outline, [Footprint(kib * 1024, threads=128, measured="binary")], T4)


def report(*launches, subject="a.py", triton="3.8.0", gaps=()):
    tests = tuple(SuiteItem(test, "finished") for one in launches for test in one.tests)
    return Report((Run(subject, T4, triton, run_verdict(launches, gaps), gaps=gaps, launches=launches, tests=tests),))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "baseline.json"


def outcomes(path, now, **settings):
    (run,) = ruled(now, Settings().with_flags(**settings), read_baseline(path)).runs
    return [one.ruling and one.ruling.outcome for one in run.launches]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([launch(96)], [launch(96)], ["known"]),
        ([launch(96)], [launch(100, block=64)], ["known"]),
        ([launch(96)], [launch(128, block=64)], ["grown"]),
        ([launch(96)], [replace(launch(96), module="other")], ["new"]),
        ([launch(96)], [launch(96), launch(96)], ["known", "new"]),
        ([launch(96), launch(96)], [launch(96), launch(96)], ["known", "known"]),
        ([launch(32)], [launch(48)], ["grown"]),
        ([launch(0)], [launch(1)], [None]),
        ([launch(64)], [launch(65, block=64)], ["new"]),
        ([], [launch(8), launch(96, head=128)], [None, "new"]),
        ([launch(192, head=256)], [launch(96, head=128), launch(192, head=256)], ["new", "known"]),
        ([launch(32), launch(192, head=256)], [launch(96, block=64), launch(48, head=256, block=8)], ["new", None]),
        ([launch(192, head=256, tests=("t::a",))], [launch(96, head=128, tests=("t::b",))], ["new"]),
        ([launch(192, tests=("t::a",))], [launch(192, tests=("t::renamed",))], ["known"]),
    ],
)
def test_rulings(path, before, after, expected):
    write_baseline(report(*before), path)
    assert outcomes(path, report(*after)) == expected


def test_a_new_failure_has_the_bytes_before_and_after(path):
    write_baseline(report(launch(32)), path)
    judged = ruled(report(launch(96, block=64)), Settings(), read_baseline(path))
    assert judged.has_failure
    assert judged.runs[0].launches[0].ruling.message == "it used to fit: 32768 B in the baseline, 98304 B now"


def test_thresholds_headroom_and_another_triton(path):
    write_baseline(report(launch(60), launch(96, head=128)), path)
    assert outcomes(path, report(launch(61)), max_growth="0") == ["grown"]
    assert outcomes(path, report(launch(60), launch(61, head=8), launch(96, head=128)), headroom="10%") == [
        "known",
        "tight",
        "known",
    ]
    assert outcomes(path, report(launch(96, head=128), triton="3.9.0")) == ["known"]
    assert (
        ruled(report(launch(8, head=128)), Settings(), read_baseline(path)).runs[0].warnings[0].code
        == "baseline-outdated"
    )


def test_a_gap_is_never_excused(path):
    write_baseline(now := report(launch(96), gaps=(Notice("script-died", "it died"),)), path)
    judged = ruled(now, Settings(), read_baseline(path))
    assert (judged.has_failure, judged.is_complete) == (False, False)


def test_the_file_is_the_same_in_any_order_and_a_change_is_one_line(path):
    launches = [launch(8, head=head) for head in (16, 32, 64)]
    write_baseline(report(*launches), path)
    first = path.read_text()
    write_baseline(report(*reversed(launches)), path)
    assert path.read_text() == first
    write_baseline(report(launch(9, head=16), *launches[1:]), path)
    assert len(set(path.read_text().splitlines()) ^ set(first.splitlines())) == 2


def test_writing_keeps_what_was_not_checked_or_not_checked_whole(path):
    write_baseline(report(launch(96), launch(96, head=128)), path)
    write_baseline(report(launch(8, head=16), subject="b.py"), path)
    write_baseline(report(launch(96), gaps=(Notice("timeout", "slow"),)), path)
    assert len(read_baseline(path)) == 3
    write_baseline(report(launch(96)), path)
    assert len(read_baseline(path)) == 2


def test_a_failure_stays_known_while_a_test_that_was_not_run_makes_it(path):
    write_baseline(report(launch(96, tests=("t::a", "t::b"))), path)
    write_baseline(report(launch(8, block=8, tests=("t::a",))), path)
    assert outcomes(path, report(launch(96, tests=("t::b",)))) == ["known"]


def test_an_unmeasured_launch_is_incomplete_unless_it_is_ignored():
    now = report(replace(launch(8), verdict="incomplete"))
    assert not ruled(now, Settings(), ()).is_complete
    assert ruled(now, Settings(ignore=("k",)), ()).is_complete


def test_format_1_opens():
    assert outcomes(Path(__file__).parent / "data/baseline-1.json", report(launch(96), launch(96, head=1))) == [
        "known",
        "new",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"schema": 1, "runs": []}', "not a baseline"),
        ('{"shmemdoctor_baseline": 2}', "has format 2"),
        ('{"shmemdoctor_baseline": 1, "launches": [{}]}', "lacks kernel"),
        ('{"shmemdoctor_baseline": 1, "launches": [\n<<<<<<< ours\n', "merge conflict"),
    ],
)
def test_another_file_is_refused_and_left_alone(path, text, message):
    path.write_text(text)
    with pytest.raises(UsageError, match=message):
        write_baseline(report(launch(8)), path)
    assert path.read_text() == text

from typing import get_args

import pytest

from shmemdoctor.analysis.verdicts import LIMITS, blocks_per_sm, judge, max_threads, run_verdict
from shmemdoctor.devices import find_device
from shmemdoctor.model import Config, Dispatch, Footprint, Launch, Notice, Problem, Resource

pytestmark = pytest.mark.quick
B200 = find_device("b200")
LIMIT = B200.shared_memory


def early(shared, **more):
    return Footprint(shared, measured="allocation", **more)


def binary(shared, **more):
    return Footprint(shared, measured="binary", **more)


def failed(kind):
    return Footprint(problem=Problem(kind, "why"))


@pytest.mark.parametrize(
    ("footprints", "verdict", "resource", "required"),
    [
        ([binary(LIMIT)], "fits", None, LIMIT),
        ([early(LIMIT + 1)], "fails", "shared_memory", LIMIT + 1),
        ([early(LIMIT + 9), early(LIMIT + 1)], "fails", "shared_memory", LIMIT + 9),
        ([early(LIMIT + 1), early(20), binary(10)], "fits", None, 20),
        ([early(10)], "incomplete", None, None),
        ([early(10, tensor_memory=513)], "fails", "tensor_memory", 513),
        ([early(10, threads=2048)], "fails", "threads", 2048),
        ([binary(10, threads=1024, registers=104)], "fails", "threads", 1024),
        ([binary(10), failed("crash")], "broken", None, None),
        ([binary(10), failed("error")], "broken", None, None),
        ([binary(10), failed("rejected")], "fits", None, 10),
        ([failed("rejected")], "broken", None, None),
        ([binary(10), failed("timeout")], "incomplete", None, None),
        ([early(LIMIT + 1), failed("memory")], "incomplete", None, None),
        ([early(LIMIT + 1), Footprint()], "incomplete", None, None),
    ],
)
def test_launch_verdicts(footprints, verdict, resource, required):
    outline = Launch("k", "a.py:1", "incomplete", configs=(Config({}),) * len(footprints))
    launch = judge(outline, footprints, B200)
    assert (launch.verdict, launch.resource, launch.required) == (verdict, resource, required)


@pytest.mark.parametrize(
    ("verdicts", "gaps", "expected"),
    [
        (["fits", "fails", "broken"], 0, "broken"),
        (["incomplete", "fails"], 1, "fails"),
        (["fits"], 1, "incomplete"),
        (["fits", "incomplete"], 0, "incomplete"),
        ([], 0, "incomplete"),
        (["fits"], 0, "fits"),
    ],
)
def test_run_verdicts(verdicts, gaps, expected):
    assert run_verdict([Launch("k", "", verdict) for verdict in verdicts], [Notice("a", "b")] * gaps) == expected


def test_the_thread_limit_is_the_one_that_an_h200_shows():
    assert max_threads(104, find_device("h200")) == 512


def test_blocks_per_sm_count_the_reserved_kibibyte():
    ada = find_device("rtx4090")
    assert [blocks_per_sm(binary(size, threads=128, registers=32), ada) for size in (50176, 50177)] == [2, 1]
    assert blocks_per_sm(binary(0, threads=256, registers=255), ada) == 1
    assert blocks_per_sm(binary(0, threads=256, registers=32), find_device("mi300x")) is None


def test_every_resource_has_a_row():
    assert LIMITS.keys() == set(get_args(Resource))


def test_a_quick_check_is_incomplete_if_its_one_fit_is_skipped():
    outline = Launch("k", "a.py:1", "incomplete", configs=(Config({}),) * 2)
    dispatches = [Dispatch(grid=(1, 70000, 1), skipped=("grid",)), Dispatch()]
    assert judge(outline, [early(10), Footprint()], B200, dispatches, quick=True).verdict == "incomplete"

"""A kernel that loads can still be refused at its launch. `test_gpu.py` puts the same scripts to a real driver."""

import io

import pytest
from scripts.refusals import ACCEPTED, KERNELS, REFUSED
from support import Batch

from shmemdoctor.analysis.verdicts import judge
from shmemdoctor.devices import find_device
from shmemdoctor.explaining.findings import explain_stream
from shmemdoctor.known_cases.registry import load_cases
from shmemdoctor.model import Config, Dispatch, Footprint, Launch
from shmemdoctor.report import words

pytestmark = pytest.mark.xdist_group("refusals")
TALL = """
@triton.jit
def tall(x, w, y, ROWS: tl.constexpr):
    rows, inner, columns = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, 512), tl.arange(0, 16)
    product = tl.dot(tl.load(x + rows * 512 + inner[None, :]), tl.load(w + inner[:, None] * 16 + columns[None, :]))
    tl.store(y + rows * 16 + columns[None, :], product)
tall[(1, 40000)](x.half(), x.half(), x, ROWS=128)
"""
OTHERS = {
    "fix_passes_the_limit": TALL,
    "overflows_first": "matmul[(1, 70000)](*operands(), BM=64, BN=64, BK=128, num_stages=5)",
    "amd_at_the_limit": "bump[(1, 65536)](x)",
    "amd_second_axis": "bump[(1, 65537)](x)",
    "thor_cluster": "for width in (8, 16): bump[(1,)](x, 1 << 14, num_ctas=width)",
    "amd_threads": "bump[(1 << 24,)](x)",
    "amd_cooperative": "bump[(2 * sms,)](x, launch_cooperative_grid=True)",
}
BODIES = {**{name: body for name, (*_, body) in REFUSED.items()}, **ACCEPTED}


@pytest.fixture(scope="module", params=["default", "quick"])
def batch(request, tmp_path_factory):
    bodies = {name: KERNELS + body for name, body in BODIES.items()}
    return Batch(tmp_path_factory.mktemp("refusals"), bodies, "h100", thoroughness=request.param)


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    devices = {name: "mi300x" for name in OTHERS if name.startswith("amd")} | {"thor_cluster": "jetson thor"}
    return Batch(
        tmp_path_factory.mktemp("others"), {name: KERNELS + body for name, body in OTHERS.items()}, devices=devices
    )


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_has_its_figures_a_cause_a_remedy_and_an_error_that_explain_knows(batch, name):
    resource, error, _ = REFUSED[name]
    *earlier, launch = batch[name].launches
    assert {one.verdict for one in earlier} <= {"fits"}
    assert (launch.verdict, launch.resource, launch.closest) == ("fails", resource, None), batch.output[name]
    assert launch.required > launch.available
    assert launch.causes and launch.remedy
    line = words.error_line(launch)
    assert error in line
    (finding,) = explain_stream(io.BytesIO(line.encode()), "log", load_cases()).findings
    assert finding.kind == resource or "65,535 blocks" in finding.meaning  # "invalid argument" has other causes too


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_launch_at_the_limit_fits(batch, name):
    assert batch[name].verdict == "fits", batch.output[name]


def test_a_tile_whose_grid_would_be_refused_is_no_fix(others):
    (launch,) = others["fix_passes_the_limit"].launches
    assert launch.closest is None
    assert any("axis 1 of the grid would need 80000" in refusal.reason for refusal in launch.rejected)


def test_a_refusal_behind_an_overflow_is_named_with_the_fix(others):
    (launch,) = others["overflows_first"].launches
    assert (launch.resource, launch.causes[-1].code) == ("shared_memory", "refused-next")
    assert "axis 0" in launch.remedy


def test_amd_counts_threads_on_the_first_axis_and_blocks_on_the_others(others):
    verdicts = [others[f"amd_{name}"].verdict for name in ("at_the_limit", "second_axis", "threads", "cooperative")]
    assert verdicts == ["fits", "fails", "fails", "incomplete"]


def test_a_cluster_is_held_to_the_limit_of_its_gpu(others):
    portable, wide = others["thor_cluster"].launches
    assert (portable.verdict, portable.unchecked) == ("fits", ())
    assert (wide.resource, wide.required, wide.available) == ("cluster", 16, 8)


@pytest.mark.parametrize(
    ("rows", "skipped", "verdict"),
    [((1, 70000), ("grid",), "fits"), ((1, 70000), ("cluster",), "fails"), ((70000, 80000), ("grid",), "fails")],
)
def test_an_autotuner_that_skips_a_refused_config_needs_another(rows, skipped, verdict):
    launch = Launch("k", "a.py:1", "incomplete", configs=(Config({}), Config({})))
    footprints = [Footprint(shared, threads=128, measured="binary") for shared in (16, 32)]
    dispatches = [Dispatch((1, size, 1), skipped=skipped) for size in rows]
    judged = judge(launch, footprints, find_device("t4"), dispatches)
    assert (judged.verdict, judged.required) == (verdict, 16 if verdict == "fits" else 70000)


@pytest.mark.parametrize(("checks_threads", "verdict"), [(True, "fits"), (False, "fails")])
def test_only_a_triton_that_checks_threads_skips_a_config_with_too_many(checks_threads, verdict):
    launch = Launch("k", "a.py:1", "incomplete", configs=(Config({"num_warps": 4}), Config({"num_warps": 32})))
    footprints = [Footprint(0, threads=threads, measured="binary") for threads in (256, 2048)]
    assert (
        judge(launch, footprints, find_device("mi300x"), [Dispatch(checks_threads=checks_threads)] * 2).verdict
        == verdict
    )

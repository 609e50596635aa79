"""A fix is right for every launch that it reaches. The scripts read their results, so the fixed kernels are interpreted."""

from dataclasses import replace

import pytest
from support import Batch, cli, write_script

from shmemdoctor.store.fixes import add_fixes, read_fixes

pytestmark = pytest.mark.xdist_group("trust")

PROJECTION = """
    @triton.jit
    def project(x, w, out, n, ROWS: tl.constexpr, WIDTH: tl.constexpr, NUMBERED: tl.constexpr = False):
        rows, inner = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)
        columns = tl.arange(0, 16)[None, :]
        y = tl.dot(tl.load(x + rows * WIDTH + inner[None, :], rows < n, 0.0), tl.load(w + inner[:, None] * 16 + columns))
        if NUMBERED:
            y += tl.program_id(0)
        tl.store(out + rows * 16 + columns, y, rows < n)

    def projected(n, width=512, kernel=None, **constants):
        x, w = torch.randn(n, width, device="cuda").half(), torch.randn(width, 16, device="cuda").half()
        out, grid = torch.zeros(n, 16, device="cuda"), (triton.cdiv(n, 128), 1, 1)
        if kernel:
            kernel[grid](x, w, out, n, 128, width, False)
        else:
            kernel = project[grid](x, w, out, n, ROWS=128, WIDTH=width, **constants)
        if "verify" in sys.argv:
            print(n, width, ("wrong", "right")[(out - x.float() @ w.float()).abs().max() < 0.05])
        return kernel
"""


def check(script, *options, arguments=()):
    return cli("check", "-d", "rtx4090", "--format", "json", *options, script, *arguments)


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trust")
    later = """
    kernel = projected(256)
    if "verify" in sys.argv:
        projected(200), projected(1), projected(320, kernel=kernel), projected(256, 64)
    if "numbered" in sys.argv:
        inner = 1  # a global with the name of one of the kernel's variables changes its digest
        projected(256, NUMBERED=True)
    """
    script, fixes = write_script(folder, PROJECTION + later), folder / "fixes.toml"
    assert check(script, "--retile", "--write-fixes", fixes).code == 1
    return script, fixes


def test_a_fix_serves_other_lengths_and_a_kept_handle_and_leaves_alone_what_fits(fixed):
    script, fixes = fixed
    (entry,) = read_fixes(fixes).edits
    assert (entry.recipe.change, entry.recipe.reach) == ({"ROWS": 64}, "kernel")
    result = check(script, "--fixes", fixes, arguments=["verify"])
    assert result.code == 0, result.out
    for launch in ("256 512", "200 512", "1 512", "320 512", "256 64"):
        assert f"{launch} right" in result.err
    settings = [one["constants"] | one["configs"][0]["setting"] for one in result.json["runs"][0]["launches"]]
    assert {(one["WIDTH"], one["ROWS"]) for one in settings} == {(512, 64), (64, 128)}


def test_a_fix_does_not_reach_a_branch_in_which_the_tile_means_more(fixed):
    script, fixes = fixed
    (run,) = check(script, "--quick", "--fixes", fixes, arguments=["numbered"]).json["runs"]
    assert [launch["verdict"] for launch in run["launches"]] == ["fits", "fails"]
    assert "its evidence does not reach" in run["warnings"][0]


def test_a_rejection_vetoes_the_knob_at_other_launches_and_in_the_file_for_good(fixed, tmp_path):
    script, fixes = fixed
    (copy := tmp_path / "fixes.toml").write_text(fixes.read_text())
    for arguments in (["numbered"], []):
        (run,) = check(script, "--retile", "--write-fixes", copy, arguments=arguments).json["runs"]
        assert [launch["closest"] for launch in run["launches"]] == [None] * (1 + len(arguments))
        assert read_fixes(copy).edits == []
        assert "the program's id" in {veto.knob: veto.reason for veto in read_fixes(copy).vetoes}["ROWS"]


def test_an_entry_of_format_1_serves_only_a_grid_that_follows_its_tile(fixed, tmp_path):
    (entry,) = read_fixes(fixed[1]).edits
    old = replace(entry, recipe=replace(entry.recipe, reach="launch", grid_follows=("ROWS",)))
    add_fixes([old], (), tmp_path / "old.toml")
    launches = """
    x, w = (torch.empty(shape, dtype=torch.float16, device="cuda") for shape in ((256, 512), (512, 16)))
    out = torch.empty(256, 16, device="cuda")
    project[lambda meta: (triton.cdiv(256, meta["ROWS"]),)](x, w, out, 256, ROWS=128, WIDTH=512)
    project[(2,)](x, w, out, 256, ROWS=128, WIDTH=512)
    """
    script = write_script(tmp_path, PROJECTION + launches)
    (run,) = check(script, "--quick", "--fixes", tmp_path / "old.toml").json["runs"]
    assert [launch["verdict"] for launch in run["launches"]] == ["fits", "fails"]


def test_a_fix_does_not_reach_a_launch_whose_output_overlaps_its_input(fixed, tmp_path):
    launches = """
    memory = torch.empty(512, 512, dtype=torch.float16, device="cuda")
    w = torch.empty(512, 16, dtype=torch.float16, device="cuda")
    for out in (memory[256:], memory):
        project[(2,)](memory[:256], w, out.view(torch.float32), 256, ROWS=128, WIDTH=512)
    """
    script = write_script(tmp_path, PROJECTION + launches)
    (run,) = check(script, "--quick", "--fixes", fixed[1]).json["runs"]
    assert [launch["verdict"] for launch in run["launches"]] == ["fits", "fails"]


def test_an_entry_serves_a_call_to_which_the_host_gives_other_stages(fixed, tmp_path):
    (entry,) = read_fixes(fixed[1]).edits
    lowering = replace(entry.recipe, change={"ROWS": 64, "num_stages": 3}, was={"ROWS": 128, "num_stages": 4})
    add_fixes([replace(entry, recipe=lowering)], (), tmp_path / "stages.toml")
    script = write_script(tmp_path, PROJECTION + "\n    projected(256, num_stages=2), projected(256, num_stages=5)\n")
    (run,) = check(script, "--quick", "--fixes", tmp_path / "stages.toml").json["runs"]
    settings = [launch["configs"][0]["setting"] for launch in run["launches"]]
    assert [(one["ROWS"], one["num_stages"]) for one in settings] == [(64, 2), (64, 3)]


def test_an_entry_with_a_doubt_serves_other_lengths_and_no_other_constexprs(fixed, tmp_path):
    """Earlier releases stored the lines of a doubt, but no digest of the constexprs."""
    (entry,) = read_fixes(fixed[1]).edits
    old = replace(entry.recipe, tested=("ROWS project+1",), when={"WIDTH": 512, "NUMBERED": False})
    add_fixes([replace(entry, recipe=old)], (), tmp_path / "old.toml")
    script = write_script(tmp_path, PROJECTION + "\n    projected(200), projected(256, NUMBERED=None)\n")
    (run,) = check(script, "--quick", "--fixes", tmp_path / "old.toml").json["runs"]
    assert [launch["verdict"] for launch in run["launches"]] == ["fits", "fails"]


NEAREST = """
    @triton.jit
    def nearest(x, centres, labels, n, k, BLOCK: tl.constexpr):
        rows, inner = tl.program_id(0) * 16 + tl.arange(0, 16), tl.arange(0, 512)
        points = tl.load(x + rows[:, None] * 512 + inner[None, :])
        best, label = tl.full((16,), -1e30, tl.float32), tl.zeros((16,), tl.int32)
        for start in range(0, k, BLOCK):
            score = tl.dot(points, tl.load(centres + (start + tl.arange(0, BLOCK))[None, :] * 512 + inner[:, None]))
            is_better = tl.max(score, 1) >= best
            label = tl.where(is_better, start + tl.argmax(score, 1), label)
            best = tl.maximum(best, tl.max(score, 1))
        tl.store(labels + rows, label)
    x, labels = torch.randn(32, 512, device="cuda").half(), torch.empty(32, dtype=torch.int32, device="cuda")
    nearest[(2,)](x, x[:8].repeat(32, 1), labels, 32, 256, BLOCK=128, num_stages=1)
"""
# The first tile counts double. The code leaves that as a doubt, which the test refutes.
FILLED = """
    @triton.jit
    def filled(x, out, n, BLOCK: tl.constexpr):
        at, total = tl.arange(0, 32)[:, None], tl.zeros((32, 32), tl.float32)
        for start in range(0, n, BLOCK):
            part = tl.load(x + at * n + start + tl.arange(0, BLOCK)[None, :])
            part *= tl.where(start == 0, 2.0, 1.0)
            total += tl.dot(part, tl.trans(part))
        tl.store(out + at * 32 + tl.trans(at), tl.where(at >= tl.trans(at), total, -1e30))
    filled[(1,)](torch.randn(32, 2048, device="cuda"), torch.empty(32, 32, device="cuda"), 2048, BLOCK=1024, num_stages=1)
"""
LARGE = """
    @triton.jit
    def gram(x, out, n, BLOCK: tl.constexpr):
        at = tl.arange(0, 32)[:, None]
        for start in range(0, n, BLOCK):
            part = tl.load(x + (tl.program_id(0) * 32 + at) * n + start + tl.arange(0, BLOCK)[None, :])
            tl.atomic_add(out + tl.program_id(0) * 1024 + at * 32 + tl.trans(at), tl.dot(part, tl.trans(part)))
    x, out = torch.empty(4096, 32, 2048, device="cuda"), torch.zeros(4096, 32, 32, device="cuda")
    gram[(4096,)](x, out, 2048, BLOCK=1024, num_stages=1)
"""


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return Batch(tmp_path_factory.mktemp("tests"), {"ties": NEAREST, "fill": FILLED, "large": LARGE})


def test_a_tie_in_an_argmax_is_no_difference(batch):
    (launch,) = batch["ties"].launches
    assert (launch.closest.changed_from, launch.closest.basis) == ({"BLOCK": 128}, "doubted")


def test_a_huge_fill_value_hides_no_difference(batch):
    (launch,) = batch["fill"].launches
    assert launch.closest is None
    assert "changes the result" in launch.rejected[0].reason


def test_a_launch_of_a_gigabyte_is_tested_on_a_sample(batch):
    (launch,) = batch["large"].launches
    assert (launch.closest.changed_from, launch.closest.basis) == ({"BLOCK": 1024}, "code_and_test")


def test_where_nothing_fits_the_gpus_with_room_are_named(fixed):
    script, _ = fixed
    launch = check(script, arguments=["numbered"]).json["runs"][0]["launches"][1]
    assert "A100" in {cause["code"]: cause["message"] for cause in launch["causes"]}["fits-elsewhere"]

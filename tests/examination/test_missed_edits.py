"""Edits that take more than halving one tile: with followers, below 16, on longer inputs, or without proof."""

import pytest
from support import Batch, cli

from shmemdoctor.model import Report
from shmemdoctor.report.advice import brief
from shmemdoctor.store.fixes import read_fixes, write_fixes

pytestmark = pytest.mark.xdist_group("missed")

# Each program takes TOKENS tokens with all of their heads. On a T4 nothing is pipelined, so only a tile can help.
GROUPED = """
    @triton.jit
    def grouped(x, w, out, n, GROUP: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr):
        lanes, inner, columns = tl.arange(0, ROWS), tl.arange(0, 512), tl.arange(0, 16)[None, :]
        token = (tl.program_id(0) * TOKENS + lanes // GROUP)[:, None]
        rows = token * GROUP + (lanes % GROUP)[:, None]
        y = tl.dot(tl.load(x + rows * 512 + inner[None, :], token < n, 0.0), tl.load(w + inner[:, None] * 16 + columns))
        tl.store(out + rows * 16 + columns, y, token < n)

    def choose(group):
        rows = 32
        return {"ROWS": rows, "TOKENS": rows // group}

    def project(n, is_literal=False):
        x, w = torch.randn(n * 4, 512, device="cuda"), torch.randn(512, 16, device="cuda")
        out, config = torch.zeros(n * 4, 16, device="cuda"), choose(4)
        blocks = n // config["TOKENS"] + 1
        if is_literal:
            grouped[(n // 8 + 1,)](x, w, out, n, 4, ROWS=32, TOKENS=8)
        else:
            grouped[(blocks,)](x, w, out, n, 4, **config)
        if "verify" in sys.argv and not is_literal:
            print(n, "is", ("wrong", "right")[(out - x @ w).abs().max() < 0.05])

    project(20)
    if "verify" in sys.argv:
        project(3), project(77), project(32, is_literal=True)
"""
# A product over a length that is read from memory. With CLAMP, each tile's part is cut off.
PAGED = """
    @triton.jit
    def measure(lengths):
        tl.store(lengths, 3)

    @triton.jit
    def gram(a, lengths, out, BLOCK: tl.constexpr, CLAMP: tl.constexpr):
        total, at, n = tl.zeros((32, 32), tl.float32), tl.arange(0, 32)[:, None], tl.load(lengths)
        for start in range(0, n, BLOCK):
            inner = start + tl.arange(0, BLOCK)[None, :]
            x = tl.load(a + at * 8 + inner, inner < n, 0.0)
            part = tl.dot(x, tl.trans(x))
            total += tl.minimum(part, 5.0) if CLAMP else part
        tl.store(out + at * 32 + tl.arange(0, 32)[None, :], total)

    a, out, lengths = torch.randn(32, 8, device="cuda"), torch.empty(32, 32, device="cuda"), torch.tensor([3]).cuda()
"""
RESHAPED = """
    @triton.jit
    def reshaped(x, w, out, n, ROWS: tl.constexpr):
        rows, inner = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, 512)
        columns = tl.arange(0, 16)[None, :]
        left = tl.load(x + rows * 512 + inner[None, :], rows < n, 0.0).reshape(ROWS * 512).reshape(ROWS, 512)
        tl.store(out + rows * 16 + columns, tl.dot(left, tl.load(w + inner[:, None] * 16 + columns)), rows < n)

    x, w, out = (torch.randn(size, device="cuda") for size in ((70, 512), (512, 16), (70, 16)))
    rows = 32
    reshaped[(triton.cdiv(70, rows),)](x, w, out, 70, rows)
"""
# The reading stops at the reshape, before it can see that WIDTH must cover a row.
WIDE = """
    @triton.jit
    def wide(x, out, WIDTH: tl.constexpr):
        at = tl.arange(0, 32)[:, None]
        shift = tl.zeros((32 * WIDTH,), tl.float32).reshape(32, WIDTH)
        left = shift + tl.load(x + at * 1024 + tl.arange(0, WIDTH)[None, :])
        tl.store(out + at * 32 + tl.trans(at), tl.dot(left, tl.trans(left)))

    wide[(1,)](torch.randn(32, 1024, device="cuda"), torch.empty(32, 32, device="cuda"), 1024)
"""
# Halving ROWS gives up the least memory, but leaves a doubt, since the store has no mask.
TWO_WAYS = """
    @triton.jit
    def two_ways(x, w, out, n, k, ROWS: tl.constexpr, DEPTH: tl.constexpr):
        rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, 64)[None, :]
        total = tl.zeros((ROWS, 64), tl.float32)
        for start in range(0, k, DEPTH):
            inner = start.to(tl.int64) + tl.arange(0, DEPTH)
            left = tl.load(x + rows * k + inner[None, :], (rows < n) & (inner[None, :] < k), 0.0)
            total += tl.dot(left, tl.load(w + inner[:, None] * 64 + columns, inner[:, None] < k, 0.0))
        tl.store(out + rows * 64 + columns, total)

    x, w, out = (torch.randn(size, device="cuda") for size in ((200, 256), (256, 64), (256, 64)))
    two_ways[(2,)](x, w, out, 200, 256, 128, 128, num_warps=8)
"""
# The host has listed the tiles in a table. This one has entries to spare, so a test with more programs agrees.
LISTED = """
    @triton.jit
    def listed(x, w, out, table, n, ROWS: tl.constexpr, SAME: tl.constexpr):
        rows, inner = tl.load(table + tl.program_id(0)) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, 512)
        columns = tl.arange(0, 16)[None, :]
        y = tl.dot(tl.load(x + rows * 512 + inner[None, :], rows < n, 0.0), tl.load(w + inner[:, None] * 16 + columns))
        tl.store(out + rows * 16 + columns, y, rows < n)

    x, w, out = (torch.randn(size, device="cuda") for size in ((70, 512), (512, 16), (70, 16)))
    rows, table = 32, torch.arange(9, device="cuda")
    listed[(triton.cdiv(70, rows),)](x, w, out, table, 70, rows, rows)
"""
SCRIPTS = {
    "a_table_stays": LISTED,
    "width": WIDE,
    "two_ways": TWO_WAYS,
    "followers": GROUPED,
    "followers_and_an_id": GROUPED.replace("y, token < n)", "y + tl.program_id(0), token < n)"),
    "a_buffer_follows": GROUPED.replace(
        'out, config = torch.zeros(n * 4, 16, device="cuda"), choose(4)', "config = choose(4)"
    ).replace(
        "        if is_literal:",
        '        out = torch.zeros(blocks * config["ROWS"], 16, device="cuda")\n        if is_literal:',
    ),
    "short": PAGED + "    gram[(1,)](a, lengths, out, 1024, False)",
    "short_and_clamped": PAGED + "    gram[(1,)](a, lengths, out, 1024, True)",
    "made_up": PAGED + "    measure[(1,)](lengths); gram[(1,)](a, lengths, out, 1024, False)",
    "unproven": RESHAPED,
    "finer": RESHAPED.replace(".reshape(ROWS * 512).reshape(ROWS, 512)", "")
    .replace("rows = 32", "rows = 16")
    .replace("512", "1024")
    .replace("* 16", "* 8")
    .replace("(0, 16)", "(0, 8)"),
}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return Batch(tmp_path_factory.mktemp("missed"), SCRIPTS, "t4", finds_fastest=False)


def test_a_tile_is_turned_with_what_the_host_derives_from_it(batch):
    (launch,) = batch["followers"].launches
    fix = launch.closest
    assert {name: fix.setting[name] for name in fix.changed_from} == {"ROWS": 16, "TOKENS": 4}
    assert (fix.basis, fix.evidence, launch.rejected) == ("doubted", "interpreted", ())
    (edit,) = fix.edits
    assert edit.site.endswith(batch.line("followers", "rows = 32"))
    assert edit.text == "set ROWS to 16, so that TOKENS and the grid can follow"


def test_a_stored_edit_derives_the_followers_at_other_lengths_and_skips_a_line_that_has_none(batch, tmp_path):
    fixes = tmp_path / "fixes.toml"
    write_fixes(Report((batch["followers"],)), fixes, retile=True)
    stored = read_fixes(fixes)
    assert ([veto.knob for veto in stored.vetoes], stored.edits[0].recipe.followers) == (["ROWS"], ("TOKENS", "grid"))
    result = cli(
        "check", "-d", "t4", "--quick", "--format", "json", "--fixes", fixes, batch.paths["followers"], "verify"
    )
    for length in (20, 3, 77):
        assert f"{length} is right" in result.err
    (failing,) = [launch for launch in result.json["runs"][0]["launches"] if launch["verdict"] != "fits"]
    assert failing["site"].endswith(batch.line("followers", "TOKENS=8"))


@pytest.mark.parametrize("name", ["followers_and_an_id", "a_buffer_follows", "a_table_stays", "short_and_clamped"])
def test_nothing_is_offered_that_a_test_refutes_or_that_a_tensor_depends_on(batch, name):
    launch = batch[name].launches[-1]
    assert (launch.verdict, launch.closest, launch.unproven_fix) == ("fails", None, None)
    assert launch.rejected


@pytest.mark.parametrize("name", ["short", "made_up"])
def test_a_length_that_crosses_no_tile_is_raised_for_the_test(batch, name):
    assert batch[name].launches[-1].closest.basis == "code_and_test"


def test_the_best_setting_that_is_not_understood_is_shown_and_never_stored(batch):
    (launch,) = batch["unproven"].launches
    fix = launch.unproven_fix
    assert (launch.closest, fix.setting["ROWS"], fix.evidence, fix.recipe) == (None, 16, "interpreted", None)
    text = brief(launch, [batch["unproven"].device])
    assert "ROWS 32 → 16" in text
    assert "UNPROVEN: ROWS is not shown to be a tile, since a reshape of a tile on line" in text


def test_a_tile_goes_below_16_where_nothing_else_fits(batch):
    (launch,) = batch["finer"].launches
    assert (launch.closest.changed_from, launch.closest.setting["ROWS"]) == ({"ROWS": 16}, 8)


def test_a_width_of_the_data_is_not_offered_as_an_unproven_tile(batch):
    (launch,) = batch["width"].launches
    assert "is not understood" in launch.unproven[0].reason
    assert (launch.closest, launch.unproven_fix) == (None, None)


def test_an_edit_that_is_shown_to_be_safe_goes_before_one_with_a_doubt(batch):
    """The test also has to run a loop whose counter is cast."""
    (launch,) = batch["two_ways"].launches
    assert (launch.closest.changed_from, launch.closest.basis) == ({"DEPTH": 128}, "code_and_test")
    assert ("ROWS" in launch.smallest.changed_from, launch.smallest.basis) == (True, "doubted")

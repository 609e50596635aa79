"""Changes of a tile: the right one is shown to be right, and each planted wrong one is refused."""

import pytest
from support import Batch

pytestmark = pytest.mark.xdist_group("fixes")

# On a T4 nothing is pipelined, so only a tile can help.
SCORES = """
        @triton.jit
        def scores(q, k, out, n, d, BLOCK: tl.constexpr, BLOCK_HEADDIM: tl.constexpr):
            rows, dims = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK_HEADDIM)[None, :]
            left, right = (tl.load(q + rows * d + dims, mask=dims < d, other=0.0),
                           tl.load(k + rows * d + dims, mask=dims < d, other=0.0))
            tl.store(out + rows, tl.sum(tl.dot(left, tl.trans(right)), 1)[:, None])
"""
# The code leaves a doubt about a branch on the tile's edge.
GRAM = """
        @triton.jit
        def gram(a, out, n, BLOCK: tl.constexpr, ASSEMBLY: tl.constexpr = False):
            at = tl.arange(0, 32)[:, None]
            for start in range(0, n, BLOCK):
                x = tl.load(a + at * n + start + tl.arange(0, BLOCK)[None, :])
                if start < 0:
                    x *= 2
                if ASSEMBLY:
                    x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
                tl.atomic_add(out + at * 32 + tl.arange(0, 32)[None, :], tl.dot(x, tl.trans(x)))
        a, out = torch.randn(32, 1024, device="cuda"), torch.zeros(32, 32, device="cuda")
"""
SCRIPTS = {
    "loop_tile": "matmul[(2, 2)](*operands(128, torch.bfloat16), 64, 64, 512, num_stages=1)",
    "head_dimension": SCORES
    + """
        q, k = torch.zeros(2, 64, 1024, device="cuda")
        scores[(4,)](q, k, torch.empty(64, device="cuda"), 64, 1024, BLOCK=16, BLOCK_HEADDIM=1024)
    """,
    "lucky_size": SCORES
    + """
        q, k = torch.randn(2, 64, 256, device="cuda")
        scores[(4,)](q, k, torch.empty(64, device="cuda"), 64, 256, BLOCK=16, BLOCK_HEADDIM=1024)
    """,
    "host_buffer": """
        @triton.jit
        def partial_sums(a, sums, n, BLOCK: tl.constexpr):
            rows, inner = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, 512)[None, :]
            x = tl.load(a + rows * 512 + inner, mask=rows < n, other=0.0)
            tl.store(sums + tl.program_id(0), tl.sum(tl.dot(x, tl.load(a + tl.trans(inner) * 16 + tl.arange(0, 16)[None, :]))))
        sums = torch.empty(64 // 32, device="cuda")
        partial_sums[lambda meta: (64 // meta["BLOCK"],)](torch.randn(64, 1024, device="cuda"), sums, 64, BLOCK=32)
    """,
    "unchanged_output": "a, b, c, *_ = operands(128); matmul[lambda _: (0, 0)](a, b, c, 128, 128, 128, BM=64, BN=64, BK=512)",
    "no_interpreter": """
        @triton.jit
        def opaque(a, out, n, BLOCK: tl.constexpr):
            total, at = tl.zeros((32, 32), tl.float32), tl.arange(0, 32)[:, None]
            for start in range(0, n, BLOCK):
                x = tl.load(a + at * n + start + tl.arange(0, BLOCK)[None, :])
                total += tl.dot(x, tl.trans(x))
            total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, True, 1)
            tl.store(out + at * 32 + tl.arange(0, 32)[None, :], total)
        opaque[(1,)](torch.randn(32, 1024, device="cuda"), torch.empty(32, 32, device="cuda"), 1024, BLOCK=1024)
    """,
    "doubt": GRAM + "        gram[(1,)](a, out, 1024, BLOCK=1024)",
    "doubt_and_no_data": GRAM + "        gram[(1,)](a, out, 0, BLOCK=1024)",
    "doubt_and_no_interpreter": GRAM + "        gram[(1,)](a, out, 1024, BLOCK=1024, ASSEMBLY=True)",
    "pipelined": """
        def clear(named): named["c"].zero_()
        configs = [tile(64, 64, 128, 4, pre_hook=clear), tile(64, 64, 64, 5, pre_hook=clear)]
        triton.autotune(configs, key=["M"])(matmul)[tiles](*operands(128, torch.float32))
        overflow()
    """,
}
# The analysis does not follow a reshaped tile. Where the user vouches for such a tile, the test alone can refuse it.
SCRIPTS |= {
    "not_understood": SCRIPTS["host_buffer"].replace("tl.dot(x,", "tl.dot(x.reshape(BLOCK * 512).reshape(BLOCK, 512),"),
    "named_head_dimension": SCRIPTS["head_dimension"].replace(
        "rows, dims =", "tl.zeros((2, BLOCK_HEADDIM), tl.int32).reshape(2 * BLOCK_HEADDIM); rows, dims ="
    ),
}
SCRIPTS["named_host_buffer"] = SCRIPTS["not_understood"]
TUNE = {"named_head_dimension": ("BLOCK_HEADDIM",), "named_host_buffer": ("BLOCK",)}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return Batch(tmp_path_factory.mktemp("fixes"), SCRIPTS, "t4", devices={"pipelined": "rtx4090"}, tune=TUNE)


def reasons(refusals):
    return {name: refusal.reason for refusal in refusals for name in refusal.changed_from}


def causes(launch):
    return {cause.code: cause.message for cause in launch.causes}


def test_a_hard_coded_bf16_loop_tile_is_proved_and_a_fixed_grid_is_scaled(batch):
    (launch,) = batch["loop_tile"].launches
    for fix in (launch.closest, launch.smallest):
        assert (fix.basis, fix.evidence) == ("code_and_test", "interpreted")
    assert launch.closest.changed_from == {"BK": 512}
    assert launch.closest.reason.startswith("BK only cuts up the loop on line ")
    assert [launch.smallest.setting[name] for name in ("BM", "BN", "BK")] == [16, 16, 16]
    assert launch.closest.registers > 0
    assert launch.closest.blocks_per_sm >= 1
    assert [(edit.site, edit.text) for edit in launch.closest.edits] == [
        (launch.site, f"pass BK={launch.closest.setting['BK']}")
    ]
    assert [(edit.site, edit.text) for edit in launch.smallest.edits[1:]] == [
        (launch.site, f"compute axis {axis} of the grid for tiles of 16, not 64") for axis in (0, 1)
    ]
    assert launch.rejected == launch.unproven == ()
    assert {"knob-effect", "knob-no-effect"} <= causes(launch).keys()


@pytest.mark.parametrize(
    ("name", "knob", "listed_in", "reason"),
    [
        ("head_dimension", "BLOCK_HEADDIM", "rejected", "must cover a whole row"),
        ("host_buffer", "BLOCK", "rejected", "scales the program's id, which is also used by itself"),
        ("lucky_size", "BLOCK_HEADDIM", "rejected", "must cover a whole row"),
        ("named_head_dimension", "BLOCK_HEADDIM", "rejected", "changes the result"),
        ("named_host_buffer", "BLOCK", "rejected", "writes out of bounds"),
        ("not_understood", "BLOCK", "unproven", "is not understood"),
    ],
)
def test_what_is_not_proved_is_never_recommended(batch, name, knob, listed_in, reason):
    (launch,) = batch[name].launches
    assert (launch.verdict, launch.closest, launch.smallest) == ("fails", None, None)
    assert reason in reasons(getattr(launch, listed_in))[knob]
    assert launch.least > launch.available
    assert (knob in [veto.knob for veto in launch.vetoes]) == (listed_in == "rejected")


@pytest.mark.parametrize(
    ("name", "knob", "basis", "evidence"),
    [
        ("unchanged_output", "BK", "code", "compiled"),
        ("no_interpreter", "BLOCK", "code", "compiled"),
        ("doubt", "BLOCK", "doubted", "interpreted"),
    ],
)
def test_a_fix_claims_a_test_only_where_one_gave_an_answer(batch, name, knob, basis, evidence):
    (launch,) = batch[name].launches
    for fix in (launch.closest, launch.smallest):
        assert (knob in fix.changed_from, fix.basis, fix.evidence) == (True, basis, evidence)


@pytest.mark.parametrize("name", ["doubt_and_no_data", "doubt_and_no_interpreter"])
def test_a_doubt_that_no_test_could_refute_is_only_shown_as_unproven(batch, name):
    (launch,) = batch[name].launches
    fix = launch.unproven_fix
    assert (launch.closest, launch.smallest, fix.changed_from, fix.recipe) == (None, None, {"BLOCK": 1024}, None)
    assert "the test gave no answer" in fix.reason


def test_operands_that_the_target_widens_are_named(batch):
    (launch,) = batch["unchanged_output"].launches
    assert "fp16 operands are stored as fp32" in causes(launch)["widened-operands"]


def test_a_dimension_that_cannot_be_tiled_is_named(batch):
    assert "BLOCK_HEADDIM" in causes(batch["head_dimension"].launches[0])["untileable-dimension"]


def test_a_tile_that_the_host_shares_is_left_to_the_author(batch):
    (launch,) = batch["host_buffer"].launches
    fix = launch.author_fix
    assert (fix.changed_from, fix.setting["BLOCK"], fix.basis, fix.recipe) == ({"BLOCK": 32}, 16, "unchecked", None)
    assert "BLOCK=32" in causes(launch)["fixed-grid"]


def test_a_pipelined_failure_explains_itself(batch):
    launch = batch["pipelined"].launches[0]
    loads = [buffer for buffer in launch.buffers if buffer.kind == "pipelined_load"]
    assert sorted((buffer.shape, buffer.dtype, buffer.copies, buffer.size) for buffer in loads) == [
        ((64, 128), "fp32", 3, 98304),
        ((128, 64), "fp32", 3, 98304),
    ]
    assert {buffer.code.split()[0] for buffer in loads} == {"left", "right"}
    assert all("kernels.py:" in buffer.source for buffer in loads)
    found = causes(launch)
    assert {"first-config", "pipeline-copies", "fp32", "half-precision-fits", "fails-next"} <= found.keys()
    assert "alignment" in causes(batch["pipelined"].launches[1])
    assert "num_stages 4 → 3 saves 65536 B" in found["knob-effect"]
    assert launch.closest.evidence == "compiled"
    assert launch.closest.edits[0].text == (
        'add triton.Config({"BM": 64, "BN": 64, "BK": 64}, num_warps=4, num_stages=4, pre_hook=clear)'
    )

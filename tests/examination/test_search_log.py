"""`SHMEMDOCTOR_DEBUG=search` logs each remedy that is sought, and each setting that is tried."""

import re

import pytest
from support import Batch, cli, since_triton, write_script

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


UNROLLED = """
    @triton.jit
    def solver(k, h, out, steps):
        rows, wide = tl.arange(0, 64)[:, None], tl.arange(0, 128)
        keys = tl.load(k + rows * 128 + wide[None, :])
        x = tl.load(h + rows * 128 + wide[None, :])
        for _ in range(steps):
            for _ in tl.static_range(3):
                x = tl.dot(tl.dot(x, tl.trans(keys)).to(tl.float16), keys).to(tl.float16)
        tl.store(out + rows * 128 + wide[None, :], x)
    a, b, c, *_ = operands(128)
    solver[(1,)](a, b, c, 8, num_stages=1)
"""


@since_triton(3, 8)
def test_a_setting_that_would_take_minutes_to_compile_is_named_and_not_compiled(tmp_path):
    (launch,) = Batch(tmp_path, {"solver": UNROLLED}, "t4")["solver"].launches
    (refusal,) = launch.unproven
    assert (launch.search, launch.closest, refusal.setting["num_warps"]) == ("cut_short", None, 1)
    assert refusal.reason.startswith("was not compiled")

"""An edit that is applied from outside runs the author's hooks as often as the launch would without it."""

import json

import pytest
from support import cli, write_script

pytestmark = pytest.mark.xdist_group("edit_hooks")
SCRIPT = """
    import json
    if "STAND_IN" in os.environ:
        from stand_in_gpu import launches
    device, calls = "cpu" if "STAND_IN" in os.environ else "cuda", []

    def seed(given):
        calls.append("heuristic")
        return given["M"]

    function = triton.jit(matmul.fn)
    function.add_pre_run_hook(lambda *_, **__: calls.append("before run"))
    hooked = triton.autotune([tile(32, 32, 1024, 1, pre_hook=lambda _: calls.append("hook"))], key=[])(
        triton.heuristics({"K": seed})(function)
    )
    zeroing = triton.autotune([tile(16, 16, 256, 9), tile(16, 16, 256, 10)], key=["M"], reset_to_zero=["c"])(matmul)
    seen = {"calls": [], "zeroed": []}
    for dtype in (torch.half, torch.half, torch.float32)[: 3 if device == "cpu" else 1]:
        calls.clear()
        try:
            hooked[tiles](*operands(2048, dtype, device)[:-1])
        except triton.OutOfResources:
            calls.append("refused")
        seen["calls"].append(sorted(calls))
    for size in (256, 256, 512):
        a, b, c, *sizes = operands(size, device=device)
        zeroing[tiles](a, b, c.fill_(1), *sizes)
        seen["zeroed"].append(device == "cpu" and not c.any())
    if device == "cpu":
        print(json.dumps(seen | {"launches": launches}))
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hooks")
    script = write_script(folder, SCRIPT)
    written = cli(
        "check", "-d", "rtx4090", "--prefer", "closest", "--retile", "--write-fixes", "f.toml", script, cwd=folder
    )
    assert "wrote 2 fixes" in written.err
    result = cli("run", "--fixes", "f.toml", script, cwd=folder, STAND_IN="rtx4090", TRITON_CACHE_DIR=folder / "triton")
    assert (result.code, result.err.count(" is launched with "), "healed" in result.err) == (0, 2, False), result.err
    return json.loads(result.out)


def test_each_hook_runs_once_at_the_first_launch_and_at_a_later_one(seen):
    assert seen["calls"][:2] == [["before run", "heuristic", "hook"]] * 2
    assert seen["launches"][0]["BM"] * seen["launches"][0]["BN"] * seen["launches"][0]["BK"] < 32 * 32 * 1024


def test_they_also_run_once_where_the_edit_does_not_reach_the_launch(seen):
    assert seen["calls"][2] == ["before run", "heuristic", "hook", "refused"]


def test_an_argument_is_reset_to_zero_where_the_autotuner_would_have_tuned(seen):
    assert seen["zeroed"] == [True, False, True]

"""`fastest` is found with the real compiler, and judged against times that were recorded on an H100."""

import json

import pytest
from support import ROOT, Batch, cli, write_script

from shmemdoctor.report.advice import brief
from shmemdoctor.store.fixes import read_fixes

pytestmark = pytest.mark.xdist_group("fastest")
TIMED = ROOT / "benchmarks/timed"
LARGE = "matmul[tiles](*operands(2048), BM=128, BN=128, BK=256, num_stages=2)"
SEGMENTS = """
    @triton.jit
    def segments(a, b, c, ends, BM: tl.constexpr, BK: tl.constexpr):
        rows, inner = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, BK)
        total = tl.zeros((BM, 64), tl.float32)
        for start in range(0, tl.load(ends), BK):
            left = tl.load(a + rows * 4096 + start + inner[None, :])
            total += tl.dot(left, tl.load(b + (start + inner[:, None]) * 64 + tl.arange(0, 64)[None, :]))
        tl.store(c + rows * 64 + tl.arange(0, 64)[None, :], total)
    a, b = (torch.randn(4096, size, device="cuda", dtype=torch.half) for size in (4096, 64))
    ends = torch.tensor([4096], device="cuda", dtype=torch.int32)
    segments[lambda meta: (4096 // meta["BM"],)](a, b, torch.empty(4096, 64, device="cuda"), {ends}, 64, 256, num_stages=3)
"""


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    bodies = {
        "tiny": "matmul[tiles](*operands(128), BM=32, BN=32, BK=128, num_stages=9)",
        "idle": "matmul[tiles](*operands(512), BM=128, BN=128, BK=64, num_stages=5)",
        "few_rows": "a, b, c, *_ = operands(4096)\nmatmul[tiles](a, b, c, 16, 256, 4096, BM=128, BN=128, BK=64, num_stages=5)",
        "one_stage": "matmul[tiles](*operands(2048), BM=128, BN=128, BK=256, num_stages=1)",
        "autotuned": """
            tuned = triton.autotune([tile(128, 128, 256, 2), tile(128, 128, 256, 3)], key=[])(matmul)
            tuned[tiles](*operands(2048))
        """,
        "known_length": SEGMENTS.format(ends="ends"),
        "unknown_length": SEGMENTS.format(ends="copied(ends)"),
    }
    return Batch(tmp_path_factory.mktemp("fastest"), bodies)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("matmul_float16", "BM=128 BN=128 BK=128 num_warps=4 num_stages=4"),
        ("attention_forward_128", "BM=64 BN=256 num_warps=4 num_stages=2"),
    ],
)
def test_the_recommendation_is_near_the_best_recorded_time(name, start):
    table = json.loads((TIMED / "times" / f"{name}.json").read_text())
    script, argument = table["command"]
    result = cli("check", "-d", "h100", "--format", "json", TIMED / script, argument, *start.split())
    (launch,) = result.json["runs"][0]["launches"]
    rows = [row for row in table["rows"] if "ms" in row]
    written, chosen = launch["configs"][0]["setting"], launch[launch["recommended"]]["setting"]
    best = min(
        row["ms"] for row in rows if all(v <= written[k] for k, v in row["setting"].items() if k.startswith("B"))
    )
    (time,) = [row["ms"] for row in rows if row["setting"].items() <= chosen.items()]
    assert time / best < 1.2
    assert (launch["fastest"]["speed"]["method"], launch["fastest"]["speed"]["card"]) == ("estimated", "H100")


def test_a_launch_too_short_to_gain_keeps_the_closest_setting(batch):
    (launch,) = batch["tiny"].launches
    assert (launch.recommended, launch.fastest.setting) == ("closest", launch.closest.setting)


def test_stages_go_up_and_tiles_never_do(batch):
    (launch,) = batch["one_stage"].launches
    assert (launch.recommended, launch.closest.setting["num_stages"]) == ("fastest", 1)
    assert launch.fastest.setting["num_stages"] > 1
    assert launch.fastest.setting["BK"] < 256
    assert max(launch.fastest.setting["BM"], launch.fastest.setting["BN"]) <= 128
    assert launch.fastest.basis in ("code", "code_and_test")


def test_a_launch_that_leaves_the_gpu_idle_is_pointed_out(batch):
    assert "leaves most of the GPU idle" in brief(batch["idle"].launches[0], [batch["idle"].device])
    assert "idle" not in brief(batch["one_stage"].launches[0], [batch["one_stage"].device]).partition("fix:")[2]


def test_a_small_first_launch_does_not_get_tiles_that_would_be_slow_at_a_large_one(batch):
    setting = batch["few_rows"].launches[0].fix.setting
    assert setting["BM"] * setting["BN"] >= 32 * 32


def test_an_autotuner_gets_tiles_below_those_that_it_lists(batch):
    (launch,) = batch["autotuned"].launches
    assert launch.fix is launch.fastest
    assert launch.fix.edits[0].text.startswith("add triton.Config(")


def test_a_loop_whose_length_was_never_computed_falls_back_and_says_so(batch):
    assert batch["known_length"].launches[-1].fastest
    launch = batch["unknown_length"].launches[-1]
    assert (launch.fastest, launch.recommended, launch.fix) == (None, "closest", launch.closest)
    assert "length of one of its loops" in launch.unmodelled


def test_the_preference_decides_what_is_shown_first_and_written(tmp_path):
    script, changes = write_script(tmp_path, LARGE), {}
    for prefer in ("", "closest", "smallest"):
        fixes, flags = tmp_path / f"{prefer}.toml", ["--prefer", prefer] * bool(prefer)
        result = cli("check", "-d", "rtx4090", "--retile", "--write-fixes", fixes, *flags, script)
        (entry,), text = read_fixes(fixes).edits, " ".join(result.out.split())
        assert f"faster: {entry.change.replace('->', '→')}. It then needs" in text
        assert ("By an estimate for the RTX 4090, it is" in text) == (not prefer)
        changes[prefer] = entry.recipe.change
    assert changes["smallest"]["BK"] == 16
    assert len(set(map(str, changes.values()))) == 3
    assert cli("check", "-d", "rtx4090", "--fixes", tmp_path / ".toml", script).code == 0


@pytest.mark.parametrize("command", ["check", "run"])
def test_an_unknown_preference_is_refused(tmp_path, command):
    result = cli(command, "--prefer", "quickest", write_script(tmp_path, ""))
    assert result.code == 2
    assert "--prefer takes fastest, closest or smallest, not 'quickest'" in result.err


def test_the_settings_file_may_hold_the_preference(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.shmemdoctor]\nprefer = "smallest"\n')
    result = cli("check", "-d", "rtx4090", "--format", "json", write_script(tmp_path, LARGE), cwd=tmp_path)
    assert result.json["runs"][0]["launches"][0]["recommended"] == "smallest"


def test_each_size_is_launched_with_the_fix_that_was_shown_for_it(tmp_path):
    body = """
        for rows in (1, 4096, *map(int, sys.argv[1:])):
            a, b = (torch.randn(*shape, dtype=torch.half, device="cuda") for shape in ((rows, 1024), (1024, 1024)))
            matmul[tiles](a, b, torch.empty_like(a), rows, 1024, 1024, BM=128, BN=128, BK=128, num_stages=3)
    """
    script, check = write_script(tmp_path, body), ("check", "-d", "l4", "--format", "json")
    launches = cli(*check, "--retile", "--write-fixes", tmp_path / "f.toml", script).json["runs"][0]["launches"]
    tiny, large = (one[one["recommended"]]["setting"] for one in launches)
    assert tiny["BM"] < large["BM"]
    applied = cli(*check, "--quick", "--fixes", tmp_path / "f.toml", script, 4097).json["runs"][0]["launches"]
    settings = [{**one["constants"], **one["configs"][0]["setting"]} for one in applied]
    assert settings[:2] == [tiny, large]
    assert [one["verdict"] for one in applied] == ["fits"] * 3

"""Helion's kernels. Those with the real Helion download it: `pytest -m download`."""

import json
import os
import re

import pytest
from support import HELION_RELEASE, SCRIPTS, cli, install_helion, line_of, pytest_in, write_script

pytestmark = pytest.mark.xdist_group("helion")
KERNELS = "import helion, helion_kernels as k; from helion import Config\n"
OVERSIZED = """
a = k.halves(256, 256)
deep = Config(block_sizes=[16, 256, 64], num_stages=5)
helion.kernel(k.matmul, config=deep)(a, a)
stages = [Config(block_sizes=[16, 16, 1024], num_stages=3, num_warps=warps) for warps in (4, 2)]
helion.kernel(k.matmul, configs=stages)(k.halves(16, 4096), k.halves(4096, 16))
wide = Config(block_sizes=[32, 32, 1024], num_stages=1)
try:
    helion.kernel(k.product_by_blocks, config=wide)(k.halves(32, 2048), k.halves(2048, 32))
except Exception:
    pass
"""
CHOSEN = """
from helion.autotuner import FiniteSearch
from helion.autotuner.base_search import BaseAutotuner

a, deep = k.halves(256, 256), [Config(block_sizes=[16, 256, 64], num_stages=stages) for stages in (5, 6, 7)]

class Preset(BaseAutotuner):
    def autotune(self, *, skip_cache=False):
        return deep[0]

helion.kernel(k.matmul, autotuner_fn=lambda *_, **__: Preset())(a, a)
helion.kernel(k.matmul, autotuner_fn=lambda bound, given, **_: FiniteSearch(bound, given, deep[1:]))(a, a)
os.environ["HELION_AUTOTUNER"] = "PatternSearch"  # the usual one needs scikit-learn
helion.kernel(k.softmax, autotune_cache="AOTAutotuneCache")(a)
"""
SEARCHES = """
x, odd = k.halves(256, 256), k.halves(255, 255)
small, deep = Config(block_sizes=[16, 16, 16]), Config(block_sizes=[16, 256, 64], num_stages=5)
helion.kernel(k.matmul, autotune_config_overrides=dict(deep))(x, x)  # overridden
helion.kernel(k.matmul, autotune_config_filter=lambda _: deep, configs=[small, small])(x[:32], x)  # filtered
reused = helion.kernel(k.matmul, static_shapes=False)
reused(odd, odd)
reused(x, x)  # reused
listed = helion.kernel(k.matmul, configs=[deep, small], static_shapes=False)
listed(odd, odd)
listed(x, x)  # inherits
winner = helion.kernel(k.scaled).autotune((x, 2.0))
helion.kernel(k.scaled, config=winner)(x, 2.0), helion.kernel(k.scaled, config=winner)(odd, 2.0)  # handed on
rows = helion.kernel(k.scaled, static_shapes=False)
rows(odd, 2.0), rows(x, 2.0)  # needs no more
baseline = lambda given, _: helion.kernel(k.matmul, config=deep)(given[:128], given)  # own baseline
helion.kernel(k.scaled, autotune_baseline_fn=baseline)(x, 2.0)
thin = [Config(block_sizes=[1, width]) for width in (1, 2)]
helion.kernel(k.product_at_once, configs=thin)(k.halves(64, 8192), k.halves(8192, 64))  # no baseline
invalid, too_large = Config(block_sizes=[3, 16, 16]), Config(block_sizes=[2048, 2048, 16])
helion.kernel(k.matmul, configs=[invalid, too_large, small])(k.halves(4096, 16), k.halves(16, 4096))  # not compiled
crowded = [Config(block_sizes=[16, 16], pid_type="persistent_blocked", num_sm_multiplier=times) for times in (64, 1)]
helion.kernel(k.two_passes, configs=crowded)(k.halves(1 << 18))  # not launched
"""
FITTING = """
from triton.runtime.errors import OutOfResources
from shmemdoctor.languages.helion.tiles import doubts_about

ones = torch.ones(64, device="cuda")
result = helion.kernel(k.doubled_in_place, configs=[Config(block_sizes=[16]), Config(block_sizes=[32])])(ones)
assert (ones.sum().item(), result.sum().item()) == (128, 192)
x, small, deep = k.halves(256, 256), Config(block_sizes=[16, 16, 16]), Config(block_sizes=[16, 256, 64], num_stages=5)
helion.kernel(k.matmul, configs=[deep, small])(x, x)
helion.kernel(k.softmax)(x)
norm = helion.kernel(k.layer_norm, config=Config(block_sizes=[1]), static_shapes=False)
for rows in (64, 128, 64):
    norm(x[:rows], x[0])
try:
    helion.kernel(k.matmul, config=deep)(x[:128], x)
except OutOfResources:
    helion.kernel(k.matmul, config=small)(x[:128], x)
helion.kernel(k.attention, config=Config(block_sizes=[1, 16, 16]))(*[k.halves(2, 64, 64)] * 3)

doubted = {k.partial_sums: 0, k.from_tile_start: 1, k.sized_by_helper: 0, k.scaled_by_tile: 1, k.sum_of_maxima: 1}
for function, index in doubted.items():
    assert list(doubts_about(helion.kernel(function).bind((x,)))) == [f"block_sizes[{index}]"], function
assert "block_sizes[1]" in doubts_about(helion.kernel(k.scanned_by_tile).bind((x,)))
assert not doubts_about(helion.kernel(k.attention).bind((k.halves(2, 64, 64),) * 3))
try:
    helion.kernel(k.softmax, config=Config(block_sizes=[3]))(x)
except Exception:
    pass
"""


def check(script, library, *options):
    path = os.pathsep.join(filter(None, (str(library), os.environ.get("PYTHONPATH"))))
    result = cli(
        "check", "-d", "rtx4090", "--format", "json", *options, script.name, cwd=script.parent, PYTHONPATH=path
    )
    (run,) = result.json["runs"]
    return result.code, run


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return install_helion(tmp_path_factory.mktemp("helion"))


@pytest.fixture(scope="module")
def oversized(library, tmp_path_factory):
    script = write_script(tmp_path_factory.mktemp("oversized"), KERNELS + OVERSIZED)
    code, run = check(script, library, "--prefer", "closest", "--retile", "--write-fixes", "fixes.toml")
    assert (code, run["gaps"]) == (1, [])
    return script, run["launches"]


@pytest.fixture(scope="module")
def fitting(library, tmp_path_factory):
    return check(write_script(tmp_path_factory.mktemp("fitting"), KERNELS + FITTING), library, "--quick")[1]


@pytest.mark.download
def test_a_launch_counts_once_and_points_at_the_users_lines(oversized):
    script, launches = oversized
    names = [(one["kernel"], one["language"], one["version"], one["verdict"]) for one in launches]
    assert names == [(name, "helion", HELION_RELEASE, "fails") for name in ("matmul", "matmul", "product_by_blocks")]
    first = launches[0]
    assert first["required"] == 4 * (16 * 64 + 64 * 256) * 2
    assert (first["site"], first["caller"]) == (line_of(script, "deep = "), line_of(script, "config=deep"))
    loads = {one["code"] for one in first["buffers"] if one["copies"] > 1}
    assert [code.endswith("# the product") for code in loads] == [True]
    assert not any(text in json.dumps(launches) for text in ("/inductor/", "_helion_matmul", "launcher.py"))


@pytest.mark.download
def test_a_fix_is_an_edit_of_the_config(oversized):
    script, (deep, listed, _) = oversized
    assert deep["closest"]["edits"] == [
        {"site": line_of(script, "deep = "), "text": "write num_stages=3 in this config"}
    ]
    assert "block_sizes=[16, " in deep["smallest"]["edits"][0]["text"]
    assert (deep["smallest"]["basis"], deep["smallest"]["shared"] < deep["closest"]["shared"]) == ("option", True)
    assert [config["fits"] for config in listed["configs"]] == [False, False]
    assert listed["closest"]["changed_from"] == {"num_stages": 3}


@pytest.mark.download
def test_a_kernel_with_no_config_is_given_a_short_one_that_needs_what_was_measured(library, tmp_path):
    call = KERNELS + "helion.kernel(k.product_at_once, {})(*[k.halves(1024, 1024)] * 2)"
    _, run = check(write_script(tmp_path, call.format('autotune_effort="none"')), library, "--prefer", "closest")
    fix = run["launches"][0]["closest"]
    argument = fix["edits"][0]["text"].removeprefix("pass ").removesuffix(" to helion.kernel")
    assert "indexing" not in argument
    code, run = check(write_script(tmp_path, call.format(argument)), library, "--quick")
    assert (code, run["launches"][0]["required"], run["compilations"]) == (0, fix["shared"], 0)


@pytest.mark.download
def test_a_block_size_that_shapes_the_result_is_not_turned(oversized):
    by_blocks = oversized[1][2]
    assert by_blocks["closest"]["edits"][0]["text"] == "write block_sizes=[32, 32, 512] in this config"
    assert by_blocks["smallest"]["changed_from"].keys() <= {"block_sizes[2]", "num_warps"}
    assert [list(one["changed_from"]) for one in by_blocks["unproven"]] == [["block_sizes[0]"], ["block_sizes[1]"]]


@pytest.mark.download
def test_written_fixes_give_the_kernels_that_were_measured(oversized, library):
    script, launches = oversized
    # In a child that imports Helion first, the tool joins while Helion is only half loaded.
    child = "import helion, runpy; runpy.run_path('script.py')"
    body = f"import subprocess; subprocess.run([sys.executable, '-c', {child!r}], check=True)"
    code, run = check(write_script(script.parent, body, "parent.py"), library, "--quick", "--fixes", "fixes.toml")
    assert (code, run["warnings"], run["compilations"]) == (0, [], 0)  # the search has left them in the cache
    assert [one["required"] for one in run["launches"]] == [one["closest"]["shared"] for one in launches]
    assert [one["site"] for one in run["launches"]] == [one["site"] for one in launches]


@pytest.mark.download
def test_listed_configs_dynamic_shapes_and_fallbacks_are_followed(fitting):
    launches = [(one["kernel"], one["verdict"], len(one["configs"])) for one in fitting["launches"]]
    assert launches == [
        ("doubled_in_place", "fits", 2),
        ("matmul", "fits", 2),
        ("softmax", "fits", 1),
        ("layer_norm", "fits", 1),
        ("matmul", "fits", 1),
        ("attention", "fits", 1),
    ]


@pytest.mark.download
def test_an_open_search_is_autotuned_though_one_config_is_measured(fitting):
    (searched,) = [one for one in fitting["launches"] if one["kernel"] == "softmax"]
    assert (searched["autotuned"], len(searched["configs"])) == (True, 1)


@pytest.fixture(scope="module")
def searches(library, tmp_path_factory):
    """Gives the verdicts and the gaps of the line with a comment."""
    script = write_script(tmp_path_factory.mktemp("searches"), KERNELS + SEARCHES)
    _, run = check(script, library, "--quick")

    def at(comment):
        line = line_of(script, f"# {comment}")
        verdicts = [one["verdict"] for one in run["launches"] if one["caller"] == line]
        return verdicts, [gap for gap in run["gaps"] if gap.startswith(f"{line}:")]

    return at


@pytest.mark.download
@pytest.mark.parametrize(
    ("comment", "reason"),
    [
        ("overridden", "starts from no config that fits"),
        ("reused", "reuses the winner"),
        ("inherits", "reuses the autotune winner"),
        ("handed on", "an autotune for other arguments"),
    ],
)
def test_a_winner_that_is_not_shown_to_fit_is_a_gap(searches, comment, reason):
    (gap,) = searches(comment)[1]
    assert reason in gap


@pytest.mark.download
def test_other_sizes_that_need_no_more_are_no_gap(searches):
    assert searches("needs no more") == (["fits", "fits"], [])


@pytest.mark.download
@pytest.mark.parametrize("comment", ["filtered", "own baseline", "no baseline"])
def test_what_would_end_the_autotuner_fails(searches, comment):
    assert "fails" in searches(comment)[0]


@pytest.mark.download
@pytest.mark.parametrize("comment", ["not compiled", "not launched"])
def test_a_config_that_the_autotuner_skips_is_no_failure(searches, comment):
    assert searches(comment) == (["fits"], [])


@pytest.mark.download
def test_what_is_not_measured_is_said(fitting):
    # The script's own assertions have held, or it would have died before its last call.
    (gap,) = fitting["gaps"]
    assert "softmax was not measured, since Helion failed with InvalidConfig" in gap


@pytest.mark.download
def test_the_config_that_the_programs_own_autotuner_picks_is_the_one_measured(library, tmp_path):
    """vLLM's kernels take theirs from a table in this way."""
    _, run = check(write_script(tmp_path, KERNELS + CHOSEN), library, "--quick")
    launches = [
        (one["verdict"], [config["setting"]["num_stages"] for config in one["configs"]]) for one in run["launches"]
    ]
    assert (launches[:2], launches[2][0]) == ([("fails", [5]), ("fails", [6, 7])], "fits")
    assert (run["gaps"], run["warnings"]) == ([], [])


@pytest.mark.download
def test_a_search_of_the_programs_own_is_no_pass(library, tmp_path):
    body = "from helion.autotuner.base_search import BaseSearch\nclass Own(BaseSearch): pass\n"
    body += "helion.kernel(k.softmax, autotuner_fn=lambda bound, given, **_: Own(bound, given))(k.halves(64, 64))"
    code, run = check(write_script(tmp_path, KERNELS + body), library, "--quick")
    assert (code, ["a search of the program's own" in gap for gap in run["gaps"]]) == (3, [True])


@pytest.mark.download
def test_a_sweep_finds_the_size_that_fails(library, tmp_path):
    body = "x = k.halves(n := int(sys.argv[1]), n)\n"
    body += "helion.kernel(k.matmul, config=Config(block_sizes=[16, 256, 64], num_stages=5))(x, x)"
    script = write_script(tmp_path, KERNELS + body)
    words = ("check", "-d", "rtx4090", "--quick", "--format", "json", "--sweep", "N=255,256", script, "{N}")
    result = cli(*words, PYTHONPATH=library)
    assert (result.code, [run["verdict"] for run in result.json["runs"]]) == (1, ["fits", "fails"])


@pytest.mark.download
def test_the_pytest_plugin_fails_the_test_that_overflows(library, tmp_path):
    call = "helion.kernel(k.matmul, config=Config(block_sizes=[16, 256, 64], num_stages={}))(*[k.halves(256, 256)] * 2)"
    tests = "".join(f"def test_with_{stages}(): {call.format(stages)}\n" for stages in (3, 5))
    write_script(tmp_path, KERNELS + tests, "test_products.py")
    result = pytest_in(tmp_path, "--shmem-device", "rtx4090", PYTHONPATH=library)
    assert (result.code, "1 failed, 1 fit" in result.out) == (1, True), result.out + result.err


@pytest.fixture(scope="module")
def heal(library, tmp_path_factory):
    folder = tmp_path_factory.mktemp("healing")
    caches = {name: folder / name for name in ("SHMEMDOCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
    # Only this process has the stand-in for the driver.
    quiet = {"HELION_AUTOTUNE_BENCHMARK_SUBPROCESS": 0, "HELION_AUTOTUNE_PROGRESS_BAR": 0}
    quiet["HELION_AUTOTUNE_ACCURACY_CHECK"] = 0  # and it computes nothing

    def run(*kinds):
        words = ("run", SCRIPTS / "helion_healed.py", "stand-in", *kinds)
        result = cli(*words, PYTHONPATH=library, **caches, **quiet)
        assert result.code == 0, result.err
        return result

    return run


@pytest.mark.download
def test_run_heals_a_launch_without_repeating_its_host_code(heal):
    """The script asserts that its argument was doubled once."""
    result = heal("changes_its_argument", "wide", "own_fallback", "no_config_fits")
    stages = {kind: [one["stages"] for one in launches][-2:] for kind, launches in result.json.items()}
    assert stages == {"changes_its_argument": [3, 3], "wide": [1, 1], "own_fallback": [2, 2], "no_config_fits": [3, 3]}
    assert re.search(r"healed matmul: now \d+ B, \d+ B swapped", result.err)
    again = heal("changes_its_argument", "own_launcher")
    assert "healed doubled_product as remembered: " in again.err
    assert [one["stages"] for one in again.json["own_launcher"]] == [3, 3]


@pytest.mark.download
def test_run_heals_a_finite_search_that_the_program_has_made_itself(heal):
    result = heal("own_list")
    assert [one["stages"] for one in result.json["own_list"]][-2:] == [3, 3]
    assert "stages 5 -> 3" in result.err


def test_a_release_whose_hook_has_moved_is_a_gap(tmp_path):
    (tmp_path / "library/helion").mkdir(parents=True)
    (tmp_path / "library/helion/__init__.py").write_text("class Config: pass\n")
    script = write_script(tmp_path, 'import helion\ncopied(torch.ones(64, device="cuda"))')
    code, run = check(script, tmp_path / "library")
    (gap,) = run["gaps"]
    assert (code, [one["verdict"] for one in run["launches"]]) == (3, ["fits"])
    assert "Helion 1.0.0, 1.4.0, 1.5.1 and 1.6.1 are known to work" in gap

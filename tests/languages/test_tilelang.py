"""TileLang's kernels, with the real TileLang. Most of these download it: `pytest -m download -k tilelang`."""

import ast
import functools
import json
import os
import shutil
import subprocess
import sys

import pytest
from support import SCRIPTS, TILELANG_RELEASES, Batch, cli, line_of, pytest_in, releases, tilelang_paths, write_script

from shmemdoctor.devices import find_device
from shmemdoctor.languages.tilelang.compilation import reason_of
from shmemdoctor.languages.tilelang.factories import tied_arguments
from shmemdoctor.languages.tilelang.language import LANGUAGE
from shmemdoctor.languages.tilelang.launch import schedule_of
from shmemdoctor.store.fixes import read_fixes
from shmemdoctor.system.monkeypatches import Monkeypatches

pytestmark = pytest.mark.xdist_group("tilelang")
with_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="swap needs nvcc, as TileLang does")
TUNED = """
    configs = [dict(depth=256, stages=2), dict(depth=128, stages=4), dict(depth=100, stages=1), {extra}]
    tuned = tilelang.autotune(configs=configs)(product)
    tuned(1024)(*halves())
"""
FROM_KERNEL = "tilelang.autotuner.AutoTuner.from_kernel({}, [dict({})]).set_compile_args(out_idx=[-1]).run()"
BODIES = {
    "deep": """
        a, b = halves()
        kernel = product(1024)
        assert kernel(a, b).shape == (100, 1024)
        print(float(a.sum()))
    """,
    "hopper": "product(1024, stages=4)(*halves())",
    "tuned": TUNED.format(extra="").replace("dict(depth=100, stages=1), ", ""),
    "one_fits": TUNED.format(extra="dict(depth=64, stages=2)"),
    "eager": "assert reversed_rows(torch.ones(512, 128, device='cuda')).shape == (512, 128)",
    "vouched": "reversed_rows(torch.ones(512, 128, device='cuda'))",
    "nameless": "staged_copy(1024, 128)(torch.ones(1024, 128, device='cuda'))",
    "compiled": """
        function = undecorated(1024)
        tilelang.compile(function, out_idx=[-1])(*halves(128))
    """,
    "from_kernel": FROM_KERNEL.format("undecorated", "n=1024, stages=2"),
    "wrapped": FROM_KERNEL.format("lambda tile: undecorated(1024, tile)", "tile=64"),
    "with_object": "tilelang.autotune(configs=[dict(stages=2, threads=(128,))])(product)(1024)",
    "reworked": "tilelang.compile(undecorated(1024).with_attr('note', 1), out_idx=[-1])(*halves(128))",
    "literal": """
        @tilelang.jit(out_idx=[-1])
        def fixed_stages(n):
            return undecorated(n)
        fixed_stages(1024)(*halves(128))
    """,
    "tied": "tilelang.compile(undecorated(1024, tile=128, stages=1), out_idx=[-1])(*halves(128))",
    "changeable": """
        function = undecorated(1024)
        T.clear = lambda buffer: T.fill(buffer, 1)
        tilelang.compile(function, out_idx=[-1])(*halves(128))
    """,
    "decides": "if product(1024, stages=1)(*halves()).sum() > 0:\n    overflow()",
    "amd": "try: product(1024)\nexcept Exception: copied(torch.ones(8, device='cuda'))",
}


def healed(folder, release, arch, *scenes):
    caches = {"TILELANG_CACHE_DIR": str(folder / "theirs"), "SHMEMDOCTOR_CACHE_DIR": str(folder / "ours")}
    environment = os.environ | caches | {"PYTHONPATH": os.pathsep.join(tilelang_paths(release))}
    command = [sys.executable, SCRIPTS / "tilelang_healed.py", str(arch), *scenes]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


@pytest.fixture(scope="module", params=releases(TILELANG_RELEASES, in_ci=["0.1.16"]))
def batch(request, tmp_path_factory):
    bodies = {name: f"if True:\n{body}" if body.startswith("\n") else body for name, body in BODIES.items()}
    bodies = {name: f"import tilelang\nfrom tiled import *\n{body}" for name, body in bodies.items()}
    devices, tune = {"hopper": "h100", "amd": "mi300x"}, {"vouched": ("tile",), "tied": ("tile", "columns")}
    return Batch(
        tmp_path_factory.mktemp("tilelang"), bodies, devices=devices, tune=tune, paths=tilelang_paths(request.param)
    )


@pytest.mark.download
def test_a_kernel_fails_at_the_users_line_with_its_named_buffers_and_a_fix(batch):
    (launch,), gaps = batch["deep"].launches, batch["deep"].gaps
    assert (launch.language, launch.verdict, launch.required, gaps) == ("tilelang", "fails", 131072, ())
    assert launch.site.endswith(batch.line("deep", "kernel(a, b)"))
    assert {(one.name, one.copies, one.size) for one in launch.buffers} == {("left", 2, 65536), ("right", 2, 65536)}
    assert sorted(one.offset for one in launch.buffers) == [0, 65536]
    assert (launch.fix.setting["stages"], launch.fix.shared, launch.fix.basis) == (1, 65536, "schedule")
    assert launch.fix.edits[0].site.endswith(batch.line("deep", "product(1024)"))


@pytest.mark.download
@with_nvcc
def test_check_builds_the_heal_that_run_makes(tmp_path):
    bodies = {"both": "from tiled import *\nproduct(1024)(*halves())\n" + BODIES["nameless"]}
    deep, wide = Batch(tmp_path, bodies, heals=True, paths=tilelang_paths("0.1.16"))["both"].launches
    assert (deep.heal.stages, deep.heal.shared, deep.heal.swapped) == (1, 65536, 0)
    assert (wide.heal.shared, wide.heal.swapped, wide.unhealed) == (101376, 30720, None)


@pytest.mark.download
def test_static_barriers_count_against_the_limit_and_not_in_the_error(batch):
    (launch,) = batch["hopper"].launches
    assert (launch.required, launch.error.split()[-1]) == (262144 + 1024, "262144")


@pytest.mark.download
def test_an_autotuners_configs_are_one_launch(batch):
    (failing,), (fitting,) = batch["tuned"].launches, batch["one_fits"].launches
    assert [config.shared for config in failing.configs] == [131072, 131072]
    assert failing.fix.edits[0].text == "add the config dict(depth=128, stages=3)"
    assert (fitting.verdict, fitting.required) == ("fits", 32768)


@pytest.mark.download
def test_a_tile_is_turned_only_when_it_is_named_and_is_then_called_untested(batch):
    (plain,), (vouched,) = batch["eager"].launches, batch["vouched"].launches
    assert (plain.required, plain.fix, batch["eager"].gaps) == (131072, None, ())
    assert (vouched.fix.setting["tile"], vouched.fix.basis) == (128, "vouched")
    assert "untested" in vouched.fix.reason
    (hint,) = [cause.message for cause in plain.causes if cause.code == "untried-tiles"]
    assert hint.endswith("check again with --tune tile")


@pytest.mark.download
def test_a_function_called_main_is_reported_by_its_factory_and_a_size_is_no_tile(batch):
    (launch,) = batch["nameless"].launches
    (hint,) = [cause.message for cause in launch.causes if cause.code == "untried-tiles"]
    assert (launch.kernel, hint.partition("again with ")[2]) == ("staged_copy", "--tune rows")


@pytest.mark.download
def test_a_factory_with_no_decorator_is_called_again_too(batch):
    (launch,), (tuned,) = batch["compiled"].launches, batch["from_kernel"].launches
    (edit,) = launch.fix.edits
    assert (launch.kernel, launch.fix.shared, edit.text) == ("undecorated", 65536, "pass stages=1 to undecorated")
    assert edit.site.endswith(batch.line("compiled", "function = "))
    assert tuned.fix.edits[0].text == "add the config dict(n=1024, stages=1)"


@pytest.mark.download
@pytest.mark.parametrize("name", ["wrapped", "reworked", "changeable"])
def test_no_fix_is_given_where_another_argument_would_not_give_the_measured_kernel(batch, name):
    (launch,) = batch[name].launches
    assert (launch.required, launch.fix) == (131072, None)
    assert [one.message.split()[-1] for one in launch.causes if one.code == "unsearched"] == ["tilelang.jit"]


@pytest.mark.download
def test_stages_that_are_no_argument_are_said_to_be_unsearched(batch):
    (launch,) = batch["literal"].launches
    assert [one.message.split()[-1] for one in launch.causes if one.code == "unsearched"] == ["T.Pipelined"]


@pytest.mark.download
def test_a_tile_from_which_the_factory_works_out_another_argument_is_not_turned(batch):
    (launch,) = batch["tied"].launches
    assert (launch.required, launch.fix) == (131072, None)


@pytest.mark.download
def test_a_config_that_holds_an_object_is_not_printed_without_it(batch):
    (launch,) = batch["with_object"].launches
    assert launch.fix.edits[0].text == "add a copy of the config dict(stages=2, ...) with stages=1"


@pytest.mark.download
def test_what_cannot_be_known_is_no_pass(batch):
    assert batch["decides"].verdict != "fits"
    assert any("not measured for AMD" in gap.message for gap in batch["amd"].gaps)


@pytest.mark.download
def test_fixes_and_baselines_serve_it(tmp_path):
    path = os.pathsep.join(tilelang_paths("0.1.16"))
    script = write_script(tmp_path, "from tiled import *\nn = int(sys.argv[1])\nproduct(n)(*halves(n=n))")

    def check(*words):
        return cli("check", "-d", "rtx4090", *words, cwd=tmp_path, PYTHONPATH=path)

    assert check("--retile", "--write-fixes", "f.toml", "--write-baseline", "b.json", script, 1024).code == 0
    assert 'language = "tilelang"' in (tmp_path / "f.toml").read_text()
    assert '"language": "tilelang"' in (tmp_path / "b.json").read_text()
    fixed = check("--fixes", "f.toml", "--sweep", "N=1024,2048", script, "{N}")
    assert (fixed.code, "product is built with stages 2 -> 1" in fixed.err) == (0, True), fixed.out
    stale = cli("check", "-d", "a10", "--quick", "--fixes", "f.toml", script, 1024, cwd=tmp_path, PYTHONPATH=path)
    assert (stale.code, "is for sm_89, and this GPU is sm_86" in " ".join(stale.out.split())) == (1, True), stale.out


@pytest.mark.download
def test_healing_lowers_the_stages_of_the_function_itself(tmp_path):
    seen, said = healed(tmp_path, "0.1.16", 89, "deep", "literal", "caught", "no_config")
    assert seen.pop("deep") == [98304] * 3 + [131072]  # the last is the kernel that the program holds
    assert set(seen.pop("no_config")) == {65536, 98304}
    assert seen == {"literal": [65536], "caught": [32768]}
    assert ("healed gemm: now 98304 B, stages 4 -> 3\n" in said, "run --always gemm" in said) == (True, True)
    assert sorted(read_fixes(tmp_path / "fixes.toml").healed) == ["gemm", "main"]


@pytest.mark.download
@with_nvcc
def test_healing_swaps_before_any_kernel_of_a_function_has_run(tmp_path):
    seen, said = healed(tmp_path, "0.1.16", 89, "several")
    assert (seen["several"].count("counted"), seen["several"].count(101376), said.count("B swapped")) == (2, 2, 1)


@pytest.mark.download
@pytest.mark.exhaustive
def test_healing_keeps_the_names_and_wrappers_and_stays_out_of_dynamo(tmp_path):
    seen, _ = healed(tmp_path, "0.1.16", 89, "nameless", "wrapped", "compiled")
    assert seen["compiled"].pop() < 100  # so many frames has Dynamo compiled
    assert seen == {"nameless": [65536], "wrapped": ["own", 98304], "compiled": [65536]}
    assert sorted(read_fixes(tmp_path / "fixes.toml").healed) == ["gemm", "pipelined_copy"]
    assert healed(tmp_path, "0.1.16", 89, "insisted")[0] == {"insisted": [65536]}
    assert list(read_fixes(tmp_path / "fixes.toml").always_healed) == ["product"]


@pytest.mark.download
@pytest.mark.exhaustive
def test_a_kernel_over_a_second_limit_has_no_heal_and_does_not_fit_by_a_fixes_file(tmp_path):
    given = {"static": "64, scope='shared'", "threads": "128, threads=2048", "grid": "128, blocks=70000", "one": "128"}
    call = "from tiled import *\npipelined_copy({})(torch.ones(8, {}, 128, device='cuda'))"
    bodies = {name: call.format(words, words.partition(",")[0]) for name, words in given.items()}
    batch = Batch(tmp_path, bodies, heals=True, healed=("pipelined_copy",), paths=tilelang_paths("0.1.16"))
    *over_two, over_one = (batch[name].launches[0] for name in given)
    assert [(one.verdict, one.heal) for one in over_two] == [("fails", None)] * 3
    assert ("threads: 2048" in over_two[1].unhealed, "70000" in over_two[2].unhealed) == (True, True)
    assert (over_one.verdict, over_one.unchecked) == ("fits", ("registers",))


@pytest.mark.download
@pytest.mark.exhaustive
@with_nvcc
@pytest.mark.parametrize("release", TILELANG_RELEASES)
def test_each_release_is_healed_and_the_heal_is_remembered(tmp_path, release):
    expected = {"one_config": [32768] * 2, "nvrtc": [65536], "cython": [65536], "wide": [101376]}
    for start in ("healed gemm: ", "healed gemm as remembered: "):
        if release == "0.1.12" and "remembered" in start:  # it names a variable otherwise once its cache is filled
            healed(tmp_path, release, 89, *expected)
        seen, said = healed(tmp_path, release, 89, *expected)
        assert ({name: sizes[-1:] for name, sizes in seen.items()}, said.count(start)) == (
            {name: sizes[-1:] for name, sizes in expected.items()},
            3,
        )
    shutil.rmtree(tmp_path / "ours")  # TileLang still has the binary
    assert "30720 B swapped" in healed(tmp_path, release, 89, "wide")[1]
    assert "B swapped, older matrix instructions" in healed(tmp_path, release, 120, "wide")[1]


@pytest.mark.download
def test_a_stored_tile_serves_only_the_sizes_that_it_was_checked_with(tmp_path):
    body = "for n in map(int, sys.argv[1:]): copier(n)(256)(torch.ones(n, 128, device='cuda'))"
    script, path = write_script(tmp_path, f"from tiled import *\n{body}"), os.pathsep.join(tilelang_paths("0.1.16"))
    check = functools.partial(cli, "check", "-d", "rtx4090", "--format", "json", cwd=tmp_path, PYTHONPATH=path)
    check("--tune", "rows", "--write-fixes", "f.toml", script, 1024)
    (run,) = check("--fixes", "f.toml", "--quick", script, 1024, 2048).json["runs"]
    assert [(one["required"], one["verdict"]) for one in run["launches"]] == [(65536, "fits"), (131072, "fails")]


@pytest.mark.download
def test_the_pytest_plugin_fails_the_test_that_overflows(tmp_path):
    tests = "".join(f"def test_with_{n}(): product(1024, stages={n})(*halves())\n" for n in (1, 2))
    write_script(tmp_path, f"from tiled import *\n{tests}", "test_products.py")
    result = pytest_in(tmp_path, "--shmem-device", "rtx4090", PYTHONPATH=os.pathsep.join(tilelang_paths("0.1.16")))
    assert (result.code, "1 failed, 1 fit" in result.out) == (1, True), result.out + result.err


@pytest.mark.download
@pytest.mark.exhaustive
def test_mamba3_with_its_own_library():
    """This takes several minutes."""
    result = cli("reproduce", "mamba3-mimo-bwd", "--as-reported", "--format", "json")
    assert [(one["matches"], one["required"]) for one in result.json["reported"]] == [(True, 140960)], result.err


def test_a_release_whose_hooks_have_moved_names_the_versions_that_work(tmp_path):
    (tmp_path / "tilelang.py").write_text("__version__ = '9.0'\n__path__ = []")
    script = write_script(tmp_path, "import tilelang\ncopied(torch.ones(8, device='cuda'))")
    result = cli("check", "-d", "rtx4090", script)
    assert result.code == 3
    assert all(
        part in result.out for part in ("TileLang 9.0", "0.1.8, 0.1.12 and 0.1.16", line_of(script, "import tilelang"))
    )


@pytest.mark.parametrize(("device", "is_told"), [("rtx4090", True), ("h100", False)])
def test_running_it_as_another_architecture_is_warned_of(monkeypatch, capsys, device, is_told):
    monkeypatch.setitem(sys.modules, "tilelang", object())
    LANGUAGE.execute_as(Monkeypatches(), find_device(device), find_device("h200"))
    assert ("leave out --device" in capsys.readouterr().err) == is_told


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("T.Kernel(1, threads=t); T.Pipelined(4, num_stages=s)", {"t": "warps", "s": "stages"}),
        ("T.Kernel(1, threads=t); assert t % 32 == 0; plain = t == 256", {"t": "warps"}),
        ("T.Kernel(1, threads=t); rows = t // 32; T.Pipelined(4, num_stages=s); T.alloc_shared((s, 8))", {}),
        ("T.Kernel(1, threads=t); lane = T.get_thread_binding()", {}),
    ],
)
def test_only_an_argument_that_does_nothing_else_is_stages_or_threads(body, expected):
    assert schedule_of(ast.parse(f"def factory(t, s):\n    {body}").body[0]) == expected


@pytest.mark.parametrize("text", ["Traceback:\n  0: Lower\n{}\n", "{}\n  --> k.py:18:1\n     |\n 18 | A = B\n     | ^"])
def test_a_compilers_error_is_given_by_its_reason(text):
    assert reason_of(ValueError(text.format("TMA is not available"))) == "ValueError: TMA is not available"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("rows = a // 2", set()),
        ("if b is None: b = 0.5", {"b"}),
        ("half = a // 2; other = c; b = b or half", {"a", "b"}),
        ("def main(): b = a", set()),
    ],
)
def test_arguments_are_tied_by_the_factorys_own_assignments(body, expected):
    assert tied_arguments(ast.parse(f"def factory(a, b, c):\n    {body}").body[0]) == expected

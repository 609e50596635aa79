"""Helion's kernels. Those with the real Helion download it: `pytest -m download`."""

import json
import os
import subprocess
import sys

import pytest
from support import cli, line_of, write_script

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
    folder = tmp_path_factory.mktemp("helion")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*install, "helion==1.5.1", "filecheck==1.0.6"], check=True)
    return folder


@pytest.fixture(scope="module")
def oversized(library, tmp_path_factory):
    script = write_script(tmp_path_factory.mktemp("oversized"), KERNELS + OVERSIZED)
    code, run = check(script, library, "--prefer", "closest", "--write-fixes", "fixes.toml")
    assert (code, run["gaps"]) == (1, [])
    return script, run["launches"]


@pytest.fixture(scope="module")
def fitting(library, tmp_path_factory):
    return check(write_script(tmp_path_factory.mktemp("fitting"), KERNELS + FITTING), library, "--quick")[1]


@pytest.mark.download
def test_a_launch_counts_once_and_points_at_the_users_lines(oversized):
    script, launches = oversized
    names = [(one["kernel"], one["language"], one["version"], one["verdict"]) for one in launches]
    assert names == [(name, "helion", "1.5.1", "fails") for name in ("matmul", "matmul", "product_by_blocks")]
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
def test_what_is_not_measured_is_said(fitting):
    assert any("for softmax, so only its default one is measured" in text for text in fitting["warnings"])
    # The script's own assertions have held, or it would have died before its last call.
    (gap,) = fitting["gaps"]
    assert "softmax was not measured, since Helion failed with InvalidConfig" in gap


def test_a_release_whose_hook_has_moved_is_a_gap(tmp_path):
    (tmp_path / "library/helion").mkdir(parents=True)
    (tmp_path / "library/helion/__init__.py").write_text("class Config: pass\n")
    script = write_script(tmp_path, 'import helion\ncopied(torch.ones(64, device="cuda"))')
    code, run = check(script, tmp_path / "library")
    (gap,) = run["gaps"]
    assert (code, [one["verdict"] for one in run["launches"]]) == (3, ["fits"])
    assert "Helion 1.5.1 is known to work" in gap

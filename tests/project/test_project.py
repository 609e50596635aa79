"""A project's CI, from green to red and back."""

import json
import re
import shutil

from support import cli, edit, line_of, make_project, pytest_in


def test_a_tile_that_grows_turns_ci_red_on_its_line_and_the_recommended_fix_turns_it_green(tmp_path):
    library = make_project(tmp_path) / "mylib/__init__.py"

    def ci():
        return pytest_in(tmp_path, "--shmem-device=rtx4090", "--shmem-format=github")

    green = ci()
    assert (green.code, "::error" in green.out, "2 fit" in green.out) == (0, False, True)

    edit(library, "BK=64", "BK=128")
    red = ci()
    (annotation,) = [line for line in red.out.splitlines() if line.startswith("::error")]
    assert red.code == 1
    assert annotation.startswith(f"::error file=mylib/__init__.py,line={line_of(library, 'BK=128').split(':')[1]},")
    assert "required 131072 B, available 101376 B" in annotation
    assert "FAILED tests/test_product.py::test_backward" in red.out

    name, value = re.search(r": pass (\w+)=(\d+)", annotation).groups()
    edit(library, re.search(rf"BK=128, ({name}=\d+)", library.read_text())[1], f"{name}={value}")
    assert ci().code == 0


def test_a_baseline_excuses_what_it_knows_in_another_checkout_with_moved_lines(tmp_path):
    first = make_project(tmp_path / "first", 'devices = "rtx4090"\nscripts = ["train.py"]\nbaseline = "known.json"')
    edit(first / "mylib/__init__.py", "BK=64", "BK=128")
    assert "make it with --write-baseline" in cli("check", cwd=first).err
    assert cli("check", "--write-baseline", "known.json", cwd=first).code == 0
    assert str(tmp_path) not in (first / "known.json").read_text()

    second = shutil.copytree(first, tmp_path / "elsewhere/second")
    edit(second / "mylib/__init__.py", "import torch\n", "import torch\n\n\n")
    edit(second / "mylib/kernels.py", "import torch\n", "import torch\n\n\n")
    known = cli("check", cwd=second / "tests")
    assert (known.code, "check passes: no new failure on 1 device (1 known)" in known.out) == (0, True)

    edit(second / "mylib/__init__.py", "BM=32, BN=32, BK=32", "BM=32, BN=32, BK=64")
    grown = cli("check", "--format", "json", cwd=second)
    rulings = [launch["ruling"] for launch in grown.json["runs"][0]["launches"]]
    assert grown.code == 1
    assert [(r["outcome"], r["before"], r["after"]) for r in rulings] == [
        ("grown", 8192, 16384),
        ("known", 131072, 131072),
    ]


def test_a_sweep_shows_which_values_fit_and_flags_beat_the_file(tmp_path):
    make_project(
        tmp_path, 'devices = ["mi300x"]\nscripts = [{path = "tile.py", args = ["--bk={BK}"], sweep = {BK = [16]}}]'
    )
    (tmp_path / "tile.py").write_text(
        "import sys\nfrom mylib.kernels import *\nmatmul[tiles](*operands(64), BM=64, BN=64, BK=int(sys.argv[1][5:]), num_stages=5)"
    )
    result = cli(
        "check", "--quick", "-d", "rtx4090,h100", "--sweep", "BK=64,128", "--format=json", "-o", "r.json", cwd=tmp_path
    )
    runs = json.loads((tmp_path / "r.json").read_text())["runs"]
    assert result.code == 1
    assert [(run["sweep"]["BK"], run["device"]["name"], run["verdict"]) for run in runs] == [
        ("64", "RTX 4090", "fits"), ("64", "H100", "fits"), ("128", "RTX 4090", "fails"), ("128", "H100", "fits"),
    ]  # fmt: skip
    assert re.search(r"BK=64 +64 +80\nBK=128 +✗ 128 +160", cli("report", "r.json", cwd=tmp_path).out)


def test_headroom_fails_a_tight_launch_and_the_fix_for_a_failure_leaves_it(tmp_path):
    make_project(tmp_path, 'devices = "rtx4090"\nscripts = ["train.py"]\nheadroom = "40%"')
    tight = cli("check", cwd=tmp_path)
    assert (tight.code, "error[headroom]" in tight.out) == (1, True)
    edit(tmp_path / "mylib/__init__.py", "BK=64", "BK=128")
    ignored = cli("check", "--headroom", "8KiB", "--ignore", "mat*", "--format", "json", cwd=tmp_path)
    (run,) = ignored.json["runs"]
    assert (ignored.code, run["verdict"], run["launches"][1]["closest"]["shared"]) == (0, "fails", 65536)

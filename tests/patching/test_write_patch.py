"""`check --write-patch` gives a diff that git applies, after which the same check passes."""

import json
import shutil
import subprocess
import sys

import pytest
from support import SCRIPTS, cli, pytest_in, write_script

from shmemdoctor.report.words import kibibytes

pytestmark = pytest.mark.xdist_group("patches")
LIBRARY = '''\
"""Größen are counted in tiles."""
import triton
import triton.language as tl
from kernels import matmul


def cleared(name):
    return lambda arguments: arguments[name].zero_()


@triton.autotune(
    configs=[
        triton.Config({"BK": 256}, num_stages=4, pre_hook=cleared("c")),
        triton.Config({"BK": 256}, num_stages=5, pre_hook=cleared("c")),  # the deepest
    ],
    key=[],
)
@triton.jit
def tuned(a, b, c, M, N, K, BK: tl.constexpr):
    matmul(a, b, c, M, N, K, 64, 64, BK)


HEURISTICS = {"BK": lambda arguments: 512}


@triton.heuristics(HEURISTICS)
@triton.jit
def derived(a, b, c, M, N, K, BK: tl.constexpr):
    matmul(a, b, c, M, N, K, 64, 64, BK)


def product(a, b, c, M, N, K):
    tile = 64  # größer
    rows = triton.cdiv(M, tile)
    grid = (rows, triton.cdiv(N, 64))
    matmul[grid](a, b, c, M, N, K, BM=tile, BN=64, BK=256)'''
PROGRAM = """
    import library
    given = operands(512)
    library.tuned[(8, 8)](*given)
    library.product(*given)
    if sys.argv[1:]:
        library.derived[(8, 8)](*given, num_stages=1)
"""
CHECK = ("check", "-d", "rtx4090,h100")


def apply(folder, patch="fix.patch"):
    subprocess.run(["git", "apply", "-p1", patch], cwd=folder, check=True)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my project")
    shutil.copy(SCRIPTS / "kernels.py", folder)
    (folder / "library.py").write_bytes(LIBRARY.replace("\n", "\r\n").encode("utf-8-sig"))
    (script := write_script(folder, PROGRAM)).write_text(script.read_text().replace(str(SCRIPTS), str(folder)))
    before = (folder / "library.py").read_bytes()
    result = cli(*CHECK, "--prefer", "smallest", "--write-patch", "fix.patch", "script.py", "derived", cwd=folder)
    assert (result.code, (folder / "library.py").read_bytes()) == (1, before), result.err
    apply(folder)
    return folder, " ".join(result.out.split())


def test_the_patched_code_passes_with_the_settings_of_the_report(project):
    folder, text = project
    result = cli(*CHECK, "--format", "json", "script.py", cwd=folder)
    small, large = (run["launches"][1] for run in result.json["runs"])
    assert result.code == 0
    assert (large["configs"][0]["setting"]["BM"], large["grid"]) == (64, [8, 8, 1])
    setting = small["configs"][0]["setting"]
    assert (setting["BM"], small["grid"]) == (16, [32, 512 // setting["BN"], 1])
    answer = text.partition("--> library.py:36")[2].partition("error[")[0]
    assert " BK 256 → 16, BM 64 → 16" in answer
    assert f"It then needs {kibibytes(small['required'])} KiB" in answer
    assert "It was seen to fit as written on H100" in answer


def test_a_new_config_has_the_real_hook_and_the_file_keeps_its_form(project):
    data = (project[0] / "library.py").read_bytes()
    assert data.count(b'pre_hook=cleared("c")') == 3
    assert data.count(b"\n") == data.count(b"\r\n")
    assert data.startswith('"""Größen'.encode("utf-8-sig"))
    assert data.endswith(b")")


def test_what_cannot_be_edited_is_told_in_words(project):
    assert "not patched: derived, because the heuristic that computes BK is not written in a decorator" in project[1]
    assert "for RTX 4090: make the heuristic for BK give 16 here, not 512" in project[1].partition("not patched")[2]


@pytest.mark.parametrize("name", ["markdown", "html"])
def test_the_table_is_in_every_report_that_people_read(tmp_path, name):
    text = cli("check", "-d", "rtx3090,rtx4090,h100", "--format", name, write_script(tmp_path, "overflow()")).out
    assert all(part in text for part in ("RTX 3090, RTX 4090", "as written"))


SUITE = """\
import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def scores(q, k, out, bias, N: tl.constexpr, HEAD: tl.constexpr, BLOCK: tl.constexpr, TOTALS: tl.constexpr, BIASED: tl.constexpr):
    rows, width = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, HEAD)
    left = tl.load(q + rows * HEAD + width[None, :], mask=rows < N, other=0.0)
    found = tl.dot(left, tl.load(k + width[:, None] * 16 + tl.arange(0, 16)[None, :]))
    if BIASED:
        found += tl.load(bias)
    if TOTALS:
        found += tl.sum(found, 0)[None, :]
    tl.store(out + rows * 16 + tl.arange(0, 16)[None, :], found, mask=rows < N)


def scored(n, head, totals=False, block=256, bias=None):
    q, k, out = (torch.randn(shape, device="cuda").half() for shape in ((n, head), (head, 16), (n, 16)))
    grid = (triton.cdiv(n, block),)
    scores[grid](q, k, out, bias, n, head, block, totals, bias is not None)


@pytest.mark.parametrize("head", [64, 256])
def test_scores(head):
    scored(8, head)


if __name__ == "__main__":
    for n, head, totals in ((4096, 256, False), (777, 256, False), (777, 128, False), (777, 256, True)):
        scored(n, head, totals)
"""


BROKEN_QUERY = """
def room(device):
    return getattr(device.missing, "shared_memory_per_block_optin", device.shared_memory_per_block)
"""


def test_a_patch_from_a_short_test_holds_at_other_lengths_and_only_where_its_tile_is_safe(tmp_path):
    (tmp_path / "test_scores.py").write_text(SUITE + BROKEN_QUERY)
    flags = ["device=rtx4090", "write-patch=fix.patch", "write-fixes=fixes.toml", "format=json", "output=r.json"]
    result = pytest_in(tmp_path, "-n", "2", *(f"--shmem-{flag}" for flag in flags))
    assert result.code == 1, result.err
    assert 'kernel = "scores"' in (tmp_path / "fixes.toml").read_text()
    (change,) = json.loads((tmp_path / "r.json").read_text())["patch"]["changes"]
    outcomes = {str(one["values"]): (one["is_changed"], one["fits"]) for one in change["outcomes"]}
    assert change["conditions"] == ["head > 128", "not totals"]
    assert outcomes["{'N': 4096}"] == outcomes["{'N': 777}"] == (True, True)
    assert (outcomes["{'HEAD': 512}"], outcomes["{'TOTALS': True}"]) == ((True, False), (False, False))
    assert (change["unused_query"], outcomes["{'BIASED': True}"]) == ("room", (True, True))
    assert "It still fails with HEAD=512" in " ".join(result.out.split())
    subprocess.run(["patch", "-p1", "-i", "fix.patch"], cwd=tmp_path, check=True)
    assert (tmp_path / "test_scores.py").read_text().count("\n") - SUITE.count("\n") <= 20
    assert "block = min(block, 128)" in (tmp_path / "test_scores.py").read_text()
    (run,) = cli("check", "-d", "rtx4090", "--quick", "--format", "json", "test_scores.py", cwd=tmp_path).json["runs"]
    found = [(one["verdict"], one["configs"][0]["setting"]["BLOCK"], one["grid"][0]) for one in run["launches"]]
    assert found == [("fits", 128, 32), ("fits", 128, 7), ("fits", 256, 4), ("fails", 256, 4)]


def test_a_script_that_a_command_starts_in_another_folder_gets_a_patch_there_that_fits_longer_inputs_too(tmp_path):
    (work := tmp_path / "work").mkdir()
    (home := tmp_path / "home").mkdir()
    body = """
        assert os.path.isfile(os.path.dirname(os.path.abspath(__file__)) + '/data')
        matmul[tiles](*operands(255), BM=64, BN=64, BK=512)
    """
    script = write_script(home, body)
    (home / "data").touch()
    result = cli("check", "-d", "rtx4090", "--write-patch", "fix.patch", "--", sys.executable, "-u", script, cwd=work)
    assert f"git -C {home} apply -p1 {work}/fix.patch" in result.out, result.out
    # Unaligned loads are not pipelined, so that half the tile is enough at 255, and not at 4,096.
    assert ("BK 512 → 256" in result.out, "it fits with lengths at 1, 777" in result.out) == (True, True)
    assert "on RTX 4090: BK 512 → 128." in result.out
    apply(home, work / "fix.patch")
    assert "if _max_shared_memory(torch.cuda.current_device()) <= 101376:" in script.read_text()


def test_a_patch_that_does_not_pass_is_not_written(tmp_path):
    body = """
        import inspect
        def launch():
            matmul[tiles](*operands(255), BM=64, BN=64, BK=512)
        assert len(inspect.getsource(launch).splitlines()) == 2
        launch()
    """
    result = cli("check", "-d", "rtx4090", "--write-patch", "fix.patch", write_script(tmp_path, body), cwd=tmp_path)
    assert "the patched program could not be checked on RTX 4090" in " ".join(result.out.split())
    assert not (tmp_path / "fix.patch").exists()


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["--quick", "--write-patch", "a.patch"], "needs the search"),
        (["--write-patch", "script.py"], "would overwrite"),
    ],
)
def test_wrong_usage_loses_nothing(tmp_path, words, error):
    before = (script := write_script(tmp_path, "overflow()")).read_text()
    result = cli("check", *words, "script.py", cwd=tmp_path)
    assert (result.code, error in result.err, script.read_text()) == (2, True, before)


@pytest.mark.parametrize(
    ("flag", "error"),
    [
        ("--shmem-write-patch=test_a.py", "--shmem-write-patch would overwrite"),
        ("--shmem-write-fixes=test_a.py", "--shmem-write-fixes would overwrite"),
        ("--shmem-retile", "what --shmem-write-fixes writes"),
    ],
)
def test_wrong_usage_of_the_plugin_loses_nothing(tmp_path, flag, error):
    (tmp_path / "test_a.py").write_text(SUITE)
    result = pytest_in(tmp_path, "--shmem-device=t4", flag, "test_a.py")
    assert (result.code, error in result.err, (tmp_path / "test_a.py").read_text()) == (4, True, SUITE)

"""Installing into the cache, with the real pip and an index that is a folder."""

import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, Batch, cli

from shmemdoctor.checking import packages
from shmemdoctor.checking.packages import own_version, toolchains_for
from shmemdoctor.checking.progress import Progress
from shmemdoctor.errors import InstallError, UsageError


class Notes(Progress, list):
    note = list.append


@pytest.fixture
def index(tmp_path, monkeypatch):
    for version in ("3.97.0", "3.97.1", "3.98.0"):
        with zipfile.ZipFile(tmp_path / f"triton-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("triton/__init__.py", f"__version__ = '{version}'")
            wheel.writestr(
                f"triton-{version}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: triton\nVersion: {version}\n"
            )
            wheel.writestr(
                f"triton-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
            )
            wheel.writestr(f"triton-{version}.dist-info/RECORD", "")
    for name, value in (
        ("PIP_NO_INDEX", "1"),
        ("PIP_FIND_LINKS", tmp_path),
        ("SHMEMDOCTOR_CACHE_DIR", tmp_path / "cache"),
    ):
        monkeypatch.setenv(name, str(value))
    return tmp_path


def test_a_version_is_downloaded_once_even_by_two_at_a_time(index):
    notes = Notes()
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(lambda _: toolchains_for(["3.97"], notes), range(2))
    assert first == second
    assert str(first[0].version) == "3.97.1"
    assert sum(note.startswith("downloading triton==3.97.*") for note in notes) == 1
    assert [str(one.version) for one in toolchains_for(["latest", "3.97.0", "3.97.1"], notes)] == [
        "3.97.0",
        "3.97.1",
        "3.98.0",
    ]


def test_the_users_own_version_is_not_downloaded(index):
    notes = Notes()
    assert (toolchains_for([str(own_version())], notes)[0].paths, notes) == ((), [])


def test_a_missing_version_is_refused_and_leaves_nothing(index):
    with pytest.raises(InstallError, match=r"no such version, or it has no wheel for Python 3.*3\.98\.0"):
        toolchains_for(["3.99"], Notes())
    assert [path.name for path in (index / "cache").glob("packages/*/*")] == [".lock"]


def test_no_network_is_named(index, monkeypatch):
    monkeypatch.delenv("PIP_NO_INDEX")
    for name in ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"):
        monkeypatch.setenv(name, "http://127.0.0.1:1/simple")
    with pytest.raises(InstallError, match="cannot be reached"):
        toolchains_for(["3.99"], Notes())


@pytest.mark.parametrize("name", ["3", "three", "2.0", "3.4; rm", "--pre"])
def test_what_is_no_supported_version_is_refused(name):
    with pytest.raises(UsageError):
        toolchains_for([name], Notes())


def test_what_an_interrupted_install_left_is_never_used_and_cache_clears_only_its_own(index):
    folder = packages.provide("triton==3.97.0", Notes())
    (folder.parent / ".draft-killed/package").mkdir(parents=True)
    packages.provide("triton==3.98.0", Notes())
    assert not list(folder.parent.glob(".draft-*"))
    (mine := index / "cache/mine.txt").write_text("mine")
    assert "triton==3.97.0" in cli("cache").out
    assert cli("cache", "--clear", "--format", "json").json["entries"] == []
    assert mine.exists()


@pytest.mark.parametrize(("required", "code"), [(131072, 0), (131073, 1)])
def test_a_case_of_ones_own_runs_as_reported(tmp_path, required, code):
    case = shutil.copytree(ROOT / "cases/layer-norm-bwd", tmp_path / "mine")
    head = (case / "case.toml").read_text().partition("[reported]")[0]
    reported = f'[reported]\ndevice = "l4"\ntriton = "{own_version()}"\nrequired = {required}\navailable = 101376\n'
    (case / "case.toml").write_text(head + reported)
    script = f"import sys; sys.path.insert(0, {str(ROOT / 'tests/scripts')!r})\nimport kernels, pathlib\n"
    (case / "reported.py").write_text(script + "(pathlib.Path.home() / 'litter').touch()\nkernels.overflow()")
    result = cli("reproduce", "mine", "--as-reported", "--cases", case, HOME=tmp_path)
    assert (result.code, (tmp_path / "litter").exists()) == (code, False)
    assert f"reported: {required} against 101376\nmeasured: 131072 against 101376" in result.out


def test_without_the_early_stop_the_full_compile_answers_with_a_note(tmp_path):
    script = """
        from shmemdoctor.healing import early_stop
        early_stop._LOWERING = "renamed_in_a_later_triton"
        matmul[tiles](*operands(), BM=32, BN=32, BK=32, num_stages=5, num_warps=2)
    """
    run = Batch(tmp_path, {"later": script})["later"]
    assert (run.verdict, run.launches[0].required, run.warnings[0].code) == ("fits", 16384, "no-early-stop")

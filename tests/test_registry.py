import shutil

import pytest
from support import ROOT

from shmemdoctor.errors import ManifestError, UnknownCaseError, UsageError
from shmemdoctor.known_cases.registry import find_case, load_cases

pytestmark = pytest.mark.quick


@pytest.fixture
def mine(tmp_path):
    return shutil.copytree(ROOT / "cases/layer-norm-bwd", tmp_path / "mine")


def test_a_folder_is_a_case(mine):
    shipped = [case.name for case in load_cases()]
    assert {"mamba2-chunk-state-bwd", "ninetoothed-gemm", "ring-attention-bwd", "layer-norm-bwd"} <= set(shipped)
    for folder in (mine, mine.parent):
        assert [case.name for case in load_cases([folder])] == [*shipped, "mine"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_on_windows_reads_the_same(mine, encoding):
    before, manifest = load_cases([mine])[-1], mine / "case.toml"
    manifest.write_bytes(manifest.read_text().replace("\n", "\r\n").encode(encoding))
    assert load_cases([mine])[-1] == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 9", "format 9 is not known"),
        ("format = 1", "", "'format' is missing"),
        ("format = 1", "format = ", "not valid TOML"),
        ("title =", "titel =", "unknown key 'titel'; did you mean title"),
        ('kind = "triton"', "kind = 3", "'kind' must be a string"),
        ('device = "rtx4090"', 'device = "rtx9999"', "rtx9999"),
        ('verdict = "fails"', 'verdict = "bad"', "'verdict' must be one of"),
        ('triton = ">=', 'triton = "about ', "range of versions"),
        ("tune = [", "tune = [1, ", "list of strings"),
    ],
)
def test_an_invalid_manifest_is_refused_with_its_cause(mine, old, new, message):
    manifest = mine / "case.toml"
    manifest.write_text(manifest.read_text().replace(old, new, 1))
    with pytest.raises(ManifestError, match=message) as caught:
        load_cases([mine])
    assert str(manifest) in str(caught.value)


def test_a_case_needs_its_script(mine):
    (mine / "standalone.py").unlink()
    with pytest.raises(ManifestError, match=r"no standalone\.py"):
        load_cases([mine])


def test_a_name_cannot_be_taken_twice(mine):
    with pytest.raises(ManifestError, match="already a case"):
        load_cases([mine.rename(mine.with_name("layer-norm-bwd"))])


def test_a_folder_without_cases_is_refused(tmp_path):
    with pytest.raises(UsageError, match="holds no case"):
        load_cases([tmp_path])


def test_an_unknown_case_gets_a_suggestion():
    with pytest.raises(UnknownCaseError, match="did you mean mamba2-chunk-state-bwd"):
        find_case("mamba", load_cases())


def test_a_reported_crash_needs_no_figures_and_ignores_any(mine):
    before, manifest = load_cases([mine])[-1], mine / "case.toml"
    manifest.write_text(manifest.read_text().replace("[reported]", '[reported]\nrequired = "unknown"'))
    assert "unknown" in manifest.read_text()
    assert load_cases([mine])[-1] == before

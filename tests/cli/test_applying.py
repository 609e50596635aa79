"""From `--write-fixes` to a launch that works."""

import pytest
from support import cli, write_script

from shmemdoctor.store.fixes import read_fixes

pytestmark = pytest.mark.xdist_group("applying")
SCRIPT = """
    tuned = triton.autotune([tile(64, 64, 128, 5), tile(64, 64, 256, 4)], key=["M"])(matmul)
    for _ in range(3):
        tuned[tiles](*operands(128))
    print("best", tuned.best_config.num_stages, tuned.best_config.kwargs)
    matmul[(2, 2)](*operands(128, torch.float32), 64, 64, 256, num_stages=1)
    if "other" in sys.argv:
        tuned[tiles](*operands(128, torch.bfloat16))
    if "ragged" in sys.argv:
        matmul[(2, 2)](*operands(100, torch.float32), 64, 64, 256, num_stages=1)
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("applying")
    script, fixes = write_script(folder, SCRIPT), folder / "fixes.toml"
    result = cli("check", "-d", "rtx4090,a100,t4", "--format", "json", "--retile", "--write-fixes", fixes, script)
    assert result.code == 1, result.err
    return script, fixes, result


def test_each_device_gets_its_own_entries(written):
    _, fixes, result = written
    assert sorted(entry.arch for entry in read_fixes(fixes).edits) == ["sm_75", "sm_89", "sm_89"]
    assert "wrote 3 fixes" in result.err


def test_one_setting_fits_all_devices(written):
    limits = {run["device"]["name"]: run["device"]["shared_memory"] for run in written[2].json["runs"]}
    assert len(written[2].json["portable"]) == 2
    for portable in written[2].json["portable"]:
        assert portable["shared"].keys() == limits.keys()
        assert all(portable["shared"][name] <= limit for name, limit in limits.items())


def test_the_script_passes_with_the_fixes_and_best_config_is_true(written):
    script, fixes, _ = written
    result = cli("check", "-d", "l4", "--fixes", fixes, script)
    assert result.code == 0, result.out
    assert "best 4 {'BM': 64, 'BN': 64, 'BK': 128}" in result.err
    assert result.err.count("matmul is launched with num_stages 5 -> 4") == 1


def test_a_pure_tile_also_serves_another_length(written):
    script, fixes, _ = written
    (run,) = cli("check", "-d", "l4", "--quick", "--format", "json", "--fixes", fixes, script, "ragged").json["runs"]
    assert [launch["verdict"] for launch in run["launches"]] == ["fits", "fits", "fits"]


def test_another_dtype_is_left_alone(written):
    script, fixes, _ = written
    (run,) = cli("check", "-d", "l4", "--quick", "--format", "json", "--fixes", fixes, script, "other").json["runs"]
    assert [launch["verdict"] for launch in run["launches"]] == ["fits", "fits", "fails"]


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [('source = "', 'source = "0', "another version of its source"), ('triton = "', 'triton = "0', "another Triton")],
)
def test_a_stale_entry_gives_a_warning_and_is_not_applied(written, tmp_path, old, new, warning):
    script, fixes, _ = written
    (stale := tmp_path / "stale.toml").write_text(fixes.read_text().replace(old, new))
    (run,) = cli("check", "-d", "l4", "--quick", "--format", "json", "--fixes", stale, script).json["runs"]
    assert [launch["verdict"] for launch in run["launches"]] == ["fails", "fails"]
    assert warning in run["warnings"][0]


def test_run_passes_on_the_scripts_output_and_exit_code(written, tmp_path):
    (script := tmp_path / "plain.py").write_text("import sys; print(sys.argv[1:], __name__); sys.exit(7)")
    result = cli("run", "--fixes", written[1], script, "--help")
    assert (result.code, result.out, result.err) == (7, "['--help'] __main__\n", "")


def test_another_file_is_never_overwritten(written, tmp_path):
    (precious := tmp_path / "pyproject.toml").write_text("[project]\n")
    result = cli("check", "--retile", "--write-fixes", precious, written[0])
    assert (result.code, precious.read_text()) == (2, "[project]\n")

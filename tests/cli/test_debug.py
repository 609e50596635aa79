"""`SHMEMDOCTOR_DEBUG` logs what every process does on standard error, and keeps the scratch folder."""

import re
from pathlib import Path

import pytest
from support import cli, pytest_in, write_script

import shmemdoctor

# The read makes the program start again. Its child has lost the variable that names the log's file.
PROGRAM = """
import subprocess
if copied(torch.ones(8, device="cuda")).sum().item() == 8:
    environment = {name: text for name, text in os.environ.items() if name != "SHMEMDOCTOR_DEBUG_FILE"}
    child = subprocess.run([sys.executable, "-c", "import torch"], env=environment, capture_output=True)
    print("the child said", child.stdout + child.stderr)
"""


def kept_folders(result):
    return list(map(Path, re.findall(r"the scratch folder is kept in (.*)", result.err)))


def test_a_check_logs_each_start_apart_from_the_programs_output_and_without_its_secrets(tmp_path):
    command = ["--", "env", "HUB_TOKEN=hunter2hunter2", "python", write_script(tmp_path, PROGRAM)]
    result = cli("check", "-d", "t4", "--quick", "--format", "json", *command, SHMEMDOCTOR_DEBUG=1, TMPDIR=tmp_path)
    starts = "\n".join(re.findall(r"^shmemdoctor debug start \[\d+\]: (.*)", result.err, re.MULTILINE))
    assert result.code == 0, result.err
    assert starts.startswith("a probe, in ")
    assert re.search(r"^round 2 of .* on T4, since it reads what ", starts, re.MULTILINE)
    assert re.search(r"^a child of process \d+ joins .* on T4, from \S*script.py:\d+", starts, re.MULTILINE)
    assert "the child said b''" in result.err
    assert "shmemdoctor debug" not in result.out
    assert "hunter2" not in result.err
    (kept,) = kept_folders(result)
    assert (kept / "events").is_file()
    assert [path for path in kept.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()] == []


def test_the_plugin_logs_only_the_channels_that_are_named(tmp_path):
    write_script(tmp_path, "def test_copy(): copied(torch.ones(8, device='cuda'))", "test_copy.py")
    result = pytest_in(tmp_path, "--shmem-device=t4", "--shmem-quick", SHMEMDOCTOR_DEBUG="start", TMPDIR=tmp_path)
    assert result.code == 0, result.out
    assert set(re.findall(r"shmemdoctor debug (\w+) \[", result.err)) == {"start"}
    assert "worker 0 of pytest on T4" in result.err
    assert "shmemdoctor debug" not in result.out
    assert [folder.is_dir() for folder in kept_folders(result)] == [True]


def test_an_unknown_channel_is_refused(monkeypatch):
    result = cli("devices", SHMEMDOCTOR_DEBUG="start,serach")
    assert (result.code, result.out) == (2, "")
    assert "SHMEMDOCTOR_DEBUG takes 1, or some of patch,start,search, not 'serach'; did you mean search?" in result.err
    monkeypatch.setenv("SHMEMDOCTOR_DEBUG", "all")
    with pytest.raises(shmemdoctor.ShmemdoctorError, match="not 'all'"):
        shmemdoctor.scan()

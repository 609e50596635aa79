"""The import rules of the layout."""

import ast
import subprocess
import sys

import pytest
from support import ROOT

PACKAGE = ROOT / "shmemdoctor"


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def violations(is_ruled, forbidden):
    files = [path for path in PACKAGE.rglob("*.py") if is_ruled(path.relative_to(PACKAGE).parts[0])]
    assert files
    return [(path.name, name) for path in files for name in imported_by(path) if f"{name}.".startswith(forbidden)]


def test_only_the_probe_and_the_runtime_import_torch_or_triton():
    assert violations(lambda part: part not in ("probe", "runtime"), ("torch.", "triton.", "shmemdoctor.probe.")) == []


def test_the_probe_and_the_runtime_import_no_terminal_library():
    assert violations(lambda part: part in ("probe", "runtime"), ("typer.", "rich.", "shmemdoctor.cli.")) == []


def test_the_gate_and_the_records_start_no_probe():
    assert violations(lambda part: part in ("gate", "model"), ("shmemdoctor.runner.", "shmemdoctor.cli.")) == []


def test_analysis_is_pure():
    assert violations(lambda part: part == "analysis", ("os.", "subprocess.", "shmemdoctor.runner.")) == []


@pytest.mark.parametrize("command", ["--help", "devices", "cases", "explain"])
def test_the_light_commands_load_nothing_heavy(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "shmemdoctor", command],
        input="CUDA out of memory",
        capture_output=True,
        text=True,
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "typer" in loaded
    assert not loaded & {"torch", "triton", "numpy", "psutil"}

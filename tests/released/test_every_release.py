"""The reports that each release saved still open whole, and a program that follows its manual still works."""

import inspect
import json
import runpy
from pathlib import Path

import pytest
import typer.main
from support import cli, is_within, make_project

import shmemdoctor
from shmemdoctor.cli import app

pytestmark = pytest.mark.quick
HERE = Path(__file__).parent
each_release = pytest.mark.parametrize("release", [HERE / "first", HERE / "second"], ids=lambda path: path.name)


def names_of(release):
    return json.loads((release / "names.json").read_text())


@pytest.mark.parametrize(
    "path", sorted(HERE.glob("*/reports/*.json")), ids=lambda path: f"{path.parts[-3]}-{path.stem}"
)
def test_a_report_loses_nothing(path):
    saved = json.loads(path.read_text())
    del saved["shmemdoctor"]
    assert is_within(saved, cli("report", path, "--format", "json").json)


@each_release
def test_every_command_keeps_its_flags(release):
    commands = typer.main.get_command(app).commands
    for name, flags in names_of(release)["flags"].items():
        today = {flag for parameter in commands[name].params for flag in (*parameter.opts, *parameter.secondary_opts)}
        assert set(flags) <= today, name


@each_release
def test_every_export_keeps_its_arguments(release):
    for name, arguments in names_of(release)["exports"].items():
        export = getattr(shmemdoctor, name)
        if arguments:
            assert set(arguments) <= set(inspect.signature(export).parameters), name


@each_release
def test_the_manuals_python_example_runs(release, tmp_path, monkeypatch):
    monkeypatch.chdir(make_project(tmp_path))
    report = runpy.run_path(str(release / "api_example.py"))["report"]
    assert [run.verdict for run in report.runs] == ["fits", "fits"]

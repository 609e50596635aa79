"""Whole reports against stored copies. After a change on purpose, UPDATE_GOLDEN=1 writes them again: read the diff."""

import importlib.metadata
import os
import shutil
from pathlib import Path

import pytest
from support import RELEASED, cli

from shmemdoctor import __version__

GOLDEN = Path(__file__).parent / "golden"
RENDERED = [
    *(("check", name) for name in ("text", "markdown", "html", "github", "junit", "sarif")),
    *((report, "text") for report in ("baseline", "inspect", "reproduce", "suite")),
    ("suite", "junit"),
]


def assert_golden(name, text):
    text = text.replace(__version__, "VERSION")
    if os.environ.get("UPDATE_GOLDEN"):
        (GOLDEN / name).write_text(text)
    assert text == (GOLDEN / name).read_text()


@pytest.fixture
def project(tmp_path):
    (tmp_path / ".git").mkdir()
    shutil.copy(RELEASED / "train.py", tmp_path)
    return tmp_path


@pytest.mark.parametrize(("report", "format_name"), RENDERED)
def test_a_saved_report_reads_the_same(project, report, format_name):
    result = cli("report", RELEASED / "reports" / f"{report}.json", "--format", format_name, cwd=project)
    assert_golden(f"{report}.{format_name}", result.out)


@pytest.mark.skipif(importlib.metadata.version("triton") != "3.8.0", reason="the figures are those of 3.8.0")
def test_a_measured_report_reads_the_same(project):
    assert_golden("measured.text", cli("check", "-d", "rtx4090,t4", "--verbose", "train.py", cwd=project).out)

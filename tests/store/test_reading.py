"""Stored files as people save them, and as nobody should."""

import json
import os
from pathlib import Path

import pytest
from support import RELEASED, cli

from shmemdoctor.errors import UsageError
from shmemdoctor.project.settings import find_settings, read_settings
from shmemdoctor.report.json_report import read_report
from shmemdoctor.store.baseline import read_baseline
from shmemdoctor.store.files import read_cells, read_toml
from shmemdoctor.store.fixes import read_fixes

READERS = {
    "fixes.toml": read_fixes,
    "baseline.json": read_baseline,
    "settings.toml": lambda path: read_settings(path).devices,
    "reports/check.json": read_report,
}
EXCESSES = {
    "lists": ("[" * 5000 + "]" * 5000, "nested too deeply"),
    "lists that still parse": ("[" * 150 + "]" * 150, "nested too deeply"),
    "digits": ("9" * 5000, "number that is too long"),
    "digits that still parse": ("9" * 400, "number that is too long"),
}
TOML_EXCESSES = {
    **EXCESSES,
    "tables": ("{a = " * 5000 + "1" + "}" * 5000, "nested too deeply"),
    "dotted keys": ("{" + "a." * 900 + "a = 1}", "nested too deeply"),
    "30,000 dots": ("1\n" + '"a.b" . c.' * 15_000 + "a = 1", "the limit is 100 levels"),
    "hexadecimal": ("0x" + "f" * 5000, "number that is too long"),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", READERS)
def test_a_file_saved_on_windows_reads_the_same(tmp_path, name, encoding):
    (saved := tmp_path / "saved").write_bytes((RELEASED / name).read_text().replace("\n", "\r\n").encode(encoding))
    assert READERS[name](saved) == READERS[name](RELEASED / name)


@pytest.mark.parametrize(
    ("encoding", "cause"), [("cp1252", "not valid UTF-8 on line 2"), ("utf-16-le", "save it as UTF-8")]
)
def test_a_file_that_cannot_be_decoded_is_refused_with_its_cause(tmp_path, encoding, cause):
    (saved := tmp_path / "saved").write_bytes("format = 1\n# café\n".encode(encoding))
    with pytest.raises(UsageError, match=cause):
        read_fixes(saved)


def test_a_pyproject_without_our_table_is_not_ours_to_refuse(tmp_path):
    (tmp_path / "pyproject.toml").write_bytes("# café".encode("cp1252"))
    (tmp_path / ".git").mkdir()
    assert find_settings(tmp_path).file is None


@pytest.mark.parametrize(("value", "cause"), TOML_EXCESSES.values(), ids=TOML_EXCESSES)
def test_excessive_toml_is_refused_plainly(tmp_path, value, cause):
    (tmp_path / "case.toml").write_text(f"format = {value}")
    (tmp_path / "pyproject.toml").write_text(f"[tool.shmemdoctor]\ntimeout = {value}")
    for command in (["run", "--fixes", "case.toml", "x.py"], ["cases", "--cases", "."], ["check"]):
        result = cli(*command, cwd=tmp_path)
        assert (result.code, cause in result.err) == (2, True), result.err


@pytest.mark.parametrize(("value", "cause"), EXCESSES.values(), ids=EXCESSES)
@pytest.mark.parametrize(("read", "key"), [(read_baseline, "shmemdoctor_baseline"), (read_report, "schema")])
def test_excessive_json_is_refused_plainly(tmp_path, read, key, value, cause):
    (path := tmp_path / "saved.json").write_text(f'{{"{key}": {value}, "runs": []}}')
    with pytest.raises(UsageError, match=cause):
        read(path)


@pytest.mark.parametrize("name", READERS)
def test_a_file_that_is_far_too_large_is_refused_with_the_limit(tmp_path, name):
    (sparse := tmp_path / "saved").touch()
    os.truncate(sparse, 3 << 30)
    for path in (sparse, Path("/dev/zero")):
        with pytest.raises(UsageError, match=f"is {8 if name.endswith('toml') else 256} MiB"):
            READERS[name](path)


def test_only_the_dots_of_keys_are_limited(tmp_path):
    dots, path = "a." * 300_000, tmp_path / "saved"
    path.write_text(f"""# {dots}\na = "\\"{dots}"\nb = '{dots}'\nc = \"\"\"\n"{dots}\"\"\"\"\nd = '''\n'{dots}'''""")
    assert list(read_toml(path)) == ["a", "b", "c", "d"]
    path.write_text("".join(f"{'a.' * 90}k{number} = 1\n" for number in range(3000)))
    with pytest.raises(UsageError, match="250000 dots"):
        read_toml(path)


def test_a_notebooks_own_tags_are_not_those_of_its_cells(tmp_path):
    cell = {"cell_type": "code", "source": "x = 1"}
    (path := tmp_path / "a.ipynb").write_text(
        json.dumps({"nbformat": 4, "metadata": {"tags": "a, b"}, "cells": [cell]})
    )
    assert [cell.source for cell in read_cells(path)] == ["x = 1"]

"""Writers of one file, at the same moment."""

import functools
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import RELEASED

from shmemdoctor import ShmemdoctorError, write_baseline, write_fixes
from shmemdoctor.report.json_report import read_report
from shmemdoctor.store.baseline import read_baseline
from shmemdoctor.store.fixes import read_fixes

pytestmark = pytest.mark.quick
REPORT = RELEASED / "reports/baseline.json"
WRITER = f"""
import dataclasses, pathlib, sys, shmemdoctor
from shmemdoctor.report.json_report import read_report
report, write = read_report(pathlib.Path({str(REPORT)!r})), getattr(shmemdoctor, sys.argv[1])
print(flush=True)
sys.stdin.read()
for number in range(10):
    run = dataclasses.replace(report.runs[0], triton=f"{{sys.argv[3]}}.{{number}}")
    write(shmemdoctor.Report((run,)), sys.argv[2], **({{"retile": True}} if "fixes" in sys.argv[1] else {{}}))
"""


def stored_edits(path):
    return [SimpleNamespace(triton=edit.version) for edit in read_fixes(path).edits]


@pytest.mark.parametrize(("write", "read"), [("write_fixes", stored_edits), ("write_baseline", read_baseline)])
def test_simultaneous_writers_lose_no_entry_and_leave_no_other_file(tmp_path, write, read):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, write, tmp_path / "file", n], **pipes) for n in "1234"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    for writer in writers:
        with writer:
            assert writer.wait() == 0
    assert len({entry.triton for entry in read(tmp_path / "file")}) == 40
    assert os.listdir(tmp_path) == ["file"]


def test_any_text_comes_back_from_the_fixes_file(tmp_path):
    (run,) = read_report(REPORT).runs
    launch, odd = run.launches[-1], 'a"b\\c\n\x7f\x00é = [[fix]]'
    recipe = replace(launch.closest.recipe, kernel=odd, when={odd: odd, "FLAG": True})
    launch = replace(launch, closest=replace(launch.closest, recipe=recipe))
    write_fixes(
        replace(read_report(REPORT), runs=(replace(run, launches=(launch,)),)), tmp_path / "fixes.toml", retile=True
    )
    assert [entry.recipe for entry in read_fixes(tmp_path / "fixes.toml").edits] == [recipe]


@pytest.mark.parametrize("write", [functools.partial(write_fixes, retile=True), write_baseline])
def test_a_link_and_a_mode_are_kept_and_a_missing_folder_is_named(tmp_path, write):
    (target := tmp_path / "target").touch(0o640)
    (link := tmp_path / "link").symlink_to(target)
    write(read_report(REPORT), link)
    assert (link.is_symlink(), target.stat().st_mode & 0o777, "product" in target.read_text()) == (True, 0o640, True)
    with pytest.raises(ShmemdoctorError, match=r"cannot write .*No such file"):
        write(read_report(REPORT), tmp_path / "none" / "file")

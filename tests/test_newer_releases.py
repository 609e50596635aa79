"""A Triton or torch that is newer than any that was tested gets a self-test. The real Triton stands in, renumbered."""

import importlib.util
from pathlib import Path

from support import Batch, cli, write_script

from shmemdoctor.checking import measurement
from shmemdoctor.checking.progress import Progress
from shmemdoctor.options import Options

LAUNCH = "copied(torch.ones(8, device='cuda'))"
# An autotuner that takes its first config by a way of its own, so that no hook sees the others.
MOVED_HOOK = """
def _run(self, *arguments, **keywords):
    self.nargs = dict(zip(self.arg_names, arguments))
    return self.fn.run(*arguments, **keywords, **self.configs[-1].all_kwargs())
runtime.Autotuner.run = _run
"""


def next_triton(folder, change=""):
    real = Path(importlib.util.find_spec("triton").origin)
    (package := folder / "triton").mkdir()
    for entry in real.parent.iterdir():
        if entry.name not in ("__init__.py", "__pycache__"):
            (package / entry.name).symlink_to(entry)
    (package / "__init__.py").write_text(f"{real.read_text()}\n__version__ = '3.99.0'\n{change}")
    return {"PYTHONPATH": folder, "SHMEMDOCTOR_CACHE_DIR": folder / "cache"}


def test_a_hook_that_has_moved_is_a_gap(tmp_path):
    script, environment = write_script(tmp_path, LAUNCH), next_triton(tmp_path, MOVED_HOOK)
    result = cli("check", "-d", "rtx4090", "--quick", "--format", "json", script, **environment)
    (gap,) = result.json["runs"][0]["gap_details"]
    assert (result.code, gap["code"]) == (3, "untested-version")
    assert "Triton 3.99.0" in gap["message"]
    assert "an autotuner's configs are not all seen" in gap["message"]


def test_hooks_that_work_pass_and_are_tested_once(tmp_path, monkeypatch):
    notes = []
    monkeypatch.setattr(Progress, "note", lambda _, text: notes.append(text))
    monkeypatch.setattr(measurement, "NEWEST_TESTED", {"Triton": (2, 0), "torch": (2, 0)})
    run = Batch(tmp_path, {"plain": LAUNCH}, thoroughness="quick")["plain"]
    for _ in range(2):
        assert measurement.with_hooks_tested([run], Options(), Progress()) == [run]
    assert sum("a self-test runs once" in note for note in notes) == 1

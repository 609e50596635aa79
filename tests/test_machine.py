import os
import subprocess
import sys

import pytest

from shmemdoctor.checking.machine import usable_jobs

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("files", "asked", "jobs"),
    [
        ({"cpu.max": "max 100000", "memory.max": "max"}, 3, 3),
        ({}, 100, 4),
        ({"cpu.max": "150000 100000"}, None, 2),
        ({"memory.max": str(1 << 30)}, 4, 1),
    ],
)
def test_jobs_respect_the_containers_limits(tmp_path, monkeypatch, files, asked, jobs):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 64 << 30}))
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_jobs(asked, tmp_path) == jobs


AS_ON_WINDOWS = """\
import asyncio, ctypes, os, psutil, signal, subprocess, sys, sysconfig, typer.main, uuid
sys.modules.update(dict.fromkeys(("fcntl", "resource", "pwd", "termios")))
del signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP, signal.SIGKILL, signal.SIGRTMAX, os.fork
sysconfig.get_config_vars()
sys.platform = "win32"
from shmemdoctor.cli import main
main()
"""


@pytest.mark.parametrize("words", ["scan", "run --write-fixes f.toml -d t4 a.py", "check -d t4 a.py"])
def test_windows_is_sent_to_wsl(tmp_path, words):
    (tmp_path / "a.py").touch()
    done = subprocess.run([sys.executable, "-c", AS_ON_WINDOWS, *words.split()], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr.endswith(b"use WSL\n"), os.listdir(tmp_path)) == (2, True, ["a.py"]), done

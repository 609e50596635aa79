import os

import pytest

from shmemdoctor.runner.machine import usable_jobs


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

import functools
import os
import signal
import subprocess
import sys
import time

import pytest

from shmemdoctor.system import processes, workers
from shmemdoctor.system.workers import Pool

pytestmark = pytest.mark.quick

poisoned = []


def poison():
    poisoned.append(True)
    return "poisoned"


def die_if_poisoned():
    if poisoned:
        os._exit(9)
    return "healthy"


def eat():
    hoard = bytearray(b"x") * (200 << 20)
    time.sleep(30)
    return len(hoard)


def test_work_that_eats_memory_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "MEMORY_LIMIT", 50 << 20)
    assert Pool(str(tmp_path), 1).run_alone(eat, 20).end == "memory"


def test_a_crash_is_only_blamed_on_work_that_had_a_fresh_process(tmp_path):
    pool = Pool(str(tmp_path), 1)
    outcomes = pool.map([poison, die_if_poisoned, functools.partial(os._exit, 3)], 20)
    pool.close()
    assert [(found.value, found.end) for found in outcomes] == [
        ("poisoned", "returned"),
        ("healthy", "returned"),
        (None, "crash"),
    ]


def signal_self(number):
    os.kill(os.getpid(), number)
    time.sleep(30)


def run_tool(command):
    try:
        subprocess.run(command, shell=True, check=True)
    except Exception:
        return "the kernel is wrong"


@pytest.mark.parametrize("name", ["KILL", "TERM", "INT", "HUP", "USR1", "XCPU"])
def test_a_signal_from_outside_is_never_blamed_on_the_work(tmp_path, name):
    pool = Pool(str(tmp_path), 1)
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # if an earlier test has compiled here, LLVM swallows it
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        assert pool.run_alone(functools.partial(signal_self, signal.Signals[f"SIG{name}"]), 20).end == "fault"
    finally:
        signal.signal(signal.SIGTERM, before)
    for command in (f"kill -{name} $$", f"sh -c 'kill -{name} $$'; exit $?"):
        assert pool.run_alone(functools.partial(run_tool, command), 20).end == "fault"


@pytest.mark.parametrize("command", ["exit 255", "exit 1", "kill -SEGV $$"])
def test_a_tools_own_failure_is_left_to_the_work(tmp_path, command):
    assert Pool(str(tmp_path), 1).run_alone(functools.partial(run_tool, command), 20).value == "the kernel is wrong"


def hold_core(folder):
    """Goes on until the verdict is there."""
    (folder / f"started-{os.getpid()}").touch()
    while not (folder / "verdict").exists():
        time.sleep(0.01)
    return "done"


@pytest.mark.parametrize(("purpose", "jobs", "starts"), [("search", 1, 2), ("heal", 2, 2)])
def test_a_verdict_ends_a_searchs_work_for_a_while_and_passes_the_heals(tmp_path, purpose, jobs, starts):
    def occupy():
        pool = Pool(str(tmp_path), jobs)
        pool.purpose = purpose
        outcomes = pool.map([functools.partial(hold_core, tmp_path)] * jobs, 60)
        pool.close()
        assert [outcome.value for outcome in outcomes] == ["done"] * jobs

    other = processes.fork(occupy)
    while len(list(tmp_path.glob("started-*"))) < jobs:
        time.sleep(0.01)
    Pool(str(tmp_path), jobs).run_alone((tmp_path / "verdict").touch, 60)
    assert (os.waitpid(other, 0)[1], len(list(tmp_path.glob("started-*")))) == (0, starts)

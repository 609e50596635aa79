import functools
import os
import time

from shmemdoctor.isolation import worker
from shmemdoctor.isolation.pool import Pool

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
    monkeypatch.setattr(worker, "MEMORY_LIMIT", 50 << 20)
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

"""`--fail-fast` stops at the first failure that counts, and never passes off the rest as checked."""

import pytest
from support import cli, pytest_in, write_script

import shmemdoctor

FAST = ("check", "--fail-fast", "--format", "json", "-d", "rtx4090")
LAST = "copied(torch.ones(8, device='cuda'))"
ENDLESS = f"overflow()\ntime.sleep(500)\n{LAST}"
SLOW_TO_FORK = "import sys\nsys.addaudithook(lambda event, _: event == 'os.fork' and time.sleep(0.5))"
CAUGHT = """
try: overflow()
except triton.runtime.errors.OutOfResources: matmul[tiles](*operands(), BM=16, BN=16, BK=16, num_stages=1)
"""


def test_it_ends_with_the_heal_and_no_run_that_was_cut_short_fits(tmp_path):
    done = cli(*FAST, "-d", "h100", write_script(tmp_path, ENDLESS))
    failing, roomy = done.json["runs"]
    assert (done.code, failing["verdict"], roomy["verdict"], done.survivors) == (1, "fails", "incomplete", [])
    assert failing["launches"][0]["heal"]
    for run in (failing, roomy):
        (gap,) = run["gaps"]
        assert "--fail-fast stopped the check" in gap


def test_a_failure_that_the_cache_knows_gets_its_heal_on_a_busy_machine(tmp_path):
    shmemdoctor.check(write_script(tmp_path, "overflow()"), devices="rtx4090", fail_fast=True)
    busy = write_script(tmp_path, f"{SLOW_TO_FORK}\n{ENDLESS}")
    (run,) = shmemdoctor.check(busy, devices="rtx4090", fail_fast=True).runs
    assert run.launches[0].heal


@pytest.mark.parametrize(
    ("body", "options"), [(CAUGHT, {}), ("overflow()", {"ignore": "matmul"})], ids=["caught", "ignored"]
)
def test_a_failure_that_does_not_count_stops_nothing(tmp_path, body, options):
    script = write_script(tmp_path, f"{body}\ntime.sleep(2)\n{LAST}")
    report = shmemdoctor.check(script, devices="rtx4090", fail_fast=True, quick=True, **options)
    assert (report.has_failure, report.is_complete, report.runs[0].launches[-1].kernel) == (False, True, "copy")


def test_a_baseline_is_written_whole_and_then_excuses_its_failure(tmp_path):
    script, baseline = write_script(tmp_path, f"overflow()\ntime.sleep(2)\n{LAST}"), tmp_path / "baseline.json"
    for flag in ("--write-baseline", "--baseline"):
        done = cli(*FAST, flag, baseline, script)
        assert (done.code, done.json["runs"][0]["gaps"]) == (0, [])
        assert '"copy"' in baseline.read_text()


def test_the_plugin_stops_too(tmp_path):
    tests = "def test_first(): overflow()\ndef test_second(): time.sleep(500)\ndef test_third(): pass"
    write_script(tmp_path, tests, "test_slow.py")
    done = pytest_in(tmp_path, "--shmem-device=rtx4090", "--shmem-fail-fast", "--shmem-quick")
    assert done.code == 1, done.out
    assert "--fail-fast stopped the check" in done.out

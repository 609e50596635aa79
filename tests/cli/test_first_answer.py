"""A failure and its heal are told at once, and neither they nor the program wait for a search for edits."""

import json
import os
import pty
import signal
import subprocess

import pytest
from support import COMMAND, cli, line_of, marked_environment, processes_of, write_script

from shmemdoctor.cli.progress import terminal_progress
from shmemdoctor.devices import find_device
from shmemdoctor.model import Launch, Run
from shmemdoctor.report import View

MIXED = """
    from triton.runtime.errors import OutOfResources
    try:
        matmul[tiles](*operands(), BM=64, BN=64, BK=128, num_stages=6)
    except OutOfResources:
        matmul[tiles](*operands(), BM=16, BN=16, BK=16, num_stages=1)
    try:
        matmul[tiles](*operands(), BM=64, BN=64, BK=128, num_stages=7)
    except Exception:
        torch.matmul(*operands()[:2])
    triton.autotune([tile(64, 64, 128, 8), tile(16, 16, 16, 1)], key=[])(matmul)[tiles](*operands())
    matmul[tiles](*operands(), BM=64, BN=64, BK=128, num_stages=5)
"""
# Only a search asks the heuristic about another tile, so no search ever ends.
ENDLESS_SEARCHES = """
    import fcntl
    fcntl.flock(alone := open(__file__), fcntl.LOCK_EX | fcntl.LOCK_NB)
    def even(arguments):
        time.sleep(600 * (arguments["BM"] != 64))
        return 128
    stuck = triton.heuristics({"BK": even})(matmul)
    for stages in range(5, 10):
        stuck[tiles](*operands(), BM=64, BN=64, num_stages=stages)
    if copied(torch.ones(8, device="cuda"))[0].item() == 1:
        stuck[tiles](*operands(), BM=64, BN=64, num_stages=10)
        print("ended")
"""


def announced(result):
    return [line for line in result.err.splitlines() if line.startswith(("found:", "heal:", "no heal:"))]


def test_only_a_failure_that_the_program_relies_on_gets_a_line_and_then_its_heal(tmp_path):
    script = write_script(tmp_path, MIXED)
    site = line_of(script, "num_stages=5")
    found = f"found: matmul needs 128 KiB, but RTX 4090 (sm_89) has 99 KiB, at {site}"
    for _ in ("cold", "warm"):  # with a warm cache, the program's own process gives the verdict
        result = cli("check", "-d", "rtx4090", "--format", "json", script.name, cwd=tmp_path)
        assert (result.code, result.json["schema"]) == (1, 1)
        assert result.err.splitlines() == [
            found,
            f"heal: `shmemdoctor run` heals matmul on RTX 4090, at {site}. "
            "The kernel is rebuilt with 4 stages instead of 5, and then needs 96 KiB.",
        ]
    assert announced(cli("check", "-d", "rtx4090", "--quick", script.name, cwd=tmp_path)) == [found]


def test_an_excused_failure_gets_no_line(tmp_path):
    script = write_script(tmp_path, "overflow()")
    for flags in (["--ignore", "mat*"], ["--write-baseline", "known.json"], ["--baseline", "known.json"]):
        result = cli("check", "-d", "rtx4090", *flags, script.name, cwd=tmp_path)
        assert (result.code, announced(result)) == (0, [])


def test_a_known_failure_with_other_tiles_gets_no_line_and_a_new_one_does(tmp_path):
    fits = "matmul[tiles](*operands(), BM=64, BN=64, BK=128, num_stages=2)\n"

    def check(body, *flags):
        return cli("check", "-d", "rtx4090", *flags, write_script(tmp_path, fits + body).name, cwd=tmp_path)

    check("", "--write-baseline", "clean.json")
    check("matmul[tiles](*operands(), BM=128, BN=128, BK=64, num_stages=5)", "--write-baseline", "known.json")
    retiled = "matmul[tiles](*operands(), BM=64, BN=64, BK=128, num_stages=5)"
    known, new = (check(retiled, "--baseline", name) for name in ("known.json", "clean.json"))
    assert (known.code, announced(known)) == (0, [])
    assert (new.code, announced(new)[0][:27]) == (1, "found: matmul needs 128 KiB")


def test_the_program_its_restart_and_every_heal_get_past_searches_that_never_end(tmp_path):
    environment, script = marked_environment(), write_script(tmp_path, ENDLESS_SEARCHES)
    with subprocess.Popen(
        [*COMMAND, "check", "-d", "rtx4090", "-j", "1", "--format", "json", script],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as process:
        told = ""
        while "ended\n" not in told or told.count("heal: ") < 6:
            told += process.stderr.readline() or pytest.fail(told)
        process.send_signal(signal.SIGINT)
        (run,) = json.loads(process.communicate()[0])["runs"]
    failures = [launch for launch in run["launches"] if launch["kernel"] == "matmul"]
    assert (told.count("found: "), "starts again" in told, processes_of(environment)) == (6, True, [])
    assert [(one["verdict"], one["heal"]["stages"], one["search"]) for one in failures] == [
        ("fails", 4, "cut_short")
    ] * 6


def test_a_launch_of_an_abandoned_start_keeps_the_edit_that_is_found_later(tmp_path):
    body = """
        if not os.path.exists("started"):
            open("started", "w").close()
            overflow()
        if copied(torch.ones(8, device="cuda"))[0].item() == 1:
            print("ended")
    """
    script = write_script(tmp_path, body)
    result = cli("check", "-d", "l4", "--allow-write", tmp_path, "--format", "json", script.name, cwd=tmp_path)
    failure, other = result.json["runs"][0]["launches"]
    assert (failure["search"], failure["closest"]["setting"]["num_stages"]) == ("complete", 4)
    assert (other["kernel"], other["verdict"], len(announced(result)), result.survivors) == ("copy", "fits", 2, [])


def test_a_name_cannot_drive_the_terminal_or_start_a_line(capsys):
    launch = Launch("k\x1b[2J", "a\n::error::b.py:1", "fails", resource="shared_memory", required=2048, available=1024)
    terminal_progress(None, lambda _: True).failed(Run("a.py", find_device("t4"), "3.8.0", "fails"), launch)
    assert capsys.readouterr().err == "found: k\\x1b[2J needs 2 KiB, but T4 (sm_75) has 1 KiB, at a\\n::error::b.py:1\n"


def test_a_scan_shows_its_answers_only_on_a_terminal(capsys, monkeypatch):
    def shown():
        with terminal_progress(View(), lambda _: False) as progress:
            for device in ("h100", "t4"):
                progress.measured(Run("some-case", find_device(device), "3.8.0", "broken"))

    shown()
    assert capsys.readouterr().err == ""
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stream, open(screen, "rb", buffering=0) as drawn:
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr("sys.stderr", stream)
        shown()
        os.write(terminal, b"done")
        text = b""
        while not text.endswith(b"done"):
            text += drawn.read(1 << 16)
    header, row = (text[text.rindex(word) :].partition(b"\n")[0] for word in (b"shared memory", b"some-case"))
    assert (header.index(b"T4") < header.index(b"H100"), row.count(b"crash")) == (True, 2)

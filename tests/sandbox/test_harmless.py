"""After a `check`, the user's files and services are as they were: as root in Docker, and as a plain user."""

import contextlib
import gzip
import importlib.util
import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import (
    COMMAND,
    PRELUDE,
    ROOT,
    Batch,
    Result,
    cli,
    give_to_plain_user,
    marked_environment,
    processes_of,
    pytest_in,
    restricted,
    state_of,
    write_script,
)

import shmemdoctor

LOSS = "def loss(): return copied(torch.ones(64, device='cuda')).sum()\n"
SERVES = "loss(); print('ready', flush=True); time.sleep(200)"


class User:
    """Someone with a project, who starts commands in it."""

    def __init__(self, top, where):
        self.folder, self.where = top / "project", where
        self.folder.mkdir()
        (top / "home").mkdir()
        self.environment = marked_environment(HOME=top / "home", SHMEMDOCTOR_CACHE_DIR=top / "home/cache")

    def has(self, job, **files):
        write_script(self.folder, LOSS + job, "job.py")
        for name, content in files.items():
            (self.folder / name.replace("_", ".")).write_bytes(content)
        if "plain_user" in self.where:
            give_to_plain_user(self.folder.parent)
        self.before = state_of(self.folder)

    def start(self, *words):
        command = [*restricted(self.where), *COMMAND, "check", "--quick", *map(str, words)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, **pipes)

    def check(self, *words):
        with self.start(*words) as process:
            out, err = process.communicate()
        return Result(process.returncode, out, err, processes_of(self.environment))

    @property
    def is_unharmed(self):
        return state_of(self.folder) == self.before and not processes_of(self.environment)


@pytest.fixture(params=["docker", "plain_user"])
def user(tmp_path, request):
    return User(tmp_path, request.param)


def wait_until_ready(process):
    assert "ready\n" in iter(process.stderr.readline, "")


def test_data_that_is_unpacked_and_read_back_is_not_deleted(user):
    job = """import gzip
if not os.path.exists("data.txt"):
    open("data.txt", "wb").write(gzip.open("data.gz").read()); os.remove("data.gz")
for epoch in range(2):
    assert open("data.txt").read() == "the only copy"
    print(value := loss().item(), file=open("log.txt", "a"))
    if value > 1: loss()
"""
    user.has(job, data_gz=gzip.compress(b"the only copy"))
    result = user.check("-d", "rtx4090", "job.py")
    assert (result.code, "starts again" in result.err, user.is_unharmed) == (0, True, True), result.out


def test_checkpoints_and_results_stay(user):
    job = """for step in (3, 4):
    torch.save(value := loss(), f"{step}.pt"); os.remove(f"{step - 2}.pt")
    print(step, value.item(), file=open("results.csv", "a"))
"""
    user.has(job, **{"1_pt": b"trained", "2_pt": b"trained", "results_csv": b"2 0.1\n"})
    result = user.check("-d", "rtx4090", "job.py")
    assert (result.code, user.is_unharmed) == (0, True), result.out
    assert "The sandbox discarded the changes to 1.pt, 2.pt, 3.pt, 4.pt and 1 other path." in result.out


def test_no_device_sees_what_another_has_left(user):
    user.has("if not os.path.exists('features.pt'):\n    overflow(); torch.save(loss(), 'features.pt')\nloss()")
    result = user.check("-j", "1", "-d", "h100,l4,rtx4090", "--format", "json", "job.py")
    assert [run["verdict"] for run in result.json["runs"]] == ["fits", "fails", "fails"]
    assert user.is_unharmed


def test_made_up_values_reach_no_database_and_no_server(user):
    with contextlib.closing(sqlite3.connect(user.folder / "runs.db")) as database:
        database.execute("create table runs (loss)")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        user.has(f"""import sqlite3, urllib.request
assert os.environ["WANDB_MODE"] == "disabled"
with sqlite3.connect("runs.db") as db: db.execute("insert into runs values (?)", (loss().item(),))
try: urllib.request.urlopen("http://{address}/", b"0.5")
except OSError: pass
""")
        result = user.check(
            "-d", "rtx4090", "--format", "json", "--", "env", "WANDB_MODE=online", sys.executable, "job.py"
        )
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert (result.code, user.is_unharmed) == (3, True)
    assert [gap["message"] for gap in result.json["runs"][0]["gap_details"]] == [
        f"a POST request to {address} was refused"
    ]


def test_a_program_that_is_stopped_cleans_up(user):
    user.has(f"open('real/pid', 'x')\ntry: {SERVES}\nfinally: os.rename('real/pid', 'real/done')")
    (user.folder / "real").mkdir(mode=0o777)
    (user.folder / "real").chmod(0o777)
    result = user.check("-d", "rtx4090", "--until-quiet", "1", "--allow-write", "real", "job.py")
    assert (result.code, os.listdir(user.folder / "real"), "Traceback" in result.err) == (0, ["done"], False), (
        result.out
    )


@pytest.mark.parametrize("flags", [[], ["--no-sandbox"]])
def test_the_program_ends_with_a_probe_that_is_killed(user, flags):
    user.has(f"import subprocess; subprocess.Popen(['sleep', '200'], start_new_session=True); {SERVES}")
    with user.start("-d", "rtx4090", *flags, "job.py") as process:
        wait_until_ready(process)
        (probe,) = psutil.Process(process.pid).children()
        probe.kill()
        out, _ = process.communicate()
    assert (process.returncode, "the probe ended early" in out, user.is_unharmed) == (3, True, True)


def test_a_secret_reaches_no_baseline_and_no_report(user):
    user.has("import subprocess; loss(); subprocess.run(['false', *sys.argv], check=True)")
    command = [
        "env",
        "WANDB_API_KEY=NOT_A_SECRET",
        "DB=NOT_A_SECRET_2",
        sys.executable,
        "job.py",
        "--hub_token",
        "hf_NOT_A_SECRET",
    ]
    words = [
        "check",
        "-d",
        "l4",
        "--write-baseline",
        "out.baseline",
        "--format",
        "json",
        "-o",
        "out.json",
        "--",
        *command,
    ]
    done = subprocess.run(
        [*restricted(user.where), *COMMAND, *words], cwd=user.folder, env=user.environment, capture_output=True
    )
    for name in ("text", "markdown", "html", "junit", "sarif", "github"):
        cli("report", "out.json", "--format", name, "-o", f"out.{name}", cwd=user.folder)
    texts = [path.read_text() for path in user.folder.glob("out.*")]
    assert (done.returncode, len(texts), [text for text in texts if "A_SECRET" in text]) == (3, 8, [])
    assert "--hub_token ***" in (user.folder / "out.baseline").read_text()


@pytest.mark.parametrize(
    "words",
    [
        ["-o", "job.py", "--", "python", "job.py"],
        ["-o", "job.py", "--", "sh", "-c", "cd .; python ./job.py>log"],
        ["-o", "job.py", "--", "python", "-m", "job"],
        ["-o", "job.py", "-m", "job"],
        ["-o", "src/app.py", "--", "sh", "-c", "cd src && python app.py"],
        ["-o", "src/app.py", "--", "env", "PYTHONPATH=src", "python", "-m", "app"],
        ["-o", "empty.json", "job.py", "--config=empty.json"],
        ["--write-baseline", "empty.json", "job.py", "empty.json"],
        ["--write-fixes", "empty.json", "job.py", "--config", "empty.json"],
        ["--write-patch", "empty.json", "--", "python", "job.py", "data=empty.json"],
    ],
    ids=" ".join,
)
def test_an_output_never_overwrites_a_file_that_the_command_names(user, words):
    (user.folder / "src").mkdir()
    user.has("", empty_json=b"", **{"src/app_py": b""})
    result = user.check("-d", "l4", *words)
    assert (result.code, "would overwrite" in result.err, user.is_unharmed) == (2, True, True), result.err


class TestStopping:
    CLEANS = {  # noqa: RUF012
        "finally": f"try: {SERVES}\nfinally: print('cleaned')",
        "at_exit": f"import atexit; atexit.register(print, 'cleaned'); {SERVES}",
        "handler": f"import signal; signal.signal(signal.SIGTERM, lambda *_: sys.exit(print('cleaned'))); {SERVES}",
        "shell": "loss(); os.system('trap \"echo cleaned; exit\" TERM; sleep 200 & wait')",
        "shell_with_a_next_step": """
step = 'trap "echo cleaned; exit 0" TERM; sleep 200 & wait'
loss(); os.execlp('bash', 'bash', '-c', 'sh -c "$0"; echo went on', step)
""",
        "stubborn": "loss()\nwhile True:\n    try: time.sleep(200)\n    except BaseException: print('cleaned')",
        "only_a_thread_is_left": """
import atexit, threading
loss(); atexit.register(print, 'cleaned')
threading.Thread(target=time.sleep, args=[200]).start()
""",
        "has_threads": """
import threading
for _ in range(20): threading.Thread(target=time.sleep, args=[200], daemon=True).start()
try: loss(); time.sleep(200)
finally: print('cleaned')
""",
        "already_cleans_up": """
import atexit
loss(); atexit.register(lambda: time.sleep(2) or print('cleaned'))
""",
        # The many children stretch the time between the first process's signal and the last one's.
        "waits_for_a_child": """
import subprocess
children = [subprocess.Popen(['sleep', '200']) for _ in range(100)]
try: loss(); children[-1].wait(); print('went on')
finally: print('cleaned')
""",
        # Python cannot run a handler before the sum is done.
        "busy_worker_of_a_launcher": """
import signal
loss()
if worker := os.fork():
    signal.signal(signal.SIGTERM, lambda *_: os.kill(worker, signal.SIGTERM))
    os.waitpid(worker, 0)
else:
    try:
        while True: sum(range(5_000_000))
    finally: print('cleaned')
""",
        "suspended": "import signal\ntry: loss(); signal.raise_signal(signal.SIGSTOP)\nfinally: print('cleaned')",
    }

    def test_each_program_gets_the_signal_at_which_it_cleans_up(self, tmp_path):
        batch = Batch(
            tmp_path, {name: LOSS + body for name, body in self.CLEANS.items()}, thoroughness="quick", until_quiet=1
        )
        printed = {name: text.removeprefix("ready\n") for name, text in batch.output.items()}
        ends = {name: (run.verdict, run.gaps, printed[name]) for name, run in batch.runs.items()}
        assert ends == dict.fromkeys(self.CLEANS, ("fits", (), "cleaned\n"))

    def test_so_do_the_workers_of_torchrun(self, tmp_path):
        script = write_script(tmp_path, f"{LOSS}try: {SERVES}\nfinally: time.sleep(1); print('cleaned')")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
        result = cli("check", "-d", "l4", "--quick", "--until-quiet", 4, "--", *torchrun, script, cwd=tmp_path)
        assert (result.code, result.err.count("cleaned")) == (0, 2), result.out

    def test_so_does_one_that_runs_out_of_time(self, tmp_path):
        batch = Batch(tmp_path, {"slow": LOSS + self.CLEANS["finally"]}, thoroughness="quick", timeout=4)
        assert ([gap.code for gap in batch["slow"].gaps], batch.output["slow"]) == (["timeout"], "ready\ncleaned\n")

    def test_sigterm_prints_the_report_so_far_and_leaves_nothing(self, tmp_path):
        user, name = User(tmp_path, "docker"), f"left-{os.getpid()}"
        user.has(f"open('/dev/shm/{name}', 'w'); overflow()\n{self.CLEANS['finally']}")
        with user.start("-d", "l4", "--", sys.executable, "job.py") as process:
            wait_until_ready(process)
            (layer,) = [path.parent.parent for path in Path("/dev/shm").glob(f"*/layer/{name}")]
            process.terminate()
            out, err = process.communicate()
        others = [line for line in err.splitlines() if not line.startswith("found: matmul")]
        assert (process.returncode, others) == (128 + signal.SIGTERM, ["cleaned"])
        assert all(words in out for words in ("matmul", "gap[interrupted]", f"/dev/shm/{name}"))
        assert (layer.exists(), Path("/dev/shm", name).exists(), user.is_unharmed) == (False, False, True)


def test_with_no_landlock_the_files_are_still_kept_and_the_report_says_so(tmp_path):
    user = User(tmp_path, "docker,no_landlock")
    user.has("torch.save(loss(), 'model.pt')", model_pt=b"trained")
    result = user.check("-d", "l4", "job.py")
    assert (result.code, "has no Landlock" in result.out, user.is_unharmed) == (0, True, True)


def test_where_nothing_can_protect_nothing_starts_unless_that_is_asked_for(tmp_path):
    user = User(tmp_path, "no_ptrace,no_landlock")
    user.has("torch.save(loss(), 'model.pt')")
    refused = user.check("-d", "l4", "job.py")
    assert (refused.code, "--no-sandbox" in refused.err, "Traceback" in refused.err, user.is_unharmed) == (
        2,
        True,
        False,
        True,
    )
    asked = user.check("-d", "l4", "--no-sandbox", "job.py")
    assert (asked.code, "There was no sandbox" in asked.out, (user.folder / "model.pt").exists()) == (0, True, True)


def test_a_setting_and_an_argument_let_a_path_through(tmp_path, monkeypatch):
    script = write_script(tmp_path, f"{LOSS}loss()\nfor name in 'abc': open(f'{tmp_path}/{{name}}', 'w')")
    (tmp_path / "pyproject.toml").write_text("[tool.shmemdoctor]\nallow-write = ['a']")
    (tmp_path / "below").mkdir()
    assert cli("check", "-d", "l4", "--quick", script, cwd=tmp_path / "below").code == 0
    monkeypatch.chdir(tmp_path)
    (run,) = shmemdoctor.check(script, devices="l4", quick=True, allow_write="b").runs
    assert (run.sandbox.discarded, [name for name in "abc" if (tmp_path / name).exists()]) == (("a", "c"), ["a", "b"])
    with pytest.raises(shmemdoctor.ShmemdoctorError, match="allow-write needs a path"):
        shmemdoctor.check(script, allow_write=[""])


def test_a_package_that_the_program_installs_can_be_imported(tmp_path):
    body = """
        import importlib, sysconfig
        with open(sysconfig.get_path("purelib") + "/only_in_the_layer.py", "w") as file: file.write("size = 64")
        importlib.invalidate_caches(); import only_in_the_layer
        copied(torch.ones(only_in_the_layer.size, device="cuda"))
        """
    run = Batch(tmp_path, {"installs": body}, thoroughness="quick")["installs"]
    assert (run.verdict, run.gaps) == ("fits", ())
    assert importlib.util.find_spec("only_in_the_layer") is None


def test_a_suite_changes_nothing_and_a_repeated_test_finds_no_leftovers(tmp_path):
    (tmp_path / "test_it.py").write_text(f"""{PRELUDE}{LOSS}
def test_cached():
    if not os.path.exists("size"):
        size = int(loss())
        with open("size", "w") as file: file.write(str(size))
    if open("size").read() == "64": overflow()
def test_after(): os.remove("kept"); loss()
""")
    (tmp_path / "pytest.ini").write_text("[pytest]\nlog_file = kept\naddopts = -p own -p no:benchmark --cache-clear")
    (tmp_path / "own.py").write_text("def pytest_sessionstart(): open('started', 'w').close()")
    (tmp_path / ".pytest_cache/v").mkdir(parents=True)
    (tmp_path / "kept").write_text("yesterday's log")
    before = state_of(tmp_path)
    result = pytest_in(tmp_path, "--shmem-device=l4", "--shmem-quick", PYTHONDONTWRITEBYTECODE=1)
    assert (result.code, "1 failed, 1 fit" in result.out, state_of(tmp_path)) == (1, True, before), result.out
    refused = pytest_in(tmp_path, "--shmem-device=l4", "--shmem-output=test_it.py", "test_it.py::test_after")
    assert (refused.code, "would overwrite" in refused.err) == (4, True)


def test_a_suite_that_is_stopped_prints_the_report_so_far(tmp_path):
    (tmp_path / "test_it.py").write_text(f"{PRELUDE}{LOSS}def test_slow():\n    overflow(); {SERVES}")
    command = [sys.executable, "-m", "pytest", "-s", "--shmem-device=l4", "--shmem-quick"]
    environment = {name: value for name, value in marked_environment().items() if not name.startswith("PYTEST_XDIST")}
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        assert any("ready" in line for line in iter(process.stderr.readline, ""))
        process.terminate()
        out, _ = process.communicate()
    assert (process.returncode, "matmul" in out, "gap[interrupted]" in out, processes_of(environment)) == (
        2,
        True,
        True,
        [],
    )


@pytest.mark.parametrize("name", ["layer-norm-bwd", "dynamic-shared-opt-in"])
def test_a_case_of_the_users_changes_nothing(tmp_path, name):
    script = shutil.copytree(ROOT / "cases" / name, tmp_path / "cases/mine") / "standalone.py"
    script.write_text(f"{script.read_text()}\nopen({str(tmp_path / 'kept')!r}, 'w').close()\n")
    (tmp_path / "kept").write_text("mine")
    result = cli("reproduce", "mine", "--cases", "cases", "-d", "h100", "--format", "json", cwd=tmp_path)
    assert (result.code, result.json["runs"][0]["sandbox"]["discarded"], (tmp_path / "kept").read_text()) == (
        0,
        ["kept"],
        "mine",
    )


def test_a_baseline_with_a_secret_from_the_last_release_still_matches(tmp_path):
    """The launch's tile changes, so only its origin can tie it to the old entry."""
    command = ["--", "env", "API_TOKEN=NOT_A_SECRET", "MODE=fast", "python", "script.py"]
    variables = {"cwd": tmp_path, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    write_script(tmp_path, "copied(torch.ones(64, device='cuda'), 16)")
    cli("check", "-d", "l4", "--write-baseline", "known.json", *command, **variables)
    stored = json.loads((tmp_path / "known.json").read_text())
    stored["launches"][0] |= {"origins": [" ".join(command[1:])], "verdict": "fails", "resource": "shared_memory"}
    (tmp_path / "known.json").write_text(json.dumps(stored))
    write_script(tmp_path, "copied(torch.ones(64, device='cuda'), 32)")
    assert "baseline-outdated" in cli("check", "-d", "l4", "--baseline", "known.json", *command, **variables).out
    cli("check", "-d", "l4", "--write-baseline", "known.json", *command, **variables)
    text = (tmp_path / "known.json").read_text()
    assert (len(json.loads(text)["launches"]), "A_SECRET" in text) == (1, False)

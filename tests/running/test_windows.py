"""The installed package on Windows, with triton-windows. On Linux, `test_recipes.py` runs this file under Wine."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="it needs Windows")
SCRIPTS = Path(__file__).parents[1] / "scripts"
TOOL = [sys.executable, "-m", "shmemdoctor"]
ERROR = "OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 101376."
INTERRUPTS_ITS_CONSOLE = """
import ctypes, signal, sys, time
signal.signal(signal.SIGBREAK, signal.default_int_handler)
ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
try:
    assert ctypes.windll.kernel32.GenerateConsoleCtrlEvent(int(sys.argv[1]), 0)
    for _ in range(300):
        time.sleep(0.1)
except KeyboardInterrupt:
    time.sleep(1)
    sys.exit(7)
"""


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    (folder := tmp_path / "my work é").mkdir()
    shutil.copy(SCRIPTS / "bare_job.py", folder / "job.py")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("SHMEMDOCTOR_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    return folder


def start(*words, given="", flags=0, **variables):
    options = {"capture_output": True, "text": True, "errors": "replace", "timeout": 200, "creationflags": flags}
    return subprocess.run(words, input=given, env=os.environ | variables, **options)


def test_run_heals_by_stages_and_by_swap_and_leaves_a_fallback_alone(work):
    done = start(*TOOL, "run", "--write-fixes", "fixes.toml", "job.py", "caught", "deep", "wide")
    assert done.returncode == 0, done.stderr
    fallback, deep, (_, swapped) = json.loads(done.stdout)
    assert (fallback, deep, swapped <= 101376) == ("fallback", [4, 98304], True)
    assert ("product at job.py:" in done.stderr, "B swapped" in done.stderr) == (True, True)
    again = start(*TOOL, "run", "--fixes", "fixes.toml", "job.py", "wide")
    assert ("as remembered" in again.stderr, list(work.glob("*.lock"))) == (True, [])
    assert "heal: product" in start(*TOOL, "cache").stdout
    assert "holds nothing" in " ".join(start(*TOOL, "cache", "--clear").stdout.split())


@pytest.mark.parametrize(("code", "switch"), [("import torch", "1 "), ("import shmemdoctor; shmemdoctor.heal()", "")])
def test_the_variable_and_the_function_heal(code, switch):
    done = start(sys.executable, "-c", f"{code}; import job; print(job.launched('deep'))", SHMEMDOCTOR_HEAL=switch)
    assert done.stdout == "[[4, 98304]]\n", done.stderr


def test_an_embedded_python_is_healed_by_the_variable(tmp_path):
    """As ComfyUI's, it has a `._pth` file, and so ignores PYTHONPATH."""
    base, embedded = Path(sys.base_prefix), tmp_path / "python_embeded"
    embedded.mkdir()
    for path in (base / "python.exe", *base.glob("*.dll"), *base.glob("Library/bin/*.dll")):
        shutil.copy(path, embedded)
    paths, python = embedded / "python{}{}._pth".format(*sys.version_info), embedded / "python.exe"
    paths.write_text(f"{base / 'Lib'}\n{base / 'DLLs'}\nimport site\n")
    assert "ignores PYTHONPATH" in start(*TOOL, "run", "--", python, "-s", "-c", "pass").stderr
    (site := embedded / "Lib/site-packages").mkdir(parents=True)
    installed = Path(pytest.__file__).parents[1]
    (site / "others.pth").write_text(str(installed))
    shutil.copy(installed / "shmemdoctor.pth", site)
    done = start(python, "-s", "job.py", "deep", SHMEMDOCTOR_HEAL="1")
    assert done.stdout == "[[4, 98304]]\n", done.stderr


@pytest.mark.parametrize("code", [0, 7, 0xC0000005])
def test_input_output_words_and_exit_code_are_the_commands(code):
    words = ["a b", 'c"d', "*.py", "%PATH%", "~", "e\\"]
    program = f"import ctypes, sys; print(input(), sys.argv[1:], flush=True); sys.exit(ctypes.c_int32({code}).value)"
    done = start(*TOOL, "run", "--", sys.executable, "-c", program, *words, given="mine\n")
    assert (done.returncode, done.stdout, done.stderr) == (code, f"mine {words}\n", "")


@pytest.mark.parametrize("name", ["my job.bat", "my job.cmd", ".\\my job"])
def test_a_batch_file_gets_its_words_and_keeps_its_exit_code(work, name):
    program = "import os, sys; print('SHMEMDOCTOR_RUN' in os.environ, sys.argv[1:])"
    for suffix in ("bat", "cmd"):
        (work / f"my job.{suffix}").write_text(f'@"{sys.executable}" -c "{program}" %*\n@exit /b 5\n')
    words = ["a b", "c&d", 'e"f', "g|h\\"]
    done = start(*TOOL, "run", "--", name, *words)
    assert (done.returncode, done.stdout) == (5, f"True {words}\n"), done.stderr


@pytest.mark.parametrize("event", ["0", "1"], ids=["ctrl-c", "ctrl-break"])
def test_an_interrupt_is_the_commands_to_handle(event):
    done = start(
        *TOOL, "run", "--", sys.executable, "-c", INTERRUPTS_ITS_CONSOLE, event, flags=subprocess.CREATE_NO_WINDOW
    )
    assert (done.returncode, done.stderr) == (7, "")


def test_killing_run_kills_the_command():
    program = "import time; time.sleep(1); print(flush=True); time.sleep(30); print('survived')"
    words = [*TOOL, "run", "--", sys.executable, "-c", program]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as tool:
        tool.stdout.readline()
        tool.kill()
        assert tool.stdout.read() == b""


@pytest.mark.parametrize(
    ("command", "shown"), [("--help", "explain"), ("devices", "RTX 4090"), ("env", "use WSL"), ("explain", "128 KiB")]
)
def test_the_light_commands_answer(command, shown):
    done = start(*TOOL, command, given=ERROR)
    assert (done.returncode, shown in " ".join(done.stdout.split())) == (0, True), done


@pytest.mark.parametrize("words", ["check job.py", "scan", "reproduce device-heap", "run --device t4 job.py"])
def test_what_measures_says_that_it_needs_wsl(words):
    done = start(*TOOL, *words.split())
    assert (done.returncode, done.stderr.count("\n"), done.stderr.endswith("use WSL\n")) == (2, 1, True), done.stderr


def test_pytest_works_beside_the_plugin(work):
    (work / "test_it.py").write_text("def test_it(): pass")
    plain, checking = (start(sys.executable, "-m", "pytest", "test_it.py", *more) for more in ([], ["--shmem"]))
    assert (plain.returncode, "shmemdoctor" in plain.stdout) == (0, True), plain.stderr
    assert (checking.returncode, "use WSL" in checking.stderr, "Traceback" in checking.stderr) == (4, True, False)

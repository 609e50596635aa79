"""Ways to use the product as a user would."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import textwrap
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from shmemdoctor.checking import packages
from shmemdoctor.checking.progress import Progress
from shmemdoctor.checking.session import run_tasks
from shmemdoctor.devices import find_device
from shmemdoctor.known_cases.registry import find_case, load_cases
from shmemdoctor.options import Options
from shmemdoctor.protocol import Program, Task

ROOT = Path(__file__).parent.parent
HELION_RELEASE = os.environ.get("SHMEMDOCTOR_TEST_HELION", "1.5.1")
TILELANG_RELEASES = {
    "0.1.8": "apache-tvm-ffi==0.1.9",
    "0.1.12": "apache-tvm-ffi==0.1.11",
    "0.1.16": "apache-tvm-ffi==0.1.12",
}
TRITON = tuple(map(int, importlib.metadata.version("triton").split(".")[:2]))
SCRIPTS = Path(__file__).parent / "scripts"
RELEASED = Path(__file__).parent / "released" / "first"
COMMAND = [sys.executable, "-m", "shmemdoctor"]
PRELUDE = f"""\
import sys; sys.path.insert(0, {str(SCRIPTS)!r})
import os, time, torch, triton, triton.language as tl
from kernels import *
"""


@dataclass
class Result:
    code: int
    out: str
    err: str
    survivors: list

    @property
    def json(self):
        return json.loads(self.out)


def marked_environment(**extra):
    """Every process that the command starts inherits the mark."""
    return {**os.environ, "SHMEMDOCTOR_TEST_MARK": uuid.uuid4().hex, **{k: str(v) for k, v in extra.items()}}


def processes_of(environment):
    mark = environment["SHMEMDOCTOR_TEST_MARK"]
    found = psutil.process_iter(["environ"])
    return [one for one in found if (one.info["environ"] or {}).get("SHMEMDOCTOR_TEST_MARK") == mark]


def cli(*arguments, cwd=None, stdin=b"", **environment):
    env = marked_environment(**environment)
    done = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, cwd=cwd, env=env)
    return Result(done.returncode, done.stdout.decode(), done.stderr.decode(), processes_of(env))


def write_script(folder, body, name="script.py"):
    path = Path(folder, name)
    path.write_text(PRELUDE + textwrap.dedent(body))
    return path


def install_helion(folder):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*install, f"helion=={HELION_RELEASE}", "filecheck==1.0.6"], check=True)
    return folder


def tilelang_paths(release):
    others = find_case("mamba3-mimo-bwd", load_cases()).reported.packages
    wanted = [f"tilelang=={release}", TILELANG_RELEASES[release], *(one for one in others[2:] if "einops" not in one)]
    with pytest.MonkeyPatch.context() as patch:
        if folder := os.environ.get("SHMEMDOCTOR_TEST_DOWNLOADS"):
            patch.setenv("SHMEMDOCTOR_CACHE_DIR", folder)
        return tuple(str(packages.provide(one, Progress())) for one in wanted)


def releases(every, *, in_ci):
    """The parameters of a test that is made for each release. CI has time for only some."""
    assert set(in_ci) <= set(every)
    return [pytest.param(one, marks=() if one in in_ci else pytest.mark.exhaustive) for one in every]


def since_triton(*release):
    return pytest.mark.skipif(release > TRITON, reason="this Triton is too old")


def line_of(path, text):
    (number,) = [n for n, line in enumerate(Path(path).read_text().splitlines(), 1) if text in line]
    return f"{Path(path).name}:{number}"


class Batch(Progress):
    """Checks many small scripts in one probe, since importing torch takes longer than most of them."""

    def __init__(self, folder, bodies, device="rtx4090", devices=None, tune=None, gpus=None, heals=False, **options):
        self.output = dict.fromkeys(bodies, "")
        self.notes = []
        self.paths = {name: write_script(folder, body, f"{name}_script.py") for name, body in bodies.items()}
        devices, tune = devices or {}, tune or {}
        tasks = [
            Task(name, Program("script", str(path)), find_device(devices.get(name, device)), tune.get(name, ()))
            for name, path in self.paths.items()
        ]
        depth = options.pop("thoroughness", "default")
        options |= {"quick": depth == "quick", "confirm": depth == "confirm", "only_captures": depth == "capture"}
        runs = run_tasks(tasks, Options(gpus=gpus, finds_heal=heals, **options), self)
        self.runs = {run.subject: run for run in runs}

    def printed(self, run, text):
        self.output[run.partition(" on ")[0]] += text

    def note(self, text):
        self.notes.append(text)

    def starts_again(self, name):
        return any(f"{self.paths[name].name}:" in note for note in self.notes)

    def __getitem__(self, name):
        return self.runs[name]

    def line(self, name, text):
        return line_of(self.paths[name], text)


def pytest_in(folder, *arguments, **environment):
    """A pytest of the user's own, which knows nothing of the one that runs these tests."""
    env = {k: v for k, v in marked_environment(**environment).items() if not k.startswith("PYTEST_XDIST")}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *map(str, arguments)], capture_output=True, cwd=folder, env=env
    )
    return Result(done.returncode, done.stdout.decode(), done.stderr.decode(), processes_of(env))


def make_project(folder, settings=None):
    """A checkout of a library that fits on an RTX 4090."""
    shutil.copytree(SCRIPTS / "project", folder, dirs_exist_ok=True)
    shutil.copy(SCRIPTS / "kernels.py", folder / "mylib")
    (folder / "tests/check_product.py").rename(folder / "tests/test_product.py")
    (folder / ".git").mkdir()
    table = "" if settings is None else f"[tool.shmemdoctor]\n{textwrap.dedent(settings)}"
    (folder / "pyproject.toml").write_text(f'[tool.pytest.ini_options]\npythonpath = ["."]\n{table}')
    return folder


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))
    shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)  # it goes by the size and the second


def is_within(old, new):
    """Whether a later JSON value still has all that an earlier one had."""
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


def restricted(kinds):
    """The words that run a command as in Docker, as a plain user, or on a kernel that lacks something."""
    return [sys.executable, str(SCRIPTS / "restricted.py"), kinds] if kinds else []


def give_to_plain_user(folder):
    if os.geteuid() == 0:
        subprocess.run(["chown", "-hR", "65534:65534", folder], check=True)


def state_of(folder):
    """All that could differ in a tree. The time of change shows even a write that was undone."""
    states = {}
    for path in (Path(folder), *Path(folder).rglob("*")):
        status = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
        states[str(path.relative_to(folder))] = content, status.st_mode, status.st_mtime_ns, status.st_ctime_ns
    return states


@dataclass
class Enclosed:
    code: int
    out: str
    err: str
    gaps: list
    discarded: list
    protection: str


def enclosed(*command, cwd, where="", allow=(), network=False, **environment):
    """Runs a command in the sandbox alone, which takes no import of torch."""
    allowances = json.dumps({"paths": list(map(str, allow)), "network": network})
    words = [*restricted(where), sys.executable, SCRIPTS / "enclosed.py", allowances, *command]
    done = subprocess.run(
        words, cwd=cwd, env=marked_environment(**environment), capture_output=True, text=True, timeout=200
    )
    out, _, lines = done.stdout.rpartition("\nevents:")
    events = [json.loads(line)[1:] for line in lines.splitlines() if line]
    gaps = [(data["notice"]["code"], data["notice"]["message"]) for kind, data in events if kind == "Noticed"]
    end = next((data for kind, data in events if kind == "Contained"), None)
    assert end, done.stderr
    discarded = [os.path.relpath(path, cwd) for path in end["discarded"]]
    return Enclosed(done.returncode, out, done.stderr, gaps, discarded, end["protection"])

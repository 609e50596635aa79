"""`SHMEMDOCTOR_HEAL` and `heal()`, in a Python that has Triton, this package, and none of its dependencies."""

import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support import ROOT, SCRIPTS, cli, write_script

from shmemdoctor.store.cache import cache_folder

pytestmark = pytest.mark.xdist_group("switch")
JOB = SCRIPTS / "bare_job.py"
STARTUP = ROOT / "shmemdoctor/system/startup"
HEALED = [[4, 98304]]
HOOKS = "sum(hasattr(finder, 'is_shmemdoctors') for finder in sys.meta_path)"


def python_with(folder, *modules):
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    for origin in (Path(importlib.util.find_spec(name).origin) for name in modules):
        source = origin.parent if origin.name == "__init__.py" else origin
        (site / source.name).symlink_to(source)
    if "shmemdoctor" in modules:
        shutil.copy(STARTUP / "shmemdoctor.pth", site)
    for name in {"shmemdoctor", "triton", "pluggy"} & set(modules):  # their metadata is read
        (site / f"{name}-0.dist-info").symlink_to(importlib.metadata.distribution(name)._path)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("switch")


@pytest.fixture(scope="module")
def bare(folder):
    return python_with(folder / "bare", "triton", "shmemdoctor")


@pytest.fixture(scope="module")
def start(folder, bare):
    def start(*words, python=bare, **variables):
        own = {"SHMEMDOCTOR_CACHE_DIR": folder / "cache", "TRITON_CACHE_DIR": folder / "triton", **variables}
        environment = {name: str(value) for name, value in own.items() if value is not None}
        command = [python, *words]
        return subprocess.run(
            command, env={"PATH": os.defpath, **environment}, cwd=folder, capture_output=True, text=True
        )

    return start


def test_the_variable_heals_and_the_heal_is_remembered(start):
    first, second = (start(JOB, "caught", "deep", "wide", SHMEMDOCTOR_HEAL=1) for _ in range(2))
    fallback, deep, (_, swapped) = json.loads(first.stdout)
    assert (fallback, [deep], swapped <= 101376) == ("fallback", HEALED, True), first.stderr
    assert (second.stdout, second.stderr.count("as remembered")) == (first.stdout, 2)


def test_a_second_variable_heals_what_the_program_would_catch(start):
    assert json.loads(start(JOB, "caught", SHMEMDOCTOR_HEAL=1, SHMEMDOCTOR_ALWAYS="other,product").stdout) == HEALED


def test_the_function_heals_and_imports_no_compiler_itself(start):
    code = "import sys, shmemdoctor; shmemdoctor.heal(); assert 'triton' not in sys.modules; import bare_job"
    done = start("-c", f"{code}; print(bare_job.launched('deep'))", PYTHONPATH=SCRIPTS)
    assert done.stdout == f"{HEALED}\n", done.stderr


@pytest.mark.parametrize(
    ("value", "hooks"), [("", 0), ("0", 0), ("Off", 0), ("1", 1), ("1 ", 1), ("TRUE", 1), ('"0"', 0)]
)
def test_which_values_switch_it_on(start, value, hooks):
    assert start("-c", f"import sys; print({HOOKS})", SHMEMDOCTOR_HEAL=value).stdout == f"{hooks}\n"


def test_an_unknown_value_heals_nothing_and_says_so(start):
    done = start(JOB, "deep", SHMEMDOCTOR_HEAL="2")
    assert ("SHMEMDOCTOR_HEAL is '2'" in done.stderr, "OutOfResources" in done.stderr) == (True, True)


def test_a_python_that_needs_no_gpu_loads_only_the_hook(start):
    on, off = (set(start("-c", "import sys; print(*sys.modules)", SHMEMDOCTOR_HEAL=n).stdout.split()) for n in (1, ""))
    own = ("", "._version", ".system", ".system.startup", ".system.startup.sitecustomize")
    assert on - off - {"__future__"} == {f"shmemdoctor{name}" for name in own}


def test_a_copy_that_is_not_installed_heals_through_pythonpath(start, folder):
    done = start(JOB, "deep", python=python_with(folder / "other", "triton"), PYTHONPATH=STARTUP, SHMEMDOCTOR_HEAL=1)
    assert json.loads(done.stdout) == HEALED


def test_a_user_without_a_home_is_healed_and_gets_no_folder_named_so(start, folder):
    homeless = "import pwd, bare_job; pwd.getpwuid = {}.__getitem__; print(bare_job.launched('deep'))"
    done = start("-c", homeless, PYTHONPATH=SCRIPTS, SHMEMDOCTOR_HEAL=1, SHMEMDOCTOR_CACHE_DIR=None)
    assert (done.stdout, (folder / "~").exists()) == (f"{HEALED}\n", False), done.stderr


def test_a_relative_folder_for_caches_is_ignored(monkeypatch):
    monkeypatch.delenv("SHMEMDOCTOR_CACHE_DIR", raising=False)
    monkeypatch.setenv("HOME", "/home/me")
    for caches, folder in (("/fast", "/fast"), ("here", "/home/me/.cache"), ("", "/home/me/.cache")):
        monkeypatch.setenv("XDG_CACHE_HOME", caches)
        assert cache_folder() == Path(folder, "shmemdoctor")


@pytest.mark.parametrize("module", ["cutlass.cute", "tilelang"])
def test_it_wakes_for_a_language_that_has_no_triton(start, tmp_path, module):
    """The language is an empty package, so its hook fails, and that must not fail the import."""
    (package := tmp_path / module.replace(".", "/")).mkdir(parents=True)
    (package / "__init__.py").touch()
    code = f"import sys, {module}; print('shmemdoctor.healing.healer' in sys.modules)"
    done = start("-c", code, python=python_with(tmp_path / "v", "shmemdoctor"), PYTHONPATH=tmp_path, SHMEMDOCTOR_HEAL=1)
    assert (done.stdout, "does nothing" in done.stderr) == ("True\n", False), done.stderr


def test_the_flags_of_run_win_and_nothing_is_lent_to_a_plain_heal(folder, bare):
    (folder / "none.toml").write_text("format = 3")
    own = {"TRITON_CACHE_DIR": folder / "triton", "SHMEMDOCTOR_CACHE_DIR": folder / "cache", "cwd": folder}
    assert (
        "OutOfResources" in cli("run", "--fixes", "none.toml", "--", bare, JOB, "deep", SHMEMDOCTOR_HEAL=1, **own).err
    )
    code = (
        f"import sys, importlib.util as u, bare_job; print({HOOKS}, u.find_spec('psutil'), bare_job.launched('deep'))"
    )
    result = cli("run", "--", bare, "-c", code, SHMEMDOCTOR_HEAL=0, PYTHONPATH=SCRIPTS, **own)
    assert result.out == f"1 None {HEALED}\n", result.err


def test_it_does_not_hide_a_failure_from_check(tmp_path):
    script = write_script(tmp_path, "assert 'SHMEMDOCTOR_HEAL' not in os.environ; overflow()")
    result = cli("check", "--quick", "-d", "rtx4090", script, SHMEMDOCTOR_HEAL=1, PYTHONPATH=STARTUP)
    assert (result.code, "Healing it" in result.out + result.err) == (1, False), result.err


def test_the_command_names_what_is_missing(start):
    done = start("-m", "shmemdoctor", "devices")
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "pip install ipython" in line, "typer" in line, "pytest" in line) == (2, True, True, False)


@pytest.mark.parametrize(
    ("use", "what"), [("heal(write_fixes='a.toml')", "a fixes file"), ("check", "shmemdoctor.check")]
)
def test_the_api_names_what_is_missing(start, use, what):
    done = start("-c", f"import shmemdoctor; shmemdoctor.{use}")
    assert f"UnsupportedSystemError: {what} needs packages" in done.stderr


def test_the_jobs_pytest_works_and_the_plugins_flag_names_what_is_missing(start, tmp_path):
    modules = ["pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments", "shmemdoctor"]
    modules += ["tomli", "exceptiongroup", "typing_extensions"] if sys.version_info < (3, 11) else []
    (tmp_path / "test_it.py").write_text("def test_it(): pass")
    python, words = python_with(tmp_path / "v", *modules), ("-m", "pytest", "-W", "error", tmp_path / "test_it.py")
    plain, checking = (start(*words, *more, python=python, SHMEMDOCTOR_HEAL=1) for more in ([], ["--shmem"]))
    assert (plain.returncode, "shmemdoctor" in plain.stdout) == (0, True), plain.stderr
    assert (checking.returncode, "pip install" in checking.stderr, "Traceback" in checking.stderr) == (4, True, False)

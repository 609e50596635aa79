"""Starts Python programs: this package's own in a new process, and the user's script or pytest in this one."""

import os
import runpy
import signal
import sys
from pathlib import Path
from typing import Any

WORKER = "shmemdoctor-worker"
"""A pytest that runs inside the probe has a plugin of this name."""


def python_calling(module: str) -> list[str]:
    """Returns a command that calls the module's `main`. No file in the working folder can stand in for a package."""
    path = "sys.path[:] = [*filter(None, sys.path), sys.argv.pop(1)]"
    home = str(Path(__file__).parents[2])
    return [sys.executable, "-c", f"import sys; {path}; from {module} import main; main()", home]


def become(command: list[str]) -> None:
    """The command takes over this process."""
    if sys.platform == "win32":
        from shmemdoctor.system.windows import stand_by

        stand_by(command)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)


def run_as_main(target: str, *, is_module: bool) -> None:
    """Runs a script or a module as `python` would."""
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(target)))
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")


def run_in_one_process(config: Any) -> None:
    """The probe forks the workers itself, so that they share one import of torch and one record of the launches."""
    if hasattr(config.option, "numprocesses"):
        vars(config.option).update(numprocesses=0, dist="no", distload=False, tx=[], looponfail=False)

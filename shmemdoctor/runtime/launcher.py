"""What `shmemdoctor run` becomes: python -c '...' FIXES script|module TARGET [ARGS]..."""

import os
import runpy
import sys

import shmemdoctor


def main() -> None:
    fixes, kind, *sys.argv = sys.argv[1:]
    shmemdoctor.apply_fixes(fixes)
    run_as_main(sys.argv[0], is_module=kind == "module")


def run_as_main(target: str, *, is_module: bool) -> None:
    """As `python` would."""
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(target)))
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")

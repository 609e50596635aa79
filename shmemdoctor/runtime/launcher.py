"""What `shmemdoctor run` becomes: python -c '...' FIXES script|module TARGET [ARGS]..."""

import os
import runpy
import sys

import shmemdoctor


def main() -> None:
    fixes, kind, *sys.argv = sys.argv[1:]
    shmemdoctor.apply_fixes(fixes)
    if kind == "module":
        sys.path.insert(0, os.getcwd())
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
        runpy.run_path(sys.argv[0], run_name="__main__")

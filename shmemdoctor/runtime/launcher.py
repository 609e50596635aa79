"""What `shmemdoctor run` becomes: python -c '...' FIXES script|module TARGET [ARGS]..."""

import sys

import shmemdoctor
from shmemdoctor.hooks.programs import run_as_main


def main() -> None:
    fixes, kind, *sys.argv = sys.argv[1:]
    shmemdoctor.apply_fixes(fixes)
    run_as_main(sys.argv[0], is_module=kind == "module")

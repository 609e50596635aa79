"""`shmemdoctor run` becomes this program: python -c '...' FIXES script|module TARGET [ARGS]..."""

import sys

from shmemdoctor.hooks.programs import run_as_main
from shmemdoctor.runtime.applying import apply_fixes


def main() -> None:
    fixes, kind, *sys.argv = sys.argv[1:]
    apply_fixes(fixes)
    run_as_main(sys.argv[0], is_module=kind == "module")

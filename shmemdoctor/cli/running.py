"""Implements `run`, which runs the user's script with fixes applied."""

import os
from pathlib import Path
from typing import Annotated

import typer

from shmemdoctor.cli.options import Module, Script, ScriptArguments


def run(
    fixes: Annotated[Path, typer.Option("--fixes", metavar="FILE", help="As `check --write-fixes` wrote it.")],
    script: Script,
    arguments: ScriptArguments = None,
    module: Module = False,
) -> None:
    """Run your script on the real GPU, with working settings applied."""
    from shmemdoctor.files.fixes import read_fixes
    from shmemdoctor.hooks.programs import python_calling
    from shmemdoctor.runner.programs import program_for

    read_fixes(fixes)
    program = program_for(script, arguments or (), module=module)
    command = [*python_calling("shmemdoctor.runtime.launcher"), str(fixes), program.kind, script, *program.arguments]
    # The script takes over this process, so its output, signals and exit code are its own.
    os.execv(command[0], command)

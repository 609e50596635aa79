"""Implements `run`, which runs the user's program on the real GPU, and heals its launches or applies fixes."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from shmemdoctor.cli import flags
from shmemdoctor.cli.flags import CHOICES, Module, ScriptArguments, names_a_command
from shmemdoctor.errors import UsageError


def run(
    context: typer.Context,
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A script, or after -- any command.")],
    arguments: ScriptArguments = None,
    module: Module = False,
    fixes: Annotated[
        Path | None, typer.Option("--fixes", metavar="FILE", help="Apply these fixes, and heal only with --heal.")
    ] = None,
    heal: Annotated[bool, typer.Option("--heal", help="With --fixes, also heal what they do not fix.")] = False,
    write_fixes: Annotated[
        Path | None, typer.Option("--write-fixes", metavar="FILE", help="Add each heal to this file.")
    ] = None,
    prefer: Annotated[
        str | None,
        typer.Option(
            "--prefer",
            metavar="HEAL",
            help="fastest and closest keep as many stages as fit, and smallest takes the least shared memory.",
            autocompletion=lambda: CHOICES,
        ),
    ] = None,
    always: Annotated[
        list[str] | None,
        typer.Option("--always", metavar="KERNEL", help="Heal this kernel even where the program catches its error."),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            "--device",
            "-d",
            metavar="GPU",
            help="Execute as this GPU, on a larger one.",
            autocompletion=flags.devices,
        ),
    ] = None,
) -> None:
    """Run your command on the real GPU, and heal each kernel that overflows."""
    from shmemdoctor.checking.machine import require_linux

    require_linux()  # before the imports that another system may lack

    from shmemdoctor.checking.programs import program_for
    from shmemdoctor.project.settings import choice_named, files_named, names_in, require_spared
    from shmemdoctor.store.fixes import read_fixes, start_fixes
    from shmemdoctor.system.starting import become
    from shmemdoctor.system.startup import sitecustomize as hook

    if fixes:
        read_fixes(fixes)
    if write_fixes and fixes and not heal:
        raise UsageError("--write-fixes keeps heals, and with --fixes nothing is healed unless you add --heal")
    program = program_for(script, arguments or (), module=module, command=names_a_command(context))
    if program.kind == "notebook":
        raise UsageError(f"{script} is a notebook: call `shmemdoctor.heal()` in its first cell instead")
    require_spared("--write-fixes", write_fixes, files_named((script, *program.arguments)))
    settings = {
        **_devices(device),
        "heals": heal or not fixes,
        "prefer": choice_named(prefer),
        "always": names_in(always or ()),
    }
    if write_fixes:
        start_fixes(write_fixes)
    settings |= {name: path and str(path.absolute()) for name, path in (("fixes", fixes), ("write_fixes", write_fixes))}
    python = [sys.executable, "-m", script] if module else [sys.executable, "--", script]
    command = [*([program.target] if program.kind == "command" else python), *program.arguments]
    os.environ.update({**hook.variables(os.environ), hook.RUN: json.dumps(settings)})
    try:
        become(command)  # so its input, output, signals and exit code are its own
    except OSError as error:
        raise UsageError(f"{script} cannot be started: {error.strerror}") from None


def _devices(name: str | None) -> dict[str, Any]:
    if name is None:
        return {"device": None, "host": None}
    from shmemdoctor.checking.machine import Placement
    from shmemdoctor.checking.progress import Progress
    from shmemdoctor.model.codec import encode

    placement = Placement(name, True, Progress(), flag="--device")
    if len(placement.asked) != 1:
        raise UsageError(f"a command runs as one GPU, and {name!r} names {len(placement.asked)}")
    device, host = placement.asked[0], placement.host(placement.asked[0])
    return {"device": None if device == host else encode(device), "host": encode(host)}

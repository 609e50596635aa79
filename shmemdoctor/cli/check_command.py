"""Implements `check`, which measures the user's own programs."""

import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from shmemdoctor.cli.flags import (
    AllowNetwork,
    AllowWrite,
    Devices,
    Format,
    Jobs,
    Module,
    NoSandbox,
    Output,
    Prefer,
    ScriptArguments,
    Timeout,
    Tritons,
    Verbose,
    names_a_command,
)
from shmemdoctor.cli.output import Destination, Exit, exit_of_check
from shmemdoctor.errors import UsageError
from shmemdoctor.model import Report
from shmemdoctor.project.settings import require_spared
from shmemdoctor.report import FORMATS, words
from shmemdoctor.store.files import require_writable


def check(
    context: typer.Context,
    script: Annotated[
        str | None,
        typer.Argument(
            metavar="[SCRIPT]",
            help="A script or a notebook, or after -- any command. Default: those of [tool.shmemdoctor].",
        ),
    ] = None,
    arguments: ScriptArguments = None,
    module: Module = False,
    device: Devices = None,
    triton: Tritons = None,
    sweep: Annotated[
        list[str] | None,
        typer.Option("--sweep", metavar="NAME=A,B", help="Run once for each value, filling {NAME} in ARGS."),
    ] = None,
    tune: Annotated[
        list[str] | None, typer.Option("--tune", metavar="NAME", help="A constexpr that is safe to make smaller.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Stop at each launch's first fit; compile no binary.")] = False,
    confirm: Annotated[bool, typer.Option("--confirm", help="Compile every fitting config to a binary.")] = False,
    execute: Annotated[bool, typer.Option("--execute", help="Run the script for real on the local GPU.")] = False,
    fixes: Annotated[
        Path | None, typer.Option("--fixes", metavar="FILE", help="Check with these fixes applied.")
    ] = None,
    write_fixes: Annotated[
        Path | None, typer.Option("--write-fixes", metavar="FILE", help="Add each failure's heal to this file.")
    ] = None,
    retile: Annotated[
        bool, typer.Option("--retile", help="Write, or execute, the recommended edits instead of the heals.")
    ] = False,
    write_patch: Annotated[
        Path | None,
        typer.Option("--write-patch", metavar="FILE", help="Write the fixes as a checked diff of the source."),
    ] = None,
    prefer: Prefer = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option("--ignore", metavar="KERNEL", help="A kernel, or a pattern, that does not count."),
    ] = None,
    headroom: Annotated[
        str | None,
        typer.Option("--headroom", metavar="SIZE", help="What each launch must leave free: 4096, 4KiB or 10%."),
    ] = None,
    baseline: Annotated[
        Path | None,
        typer.Option("--baseline", metavar="FILE", help="Fail only on what is new or has grown since this baseline."),
    ] = None,
    write_baseline: Annotated[
        Path | None, typer.Option("--write-baseline", metavar="FILE", help="Record what is found as known.")
    ] = None,
    max_growth: Annotated[
        str | None,
        typer.Option("--max-growth", metavar="SIZE", help="How far a launch may grow past the baseline. Default: 10%."),
    ] = None,
    config: Annotated[
        Path | None, typer.Option("--config", metavar="FILE", help="Read [tool.shmemdoctor] from this file.")
    ] = None,
    no_config: Annotated[bool, typer.Option("--no-config", help="Read no settings file.")] = False,
    verbose: Verbose = False,
    format_name: Format = "text",
    output: Output = None,
    jobs: Jobs = None,
    timeout: Timeout = None,
    until_quiet: Annotated[
        float | None,
        typer.Option(
            "--until-quiet", metavar="SECONDS", help="Stop the program when it launches nothing new for so long."
        ),
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option("--gpus", metavar="N", help="How many GPUs it sees. Default: a launcher's local processes, or 1."),
    ] = None,
    allow_write: AllowWrite = None,
    allow_network: AllowNetwork = False,
    no_sandbox: NoSandbox = False,
) -> Exit:
    """Check every Triton launch of your script, notebook or command on any GPU."""
    from shmemdoctor.api import Check
    from shmemdoctor.project.settings import chosen_settings
    from shmemdoctor.project.sweeps import Script, parse_sweep, swept

    measuring = {"devices": device, "triton": triton, "tune": tune, "fixes": fixes, "timeout": timeout}
    measuring |= {"until_quiet": until_quiet, "gpus": gpus}
    measuring |= {"allow_write": allow_write, "allow_network": allow_network or None, "has_sandbox": not no_sandbox}
    ruling = {"ignore": ignore, "headroom": headroom, "baseline": baseline, "max_growth": max_growth}
    settings = chosen_settings(config, no_config, write_baseline, "--", prefer=prefer, **measuring, **ruling)
    if script is None and (module or not settings.scripts):
        where = settings.file or "pyproject.toml"
        no_script = f"name a SCRIPT or a command after --, or list 'scripts' under [tool.shmemdoctor] in {where}"
        raise UsageError("-m needs the name of a module" if module else no_script)
    scripts = (
        settings.scripts
        if script is None
        else (Script(script, tuple(arguments or ()), module, is_command=names_a_command(context)),)
    )
    settings = replace(settings, scripts=swept(scripts, parse_sweep(sweep or ())))
    require_spared("--write-baseline", write_baseline, settings.files_of_scripts)
    require_spared("--write-fixes", write_fixes, [*settings.files_of_scripts, write_baseline])
    if write_fixes:
        _require_fixes_writable(write_fixes, quick=quick)
    if write_patch:
        _require_own_file(write_patch, [*settings.files, write_baseline, write_fixes])
    if retile and not (write_fixes or execute):
        raise UsageError("--retile chooses what --write-fixes writes and --execute runs: add one of them")
    asked = Check(settings, quick, confirm, execute, verbose, jobs, write_baseline, write_fixes, write_patch, retile)
    destination = Destination(format_name, output, FORMATS, verbose=verbose)
    report = destination.spare(*settings.files, write_baseline, write_fixes, write_patch).deliver(
        asked.of_scripts, is_useful_in_part=True
    )
    if write_fixes:
        _write_fixes(report, write_fixes, retile=asked.retiles)
    return exit_of_check(report)


def _require_fixes_writable(path: Path, *, quick: bool) -> None:
    if quick:
        raise UsageError("--write-fixes needs the search, which --quick leaves out")
    require_writable(path)


def _require_own_file(patch: Path, others: list[Path | None]) -> None:
    if patch.suffix == ".py" or patch.resolve() in (other.resolve() for other in others if other):
        raise UsageError(f"--write-patch would overwrite {patch}: name a file for the diff, such as fixes.patch")


def _write_fixes(report: Report, path: Path, *, retile: bool) -> None:
    from shmemdoctor.store.fixes import entry_for, write_fixes

    written = write_fixes(report, path, retile=retile)
    left = [one for one, runs in words.findings(report.runs) if not entry_for(runs[0], one, retile=retile)]
    text = f"wrote {words.count(written, 'fix')} to {path}"
    if left:
        text += f"; there is none to apply for {words.listed(launch.kernel for launch in left)}"
    if any(launch.fix and launch.fix.recipe for launch in left):
        text += ", unless you ask for the edit with --retile"
    print(words.printable(text), file=sys.stderr)
    if written:
        flag, command = f"--fixes {shlex.quote(str(path))}", words.command_text(report.runs[0])
        steps = f"to confirm it, check again with {flag}. To use it:\n  shmemdoctor run {flag} -- {command}"
        print(words.printable(steps), file=sys.stderr)

"""The commands that run kernels through the compiler."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import shmemdoctor
from shmemdoctor.cli.options import (
    Cases,
    Devices,
    Execute,
    Exit,
    Format,
    Jobs,
    Module,
    Output,
    Script,
    ScriptArguments,
    Timeout,
    Tritons,
    Verbose,
)
from shmemdoctor.cli.output import Destination
from shmemdoctor.errors import UsageError
from shmemdoctor.model import Report
from shmemdoctor.protocol import DEFAULT_TIMEOUT
from shmemdoctor.report import FORMATS, render, words
from shmemdoctor.textfiles import require_writable

if TYPE_CHECKING:
    from shmemdoctor.runner.progress import Progress


def scan(
    device: Devices = None,
    triton: Tritons = None,
    smoke: Annotated[bool, typer.Option("--smoke", help="Check that each case behaves as its manifest says.")] = False,
    cases: Cases = None,
    execute: Execute = None,
    format_name: Format = "text",
    output: Output = None,
    jobs: Jobs = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> Exit:
    """Measure every known failure on the common GPUs."""
    report = _deliver(
        Destination(format_name, output, FORMATS),
        lambda progress: shmemdoctor.scan(
            devices=device or (),
            triton=triton or (),
            cases=cases or (),
            execute=execute,
            smoke=smoke,
            jobs=jobs,
            timeout=timeout,
            progress=progress,
        ),
    )
    outcomes = {expectation.outcome for expectation in report.expectations}
    return _exit(failed="violated" in outcomes, complete=report.is_complete and "unchecked" not in outcomes)


def reproduce(
    case: Annotated[str, typer.Argument(metavar="CASE", help="As `shmemdoctor cases` lists it.")],
    as_reported: Annotated[
        bool, typer.Option("--as-reported", help="Download the reporter's library and Triton, and compare the figures.")
    ] = False,
    device: Devices = None,
    triton: Tritons = None,
    cases: Cases = None,
    execute: Execute = None,
    format_name: Format = "text",
    output: Output = None,
    jobs: Jobs = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> Exit:
    """Show one known failure, its cause and its fix."""
    report = _deliver(
        Destination(format_name, output, FORMATS),
        lambda progress: shmemdoctor.reproduce(
            case,
            as_reported=as_reported,
            devices=device or (),
            triton=triton or (),
            cases=cases or (),
            execute=execute,
            jobs=jobs,
            timeout=timeout,
            progress=progress,
        ),
    )
    return _exit(failed=any(found.matches is False for found in report.reported), complete=report.is_complete)


def check(
    script: Script,
    arguments: ScriptArguments = None,
    module: Module = False,
    device: Devices = None,
    triton: Tritons = None,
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
        Path | None, typer.Option("--write-fixes", metavar="FILE", help="Add the working settings to this file.")
    ] = None,
    verbose: Verbose = False,
    format_name: Format = "text",
    output: Output = None,
    jobs: Jobs = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> Exit:
    """Check every Triton launch of your script on any GPU."""
    if write_fixes:
        _require_fixes_writable(write_fixes, quick=quick)
    report = _deliver(
        Destination(format_name, output, FORMATS, verbose=verbose),
        lambda progress: shmemdoctor.check(
            script,
            arguments or (),
            module=module,
            devices=device or (),
            triton=triton or (),
            tune=tune or (),
            execute=execute,
            fixes=fixes,
            map_all=verbose,
            quick=quick,
            confirm=confirm,
            jobs=jobs,
            timeout=timeout,
            progress=progress,
        ),
    )
    if write_fixes:
        _write_fixes(report, write_fixes)
    return _exit(failed=report.has_failure, complete=report.is_complete)


def inspect(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A .cu, .ptx, .cubin, fatbin, shared library or Triton cache.")
    ],
    device: Devices = None,
    threads: Annotated[
        int | None, typer.Option("--threads", metavar="N", help="Judge a launch of N threads a block.")
    ] = None,
    dynamic_shared: Annotated[
        int, typer.Option("--dynamic-shared", metavar="BYTES", help="Judge a launch with this much, after opt-in.")
    ] = 0,
    verbose: Verbose = False,
    format_name: Format = "text",
    output: Output = None,
) -> Exit:
    """Show what each kernel of a CUDA file uses, and whether a launch fits."""
    report = _deliver(
        Destination(format_name, output, FORMATS, verbose=verbose),
        lambda _: shmemdoctor.inspect(file, devices=device or (), threads=threads, dynamic_shared=dynamic_shared),
    )
    return _exit(failed=report.has_failure, complete=report.is_complete)


def _require_fixes_writable(path: Path, *, quick: bool) -> None:
    from shmemdoctor.fixes import existing_fixes

    if quick:
        raise UsageError("--write-fixes needs the search, which --quick leaves out")
    require_writable(path)
    existing_fixes(path)


def _write_fixes(report: Report, path: Path) -> None:
    written = shmemdoctor.write_fixes(report, path)
    failures = (launch for launch, _ in words.findings(report.runs))
    left = [launch.kernel for launch in failures if not (launch.closest and launch.closest.recipe)]
    without = f"; there is none to apply for {words.listed(left)}" if left else ""
    print(words.printable(f"wrote {words.count(written, 'fix')} to {path}{without}"), file=sys.stderr)


def _deliver(destination: Destination, work: Callable[["Progress"], Report]) -> Report:
    from shmemdoctor.cli.progress import terminal_progress

    with terminal_progress() as progress:
        report = work(progress)
    destination.write(render(report, destination.format, destination.view))
    return report


def _exit(*, failed: bool, complete: bool) -> Exit:
    return Exit.FAILURE if failed else Exit.OK if complete else Exit.INCOMPLETE

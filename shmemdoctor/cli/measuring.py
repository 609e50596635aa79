"""The commands that run kernels through the compiler."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

import shmemdoctor
from shmemdoctor.cli.options import Cases, Devices, Exit, Format, Jobs, Output, Timeout, Verbose
from shmemdoctor.cli.output import Destination
from shmemdoctor.model import Report
from shmemdoctor.protocol import DEFAULT_TIMEOUT
from shmemdoctor.report import FORMATS, render

if TYPE_CHECKING:
    from shmemdoctor.runner.progress import Progress


def scan(
    device: Devices = None,
    smoke: Annotated[bool, typer.Option("--smoke", help="Check that each case behaves as its manifest says.")] = False,
    cases: Cases = None,
    format_name: Format = "text",
    output: Output = None,
    jobs: Jobs = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> Exit:
    """Measure every known failure on the common GPUs."""
    report = _deliver(
        Destination(format_name, output, FORMATS),
        lambda progress: shmemdoctor.scan(
            devices=device or (), cases=cases or (), smoke=smoke, jobs=jobs, timeout=timeout, progress=progress
        ),
    )
    outcomes = {expectation.outcome for expectation in report.expectations}
    return _exit(failed="violated" in outcomes, complete=report.is_complete and "unchecked" not in outcomes)


def reproduce(
    case: Annotated[str, typer.Argument(metavar="CASE", help="As `shmemdoctor cases` lists it.")],
    device: Devices = None,
    cases: Cases = None,
    format_name: Format = "text",
    output: Output = None,
    jobs: Jobs = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> Exit:
    """Show one known failure, its cause and its fix."""
    report = _deliver(
        Destination(format_name, output, FORMATS),
        lambda progress: shmemdoctor.reproduce(
            case, devices=device or (), cases=cases or (), jobs=jobs, timeout=timeout, progress=progress
        ),
    )
    return _exit(failed=False, complete=report.is_complete)


def check(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="An unmodified script that uses device='cuda'.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="Everything after SCRIPT goes to the script.")
    ] = None,
    module: Annotated[bool, typer.Option("-m", help="SCRIPT is the name of a module, as in `python -m`.")] = False,
    device: Devices = None,
    tune: Annotated[
        list[str] | None, typer.Option("--tune", metavar="NAME", help="A constexpr that is safe to make smaller.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Stop at each launch's first fit; compile no binary.")] = False,
    confirm: Annotated[bool, typer.Option("--confirm", help="Compile every fitting config to a binary.")] = False,
    verbose: Verbose = False,
    format_name: Format = "text",
    output: Output = None,
    jobs: Jobs = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> Exit:
    """Check every Triton launch of your script on any GPU."""
    report = _deliver(
        Destination(format_name, output, FORMATS, verbose=verbose),
        lambda progress: shmemdoctor.check(
            script,
            arguments or (),
            module=module,
            devices=device or (),
            tune=tune or (),
            quick=quick,
            confirm=confirm,
            jobs=jobs,
            timeout=timeout,
            progress=progress,
        ),
    )
    return _exit(failed=report.has_failure, complete=report.is_complete)


def _deliver(destination: Destination, work: Callable[["Progress"], Report]) -> Report:
    from shmemdoctor.cli.progress import TerminalProgress

    with TerminalProgress() as progress:
        report = work(progress)
    destination.write(render(report, destination.format, destination.view))
    return report


def _exit(*, failed: bool, complete: bool) -> Exit:
    return Exit.FAILURE if failed else Exit.OK if complete else Exit.INCOMPLETE

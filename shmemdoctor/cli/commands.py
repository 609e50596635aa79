"""Implements `scan` and `reproduce` for the known failures, and `inspect` for CUDA files.

Implements `explain`, which diagnoses a pasted error.

Implements `report`, which merges saved reports and writes them in any format.

Implements the commands that only list what is known. They import little, so that they start at once.
"""

import functools
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import shmemdoctor
from shmemdoctor.cli import flags as completion
from shmemdoctor.cli.flags import (
    PLAIN_FORMATS,
    AllowNetwork,
    AllowWrite,
    Cases,
    Devices,
    Execute,
    Format,
    Jobs,
    NoSandbox,
    Output,
    PlainFormat,
    Timeout,
    Tritons,
    Verbose,
)
from shmemdoctor.cli.output import Destination, Exit, exit_for, exit_of_check
from shmemdoctor.protocol import DEFAULT_TIMEOUT
from shmemdoctor.report import FORMATS, render


def scan(
    device: Devices = None,
    triton: Tritons = None,
    smoke: Annotated[bool, typer.Option("--smoke", help="Check that each case behaves as its manifest says.")] = False,
    cases: Cases = None,
    execute: Execute = None,
    verbose: Verbose = False,
    format_name: Format = "text",
    output: Output = None,
    jobs: Jobs = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    allow_write: AllowWrite = None,
    allow_network: AllowNetwork = False,
    no_sandbox: NoSandbox = False,
) -> Exit:
    """Measure every known failure on the common GPUs."""
    flags = _flags(device, triton, cases, execute, jobs, timeout)
    flags |= _allowances(allow_write, allow_network, no_sandbox)
    work = functools.partial(shmemdoctor.scan, smoke=smoke, diagnose=verbose or format_name != "text", **flags)
    report = (
        Destination(format_name, output, FORMATS, verbose=verbose).spare(*_files_of(cases)).deliver(work, is_live=True)
    )
    outcomes = {expectation.outcome for expectation in report.expectations}
    return exit_for(failed="violated" in outcomes, complete=report.is_complete and "unchecked" not in outcomes)


def reproduce(
    case: Annotated[
        str, typer.Argument(metavar="CASE", help="As `shmemdoctor cases` lists it.", autocompletion=completion.cases)
    ],
    as_reported: Annotated[
        bool, typer.Option("--as-reported", help="Download the reporter's library and Triton, and compare the figures.")
    ] = False,
    device: Devices = None,
    triton: Tritons = None,
    cases: Cases = None,
    execute: Execute = None,
    verbose: Verbose = False,
    format_name: Format = "text",
    output: Output = None,
    jobs: Jobs = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    allow_write: AllowWrite = None,
    allow_network: AllowNetwork = False,
    no_sandbox: NoSandbox = False,
) -> Exit:
    """Show one known failure, its cause and its fix."""
    flags = _flags(device, triton, cases, execute, jobs, timeout)
    flags |= _allowances(allow_write, allow_network, no_sandbox)
    work = functools.partial(shmemdoctor.reproduce, case, as_reported=as_reported, **flags)
    report = Destination(format_name, output, FORMATS, verbose=verbose).spare(*_files_of(cases)).deliver(work)
    return exit_for(failed=any(found.matches is False for found in report.reported), complete=report.is_complete)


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
    destination = Destination(format_name, output, FORMATS, verbose=verbose).spare(file)
    report = shmemdoctor.inspect(file, devices=device or (), threads=threads, dynamic_shared=dynamic_shared)
    destination.write(render(report, destination.format, destination.view))
    return exit_of_check(report)


def _flags(device: Any, triton: Any, cases: Any, execute: Any, jobs: Any, timeout: float | None) -> dict[str, Any]:
    lists = {"devices": device or (), "triton": triton or (), "cases": cases or ()}
    return {**lists, "execute": execute, "jobs": jobs, "timeout": timeout}


def _allowances(allow_write: list[str] | None, allow_network: bool, no_sandbox: bool) -> dict[str, Any]:
    return {"allow_write": allow_write or (), "allow_network": allow_network, "sandbox": not no_sandbox}


def _files_of(cases: list[Path] | None) -> list[Path]:
    patterns = ("*.py", "case.toml", "*/*.py", "*/case.toml")
    return [path for folder in cases or () for pattern in patterns for path in folder.glob(pattern)]


def explain(
    log: Annotated[
        str, typer.Argument(metavar="[LOG]", help="A log, a notebook or a .gz. Default: standard input.")
    ] = "-",
    cases: Cases = None,
    format_name: PlainFormat = "text",
    output: Output = None,
) -> Exit:
    """Say what the errors in a log mean, and what to do next."""
    from shmemdoctor.report import explanation

    destination = Destination(format_name, output, PLAIN_FORMATS).spare(log)
    if log == "-" and sys.stdin.isatty():
        print("Paste the error, then press Ctrl-D.", file=sys.stderr)
    found = shmemdoctor.explain(sys.stdin.buffer if log == "-" else log, cases=cases or ())
    destination.write(
        explanation.as_json(found) if format_name == "json" else explanation.as_text(found, destination.view)
    )
    return Exit.OK if found.findings else Exit.INCOMPLETE


def report(
    files: Annotated[list[Path], typer.Argument(metavar="FILE.json...", help="As `--format json` wrote them.")],
    verbose: Verbose = False,
    format_name: Format = "text",
    output: Output = None,
) -> Exit:
    """Merge saved reports, and write them in any format."""
    from shmemdoctor.analysis.merging import merged_reports
    from shmemdoctor.report.json_report import read_report

    destination = Destination(format_name, output, FORMATS, verbose=verbose)
    if destination.format != "json":  # merging into one of the files loses nothing
        destination.spare(*files)
    merged = merged_reports([read_report(path) for path in files])
    destination.write(render(merged, destination.format, destination.view))
    return exit_for(failed=False, complete=merged.is_complete)


def cases(cases: Cases = None, format_name: PlainFormat = "text", output: Output = None) -> None:
    """List the known failures."""
    from shmemdoctor.known_cases.registry import load_cases
    from shmemdoctor.report import listings

    destination, known = Destination(format_name, output, PLAIN_FORMATS), load_cases(cases or ())
    destination.write(
        listings.cases_json(known) if format_name == "json" else listings.cases_text(known, destination.view)
    )


def devices(format_name: PlainFormat = "text", output: Output = None) -> None:
    """List the GPUs and their limits."""
    from shmemdoctor.devices import COMMON, architectures, products
    from shmemdoctor.report import listings

    destination = Destination(format_name, output, PLAIN_FORMATS)
    if format_name == "json":
        destination.write(listings.devices_json(products(), architectures()))
    else:
        destination.write(listings.devices_text(products(), architectures(), COMMON, destination.view))


def env(format_name: PlainFormat = "text", output: Output = None) -> None:
    """Show this machine's GPUs and versions, and what works here."""
    from shmemdoctor.environment import survey
    from shmemdoctor.report import listings

    destination, found = Destination(format_name, output, PLAIN_FORMATS), survey()
    destination.write(listings.as_json(found) if format_name == "json" else listings.as_text(found, destination.view))


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove all heals, measurements and downloads.")] = False,
    format_name: PlainFormat = "text",
    output: Output = None,
) -> None:
    """Show or clear the stored heals, measurements, Tritons and libraries."""
    from shmemdoctor.checking import packages
    from shmemdoctor.report import listings
    from shmemdoctor.store.cache import cache_folder

    destination = Destination(format_name, output, PLAIN_FORMATS)
    if clear:
        packages.clear()
    folder, stored = str(cache_folder()), packages.contents()
    is_json, view = format_name == "json", destination.view
    destination.write(listings.cache_json(folder, stored) if is_json else listings.cache_text(folder, stored, view))

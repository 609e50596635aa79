"""Implements `scan` and `reproduce` for the known failures, and `inspect` for CUDA files."""

import functools
from pathlib import Path
from typing import Annotated, Any

import typer

import shmemdoctor
from shmemdoctor.cli import completion
from shmemdoctor.cli.exits import Exit, exit_for, exit_of_check
from shmemdoctor.cli.options import (
    AllowNetwork,
    AllowWrite,
    Cases,
    Devices,
    Execute,
    Format,
    Jobs,
    NoSandbox,
    Output,
    Timeout,
    Tritons,
    Verbose,
)
from shmemdoctor.cli.output import Destination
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

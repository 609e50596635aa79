"""Implements the commands that take no program of the user's. They import late, so that each starts at once."""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import shmemdoctor
from shmemdoctor.cli.output import Destination, Exit, exit_for, exit_of_check
from shmemdoctor.cli.parsing import case_names

_Case = Annotated[
    str, typer.Argument(metavar="CASE", help="As `shmemdoctor cases` lists it.", autocompletion=case_names)
]
_CudaFile = Annotated[
    Path, typer.Argument(metavar="FILE", help="A .cu, .ptx, .cubin, fatbin, shared library or Triton cache.")
]
_Log = Annotated[str, typer.Argument(metavar="[LOG]", help="A log, a notebook or a .gz. Default: standard input.")]
_Reports = Annotated[list[Path], typer.Argument(metavar="FILE.json...", help="As `--format json` wrote them.")]


def scan(*, destination: Destination, **flags: Any) -> Exit:
    """Measure every known failure on the common GPUs."""
    destination.spare(*_files_of(flags.get("cases")))
    diagnose = destination.view.verbose or destination.format != "text"
    report = destination.deliver(functools.partial(shmemdoctor.scan, diagnose=diagnose, **flags), is_live=True)
    outcomes = {expectation.outcome for expectation in report.expectations}
    return exit_for(failed="violated" in outcomes, complete=report.is_complete and "unchecked" not in outcomes)


def reproduce(case: _Case, *, destination: Destination, **flags: Any) -> Exit:
    """Show one known failure, its cause and its fix."""
    destination.spare(*_files_of(flags.get("cases")))
    report = destination.deliver(functools.partial(shmemdoctor.reproduce, case, **flags))
    return exit_for(failed=any(found.matches is False for found in report.reported), complete=report.is_complete)


def inspect(file: _CudaFile, *, destination: Destination, **flags: Any) -> Exit:
    """Show what each kernel of a CUDA file uses, and whether a launch fits."""
    destination.spare(file)
    report = shmemdoctor.inspect(file, **flags)
    destination.write_report(report)
    return exit_of_check(report)


def _files_of(cases: list[Path] | None) -> list[Path]:
    patterns = ("*.py", "case.toml", "*/*.py", "*/case.toml")
    return [path for folder in cases or () for pattern in patterns for path in folder.glob(pattern)]


def explain(log: _Log = "-", *, destination: Destination, cases: Sequence[Path] = ()) -> Exit:
    """Say what the errors in a log mean, and what to do next."""
    from shmemdoctor.report import explanation

    destination.spare(log)
    if log == "-" and sys.stdin.isatty():
        print("Paste the error, then press Ctrl-D.", file=sys.stderr)
    found = shmemdoctor.explain(sys.stdin.buffer if log == "-" else log, cases=cases)
    destination.write_listing(explanation.as_json, explanation.as_text, found)
    return Exit.OK if found.findings else Exit.INCOMPLETE


def report(files: _Reports, *, destination: Destination) -> Exit:
    """Merge saved reports, and write them in any format."""
    from shmemdoctor.analysis.merging import merged_reports
    from shmemdoctor.report.json_report import read_report

    if destination.format != "json":  # merging into one of the files loses nothing
        destination.spare(*files)
    merged = merged_reports([read_report(path) for path in files])
    destination.write_report(merged)
    return exit_for(failed=False, complete=merged.is_complete)


def cases(*, destination: Destination, cases: Sequence[Path] = ()) -> None:
    """List the known failures."""
    from shmemdoctor.known_cases.registry import load_cases
    from shmemdoctor.report import listings

    destination.write_listing(listings.cases_json, listings.cases_text, load_cases(cases))


def devices(*, destination: Destination) -> None:
    """List the GPUs and their limits."""
    from shmemdoctor.devices import COMMON, architectures, products
    from shmemdoctor.report import listings

    if destination.format == "json":
        destination.write(listings.devices_json(products(), architectures()))
    else:
        destination.write(listings.devices_text(products(), architectures(), COMMON, destination.view))


def env(*, destination: Destination) -> None:
    """Show this machine's GPUs and versions, and what works here."""
    from shmemdoctor.environment import survey
    from shmemdoctor.report import listings

    destination.write_listing(listings.as_json, listings.as_text, survey())


def cache(*, destination: Destination, clear: bool = False) -> None:
    """Show or clear the stored heals, measurements, Tritons and libraries."""
    from shmemdoctor.checking import packages
    from shmemdoctor.report import listings
    from shmemdoctor.store.cache import cache_folder

    if clear:
        packages.clear()
    destination.write_listing(listings.cache_json, listings.cache_text, str(cache_folder()), packages.contents())

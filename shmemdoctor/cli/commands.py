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
from shmemdoctor.flags import PLAIN_FORMATS
from shmemdoctor.report import FORMATS


def scan(*, format_name: str, output: Path | None = None, verbose: bool = False, **flags: Any) -> Exit:
    """Measure every known failure on the common GPUs."""
    destination = Destination(format_name, output, FORMATS, verbose=verbose).spare(*_files_of(flags.get("cases")))
    work = functools.partial(shmemdoctor.scan, diagnose=verbose or format_name != "text", **flags)
    report = destination.deliver(work, is_live=True)
    outcomes = {expectation.outcome for expectation in report.expectations}
    return exit_for(failed="violated" in outcomes, complete=report.is_complete and "unchecked" not in outcomes)


def reproduce(
    case: Annotated[
        str, typer.Argument(metavar="CASE", help="As `shmemdoctor cases` lists it.", autocompletion=case_names)
    ],
    *,
    format_name: str,
    output: Path | None = None,
    verbose: bool = False,
    **flags: Any,
) -> Exit:
    """Show one known failure, its cause and its fix."""
    destination = Destination(format_name, output, FORMATS, verbose=verbose).spare(*_files_of(flags.get("cases")))
    report = destination.deliver(functools.partial(shmemdoctor.reproduce, case, **flags))
    return exit_for(failed=any(found.matches is False for found in report.reported), complete=report.is_complete)


def inspect(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A .cu, .ptx, .cubin, fatbin, shared library or Triton cache.")
    ],
    *,
    format_name: str,
    output: Path | None = None,
    verbose: bool = False,
    **flags: Any,
) -> Exit:
    """Show what each kernel of a CUDA file uses, and whether a launch fits."""
    destination = Destination(format_name, output, FORMATS, verbose=verbose).spare(file)
    report = shmemdoctor.inspect(file, **flags)
    destination.write_report(report)
    return exit_of_check(report)


def _files_of(cases: list[Path] | None) -> list[Path]:
    patterns = ("*.py", "case.toml", "*/*.py", "*/case.toml")
    return [path for folder in cases or () for pattern in patterns for path in folder.glob(pattern)]


def explain(
    log: Annotated[
        str, typer.Argument(metavar="[LOG]", help="A log, a notebook or a .gz. Default: standard input.")
    ] = "-",
    *,
    format_name: str,
    output: Path | None = None,
    cases: Sequence[Path] = (),
) -> Exit:
    """Say what the errors in a log mean, and what to do next."""
    from shmemdoctor.report import explanation

    destination = Destination(format_name, output, PLAIN_FORMATS).spare(log)
    if log == "-" and sys.stdin.isatty():
        print("Paste the error, then press Ctrl-D.", file=sys.stderr)
    found = shmemdoctor.explain(sys.stdin.buffer if log == "-" else log, cases=cases)
    is_json = format_name == "json"
    destination.write(explanation.as_json(found) if is_json else explanation.as_text(found, destination.view))
    return Exit.OK if found.findings else Exit.INCOMPLETE


def report(
    files: Annotated[list[Path], typer.Argument(metavar="FILE.json...", help="As `--format json` wrote them.")],
    *,
    format_name: str,
    output: Path | None = None,
    verbose: bool = False,
) -> Exit:
    """Merge saved reports, and write them in any format."""
    from shmemdoctor.analysis.merging import merged_reports
    from shmemdoctor.report.json_report import read_report

    destination = Destination(format_name, output, FORMATS, verbose=verbose)
    if destination.format != "json":  # merging into one of the files loses nothing
        destination.spare(*files)
    merged = merged_reports([read_report(path) for path in files])
    destination.write_report(merged)
    return exit_for(failed=False, complete=merged.is_complete)


def cases(*, format_name: str, output: Path | None = None, cases: Sequence[Path] = ()) -> None:
    """List the known failures."""
    from shmemdoctor.known_cases.registry import load_cases
    from shmemdoctor.report import listings

    destination, known = Destination(format_name, output, PLAIN_FORMATS), load_cases(cases)
    destination.write(
        listings.cases_json(known) if format_name == "json" else listings.cases_text(known, destination.view)
    )


def devices(*, format_name: str, output: Path | None = None) -> None:
    """List the GPUs and their limits."""
    from shmemdoctor.devices import COMMON, architectures, products
    from shmemdoctor.report import listings

    destination = Destination(format_name, output, PLAIN_FORMATS)
    if format_name == "json":
        destination.write(listings.devices_json(products(), architectures()))
    else:
        destination.write(listings.devices_text(products(), architectures(), COMMON, destination.view))


def env(*, format_name: str, output: Path | None = None) -> None:
    """Show this machine's GPUs and versions, and what works here."""
    from shmemdoctor.environment import survey
    from shmemdoctor.report import listings

    destination, found = Destination(format_name, output, PLAIN_FORMATS), survey()
    destination.write(listings.as_json(found) if format_name == "json" else listings.as_text(found, destination.view))


def cache(*, format_name: str, output: Path | None = None, clear: bool = False) -> None:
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

"""Implements `report`, which merges saved reports and writes them in any format."""

from pathlib import Path
from typing import Annotated

import typer

from shmemdoctor.cli.exits import Exit, exit_for
from shmemdoctor.cli.options import Format, Output, Verbose
from shmemdoctor.cli.output import Destination
from shmemdoctor.report import FORMATS, render


def report(
    files: Annotated[list[Path], typer.Argument(metavar="FILE.json...", help="As `--format json` wrote them.")],
    verbose: Verbose = False,
    format_name: Format = "text",
    output: Output = None,
) -> Exit:
    """Merge saved reports, and write them in any format."""
    from shmemdoctor.analysis.merging import merged_reports
    from shmemdoctor.report.reading import read_report

    destination = Destination(format_name, output, FORMATS, verbose=verbose)
    if destination.format != "json":  # merging into one of the files loses nothing
        destination.spare(*files)
    merged = merged_reports([read_report(path) for path in files])
    destination.write(render(merged, destination.format, destination.view))
    return exit_for(failed=False, complete=merged.is_complete)

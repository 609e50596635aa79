"""Implements `explain`, which diagnoses a pasted error."""

import sys
from typing import Annotated

import typer

import shmemdoctor
from shmemdoctor.cli.exits import Exit
from shmemdoctor.cli.options import PLAIN_FORMATS, Cases, Output, PlainFormat
from shmemdoctor.cli.output import Destination


def explain(
    log: Annotated[
        str, typer.Argument(metavar="[LOG]", help="A log, a notebook or a .gz. Default: standard input.")
    ] = "-",
    cases: Cases = None,
    format_name: PlainFormat = "text",
    output: Output = None,
) -> Exit:
    """Say what the errors in a log mean, and what to do next."""
    from shmemdoctor.report.commands import explanation

    destination = Destination(format_name, output, PLAIN_FORMATS).spare(log)
    if log == "-" and sys.stdin.isatty():
        print("Paste the error, then press Ctrl-D.", file=sys.stderr)
    found = shmemdoctor.explain(sys.stdin.buffer if log == "-" else log, cases=cases or ())
    destination.write(
        explanation.as_json(found) if format_name == "json" else explanation.as_text(found, destination.view)
    )
    return Exit.OK if found.findings else Exit.INCOMPLETE

"""Gathers the commands, and turns each exception into a message and an exit code."""

import contextlib
import os
import sys
from typing import Annotated, Any, NoReturn

import typer

from shmemdoctor._version import __version__
from shmemdoctor.cli import commands
from shmemdoctor.cli.output import Exit
from shmemdoctor.cli.parsing import TakesCommand, with_its_flags
from shmemdoctor.errors import ShmemdoctorError, needing_packages
from shmemdoctor.options import require_known_channels
from shmemdoctor.report.words import printable

app = typer.Typer(
    help="Find, explain and fix GPU shared-memory failures, for any GPU, with or without owning it.",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_TAKES_A_PROGRAM: dict[str, Any] = {"cls": TakesCommand, "context_settings": {"allow_interspersed_args": False}}

for _command in (
    commands.scan,
    commands.reproduce,
    commands.check,
    commands.run,
    commands.inspect,
    commands.explain,
    commands.report,
    commands.cases,
    commands.devices,
    commands.env,
    commands.cache,
):
    app.command(**_TAKES_A_PROGRAM if _command in (commands.check, commands.run) else {})(with_its_flags(_command))


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    if version:
        print(f"shmemdoctor {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())
        raise typer.Exit(Exit.USAGE)
    require_known_channels()


def main() -> NoReturn:
    """Runs the command line. Only here do exceptions become messages."""
    try:
        with needing_packages("this command"):
            code = app(prog_name="shmemdoctor", standalone_mode=False, windows_expand_args=False)
        sys.stdout.flush()
    except (KeyboardInterrupt, typer.Abort):
        code = Exit.INTERRUPTED
    except ShmemdoctorError as error:
        code = _fail(str(error))
    except Exception as error:
        if os.environ.get("SHMEMDOCTOR_TRACEBACK"):
            raise
        if hasattr(error, "format_message"):  # typer's usage errors, whose class it does not export
            code = _fail(error.format_message())
        else:
            code = _fail(f"shmemdoctor itself failed with {error!r}; SHMEMDOCTOR_TRACEBACK=1 shows where")
    sys.exit(int(code or 0))


def _fail(message: str) -> int:
    with contextlib.suppress(OSError):
        print(f"error: {printable(' '.join(message.splitlines()))}", file=sys.stderr)
    return Exit.USAGE

"""The command line parses its flags, calls the API, renders the result and chooses the exit code."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer

from shmemdoctor._version import __version__
from shmemdoctor.cli import check_command, commands, run_command
from shmemdoctor.cli.flags import TakesCommand
from shmemdoctor.cli.output import Exit
from shmemdoctor.errors import ShmemdoctorError
from shmemdoctor.report.words import printable

app = typer.Typer(
    help="Find, explain and fix GPU shared-memory failures, for any GPU, with or without owning it.",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_SCRIPT_TAKES_THE_REST = {"allow_interspersed_args": False}
# With no flags there is nothing to parse, and loading typer's parser takes longer than these do.
_BARE: dict[tuple[str, ...], Callable[[], None]] = {("cases",): commands.cases, ("devices",): commands.devices}

app.command()(commands.scan)
app.command()(commands.reproduce)
app.command(cls=TakesCommand, context_settings=_SCRIPT_TAKES_THE_REST)(check_command.check)
app.command(cls=TakesCommand, context_settings=_SCRIPT_TAKES_THE_REST)(run_command.run)
app.command()(commands.inspect)
app.command()(commands.explain)
app.command()(commands.report)
app.command()(commands.cases)
app.command()(commands.devices)
app.command()(commands.env)
app.command()(commands.cache)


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


def main() -> NoReturn:
    """This is the one place where exceptions become messages."""
    try:
        bare = _BARE.get(tuple(sys.argv[1:]))
        code = bare() if bare else app(prog_name="shmemdoctor", standalone_mode=False)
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

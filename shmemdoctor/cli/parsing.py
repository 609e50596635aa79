"""Gives typer the flags of each command, from the table of flags, and what the shell offers for their values."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from shmemdoctor.cli.output import Destination
from shmemdoctor.flags import Flag, Kind, flags_of, given_flags
from shmemdoctor.report import FORMATS

_TYPES: dict[Kind, object] = {
    "switch": bool,
    "off": bool,
    "either": bool,
    "texts": list[str],
    "names": list[str],
    "paths": list[str],
    "folders": list[Path],
    "input": Path,
    "output": Path,
    "seconds": float,
    "count": int,
}


def with_its_flags(command: Callable[..., object]) -> Callable[..., object]:
    """Returns the command as typer must see it. It is called with its arguments, and with the flags that were given.

    A command that takes a `destination` gets that in place of `--format`, `--output` and `--verbose`.
    """
    flags = flags_of(command.__name__)
    parameters = inspect.signature(command).parameters
    arguments = [one for one in parameters.values() if one.kind is one.POSITIONAL_OR_KEYWORD]

    @functools.wraps(command)
    def called(**parsed: Any) -> object:
        given = given_flags(command.__name__, parsed)
        if "destination" in parameters:
            formats = next(flag.choices or FORMATS for flag in flags if flag.name == "format")
            format_name, output = given.pop("format_name"), given.pop("output", None)
            given["destination"] = Destination(format_name, output, formats, verbose=given.pop("verbose", False))
        return command(*(parsed[one.name] for one in arguments), **given)

    # typer reads a command's flags from its signature, and prefers a type that it finds among the annotations.
    vars(called)["__signature__"] = inspect.Signature([*arguments, *map(_parameter, flags)])
    called.__annotations__ = {}
    return called


def _parameter(flag: Flag) -> inspect.Parameter:
    long = f"--{flag.name}/--no-{flag.name}" if flag.kind == "either" else f"--{flag.name}"
    option = typer.Option(
        False if flag.kind in ("switch", "off") else flag.default,
        *filter(None, (flag.name and long, flag.short)),
        metavar=flag.metavar,
        help=flag.help.replace("{formats}", ", ".join(FORMATS)),
        readable=flag.kind != "output",
        autocompletion=_completion(flag),
    )
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(flag.keyword, kind, default=option, annotation=_TYPES.get(flag.kind, str))


def _completion(flag: Flag) -> Callable[..., list[str]] | None:
    if flag.choices or flag.metavar == "FORMAT":
        return lambda: list(flag.choices or FORMATS)
    return _device_names if flag.metavar == "GPU" else None


def _device_names(incomplete: str) -> list[str]:
    from shmemdoctor.devices import architectures, products

    earlier, comma, _ = incomplete.rpartition(",")
    names = ["local", "common", "all", *(one.name.lower().replace(" ", "") for one in (*products(), *architectures()))]
    return [f"{earlier}{comma}{name}" for name in names]


def case_names() -> list[str]:
    from shmemdoctor.known_cases.registry import load_cases

    return [case.name for case in load_cases(())]


class TakesCommand(TyperCommand):
    def parse_args(self, context: Any, words: list[str]) -> list[str]:
        """The parser drops `--`, which here says that a command follows."""
        given = list(words)
        left = super().parse_args(context, words)
        own = 1 + len(context.params.get("arguments") or ())
        context.meta["is_command"] = given[-own - 1 : -own] == ["--"]
        return left

"""Holds the flags that the commands share.

Lists what the shell offers for the values of flags.
"""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from shmemdoctor.report import FORMATS


def devices(incomplete: str) -> list[str]:
    from shmemdoctor.devices import architectures, products

    earlier, comma, _ = incomplete.rpartition(",")
    names = ["local", "common", "all", *(one.name.lower().replace(" ", "") for one in (*products(), *architectures()))]
    return [f"{earlier}{comma}{name}" for name in names]


def cases() -> list[str]:
    from shmemdoctor.known_cases.registry import load_cases

    return [case.name for case in load_cases(())]


def formats() -> list[str]:
    return list(FORMATS)


PLAIN_FORMATS = ("text", "json")
CHOICES = ("fastest", "closest", "smallest")

ScriptArguments = Annotated[
    list[str] | None, typer.Argument(metavar="[ARGS]...", help="Everything after SCRIPT goes to the script.")
]
Module = Annotated[bool, typer.Option("-m", help="SCRIPT is the name of a module, as in `python -m`.")]
Devices = Annotated[
    list[str] | None,
    typer.Option(
        "--device",
        "-d",
        metavar="GPU",
        help="A product (rtx4090), an architecture (sm_89, gfx942), local, common or all. Repeat it, or use commas.",
        autocompletion=devices,
    ),
]
Tritons = Annotated[
    list[str] | None,
    typer.Option(
        "--triton", metavar="VERSION", help="3.4, 3.4.0 or latest; downloaded if it is missing. Repeat it to compare."
    ),
]
Execute = Annotated[
    bool | None,
    typer.Option(
        "--execute/--no-execute",
        help="Run as each --device on a local GPU, or on none. Default: each local GPU runs as itself.",
    ),
]
Cases = Annotated[list[Path] | None, typer.Option("--cases", metavar="DIR", help="Add the cases in this folder.")]
Format = Annotated[
    str,
    typer.Option("--format", metavar="FORMAT", help=f"One of {', '.join(FORMATS)}.", autocompletion=formats),
]
PlainFormat = Annotated[
    str, typer.Option("--format", metavar="FORMAT", help="text or json.", autocompletion=lambda: PLAIN_FORMATS)
]
Output = Annotated[
    Path | None,
    typer.Option(
        "--output", "-o", metavar="FILE", readable=False, help="Write the report here, not to standard output."
    ),
]
Jobs = Annotated[
    int | None,
    typer.Option(
        "--jobs", "-j", metavar="N", help="Compile at most N kernels at once. Default: what the CPUs and memory allow."
    ),
]
Timeout = Annotated[
    float | None,
    typer.Option(
        "--timeout",
        metavar="SECONDS",
        help="Time for the script on each device (default 600) and for one compile (120).",
    ),
]
Prefer = Annotated[
    str | None,
    typer.Option(
        "--prefer",
        metavar="SETTING",
        help="Recommend the fastest, closest or smallest edit. Default: the fastest if it clearly is.",
        autocompletion=lambda: CHOICES,
    ),
]
AllowWrite = Annotated[
    list[str] | None,
    typer.Option("--allow-write", metavar="PATH", help="Let the program really change this file or folder. Repeat it."),
]
AllowNetwork = Annotated[
    bool, typer.Option("--allow-network", help="Let the program upload, and reach trackers and other services.")
]
NoSandbox = Annotated[
    bool, typer.Option("--no-sandbox", help="Let the program change anything, with values that are made up.")
]
Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Show the launches that fit too, and every config and buffer.")
]


class TakesCommand(TyperCommand):
    def parse_args(self, context: Any, words: list[str]) -> list[str]:
        """The parser drops `--`, which here says that a command follows."""
        given, left = list(words), super().parse_args(context, words)
        own = 1 + len(context.params.get("arguments") or ())
        context.meta["is_command"] = given[-own - 1 : -own] == ["--"]
        return left


def names_a_command(context: typer.Context) -> bool:
    return bool(context.meta["is_command"])

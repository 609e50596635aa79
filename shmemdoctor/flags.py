"""Declares every flag once. The commands, the pytest plugin and `[tool.shmemdoctor]` take theirs from `FLAGS`.

A new flag is one row here, and one field of `Options` under the row's keyword.
Every pytest beside this package loads this module, so it imports next to nothing.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

DEFAULT_TIMEOUT = 600.0
PLAIN_FORMATS = ("text", "json")
PREFERENCES = ("fastest", "closest", "smallest")

Kind = Literal[
    "switch",  # turns its option on
    "off",  # turns its option off
    "either",  # --NAME or --no-NAME, or neither
    "text",
    "texts",  # may be repeated
    "names",  # may be repeated, or hold commas
    "paths",  # may be repeated
    "folders",  # may be repeated
    "input",  # a file to read
    "output",  # a file to write
    "size",
    "seconds",
    "count",
    "preference",
]


class Flag(NamedTuple):
    name: str
    kind: Kind
    metavar: str | None
    places: str
    """The commands that take the flag. `pytest` is the plugin, and `settings` is `[tool.shmemdoctor]`."""
    help: str
    pytest_help: str = ""
    short: str = ""
    stored_as: str = ""
    default: object = None
    most: int | None = None
    choices: tuple[str, ...] = ()

    @property
    def keyword(self) -> str:
        """Returns the flag's name in Python: in `Options`, in the API, and in a command's function."""
        return self.stored_as or self.name.replace("-", "_")


_GATES = "check pytest settings"
_CASES = "scan reproduce"
_REPORTS = "check scan reproduce inspect report"
_LISTINGS = "explain cases devices env cache"
_TIMEOUT_HELP = "Time for the script on each device (default 600) and for one compile (120)."

# `--help` lists the flags in this order. A flag that means something else to another command has a row for each.
FLAGS = (
    Flag("", "switch", None, "check run", "SCRIPT is the name of a module, as in `python -m`.", "", "-m", "module"),
    Flag(
        "as-reported",
        "switch",
        None,
        "reproduce",
        "Download the reporter's library and Triton, and compare the figures.",
    ),
    Flag(
        "device",
        "names",
        "GPU",
        f"{_GATES} {_CASES} inspect",
        "A product (rtx4090), an architecture (sm_89, gfx942), local, common or all. Repeat it, or use commas.",
        pytest_help="Run the tests on this virtual GPU. Repeat it, or use commas.",
        short="-d",
        stored_as="devices",
    ),
    Flag(
        "triton",
        "names",
        "VERSION",
        f"{_GATES} {_CASES}",
        "3.4, 3.4.0 or latest; downloaded if it is missing. Repeat it to compare.",
        pytest_help="Measure with this Triton.",
    ),
    Flag("model", "text", "NAME", "check", "Check a model from its config: a name on the Hub, a folder or a file."),
    Flag(
        "engine",
        "names",
        "ENGINE",
        "check",
        "transformers, vllm or sglang, whose flags follow --. Default: each that is installed.",
        stored_as="engines",
    ),
    Flag("dtype", "text", "DTYPE", "check", "Load the model as this, such as float16."),
    Flag("trust-remote-code", "switch", None, "check", "Run the model's own code, in the sandbox."),
    Flag("smoke", "switch", None, "scan", "Check that each case behaves as its manifest says."),
    Flag("cases", "folders", "DIR", f"{_CASES} explain cases", "Add the cases in this folder."),
    Flag("threads", "count", "N", "inspect", "Judge a launch of N threads a block."),
    Flag("dynamic-shared", "count", "BYTES", "inspect", "Judge a launch with this much, after opt-in.", default=0),
    Flag("clear", "switch", None, "cache", "Remove all heals, measurements and downloads."),
    Flag("sweep", "texts", "NAME=A,B", "check", "Run once for each value, filling {NAME} in ARGS."),
    Flag("tune", "names", "NAME", _GATES, "A constexpr that is safe to make smaller."),
    Flag("quick", "switch", None, "check pytest", "Stop at each launch's first fit; compile no binary."),
    Flag("fail-fast", "switch", None, _GATES, "Stop at the first failure that counts, once it has its heal."),
    Flag("confirm", "switch", None, "check pytest", "Compile every fitting config to a binary."),
    Flag("execute", "switch", None, "check", "Run the script for real on the local GPU."),
    Flag(
        "execute",
        "either",
        None,
        _CASES,
        "Run as each --device on a local GPU, or on none. Default: each local GPU runs as itself.",
    ),
    Flag("fixes", "input", "FILE", _GATES, "Check with these fixes applied."),
    Flag("write-fixes", "output", "FILE", "check pytest", "Add each failure's heal to this file."),
    Flag(
        "retile",
        "switch",
        None,
        "check pytest",
        "Write, or execute, the recommended edits instead of the heals.",
        "Write the recommended edits instead of the heals.",
    ),
    Flag("write-patch", "output", "FILE", "check pytest", "Write the fixes as a checked diff of the source."),
    Flag(
        "prefer",
        "preference",
        "SETTING",
        "check pytest settings",
        "Recommend the fastest, closest or smallest edit. Default: the fastest if it clearly is.",
        choices=PREFERENCES,
    ),
    Flag("ignore", "names", "KERNEL", _GATES, "A kernel, or a pattern, that does not count."),
    Flag("headroom", "size", "SIZE", _GATES, "What each launch must leave free: 4096, 4KiB or 10%."),
    Flag("baseline", "input", "FILE", _GATES, "Fail only on what is new or has grown since this baseline."),
    Flag("write-baseline", "output", "FILE", "check pytest", "Record what is found as known."),
    Flag("max-growth", "size", "SIZE", _GATES, "How far a launch may grow past the baseline. Default: 10%."),
    Flag("config", "input", "FILE", "check pytest", "Read [tool.shmemdoctor] from this file."),
    Flag("no-config", "switch", None, "check pytest", "Read no settings file."),
    Flag(
        "verbose",
        "switch",
        None,
        f"{_REPORTS} pytest",
        "Show the launches that fit too, and every config and buffer.",
        short="-v",
    ),
    Flag(
        "format",
        "text",
        "FORMAT",
        f"{_REPORTS} pytest",
        "One of {formats}.",
        pytest_help="Also write the report, in any format of `shmemdoctor check`.",
        stored_as="format_name",
        default="text",
    ),
    Flag(
        "format",
        "text",
        "FORMAT",
        _LISTINGS,
        "text or json.",
        stored_as="format_name",
        default="text",
        choices=PLAIN_FORMATS,
    ),
    Flag(
        "output",
        "output",
        "FILE",
        f"{_REPORTS} {_LISTINGS} pytest",
        "Write the report here, not to standard output.",
        pytest_help="Write that report here, not to standard output.",
        short="-o",
    ),
    Flag(
        "jobs",
        "count",
        "N",
        f"check pytest {_CASES}",
        "Compile at most N kernels at once. Default: what the CPUs and memory allow.",
        pytest_help="Compile at most N kernels at once.",
        short="-j",
    ),
    Flag("timeout", "seconds", "SECONDS", _GATES, _TIMEOUT_HELP, "Time for each test (default 600) and compile (120)."),
    Flag("timeout", "seconds", "SECONDS", _CASES, _TIMEOUT_HELP, default=DEFAULT_TIMEOUT),
    Flag(
        "until-quiet",
        "seconds",
        "SECONDS",
        "check settings",
        "Stop the program when it launches nothing new for so long.",
    ),
    Flag(
        "gpus",
        "count",
        "N",
        "check settings",
        "How many GPUs it sees. Default: a launcher's local processes, or 1.",
        most=64,
    ),
    Flag(
        "allow-write",
        "paths",
        "PATH",
        f"{_GATES} {_CASES}",
        "Let the program really change this file or folder. Repeat it.",
        pytest_help="Let the tests really change this file or folder.",
    ),
    Flag(
        "allow-network",
        "switch",
        None,
        f"{_GATES} {_CASES}",
        "Let the program upload, and reach trackers and other services.",
        pytest_help="Let the tests upload, and reach services.",
    ),
    Flag(
        "no-sandbox",
        "off",
        None,
        f"check pytest {_CASES}",
        "Let the program change anything, with values that are made up.",
        pytest_help="Let the tests change anything, with values that are made up.",
        stored_as="sandbox",
    ),
    Flag("fixes", "input", "FILE", "run", "Apply these fixes, and heal only with --heal."),
    Flag("heal", "switch", None, "run", "With --fixes, also heal what they do not fix."),
    Flag("write-fixes", "output", "FILE", "run", "Add each heal to this file."),
    Flag(
        "prefer",
        "preference",
        "HEAL",
        "run",
        "fastest and closest keep as many stages as fit, and smallest takes the least shared memory.",
        choices=PREFERENCES,
    ),
    Flag("always", "names", "KERNEL", "run", "Heal this kernel even where the program catches its error."),
    Flag("device", "text", "GPU", "run", "Execute as this GPU, on a larger one.", short="-d"),
)


def flags_of(place: str) -> list[Flag]:
    return [flag for flag in FLAGS if place in flag.places.split()]


def given_flags(place: str, parsed: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values that the user gave, by keyword. A flag that was left out must not beat the settings file."""
    given = {}
    for flag in flags_of(place):
        value = parsed[flag.keyword]
        if flag.kind in ("switch", "off"):
            if value:
                given[flag.keyword] = flag.kind == "switch"
        elif value is not None:
            given[flag.keyword] = value
    return given

"""Reads `[tool.shmemdoctor]` in pyproject.toml, and the flags that beat it.

Reads a size that is given in bytes or as a share.

Keeps an output flag from overwriting a file that the command names.
"""

import contextlib
import math
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast, get_args

from shmemdoctor.errors import UsageError
from shmemdoctor.model import Choice
from shmemdoctor.project.sweeps import Script, swept
from shmemdoctor.protocol import DEFAULT_TIMEOUT, Allowances
from shmemdoctor.store.files import read_text, read_toml
from shmemdoctor.store.tables import Table

_FORM = re.compile(r"\s*(\d{1,12}(?:\.\d+)?)\s*(%|b|kib|)\s*", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Amount:
    number: float
    is_percent: bool = False

    @classmethod
    def parse(cls, value: object, name: str) -> "Amount":
        found = _FORM.fullmatch(str(value))
        # 0.1 may mean a tenth, and would be read as one byte.
        if not found or (found[2].lower() in ("", "b") and "." in found[1]):
            raise UsageError(
                f"{name} must be whole bytes, KiB or a percentage, such as 4096, 4KiB or 10%, not {value!r}"
            )
        return cls(float(found[1]) * (1024 if found[2].lower() == "kib" else 1), found[2] == "%")

    def of(self, whole: int) -> int:
        return math.ceil(whole * self.number / 100 if self.is_percent else self.number)

    def __str__(self) -> str:
        return f"{self.number:g}%" if self.is_percent else f"{self.of(0)} B"


_SEPARATORS = re.compile(r"""[\s=,:;'"<>|&()@]+""")


def files_named(words: Iterable[str], folder: Path | None = None) -> Iterator[Path]:
    """Yields whatever a word may name: itself, a part as in `--config=a.yaml` or a shell's line, or a module.

    A name that leads nowhere stays relative, since the command may change its folder or its `PYTHONPATH`.
    """
    for word in words:
        for part in filter(None, dict.fromkeys([word, word.partition("=")[2], *_SEPARATORS.split(word)])):
            module = part.replace(".", os.sep)
            for name in (os.path.expanduser(part), f"{module}.py", f"{module}/__main__.py"):
                if os.path.isfile(path := Path(folder or "", name)):
                    yield path
                elif not os.path.isabs(name) and not os.path.exists(path):
                    yield Path(name)


def require_spared(what: str, output: Path | None, used: Iterable[str | Path | None]) -> None:
    if output and any(path and _may_mean(path, output) for path in used):
        raise UsageError(f"{what} would overwrite {output}, which this command uses: write it elsewhere")


def _may_mean(path: str | Path, output: Path) -> bool:
    if os.path.isfile(output) and not os.path.exists(path):
        return os.path.abspath(output).endswith(f"{os.sep}{os.path.normpath(path)}")
    return os.path.realpath(path) == os.path.realpath(output)


FORMAT, MOST_GPUS = 1, 64
Names = str | Sequence[str]
Paths = str | Path | Sequence[str | Path]
_NO_HEADROOM, _USUAL_GROWTH = Amount(0), Amount(10, is_percent=True)
_NAME = "shmemdoctor"
_ANY_SPELLING = re.compile(r"shmem[-_]?doctor", re.IGNORECASE)
_LISTS = ("devices", "triton", "tune", "ignore")
_KEYS = ("format", *_LISTS, "scripts", "commands", "headroom", "baseline", "max-growth", "fixes", "prefer")
_KEYS_OF_RUNS = ("timeout", "until-quiet", "gpus", "allow-write", "allow-network")


@dataclass(frozen=True)
class Settings:
    devices: tuple[str, ...] = ()
    triton: tuple[str, ...] = ()
    tune: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    scripts: tuple[Script, ...] = ()
    headroom: Amount = _NO_HEADROOM
    baseline: Path | None = None
    max_growth: Amount = _USUAL_GROWTH
    fixes: Path | None = None
    timeout: float = DEFAULT_TIMEOUT
    file: Path | None = None
    """The settings were read from this file."""
    until_quiet: float | None = None
    gpus: int | None = None
    prefer: Choice | None = None
    allow_write: tuple[Path, ...] = ()
    allow_network: bool = False
    has_sandbox: bool = True

    @property
    def allowances(self) -> Allowances:
        return Allowances(tuple(map(os.path.realpath, self.allow_write)), self.allow_network, self.has_sandbox)

    @property
    def files(self) -> list[Path | None]:
        """Returns all that a check under these settings reads."""
        return [self.file, self.baseline, self.fixes, *self.files_of_scripts]

    @property
    def files_of_scripts(self) -> list[Path]:
        commands = ((script, arguments) for script in self.scripts for _, arguments in script.variants())
        return [
            path for script, arguments in commands for path in files_named((script.target, *arguments), script.folder)
        ]

    def with_flags(self, prefix: str = "--", **flags: Any) -> "Settings":
        """A flag that is None or empty was not given."""
        changes: dict[str, Any] = {}
        for name, value in flags.items():
            if value is None or (name in _LISTS and not (value := names_in(value))):
                continue
            if name == "allow_write" and not (value := paths_in(value, f"{prefix}allow-write")):
                continue
            if name in ("headroom", "max_growth"):
                value = Amount.parse(value, prefix + name.replace("_", "-"))
            if name == "prefer":
                choice_named(value, prefix)
            changes[name] = Path(value).absolute() if name in ("baseline", "fixes") else value
        return replace(self, **changes)


def choice_named(name: object, prefix: str = "--") -> Choice | None:
    if name is not None and name not in get_args(Choice):
        raise UsageError(f"{prefix}prefer takes fastest, closest or smallest, not {name!r}")
    return cast(Choice | None, name)


def names_in(names: Names) -> tuple[str, ...]:
    listed = [names] if isinstance(names, str) else names
    return tuple(name.strip() for group in listed for name in group.split(",") if name.strip())


def paths_in(given: Paths, flag: str) -> tuple[Path, ...]:
    paths = [given] if isinstance(given, (str, os.PathLike)) else given
    # An empty one, as from a variable that is not set, must not stand for the working folder.
    if not all(str(path) and "\0" not in str(path) for path in paths):
        raise UsageError(f"{flag} needs a path, such as outputs or .")
    return tuple(Path(os.path.expanduser(path)).absolute() for path in paths)


def chosen_settings(
    file: str | Path | None, no_file: bool, new_baseline: object, prefix: str, **flags: Any
) -> Settings:
    """Returns the settings for a command line, whose flags start with `prefix`."""
    if file and no_file:
        raise UsageError(f"{prefix}config and {prefix}no-config: choose one")
    if new_baseline and flags.get("baseline"):
        raise UsageError(f"{prefix}baseline compares with a baseline and {prefix}write-baseline makes one: choose one")
    settings = Settings() if no_file else read_settings(Path(file)) if file else find_settings(Path.cwd())
    return settings.with_flags(prefix, **flags)


def find_settings(start: Path) -> Settings:
    """Reads the nearest pyproject.toml that has the table, looking up to the top of the repository."""
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        # Another tool's broken file is not ours to refuse.
        if path.is_file() and _ANY_SPELLING.search(read_text(path, errors="replace")) and (table := _table_in(path)):
            return _settings(table, path)
        if (folder / ".git").exists():
            break
    return Settings()


def read_settings(path: Path) -> Settings:
    if (table := _table_in(path)) is None:
        raise UsageError(f"{path} has no [tool.{_NAME}] table")
    return _settings(table, path.absolute())


def _table_in(path: Path) -> Table | None:
    tools = Table(read_toml(path), str(path)).table("tool")
    if misspelt := next((name for name in tools.data if name != _NAME and _ANY_SPELLING.fullmatch(name)), None):
        raise UsageError(f"{path} has [tool.{misspelt}]; did you mean [tool.{_NAME}]?")
    return Table(tools.get(_NAME, dict), f"{path}, [tool.{_NAME}]") if _NAME in tools.data else None


def _settings(table: Table, path: Path) -> Settings:
    if "format" in table.data:
        table.require_format(FORMAT)
    table.allow_only(*_KEYS, *_KEYS_OF_RUNS)
    if any(type(version) is float for version in _as_list(table.data.get("triton", []))):
        table.fail("'triton' takes versions in quotes, such as \"3.4\": as numbers, 3.1 and 3.10 are the same")
    lists = Table({key: _as_list(table.data.get(key, [])) for key in (*_LISTS, "allow-write")}, table.where)
    names = {key: lists.strings(key) for key in _LISTS}
    files = {key: path.parent / table.get(key, str) for key in ("baseline", "fixes") if key in table.data}
    scripts = tuple(_script(entry, table, path.parent) for entry in table.get("scripts", list, []))
    scripts += tuple(_command(entry, table, path.parent) for entry in table.get("commands", list, []))
    times = {key: table.get(key, float) for key in ("timeout", "until-quiet") if key in table.data}
    for key, seconds in times.items():
        if not 0 < seconds < float("inf"):
            table.fail(f"{key!r} must be a positive number of seconds")
    gpus = table.get("gpus", int) if "gpus" in table.data else None
    if gpus is not None and not 1 <= gpus <= MOST_GPUS:
        table.fail(f"'gpus' must be between 1 and {MOST_GPUS}")
    timeout = times.get("timeout", DEFAULT_TIMEOUT)
    settings = Settings(scripts=scripts, timeout=timeout, file=path, until_quiet=times.get("until-quiet"), gpus=gpus)
    allowed = [text and os.path.join(path.parent, os.path.expanduser(text)) for text in lists.strings("allow-write")]
    settings = replace(settings, allow_network=table.get("allow-network", bool, False))
    with _blamed_on(table):
        settings = settings.with_flags("", allow_write=allowed)
        amounts = {"headroom": table.data.get("headroom"), "max_growth": table.data.get("max-growth")}
        return settings.with_flags("", **names, **files, **amounts, prefer=table.data.get("prefer"))


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _script(entry: object, parent: Table, folder: Path) -> Script:
    if isinstance(entry, str):
        words = _split(entry, parent)
        is_module = words[:1] == ["-m"]
        if not (words := words[is_module:]):
            parent.fail(f"{entry!r} in 'scripts' names no script")
        return Script(words[0], tuple(words[1:]), is_module, folder=folder)
    if not isinstance(entry, dict):
        parent.fail(f"each of 'scripts' must be a command line or a table, not {entry!r:.60}")
    table = Table(entry, f"{parent.where}, scripts")
    table.allow_only("path", "module", "args", "sweep")
    if ("path" in entry) == ("module" in entry):
        table.fail("give either 'path' or 'module'")
    target = table.get("path" if "path" in entry else "module", str)
    return _with_sweep(Script(target, tuple(_words(table, "args")), "module" in entry, folder=folder), table)


def _command(entry: object, parent: Table, folder: Path) -> Script:
    table = Table(entry if isinstance(entry, dict) else {"command": entry}, f"{parent.where}, commands")
    table.allow_only("command", "sweep")
    if not (words := _words(table, "command")):
        table.fail("a command is empty")
    return _with_sweep(Script(words[0], tuple(words[1:]), folder=folder, is_command=True), table)


def _words(table: Table, key: str) -> list[str]:
    return _split(given, table) if isinstance(given := table.data.get(key), str) else _scalars(table, key)


def _with_sweep(script: Script, table: Table) -> Script:
    sweep = table.table("sweep")
    values = {name: _scalars(sweep, name) for name in sweep.data}
    with _blamed_on(table):
        return swept([script], values)[0]


def _scalars(table: Table, key: str) -> list[str]:
    values = table.get(key, list, [])
    if not all(type(value) in (str, int, float) for value in values):
        table.fail(f"{key!r} must be a list of strings and numbers")
    return list(map(str, values))


def _split(line: str, table: Table) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError as error:
        table.fail(f"{line!r} cannot be split into arguments: {str(error).lower()}")


@contextlib.contextmanager
def _blamed_on(table: Table) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        table.fail(str(error))

"""Builds the options of a command from `[tool.shmemdoctor]` in pyproject.toml, and from the flags that beat it."""

import contextlib
import math
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from shmemdoctor.errors import UsageError
from shmemdoctor.flags import FLAGS, PREFERENCES, Flag, flags_of
from shmemdoctor.model import Choice
from shmemdoctor.options import Amount, Options
from shmemdoctor.project.sweeps import Script, swept
from shmemdoctor.store.files import read_text, read_toml
from shmemdoctor.store.tables import Table

FORMAT = 1
Names = str | Sequence[str]
Paths = str | Path | Sequence[str | Path]
_NAME = "shmemdoctor"
_ANY_SPELLING = re.compile(r"shmem[-_]?doctor", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """Adds the programs to check to the options."""

    scripts: tuple[Script, ...] = ()
    file: Path | None = None
    """The settings were read from this file."""

    def with_flags(self, prefix: str = "--", **flags: Any) -> "Settings":
        """Checks the values, whose flags start with `prefix`. One that is None or an empty list was not given."""
        changes = {}
        for keyword, given in flags.items():
            flag = next(flag for flag in FLAGS if flag.keyword == keyword)
            value = None if given is None else _value_of(flag, given, prefix)
            if value not in (None, ()):
                changes[keyword] = value
        return replace(self, **changes)


def _value_of(flag: Flag, given: Any, prefix: str) -> Any:
    name = prefix + flag.name
    match flag.kind:
        case "names":
            return names_in(given)
        case "paths":
            return _real_paths(given, name)
        case "input":
            return Path(given).absolute()
        case "output":
            return Path(given)
        case "size":
            return Amount.parse(given, name)
        case "preference":
            return choice_named(given, prefix)
        case "switch" | "off":
            return bool(given)
        case "seconds" if not 0 < given < math.inf:
            raise UsageError(f"{name} must be a positive number of seconds, not {given:g}")
        case "count" if flag.most and not 1 <= given <= flag.most:
            raise UsageError(f"{name} must be between 1 and {flag.most}, not {given}")
        case "count" if given < 1:
            raise UsageError(f"{name} must be at least 1, not {given}")
    return given


def choice_named(name: object, prefix: str = "--") -> Choice | None:
    if name is not None and name not in PREFERENCES:
        raise UsageError(f"{prefix}prefer takes fastest, closest or smallest, not {name!r}")
    return cast(Choice | None, name)


def names_in(names: Names) -> tuple[str, ...]:
    listed = [names] if isinstance(names, str) else names
    return tuple(name.strip() for group in listed for name in group.split(",") if name.strip())


def _real_paths(given: Paths, flag: str) -> tuple[str, ...]:
    paths = [given] if isinstance(given, (str, os.PathLike)) else given
    # An empty one, as from a variable that is not set, must not stand for the working folder.
    if not all(str(path) and "\0" not in str(path) for path in paths):
        raise UsageError(f"{flag} needs a path, such as outputs or .")
    return tuple(os.path.realpath(os.path.expanduser(path)) for path in paths)


def chosen_settings(prefix: str, config: str | Path | None = None, no_config: bool = False, **flags: Any) -> Settings:
    """Returns the settings for a command line, whose flags start with `prefix`."""
    if config and no_config:
        raise UsageError(f"{prefix}config and {prefix}no-config: choose one")
    if flags.get("write_baseline") and flags.get("baseline"):
        raise UsageError(f"{prefix}baseline compares with a baseline and {prefix}write-baseline makes one: choose one")
    if no_config:
        return Settings().with_flags(prefix, **flags)
    settings = read_settings(Path(config)) if config else find_settings(Path.cwd())
    return settings.with_flags(prefix, **flags)


def find_settings(start: Path) -> Settings:
    """Reads the nearest pyproject.toml that has the table, looking up to the top of the repository."""
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        # Another tool's broken file is not ours to refuse.
        is_ours = path.is_file() and _ANY_SPELLING.search(read_text(path, errors="replace"))
        table = _table_in(path) if is_ours else None
        if table:
            return _settings(table, path)
        if (folder / ".git").exists():
            break
    return Settings()


def read_settings(path: Path) -> Settings:
    table = _table_in(path)
    if table is None:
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
    flags = {flag.keyword.replace("_", "-"): flag for flag in flags_of("settings")}
    table.allow_only("format", "scripts", "commands", *flags)
    values = {flag.keyword: _entry(table, key, flag, path.parent) for key, flag in flags.items() if key in table.data}
    scripts = [_script(entry, table, path.parent) for entry in table.get("scripts", list, [])]
    scripts += [_command(entry, table, path.parent) for entry in table.get("commands", list, [])]
    with _blamed_on(table):
        return Settings(scripts=tuple(scripts), file=path).with_flags("", **values)


def _entry(table: Table, key: str, flag: Flag, folder: Path) -> object:
    """Returns a key's value as its flag would give it. A path in the file starts at the file's folder."""
    match flag.kind:
        case "names":
            return _strings(table, key)
        case "paths":
            return [text and os.path.join(folder, os.path.expanduser(text)) for text in _strings(table, key)]
        case "input" | "output":
            return folder / table.get(key, str)
        case "switch" | "off":
            return table.get(key, bool)
        case "seconds":
            seconds = table.get(key, float)
            if not 0 < seconds < math.inf:
                table.fail(f"{key!r} must be a positive number of seconds")
            return seconds
        case "count" if not 1 <= table.get(key, int) <= (flag.most or math.inf):
            table.fail(f"{key!r} must be between 1 and {flag.most}" if flag.most else f"{key!r} must be at least 1")
    return table.data[key]


def _strings(table: Table, key: str) -> tuple[str, ...]:
    """One string stands for a list of it."""
    value = table.data[key]
    values = value if isinstance(value, list) else [value]
    if key == "triton" and float in map(type, values):
        table.fail("'triton' takes versions in quotes, such as \"3.4\": as numbers, 3.1 and 3.10 are the same")
    return Table({key: values}, table.where).strings(key)


def _script(entry: object, parent: Table, folder: Path) -> Script:
    if isinstance(entry, str):
        words = _split(entry, parent)
        is_module = words[:1] == ["-m"]
        if is_module:
            del words[0]
        if not words:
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
    words = _words(table, "command")
    if not words:
        table.fail("a command is empty")
    return _with_sweep(Script(words[0], tuple(words[1:]), folder=folder, is_command=True), table)


def _words(table: Table, key: str) -> list[str]:
    given = table.data.get(key)
    return _split(given, table) if isinstance(given, str) else _scalars(table, key)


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

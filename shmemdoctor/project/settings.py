"""Builds the options and the programs of a check from `[tool.shmemdoctor]`, and from the flags that beat it."""

import itertools
import math
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, make_dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from shmemdoctor.errors import UsageError
from shmemdoctor.flags import FLAGS, Flag, Kind, flags_of
from shmemdoctor.model.codec import StoredAs, decode_table
from shmemdoctor.options import Amount, Options, choice_named, names_in
from shmemdoctor.store.files import read_text, read_toml

Sweep = Mapping[str, Sequence[object]]
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_MOST_VARIANTS = 1000
FORMAT = 1
Paths = str | Path | Sequence[str | Path]
_NAME = "shmemdoctor"
_ANY_SPELLING = re.compile(r"shmem[-_]?doctor", re.IGNORECASE)
_Words = tuple[Annotated[str, StoredAs(str | int | float, str)], ...]
# A flag of another kind takes any value here, and `_value_of` checks it.
_SHAPES: dict[Kind, object] = {
    "names": tuple[str, ...] | str,
    "paths": tuple[str, ...] | str,
    "input": Path,
    "output": Path,
    "switch": bool,
    "off": bool,
    "seconds": float,
    "count": int,
}


@dataclass(frozen=True)
class Script:
    target: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False
    sweep: Sweep = field(default_factory=dict)
    folder: Path | None = None
    """This is where it runs, if it comes from a settings file."""
    is_command: bool = False
    """Says whether `target` may be any program."""

    @property
    def placeholders(self) -> set[str]:
        return {name for argument in self.arguments for name in _PLACEHOLDER.findall(argument)}

    def variants(self) -> Iterator[tuple[dict[str, str], tuple[str, ...]]]:
        """Yields each combination of values, with the arguments that it gives."""
        choices = [dict.fromkeys(map(str, values)) for values in self.sweep.values()]
        for number, values in enumerate(itertools.product(*choices), 1):
            if number > _MOST_VARIANTS:
                raise UsageError(f"the sweep of {self.target} has more than {_MOST_VARIANTS} combinations")
            chosen = dict(zip(self.sweep, values, strict=True))
            yield chosen, tuple(_filled(argument, chosen) for argument in self.arguments)


def _filled(argument: str, values: dict[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), argument)


def parse_sweep(texts: Sequence[str]) -> Sweep:
    sweep: dict[str, list[str]] = {}
    for text in texts:
        name, _, values = text.partition("=")
        listed = [value.strip() for value in values.split(",")]
        if not re.fullmatch(r"\w+", name) or not all(listed):
            raise UsageError(f"--sweep looks like HEAD=64,128,256, not {text!r}")
        sweep.setdefault(name, []).extend(listed)
    return sweep


def swept(scripts: Sequence[Script], sweep: Sweep) -> tuple[Script, ...]:
    """Each script takes the names that its arguments use, in place of its own values for them."""
    for name, values in sweep.items():
        if isinstance(values, str) or not values:
            raise UsageError(f"the sweep of {name} needs a list of values")
        if not any(name in script.placeholders for script in scripts):
            raise UsageError(f"the sweep of {name} changes nothing: put {{{name}}} in the script's arguments")
    return tuple(
        replace(script, sweep={**script.sweep, **{name: sweep[name] for name in sweep if name in script.placeholders}})
        for script in scripts
    )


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
            return Path(given) if given else None  # as from a variable that CI has not set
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
        if table is not None:
            return _settings(table, path)
        if (folder / ".git").exists():
            break
    return Settings()


def read_settings(path: Path) -> Settings:
    table = _table_in(path)
    if table is None:
        raise UsageError(f"{path} has no [tool.{_NAME}] table")
    return _settings(table, path)


@dataclass(frozen=True)
class _Pyproject:
    tool: dict[str, object] = field(default_factory=dict)


def _table_in(path: Path) -> dict[str, Any] | None:
    tools = decode_table(_Pyproject, read_toml(path), str(path), ignores_unknown=True).tool
    for name in tools:
        if name != _NAME and _ANY_SPELLING.fullmatch(name):
            raise UsageError(f"{path} has [tool.{name}]; did you mean [tool.{_NAME}]?")
    table = tools.get(_NAME)
    if table is None or isinstance(table, dict):
        return table
    raise UsageError(f"{path}, [tool]: {_NAME!r} must be a table, not {table!r:.60}")


def _settings(table: dict[str, Any], path: Path) -> Settings:
    where, folder = f"{path}, [tool.{_NAME}]", path.absolute().parent
    versions = table.get("triton")
    if float in map(type, versions if isinstance(versions, list) else [versions]):
        cause = "'triton' takes versions in quotes, such as \"3.4\": as numbers, 3.1 and 3.10 are the same"
        raise UsageError(f"{where}: {cause}")
    record = make_dataclass("SettingsTable", map(_field_for, flags_of("settings")), bases=(_ProgramKeys,), frozen=True)
    stored: Any = decode_table(record, {"format": FORMAT, **table}, where, newest_format=FORMAT)
    scripts = tuple(replace(script, folder=folder) for script in (*stored.scripts, *stored.commands))
    values = {flag.keyword: _from_folder(flag, getattr(stored, flag.keyword), folder) for flag in flags_of("settings")}
    try:
        return Settings(scripts=scripts, file=path.absolute()).with_flags("", **values)
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None


def _field_for(flag: Flag) -> tuple[str, object, Any]:
    key = flag.keyword.replace("_", "-")
    return flag.keyword, _SHAPES.get(flag.kind, object), field(default=None, metadata={"key": key})


def _from_folder(flag: Flag, value: Any, folder: Path) -> object:
    """A path in the file starts at the file's folder."""
    if value is not None and flag.kind == "paths":
        texts = [value] if isinstance(value, str) else value
        return [text and os.path.join(folder, os.path.expanduser(text)) for text in texts]
    return folder / value if isinstance(value, Path) else value


@dataclass(frozen=True)
class _ScriptTable:
    path: str | None = None
    module: str | None = None
    args: str | _Words = ()
    sweep: dict[str, _Words] = field(default_factory=dict)


@dataclass(frozen=True)
class _CommandTable:
    command: str | _Words = ()
    sweep: dict[str, _Words] = field(default_factory=dict)


def _script(entry: str | _ScriptTable) -> Script:
    if isinstance(entry, str):
        words = _split(entry)
        is_module = words[:1] == ("-m",)
        if is_module:
            words = words[1:]
        if not words:
            raise UsageError(f"{entry!r} in 'scripts' names no script")
        return Script(words[0], words[1:], is_module)
    if (entry.path is None) == (entry.module is None):
        raise UsageError("give either 'path' or 'module'")
    script = Script(entry.path or entry.module or "", _split(entry.args), is_module=entry.path is None)
    return swept([script], entry.sweep)[0]


def _command(entry: str | _Words | _CommandTable) -> Script:
    table = entry if isinstance(entry, _CommandTable) else _CommandTable(entry)
    words = _split(table.command)
    if not words:
        raise UsageError("a command is empty")
    return swept([Script(words[0], words[1:], is_command=True)], table.sweep)[0]


def _split(line: str | _Words) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(line)) if isinstance(line, str) else line
    except ValueError as error:
        raise UsageError(f"{line!r} cannot be split into arguments: {str(error).lower()}") from None


@dataclass(frozen=True)
class _ProgramKeys:
    """The table has these keys, and one for each of its flags."""

    format: int
    scripts: tuple[Annotated[Script, StoredAs(str | _ScriptTable, _script)], ...] = ()
    commands: tuple[Annotated[Script, StoredAs(str | _Words | _CommandTable, _command)], ...] = ()

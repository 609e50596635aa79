"""Describes the scripts and commands to check, and sweeps over their arguments."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from shmemdoctor.errors import UsageError

Sweep = Mapping[str, Sequence[object]]
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_MOST_VARIANTS = 1000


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

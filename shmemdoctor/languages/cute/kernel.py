"""Describes one `kernel(...).launch(...)` as the DSL traces it."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shmemdoctor.languages.cute import internals
from shmemdoctor.model import Setting
from shmemdoctor.projects import module_of
from shmemdoctor.source.sites import Sites


@dataclass(frozen=True)
class Kernel:
    name: str
    symbol: str
    """The compiler knows it by this name."""
    site: str
    definition: str
    module: str
    setting: Setting
    dtypes: tuple[str, ...]
    grid: tuple[int, ...]
    """An axis whose size the host works out counts as 1."""
    threads: int | None


def name_of(function: Any) -> str:
    """Libraries have many methods that are named `kernel` or `__call__`."""
    return str(function.__qualname__.rpartition("<locals>.")[2])


def traced(launcher: Any, config: Mapping[str, Any], sites: Sites) -> Kernel:
    """`launcher` has just been launched with `config`, and that line is still on the stack."""
    function, code = launcher.funcBody, launcher.funcBody.__code__
    arguments = inspect.signature(function).bind(*launcher.func_args, **launcher.func_kwargs).arguments
    constants = {name: value for name, value in arguments.items() if type(value) in (int, bool, str)}
    types = (getattr(value, "element_type", None) for value in arguments.values())
    block = _axes(config.get("block"))
    return Kernel(
        name=name_of(function),
        symbol=launcher._launch_name,
        site=sites.of(internals.user_frame()),
        definition=sites.show(code.co_filename, code.co_firstlineno),
        module=module_of(function),
        setting={**constants, "block": "x".join(str(size or "?") for size in block)},
        dtypes=tuple(dict.fromkeys(kind.__name__ for kind in types if isinstance(kind, type))),
        grid=tuple(size or 1 for size in _axes(config.get("grid"))),
        threads=math.prod(size or 0 for size in block) or None,
    )


def _axes(sizes: Any) -> list[int | None]:
    given = list(sizes) if isinstance(sizes, (list, tuple)) else [sizes]
    return [size if isinstance(size, int) else None for size in given] + [1] * (3 - len(given))

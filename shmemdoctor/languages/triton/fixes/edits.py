"""Writes a fix down, as an edit for the kernel's author and as a recipe for those who only use the library."""

import os
from collections.abc import Iterator
from typing import Any

from shmemdoctor.languages.triton.compat.launcher.layers import Call, config_keywords, layers_of, origin_of
from shmemdoctor.languages.triton.compat.requests import Request
from shmemdoctor.languages.triton.source.identity import identity_of, plain, specialization_of
from shmemdoctor.languages.triton.source.roles import roles_of
from shmemdoctor.model import Edit, Launch, Recipe, Setting

DIGEST_LENGTH = 24


def edits(call: Call | None, config: Any, changes: Setting, was: Setting, launch: Launch) -> Iterator[Edit]:
    origins = {name: origin_of(call, config, name) if call else "call" for name in changes}
    definition = launch.definition or launch.site
    if "config" in origins.values():
        tiles = ", ".join(f'"{name}": {changes.get(name, value)!r}' for name, value in config.kwargs.items())
        options = {name: changes.get(name, value) for name, value in config_keywords(config).items()}
        shown = [f"{k}={v!r}" for k, v in options.items() if k not in config.kwargs and (k, v) != ("num_ctas", 1)]
        if config.pre_hook:
            name = getattr(config.pre_hook, "__name__", "")
            shown.append(f"pre_hook={name if name.isidentifier() else 'the_same_pre_hook'}")
        yield Edit(definition, f"add triton.Config({{{tiles}}}, {', '.join(shown)})")
    for name in (name for name, origin in origins.items() if origin == "heuristic"):
        yield Edit(definition, f"make the heuristic for {name} give {changes[name]} here, not {was[name]}")
    if passed := [f"{name}={changes[name]}" for name, origin in origins.items() if origin == "call"]:
        yield Edit(launch.site, f"pass {', '.join(passed)}")


def recipe(call: Call, config: Any, changes: Setting, was: Setting, original: Request, changed: Request) -> Recipe:
    function, roles = original.function, roles_of(original.function)
    constexprs = {function.arg_names[index] for index in function.constexprs}
    given = {
        name: value for name, value in call.named.items() if name in constexprs and type(value) in (int, bool, str)
    }
    chosen = config_keywords(config) if config else {}
    gridded = () if roles.is_persistent else roles.gridded
    return Recipe(
        kernel=function.__name__,
        file=os.path.basename(function.fn.__code__.co_filename),
        source=identity_of(function).digest[:DIGEST_LENGTH],
        specialization=specialization_of(changed)[:DIGEST_LENGTH],
        original=specialization_of(original)[:DIGEST_LENGTH],
        layers=len(layers_of(call.layer)) - 1,
        change=dict(changes),
        was=was,
        when={name: value for name, value in given.items() if name not in changes},
        config={name: plain(value) for name, value in chosen.items() if value is not None},
        grid_follows=tuple(name for name in changes if name in gridded),
    )

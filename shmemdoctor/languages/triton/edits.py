"""Writes a fix down, as an edit for the kernel's author and as a recipe for those who only use the library."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from shmemdoctor.languages.triton.compiler_shims import Request
from shmemdoctor.languages.triton.kernel_source import describe_value, identity_of, plain, roles_of, specialization_of
from shmemdoctor.languages.triton.launcher_shims import (
    Call,
    bound_arguments,
    config_keywords,
    constexpr_names,
    descend,
    grid_follows,
    grid_of,
    layers_of,
    origin_of,
)
from shmemdoctor.languages.triton.tiles.memory import overlaps_of
from shmemdoctor.languages.triton.tiles.retiling import Retiling, TileChange
from shmemdoctor.model import Edit, Fix, Launch, Recipe, Turn, Wiring
from shmemdoctor.store.fixes import DIGEST_LENGTH, digest_of
from shmemdoctor.tensors.arguments import map_tensors, tensors_of
from shmemdoctor.tensors.marks import storage_of


def wiring(call: Call | None, config: Any, fix: Fix, retiling: Retiling, grid: tuple[int, ...]) -> Wiring:
    """Returns how the fix's knobs reach the kernel. A kernel that is compiled by hand has no `call`."""
    pre_hook = getattr(config.pre_hook, "__name__", "") if config and config.pre_hook else None
    if call is None:
        return Wiring(tuple(Turn(name, "call") for name in fix.changed_from), grid, pre_hook)
    axes = {step.name: _fixed_axes(descend(call, config, {}), step) for step in retiling.steps}
    turns = tuple(Turn(name, origin_of(call, config, name), axes.get(name, ())) for name in fix.changed_from)
    absent = tuple(name for name, value in call.named.items() if value is None)
    return Wiring(turns, grid, pre_hook, absent, _is_in_place(call))


def _fixed_axes(original: Call, step: TileChange) -> tuple[int, ...]:
    """Returns the axes of the grid that count a tile, but are not computed from it."""
    if step.cover and step.cover.is_persistent:
        return ()
    return tuple(axis for axis in step.axes if not grid_follows(original, step.name, slice(axis, axis + 1)))


def _is_in_place(call: Call) -> bool:
    def storages(names: Iterable[str]) -> set[int]:
        return {id(storage_of(tensor)) for tensor in tensors_of(map(call.named.get, names))}

    roles = roles_of(layers_of(call.layer)[-1])
    return bool(storages(roles.written) & storages(roles.read)) or roles.follows_addresses


def edits(config: Any, fix: Fix, launch: Launch, retiling: Retiling) -> Iterator[Edit]:
    """Yields each line that the author would write or change."""
    was = fix.changed_from
    changes = {name: fix.setting[name] for name in was}
    assert fix.wiring is not None
    origins = {turn.knob: turn.origin for turn in fix.wiring.turns}
    definition = launch.definition or launch.site
    if launch.verdict == "broken" and config is not None:
        crashing = next((one.setting for one in launch.configs if one.problem and one.problem == launch.problem), {})
        words = " ".join(f"{name}={value}" for name, value in crashing.items())
        yield Edit(definition, f"remove the config {words}, and any other that crashes the compiler")
    if "config" in origins.values():
        tiles = ", ".join(f'"{name}": {changes.get(name, value)!r}' for name, value in config.kwargs.items())
        options = {name: changes.get(name, value) for name, value in config_keywords(config).items()}
        shown = [f"{k}={v!r}" for k, v in options.items() if k not in config.kwargs and (k, v) != ("num_ctas", 1)]
        hook = fix.wiring.pre_hook
        if hook and hook.isidentifier():
            shown.append(f"pre_hook={hook}")
        unnamed = "" if hook is None or hook.isidentifier() else ", with the pre_hook of the config that it starts from"
        yield Edit(definition, f"add triton.Config({{{tiles}}}, {', '.join(shown)}){unnamed}")
    for name in (name for name, origin in origins.items() if origin == "heuristic"):
        yield Edit(definition, f"make the heuristic for {name} give {changes[name]} here, not {was[name]}")
    if passed := [f"{name}={changes[name]}" for name, origin in origins.items() if origin == "call"]:
        yield Edit(launch.site, f"pass {', '.join(passed)}")
    for step in retiling.steps:
        for axis in (axis for turn in fix.wiring.turns if turn.knob == step.name for axis in turn.axes):
            yield Edit(
                launch.site, f"compute axis {axis} of the grid for tiles of {changes[step.name]}, not {was[step.name]}"
            )
        if step.objection and fix.basis == "unchecked":
            yield Edit(
                launch.site, f"change {step.name} where the host sets it, so that all code that shares it follows"
            )


def recipe(
    call: Call, config: Any, fix: Fix, launch: Launch, retiling: Retiling, original: Request, changed: Request
) -> Recipe:
    function = original.function
    constexprs = set(constexpr_names(function)) - fix.changed_from.keys()
    chosen = config_keywords(config) if config else {}
    return Recipe(
        kernel=function.__name__,
        file=os.path.basename(function.fn.__code__.co_filename),
        source=identity_of(function).digest[:DIGEST_LENGTH],
        specialization=specialization_of(changed)[:DIGEST_LENGTH],
        original=specialization_of(original)[:DIGEST_LENGTH],
        layers=len(layers_of(call.layer)) - 1,
        change={name: fix.setting[name] for name in fix.changed_from},
        was=fix.changed_from,
        when={k: value for k, value in call.named.items() if k in constexprs and type(value) in (int, bool, str)},
        config={name: plain(value) for name, value in chosen.items() if value is not None},
        reach="kernel" if fix.holds_at_any_size else "sizes",
        sizes="" if fix.holds_at_any_size else sizes_of(descend(call, config, {})),
        dtypes=original.dtypes,
        tested=tuple(sorted(retiling.doubts)) if fix.basis == "doubted" else (),
        constexprs=constexprs_of(changed) if fix.basis == "doubted" else "",
        crashes=launch.verdict == "broken",
    )


def constexprs_of(request: Request) -> str:
    """Returns a digest of the constexprs, with the source of each function among them."""
    return digest_of(describe_value([request.constants.get(name) for name in constexpr_names(request.function)]))


def sizes_of(call: Call) -> str:
    """Returns a digest of the scalars, the shapes, the overlaps and the grid of a call to the JIT function."""
    outline = map_tensors(
        tuple(bound_arguments(call).values()), lambda tensor: f"{tuple(tensor.shape)}{tensor.stride()}"
    )
    grid = None if call.keywords.get("warmup") else grid_of(call)
    overlaps = overlaps_of(roles_of(call.layer), call.named)
    return digest_of(f"{describe_value(outline)} {grid}{overlaps or ''}")

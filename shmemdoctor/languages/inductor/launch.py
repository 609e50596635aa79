"""Describes the launch of a kernel that Inductor has generated or copied, and the changes that the user can make."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from shmemdoctor.analysis.space import Candidate, Space
from shmemdoctor.languages.inductor import flex, internals
from shmemdoctor.languages.inductor.generation import Provenance, signature_of
from shmemdoctor.languages.inductor.loading import GeneratedCompilation, Loaded, source_of
from shmemdoctor.languages.interface import CaptureOptions, Effects
from shmemdoctor.languages.triton.capture import BoundConfig, InterceptedCall
from shmemdoctor.languages.triton.compiler_shims import Request
from shmemdoctor.languages.triton.kernel_source import plain
from shmemdoctor.languages.triton.launch import TritonLaunch
from shmemdoctor.languages.triton.launcher_shims import Call, padded
from shmemdoctor.model import (
    Cause,
    Config,
    Device,
    Dispatch,
    Edit,
    Excess,
    Fix,
    Generated,
    Launch,
    Problem,
    Recipe,
    Safety,
    Setting,
)
from shmemdoctor.model.launch import COMPILED
from shmemdoctor.store.fixes import GRAPH_OPTIONS

_INVALID = Problem("error", "flex attention refuses these tiles")


class GeneratedLaunch(TritonLaunch):
    """Inductor chooses the tiles of such a kernel, so only one of its options can change it."""

    overflow_name = "InductorError"
    healed_as = COMPILED
    is_replayable = False
    configs: list[GeneratedCompilation]  # type: ignore[assignment]

    def __init__(
        self, parts: Sequence[Loaded], meta: dict[str, Any], origin: Provenance, options: CaptureOptions
    ) -> None:
        """Each part is one module of code. Max-autotune has one for each candidate."""
        pairs = (pair for part in parts for pair in zip(part.kernels, part.configs, strict=True))
        super().__init__(InterceptedCall(None, [BoundConfig(*pair) for pair in pairs]), options)
        self._loaded, self._origin, self.source = parts[0], origin, source_of(self.configs[0].code)
        self._suggested = list(_suggestions_for(origin, meta, self.configs[0].code))

    @property
    def is_backward(self) -> bool:
        return self._origin.graph.is_backward

    def called(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> "GeneratedLaunch":
        launch, names = copy.copy(self), self.function.arg_names
        launch.roles, bound = self.roles, []
        for config, (grid, values) in zip(
            self.intercepted.configs, self._loaded.launches(arguments, keywords), strict=True
        ):
            given = {**dict(zip(names, values, strict=True)), **config.kernel.request.constants, "grid": grid}
            bound.append(replace(config, call=Call(self.function, (), given), grid=padded(grid)))
        launch.intercepted = replace(self.intercepted, configs=bound)
        return launch

    def outline(self) -> Launch:
        origin, graph = self._origin, self._origin.graph
        kind: Any = "flex_attention" if origin.flex else "hand_written" if origin.hand_written else "fused"
        suggestions = tuple(self.recipe(values) for values in self._suggested)
        written = origin.flex.written if origin.flex else graph.options
        return replace(
            super().outline(),
            site=graph.site,
            caller=graph.caller,
            module=COMPILED,
            definition=next(iter(origin.lines), graph.site),
            autotuned=len(self.configs) > 1,
            constants={},
            causes=tuple(self._notes()),
            generated=Generated(kind, origin.operators, origin.lines, graph.is_backward, written, suggestions),
        )

    def recipe(self, options: Setting) -> Recipe:
        return recipe_for(GRAPH_OPTIONS, self._origin.graph.digest, config=options)

    def dispatch(self, candidate: Candidate) -> Dispatch:
        dispatch = super().dispatch(candidate)
        return replace(dispatch, has_allocator=dispatch.has_allocator or internals.sets_allocator())

    def overflow_error(self, excess: Excess) -> Exception:
        error = super().overflow_error(excess)  # a second try lets Triton's own error through
        return error if self._loaded.abandoned else RuntimeError(f"No valid triton configs. OutOfResources: {error}")

    def space(self, usable: Sequence[int], *, below_listed: bool = False) -> Space:
        return Space([self._setting(base) for base in range(len(self.configs))], [], usable)

    def kernel(self, candidate: Candidate) -> GeneratedCompilation:
        base = self.configs[candidate.base]
        return self._varied(base, base.request.with_options(dict(candidate.changes))) if candidate.changes else base

    def unaligned(self, config: int) -> None:
        return None

    def narrowed(self, config: int) -> Iterator[Any]:
        return iter(())

    def for_device(self, config: int, device: Device) -> GeneratedCompilation | None:
        return None  # Inductor generates other code there

    def describe(self, candidate: Candidate, fix: Fix, launch: Launch) -> Fix:
        return fix

    def effects(self) -> Effects | None:
        found = super().effects()
        return found and found._replace(definition=f"{self.name} {self.source}")  # its file is new in each round

    def with_tensors(self, copy: Callable[[Any], Any]) -> "GeneratedLaunch":
        return self

    def _shown_configs(self, configs: Sequence[BoundConfig]) -> tuple[Config, ...]:
        return tuple(Config(self._setting(base)) for base in range(len(configs)))

    def _varied(self, base: GeneratedCompilation, request: Request, code: str | None = None) -> GeneratedCompilation:
        return GeneratedCompilation.of_code(request, code or base.code, self._options.device, self._options.run_id)

    def _setting(self, base: int) -> Setting:
        own = {name: plain(value) for name, value in self.intercepted.configs[base].config.kwargs.items()}
        schedule = {name: self.configs[base].request.options[name] for name in self.schedule}
        return {**flex.tiles_in(self.configs[base].code), **own, **schedule}

    def _notes(self) -> Iterator[Cause]:
        if self._loaded.abandoned:
            yield Cause("retried", retry_text(self._loaded))
        if (call := self._origin.flex) and call.candidates > 1 and len(self.configs) == 1:
            yield Cause(
                "candidate", f"this is one of max-autotune's {call.candidates} candidates, the least if none fits"
            )


class HandWrittenLaunch(GeneratedLaunch):
    """Its grid is traced into the graph, so only its stages and warps are turned."""

    def space(self, usable: Sequence[int], *, below_listed: bool = False) -> Space:
        return TritonLaunch.space(self, usable)

    def describe(self, candidate: Candidate, fix: Fix, launch: Launch) -> Fix:
        base, was = self._setting(candidate.base), fix.changed_from
        changes = {name: fix.setting[name] for name in was}
        setting = {**base, **changes}
        schedule = ", ".join(f"{name}={setting[name]}" for name in self.schedule)
        if tiles := self.intercepted.configs[candidate.base].config.kwargs if len(self.configs) > 1 else None:
            code = self._origin.hand_written.fn.__code__
            edit = Edit(
                self._options.sites.show(code.co_filename, code.co_firstlineno),
                f"add triton.Config({tiles}, {schedule})",
            )
        else:
            edit = Edit(launch.definition or launch.site, f"pass {schedule}")
        recipe = recipe_for(self.name, self._origin.signature, config=setting)
        return replace(fix, setting=setting, edits=(edit,), recipe=recipe)


class FlexLaunch(GeneratedLaunch):
    @functools.cached_property
    def _call(self) -> flex.FlexCall:
        assert self._origin.flex is not None
        return self._origin.flex

    def recipe(self, options: Setting) -> Recipe:
        return recipe_for(self._call.name, signature_of(self._call.outline), config=options)

    def space(self, usable: Sequence[int], *, below_listed: bool = False) -> Space:
        bases = [flex.paired(self._setting(base)) for base in range(len(self.configs))]
        return Space(bases, flex.knobs_for(bases[0], self.configs[0].code), usable)

    def compilation(self, candidate: Candidate) -> GeneratedCompilation | Problem:
        is_valid = flex.is_valid({**self._setting(candidate.base), **self._changes(candidate)})
        return self.kernel(candidate) if is_valid else _INVALID

    def kernel(self, candidate: Candidate) -> GeneratedCompilation:
        base, changes = self.configs[candidate.base], self._changes(candidate)
        request = base.request.with_options({name: changes.pop(name) for name in self.schedule if name in changes})
        if not changes:
            return self._varied(base, request)
        code, source = flex.retiled(base.code, changes), copy.copy(request.source)
        source.fn = getattr(torch._inductor.codecache.PyCodeCache.load(code), self.name)
        return self._varied(base, replace(request, source=source), code)

    def structure(self, candidate: Candidate) -> Safety:
        return Safety("schedule_only")  # Inductor derives the grid and the masks from these options itself

    def describe(self, candidate: Candidate, fix: Fix, launch: Launch) -> Fix:
        base, changes = self._setting(candidate.base), self._changes(candidate)
        values = {**{name: base[name] for name in self._pinned(changes) if name in base}, **changes}
        return replace(
            fix,
            setting={**base, **changes},
            changed_from={name: base[name] for name in changes},
            basis="option",
            listed=True,
            recipe=self.recipe(self._call.spelled(values)),
        )

    def _pinned(self, changes: dict[str, int]) -> Iterator[str]:
        """Yields what must be written down beside the changes, so that the options give this very kernel."""
        if self._call.candidates > 1:
            is_derived = flex.is_decoding(self.configs[0].code)
            yield from (name for name in self._setting(0) if not (name == "BLOCK_M" and is_derived))
        yield from ["num_stages"] if self._loaded.abandoned else []
        yield from (inner for outer, inner in flex.MULTIPLES if outer in changes)

    def _changes(self, candidate: Candidate) -> dict[str, int]:
        return flex.unpaired(dict(candidate.changes), self._setting(candidate.base))


def launch_of(
    parts: Sequence[Loaded], meta: dict[str, Any], origin: Provenance, options: CaptureOptions
) -> GeneratedLaunch:
    if origin.flex:
        return FlexLaunch(parts, meta, origin, options)
    kind = HandWrittenLaunch if origin.hand_written else GeneratedLaunch
    return kind(parts, meta, origin, options)


def recipe_for(name: str, signature: str, *, config: Setting) -> Recipe:
    return Recipe(
        kernel=name,
        file=COMPILED,
        source=internals.VERSION,
        specialization=signature,
        original=signature,
        layers=0,
        change={},
        was={},
        config=config,
    )


def retry_text(loaded: Loaded) -> str:
    assert loaded.abandoned is not None
    first, passed = loaded.abandoned
    need = f"with {first.stages} stages it needs {passed.required} B"
    return f"{need}, so torch {internals.VERSION} compiles it again with one"


def _suggestions_for(origin: Provenance, meta: Mapping[str, Any], code: str) -> Iterator[Setting]:
    """Yields options that make Inductor generate the kernel in another way, the least change first.

    None is shown until it is confirmed. `meta` is what Inductor has noted of the kernel.
    """
    if origin.flex:
        if flex.is_decoding(code) and "BACKEND" not in origin.flex.written:
            yield {flex.NOT_DECODING: True}
    elif not origin.hand_written:
        options = _for_template() if origin.is_template else _for_fused(meta, code)
        yield from (one for one in options if _changes_something(one))


def _changes_something(options: Setting) -> bool:
    return any(internals.setting(name) != options[name] for name in internals.known(options))


def _for_template() -> Iterator[Setting]:
    yield {"epilogue_fusion": False, "prologue_fusion": False}
    yield {"max_autotune_gemm_backends": "ATEN", "max_autotune_conv_backends": "ATEN"}


def _for_fused(meta: Mapping[str, Any], code: str) -> Iterator[Setting]:
    if meta.get("RSPLIT_SIZE") is not None:
        yield {"triton.mix_order_reduction": False}
    if meta.get("combo_grid_meta"):
        yield {"combo_kernels": False}
    if "tl.dot(" in code:
        yield {"triton.native_matmul": False}
    if meta.get("grid_type") == "CooperativeReductionGrid":
        yield {"triton.cooperative_reductions": False}
    if "R0_BLOCK: tl.constexpr =" in code:
        yield {"triton.persistent_reductions": False}
    if "YBLOCK" in code:
        yield {"triton.max_tiles": 1}
    # With one operator a kernel, this is a graph break between each two, without the cost of leaving the graph.
    yield {"max_fusion_size": 8}
    yield {"max_fusion_size": 1}

"""Describes the call of a Helion kernel, and the kernel that Helion generates for any change of its config."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from shmemdoctor.analysis.estimate import UnmodelledError, Work
from shmemdoctor.analysis.space import Candidate, Space
from shmemdoctor.languages.common import outline_of, signature_of
from shmemdoctor.languages.helion import compilation, configs, fixes, internals
from shmemdoctor.languages.helion.compilation import HelionCompilation, HelionVariant
from shmemdoctor.languages.helion.tiles import REGISTERED, doubts_about
from shmemdoctor.languages.interface import CapturedLaunch, CaptureOptions, Effects, Inheritance, Launcher
from shmemdoctor.languages.triton.capture import InterceptedCall
from shmemdoctor.languages.triton.compilation import HealCompilation, healing_of
from shmemdoctor.languages.triton.launch import TritonLaunch, knobs_for, overflow_error
from shmemdoctor.languages.triton.launcher_shims import Call
from shmemdoctor.languages.triton.loader import TritonLoader
from shmemdoctor.model import Cause, Choice, Config, Dispatch, Edit, Excess, Fix, Launch, Problem, Resource, Safety
from shmemdoctor.store.paths import module_of

_REFUSED = Problem("error", "Helion refuses this config")
_BASELINE = Cause(
    "baseline",
    "Helion's autotuner first computes the expected result with this config, and ends the program if it cannot; "
    "a single config or an autotune_baseline_fn avoids that",
)


class HelionLaunch(CapturedLaunch):
    language, compiler, overflow_name = "helion", TritonLaunch.compiler, TritonLaunch.overflow_name
    schedule = TritonLaunch.schedule
    configs: list[HelionCompilation]
    inherits: Inheritance | None = None

    def __init__(self, variants: Sequence[HelionVariant], arguments: tuple[Any, ...], options: CaptureOptions) -> None:
        """The first variant is the one that the script's own tensors were given to."""
        self._variants, self._arguments, self._options = variants, arguments, options
        self._bound, self.configs = variants[0].host.bound, [variant.compilation for variant in variants]
        self.name = self._bound.kernel.name
        self._as_triton = self._triton_launch(variants[0])
        self._changed: dict[Candidate, HelionVariant | None] = {}

    @functools.cached_property
    def source(self) -> str:  # type: ignore[override]
        return fixes.source_of(self._bound.kernel)

    def outline(self) -> Launch:
        request = self.configs[0].request
        # With static shapes, the sizes are part of the code, and so tell one launch from another.
        types = f"{request.argument_types} {fixes.layout_of(self._bound)}"
        shown = [Config(variant.host.setting) for variant in self._variants]
        return replace(
            outline_of(self, self._written_at(0) or self._definition, shown, self._options.device),
            module=module_of(self._bound.kernel.fn),
            caller=internals.users_line(self._options.sites),
            dtypes=request.dtypes,
            signature=signature_of(types),
            definition=self._definition,
            grid=self._variants[0].launch.grid,
            autotuned=isinstance(self, TunedLaunch),
            version=internals.version(),
        )

    def space(self, usable: Sequence[int], *, below_listed: bool = False) -> Space:
        bases = [variant.host.setting for variant in self._variants]
        blocks = [name for name in bases[0] if name.startswith(configs.BLOCKS)]
        named = [name for name in blocks if name in self._options.tune]
        depths = {name for base in bases for name in base if name.startswith(configs.LOOP_STAGES)}
        return Space(bases, knobs_for(bases, autotuned=(), named=named, found=blocks, depths=depths), usable)

    def compilation(self, candidate: Candidate) -> HelionCompilation | Problem:
        variant = self._variant(candidate)
        return variant.compilation if variant else _REFUSED

    def dispatch(self, candidate: Candidate) -> Dispatch:
        return (self._variant(candidate) or self._variants[candidate.base]).dispatch

    def inheritance(self) -> Inheritance | None:
        return self.inherits

    def overflow_error(self, excess: Excess) -> Exception:
        return overflow_error(excess)

    def unaligned(self, config: int) -> HelionCompilation:
        base = self.configs[config]
        return HelionCompilation.of_code(base.request.unaligned(), base.code, self._bound.kernel, self._options)

    def healing(self, config: int, prefer: Choice | None, *, is_broken: bool = False) -> HealCompilation | None:
        grid = self.dispatch(Candidate(config)).grid
        return healing_of(self.configs[config], self._options.device, prefer, grid, is_broken=is_broken)

    def structure(self, candidate: Candidate) -> Safety:
        if doubted := tuple(name for name, _ in candidate.changes if name in self._doubts):
            return Safety("unknown", self._doubts[doubted[0]], doubted)
        return Safety("schedule_only")  # Helion derives the grid and the masks from the config itself

    def work(self, candidate: Candidate, code: str) -> Work:
        variant = self._variant(candidate)
        if variant is None:
            raise UnmodelledError(_REFUSED.message)
        return self._triton_launch(variant).work(Candidate(0), code)

    def describe(self, candidate: Candidate, fix: Fix, launch: Launch) -> Fix:
        base, variant = self._variants[candidate.base].host, self._variant(candidate)
        if not (candidate.changes and variant):
            return fix
        if site := self._written_at(candidate.base):
            edit = Edit(site, f"write {configs.spelled(variant.host.config, fix.changed_from)} in this config")
        else:
            config = configs.shortened(self._bound, variant.host.config)
            edit = Edit(self._definition, f"pass config={config!r} to helion.kernel")
        is_retiled = any(name.startswith(configs.BLOCKS) for name in fix.changed_from)
        return replace(
            fix,
            basis="option" if is_retiled and fix.basis == "schedule" else fix.basis,
            edits=(edit,),
            recipe=fixes.recipe_for(self._bound, base.code, variant.host.code, fix),
        )

    def effects(self) -> Effects | None:
        found = self._as_triton.effects()
        return found and found._replace(definition=f"{self._definition} {self.name}")  # its file is new in each round

    def interpreter(self) -> Callable[[Sequence[Any], float], None]:
        return self._as_triton.interpreter()

    def rehearsal(self) -> Callable[[], float]:
        return self._as_triton.rehearsal()

    def with_tensors(self, copy: Callable[[Any], Any]) -> "HelionLaunch":
        first = replace(self._variants[0], launch=self._as_triton.with_tensors(copy).intercepted.configs[0])
        return type(self)([first, *self._variants[1:]], self._arguments, self._options)

    def launcher(self, candidate: Candidate, fix: Fix | None, loader: TritonLoader) -> Launcher | None:
        """It is launched as the Triton kernel that it becomes."""
        call = self._real_call(candidate)
        if fix is None and call is None:
            candidate = Candidate(0)  # the host code has made its tensors for this config, which fits if any does
            call = self._real_call(candidate)
        variant = self._variant(candidate)
        return loader.launcher(variant.compilation, call) if variant and call else None

    def _real_call(self, candidate: Candidate) -> Call | None:
        """Returns the candidate's launch on the script's own tensors, unless the host code would make other ones."""
        real, variant = self._variants[0].launch.call, self._variant(candidate)
        if variant is self._variants[0]:
            return real
        is_other_host = candidate.base and self._bound.config_spec.user_defined_tunables
        if is_other_host or not (real and variant and variant.launch.call):
            return None
        first = self._variants[0].host.setting
        turned = (name for name, value in variant.host.setting.items() if value != first.get(name))
        is_known_to_host = any(self._doubts.get(name) == REGISTERED for name in turned)
        return None if is_known_to_host else compilation.with_tensors_of(real, variant.launch.call)

    def _triton_launch(self, variant: HelionVariant) -> TritonLaunch:
        return TritonLaunch(InterceptedCall(None, [variant.launch]), self._options)

    @functools.cached_property
    def _doubts(self) -> dict[str, str]:
        return doubts_about(self._bound)

    @property
    def _definition(self) -> str:
        return self._options.sites.show(*self.configs[0].definition)

    def _written_at(self, base: int) -> str | None:
        return getattr(self._variants[base].host.config, configs.WRITTEN_AT, None)

    def _variant(self, candidate: Candidate) -> HelionVariant | None:
        if not candidate.changes:
            return self._variants[candidate.base]
        if candidate not in self._changed:
            self._changed[candidate] = self._regenerate(candidate)
        return self._changed[candidate]

    def _regenerate(self, candidate: Candidate) -> HelionVariant | None:
        base, changes = self._variants[candidate.base].host, dict(candidate.changes)
        try:
            host = base.changed(changes)
            # Helion silently raises a block size that is below its least.
            return host.rehearse(self._arguments) if host.setting == {**base.setting, **changes} else None
        except Exception:  # Helion's checks, or the user's host code, which never expected this config
            return None


class TunedLaunch(HelionLaunch):
    """Helion's autotuner swallows an overflow and later fails in its own way, so no handler is taken to expect one."""

    overflow_name = "an error of Helion's autotuner"

    def dispatch(self, candidate: Candidate) -> Dispatch:
        """Helion knows a refusal by its text, and for a grid it knows only CUDA's."""
        knows_grid = self._bound.settings.autotune_ignore_errors or not self._options.device.is_amd
        skipped: tuple[Resource, ...] = ("cooperative_grid", "grid") if knows_grid else ("cooperative_grid",)
        return replace(super().dispatch(candidate), skipped=skipped)


class OpenLaunch(TunedLaunch):
    """Its config shows that an open search has something to choose. `run` does not follow such a search."""

    def healing(self, config: int, prefer: Choice | None, *, is_broken: bool = False) -> None:
        return None


class BaselineLaunch(OpenLaunch):
    """The autotuner tries these configs for the expected result, and none of them runs."""

    def outline(self) -> Launch:
        return replace(super().outline(), causes=(_BASELINE,))

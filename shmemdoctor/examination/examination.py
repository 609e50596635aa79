"""Holds what the remedies of one launch share."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from shmemdoctor.analysis.search import Search
from shmemdoctor.analysis.space import Candidate, Space
from shmemdoctor.examination.context import Context
from shmemdoctor.examination.measuring import Measurer
from shmemdoctor.examination.safety import LaunchEvaluator, SafetyCheck
from shmemdoctor.languages import abilities_for
from shmemdoctor.languages.interface import CapturedLaunch
from shmemdoctor.model import Fix, Footprint, Launch
from shmemdoctor.protocol import Found
from shmemdoctor.source.sites import excerpts_for


class Examination:
    """Holds one launch, and what has been found out about it so far."""

    def __init__(self, found: Found, captured: CapturedLaunch, context: Context, measurer: Measurer) -> None:
        self.found, self.captured, self.context, self.measurer = found, captured, context, measurer
        self.footprints: list[Footprint] = []
        """There is one for each config."""
        self.candidates: dict[str, Candidate] = {}
        """These are the candidates behind the fixes, by `key_of`."""
        self.search: Search | None = None
        """This is the last search for an edit."""
        self.uses_tensor_cores: bool | None = None
        """The heal's binary shows this."""

    @functools.cached_property
    def vetoes(self) -> dict[str, str]:
        """Returns the knobs that change the kernel's results, here or at another launch, each with its reason."""
        named = (veto for veto in self.context.vetoes if veto.kernel == self.captured.name)
        return {veto.knob: veto.reason for veto in named if veto.source == self.captured.source}

    @property
    def launch(self) -> Launch:
        return self.found.launch

    @property
    def usable(self) -> list[int]:
        """Returns the configs from which an edit may start."""
        overflows = self.launch.verdict == "fails"
        return [index for index, found in enumerate(self.footprints) if not (overflows and found.problem)]

    def publish(self, launch: Launch | None = None, **findings: Any) -> None:
        """Sends a finding at once, so that it survives whatever happens to the next step."""
        launch = replace(launch or self.launch, **findings)
        if launch.verdict in ("fails", "broken"):
            error = self.captured.error_line(launch) if launch.verdict == "fails" else None
            launch = replace(launch, excerpts=excerpts_for(launch, self.context.sites), error=error)
        self.found = replace(self.found, launch=launch)
        self.context.channel.send(self.found)

    @functools.cached_property
    def led(self) -> CapturedLaunch:
        """Returns the launch whose knobs also turn what the host derives from them."""
        return self.captured.led_by_host() or self.captured

    def evaluator(self, safety: SafetyCheck | None = None, captured: CapturedLaunch | None = None) -> LaunchEvaluator:
        is_widened = any(buffer.widened_from for buffer in self.launch.buffers)
        has_none = is_widened if self.uses_tensor_cores is None else not self.uses_tensor_cores
        unrolls = has_none and abilities_for(self.launch).ranks_edits and not self.context.device.is_amd
        captured = captured or self.captured
        return LaunchEvaluator(captured, self.launch, self.measurer, self.context, safety, unrolls_dots=unrolls)

    def search_in(self, space: Space, headroom: int = 0, *, is_led: bool = False) -> Search:
        """Starts a search that accepts only safe settings."""
        device, captured = self.context.device, self.led if is_led else self.captured
        vetoes = {name: reason for name, reason in self.vetoes.items() if name not in captured.leads}
        safety = SafetyCheck(captured, space, self.measurer.pool.sibling(), self.context.plan, vetoes)
        room = replace(device, shared_memory=device.shared_memory - headroom)
        return Search(space, self.evaluator(safety, captured), room, is_patient=self.measurer.is_patient)

    def vetoes_any(self, fixes: Iterable[Fix | None], search: Search) -> bool:
        """Takes note of what the search has ruled out, and tells whether that includes a knob of these fixes."""
        self.vetoes.update({name: safety.objection for name, safety in search.vetoed.items()})
        return any(name in self.vetoes for fix in fixes if fix for name in fix.changed_from)


def key_of(fix: Fix) -> str:
    return repr((fix.setting, fix.changed_from))

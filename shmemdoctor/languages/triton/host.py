"""Passes Triton's launches to the sink, and answers what a script asks of a kernel that was never compiled."""

import contextlib
import linecache
from typing import Any

from shmemdoctor.analysis.verdicts import fits
from shmemdoctor.languages.common import report_use_of_winner
from shmemdoctor.languages.interface import CaptureOptions, LaunchSink
from shmemdoctor.languages.triton import capture
from shmemdoctor.languages.triton.capture import BoundConfig, InterceptedCall
from shmemdoctor.languages.triton.compilation import TritonCompilation, artifacts_of
from shmemdoctor.languages.triton.compiler_shims import Request
from shmemdoctor.languages.triton.driver import StandIn
from shmemdoctor.languages.triton.launch import TritonLaunch
from shmemdoctor.languages.triton.launcher_shims import Call, padded, variable_names
from shmemdoctor.languages.triton.led_launch import WrittenLaunch
from shmemdoctor.languages.triton.own_tuning import OwnTuning
from shmemdoctor.model import Depth, Footprint
from shmemdoctor.source.sites import user_frame


class TritonHost:
    def __init__(self, options: CaptureOptions, sink: LaunchSink) -> None:
        self._options, self._sink = options, sink
        self._artifacts: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._fits: dict[str, bool] = {}
        self._own_tuning = OwnTuning(options, sink)

    @property
    def is_launching(self) -> bool:
        return capture.is_launching()

    def stand_in(self, request: Request) -> StandIn:
        with self._sink.blame() if self._sink else contextlib.nullcontext():
            return StandIn(TritonCompilation.of(request, self._options), self)

    def fits(self, bound: BoundConfig) -> bool:
        key = bound.kernel.hash
        if key not in self._fits:
            self._fits[key] = fits(self._sink.footprint(bound.kernel.compilation, "allocation"), self._options.device)
        return self._fits[key]

    def here(self) -> str:
        return self._options.sites.here()

    def decided_by_timing(self, kernel: str) -> None:
        frame = user_frame()
        if frame and linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("assert "):
            return  # its other way ends the program
        use = f"branches on which config of {kernel} is the fastest, and only one way was followed"
        report_use_of_winner(self._sink, self._options.sites, use)

    def launched(self, intercepted: InterceptedCall) -> None:
        launch = WrittenLaunch(intercepted, self._options)
        if intercepted.is_alternative and not intercepted.warmup:
            self._sink.loaded(launch)
            return
        self._sink.launched(launch, warmup=intercepted.warmup)
        with self._sink.blame():
            self._own_tuning.follow(launch)

    def footprint(self, kernel: StandIn, depth: Depth) -> Footprint:
        footprint = self._sink.footprint(kernel.compilation, depth)
        if footprint.problem:
            raise RuntimeError(f"{kernel.name} does not compile: {footprint.problem.message}")
        return footprint

    def artifacts(self, kernel: StandIn) -> tuple[dict[str, Any], dict[str, Any]]:
        if kernel.hash not in self._artifacts:
            outcome = self._sink.isolated(lambda: artifacts_of(kernel.request, self._options.folder))
            if outcome.value is None:
                raise RuntimeError(f"{kernel.name} does not compile: {outcome.detail}")
            self._artifacts[kernel.hash] = outcome.value
        return self._artifacts[kernel.hash]

    def load(self, kernel: StandIn) -> None:
        self._sink.loaded(TritonLaunch(InterceptedCall(None, [BoundConfig(kernel)]), self._options))

    def launch(self, kernel: StandIn, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
        if self.is_launching:
            return
        function, call = kernel.request.function, None
        if function is not None:
            names = variable_names(function) if len(arguments) < len(function.arg_names) else function.arg_names
            given = dict(zip(names, arguments, strict=False))
            # What was compiled in counts, whatever the host passes in a constexpr's place.
            call = Call(function, (), {**given, **kernel.request.constants, "grid": grid})
        bound = BoundConfig(kernel, call=call, grid=padded(grid))
        self.launched(InterceptedCall(None, [bound], arguments=arguments))

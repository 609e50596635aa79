"""Defines TileLang's side of the language interface. The rest is loaded only when the program imports TileLang."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from shmemdoctor.languages.interface import CaptureOptions, Language, LaunchSink, Measure
from shmemdoctor.model import Device
from shmemdoctor.store.fixes import Entry
from shmemdoctor.store.staleness import warn
from shmemdoctor.system.monkeypatches import Monkeypatches


class TileLang(Language):
    name, version = "TileLang", ""

    def capture(self, patches: Monkeypatches, options: CaptureOptions, sink: LaunchSink) -> None:
        capture = functools.cache(lambda: _part("capture").Capture(patches, options, sink))
        patches.when_imported("tilelang.jit", lambda module: capture().watch(module))
        patches.when_imported("tilelang", lambda module: capture().install(module))

    def execute_as(self, patches: Monkeypatches, device: Device, host: Device) -> None:
        if device.arch != host.arch:
            text = f"TileLang's kernels for {device.name} cannot run on the local {host.name}; leave out --device"
            patches.when_imported("tilelang", lambda _: warn(text))

    def apply(self, fixes: Sequence[Entry], measure: Measure, on_stale: Callable[[str], object] | None) -> None:
        def install(_: object) -> None:
            _part("fixes").install(fixes, measure, on_stale or warn)

        if fixes:
            Monkeypatches().when_imported("tilelang", install)


def _part(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")


LANGUAGE = TileLang()

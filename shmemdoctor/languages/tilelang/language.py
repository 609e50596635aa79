"""Defines TileLang's side of the language interface. The rest is loaded only when the program imports TileLang."""

import functools
import importlib
from typing import Any

from shmemdoctor.healing import telling
from shmemdoctor.languages.interface import CaptureOptions, Language, LaunchSink, Measure
from shmemdoctor.languages.stored_fixes import StoredFixes
from shmemdoctor.model import Device
from shmemdoctor.system.monkeypatches import Monkeypatches


class TileLang(Language):
    name, version = "TileLang", ""

    def capture(self, patches: Monkeypatches, options: CaptureOptions, sink: LaunchSink) -> None:
        capture = functools.cache(lambda: _part("capture").TileLangCapture(patches, options, sink))
        patches.when_imported("tilelang.jit", lambda module: capture().watch(module))
        patches.when_imported("tilelang", lambda module: capture().install(module))

    def execute_as(self, patches: Monkeypatches, device: Device, host: Device) -> None:
        if device.arch != host.arch:
            text = telling.Message.TILELANG_ON_OTHER_DEVICE.text(device=device.name, host=host.name)
            patches.when_imported("tilelang", lambda _: telling.warn(text))

    def apply(self, fixes: StoredFixes, measure: Measure) -> None:
        Monkeypatches().when_imported("tilelang", lambda _: _part("fixes").install(fixes, measure))


def _part(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")


LANGUAGE = TileLang()

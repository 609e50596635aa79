"""Defines CuTe DSL's side of the language interface."""

from shmemdoctor.languages.interface import CaptureOptions, Language, LaunchSink
from shmemdoctor.system.monkeypatches import Monkeypatches


class Cute(Language):
    name, version = "CuTe DSL", ""  # the version is known once the script has imported it

    def capture(self, patches: Monkeypatches, options: CaptureOptions, sink: LaunchSink) -> None:
        def follow(_: object) -> None:
            from shmemdoctor.languages.cute import capture, internals

            self.version = internals.version()
            with sink.blame():
                capture.CuteCapture(options, sink).install(patches)

        patches.when_imported("cutlass.cute", follow)


LANGUAGE = Cute()

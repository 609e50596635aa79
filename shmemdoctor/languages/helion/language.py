"""Defines Helion's side of the language interface. The rest is loaded only when the program imports Helion."""

from collections.abc import Callable, Sequence

from shmemdoctor.files.fixes import Entry
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.helion import internals
from shmemdoctor.languages.interface import CaptureOptions, Language, LaunchSink, Measure


class Helion(Language):
    name = "Helion"

    @property
    def version(self) -> str:  # type: ignore[override]
        return internals.version()

    def capture(self, patches: Monkeypatches, options: CaptureOptions, sink: LaunchSink) -> None:
        def follow(_: object) -> None:
            from shmemdoctor.languages.helion import capture

            if obstacle := internals.obstacle():
                advice = f"Helion {internals.KNOWN_TO_WORK} is known to work; or check it on a GPU with --execute"
                sink.gap("helion", f"the kernels of Helion cannot be followed, since {obstacle}", None, advice)
            else:
                capture.Capture(options, sink).install(patches)

        if options.host is None:  # on a real GPU Helion needs no help, and its launches are Triton's
            internals.when_loaded(patches, follow)

    def apply(self, fixes: Sequence[Entry], measure: Measure, on_stale: Callable[[str], object] | None) -> None:
        if fixes:
            from shmemdoctor.languages.helion.fixes import install

            install(fixes, on_stale)


LANGUAGE = Helion()

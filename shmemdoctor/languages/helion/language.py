"""Defines Helion's side of the language interface. The rest is loaded only when the program imports Helion."""

from shmemdoctor.languages.helion import internals
from shmemdoctor.languages.interface import CaptureOptions, Language, LaunchSink, Loader, Measure
from shmemdoctor.languages.stored_fixes import StoredFixes
from shmemdoctor.languages.triton.loader import TritonLoader
from shmemdoctor.system.monkeypatches import Monkeypatches


class Helion(Language):
    name = "Helion"

    @property
    def version(self) -> str:  # type: ignore[override]
        return internals.version()

    def capture(self, patches: Monkeypatches, options: CaptureOptions, sink: LaunchSink) -> None:
        def follow(_: object) -> None:
            from shmemdoctor.languages.helion import capture

            if obstacle := internals.obstacle():
                advice = f"Helion {internals.KNOWN_TO_WORK} are known to work"
                sink.gap("helion", f"the kernels of Helion cannot be followed, since {obstacle}", None, advice)
            else:
                capture.HelionCapture(options, sink).install(patches)

        internals.when_loaded(patches, follow)

    def loader(self, patches: Monkeypatches, options: CaptureOptions) -> Loader:
        return TritonLoader(options)

    def apply(self, fixes: StoredFixes, measure: Measure) -> None:
        from shmemdoctor.languages.helion.fixes import install

        install(fixes)


LANGUAGE = Helion()

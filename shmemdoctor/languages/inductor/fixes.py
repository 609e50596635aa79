"""Holds the options that this process adds to what it compiles, from a fixes file or on trial."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shmemdoctor.analysis.merging import merged
from shmemdoctor.healing import telling
from shmemdoctor.healing.telling import Message, Text
from shmemdoctor.languages.inductor import ABILITIES, internals
from shmemdoctor.languages.inductor.flex import FlexCall
from shmemdoctor.languages.inductor.provenance import Graph, signature_of
from shmemdoctor.languages.stored_fixes import Conditions, StoredFixes, tell_of_use
from shmemdoctor.languages.triton.compiler_shims import TRITON_VERSION, current_arch
from shmemdoctor.model import Paste, Setting
from shmemdoctor.store.fixes import COMPILED, GRAPH_OPTIONS, Entry


class AddedOptions:
    def __init__(self) -> None:
        self.pastes: Sequence[Paste] = ()
        self._fixes = StoredFixes(ABILITIES.title)

    def include(self, fixes: StoredFixes) -> None:
        """Adds the entries of one more file."""
        entries = (*self._fixes.entries, *fixes.entries)
        self._fixes = replace(fixes, entries=entries, on_warning=fixes.on_warning or self._fixes.on_warning)

    def for_graph(self, graph: Graph) -> Setting:
        return self.stored(GRAPH_OPTIONS, graph.digest) | self._pasted("options", graph.site)

    def for_flex(self, call: FlexCall) -> Setting:
        return self.stored(call.name, signature_of(call.outline)) | self._pasted("kernel_options", call.line)

    def stored(self, name: str, signature: str) -> Setting:
        """Returns what the fixes files give a graph, a call of flex attention or a hand-written kernel."""
        named = self._fixes.of_kernel(name, COMPILED)
        # Inductor tries one stage by itself, so a heal exists just where swap does.
        needed = [entry for entry in named if not (entry.heal_first and entry.arch.startswith("sm_"))]
        if not needed:
            return {}
        now = Conditions(current_arch(), TRITON_VERSION, source=internals.VERSION)
        current = self._fixes.current(needed, now, _why_stale)
        serving = [entry for entry in current if entry.recipe.original == signature]
        for entry in serving:
            tell_of_use(entry, Message.APPLIED_FIX)
        return merged(entry.recipe.config for entry in serving)

    def _pasted(self, keyword: str, site: str) -> Setting:
        return merged(paste.values for paste in self.pastes if (paste.keyword, paste.site) == (keyword, site))


@contextlib.contextmanager
def sparing_the_program() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        telling.warn(Message.NO_INDUCTOR_FIXES.text(error=f"{error!r:.200}"))


def _why_stale(entry: Entry, now: Conditions) -> Text:
    def words(conditions: Conditions) -> str:
        return f"torch {conditions.source} with Triton {conditions.version} on {conditions.arch}"

    written = words(Conditions.of(entry))
    return Message.FIX_FOR_OTHER_VERSIONS.text(subject=entry.subject, written=written, now=words(now))

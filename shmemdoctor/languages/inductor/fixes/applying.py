"""Holds the options that this process adds to what it compiles, from a fixes file or on trial."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from shmemdoctor.analysis.options import merged
from shmemdoctor.files.fixes import Entry
from shmemdoctor.languages.inductor import internals
from shmemdoctor.languages.inductor.flex import FlexCall
from shmemdoctor.languages.inductor.provenance import Graph, digest_of
from shmemdoctor.languages.triton.compat.target import TRITON_VERSION, current_arch
from shmemdoctor.model import Paste, Setting


class Fixes:
    def __init__(self) -> None:
        self.pastes: Sequence[Paste] = ()
        self.stored: Sequence[Entry] = ()
        self.on_stale: Callable[[str], object] = lambda text: _say(f"warning: {text}")
        self._told: set[object] = set()

    def for_graph(self, graph: Graph) -> Setting:
        return {**self._found("options", graph.digest), **self._pasted("options", graph.site)}

    def for_flex(self, call: FlexCall) -> Setting:
        return {**self._found(call.name, digest_of(call.outline)), **self._pasted("kernel_options", call.line)}

    def for_kernel(self, name: str, signature: str) -> Setting:
        return self._found(name, signature)

    @contextlib.contextmanager
    def sparing_the_program(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._once("fault", _say, f"warning: no fix can be applied to a kernel of torch.compile ({error!r:.200})")

    def _pasted(self, keyword: str, site: str) -> Setting:
        return merged(paste.values for paste in self.pastes if (paste.keyword, paste.site) == (keyword, site))

    def _found(self, name: str, signature: str) -> Setting:
        stored = [entry for entry in self._current(name) if entry.recipe.original == signature]
        for entry in stored:
            self._once(entry.launch, _say, f"applied {entry.change} to {_subject(name)}")
        return merged(entry.recipe.config for entry in stored)

    def _current(self, name: str) -> Iterable[Entry]:
        # Inductor tries one stage by itself, so a heal exists just where swap does.
        own = [one for one in self.stored if one.recipe.kernel == name]
        own = [one for one in own if not (one.heal_first and one.arch.startswith("sm_"))]
        here = (internals.VERSION, TRITON_VERSION, current_arch()) if own else None
        current = [entry for entry in own if (entry.recipe.source, entry.triton, entry.arch) == here]
        if here and not current:
            written, now = _place(own[0].recipe.source, own[0].triton, own[0].arch), _place(*here)
            self._once(
                name, self.on_stale, f"the fix for {_subject(name)} is for {written}, not {now}, and is not applied"
            )
        return current

    def _once(self, key: object, tell: Callable[[str], object], text: str) -> None:
        if key not in self._told:
            self._told.add(key)
            tell(text)


def _subject(name: str) -> str:
    return "torch.compile" if name == "options" else name


def _place(torch: str, triton: str, arch: str) -> str:
    return f"torch {torch} with Triton {triton} on {arch}"


def _say(text: str) -> None:
    print(f"shmemdoctor: {text}", file=sys.stderr)

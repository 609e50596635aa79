"""Holds the options that this process adds to what it compiles, from a fixes file or on trial.

Lists the options of Inductor that make it generate a kernel in another way. None is shown until it is confirmed.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from shmemdoctor.analysis.merging import merged
from shmemdoctor.languages.inductor import flex, internals
from shmemdoctor.languages.inductor.flex import FlexCall
from shmemdoctor.languages.inductor.provenance import Graph, Provenance, digest_of
from shmemdoctor.languages.triton.compiler_shims import TRITON_VERSION, current_arch
from shmemdoctor.model import Paste, Setting
from shmemdoctor.store.fixes import Entry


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


def suggestions_for(origin: Provenance, meta: Mapping[str, Any], code: str) -> Iterator[Setting]:
    """`meta` is what Inductor has noted of the kernel. The option that changes least comes first."""
    if origin.flex:
        if flex.is_decoding(code) and "BACKEND" not in origin.flex.written:
            yield {flex.NOT_DECODING: True}
    elif not origin.hand_written:
        options = _for_template() if origin.is_template else _for_fused(meta, code)
        yield from (one for one in options if _changes_something(one))


def _changes_something(options: Setting) -> bool:
    return any(internals.setting(name) != options[name] for name in internals.known(options))


def _for_template() -> Iterator[Setting]:
    yield {"epilogue_fusion": False, "prologue_fusion": False}
    yield {"max_autotune_gemm_backends": "ATEN", "max_autotune_conv_backends": "ATEN"}


def _for_fused(meta: Mapping[str, Any], code: str) -> Iterator[Setting]:
    if meta.get("RSPLIT_SIZE") is not None:
        yield {"triton.mix_order_reduction": False}
    if meta.get("combo_grid_meta"):
        yield {"combo_kernels": False}
    if "tl.dot(" in code:
        yield {"triton.native_matmul": False}
    if meta.get("grid_type") == "CooperativeReductionGrid":
        yield {"triton.cooperative_reductions": False}
    if "R0_BLOCK: tl.constexpr =" in code:
        yield {"triton.persistent_reductions": False}
    if "YBLOCK" in code:
        yield {"triton.max_tiles": 1}
    # With one operator a kernel, this is a graph break between each two, without the cost of leaving the graph.
    yield {"max_fusion_size": 8}
    yield {"max_fusion_size": 1}

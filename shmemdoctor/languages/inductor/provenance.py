"""Says where a generated kernel comes from, in the user's terms."""

import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from shmemdoctor.languages.inductor import internals
from shmemdoctor.languages.inductor.flex import FlexCall
from shmemdoctor.model import Setting
from shmemdoctor.source import sites
from shmemdoctor.store.fixes import digest_of

_TRACED_LINE = re.compile(r'File "(.+)", line (\d+)')
_NO_WORK = {"view", "_unsafe_view", "reshape", "permute", "transpose", "t", "unsqueeze", "squeeze", "expand", "alias"}


@dataclass
class Graph:
    """Describes a graph while Inductor compiles it."""

    site: str
    """This line calls the compiled function."""
    caller: str | None
    digest: str
    """This is a digest of its operators, whatever their sizes."""
    is_backward: bool
    options: Setting = field(default_factory=dict)
    """These come from the mode or the options of `torch.compile`."""
    is_ahead: bool = False
    """A backward that is compiled ahead of its use fails only when it is run."""
    flex_calls: dict[str, FlexCall] = field(default_factory=dict)
    """These are by the name of their template's operation."""
    kernels: "dict[str, Provenance]" = field(default_factory=dict)


@dataclass
class Provenance:
    """Describes where one kernel of a graph comes from."""

    graph: Graph
    operators: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()
    """The operators are written at these."""
    is_template: bool = False
    flex: FlexCall | None = None
    hand_written: Any = None
    """This is the user's JIT function, of which Inductor compiles a copy."""
    signature: str = ""
    """A fix for a hand-written kernel is found by this."""


class Places:
    """Remembers the line that calls each compiled function, since its backward is compiled from another line."""

    def __init__(self, own: sites.Sites) -> None:
        self.sites = own
        self._known: dict[str, tuple[str, str | None]] = {}
        self._options: dict[str, Setting] = {}

    def note_options(self, options: dict[str, Any]) -> None:
        self._options[_compilation()] = {
            name: one for name, one in options.items() if isinstance(one, (int, float, str))
        }

    def graph_of(self, module: Any, *, is_backward: bool) -> Graph:
        name = _compilation()
        if not (is_backward and name in self._known):
            self._known[name] = self._calling_line()
        targets = (node.target for node in module.graph.nodes if node.op == "call_function")
        operators = sorted({str(one) for one in targets if hasattr(one, "_schema") and "sym_" not in str(one)})
        is_ahead = is_backward and torch._C._current_graph_task_id() < 0
        return Graph(*self._known[name], signature_of(operators), is_backward, self._options.get(name, {}), is_ahead)

    def _calling_line(self) -> tuple[str, str | None]:
        outer = itertools.dropwhile(lambda frame: frame.f_code.co_name != "compile_wrapper", sites.frames())
        frame = next((one for one in outer if not sites.is_machinery(one.f_code.co_filename)), None)
        site, caller = self.sites.of(frame or sites.user_frame()), self.sites.caller()
        is_in_library = "-packages/" in site or os.path.isabs(site)  # the project's own files are shown as relative
        return site, caller if caller != site and is_in_library else None

    def lines_of(self, nodes: Iterable[Any]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, map(self.line_of, nodes))))

    def line_of(self, node: Any) -> str | None:
        traced = _TRACED_LINE.findall(node.meta.get("stack_trace") or "") if node else ()
        own = [self.sites.show(path, int(line)) for path, line in traced if not sites.is_machinery(path)]
        return own[-1] if own else None


def _compilation() -> str:
    """Returns the id of the running compile, which a graph shares with its backward."""
    return str(torch._guards.CompileContext.current_compile_id())


def origins_of(schedule: Iterable[Any]) -> list[Any]:
    """Returns the nodes of the graph that a kernel computes, in their order."""
    operations = (getattr(one, "node", None) for one in schedule)
    origins = {origin for operation in operations for origin in getattr(operation, "origins", ())}
    return sorted(origin for origin in origins if origin.op == "call_function")


def operators_of(nodes: Iterable[Any]) -> tuple[str, ...]:
    written = (node.meta.get("original_aten") or node.target for node in nodes)
    names = tuple(dict.fromkeys(str(getattr(one, "__name__", one)).partition(".")[0] for one in written))
    return tuple(name for name in names if name not in _NO_WORK and name != "getitem") or names


def signature_of(*parts: object) -> str:
    """Returns the digest by which a stored fix finds what it serves, with this torch."""
    return digest_of((internals.VERSION, parts))

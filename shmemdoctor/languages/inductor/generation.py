"""Follows Inductor as it generates a graph's code, to note where each kernel comes from and to apply the fixes."""

import contextlib
import copy
import functools
import itertools
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shmemdoctor.analysis.merging import merged_options
from shmemdoctor.healing import telling
from shmemdoctor.healing.inductor_hooks import bulk_of_candidate
from shmemdoctor.healing.telling import Message, Text
from shmemdoctor.languages.inductor import ABILITIES, internals
from shmemdoctor.languages.inductor.flex import FlexCall
from shmemdoctor.languages.stored_fixes import Conditions, StoredFixes, tell_of_use
from shmemdoctor.languages.triton.compiler_shims import TRITON_VERSION, current_arch
from shmemdoctor.languages.triton.kernel_source import identity_of, plain
from shmemdoctor.languages.triton.launcher_shims import constexpr_names
from shmemdoctor.model import Paste, Setting
from shmemdoctor.model.launch import COMPILED
from shmemdoctor.source import sites
from shmemdoctor.store.fixes import GRAPH_OPTIONS, EditEntry, digest_of
from shmemdoctor.system.monkeypatches import Monkeypatches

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


def _origins_of(schedule: Iterable[Any]) -> list[Any]:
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


class AddedOptions:
    """Holds the options that this process adds to what it compiles, from a fixes file or on trial."""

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
        return merged_options(entry.recipe.config for entry in serving)

    def _pasted(self, keyword: str, site: str) -> Setting:
        return merged_options(paste.values for paste in self.pastes if (paste.keyword, paste.site) == (keyword, site))


@contextlib.contextmanager
def _sparing_the_program() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        telling.warn(Message.NO_INDUCTOR_FIXES.text(error=f"{error!r:.200}"))


def _why_stale(entry: EditEntry, now: Conditions) -> Text:
    def words(conditions: Conditions) -> str:
        return f"torch {conditions.source} with Triton {conditions.version} on {conditions.arch}"

    written = words(Conditions.of(entry))
    return Message.FIX_FOR_OTHER_VERSIONS.text(subject=entry.subject, written=written, now=words(now))


class _Thread(threading.local):
    graph: Graph | None = None
    call: FlexCall | None = None


thread = _Thread()


class Generation:
    def __init__(self) -> None:
        self.added = AddedOptions()
        self.places = Places(sites.Sites(os.getcwd()))
        self.guard: Callable[[], contextlib.AbstractContextManager[object]] = _sparing_the_program
        """Whatever only takes notes is done inside this."""
        self._patches = Monkeypatches()

    def start(self) -> None:
        """Installs the hooks once the program compiles, and loads nothing before."""
        self._patches.when_imported("torch._inductor.compile_fx", lambda _: self._install())

    @functools.cache  # noqa: B019  there is one of these in a process
    def _install(self) -> None:
        if internals.obstacle():
            return
        inductor, wrap = torch._inductor, self._patches.wrap
        wrap(inductor.compile_fx, "fx_codegen_and_compile", self._compile_graph)
        wrap(inductor.codegen.triton.TritonScheduling, "define_kernel", self._define_kernel)
        wrap(
            inductor.codegen.wrapper.PythonWrapperCodegen,
            "define_user_defined_triton_kernel",
            self._define_hand_written,
        )
        wrap(inductor.select_algorithm.AlgorithmSelectorCache, "__call__", _select)
        operators, lowerings = torch.ops.higher_order, inductor.lowering.lowerings
        for operator, is_backward in ((operators.flex_attention, False), (operators.flex_attention_backward, True)):
            lowerings[operator] = self._lowering(lowerings[operator], is_backward=is_backward)

    def _compile_graph(self, compile_: Any, module: Any, *arguments: Any, **keywords: Any) -> Any:
        graph = Graph("", None, "", is_backward=False)
        with self.guard():
            graph = self.places.graph_of(module, is_backward=bool(keywords.get("is_backward")))
        before, thread.graph = thread.graph, graph
        try:
            with torch._inductor.config.patch(internals.known(self.added.for_graph(graph))):
                return compile_(module, *arguments, **keywords)
        finally:
            thread.graph = before

    def _lowering(self, lower: Any, *, is_backward: bool) -> Any:
        @functools.wraps(lower)
        def lower_with_fixes(*arguments: Any) -> Any:
            graph, lowering, call = thread.graph, internals.graph(), None
            with self.guard():
                if graph and arguments[0].get_device().type == "cuda":
                    line = self.places.line_of(lowering.current_node) or graph.site
                    call = FlexCall.of(arguments, line, is_backward=is_backward)
            if not (graph and call):
                return lower(*arguments)
            options = self.added.for_flex(call)
            known = len(lowering.operations)
            thread.call = call
            try:
                result = lower(*call.with_options(arguments, options))
            finally:
                thread.call = None
            graph.flex_calls |= {operation.get_name(): call for operation in lowering.operations[known:]}
            return result

        return lower_with_fixes

    def _define_kernel(
        self, define: Any, scheduling: Any, code: str, schedule: Any, *others: Any, **keywords: Any
    ) -> Any:
        name = define(scheduling, code, schedule, *others, **keywords)
        with self.guard():
            if graph := thread.graph:
                self._note_fused(graph, name, schedule)
        return name

    def _note_fused(self, graph: Graph, name: str, schedule: Any) -> None:
        nodes = _origins_of(schedule)
        template = next((one.node for one in schedule if getattr(one, "is_template", bool)()), None)
        call = template and graph.flex_calls.get(template.get_name())
        origin = graph.kernels.setdefault(name, Provenance(graph, operators_of(nodes), (), bool(template), call))
        lines = (call.line,) if call else self.places.lines_of(nodes)
        origin.lines = tuple(dict.fromkeys(origin.lines + lines))

    def _define_hand_written(
        self, define: Any, wrapper: Any, kernel: Any, configs: Any, named: Any, *others: Any, **keywords: Any
    ) -> Any:
        graph, signature = thread.graph, ""
        with self.guard():
            signature = _signature(kernel, configs, named) if graph else ""
        setting = self.added.stored(kernel.__name__, signature) if signature else {}
        if setting:
            configs = [_rescheduled(config, setting) for config in configs]
        defined = define(wrapper, kernel, configs, named, *others, **keywords)
        with self.guard():
            if graph and signature:
                current = getattr(getattr(internals.graph().scheduler, "current_node", None), "node", None)
                lines = self.places.lines_of(filter(None, [getattr(current, "fx_node", None)]))
                origin = Provenance(graph, (), lines, hand_written=kernel, signature=signature)
                graph.kernels.setdefault(defined[0], origin)
        return defined


def _signature(kernel: Any, configs: Any, named: Any) -> str:
    constants = [plain(named.get(name)) for name in constexpr_names(kernel)]
    types = [str(value.get_dtype()) for value in named.values() if hasattr(value, "get_dtype")]
    return signature_of(identity_of(kernel).digest, constants, types, list(map(str, configs)))


def _select(select: Any, cache: Any, name: str, choices: list[Any], *arguments: Any, **keywords: Any) -> Any:
    """Where no candidate of flex attention fits, the least goes on, to fail in a way that shows its figures."""
    if thread.call:
        thread.call.candidates = max(thread.call.candidates, len(choices))
    try:
        return select(cache, name, choices, *arguments, **keywords)
    except torch._inductor.select_algorithm.NoValidChoicesError:
        if not (thread.call and choices[1:]):
            raise
        return select(cache, name, [min(choices, key=bulk_of_candidate)], *arguments, **keywords)


def _rescheduled(config: Any, setting: dict[str, Any]) -> Any:
    if any(setting.get(name) != plain(value) for name, value in config.kwargs.items()):
        return config
    changed = copy.copy(config)
    changed.num_stages, changed.num_warps = setting["num_stages"], setting["num_warps"]
    return changed


GENERATION = Generation()

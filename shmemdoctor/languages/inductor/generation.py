"""Follows Inductor as it generates a graph's code, to note where each kernel comes from and to apply the fixes."""

import contextlib
import copy
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from shmemdoctor.healing.inductor_hooks import bulk_of_candidate
from shmemdoctor.languages.inductor import flex, internals
from shmemdoctor.languages.inductor.fixes import AddedOptions, sparing_the_program
from shmemdoctor.languages.inductor.provenance import Graph, Places, Provenance, operators_of, origins_of, signature_of
from shmemdoctor.languages.triton.identity import identity_of, plain
from shmemdoctor.source.sites import Sites
from shmemdoctor.system.monkeypatches import Monkeypatches


class _Thread(threading.local):
    graph: Graph | None = None
    call: flex.FlexCall | None = None


thread = _Thread()


class Generation:
    def __init__(self) -> None:
        self.added = AddedOptions()
        self.places = Places(Sites(os.getcwd()))
        self.guard: Callable[[], contextlib.AbstractContextManager[object]] = sparing_the_program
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
                    call = flex.FlexCall.of(arguments, line, is_backward=is_backward)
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
        nodes = origins_of(schedule)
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
    constants = [plain(named.get(kernel.arg_names[index])) for index in kernel.constexprs]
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

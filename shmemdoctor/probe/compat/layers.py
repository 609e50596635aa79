"""A kernel as the user calls it: heuristics and an autotuner, in any order, around a JIT function."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction


@dataclass(frozen=True)
class Call:
    """`layer.run(*arguments, **keywords)`; the keywords hold the grid."""

    layer: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def named(self) -> dict[str, Any]:
        return {**dict(zip(self.layer.arg_names, self.arguments, strict=False)), **self.keywords}

    def changed(self, changes: Mapping[str, Any], *, add: bool = False) -> "Call":
        """With other values for the arguments that it gives, and with `add` for those that it leaves out too."""
        positional = self.layer.arg_names[: len(self.arguments)]
        arguments = list(self.arguments)
        keywords = dict(self.keywords)
        for name, value in changes.items():
            if name in positional:
                arguments[positional.index(name)] = value
            elif add or name in keywords:
                keywords[name] = value
        return Call(self.layer, tuple(arguments), keywords)


def layers_of(kernel: Any) -> list[Any]:
    """From the outside in. The last is the JIT function."""
    layers = [kernel]
    while not isinstance(layers[-1], JITFunction) and hasattr(layers[-1], "fn"):
        layers.append(layers[-1].fn)
    return layers


def config_keywords(config: Any) -> dict[str, Any]:
    if hasattr(config, "all_kwargs"):
        return dict(config.all_kwargs())
    options = ("num_warps", "num_stages", "num_ctas", "enable_warp_specialization")  # before 3.0
    return {**config.kwargs, **{name: getattr(config, name) for name in options if hasattr(config, name)}}


def descend(call: Call, config: Any, changes: Mapping[str, Any], *, hooks: bool = True) -> Call:
    """The call that reaches the JIT function if `config` wins and `changes` are made.

    Each change is made where its value comes from, so that heuristics and the config's pre_hook see it.
    """
    call = call.changed(changes)
    for layer in layers_of(call.layer)[:-1]:
        call = replace(call, keywords=dict(call.keywords))
        if isinstance(layer, Heuristics):
            for name, heuristic in layer.values.items():
                call.keywords[name] = changes[name] if name in changes else heuristic(call.named)
        elif isinstance(layer, Autotuner) and config is not None:
            call.keywords.update(config_keywords(config))
            call = call.changed(changes)
            if hooks and config.pre_hook:
                config.pre_hook(call.named)
    return replace(call, layer=layers_of(call.layer)[-1]).changed(changes, add=True)


def grid_of(call: Call) -> tuple[int, ...]:
    """Of a call to the JIT function, padded to three dimensions."""
    grid = call.keywords["grid"]
    if callable(grid):
        grid = grid(bound_arguments(call))
    return (*map(int, grid), 1, 1)[:3]


def bound_arguments(call: Call) -> dict[str, Any]:
    named = call.named
    parameters = call.layer.signature.parameters
    return {name: named.get(name, parameter.default) for name, parameter in parameters.items()}

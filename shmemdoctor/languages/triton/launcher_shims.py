"""Reaches into Triton's launcher and autotuner, whose private parts differ between releases.

A kernel, as the user calls it, is layers: heuristics and an autotuner, in any order, around a JIT function.
"""

import contextlib
import copy
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import triton
from packaging.version import Version
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction

from shmemdoctor.made_up.timed import of_first_winner
from shmemdoctor.model import Dispatch
from shmemdoctor.model.footprint import LAUNCH_OPTIONS
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors.arguments import map_tensors

_RESET_KEYS = "shmemdoctor_keys"  # an autotuner keeps here the keys for which it has been reset
_ALL_AXES = slice(3)
_NEVER = 1 << 30  # the position of an option or a keyword-only parameter
_CHECKS_THREADS = Version(triton.__version__).release >= (3, 4)


@dataclass(frozen=True)
class Call:
    """Stands for `layer.run(*arguments, **keywords)`. The keywords hold the grid."""

    layer: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    outer: "Call | None" = None
    """`descend` has derived the call from this one, with `config`."""
    config: Any = None

    @property
    def named(self) -> dict[str, Any]:
        """A JIT function gathers its `*args` in a tuple. The layers around it pair names and values one to one."""
        if not isinstance(self.layer, JITFunction):
            return {**dict(zip(self.layer.arg_names, self.arguments, strict=False)), **self.keywords}
        names, starred = positional_names(self.layer), starred_name(self.layer)
        gathered = {starred: self.arguments[len(names) :]} if starred else {}
        return {**dict(zip(names, self.arguments, strict=False)), **gathered, **self.keywords}

    def with_tensors(self, change: Callable[[Any], Any]) -> "Call":
        keywords = {name: map_tensors(value, change) for name, value in self.keywords.items()}
        return Call(self.layer, map_tensors(self.arguments, change), keywords)


def layers_of(kernel: Any) -> list[Any]:
    """Returns a kernel's layers from the outside in. The last is the JIT function."""
    layers = [kernel]
    while not isinstance(layers[-1], JITFunction) and hasattr(layers[-1], "fn"):
        layers.append(layers[-1].fn)
    return layers


def positional_names(function: Any) -> list[str]:
    """Returns the parameters of a JIT function that each take the argument at their own position."""
    return list(function.arg_names[: inspect.unwrap(function.fn).__code__.co_argcount])


def constexpr_names(function: Any) -> list[str]:
    """Returns the parameters that a JIT function declares as constexprs, in its own order."""
    return [function.arg_names[index] for index in function.constexprs]


def variable_names(function: Any) -> list[str]:
    """Returns the other parameters. Before 3.3, a compiled kernel is launched with only these."""
    constexprs = constexpr_names(function)
    return [name for name in function.arg_names if name not in constexprs]


def position_of(name: str, function: Any) -> int:
    names = positional_names(function)
    return names.index(name) if name in names else _NEVER


def starred_name(function: Any) -> str | None:
    has_star = inspect.unwrap(function.fn).__code__.co_flags & inspect.CO_VARARGS
    return str(function.arg_names[len(positional_names(function))]) if has_star else None


def config_keywords(config: Any) -> dict[str, Any]:
    """Returns a config's constexprs and options. Before 3.0, it cannot list them itself."""
    if hasattr(config, "all_kwargs"):
        return dict(config.all_kwargs())
    options = ("num_warps", "num_stages", "num_ctas", "enable_warp_specialization")
    return {**config.kwargs, **{name: getattr(config, name) for name in options if hasattr(config, name)}}


class Route:
    """Describes the way from a call to the JIT function if `config` wins and `changes` are made.

    Each change is made where its value comes from, so that heuristics and the config's pre_hook see it.
    Applied fixes take this way at every launch, so it is prepared once.
    """

    def __init__(
        self, kernel: Any, config: Any, changes: Mapping[str, Any], was: Mapping[str, Any] | None = None
    ) -> None:
        *wrappers, self.function = layers_of(kernel)
        self._names, self._was = self.function.arg_names, was
        self._changes = [(name, position_of(name, self.function), value) for name, value in changes.items()]
        self._changed = dict(changes)
        self._steps: list[tuple[dict[str, Any], dict[str, Any], Any]] = []
        for layer in wrappers:
            if isinstance(layer, Heuristics):
                self._steps.append((layer.values, {}, None))
            elif isinstance(layer, Autotuner) and config is not None:
                chosen = {name: changes.get(name, value) for name, value in config_keywords(config).items()}
                self._steps.append(({}, chosen, config.pre_hook))

    def follow(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any], *, runs_hook: bool = True
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        keywords = keywords.copy()
        for name, position, value in self._changes:
            if position < len(arguments):
                arguments = (*arguments[:position], value, *arguments[position + 1 :])
            else:
                keywords[name] = value
        for heuristics, chosen, hook in self._steps:
            keywords.update(chosen)
            if hook or heuristics:
                named = dict(zip(self._names, arguments, strict=False), **keywords)
                if hook and runs_hook:
                    hook(named)
                for name, heuristic in heuristics.items():
                    if name not in self._changed:
                        named[name] = keywords[name] = heuristic(named)
                    elif self._was and heuristic({**named, **self._was}) != self._was[name]:
                        raise OtherLaunchError
        return arguments, keywords


class OtherLaunchError(Exception):
    """The launch is not the one that a fix was made for."""


def descend(call: Call, config: Any, changes: Mapping[str, Any], *, runs_hook: bool = True) -> Call:
    """Returns the call that reaches the JIT function if `config` wins and `changes` are made."""
    route = Route(call.layer, config, changes)
    return Call(route.function, *route.follow(call.arguments, call.keywords, runs_hook=runs_hook), call, config)


def origin_of(call: Call, config: Any, name: str) -> Literal["config", "heuristic", "call"]:
    if any(name in layer.values for layer in layers_of(call.layer) if isinstance(layer, Heuristics)):
        return "heuristic"
    return "config" if config is not None and name in config_keywords(config) else "call"


def grid_follows(call: Call, name: str, axes: slice = _ALL_AXES) -> bool:
    """Tells whether the grid of a call to the JIT function is computed from this constexpr."""
    grid, bound = call.keywords["grid"], bound_arguments(call)
    try:
        return callable(grid) and tuple(grid({**bound, name: 1}))[axes] != tuple(grid({**bound, name: 1 << 30}))[axes]
    except Exception:  # the user's function, on values that it never expected
        return False


def grid_of(call: Call) -> tuple[int, ...]:
    """Returns the grid of a call to the JIT function, padded to three dimensions."""
    grid = call.keywords["grid"]
    return padded(grid(bound_arguments(call)) if callable(grid) else grid)


def padded(grid: Any) -> tuple[int, ...]:
    return (*map(int, map(of_first_winner, grid)), 1, 1)[:3]


def bound_arguments(call: Call) -> dict[str, Any]:
    named = call.named
    signature = getattr(call.layer, "signature", None) or inspect.signature(call.layer.fn)  # 2.1 keeps none
    return {name: named.get(name, parameter.default) for name, parameter in signature.parameters.items()}


def private_copy(function: Any) -> Any:
    """Returns the same kernel with an empty cache, and without the hooks that its author runs before each launch."""
    twin = copy.copy(function)
    vars(twin).pop("run", None)
    twin.pre_run_hooks = []
    # The old cache is kept alive, since a kernel unloads itself when it is freed, and a fork must not do that.
    if hasattr(twin, "device_caches"):  # from 3.3
        twin.old_caches = twin.device_caches
        twin.device_caches = defaultdict(twin.create_binder)
    else:
        twin.old_caches = twin.cache
        twin.cache, twin.binder = defaultdict(dict), None
    if hasattr(twin, "_make_launcher"):  # 2.1
        twin.run = twin._make_launcher()
    return twin


def wrap_run(patches: Monkeypatches, wrapper: Callable[..., Any]) -> None:
    """Sends every launch to `wrapper(run, function, ...)`."""

    def make_wrapped(make: Any, function: Any) -> Any:
        launcher = make(function)
        return functools.partial(
            wrapper, lambda _, /, *arguments, **keywords: launcher(*arguments, **keywords), function
        )

    if hasattr(JITFunction, "_make_launcher"):  # 2.1 generates one for each kernel
        patches.wrap(JITFunction, "_make_launcher", make_wrapped)
    else:
        patches.wrap_with_subclasses(JITFunction, {"run": wrapper})


def changed_config(base: Any, change: dict[str, Any]) -> Any:
    if not change:
        return base
    config = copy.copy(base)
    config.kwargs = {name: change.get(name, value) for name, value in base.kwargs.items()}
    vars(config).update({name: value for name, value in change.items() if name in LAUNCH_OPTIONS})
    return config


def early_prune(
    tuner: Autotuner, configs: list[Any], positional: dict[str, Any], keywords: dict[str, Any]
) -> list[Any]:
    """Calls the author's `early_config_prune`, which is given the keywords only from 3.0."""
    takes_keywords = hasattr(triton.Config, "all_kwargs")
    return list(tuner.early_config_prune(configs, positional, **(keywords if takes_keywords else {})))


def key_names(tuner: Autotuner) -> list[str]:
    if hasattr(tuner, "key_idx"):  # before 3.2
        return [tuner.arg_names[index] for index in tuner.key_idx]
    return list(tuner.keys)


def key_values(tuner: Autotuner, named: dict[str, Any]) -> list[Any]:
    return [named[name] for name in key_names(tuner) if name in named]


def tuning_key(tuner: Autotuner, named: dict[str, Any]) -> str:
    """Returns a text that is equal for the launches that one cached winner serves."""
    values = key_values(tuner, named)
    dtypes = [named[name].dtype for name in tuner.arg_names if hasattr(named.get(name), "dtype")]
    return repr([id(tuner), [id(value) if hasattr(value, "data_ptr") else value for value in values], dtypes])


def reset_if_new(tuner: Autotuner, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
    """An autotuner zeroes its `reset_to_zero` arguments once it has tuned, so at the first launch with each key."""
    values = key_values(tuner, named)
    dtypes = [str(value.dtype) for value in named.values() if hasattr(value, "dtype")]
    key = (*values, *dtypes)
    seen = vars(tuner).setdefault(_RESET_KEYS, set())
    if key not in tuner.cache and key not in seen:
        seen.add(key)
        given = arguments if hasattr(tuner, "key_idx") else named  # by name from 3.2
        tuner.pre_hook(given, reset_only=True)


@contextlib.contextmanager
def resets_unspent(tuner: Autotuner | None) -> Iterator[None]:
    """Within the block, a launch on copies of the tensors does not use up the reset that the real ones are due."""
    state = vars(tuner) if tuner else {}
    seen = set(state.get(_RESET_KEYS, ()))
    try:
        yield
    finally:
        state[_RESET_KEYS] = seen


def resets(tuner: Autotuner) -> bool:
    has_hook = any(getattr(tuner, name, None) for name in ("reset_to_zero", "reset_idx", "user_defined_pre_hook"))
    return has_hook and len(tuner.configs) > 1


def dispatch_of(options: Mapping[str, Any], grid: tuple[int, ...]) -> Dispatch:
    is_cooperative = bool(options.get("launch_cooperative_grid"))
    width = options.get("num_ctas") or 1  # each of Triton's programs is a cluster
    return Dispatch((grid[0] * width, *grid[1:]), (width, 1, 1), is_cooperative, _has_allocator(), _CHECKS_THREADS)


def _has_allocator() -> bool:
    """The allocator of scratch memory came with 3.3, and later became a context variable, which threads lack."""
    allocator: Any = getattr(sys.modules.get("triton.runtime._allocation"), "_allocator", None)
    if hasattr(allocator, "get"):
        allocator = allocator.get()
    return type(allocator).__name__ != "NullAllocator"

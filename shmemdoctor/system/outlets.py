"""Watches the ways to a GPU that need no GPU library: the driver through ctypes, and a cluster's workers.

Any Python may load this file, before it has the package.
"""

from __future__ import annotations

import functools
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_DRIVERS = ("cuda", "cudart", "nvidia-ml", "amdhip64")
# Each module has a function that works out the address just before the library connects, and returns it.
_CLUSTERS: dict[str, tuple[str, str, Callable[[Any], object]]] = {
    "ray._private.services": ("Ray", "canonicalize_bootstrap_address", lambda address: address),
    "ray.client_builder": ("Ray", "_split_address", lambda parts: parts[1]),
    "ray.dashboard.modules.dashboard_sdk": ("Ray", "parse_cluster_info", lambda cluster: cluster.address),
    "distributed.comm.core": ("Dask", "parse_address", lambda parts: parts[0] != "inproc" and parts[1]),
}


def watch_driver(join: Callable[[], bool]) -> None:
    """The process joins the check before it looks for the driver, so that the virtual one answers."""

    def wrap(owner: Any, name: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def ask(*arguments: Any, **options: Any) -> Any:
            has_joined = any(map(_names_driver, (*arguments, *options.values()))) and join()
            return (getattr(owner, name) if has_joined else original)(*arguments, **options)

        setattr(owner, name, ask)

    _after_imports(
        {
            "ctypes": lambda module: wrap(module.CDLL, "__init__"),
            "ctypes.util": lambda module: wrap(module, "find_library"),
        }
    )


def _names_driver(value: object) -> bool:
    name = os.path.basename(os.fsdecode(value)) if isinstance(value, (str, bytes, os.PathLike)) else ""
    return name.removeprefix("lib").partition(".so")[0] in _DRIVERS


def watch_clusters(tell: Callable[[str, str], object]) -> None:
    """`tell` gets the library and the address of each cluster that the process turns to."""

    def wrap(library: str, name: str, address_in: Callable[[Any], object], module: Any) -> None:
        original: Any = getattr(module, name, None)

        def call(*arguments: Any, **options: Any) -> Any:
            result = original(*arguments, **options)
            if address := address_in(result):
                tell(library, str(address))
            return result

        if original:
            setattr(module, name, functools.wraps(original)(call))

    _after_imports({module: functools.partial(wrap, *entry) for module, entry in _CLUSTERS.items()})


def _after_imports(actions: dict[str, Callable[[Any], object]]) -> None:
    """This is `Monkeypatches.when_imported`, whose own imports would slow the start of every Python."""
    for name in actions.keys() & sys.modules.keys():
        actions.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _Finder(actions))


class _Finder:
    def __init__(self, actions: dict[str, Callable[[Any], object]]) -> None:
        self._actions = actions

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._actions:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self._actions[name](module))
        return spec

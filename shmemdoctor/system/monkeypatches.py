"""Replaces attributes of other packages, in a way that can be undone, and probes for the private ones."""

import contextlib
import importlib.abc
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

from shmemdoctor.system import debug

_ABSENT = object()


class Monkeypatches(contextlib.ExitStack):
    def set(self, owner: Any, name: str, value: Any) -> None:
        debug.log("patch", f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if original is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, original)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls of `owner.name` go to `wrapper(original, ...)`."""
        original = getattr(owner, name)

        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(original, *arguments, **keywords)

        wrapped.__name__, wrapped.__doc__ = name, original.__doc__
        self.set(owner, name, wrapped)

    def wrap_with_subclasses(self, base: type, wrappers: dict[str, Callable[..., Any]]) -> None:
        """Wraps the methods in `base` and in every subclass that overrides them, now or later."""

        def wrap(kind: type) -> None:
            for name, wrapper in wrappers.items():
                if name in vars(kind) or (kind is base and hasattr(base, name)):
                    self.wrap(kind, name, wrapper)

        def on_subclass(kind: Any, /, **keywords: Any) -> None:
            super(base, kind).__init_subclass__(**keywords)  # type: ignore[arg-type]
            wrap(kind)

        for kind in dict.fromkeys(_family(base)):
            wrap(kind)
        self.set(base, "__init_subclass__", classmethod(on_subclass))

    def wrap_when_imported(self, owner: str, names: str, wrapper: Callable[..., Any]) -> None:
        """Wraps these functions of a `module` or a `module:Class`, as far as the installed release has them."""
        module_name, _, class_name = owner.partition(":")

        def wrap(module: ModuleType) -> None:
            found = getattr(module, class_name, None) if class_name else module
            for name in names.split():
                if found is not None and hasattr(found, name):
                    self.wrap(found, name, wrapper)

        self.when_imported(module_name, wrap)

    def when_imported(self, name: str, action: Callable[[ModuleType], object]) -> None:
        if name in sys.modules:
            action(sys.modules[name])
            return
        watcher = _ImportWatcher(name, action)
        sys.meta_path.insert(0, watcher)
        self.callback(sys.meta_path.remove, watcher)


def _family(kind: Any) -> Iterator[type]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)


class _ImportWatcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self._name, self._action, self._searching = name, action, False

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        if fullname != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                parent, _, own = fullname.rpartition(".")
                if parent:  # Python does this only after the action, which may need it
                    setattr(sys.modules[parent], own, sys.modules.get(fullname, module))
                self._action(module)

            spec.loader.exec_module = execute_then_act
        return spec


def lack_in(library: str, hooks: Iterable[str]) -> str | None:
    """Imports each hook, given as `module:attribute`, and names the first that is not there."""
    for name in hooks:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return f"{library} lacks {name.replace(':', '.')}"
    return None

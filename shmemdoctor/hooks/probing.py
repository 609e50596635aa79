"""Finds out whether a library has the private parts that are hooked. Each is named as `module:attribute`."""

import pkgutil
from collections.abc import Iterable


def lack_in(library: str, hooks: Iterable[str]) -> str | None:
    """Imports each, and names the first that is not there."""
    for name in hooks:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return f"{library} lacks {name.replace(':', '.')}"
    return None

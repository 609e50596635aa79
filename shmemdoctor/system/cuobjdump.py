"""Finds NVIDIA's own programs, which the Triton wheel ships."""

import importlib.util
import shutil
import sys
from pathlib import Path

from shmemdoctor.errors import UnsupportedSystemError


def tools(pattern: str) -> list[str]:
    """Those of the Triton in use come first. Triton 2.1 ships too few, but the user's own has them."""
    spec = importlib.util.find_spec("triton")
    homes = [
        *([Path(spec.origin).parent] if spec and spec.origin else []),
        *(Path(entry, "triton") for entry in sys.path),
    ]
    shipped = (path for home in homes for path in sorted(home.glob(f"*/*/bin/{pattern}")))
    name = pattern.rstrip("*")
    if found := list(dict.fromkeys(str(path) for path in (*shipped, shutil.which(name)) if path)):
        return found
    raise UnsupportedSystemError(f"{name} was found neither in Triton's package nor on the PATH")

"""Lists the kernel languages. Each is a package whose `language.py` defines `LANGUAGE`, and is loaded on demand."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shmemdoctor.languages.interface import Language

# A language that generates another's kernels comes after it, so that it is the first to see a launch.
NAMES = ("triton", "inductor", "helion", "tilelang", "cute")
SELF_TEST = Path(__file__).parent / "triton" / "self_test.py"


def load_all() -> "dict[str, Language]":
    return {name: importlib.import_module(f"{__name__}.{name}.language").LANGUAGE for name in NAMES}

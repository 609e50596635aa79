"""Makes this process run patched copies of some files, while the user's own stay as they are.

A module keeps its `__file__`, and its code is named after the copy, which is where Triton reads a kernel's source.
"""

import importlib.machinery
import os
import runpy
import sys
from typing import Any

_AS_SCRIPT = (
    "import os, runpy, sys; del sys.argv[0]; sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0])); "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


def install(overlay: str) -> None:
    """The folder holds each copy under the whole path of its original."""
    loader: Any = importlib.machinery.SourceFileLoader
    get_code, get_script = loader.get_code, vars(runpy)["_get_code_from_file"]

    def code_of_module(self: Any, name: str) -> Any:
        copy = _copy_of(self.path, overlay)
        if copy is None:
            return get_code(self, name)
        return self.source_to_code(self.get_data(copy), copy)  # and none of it goes to a `.pyc` file

    def code_of_script(*arguments: Any) -> Any:
        copy = _copy_of(arguments[-1], overlay)
        if copy is None:
            return get_script(*arguments)
        found = get_script(*arguments[:-1], copy)
        return (found[0], arguments[-1]) if isinstance(found, tuple) else found  # before 3.13 the name comes too

    loader.get_code, vars(runpy)["_get_code_from_file"] = code_of_module, code_of_script


def restart_if_patched(overlay: str) -> None:
    """Python reads its own script where no hook reaches, so it is started again to read it through `runpy`."""
    if _copy_of(sys.argv[0], overlay):
        options = [word for word in sys.orig_argv[1 : -len(sys.argv)] if word != "--"]
        os.execv(sys.executable, [sys.executable, *options, "-c", _AS_SCRIPT, *sys.argv])


def _copy_of(path: str, overlay: str) -> str | None:
    copy = overlay + os.path.realpath(path)
    return copy if os.path.isfile(copy) else None

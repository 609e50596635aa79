"""Tells whose an error is: the program's, the machine's, or the compiler's."""

import re
import traceback

from shmemdoctor.source import sites

_KILLED = re.compile(r"error code -(1|2|3|9|15)\b")  # as Triton says that a signal from outside has ended ptxas


def is_the_programs(error: BaseException) -> bool:
    """Tells whether the program's own code has raised the error, as a signal's handler does, and so must get it."""
    paths = _paths_of(error)
    return bool(paths) and sites.is_authored(paths[-1])


def is_the_compilers(error: BaseException) -> bool:
    """Tells whether the error says something of the kernel, and so would come again."""
    is_the_machines = isinstance(error, (OSError, MemoryError)) or _KILLED.search(str(error))
    return not (is_the_machines or is_the_programs(error))


def is_the_backends(error: BaseException) -> bool:
    """Tells whether fewer stages may avoid the error: one in a backend, but none in the kernel's own code."""
    paths = _paths_of(error)
    is_in_backend = any("/backends/" in path and path.endswith("/compiler.py") for path in paths)
    is_in_kernel = any(path.endswith("/code_generator.py") for path in paths)
    return is_in_backend and not is_in_kernel and is_the_compilers(error)


def _paths_of(error: BaseException) -> list[str]:
    return [sites.path_of(frame) for frame, _ in traceback.walk_tb(error.__traceback__)]

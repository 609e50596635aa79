"""Keeps an output flag from overwriting a file that the command names."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from shmemdoctor.errors import UsageError

_SEPARATORS = re.compile(r"""[\s=,:;'"<>|&()@]+""")


def files_named(words: Iterable[str], folder: Path | None = None) -> Iterator[Path]:
    """Yields whatever a word may name: itself, a part as in `--config=a.yaml` or a shell's line, or a module.

    A name that leads nowhere stays relative, since the command may change its folder or its `PYTHONPATH`.
    """
    for word in words:
        for part in filter(None, dict.fromkeys([word, word.partition("=")[2], *_SEPARATORS.split(word)])):
            module = part.replace(".", os.sep)
            for name in (os.path.expanduser(part), f"{module}.py", f"{module}/__main__.py"):
                if os.path.isfile(path := Path(folder or "", name)):
                    yield path
                elif not os.path.isabs(name) and not os.path.exists(path):
                    yield Path(name)


def require_spared(what: str, output: Path | None, used: Iterable[str | Path | None]) -> None:
    if output and any(path and _may_mean(path, output) for path in used):
        raise UsageError(f"{what} would overwrite {output}, which this command uses: write it elsewhere")


def _may_mean(path: str | Path, output: Path) -> bool:
    if os.path.isfile(output) and not os.path.exists(path):
        return os.path.abspath(output).endswith(f"{os.sep}{os.path.normpath(path)}")
    return os.path.realpath(path) == os.path.realpath(output)

"""Tells a download of a model, which is kept, from any other change to the caches of Hugging Face and torch.

A download is written under a draft's name, and then renamed. So only the program's own drafts and new names are real:
one that saves into the cache, or empties it, does that in the layer.
"""

import os
import re
from collections.abc import Mapping, Sequence

from shmemdoctor.sandbox.disk.view import is_inside

_REPOSITORY = r"(?:models|datasets|spaces|kernels)--[^/]+"
_IN_REPOSITORY = r"snapshots|(?:blobs|refs|trees|\.no_exist|snapshots/[0-9a-f]{40})(?:/.*)?"
# Each of these is matched against a path within a cache. The one for torch has `checkpoints`.
_FOLDER_OR_LINK = re.compile(rf"|checkpoints|(?:\.locks|blobs)(?:/.*)?|{_REPOSITORY}(?:/(?:{_IN_REPOSITORY}))?")
_NOTE = re.compile(rf"{_REPOSITORY}/(?:refs|\.no_exist|trees)/.*")
_DRAFT = re.compile(
    rf"checkpoints/[^/]+\.[0-9a-f]{{32}}\.partial|\.locks/.*\.lock|{_REPOSITORY}/(?:blobs/[^/]+\.incomplete"
    r"|(?:refs|trees)/.*\.tmp|tmp[_a-z0-9]{8}|(?:blobs/)?tmp_[0-9a-f-]{36})"  # the last two try links and modes
)


class Downloads:
    def __init__(self, environment: Mapping[str, str], command: Sequence[str]) -> None:
        variables = {**environment, **dict(word.split("=", 1) for word in command if "=" in word)}
        caches = variables.get("XDG_CACHE_HOME") or "~/.cache"
        hugging_face = variables.get("HF_HOME") or f"{caches}/huggingface"
        hub = variables.get("HF_HUB_CACHE") or variables.get("HUGGINGFACE_HUB_CACHE") or f"{hugging_face}/hub"
        torch = variables.get("TORCH_HOME") or f"{caches}/torch"
        self.folders = _resolved(hub), _resolved(f"{torch}/hub")

    def holds(self, path: str) -> bool:
        return any(is_inside(path, folder) for folder in self.folders)

    def is_draft(self, path: str) -> bool:
        return self._matches(_DRAFT, path)

    def is_made_in_place(self, path: str, *, is_file: bool) -> bool:
        """Tells whether a download makes this with no draft: a folder, a link, or a note such as a branch's commit."""
        return self._matches(_NOTE if is_file else _FOLDER_OR_LINK, path)

    def _matches(self, pattern: re.Pattern[str], path: str) -> bool:
        return any(is_inside(path, folder) and pattern.fullmatch(path[len(folder) + 1 :]) for folder in self.folders)


def _resolved(path: str) -> str:
    return os.path.realpath(os.path.expandvars(os.path.expanduser(path)))

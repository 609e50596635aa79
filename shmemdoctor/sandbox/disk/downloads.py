"""Tells a download of a model, which is kept, from any other change to the caches of Hugging Face and torch.

A download is written under a draft's name, and then renamed. So only drafts and new names are real: a program that
saves over a cached model, or empties the cache, does that in the layer.
"""

import os
import re
from collections.abc import Mapping, Sequence

_REPOSITORY = r"(?:models|datasets|spaces|kernels)--[^/]+"
_IN_HUB = re.compile(rf"(?:\.locks|blobs|{_REPOSITORY})(?:/.*)?")
_IN_TORCH_HUB = re.compile(r"checkpoints(?:/.*)?")
_DRAFT = re.compile(r"tmp[_a-z0-9-]{8,37}|.*\.(?:lock|incomplete|partial|tmp)")
_NOTE = re.compile(rf"/{_REPOSITORY}/(?:refs|\.no_exist|trees)/")


class Downloads:
    def __init__(self, environment: Mapping[str, str], command: Sequence[str]) -> None:
        variables = {**environment, **dict(word.split("=", 1) for word in command if "=" in word)}
        caches = variables.get("XDG_CACHE_HOME") or "~/.cache"
        hugging_face = variables.get("HF_HOME") or f"{caches}/huggingface"
        hub = variables.get("HF_HUB_CACHE") or variables.get("HUGGINGFACE_HUB_CACHE") or f"{hugging_face}/hub"
        torch = variables.get("TORCH_HOME") or f"{caches}/torch"
        self._layouts = {_resolved(hub): _IN_HUB, _resolved(f"{torch}/hub"): _IN_TORCH_HUB}
        self.folders = tuple(self._layouts)

    def may_hold(self, path: str) -> bool:
        """Tells whether a download may make this folder or link, or end up in this file."""
        if not path.startswith(self.folders):
            return False
        layouts = self._layouts.items()
        return any(path == top or layout.fullmatch(path.removeprefix(f"{top}/")) for top, layout in layouts)

    def is_draft(self, path: str) -> bool:
        return self.may_hold(path) and bool(_DRAFT.fullmatch(os.path.basename(path))) and "/snapshots/" not in path

    def is_note(self, path: str) -> bool:
        """Tells whether the Hub's client writes this small file in place, as it does the commit of a branch."""
        return self.may_hold(path) and bool(_NOTE.search(path))


def _resolved(path: str) -> str:
    return os.path.realpath(os.path.expandvars(os.path.expanduser(path)))

"""Lowers only one of the configs that differ in nothing but stages that have changed nothing.

An autotuner tries each tile with several `num_stages`. Where no loop is pipelined, as on a T4, all of them are laid out
to the same IR, and NVIDIA's later stages do not read that option.
"""

import json
import os
from collections.abc import Callable
from typing import Any

from shmemdoctor.system.digests import digest

Reader = Callable[[str], bytes | None]
"""Returns one kernel's file in Triton's cache, given its extension."""

_LATER = ("llir", "ptx", "cubin")
_OWN = ("hash", "num_stages", "target")
_lowered: dict[str, Reader] = {}


def share_lowering(stages: dict[str, Any], read: Reader) -> None:
    """Changes the later stages of one compile, so that they give a twin's results if there is one."""
    if tuple(stages)[-len(_LATER) :] != _LATER:
        return
    results: dict[str, bytes] = {}

    def shared(name: str, stage: Callable[..., Any]) -> Callable[..., Any]:
        def run(source: Any, metadata: dict[str, Any]) -> Any:
            if name == _LATER[0]:
                results.update(_take_from_twin(read, metadata))
            if not results:
                return stage(source, metadata)
            return results[name] if name == _LATER[-1] else results[name].decode()

        return run

    stages.update({name: shared(name, stages[name]) for name in _LATER})


def _take_from_twin(read: Reader, metadata: dict[str, Any]) -> dict[str, bytes]:
    """Returns the later stages' results and completes the metadata, if a twin has been compiled to its end."""
    laid_out = read("ttgir")
    if not laid_out or metadata.get("instrumentation_mode") or metadata.get("ir_override"):
        return {}
    options = {name: value for name, value in metadata.items() if name not in _OWN}
    tools = sorted(item for item in os.environ.items() if "PTXAS" in item[0])  # the metadata does not name ptxas
    key = digest(laid_out + repr((metadata["target"], options, tools)).encode())
    read_twin = _lowered.get(key, lambda _: None)
    files = {name: content for name in ("json", *_LATER) if (content := read_twin(name))}
    if len(files) <= len(_LATER):
        _lowered[key] = read
        return {}
    metadata.update({name: value for name, value in json.loads(files["json"]).items() if name not in _OWN})
    return files

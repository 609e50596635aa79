"""Finds a model's config, in a folder or on the Hugging Face Hub. Weights are never fetched."""

import contextlib
import fnmatch
import os
import re
import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shmemdoctor.errors import ShmemdoctorError, UsageError
from shmemdoctor.store.files import read_json

CONFIG = "config.json"
# Some checkpoints say in a file of its own how they are quantized, and that chooses the kernels.
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_COMPANIONS = (*QUANTIZATION_FILES, "*processor_config.json")
_ADAPTER = "adapter_config.json"
_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>\S+))?", re.ASCII)
_FILE_NAME = re.compile(r".*\.(py|ipynb|sh|bash|json|gguf|safetensors|bin)", re.IGNORECASE)
_FOR_GGUF = "name the model that it was made from, which is then checked without GGUF's own kernels"


@dataclass(frozen=True)
class Source:
    name: str
    """An engine takes this for the model."""
    revision: str | None
    config: dict[str, Any]
    companions: tuple[Path, ...]
    """An engine may read these files beside the config."""


def looks_like_a_model(word: str) -> bool:
    """Tells whether what stands in a script's place can only be meant as a model."""
    if os.path.exists(word):
        return os.path.basename(word) == CONFIG or os.path.isfile(os.path.join(word, CONFIG))
    return "/" in word and _is_hub_name(word) and not os.path.exists(word.partition("/")[0])


def _is_hub_name(word: str) -> bool:
    return bool(_HUB_NAME.fullmatch(word)) and not _FILE_NAME.fullmatch(word)


def fetch(model: str, revision: str | None, *, with_code: bool) -> Source:
    wanted = (*_COMPANIONS, "*.py") if with_code else _COMPANIONS
    name = os.path.expanduser(model)
    if name.lower().endswith(".gguf"):
        raise UsageError(f"{model} is a GGUF file, which has no {CONFIG}: {_FOR_GGUF}")
    if os.path.isdir(name):
        path = Path(name, CONFIG)
        if not os.path.lexists(path):
            raise _lack_of_config(model, [one.name for one in path.parent.glob("*")], path.parent)
    elif os.path.exists(name):
        path, name = Path(name), os.path.dirname(name) or "."
    elif (found := _HUB_NAME.fullmatch(model)) and _is_hub_name(model):
        name, revision = found["repository"], found["revision"] or revision
        with _as_own_errors(name, revision):
            path = _download(name, revision, wanted)
    else:
        raise UsageError(f"there is no folder or file {model!r}, and a name on the Hub looks like Qwen/Qwen3-8B")
    config = read_json(path)
    if path.name == _ADAPTER:
        raise _lack_of_config(model, [_ADAPTER], path.parent)
    if not isinstance(config, dict) or not (config.get("model_type") or config.get("architectures")):
        raise UsageError(f"{path} is not a model's config: it has neither 'model_type' nor 'architectures'")
    if not isinstance(config.get("model_type") or "", str):
        raise UsageError(f"{path} is not a model's config: its 'model_type' is not a name")
    companions = (one for pattern in wanted for one in sorted(path.parent.glob(pattern)) if one.is_file())
    return Source(name, revision, config, tuple(companions))


def _download(name: str, revision: str | None, wanted: Collection[str]) -> Path:
    """Returns the config in the Hub's own cache, where the other files that are wanted lie beside it."""
    import huggingface_hub as hub

    def download(file: str) -> Path:
        return Path(hub.hf_hub_download(name, file, revision=revision))

    try:
        files = hub.list_repo_files(name, revision=revision)
    except Exception:  # whatever the trouble is, the download either finds the cache or names it
        return download(CONFIG)
    if CONFIG not in files:
        raise _lack_of_config(name, files, download(_ADAPTER).parent if _ADAPTER in files else Path())
    for file in files:
        if "/" not in file and any(fnmatch.fnmatch(file, pattern) for pattern in wanted):
            download(file)
    return download(CONFIG)


@contextlib.contextmanager
def _as_own_errors(name: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import constants, errors, utils

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    otherwise = f"give --model a copy of its {CONFIG}"
    try:
        with utils.disable_progress_bars():
            yield
    except ShmemdoctorError:
        raise
    except errors.GatedRepoError:
        raise UsageError(f"{name} is gated: accept its terms on the Hub, and {log_in}; or {otherwise}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UsageError(
            f"there is no folder {name}, and no such model on the Hub; if it is private, {log_in}"
        ) from None
    except errors.RevisionNotFoundError:
        raise UsageError(f"{name} has no revision {revision!r} on the Hub") from None
    except Exception as error:  # those of the HTTP library have no common class
        cause = error.__cause__ or error
        if constants.HF_HUB_OFFLINE:
            why = "HF_HUB_OFFLINE is set, and it is not in the cache"
        elif (response := getattr(cause, "response", None)) is not None:
            why = f"the Hub answers {response.status_code}, so check the name, and {log_in}"
        else:
            why = f"the Hub cannot be reached ({' '.join(str(cause).split())[:200]})"
        raise UsageError(f"cannot get the {CONFIG} of {name}: {why}; or {otherwise}") from None


def _lack_of_config(model: str, files: Collection[str], folder: Path) -> UsageError:
    if _ADAPTER in files:
        adapter = read_json(folder / _ADAPTER)
        base = adapter.get("base_model_name_or_path") if isinstance(adapter, dict) else None
        flag = f": --model {shlex.quote(str(base))}" if base else ""
        return UsageError(f"{model} is only an adapter, so check its base model{flag}")
    if any(file.lower().endswith(".gguf") for file in files):
        return UsageError(f"{model} has GGUF files and no {CONFIG}: {_FOR_GGUF}")
    if "model_index.json" in files:
        return UsageError(f"{model} is a diffusers pipeline, which no engine here runs: check a script that uses it")
    return UsageError(f"{model} has no {CONFIG}")

"""Turns a model's name into the scripts that check it: one driver for each engine, over a config with few layers."""

import contextlib
import functools
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shmemdoctor.checking.programs import Subject
from shmemdoctor.checking.progress import Progress
from shmemdoctor.checking.session import Interrupted, run_tasks
from shmemdoctor.devices import find_device
from shmemdoctor.engines import catalogue
from shmemdoctor.engines.catalogue import DRIVERS, TRANSFORMERS, Engine, value_in
from shmemdoctor.engines.drivers.shrinking import layers_in, shrunk
from shmemdoctor.engines.fetching import CONFIG, QUANTIZATION_FILES, Source, fetch
from shmemdoctor.engines.precision import dtype_named, plain_bits, quantized_bits
from shmemdoctor.engines.transcripts import Transcripts
from shmemdoctor.errors import UsageError
from shmemdoctor.model import Coverage
from shmemdoctor.model.codec import decode
from shmemdoctor.options import Options
from shmemdoctor.project.settings import Settings
from shmemdoctor.protocol import Program, Task
from shmemdoctor.sandbox.scratch import scratch_folder
from shmemdoctor.store.cache import FootprintCache, cache_folder
from shmemdoctor.store.files import read_json
from shmemdoctor.store.redaction import Redaction
from shmemdoctor.system.digests import digest

_TRUST = "--trust-remote-code"
_DEPTH_IN_DOUBT = 8  # the longest period that a config's class is known to add by itself


@dataclass(frozen=True)
class Request:
    model: str
    engines: tuple[str, ...] = ()
    dtype: str | None = None
    trust_remote_code: bool = False
    flags: tuple[str, ...] = ()
    """These are the engine's own."""


@dataclass(frozen=True)
class _Survey:
    """Holds what `drivers/survey.py` has found. It has no figures if transformers cannot build the model."""

    parameters: int | None = None
    quantizable: int = 0
    depth: int | None = _DEPTH_IN_DOUBT
    lack: str = ""

    def bytes_of_weights(self, plain_bits: int, bits: int) -> int | None:
        """Scales are left out, so a quantized model takes a little more."""
        if self.parameters is None:
            return None
        return (self.quantizable * bits + (self.parameters - self.quantizable) * plain_bits) // 8


@dataclass(frozen=True)
class Prepared:
    subjects: dict[str, Subject]
    settings: Settings
    progress: Progress


@contextlib.contextmanager
def prepared(request: Request, settings: Settings, progress: Progress) -> Iterator[Prepared]:
    engines = catalogue.chosen_engines(request.engines, request.flags)
    trusts_code = request.trust_remote_code or value_in(request.flags, _TRUST) is not None
    if trusts_code and not settings.sandbox:
        raise UsageError(f"a repository's own code is run only in the sandbox: leave out --no-sandbox or {_TRUST}")
    settings = settings.with_flags(gpus=max(catalogue.gpus_for(request.flags), settings.gpus or 1))
    # The kernels are the engine's, so the user wants the heal, and the search for edits can take minutes.
    settings = replace(settings, edits_healed=bool(settings.retiles or settings.write_patch or settings.prefer))
    source = fetch(request.model, value_in(request.flags, "--revision"), with_code=trusts_code)
    dtype = ("--dtype", dtype_named(request.dtype)) if request.dtype else ()
    flags = (*dtype, *([_TRUST] if request.trust_remote_code else []), *request.flags)
    quantization = [read_json(path) for path in source.companions if path.name in QUANTIZATION_FILES]
    with scratch_folder() as scratch:
        # An engine makes a module of the folder's name, and some choose settings by it.
        folder = Path(scratch, re.sub(r"\W", "-", Path(source.name).resolve().name, flags=re.ASCII) or "model")
        _fill(folder, source, source.config)
        progress.working("reading the model's config")
        survey = _surveyed(folder, source, settings, trusts_code=trusts_code)
        if survey.lack and engines == [TRANSFORMERS]:
            raise UsageError(survey.lack)
        config = source.config
        if survey.depth and value_in(flags, "--hf-overrides|--json-model-override-args") is None:
            config = shrunk(config, max(survey.depth, catalogue.pipeline_stages(flags)), quantization)
        _fill(folder, source, config)
        transcripts, subjects = Transcripts(progress, is_verbose=settings.verbose), {}
        bits = quantized_bits(flags, [source.config.get("quantization_config"), *quantization])
        for engine in engines:
            plain = plain_bits(flags, source.config, narrows=engine is not TRANSFORMERS)
            plan = Coverage(
                model=request.model,
                engine=engine.title,
                version=engine.version,
                layers=layers_in(source.config),
                kept_layers=layers_in(config),
                weights=survey.bytes_of_weights(plain, bits or plain),
                gpus=catalogue.gpus_for_one_copy(flags),
            )
            subject = _subject(engine, folder, source, flags)
            conclude = functools.partial(
                transcripts.concluded, plan=plan, plain_weights=survey.bytes_of_weights(16, 16)
            )
            subjects[f"{request.model} in {engine.title}"] = replace(subject, conclude=conclude)
        yield Prepared(subjects, settings, transcripts)


def _fill(folder: Path, source: Source, config: dict[str, Any]) -> None:
    folder.mkdir(exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(config, indent=2))
    for path in source.companions:
        try:
            shutil.copyfile(path, folder / path.name)
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _surveyed(folder: Path, source: Source, settings: Settings, *, trusts_code: bool) -> _Survey:
    if not TRANSFORMERS.is_installed:
        return _Survey()
    cache = FootprintCache(str(cache_folder()), str(folder.parent))
    scripts = [(DRIVERS / name).read_bytes() for name in ("survey.py", "loading.py", "shrinking.py")]
    key = digest(repr((scripts, TRANSFORMERS.version, source.config)))
    if not trusts_code and (known := cache.get(key, _Survey)):
        return _Survey(**vars(known))
    program = Program("script", str(DRIVERS / "survey.py"), (str(folder), *([_TRUST] if trusts_code else [])))
    task = Task("survey", program, find_device("a100"), diagnoses=False)
    options = Options(only_captures=True, timeout=settings.timeout, sandbox=settings.sandbox)
    transcripts = Transcripts(Progress(), is_verbose=False)
    try:
        run_tasks([task], options, transcripts)
    except Interrupted:
        raise KeyboardInterrupt from None  # its report is not the model's
    for answer in transcripts.told(task.name, "surveyed"):
        survey = decode(_Survey, json.loads(answer))
        if not trusts_code:
            cache.put(key, survey)
        return survey
    return _Survey()


def _subject(engine: Engine, folder: Path, source: Source, flags: Sequence[str]) -> Subject:
    redaction = Redaction()
    shown = redaction.words((engine.name, *flags))[1:]
    has_revision = source.revision and value_in(flags, "--revision") is None
    revision = ("--revision", str(source.revision)) if has_revision else ()
    name = os.path.join(".", source.name) if source.name.startswith("-") else source.name
    command = (*engine.server, name, *revision, *shown) if engine.server else ("python", "YOUR_SCRIPT.py")
    program = Program("script", str(engine.driver), (str(folder), *flags))
    return Subject(program, redaction, f"{source.name} in {engine.name}", shown, command=command)

"""Lists the engines, finds those that are installed, and reads the few of their flags that a check must know."""

import importlib.metadata
import importlib.util
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shmemdoctor.errors import UnsupportedSystemError, UsageError, suggestion

DRIVERS = Path(__file__).with_name("drivers")
_TENSOR = r"-tp|--tp|--tp-size|--tensor-parallel-size"
_PIPELINE = r"-pp|--pp|--pp-size|--pipeline-parallel-size"
_DATA = r"-dp|--dp|--dp-size|--data-parallel-size"


@dataclass(frozen=True)
class Engine:
    name: str
    """This is also the name of its package."""
    title: str
    server: tuple[str, ...] = ()
    """These words start it, with a model's name after them. A library has none."""

    @property
    def driver(self) -> Path:
        return DRIVERS / f"with_{self.name}.py"

    @property
    def is_installed(self) -> bool:
        spec = importlib.util.find_spec(self.name)
        return bool(spec and spec.origin)  # a mere folder of that name has no origin

    @property
    def version(self) -> str:
        return next((found.version for found in importlib.metadata.distributions(name=self.name)), "")


TRANSFORMERS = Engine("transformers", "transformers")
ENGINES = (
    TRANSFORMERS,
    Engine("vllm", "vLLM", ("vllm", "serve")),
    Engine("sglang", "SGLang", ("python", "-m", "sglang.launch_server", "--model-path")),
)


def chosen_engines(names: Sequence[str], flags: Sequence[str]) -> list[Engine]:
    """Returns those that are named, or else each that is installed."""
    known = {engine.name: engine for engine in ENGINES}
    for name in names:
        if name.lower() not in known:
            raise UsageError(f"--engine takes {', '.join(known)}, not {name!r}{suggestion(name.lower(), known)}")
    chosen = [known[name] for name in dict.fromkeys(map(str.lower, names))]
    for engine in chosen:
        if not engine.is_installed:
            raise UnsupportedSystemError(
                f"{engine.title} is not installed beside shmemdoctor: `pip install {engine.name}`, "
                "or install shmemdoctor in the engine's environment"
            )
    chosen = chosen or [engine for engine in ENGINES if engine.is_installed]
    if not chosen:
        raise UnsupportedSystemError(
            f"--model needs an engine, and this Python has none: `pip install` one of {', '.join(known)}, "
            "or install shmemdoctor in the engine's environment"
        )
    if flags and chosen[1:]:
        options = " or ".join(f"--engine {engine.name}" for engine in chosen)
        raise UsageError(f"each engine has flags of its own, so say which one {flags[0]} is for: {options}")
    return chosen


def value_in(flags: Sequence[str], names: str) -> str | None:
    """Returns the last value of the flag whose spellings match `names`. vLLM takes `_` for `-`."""
    values: list[str | None] = [None]
    for word, following in zip(flags, [*flags[1:], ""], strict=False):
        name, has_value, value = word.partition("=")
        if re.fullmatch(names, name.replace("_", "-")):
            values.append(value if has_value else following)
    return values[-1]


def pipeline_stages(flags: Sequence[str]) -> int:
    return _size(flags, _PIPELINE)


def gpus_for(flags: Sequence[str]) -> int:
    # With this flag, SGLang's data-parallel ranks are the tensor-parallel ones.
    replicas = 1 if "--enable-dp-attention" in flags else _size(flags, _DATA)
    return math.prod((_size(flags, _TENSOR), pipeline_stages(flags), replicas))


def gpus_for_one_copy(flags: Sequence[str]) -> int:
    """Returns how many GPUs share the weights. Each data-parallel replica has them all, unless experts are spread."""
    spreads_experts = value_in(flags, "--enable-expert-parallel|-ep") is not None
    return gpus_for(flags) if spreads_experts else _size(flags, _TENSOR) * pipeline_stages(flags)


def _size(flags: Sequence[str], names: str) -> int:
    value = value_in(flags, names)
    if value is not None and not re.fullmatch(r"[1-9]\d{0,3}", value, re.ASCII):
        raise UsageError(f"{names.rpartition('|')[2]} takes a number of GPUs, not {value!r}")
    return int(value or 1)

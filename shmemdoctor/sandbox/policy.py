"""Describes what a sandbox lets through, whom it tells, and how it says no."""

import errno
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from shmemdoctor.model import Notice
from shmemdoctor.protocol import Allowances, Channel, Noticed

ALLOW_NETWORK = "leave that out of the check, or pass --allow-network"
# These switch off the libraries that report to a service. Anything else that they try, the sandbox refuses.
_SWITCHES = {
    "Weights & Biases": {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"},
    # With no address, MLflow writes to the working folder, which is in the layer.
    "MLflow": {
        "MLFLOW_TRACKING_URI": "",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    },
    "Comet": {"COMET_AUTO_LOG_DISABLE": "1", "COMET_START_ONLINE": "0", "COMET_ERROR_TRACKING_ENABLE": "false"},
    "ClearML": {"CLEARML_OFFLINE_MODE": "1"},
    "Neptune": {"NEPTUNE_MODE": "offline"},
    "SwanLab": {"SWANLAB_MODE": "disabled"},
    "LangSmith": {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"},
    "OpenTelemetry": {"OTEL_SDK_DISABLED": "true"},
    "Sentry": {"SENTRY_DSN": ""},
    # Xet downloads with its own protocol, and plain HTTPS serves the same files.
    "Hugging Face": {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"},
    "Gradio": {"GRADIO_ANALYTICS_ENABLED": "False"},
    "Ray": {"RAY_USAGE_STATS_ENABLED": "0"},
    "vLLM": {"VLLM_NO_USAGE_STATS": "1"},
    "Others": {"DO_NOT_TRACK": "1"},
}


@dataclass(frozen=True)
class SandboxPolicy:
    scratch: str
    """This folder is the tool's own. It holds the layer, and is left out when the program lists its parent."""
    allowances: Allowances
    caches: tuple[str, ...] = ()
    """The tool keeps its results in these folders."""
    libraries: tuple[str, ...] = ()
    """Python may read these folders without asking the tracer, for as long as they are unchanged."""
    command: tuple[str, ...] = ()
    """These words start the program. They may say where models are kept."""
    substitutes: Mapping[str, str | None] = field(default_factory=dict)
    """At each of these paths the program finds another file, or none."""


class Witness:
    """Passes on what happens in a sandbox. A subclass knows more of the program."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel

    def gap(self, code: str, message: str, advice: str) -> None:
        self.channel.send(Noticed(Notice(code, message, advice=advice)))

    def has_made_up_values(self) -> bool:
        return False

    def note_change(self) -> None:
        """The program is about to change one more path in the layer."""

    def note_use(self, pid: int, path: str) -> None:
        """A process is about to open or start a file, which may not be there."""

    def note_service(self, port: int) -> None:
        """The program connects to a port of this machine that is not its own."""

    def holds_back(self, pids: list[int]) -> bool:
        """Tells whether the program's signal to end these processes must wait. It is asked until it says no."""
        return False


class RefusedCallError(PermissionError):
    """The sandbox refuses a system call. The program gets an error, and the report gets a gap."""

    def __init__(self, code: str, message: str, advice: str, number: int = errno.EACCES) -> None:
        super().__init__(number, message)
        self.gap = code, message, advice


def refused_write(path: str, why: str) -> RefusedCallError:
    message = f"a change to {path} was refused, since {why}"
    return RefusedCallError("refused-write", message, "--allow-write lets it through")


def refused_network(what: str) -> RefusedCallError:
    return RefusedCallError("refused-network", f"{what} was refused", ALLOW_NETWORK)


def os_error(number: int) -> OSError:
    """Returns the error that the kernel would have given."""
    return OSError(number, os.strerror(number))


def switches_for(allowances: Allowances) -> dict[str, str]:
    switched_off = {name: value for switches in _SWITCHES.values() for name, value in switches.items()}
    return {} if allowances.network else switched_off

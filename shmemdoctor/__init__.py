"""Find, explain and fix GPU shared-memory failures, for any GPU, with or without owning it."""

import importlib
from typing import TYPE_CHECKING, Any

from shmemdoctor._version import __version__

if TYPE_CHECKING:
    from shmemdoctor.api import check, reproduce, scan
    from shmemdoctor.errors import ShmemdoctorError
    from shmemdoctor.model import Config, Device, Fix, Launch, Report, Run
    from shmemdoctor.runner.progress import Progress

__all__ = [
    "Config",
    "Device",
    "Fix",
    "Launch",
    "Progress",
    "Report",
    "Run",
    "ShmemdoctorError",
    "__version__",
    "check",
    "reproduce",
    "scan",
]

_HOMES = {
    **dict.fromkeys(("check", "reproduce", "scan"), "api"),
    **dict.fromkeys(("Config", "Device", "Fix", "Launch", "Report", "Run"), "model"),
    "Progress": "runner.progress",
    "ShmemdoctorError": "errors",
}


def __getattr__(name: str) -> Any:
    """Loaded on first use, so that the command line starts at once."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

"""Find, explain and fix GPU shared-memory failures, for any GPU, with or without owning it.

PYTEST_DONT_REWRITE: a probe imports this package before pytest, which would warn of that.
"""

from shmemdoctor._version import __version__

TYPE_CHECKING = False  # with SHMEMDOCTOR_HEAL every Python loads this file, and `typing` would slow its start
if TYPE_CHECKING:
    from typing import Any

    from shmemdoctor.api import check, inspect, reproduce, scan
    from shmemdoctor.checking.progress import Progress
    from shmemdoctor.errors import ShmemdoctorError
    from shmemdoctor.explaining import explain
    from shmemdoctor.model import Config, Device, Fix, Launch, Notice, Report, Run
    from shmemdoctor.model.finding import Explanation
    from shmemdoctor.running.attach import apply_fixes, heal
    from shmemdoctor.store.baseline import write_baseline
    from shmemdoctor.store.fixes import write_fixes

__all__ = [
    "Config",
    "Device",
    "Explanation",
    "Fix",
    "Launch",
    "Notice",
    "Progress",
    "Report",
    "Run",
    "ShmemdoctorError",
    "__version__",
    "apply_fixes",
    "check",
    "explain",
    "heal",
    "inspect",
    "reproduce",
    "scan",
    "write_baseline",
    "write_fixes",
]

_HOMES = {
    **dict.fromkeys(("check", "inspect", "reproduce", "scan"), "api"),
    **dict.fromkeys(("apply_fixes", "heal"), "running.attach"),
    **dict.fromkeys(("Config", "Device", "Fix", "Launch", "Notice", "Report", "Run"), "model"),
    "explain": "explaining",
    "write_baseline": "store.baseline",
    "write_fixes": "store.fixes",
    "Explanation": "model.finding",
    "Progress": "checking.progress",
    "ShmemdoctorError": "errors",
}


def __getattr__(name: str) -> "Any":
    """A name is loaded on first use, so that the command line starts at once."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from shmemdoctor.errors import needing_packages

    with needing_packages(f"{__name__}.{name}"):
        return getattr(__import__(f"{__name__}.{_HOMES[name]}", fromlist=[name]), name)

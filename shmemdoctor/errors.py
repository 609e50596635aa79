"""Holds the exceptions that a user may meet. The command line prints each as one line and exits 2."""

import contextlib
import difflib
import re
import sys
from collections.abc import Iterable, Iterator


class ShmemdoctorError(Exception):
    """Something stops the tool from answering."""


class UsageError(ShmemdoctorError):
    """An argument or an input file is wrong."""


class UnknownDeviceError(UsageError):
    """A device name matches no GPU, or more than one."""


class UnknownCaseError(UsageError):
    """No case has this name."""


class ManifestError(UsageError):
    """A case's manifest cannot be used."""


class InstallError(ShmemdoctorError):
    """A Triton or a library that was asked for cannot be installed."""


class UnsupportedSystemError(ShmemdoctorError):
    """This system, or its torch and Triton, cannot measure kernels."""


def require_linux(what: str = "measuring") -> None:
    if sys.platform != "linux":
        raise UnsupportedSystemError(f"{what} needs Linux, though healing does not; on Windows, use WSL")


def lack_of_packages(what: str, error: ModuleNotFoundError) -> str:
    """Names the dependencies that are not installed. Any other missing module is a fault, whose error is raised."""
    import importlib.metadata

    try:
        required = importlib.metadata.requires("shmemdoctor") or ()
    except importlib.metadata.PackageNotFoundError:  # a copy of the folder
        required = [(error.name or "").partition(".")[0]]
    names = [re.split(r"[^\w.-]", line)[0] for line in required if ";" not in line]
    names += ["tomli"] if sys.version_info < (3, 11) else []
    missing = [name for name in names if not any(importlib.metadata.distributions(name=name))]
    if not missing:
        raise error
    step = f"`pip install {' '.join(missing)}` adds them"
    return f"{what} needs packages that this Python lacks: {step}. SHMEMDOCTOR_HEAL=1 heals without them"


@contextlib.contextmanager
def needing_packages(what: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnsupportedSystemError(lack_of_packages(what, error)) from None


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[\d;]*m", "", text)

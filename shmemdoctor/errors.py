"""Holds the exceptions that a user may meet. The command line prints each as one line and exits 2."""

import difflib
import re
from collections.abc import Iterable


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


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[\d;]*m", "", text)

"""Implements `explain`, apart from the rest of the API so that it loads nothing that measuring needs."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO

from shmemdoctor.errors import UsageError
from shmemdoctor.explaining.findings import explain_stream
from shmemdoctor.known_cases.registry import load_cases
from shmemdoctor.model.finding import Explanation


def explain(log: str | Path | IO[bytes], *, cases: Sequence[str | Path] = ()) -> Explanation:
    """Returns what the errors in a log mean. `log` is a path, or a file that is open for bytes."""
    known = load_cases(cases)
    if not isinstance(log, (str, Path)):
        return explain_stream(log, "the input", known)
    try:
        file = open(log, "rb")  # noqa: SIM115
    except IsADirectoryError:
        raise UsageError(f"{log} is a folder, not a log") from None
    except OSError as error:
        raise UsageError(f"cannot read {log}: {error.strerror}") from None
    with file:
        return explain_stream(file, str(log), known)

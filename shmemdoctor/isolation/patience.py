"""Paces a loop that polls. Each waking costs time that a compiler could use, so a long wait is checked less often."""

import time

_SHORTEST, _LONGEST, _SHARE = 0.005, 0.05, 0.05


def pause_after(started: float) -> float:
    """Returns the seconds to sleep, in a wait that began at this `time.monotonic()`."""
    return min(_LONGEST, max(_SHORTEST, (time.monotonic() - started) * _SHARE))

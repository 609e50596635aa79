"""An autotune key can leave out what changes the footprint, so that a cached winner overflows on a later launch."""

from collections.abc import Sequence
from dataclasses import dataclass

from shmemdoctor.model import Config, Launch, Notice


@dataclass(frozen=True)
class StaleWinners:
    notice: Notice
    certain: bool
    """Says whether it happens whichever config wins."""


def stale_winners(
    earlier: Launch, later: Launch, inherited: Sequence[Config], key: Sequence[str]
) -> StaleWinners | None:
    """Checks two launches that share one key. `inherited` are the earlier one's configs, as measured at the later."""
    if earlier.verdict != "fits" or later.verdict != "fits":
        return None
    winners = [config.setting for config in earlier.configs if config.fits]
    stale = [config for config in (*later.configs, *inherited) if config.fits is False and config.setting in winners]
    if not stale:
        return None
    differing = [name for name, value in later.constants.items() if earlier.constants.get(name) != value]
    needs = f" (up to {most} B against {later.available})" if (most := max(c.shared or 0 for c in stale)) else ""
    message = (
        f"{later.kernel} reuses the autotune winner of {earlier.site}, since the key [{', '.join(key)}] is the same, "
        f"and {len(stale)} of the {len(winners)} configs that can win there do not fit here{needs}"
    )
    advice = f"add {', '.join(differing) or 'what differs between the two launches'} to the autotune key"
    return StaleWinners(Notice("autotune-key", message, later.site, advice), certain=len(stale) >= len(winners))

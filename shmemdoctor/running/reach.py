"""Tells the user, before `run` starts a command, that healing will not reach its job, and what will."""

import shlex
from collections.abc import Sequence

from shmemdoctor.healing import telling
from shmemdoctor.running.barriers import barrier_in
from shmemdoctor.store.redaction import MASK, Redaction
from shmemdoctor.system.command_lines import line_of
from shmemdoctor.system.startup.sitecustomize import ALWAYS


def tell_if_out_of_reach(words: list[str], always: Sequence[str], other_flags: Sequence[str]) -> None:
    barrier = barrier_in(words)
    if barrier is None:
        return
    step = ""
    if always:
        step += f"For --always, set {ALWAYS}={shlex.quote(','.join(always))} there too. "
    if other_flags:
        step += f"For {' and '.join(other_flags)}, put `shmemdoctor run` right before the job's own command. "
    step += "With shmemdoctor installed for the job's Python, "
    if isinstance(barrier.way, str):
        step += barrier.way
    else:
        shown = Redaction(hides_variables=False).words(barrier.way)  # standard error often ends up in a shared log
        step += "use" if list(shown) == barrier.way else f"put your secrets for {MASK} and use"
        step += f": {line_of(shown)}"
    (reason,) = Redaction(hides_variables=False).words([barrier.reason])
    telling.warn(telling.Message.OUT_OF_REACH.text(target=barrier.target, reason=reason, step=step))

"""Puts a finding's heal into passages, which come before its edits."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from shmemdoctor.files.fixes import healed_as
from shmemdoctor.report import advice, words
from shmemdoctor.report.content.findings import Finding, Variant

MOST_SHOWN = 3


class Passage(NamedTuple):
    kind: Literal["answer", "plain", "warning", "code", "table"]
    """Code is never wrapped. A table stands for the finding's own, and may have a sentence that can replace it."""
    text: str = ""
    label: str = ""
    """This word starts a new part of the prescription."""


def heal_passages(finding: Finding, *, with_command: bool) -> Iterator[Passage]:
    healed = [one for one in finding.deciding if one.launch.heal and one.launch.verdict != "fits"]
    if not healed:
        return
    yield from command_for([finding]) if with_command else [Passage("answer", "`shmemdoctor run` heals it.")]
    groups = words.grouped(healed, _heal_text)
    is_alike = len(groups) == 1 and len(healed) == len(finding.deciding)
    for group in groups[:MOST_SHOWN]:
        where = "" if is_alike else f"{some([finding.caption(one) for one in group])}: "
        yield Passage("plain", where + _heal_text(group[0]))
    if groups[MOST_SHOWN:]:
        yield Passage("plain", "--verbose shows the other heals.")
    yield Passage("plain", "Its launch, tiles and warps stay as they are.")


def unhealed_passages(finding: Finding) -> Iterator[Passage]:
    unhealed = [one for one in finding.deciding if one.launch.unhealed]
    for group in words.grouped(unhealed, lambda one: one.launch.unhealed)[:MOST_SHOWN]:
        where = "" if len(group) == len(finding.deciding) else f" on {some([one.names for one in group])}"
        yield Passage("plain", f"`shmemdoctor run` cannot heal it{where}, because {group[0].launch.unhealed}.")


def command_for(findings: Sequence[Finding]) -> list[Passage]:
    """Returns the line that starts the program with these findings healed."""
    caught = [finding.launch for finding in findings if _is_caught(finding)]
    always = list(dict.fromkeys(map(healed_as, caught)))
    run = findings[0].runs[0]
    if (run.program or "").endswith(".ipynb"):
        arguments = f"always={always}" if always else ""
        return [Passage("code", f"import shmemdoctor; shmemdoctor.heal({arguments})  # in the first cell")]
    flags = "".join(f"--always {shlex.quote(name)} " for name in always)
    return [Passage("code", f"shmemdoctor run {flags}-- {words.command_text(run)}")]


def some(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - MOST_SHOWN
    return "; ".join(distinct[:MOST_SHOWN]) + (f"; and {more} more" if more > 0 else "")


def _is_caught(finding: Finding) -> bool:
    """Of a program's own tries, `run` heals the last by itself if it knows that to be the last."""
    heals = [one.launch.heal for one in finding.variants if one.launch.heal]
    return bool(heals) and all(heal.is_caught for heal in heals)


def _heal_text(variant: Variant) -> str:
    """GPUs that share a heal differ in its space, so that is told only for one."""
    return advice.heal_text(variant.launch, with_space=len(variant.runs) == 1)

"""Finds the remedies of a launch that fails. `REMEDIES` lists them in the order in which they are sought.

A new remedy is one function, which publishes what it finds, and one row there.
"""

from collections.abc import Callable
from typing import NamedTuple

from shmemdoctor.examination import edits, heals
from shmemdoctor.examination.examination import Examination, key_of
from shmemdoctor.examination.survey import fix_to_patch, survey_of
from shmemdoctor.languages import abilities_for
from shmemdoctor.system.slots import Purpose


def _add_survey(exam: Examination) -> None:
    fix = fix_to_patch(exam.launch, exam.context.options.prefer)
    if fix and abilities_for(exam.launch).patches_edits:
        exam.publish(survey=survey_of(exam, fix, exam.candidates[key_of(fix)]))


def _has_no_edit(exam: Examination) -> bool:
    return exam.launch.closest is None


def _has_no_candidate(exam: Examination) -> bool:
    return _has_no_edit(exam) and exam.launch.unproven_fix is None


class RemedyStep(NamedTuple):
    name: str
    add: Callable[[Examination], None]
    is_wanted: Callable[[Examination], bool] = lambda _: True
    purpose: Purpose = "search"


HEAL = RemedyStep("a heal", heals.add_heal, lambda exam: exam.context.options.finds_heal, "heal")
REMEDIES = (
    HEAL,
    RemedyStep("edits", edits.add_edits),
    RemedyStep("an edit that the host follows", edits.add_led_edit, _has_no_edit),
    RemedyStep("an unproven edit", edits.add_unproven_fix, _has_no_candidate),
    RemedyStep("a change by its author", edits.add_author_fix, _has_no_edit),
    RemedyStep("what decides its need", _add_survey, lambda exam: exam.context.options.write_patch is not None),
)

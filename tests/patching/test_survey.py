"""A survey varies what a host would vary, and keeps a doubt to the constexprs with which it was tested."""

from types import SimpleNamespace as Space

import pytest

from shmemdoctor.examination.survey import survey_of
from shmemdoctor.languages.triton.variants import _of_equal_widths
from shmemdoctor.model import Fix, Variation


@pytest.mark.parametrize(("basis", "safe"), [("code", "n x WINDOW HEAD CAUSAL"), ("doubted", "n x")])
def test_a_doubt_is_not_carried_to_other_constexprs(basis, safe):
    kinds = {"n": "length", "x": "dtype", "WINDOW": "length", "HEAD": "width", "CAUSAL": "flag"}
    variants = Space(variations=[Variation(kind, {name: 1}) for name, kind in kinds.items()], arguments={}, tensors=())
    vars(variants).update(compilation=lambda *_: None, doubts=lambda *_: set(), is_tested="WINDOW".__eq__)
    measurer = Space(pool=Space(seconds_spent=0), measure=lambda *_: [])
    exam = Space(captured=Space(variants=lambda _: variants), measurer=measurer, launch=Space(verdict="broken"))
    survey = survey_of(exam, Fix({}, 1, "compiled", basis=basis), Space(base=0, changes={"TILE": 16}))
    assert [name for one in survey.variations if one.is_safe for name in one.values] == safe.split()


def test_widths_of_one_size_are_also_varied_together():
    arguments = {"K": 128, "V": 128, "ROPE": 64}
    alone = [Variation("width", {name: size}) for name in arguments for size in (16, 32)]
    assert [one.values for one in _of_equal_widths(alone, arguments)] == [{"K": 16, "V": 16}, {"K": 32, "V": 32}]

"""Chooses the edit for a patch, and asks the compiler how it fares at other lengths, sizes, flags and dtypes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from shmemdoctor.analysis.search import Evaluator
from shmemdoctor.analysis.space import Candidate
from shmemdoctor.analysis.verdicts import fits
from shmemdoctor.examination.examination import Examination
from shmemdoctor.languages.interface import Variants
from shmemdoctor.model import Choice, Device, Fix, Footprint, Launch, Setting, Survey, Variation
from shmemdoctor.model.patch import OTHER

# Each further knob is more to review, so a patch asks more of the fastest edit than a report does.
_WORTH_A_PATCH = {"estimated": 1.5, "timed": 1.1}
_SECONDS = 120  # of compiling, after which the other variations stay unmeasured
_BATCH = 16


def fix_to_patch(launch: Launch, prefer: Choice | None) -> Fix | None:
    speed = launch.fastest.speed if launch.fastest else None
    is_faster = speed is not None and speed.gain >= _WORTH_A_PATCH[speed.method]
    fixes = (launch.fix if prefer or is_faster else None, launch.closest, launch.fastest, launch.smallest)
    return next((fix for fix in fixes if fix and fix.holds_at_any_size), None)


def survey_of(exam: Examination, fix: Fix, candidate: Candidate) -> Survey | None:
    variants = exam.captured.variants(candidate.base)
    if variants is None:
        return None
    surveyor, changes = _Surveyor(exam, variants), dict(candidate.changes)
    if fix.is_led:
        changes = {name: int(fix.setting[name] or 0) for name in fix.changed_from}
    else:
        # A constexpr that the kernel branches on may choose other code, which is not this launch at another length.
        lengths = (one for one in variants.variations if one.kind == "length")
        tried = surveyor.edited([one for one in lengths if not any(map(variants.is_tested, one.values))], changes)
        if missed := [one.values for one in tried if one.fits is False]:
            fix, changes = surveyor.also_fitting(missed, candidate.base) or (fix, changes)
    variations = surveyor.edited(variants.variations, changes)
    variations = surveyor.as_written([surveyor.retyped(one, changes) for one in variations])
    known = variants.doubts({}, changes) or set()

    def is_safe(variation: Variation) -> bool:
        # A doubt was tested with these constexprs, and the same line may do harm with others.
        is_other_code = variation.kind not in ("length", "dtype") or any(map(variants.is_tested, variation.values))
        if fix.basis == "doubted" and is_other_code:
            return False
        doubts = variants.doubts(variation.values, changes)
        return doubts is not None and doubts <= known

    if not fix.has_only_fewer_stages:
        variations = [replace(one, is_safe=is_safe(one)) for one in variations]
    varied = {name for one in variations for name in one.values}
    arguments = {name: value for name, value in variants.arguments.items() if name in varied}
    return Survey(fix, {**arguments, **fix.changed_from}, variants.tensors, tuple(variations))


class _Surveyor:
    def __init__(self, exam: Examination, variants: Variants) -> None:
        self._exam, self._variants = exam, variants
        self._allowance = exam.measurer.pool.seconds_spent + _SECONDS

    def measure(self, launches: Sequence[Setting], changes: dict[str, int]) -> list[Footprint]:
        """One that the kernel or its heuristics refuse has a problem, or no figure."""
        measurer, footprints = self._exam.measurer, []
        for start in range(0, len(launches), _BATCH):
            batch = launches[start : start + _BATCH]
            is_late = measurer.pool.seconds_spent > self._allowance
            is_wanted = (not is_late and OTHER not in values.values() for values in batch)
            pairs = zip(batch, is_wanted, strict=True)
            kernels = [self._variants.compilation(values, changes) if wanted else None for values, wanted in pairs]
            found = iter(measurer.measure([kernel for kernel in kernels if kernel], "allocation"))
            footprints += [next(found) if kernel else Footprint() for kernel in kernels]
        return footprints

    def fits(self, footprint: Footprint) -> bool | None:
        return None if footprint.shared is None else fits(footprint, self._exam.context.device)

    def edited(self, variations: Sequence[Variation], changes: dict[str, int]) -> list[Variation]:
        footprints = self.measure([one.values for one in variations], changes)
        pairs = zip(variations, footprints, strict=True)
        return [replace(one, shared=found.shared, fits=self.fits(found)) for one, found in pairs]

    def retyped(self, variation: Variation, changes: dict[str, int]) -> Variation:
        """A flag that does not compile by itself may go with other dtypes, as one that asks for tensor cores does."""
        is_one_switch = [type(value) for value in variation.values.values()] == [bool]
        for other in self._variants.variations if is_one_switch and variation.fits is None else ():
            if other.kind == "dtype":
                (found,) = self.edited([replace(variation, values={**variation.values, **other.values})], changes)
                if found.fits is not None:
                    return found
        return variation

    def as_written(self, variations: Sequence[Variation]) -> list[Variation]:
        """Adds whether each fits without the edit, where a patch's condition may depend on that."""
        launch = self._exam.launch
        if launch.verdict == "broken" or len(launch.configs) > 1:  # that would take binaries, or every config
            return list(variations)
        lengths = [one.values for one in variations if one.kind == "length" and 1 not in one.values.values()]

        def answered(one: Variation) -> Variation:
            if one.fits is None or (one.kind == "length" and one.fits):
                return one
            others = [] if one.kind == "length" else lengths[-2:]  # these vary all lengths together
            answers = (self.fits(self.measure([{**other, **one.values}], {})[0]) for other in ({}, *others))
            own = next(answers)
            return replace(one, fits_as_written=own and all(answer is not False for answer in answers))

        return list(map(answered, variations))

    def also_fitting(self, launches: Sequence[Setting], base: int) -> tuple[Fix, dict[str, int]] | None:
        """Searches again, for the closest setting that fits these launches too."""
        done = self._exam.search
        assert done is not None

        def other_need(candidate: Candidate) -> Footprint | None:
            if candidate.base != base:
                return Footprint()
            footprints = (self.measure([values], dict(candidate.changes))[0] for values in launches)
            return next((one for one in footprints if not self.fits(one)), None)

        search = self._exam.search_in(done.space.without(self._exam.vetoes))
        search.evaluator = cast(Evaluator, _Stricter(search.evaluator, other_need, done.device))
        fix = search.closest()
        return (fix, dict(search.candidate_of(fix).changes)) if fix and fix.holds_at_any_size else None


class _Stricter:
    """Makes a search pass over the candidates that fit its launch, and for which `other_need` has another's need."""

    def __init__(self, own: Evaluator, other_need: Callable[[Candidate], Footprint | None], device: Device) -> None:
        self._own, self._other_need, self._device = own, other_need, device

    def measure(self, candidates: Sequence[Candidate]) -> list[Footprint]:
        pairs = zip(candidates, self._own.measure(candidates), strict=True)
        return [(fits(own, self._device) and self._other_need(one)) or own for one, own in pairs]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

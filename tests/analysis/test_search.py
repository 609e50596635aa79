"""The search against exhaustive enumeration, on needs that are not monotone."""

import itertools
import math
import random

import pytest

from shmemdoctor.analysis.search import Search
from shmemdoctor.analysis.space import Knob, Space
from shmemdoctor.languages.triton.launch import knobs_for
from shmemdoctor.model import Device, Footprint, Problem, Safety

pytestmark = pytest.mark.quick


class FakeEvaluator:
    def __init__(
        self, space, need, spills=lambda _: 0, proof=lambda _: Safety("pure"), compiles=lambda _: True, objections=None
    ):
        self.space, self.need, self.spills, self.proof, self.compiles = space, need, spills, proof, compiles
        self.objections, self.measured, self.compiled = objections or {}, [], []
        self.products = lambda _: 0

    def measure(self, candidates):
        settings = [self.space.setting(candidate) for candidate in candidates]
        self.measured += settings
        return [Footprint(self.need(one), threads=32 * one["num_warps"], measured="allocation") for one in settings]

    def compile(self, candidates):
        return list(map(self._binary, candidates))

    def _binary(self, candidate):
        self.compiled.append(setting := self.space.setting(candidate))
        if not self.compiles(setting):
            return Footprint(problem=Problem("crash", "aborted"))
        return Footprint(self.need(setting), measured="binary", spills=self.spills(setting))

    def refusal(self, candidate, as_written=False):
        return None

    def describe(self, candidate, fix):
        return fix

    def check_safety(self, candidate):
        return (
            self.proof(self.space.setting(candidate))
            if self.space.tiles_changed(candidate)
            else Safety("schedule_only")
        )

    def objection(self, candidate):
        return next((self.objections[name] for name, _ in candidate.changes if name in self.objections), None)

    def unrolled(self, candidate):
        return self.products(self.space.setting(candidate))

    def out_of_time(self):
        return False


def config(m, n, stages, warps=4):
    return {"M": m, "N": n, "num_warps": warps, "num_stages": stages}


def search_of(bases, need, limit, autotuned=(), named=(), found=(), **behaviour):
    space = Space(bases, knobs_for(bases, autotuned=autotuned, named=named, found=found, depths=set()))
    return Search(space, FakeEvaluator(space, need, **behaviour), Device("test", "sm_89", limit))


def plain(setting):
    return (setting["M"] + setting["N"]) * setting["num_stages"]


def enumerate_ranks(bases):
    """Written from the manual, without the product's Space."""
    for base in bases:
        sizes = {k: [v for v in (16, 32, 64, 128, 256) if min(b[k] for b in bases) <= v <= base[k]] for k in "MN"}
        for values in itertools.product(sizes["M"], sizes["N"], range(1, base["num_stages"] + 1), (1, 2, 4, 8)):
            setting = config(*values)
            changed = [name for name in base if base[name] != setting[name]]
            steps = sum(
                base[k] - setting[k] if k == "num_stages" else abs(math.log2(base[k] / setting[k])) for k in changed
            )
            yield setting, (changed != ["num_stages"], len(changed), steps)


@pytest.mark.parametrize("seed", range(150))
def test_both_settings_equal_those_of_exhaustive_enumeration(seed):
    rng = random.Random(seed)
    bases = [config(rng.choice([32, 64, 128]), rng.choice([32, 64, 256]), rng.randint(1, 4)) for _ in range(3)]

    def need(setting):
        # Up to 40% more for any setting: a larger tile, or other warps, often need less.
        return int(100 * plain(setting) * random.Random(f"{seed}{setting}").uniform(1, 1.4))

    limit = int(min(map(need, bases)) * rng.uniform(0.3, 0.99))
    search = search_of(bases, need, limit, autotuned="MN")
    closest, smallest = search.closest(), search.smallest()
    everything = list(enumerate_ranks(bases))
    fitting = [(rank, -need(setting)) for setting, rank in everything if need(setting) <= limit]
    if not fitting:
        assert closest is smallest is None
        assert search.least() == min(need(setting) for setting, _ in everything)
        return
    assert (min(rank for setting, rank in everything if setting == closest.setting), -closest.shared) == min(fitting)
    assert smallest.shared == -max(negated for _, negated in fitting)
    assert closest.setting in search.evaluator.compiled
    assert smallest.setting in search.evaluator.compiled
    assert all(need(setting) <= limit for setting in search.evaluator.compiled)


def test_a_listed_tile_with_fewer_stages_beats_one_halving():
    fix = search_of([config(128, 128, 4)], plain, 800 - 250, named="MN").closest()
    assert (fix.setting, fix.listed) == (config(128, 128, 2), True)


def test_an_unlisted_combination_is_labelled():
    fix = search_of([config(128, 128, 1)], plain, 200, named="M").closest()
    assert (fix.setting, fix.listed, fix.changed_from) == (config(64, 128, 1), False, {"M": 128})


def test_an_autotuned_tile_stays_in_the_listed_range():
    search = search_of([config(128, 32, 1), config(32, 128, 1)], plain, 63, autotuned="MN")
    assert search.closest() is search.smallest() is None
    assert search.least() == 64


def test_an_autotuned_tile_never_grows():
    bases = [config(128, 32, 1), config(32, 128, 1)]
    search = search_of(bases, lambda s: 1 if s["M"] == s["N"] == 128 else 100, 50, autotuned="MN")
    assert search.closest() is search.smallest() is None


def test_a_setting_that_does_not_compile_is_never_shown():
    search = search_of([config(64, 64, 3)], plain, 300, compiles=lambda setting: setting["num_stages"] != 2)
    assert search.closest().setting == config(64, 64, 1)


def test_a_setting_that_spills_heavily_ranks_last():
    search = search_of([config(128, 64, 2)], plain, 300, named="M", spills=lambda s: 9000 if s["M"] == 128 else 0)
    assert search.closest().setting == config(64, 64, 2)


@pytest.mark.parametrize(("relieves", "wanted"), [(True, config(64, 64, 1, warps=8)), (False, config(32, 64, 1))])
def test_more_warps_come_before_smaller_tiles_where_they_relieve_a_spill(relieves, wanted):
    warps = Knob("num_warps", "warps", (4, 8), may_grow=True, relieves_spills=relieves)
    space = Space([config(128, 64, 1)], [Knob("M", "tile", (32, 64, 128)), warps])
    evaluator = FakeEvaluator(space, plain, spills=lambda s: 9000 if s["M"] > 8 * s["num_warps"] else 0)
    assert Search(space, evaluator, Device("test", "sm_89", 150)).closest().setting == wanted


def test_a_heavy_spill_is_flagged_when_nothing_else_fits():
    fix = search_of([config(128, 64, 2)], plain, 300, spills=lambda _: 9000).closest()
    assert fix.spills_heavily


@pytest.mark.parametrize(
    ("outcome", "listed_in"),
    [("unsuitable", "rejected"), ("unknown", "unproven"), ("tested", "unproven")],
)
def test_a_knob_that_nobody_declared_needs_a_proof(outcome, listed_in):
    search = search_of(
        [config(128, 128, 1)],
        plain,
        200,
        found="MN",
        proof=lambda s: Safety(outcome if s["M"] < 128 else "pure_and_tested", "why"),
    )
    closest, smallest = search.closest(), search.smallest()
    assert (closest.setting["M"], closest.evidence, smallest.setting["M"]) == (128, "interpreted", 128)
    assert [refusal.changed_from for refusal in getattr(search, listed_in)] == [{"M": 128}]


def test_an_unlisted_mix_of_autotuned_values_needs_a_proof():
    bases = [config(128, 32, 1), config(32, 128, 1)]
    search = search_of(bases, plain, 100, autotuned="MN", proof=lambda _: Safety("unknown", "why"))
    assert search.closest() is search.smallest() is None
    assert {name for refusal in search.unproven for name in refusal.changed_from} == {"M", "N"}


@pytest.mark.parametrize(
    ("outcome", "basis", "evidence"),
    [
        ("pure", "code", "compiled"),
        ("pure_and_tested", "code_and_test", "interpreted"),
        ("doubtful", "doubted", "compiled"),
        ("doubtful_and_tested", "doubted", "interpreted"),
        ("tested", "test", "interpreted"),
        ("unknown", "vouched", "compiled"),
    ],
)
def test_a_fix_of_a_named_tile_says_what_it_rests_on(outcome, basis, evidence):
    fix = search_of([config(128, 128, 1)], plain, 200, named="M", proof=lambda _: Safety(outcome, "why")).closest()
    assert (fix.basis, fix.evidence, fix.reason) == (basis, evidence, "why")


def test_a_knob_with_an_objection_is_measured_once_and_never_turned():
    objections = {"M": Safety("impure", "why", ("M",))}
    search = search_of([config(128, 128, 1)], plain, 200, named="MN", objections=objections)
    search.screen()
    assert (search.closest().setting, search.smallest().setting) == (config(128, 64, 1), config(128, 16, 1))
    assert [setting for setting in search.evaluator.measured if setting["M"] < 128] == [config(64, 128, 1)]
    assert ([refusal.changed_from for refusal in search.rejected], search.vetoed) == ([{"M": 128}], objections)


def test_a_large_space_is_not_walked_where_its_least_settings_do_not_fit():
    search = search_of([config(256, 256, 4)], lambda setting: 1000 + plain(setting) // 8, 1000, named="MN")
    assert (search.closest(), search.smallest(), search.least(), search.cut_short) == (None, None, 1004, False)
    assert len(search.evaluator.measured) < search.space.size() / 10


@pytest.mark.parametrize(
    "need",
    [
        lambda s: 1000 if (s["M"], s["num_warps"]) == (16, 1) else 1500 + plain(s),
        lambda s: 1000 if (s["M"], s["N"], s["num_stages"]) == (32, 16, 1) else 1500 + plain(s),
    ],
)
def test_a_fit_beside_the_least_setting_is_still_found(need):
    assert search_of([config(256, 256, 4)], need, 1000, named="MN").closest().shared == 1000


def test_a_binary_that_is_slow_to_compile_comes_last():
    search = search_of([config(64, 64, 1)], lambda s: 100 if s["num_warps"] == 1 else plain(s), 100, named="M")
    search.evaluator.products = lambda setting: setting["M"] << 13
    search.closest()
    assert config(64, 64, 1, warps=1) not in search.evaluator.compiled
    alone = search_of([config(64, 64, 1)], lambda s: 100 if s["num_warps"] == 1 else plain(s), 100)
    alone.evaluator.products = search.evaluator.products
    assert alone.closest().setting == config(64, 64, 1, warps=1)

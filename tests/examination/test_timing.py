"""Timing a shortlist, on the CPU: the GPU's clock and free memory are stand-ins, and the launches are functions."""

import types
from dataclasses import replace

import pytest
import torch

from shmemdoctor.analysis.ranking import with_one_answer_for_each_kind
from shmemdoctor.devices import find_device
from shmemdoctor.languages.interface import Effects
from shmemdoctor.model import Fix, Launch, Run, Speed
from shmemdoctor.probe import timing

pytestmark = pytest.mark.quick


@pytest.fixture
def gpu(monkeypatch):
    gpu = types.SimpleNamespace(now=0.0, free=1 << 40)

    class Event:
        def __init__(self, **_):
            self.synchronize = lambda: None

        def record(self):
            self.at = gpu.now

        def elapsed_time(self, end):
            return end.at - self.at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (gpu.free, 0))
    monkeypatch.setattr(timing, "can_time", lambda: True)
    monkeypatch.setattr(timing, "_CACHE_BYTES", 16)
    monkeypatch.setattr(timing, "card_name", lambda: "H100")
    return gpu


def timed(gpu, milliseconds, wrong=(), prefer=None, *, follows_addresses=False):
    """The first setting is `closest`. Each adds its input to its output, in place."""
    fixes = [Fix({"tile": number}, 1, "compiled", {"tile": 9}) for number in range(len(milliseconds))]
    launch = Launch("k", "a.py:1", "fails", closest=fixes[0], fastest=fixes[-1], shortlist=tuple(reversed(fixes)))
    source, target = torch.rand(4096) + 1, torch.tensor([0.0] * 255 + [1e30, float("nan")])
    gpu.sources = set()

    def launcher_of(fix, copy):
        number, own, out = fix.setting["tile"], copy(source), copy(target)[:255]
        gpu.sources.add(own is source)

        def launch():
            assert not out.any()
            if milliseconds[number] is None:
                raise RuntimeError("its hook failed")
            out.add_(own[:255] * (1.5 if number in wrong else 1 + number / 1000))
            gpu.now += milliseconds[number]

        return launch

    effects = Effects("k", {"source": source, "target": target, "n": 3}, {"target"}, (), follows_addresses)
    found = timing.timed(launch, effects, launcher_of, prefer)
    assert not target[:255].any()
    return found


def test_the_winner_is_kept_with_its_time_and_its_card(gpu):
    launch = timed(gpu, [3.0, 1.0, 2.0])
    assert (launch.recommended, launch.fix.setting, gpu.sources) == ("fastest", {"tile": 1}, {False})
    assert launch.fix.speed == Speed("timed", "H100", 3.0, 1.0)
    assert str(launch.fix.speed) == "1 ms, 3.0 times as fast as the least change, timed on H100"


@pytest.mark.parametrize("milliseconds", [[1.0, 0.99], [0.015, 0.005]])
def test_closest_stays_unless_another_is_clearly_faster(gpu, milliseconds):
    assert timed(gpu, milliseconds).recommended == "closest"


def test_a_preference_beats_the_times(gpu):
    assert timed(gpu, [3.0, 1.0], prefer="closest").fix.setting == {"tile": 0}


def test_a_setting_that_writes_something_else_never_wins(gpu):
    launch = timed(gpu, [3.0, 1.0, 2.0], wrong=[1])
    assert (launch.fix.setting, [one.setting for one in launch.rejected]) == ({"tile": 2}, [{"tile": 1}])


def test_a_rival_that_raises_is_dropped_and_nothing_ends_the_heal(gpu):
    assert timed(gpu, [3.0, None, 2.0]).fix.setting == {"tile": 2}
    launch = timed(gpu, [None, 1.0])
    assert (launch.fix.setting, "its hook failed" in launch.untimed) == ({"tile": 0}, True)


def test_with_little_room_only_the_outputs_are_copied_and_with_none_nothing_is_timed(gpu):
    gpu.free = 8192
    assert (timed(gpu, [3.0, 1.0]).recommended, gpu.sources) == ("fastest", {True})
    gpu.free = 1024
    assert "no room" in timed(gpu, [3.0, 1.0]).untimed


def test_a_kernel_that_follows_addresses_is_not_launched_again(gpu):
    assert "beyond its arguments" in timed(gpu, [3.0, 1.0], follows_addresses=True).untimed
    assert gpu.now == 0


def test_gpus_that_a_patch_cannot_tell_apart_get_the_largest_ones_answer():
    closest = Fix({"tile": 0}, 1, "compiled")
    launch = Launch("k", "a.py:1", "fails", closest=closest, recommended="fastest")
    runs = [
        Run(
            "a.py",
            find_device(name),
            "3.8.0",
            "fails",
            launches=(replace(launch, fastest=replace(closest, setting={"tile": tile})),),
        )
        for name, tile in (("l4", 1), ("rtx4090", 2), ("rtx3090", 3))
    ]
    assert [run.launches[0].fix.setting["tile"] for run in with_one_answer_for_each_kind(runs)] == [2, 2, 3]

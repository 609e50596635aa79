"""A kernel language in a few lines, and a program in it. `python toy.py FOLDER FORMAT...` prints its reports as JSON.

Its one kernel copies a tile of ROWS x WIDTH bytes for each stage of its pipeline. Nothing here is named as in Triton.
"""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

sys.modules.update(dict.fromkeys(["triton", "torch", "numpy"]))  # importing any of these now fails

from shmemdoctor.analysis.space import Candidate, Knob, Space
from shmemdoctor.checking.assembly import Assembly
from shmemdoctor.devices import find_device
from shmemdoctor.examination.context import Context
from shmemdoctor.languages.interface import CapturedLaunch, Compilation, Language
from shmemdoctor.model import Buffer, Config, Footprint, Launch, Problem, Report, Safety
from shmemdoctor.program.recorder import BackgroundExaminers, Recorder
from shmemdoctor.program.rounds import Round
from shmemdoctor.protocol import Channel, Finished, Inbox, Plan, Program, Task
from shmemdoctor.report import View, render
from shmemdoctor.source.sites import Sites
from shmemdoctor.system import processes
from shmemdoctor.system.monkeypatches import Monkeypatches


class TileTooLargeError(Exception):
    pass


@dataclass
class ToyCompilation(Compilation):
    setting: dict

    @property
    def key(self):
        return json.dumps(self.setting).encode().hex()

    def measure(self, goal, scratch):
        rows, width, depth, groups = self.setting.values()
        buffer = Buffer(0, rows * width * depth, "pipelined_load", f"{__file__}:1", (rows, width), "i8", depth)
        depth = "binary" if goal == "binary" else "allocation"
        return Footprint(buffer.size, threads=32 * groups, measured=depth, buffers=(buffer,) if goal == "map" else ())


class BareLaunch(CapturedLaunch):
    """It has only what a language must have."""

    language, compiler, overflow_name = "toy", "Toy 1.0", "TileTooLargeError"
    schedule: ClassVar = {"depth": "stages", "groups": "warps"}

    def __init__(self, name, setting, options):
        self.name, self.configs, self._options = name, [ToyCompilation(setting)], options

    def outline(self):
        return Launch(
            self.name,
            f"program.py:{len(self.name)}",
            "incomplete",
            configs=(Config(self.configs[0].setting),),
            language=self.language,
        )

    def space(self, usable, *, below_listed=False):
        tiles = [Knob(name, "tile", (128, 256, 512), declared=False) for name in ("ROWS", "WIDTH")]
        schedule = [Knob("depth", "stages", (1, 2, 3, 4)), Knob("groups", "warps", (1, 2, 4), may_grow=True)]
        return Space([self.configs[0].setting], [*tiles, *schedule], usable)

    def compilation(self, candidate):
        setting = {**self.configs[0].setting, **dict(candidate.changes)}
        return Problem("error", "one group is too few") if setting["groups"] == 1 else ToyCompilation(setting)

    def overflow_error(self, excess):
        return TileTooLargeError(excess.required)

    def effects(self):
        return None


class DoubtedLaunch(BareLaunch):
    """Its tiles look pure, which only a test could confirm."""

    def structure(self, candidate):
        facts = super().structure(candidate)
        return Safety("doubtful", "they look like tiles", facts.knobs) if facts.knobs else facts


class InterpretedLaunch(DoubtedLaunch):
    def compare(self, candidate, cache):
        is_cut = "WIDTH" in dict(candidate.changes)
        return Safety("unsuitable", "cuts the row short") if is_cut else Safety("tested")


def launch(kind, name, rows, depth):
    raise RuntimeError("there is no GPU")


class Toy(Language):
    name, version = "Toy", "1.0"

    def capture(self, patches, options, sink):
        def launched(kind, name, rows, depth):
            sink.launched(kind(name, {"ROWS": rows, "WIDTH": 512, "depth": depth, "groups": 4}, options))

        patches.set(sys.modules[__name__], "launch", launched)


class NoGpu(BackgroundExaminers):
    def execute(self, index, launch):
        pass

    def choose(self, index, *, is_choice):
        return Candidate(0)


def program():
    launch(BareLaunch, "small", 128, 1)
    launch(BareLaunch, "deep", 128, 4)
    launch(BareLaunch, "unread", 256, 1)
    launch(DoubtedLaunch, "untested", 256, 2)
    launch(InterpretedLaunch, "tested", 512, 1)
    try:
        launch(BareLaunch, "cautious", 128, 3)
    except TileTooLargeError as error:
        print(f"caught {error}", file=sys.stderr)


def main(folder, *formats):
    task = Task("toy", Program("script", __file__), find_device("rtx4090"))
    channel, round_ = Channel(folder, 0), Round(folder, {}, is_last=True)
    sites = Sites(str(Path(__file__).parent))
    context = Context(Plan((task,), folder, folder, 2), task, channel, sites, {"toy": Toy()})
    context.scope.pid = os.getpid()
    processes.adopt_orphans()
    with Monkeypatches() as patches:
        Recorder(context, round_, NoGpu(context, round_)).install(patches)
        program()
    for pid in round_.spared():
        if os.path.exists(f"/proc/{pid}"):
            os.waitpid(pid, 0)
    assembly = Assembly(task, context.options)
    for event in (*(event for _, event in Inbox(channel).receive()), Finished()):
        assembly.take(event)
    report = Report((assembly.run(None, ""),))
    print(json.dumps({name: render(report, name, View()) for name in formats}))


if __name__ == "__main__":
    main(*sys.argv[1:])

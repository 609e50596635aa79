"""What `check` is compared with: baselines.py capture|stock SCRIPT [ARGS]...

`capture` runs the whole tool without measuring anything. `stock` captures in this process, and gives every config to
the unchanged `triton.compile`, one after another, as the autotuner does.
"""

import os
import sys
import tempfile

from shmemdoctor.devices import find_device
from shmemdoctor.options import Options
from shmemdoctor.protocol import Channel, Plan, Program, Task


def capture(task: Task) -> None:
    from shmemdoctor.checking.progress import Progress
    from shmemdoctor.checking.session import run_tasks

    (run,) = run_tasks([task], Options(only_captures=True), Progress())
    assert run.launches and not run.gaps, run.gaps


def stock(task: Task, folder: str) -> None:
    os.environ["TRITON_CACHE_DIR"] = folder
    from shmemdoctor.examination.context import Context
    from shmemdoctor.languages import load_all
    from shmemdoctor.program.recorder import Recorder
    from shmemdoctor.program.rounds import Round
    from shmemdoctor.program.script import Deaths, run_program
    from shmemdoctor.source.sites import Sites
    from shmemdoctor.system.monkeypatches import Monkeypatches
    from shmemdoctor.system.processes import with_room_for_frames
    from shmemdoctor.virtual_gpu import VirtualGpu
    from shmemdoctor.virtual_gpu.reads import Reads

    compiled = []

    class Compiling(VirtualGpu):
        def examine(self, index, launch):
            compiled.extend(config.request.compile().metadata.shared for config in launch.configs)

    plan = Plan((task,), folder, folder, 1, Options(only_captures=True, timeout=3600))
    context = Context(plan, task, Channel(folder, 0), Sites("/"), load_all())
    context.scope.pid = os.getpid()
    round_ = Round(folder, {}, is_last=True)
    with Monkeypatches() as patches:
        (gpu := Compiling(context, round_, Reads(context, round_))).install(patches)
        Recorder(context, round_, gpu).install(patches)
        with_room_for_frames(
            lambda: run_program(context, round_, Deaths(context, round_))
        )  # as the tool has, to be fair
    print(len(compiled))


if __name__ == "__main__":
    mode, script, *arguments = sys.argv[1:]
    task = Task(script, Program("script", os.path.abspath(script), tuple(arguments)), find_device("h100"))
    if mode == "capture":
        capture(task)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            stock(task, scratch)

"""The probe starts here. It imports torch and the languages once, then forks a supervisor for each run."""

import functools
import gc
import os
import select
import signal
import sys

from shmemdoctor.languages import load_all
from shmemdoctor.protocol import Channel, Plan, Ready, Unusable
from shmemdoctor.sandbox.scratch import remove_scratch
from shmemdoctor.system import processes

_NO_TRITON = "Triton is not installed, since this build of torch brings none: run `pip install triton`"


def main() -> None:
    plan = Plan.read(sys.argv[1])
    # The command holds the other end of standard input: when it goes, however it goes, so does everything here.
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    processes.adopt_orphans()
    try:
        processes.with_room_for_frames(functools.partial(_serve, plan, lifeline))
    finally:
        processes.kill_descendants()
        if select.select([lifeline], [], [], 0)[0]:
            remove_scratch(plan.folder)
    os._exit(0)  # tearing torch down takes a second and serves nothing


def _serve(plan: Plan, lifeline: int) -> None:
    gc.disable()
    try:
        from shmemdoctor.probe.scheduling import preload, run_plan

        languages = load_all()
    except Exception as error:
        reason = f"torch and Triton cannot be loaded: {type(error).__name__}: {error}"
        Channel(plan.folder).send(Unusable(_NO_TRITON if getattr(error, "name", None) == "triton" else reason))
        return
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    for language in languages.values():
        language.prepare(plan.folder)
    preload(plan, languages)
    gc.freeze()  # the collector would otherwise copy every page in every fork
    gc.enable()
    Channel(plan.folder).send(Ready(languages["triton"].version))
    # Until here there were no children, and the signal could simply end the process.
    stopping: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stopping.append(number))
    run_plan(plan, languages, lambda seconds: select.select([lifeline], [], [], seconds)[0] or stopping)

"""Runs tasks in one probe process."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from shmemdoctor import protocol
from shmemdoctor.errors import ShmemdoctorError, UnsupportedSystemError
from shmemdoctor.files.footprint_cache import cache_folder
from shmemdoctor.hooks.programs import python_calling
from shmemdoctor.model import Run
from shmemdoctor.model.codec import encode
from shmemdoctor.protocol import DEFAULT_TIMEOUT, Channel, Inbox, Plan, Task, Thoroughness
from shmemdoctor.runner import machine
from shmemdoctor.runner.assembly import Assembly
from shmemdoctor.runner.progress import Progress

_UNWANTED = ("TRITON_INTERPRET", "TRITON_OVERRIDE_ARCH", "TRITON_CACHE_AUTOTUNING", "PYTHONINSPECT")


@dataclass(frozen=True)
class Effort:
    thoroughness: Thoroughness = "default"
    jobs: int | None = None
    timeout: float = DEFAULT_TIMEOUT
    map_all: bool = False
    paths: tuple[str, ...] = ()
    """These folders are put first on the probe's path."""


def run_tasks(tasks: Sequence[Task], effort: Effort, progress: Progress) -> list[Run]:
    machine.require_linux()
    progress.planned(len(tasks))
    assemblies = [Assembly(task, effort.thoroughness) for task in tasks]
    triton = None
    with tempfile.TemporaryDirectory(prefix="shmemdoctor-", ignore_cleanup_errors=True) as folder:
        cache, jobs = str(cache_folder()), machine.usable_jobs(effort.jobs)
        plan = Plan(tuple(tasks), folder, cache, jobs, effort.timeout, effort.thoroughness, effort.map_all)
        inbox, log = Inbox(Channel(folder)), Path(folder, "log")
        with _probe(plan, log, effort.paths) as probe:
            for _ in _until_it_ends(probe):
                for index, event in inbox.receive():
                    if isinstance(event, protocol.Unusable):
                        raise UnsupportedSystemError(event.reason)
                    if isinstance(event, protocol.Ready):
                        triton = event.triton
                    else:
                        assemblies[index].take(event)
                        _tell(progress, tasks[index], event, assemblies[index])
        last_words = " ".join(log.read_text(errors="replace").strip().splitlines()[-1:])
    if triton is None:
        raise ShmemdoctorError(
            f"the process that loads torch and Triton ended at once: {last_words or probe.returncode}"
        )
    return [assembly.run(triton, last_words) for assembly in assemblies]


def _tell(progress: Progress, task: Task, event: object, assembly: Assembly) -> None:
    name = f"{task.subject} on {task.device.name}"
    if isinstance(event, protocol.Printed):
        progress.printed(name, event.text)
    elif isinstance(event, protocol.Restarted):
        progress.note(f"{name} starts again: {event.reason}")
    elif isinstance(event, protocol.ItemEnded):
        done, total = assembly.tests_done
        progress.working(f"{task.device.name}: {done} of {total} tests")
    elif isinstance(event, protocol.Found) and task.program.kind != "suite":
        progress.working(f"{task.device.name}: {event.launch.kernel}")
    elif isinstance(event, protocol.Finished):
        progress.finished()


def _until_it_ends(probe: "subprocess.Popen[bytes]") -> Iterator[None]:
    while probe.returncode is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            probe.wait(0.03)
        yield


@contextlib.contextmanager
def _probe(plan: Plan, log: Path, paths: Sequence[str]) -> Iterator["subprocess.Popen[bytes]"]:
    plan_file = Path(plan.folder, "plan.json")
    plan_file.write_text(json.dumps(encode(plan)))
    with log.open("wb") as output:
        probe = subprocess.Popen(
            [*python_calling("shmemdoctor.probe.server"), str(plan_file)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=_environment(plan, paths),
            start_new_session=True,
        )
    try:
        yield probe
    finally:
        # The probe ends all that it has started, and then itself.
        probe.send_signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            probe.wait(5)
        probe.kill()
        probe.communicate()


def _environment(plan: Plan, paths: Sequence[str]) -> dict[str, str]:
    return {
        **{name: value for name, value in os.environ.items() if name not in _UNWANTED},
        "PYTHONPATH": os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")])),
        "TRITON_HOME": plan.folder,
        "TRITON_CACHE_DIR": os.path.join(plan.folder, "triton"),
        "TORCHINDUCTOR_CACHE_DIR": os.path.join(plan.folder, "inductor"),
        **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    }

"""`check` sees the launches that the same program makes when all of it runs on the interpreter."""

import json
import os
import subprocess
import sys

from probe import carriers

from shmemdoctor.checking.progress import Progress
from shmemdoctor.checking.session import run_tasks
from shmemdoctor.devices import find_device
from shmemdoctor.options import Options
from shmemdoctor.protocol import Program, Task

SEED, COUNT = map(int, os.environ.get("SHMEMDOCTOR_TEST_PROGRAMS", "0 48").split())


def test_no_program_hides_a_launch_behind_a_made_up_value(tmp_path):
    programs = {tmp_path / f"program_{number}.py": carriers.program(SEED, number) for number in range(COUNT)}
    for path, (source, _) in programs.items():
        path.write_text(source)
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, carriers.__file__, *programs], capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr.decode()
    tasks = [Task(path.name, Program("script", str(path)), find_device("rtx4090")) for path in programs]
    runs = run_tasks(tasks, Options(only_captures=True), Progress())
    missed, gaps = [], []
    for (_, steps), run, (size,) in zip(programs.values(), runs, json.loads(done.stdout.splitlines()[-1]), strict=True):
        if [launch.constants["BLOCK"] for launch in run.launches if launch.kernel == "sized"] != [size]:
            (gaps if run.gaps else missed).append((run.subject, steps, list(map(str, run.gaps))))
    assert not missed, "\n".join(map(str, missed))
    assert len(gaps) <= COUNT // 20, gaps  # a gap for everything would also miss nothing

"""What saves time must give the answers of the long way."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
from support import Batch, write_script

import shmemdoctor
from shmemdoctor.checking.progress import Progress
from shmemdoctor.checking.session import run_tasks
from shmemdoctor.devices import find_device
from shmemdoctor.model import Report
from shmemdoctor.options import Options
from shmemdoctor.protocol import Program, Task
from shmemdoctor.system import processes

COPIES = "for block in (16, 32, 64, 128, 256): copied(torch.ones(8, device='cuda'), block)\n"
TRIED = """
try:
    overflow()
except triton.runtime.errors.OutOfResources:
    matmul[tiles](*operands(), BM=16, BN=16, BK=16, num_stages=1)
"""
COMPILES = """
print("preloaded" * ("torch._inductor.compile_fx" in sys.modules))
from torch._dynamo.device_interface import CudaInterface

@torch.compile
def scaled(x):
    return x * torch.cuda.get_device_properties(0).major

scaled(torch.ones(64, device="cuda"))
print(CudaInterface.get_device_properties(0).name, CudaInterface.Worker.get_device_properties(0).major)
"""
ASKS_ON_IMPORT = """
import sys

class Asking:
    def find_spec(self, name, *_):
        if name == "torch._inductor.compile_fx":
            torch = sys.modules["torch"]
            torch.kept = torch.cuda.get_device_name()

sys.meta_path.insert(0, Asking())
"""


class Printed(Progress):
    def __init__(self):
        self.by_device = {}

    def printed(self, run, text):
        device = run.partition(" on ")[2]
        self.by_device[device] = self.by_device.get(device, "") + text


def task_for(folder, name, body, device="rtx4090", **fields):
    return Task(name, Program("script", str(write_script(folder, body, f"{name}.py"))), find_device(device), **fields)


@pytest.fixture(scope="module")
def undiagnosed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undiagnosed")
    bodies = {"fitting": COPIES, "failing": f"{COPIES}overflow()", "trying": f"{COPIES}{TRIED}"}
    tasks = [task_for(folder, name, body, diagnoses=False) for name, body in bodies.items()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHMEMDOCTOR_CACHE_DIR", str(folder / "cache"))
        return {run.subject: run for run in run_tasks(tasks, Options(), Progress())}


@pytest.mark.parametrize(("name", "launches"), [("fitting", 5), ("trying", 6)])
def test_without_diagnoses_a_run_still_fits_only_with_a_binary_of_each_launch(undiagnosed, name, launches):
    run = undiagnosed[name]
    assert run.verdict == "fits"
    assert [launch.configs[0].measured for launch in run.launches] == ["binary"] * launches


def test_without_diagnoses_a_failure_has_its_figure_and_no_fix(undiagnosed):
    run = undiagnosed["failing"]
    *others, failing = run.launches
    assert (run.verdict, failing.available, failing.search) == ("fails", 101376, "skipped")
    assert failing.required >= 128 * 1024
    assert not (failing.closest or failing.buffers)
    assert all(launch.configs[0].measured == "binary" for launch in others)
    assert Report((run,)).is_complete


@pytest.mark.parametrize(
    ("flags", "diagnoses"), [([], False), (["-v"], True), (["--smoke"], True), (["--format", "json"], True)]
)
def test_only_the_plain_table_of_scan_goes_without_diagnoses(flags, diagnoses, monkeypatch, tmp_path):
    def measure(tasks, *_, **__):
        seen.update(task.diagnoses for task in tasks)
        raise KeyboardInterrupt

    seen = set()
    monkeypatch.setattr("shmemdoctor.api.measure", measure)
    monkeypatch.setattr("sys.argv", ["shmemdoctor", "scan", *flags, "-o", str(tmp_path / "out")])
    with pytest.raises(SystemExit):
        __import__("shmemdoctor.cli").cli.main()
    assert seen == {diagnoses}
    seen.clear()
    with pytest.raises(KeyboardInterrupt):
        shmemdoctor.scan()
    assert seen == {True}


def test_devices_that_share_an_import_of_torch_compile_get_their_own_answers(tmp_path):
    shared = [task_for(tmp_path, "script", COMPILES, device, uses_torch_compile=True) for device in ("t4", "h100")]
    alone = replace(shared[1], uses_torch_compile=False, device=replace(shared[1].device, name="alone"))
    t4, h100, reference = run_tasks([*shared, alone], Options(quick=True), output := Printed())
    assert (t4.verdict, h100.verdict) == ("fits", "fits")
    assert h100.launches == reference.launches
    assert output.by_device["T4"].split() == ["preloaded", "Tesla", "T4", "7"]
    assert output.by_device["H100"].split() == ["preloaded", *output.by_device["alone"].split()]


def test_an_import_that_asks_about_the_device_is_not_shared(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ASKS_ON_IMPORT)
    body = "import torch._inductor.compile_fx; print(torch.kept)"
    tasks = [task_for(tmp_path, "script", body, device, uses_torch_compile=True) for device in ("t4", "h100")]
    run_tasks(tasks, Options(quick=True, paths=(str(tmp_path),)), output := Printed())
    assert all(name in output.by_device[name] for name in ("T4", "H100"))


def test_a_script_with_a_skipped_operator_loads_neither_dynamo_nor_pytest(tmp_path):
    body = """
    made_up = copied(torch.ones(1 << 14, device="cuda"))
    print((made_up * made_up).shape[0], "torch._dynamo" in sys.modules, "pytest" not in sys.modules)
    """
    assert Batch(tmp_path, {"skip": body}, thoroughness="quick").output["skip"].split() == ["16384", "False", "True"]


def test_descendants_are_found_among_known_strangers():
    processes.by_child()
    command = [sys.executable, "-c", "import os, sys; os.fork() or print(os.getpid(), flush=True); sys.stdin.read()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        grandchild = int(child.stdout.readline())
        for _ in range(2):
            families = processes.by_child()
            assert families[child.pid] == [child.pid, grandchild]
            assert os.getppid() not in (pid for family in families.values() for pid in family)

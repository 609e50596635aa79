"""NVIDIA's two libraries are what this machine lacks, so they alone are stood in for."""

import shutil
import subprocess

import pytest
from support import cli

from shmemdoctor.checking.machine import obstacle_to
from shmemdoctor.devices import find_device
from shmemdoctor.devices.detection import detect
from shmemdoctor.model import Config, Launch, Observation
from shmemdoctor.probe.real_gpu import with_observation, with_outcome

NVML = """
NVML_ERROR_DRIVER_NOT_LOADED, NVML_ERROR_LIBRARY_NOT_FOUND, NVML_ERROR_LIB_RM_VERSION_MISMATCH = 9, 12, 18
class NVMLError(Exception):
    value = {error}
def nvmlInit():
    if NVMLError.value == "crash":
        __import__("os").abort()
    if NVMLError.value:
        raise NVMLError("trouble")
GPUS = [("Tesla T4", (7, 5), "GPU-aaaa"), ("NVIDIA GeForce RTX 4090", (8, 9), "GPU-bbbb")]
nvmlSystemGetDriverVersion = lambda: "580.1"
nvmlDeviceGetCount, nvmlDeviceGetHandleByIndex = lambda: len(GPUS), GPUS.__getitem__
nvmlDeviceGetName, nvmlDeviceGetCudaComputeCapability, nvmlDeviceGetUUID = (lambda gpu, i=i: gpu[i] for i in range(3))
"""
DRIVER = """
#include <string.h>
int cuInit(int flags) { return STATUS; }
int cuDeviceGetCount(int *count) { *count = 3; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 1ul << 35; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, device ? "NVIDIA GeForce RTX 4090" : "NVIDIA Z9"); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 ? (device ? 8 : 14) : attribute == 76 ? 9 : attribute == 97 ? 99999 : 32;
    return 0;
}
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(error=0, status=803, visible=None, cuda="12.8", driver=DRIVER):
        if not shutil.which("cc"):
            pytest.skip("no C compiler")
        (tmp_path / "pynvml.py").write_text(NVML.format(error=repr(error)))
        command = ["cc", "-shared", "-fPIC", f"-DSTATUS={status}", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
        subprocess.run(command, input=driver.encode(), check=True)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
        monkeypatch.setattr("shmemdoctor.devices.detection.torch_build", lambda: {"cuda": cuda})
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return detect()

    return build


def test_a_local_gpu_with_the_oversized_mode_has_both_limits(machine):
    answers = "attribute == 75 ? 10 : attribute == 76 ? 7 : attribute == 150 ? 300000 :"
    gpu = machine(status=0, driver=DRIVER.replace("*value =", f"*value = {answers}")).gpus[0]
    assert (gpu.arch, gpu.shared_memory, gpu.opt_in_shared) == ("sm_107", 300000, 99999)


def test_the_driver_wins_and_a_gpu_outside_the_catalogue_works(machine):
    found = machine(status=0)
    assert [(gpu.name, gpu.arch, gpu.shared_memory, gpu.local_index) for gpu in found.gpus] == [
        ("NVIDIA Z9", "sm_149", 99999, 0),
        ("RTX 4090", "sm_89", 99999, 1),
        ("RTX 4090 #2", "sm_89", 99999, 2),
    ]
    assert (found.driver, found.obstacle, len(found.distinct)) == ("580.1", None, 2)


@pytest.mark.parametrize(
    ("visible", "names"),
    [
        (None, ["T4", "RTX 4090"]),
        ("1,0", ["RTX 4090", "T4"]),
        ("GPU-bb", ["RTX 4090"]),
        ("1,7,0", ["RTX 4090"]),
        ("", []),
    ],
)
def test_without_cuda_the_list_is_nvmls_and_follows_the_visible_devices(machine, visible, names):
    found = machine(visible=visible)
    assert [gpu.name for gpu in found.gpus] == names
    assert ("error 803" if names else "hides every GPU") in found.obstacle


@pytest.mark.parametrize(
    ("conditions", "obstacle"),
    [
        ({"error": 12}, "no NVIDIA driver"),
        ({"error": 18}, "mismatch"),
        ({"error": "crash"}, "asking the GPU driver failed"),
        ({"status": 0, "cuda": None}, "CPU only"),
    ],
)
def test_each_obstacle_is_one_line(machine, conditions, obstacle):
    (line,) = machine(**conditions).obstacle.splitlines()
    assert obstacle in line


def test_the_tool_carries_on_with_the_virtual_gpu_but_refuses_to_execute(machine):
    machine(error=18)
    result = cli("reproduce", "layer-norm-bwd", "--format", "json")
    assert (result.code, result.json["runs"][0]["executed"], len(result.err.splitlines())) == (0, False, 1)
    result = cli("reproduce", "layer-norm-bwd", "--execute")
    assert result.code == 2
    assert "mismatch" in result.err


def test_env_goes_on_when_a_probe_fails(machine):
    machine(error="crash")
    found = cli("env", "--format", "json").json
    assert [ability["available"] for ability in found["abilities"]][:4] == [True, True, True, False]
    assert found["torch"]
    assert found["triton"]


@pytest.mark.parametrize(
    ("device", "host", "obstacle"),
    [
        ("t4", "h100", None),
        ("h100", "h200", None),
        ("mi300x", "h100", "another vendor"),
        ("rtx5090", "h100", "newer"),
        ("h100", "b200", "architecture-specific"),
        ("a100", "rtx4090", "above"),
    ],
)
def test_executing_as_another_gpu_is_refused_where_it_cannot_work(device, host, obstacle):
    found = obstacle_to(find_device(device), find_device(host))
    assert obstacle in found if obstacle else found is None


def test_the_hardware_overrules_a_prediction_loudly():
    predicted = Launch("k", "a.py:1", "fits", required=10, available=64, configs=(Config({}, 10, True),))
    assert with_observation(predicted, 0, Observation(True, 10, 64))[1] is None
    launch, notice = with_observation(predicted, 0, Observation(False, 512, 256, "out of resource: threads"))
    assert (launch.verdict, launch.resource, launch.observed.agrees) == ("fails", "threads", False)
    assert notice.code == "prediction-differs"


def test_a_launch_that_the_driver_refuses_with_no_figures_does_not_fit():
    predicted = Launch("k", "a.py:1", "fits", required=10, available=64, configs=(Config({}, 10, True),))
    assert [one.verdict for one in with_outcome(predicted, None) if one] == ["fits"]
    launch, notice = with_outcome(predicted, "InternalError: CUDALaunch Error")
    assert (launch.verdict, launch.observed.agrees, notice.code) == ("incomplete", False, "prediction-differs")

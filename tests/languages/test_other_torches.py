"""The oldest supported torch, and the one that was recorded on an H100. These download: `pytest -m download`."""

import json
import shutil
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.download


@pytest.fixture(scope="module")
def check_flex(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    python = folder / "bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    install = ["-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
    subprocess.run([sys.executable, *install, f"torch=={request.param}", "numpy", "--editable", ROOT], check=True)

    def check(device, *arguments):
        command = [python, "-m", "shmemdoctor", "check", "-d", device, "--format", "json"]
        script = ROOT / "benchmarks/workloads/flex.py"
        done = subprocess.run([*command, script, *arguments], capture_output=True, text=True, cwd=folder)
        (run,) = json.loads(done.stdout)["runs"]
        assert run["gaps"] == []
        return done.returncode, [one for one in run["launches"] if one["generated"]["kind"] == "flex_attention"]

    yield check
    shutil.rmtree(folder)  # several gigabytes


@pytest.mark.parametrize("check_flex", ["2.8.0"], indirect=True)
def test_the_oldest_torch_gets_options_that_pass(check_flex):
    code, launches = check_flex("rtx4090", "256", "float16")
    assert (code, [one["required"] for one in launches]) == (1, [151552, 136704])
    assert "fails-next" not in [cause["code"] for cause in launches[0]["causes"]]
    (paste,) = launches[-1]["closest"]["pastes"]
    code, fixed = check_flex("rtx4090", "256", "float16", "--options", json.dumps(paste["values"]))
    assert (code, [one["required"] for one in fixed]) == (0, [one["closest"]["shared"] for one in launches])


@pytest.mark.exhaustive
@pytest.mark.xdist_group("recorded")
@pytest.mark.parametrize("check_flex", ["2.11.0"], indirect=True)
@pytest.mark.parametrize(
    ("arguments", "exit_code", "recorded"),
    [
        ("64 bfloat16", 0, [(114688, 4, 3), (82944, 8, 3)]),
        ("128 float32", 0, [(155776, 4, 3), (33792, 4, 1)]),
        ("256 float16", 0, [(131072, 4, 3), (197120, 4, 2)]),
        ("512 bfloat16", 1, [(262144, 4, 3)]),
    ],
)
def test_the_bytes_warps_and_stages_are_those_of_a_real_h100(check_flex, arguments, exit_code, recorded):
    code, launches = check_flex("h100", *arguments.split())
    configs = [config for one in launches for config in one["configs"]]
    found = [(one["shared"], one["setting"]["num_warps"], one["setting"]["num_stages"]) for one in configs]
    # A real run that fails never reaches the backward pass.
    assert (code, found[: len(recorded)]) == (exit_code, recorded)

"""The recipes of docs/anywhere.md, as the page has them, with a built wheel and the real Podman, Slurm, Ray and Wine.

They need root, and Debian or Ubuntu. Each server runs in a network of its own, which has only a loopback.
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support import COMMAND, ROOT, SCRIPTS

pytestmark = [pytest.mark.download, pytest.mark.exhaustive, pytest.mark.xdist_group("recipes")]
PAGE = (ROOT / "docs/anywhere.md").read_text()
HEALED = "[[4, 98304]]"
PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
TOOL = " ".join(COMMAND)
SLURM = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""
ON_RAY = """
def launch():
    import bare_job
    return bare_job.launched("deep")

class Actor:
    def launch(self):
        return launch()

print(*ray.get([ray.remote(launch).remote(), ray.remote(Actor).remote().launch.remote()]))
"""


def recipe(heading, index=0):
    return re.findall(r"^```\w+\n(.*?)^```", PAGE.partition(f"\n## {heading}\n")[2], re.DOTALL | re.MULTILINE)[index]


def provide(program, *packages):
    if os.geteuid() or not shutil.which("apt-get"):
        pytest.skip("it needs root on Debian or Ubuntu")
    if not shutil.which(program):
        subprocess.run(["apt-get", "install", "-qq", "--no-install-recommends", *packages], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiler")
    subprocess.run(
        [*PIP, "--no-deps", "--target", folder, f"triton=={importlib.metadata.version('triton')}"], check=True
    )
    folder.chmod(0o755)  # for a container's plain user
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def job(tmp_path, compiler):
    """A folder with `train.py`, and in `venv` a Python with only pip and Triton."""
    venv.create(tmp_path / "venv", with_pip=True, symlinks=True)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "compiler.pth").write_text(str(compiler))
    shutil.copy(SCRIPTS / "bare_job.py", site)
    (tmp_path / "train.py").write_text("import bare_job; print(bare_job.launched('deep'))")
    return tmp_path


def apart(job, script, **variables):
    """Runs a shell's script with no network, and ends every process that it leaves."""
    provide("ip", "iproute2")
    environment = {"PATH": f"{job}/venv/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": str(job), **variables}
    # Slurm resolves names only where there is some address other than 127.0.0.1.
    setup = "ip link set lo up; ip address add 127.0.0.2/8 dev lo; hostname localhost"
    words = ["unshare", "--net", "--uts", "--pid", "--kill-child", "--mount-proc", "bash", "-c", f"{setup}\n{script}"]
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "errors": "replace", "timeout": 200}
    return subprocess.run(words, cwd=job, env=environment, **options)


def as_advised(command):
    """Returns a script that gives the command to `run`, and then follows the line that this prints."""
    return f"{TOOL} run -- {command} 2>said; echo advised; eval \"$(sed -n 's/.*, use: //p' said)\""


def test_the_wheel_heals_without_its_dependencies(job, wheel):
    install = f"pip install -q --no-deps {wheel}; pip freeze --exclude triton | cut -d' ' -f1"
    done = apart(job, f"{install}; python train.py; SHMEMDOCTOR_HEAL=1 python train.py; shmemdoctor env; echo $?")
    assert done.stdout.splitlines() == ["shmemdoctor", HEALED, "2"], done.stderr
    assert "error: the command line needs packages" in done.stderr


def test_sudo(job, wheel):
    provide("sudo", "sudo")
    command = f"sudo HOME={job} {job}/venv/bin/python train.py"
    done = apart(job, f"pip install -q --no-deps {wheel}; {as_advised(command)}")
    assert done.stdout.splitlines() == ["advised", HEALED], done.stderr


def test_docker(job, wheel, compiler):
    """The base image holds the job's Python. What that needs of the system is mounted, since there is no registry."""
    provide("podman", "podman", "buildah")
    provide("runc", "runc")
    shutil.copy(wheel, job)
    shutil.copytree(ROOT / "shmemdoctor", job / "shmemdoctor")
    (job / "Dockerfile").write_text(recipe("Docker"))
    mounts = " ".join(f"-v {folder}:{folder}:ro" for folder in {"/usr", sys.base_prefix, compiler})
    (job / "venv/bin/docker").write_text(
        '#!/bin/bash\nverb=$1; shift\ncase $verb in run) set -- --rm "$@";; build) set -- --isolation=chroot "$@";; esac\n'
        f'case $verb in run|build) set -- --network=host {mounts} "$@";; esac\n'
        f'exec podman --root {job}/images --runroot /tmp/{job.name} --runtime runc --storage-driver vfs --events-backend none $verb "$@"'
    )
    (job / "venv/bin/docker").chmod(0o755)
    script = f"""
    mkdir root; mkdir -m 1777 root/tmp; ln -s usr/bin usr/lib usr/lib64 root; mkdir -p root{job}; cp -a venv root{job}; cp train.py root
    tar -C root -c . | docker import -c 'ENV PATH={job}/venv/bin:/usr/bin' - your-image >&2
    docker build --pull=never -t healing . >&2
    docker run your-image python train.py; echo built
    docker run --user 4321 --read-only -e TRITON_CACHE_DIR=/tmp/triton healing python train.py; echo mounted
    {recipe("Docker", 1)}
    sed -i /^ENV/d Dockerfile; docker build --pull=never -t installed . >&2
    {as_advised("docker run installed python train.py")}
    """
    done = apart(job, script)
    assert done.stdout.splitlines() == ["built", HEALED, "mounted", HEALED, "advised", HEALED], done.stderr


def test_slurm(job, wheel):
    provide("slurmctld", "slurmctld", "slurmd", "slurm-client")
    (job / "slurm.conf").write_text(SLURM.format(folder=job))
    (job / "job.sh").write_text(recipe("Slurm"))
    (job / "plain.sh").write_text("#!/bin/bash\nsrun python train.py")
    (job / "closed.sh").write_text(
        f"#!/bin/bash\n#SBATCH --export=NONE\nexport HOME={job}\nsrun {job}/venv/bin/env-python"
    )
    (job / "venv/bin/env-python").write_text(f"#!/bin/sh\nHOME={job} exec {job}/venv/bin/python train.py")
    (job / "venv/bin/env-python").chmod(0o755)
    batch = "sbatch --quiet --wait -e errors --open-mode append -o"
    script = f"""
    slurmctld; slurmd
    {TOOL} run -- {batch} shared plain.sh; cat shared
    pip install -q --no-deps {wheel}
    {batch} recipe job.sh; cat recipe
    {as_advised(f"{batch} closed closed.sh")}; cat closed
    {as_advised(f"srun --export=NONE {job}/venv/bin/env-python")}
    cat errors >&2
    """
    done = apart(job, script, SLURM_CONF=str(job / "slurm.conf"))
    assert done.stdout.splitlines() == [*[HEALED] * 3, "advised", HEALED, "advised", HEALED], done.stderr


def test_ray(job, wheel):
    subprocess.run([job / "venv/bin/python", *PIP[1:], "ray"], check=True)
    # Without this file, Ray asks the clouds' metadata servers where it runs, even with its statistics off.
    (job / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    (job / "driver.py").write_text(recipe("Ray") + ON_RAY)
    (job / "plain.py").write_text("import ray; ray.init()" + ON_RAY)
    start = "ray start --head --node-ip-address 127.0.0.1 --include-dashboard false --num-cpus 2 --object-store-memory 100000000 >&2"
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1"}
    local = {"RAY_ADDRESS": "127.0.0.1:6379", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    apart(job, f"pip install -q --no-deps {wheel}; ray get-auth-token --generate", **quiet)
    joined = apart(job, f"{start}; SHMEMDOCTOR_HEAL=1 python plain.py; python driver.py", **quiet, **local)
    assert (joined.stdout, "OutOfResources" in joined.stderr) == (f"{HEALED} {HEALED}\n", True), joined.stderr
    inherited = apart(job, f"SHMEMDOCTOR_HEAL=1 {start}; python plain.py", **quiet, **local)
    assert inherited.stdout == f"{HEALED} {HEALED}\n", inherited.stderr


def test_windows_under_wine(tmp_path, wheel):
    provide("wine", "wine", "wine64")
    python = tmp_path / "Program Files"
    create = ["micromamba", "create", "-qy", "-p", tmp_path / "python", "--platform", "win-64", "-c", "conda-forge"]
    subprocess.run([*create, "python=3.11"], check=True)
    (tmp_path / "python").rename(python)
    for_windows = ["--platform", "win_amd64", "--python-version", "3.11", "--only-binary", ":all:"]
    install = [*PIP, *for_windows, "--target", python / "Lib/site-packages"]
    # pip reads markers for this system, and would give torch the dependencies that it has on Linux.
    subprocess.run([*install, "--no-deps", wheel, "torch", "triton-windows"], check=True)
    others = [
        "colorama",
        "filelock",
        "fsspec",
        "jinja2",
        "networkx",
        "nvidia-ml-py",
        "psutil",
        "pytest",
        "sympy",
        "tomli-w",
    ]
    for_wine = ["numpy<2", "typer==0.16.*"]  # later ones call functions that Wine 8 lacks
    subprocess.run([*install, *others, *for_wine, "webencodings"], check=True)
    wine = {"WINEPREFIX": str(tmp_path / "wine"), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml="}
    tests = f"-q -p no:cacheprovider --noconftest -c empty.ini --rootdir . --tb=short {Path(__file__).with_name('test_windows.py')}"
    tests += " -k 'not ctrl-break'"  # Wine 8 cannot send it
    script = f"touch empty.ini; wine winecfg -v win10; true | wine '{python}/python.exe' -m pytest {tests}"
    done = apart(tmp_path, script, **wine, KMP_AFFINITY="disabled", LANG="C.UTF-8")
    shutil.rmtree(python)
    assert (done.returncode, "skipped" in done.stdout) == (0, False), done.stdout + done.stderr

"""What `run` says in front of a command that would not pass healing on."""

import json
import os
import shlex
import subprocess
import venv

import pytest
from support import cli

from shmemdoctor.healing import telling
from shmemdoctor.running.barriers import barrier_in
from shmemdoctor.running.reach import tell_if_out_of_reach
from shmemdoctor.system.command_lines import line_of

pytestmark = pytest.mark.quick
ON = "SHMEMDOCTOR_HEAL=1"
# What stands in brackets is added to the user's command.
LINES = f"""\
docker run [-e {ON}] --rm --gpus all image python train.py --backend ssh
/usr/bin/docker --context run container exec [-e {ON}] -it name python a.py
podman -H tcp://host create [-e {ON}] image
nerdctl -n k8s.io run [-e {ON}] image
docker compose -f run -p x run [-e {ON}] service
docker-compose exec [-e {ON}] service python a.py
env {ON} docker run [-e {ON}] image
nohup nice -n 5 timeout -s INT 2h time -f %e env -u A B=1 sudo -u docker docker run [-e {ON}] image
uv run --with docker conda run -n ssh docker run [-e {ON}] image
kubectl -n exec exec -it pod -c main -- [env {ON}] python a.py
kubectl run [--env={ON}] name --image=image
sudo -Hu ssh [{ON}] A=1 python a.py
sudo -u me -- [env {ON}] python a.py
sbatch -p gpu --wrap 'docker run [-e {ON}] image'
sudo -uhugh -E [{ON}] python a.py
su - me -c '[export {ON};] cd work && python a.py'
mpirun -np 2 apptainer exec [--env {ON}] -e image.sif python a.py
doas -u me [env {ON}] python a.py
env -i [{ON}] PATH=/bin python a.py
env - [{ON}] python a.py
ssh -p 22 -oA=b host -t ['export {ON};'] 'cd "my work" && python a.py'
ssh host 'cd x && docker run [-e {ON}] -v "$PWD":/w -v $(pwd):/v image 2>&1 | tee log'
bash -lc 'A=1 exec podman run [-e {ON}] image; echo "a;b"' name
wsl.exe -d Ubuntu --cd /work -e [env {ON}] python a.py
wsl docker run [-e {ON}] image
apptainer exec [--env {ON}] --nv -B /data --cleanenv image.sif python a.py
singularity -s run [--env {ON}] -C image.sif
enroot start [--env {ON}] name
sbatch [--export=ALL,{ON}] -p gpu job.sh --export=NONE
srun [--export=ALL,{ON}] --container-image image --pty python a.py
srun --gres gpu:1 --overlap -J test apptainer exec [--env {ON}] -e image.sif python a.py
qsub [-v {ON}] job.sh
mpirun [-x {ON}] -np 2 --host a,b python a.py
systemd-run [--setenv={ON}] --user python a.py
sky launch [--env {ON}] task.yaml
ray job submit [--runtime-env-json '{{"env_vars": {{"SHMEMDOCTOR_HEAL": "1"}}}}'] --working-dir . -- python a.py
""".splitlines()


@pytest.fixture(autouse=True)
def afresh_and_outside_slurm(monkeypatch):
    telling.say_once.cache_clear()
    for name in ("SBATCH_EXPORT", "SRUN_EXPORT_ENV", "SLURM_EXPORT_ENV"):
        monkeypatch.delenv(name, raising=False)


def way_for(line):
    return barrier_in(shlex.split(line)).way


@pytest.mark.parametrize("line", LINES)
def test_the_line_that_works_is_given_and_then_nothing_is_said(line, capsys):
    before, _, rest = line.partition("[")
    added, _, after = rest.partition("] ")
    tell_if_out_of_reach(shlex.split(before + after), (), ())
    given = shlex.split(capsys.readouterr().err.partition(", use: ")[2])
    assert (given, barrier_in(given)) == (shlex.split(f"{before}{added} {after}"), None)


@pytest.mark.parametrize(
    "line",
    [
        "python train.py --launcher docker run -I -S",
        "python -m pytest -S",
        "python -Wignore::ResourceWarning -XShow a.py",
        "nohup torchrun a.py ssh host",
        "env A=1 python -u a.py",
        "srun -N 2 python a.py --export=NONE",
        "srun --export=ALL,A=1 python a.py",
        "mpirun -np 2 python a.py docker run",
        "su me -c 'python a.py'",
        "docker ps",
        "docker build -t run .",
        "kubectl get pods",
        "ray start --head",
        "systemd-run --scope python a.py",
        "docker run image shmemdoctor run -- python a.py",
        "bash train.sh docker run",
        """bash -c 'echo "docker run"; python a.py'""",
        """bash -c 'echo "never closed'""",
    ],
)
def test_nothing_is_said_where_healing_reaches_or_no_job_starts(line):
    assert barrier_in(shlex.split(line)) is None


@pytest.mark.parametrize("line", LINES)
def test_a_command_that_is_cut_short_raises_nothing(line):
    words = shlex.split(line.replace("[", "").replace("]", "").replace(ON, "A=1"))
    assert all(found is None or found.way for found in (barrier_in(words[:end]) for end in range(len(words))))


@pytest.mark.parametrize(
    ("line", "step"),
    [
        ("docker compose up -d", "service's `environment`"),
        ("docker start name", "create the container again"),
        ("kubectl apply -f job.yaml", "container's `env`"),
        ("ssh host", "in its shell"),
        ("ray job submit --runtime-env env.yaml -- python a.py", "`env_vars`"),
        ("ray job submit --runtime-env-json broken -- python a.py", "`env_vars`"),
        ("python -uS a.py", "leave out -S"),
        ("bash -c 'srun --export=A=$B python a.py'", "where the job starts"),
    ],
)
def test_where_no_flag_helps_the_step_is_named(line, step):
    assert step in way_for(line)


def test_what_slurm_would_export_is_kept(tmp_path, monkeypatch):
    assert way_for("srun --export A,B=2 -n 2 python a.py")[1:4] == [f"--export=A,B=2,{ON}", "-n", "2"]
    (job := tmp_path / "job.sh").write_text("#!/bin/sh\n#SBATCH -n 1 --export=NONE\ndate\n#SBATCH --export=ALL\n")
    closed = barrier_in(["sbatch", str(job)])
    assert (closed.target, closed.way[1]) == ("the job", f"--export={ON}")
    monkeypatch.setenv("SBATCH_EXPORT", "ALL")
    shared = barrier_in(["sbatch", str(job)])
    assert (shared.target.startswith("a node that neither"), shared.way[1]) == (True, f"--export=ALL,{ON}")
    job.write_text(f"#!/bin/sh\nexport {ON}")
    assert barrier_in(["sbatch", str(job)]) is None


def test_rays_runtime_environment_is_kept():
    way = way_for("""ray job submit --runtime-env-json='{"pip": ["a"], "env_vars": {"A": "2"}}' -- python a.py""")
    assert json.loads(way[4]) == {"pip": ["a"], "env_vars": {"A": "2", "SHMEMDOCTOR_HEAL": "1"}}


def test_a_python_that_ignores_pythonpath_is_asked_whether_it_has_the_package(tmp_path, monkeypatch):
    venv.create(tmp_path, symlinks=True)
    monkeypatch.setenv("SHMEMDOCTOR_RUN", "{}")
    monkeypatch.chdir(tmp_path)
    commands = [["bin/python", "-I", "a.py"], ["env", "PYTHONPATH=src", "bin/python", "a.py"]]
    assert [barrier_in(words).target for words in commands] == ["bin/python"] * 2
    (site,) = tmp_path.glob("lib/*/site-packages")
    (site / "hook.pth").write_text("import sys; sys.meta_path[0].is_shmemdoctors = True")
    assert list(map(barrier_in, commands)) == [None, None]


def test_secrets_are_hidden_and_flags_that_stay_behind_are_named(capsys):
    words = ["docker", "run", "-e", "HF_TOKEN=abcdefgh", "-e", "MODEL=large", "image"]
    tell_if_out_of_reach(words, ["matmul"], ["--fixes"])
    said = capsys.readouterr().err
    assert said.endswith(f"use: docker run -e {ON} -e 'HF_TOKEN=***' -e MODEL=large image\n")
    assert ("SHMEMDOCTOR_ALWAYS=matmul" in said, "For --fixes" in said) == (True, True)


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("ssh host 'API_KEY=abcdefgh python a.py'", f"ssh host 'export {ON};' 'API_KEY=*** python a.py'"),
        ("ssh host 'API_KEY=abcdefgh docker run image'", f"ssh host 'API_KEY=*** docker run -e {ON} image'"),
        ("sbatch --wrap='MY_PASS=abcdefgh a.sh'", f"sbatch --export=ALL,{ON} --wrap 'MY_PASS=*** a.sh'"),
        ("srun --export=API_KEY=abcdefgh,A=b a.sh", f"srun '--export=API_KEY=***,A=b,{ON}' a.sh"),
        ("qsub -v A=b,MY_PASS=abcdefgh a.sh", f"qsub -v 'A=b,MY_PASS=***,{ON}' a.sh"),
    ],
)
def test_a_secret_is_hidden_and_what_follows_it_is_not(line, shown, capsys):
    tell_if_out_of_reach(shlex.split(line), (), ())
    said = capsys.readouterr().err
    assert (said.partition("use: ")[2], "abcdefgh" in said) == (f"{shown}\n", False)


def test_any_word_survives_the_printed_line():
    words = ["a b", "it's", "$HOME `id`", "", "two\nlines 'é' \\n", "\x1b[0m", os.fsdecode(b"\xff")]
    printed = subprocess.check_output(["bash", "-c", line_of(["printf", "%s\\0", *words])])
    assert (list(map(os.fsdecode, printed.split(b"\0")[:-1])), line_of(words).isprintable()) == (words, True)


def test_the_command_still_runs_and_the_printed_line_brings_the_variable():
    result = cli("run", "--", "env", "-i", "/bin/sh", "-c", 'echo "[$SHMEMDOCTOR_HEAL]"; exit 7')
    assert (result.code, result.out, telling.read(result.err).message) == (7, "[]\n", telling.Message.OUT_OF_REACH)
    assert subprocess.run(result.err.partition("use: ")[2], shell=True, capture_output=True).stdout == b"[1]\n"

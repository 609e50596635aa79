"""Every process of a program is checked, and one that cannot be is a gap."""

import re
import signal
import subprocess
import sys
import time

import pytest
from support import COMMAND, SCRIPTS, Batch, cli, marked_environment, processes_of, write_script

import shmemdoctor

pytestmark = pytest.mark.xdist_group("processes")

HEAD = f"""\
import multiprocessing, signal, subprocess
forking, python = multiprocessing.get_context("fork"), [sys.executable, "-c"]
OVERFLOW = "import sys; sys.path.insert(0, '{SCRIPTS}'); from kernels import *; overflow()"
def five(): return copied(torch.full((1,), 5.0, device="cuda"))
def child(work, *arguments):
    (process := forking.Process(target=work, args=arguments)).start()
    return process
def work(seconds):
    started = time.process_time()
    while time.process_time() < started + seconds: pass
def stopped(task):
    ready = forking.Event()
    worker = child(lambda: (ready.set(), task()))
    ready.wait(); worker.terminate(); worker.join()
five()
"""
FOUND = {
    "not_waited_for": "if not os.fork():\n    time.sleep(0.5); overflow()",
    "empty_environment": "first = 'import shmemdoctor.languages as own; own.load_all(); '  # as `apply_fixes` imports torch\n"
    "subprocess.run([*python, first + OVERFLOW], env={}, check=True, capture_output=True)",
    "number_in_a_queue": "queue = forking.Queue(); child(lambda: queue.put(five().item()))\nif queue.get() == 5: overflow()",
    "tensor_in_a_queue": "queue, done = forking.Queue(), forking.Event()\nchild(lambda: (queue.put(five()), done.wait()))\n"
    "value = queue.get(); done.set()\nif value.is_cuda and value == 5: overflow()",
    "parent_with_no_gpu_library": "ask = 'import ctypes; exit(ctypes.CDLL(\"libnvidia-ml.so.1\").nvmlInit_v2())'\n"
    "if not subprocess.run([*python, ask]).returncode: overflow()",
    "checkpoint": "child(lambda: torch.save(five(), __file__ + '.pt')).join()\nif torch.load(__file__ + '.pt') == 5: overflow()",
    "file": "def write():\n    with open(__file__ + '.n', 'w') as file: print(int(five()), file=file)\n"
    "child(write).join()\nif open(__file__ + '.n').read() == '5\\n': overflow()",
}
GAPS = {
    "exit_status": ("script-died", "worker = child(sys.exit, -1); time.sleep(1); worker.terminate()", "status 255"),
    "error": ("script-died", "subprocess.run([*python, 'import torch; raise SystemExit(4)'])", "exited with status 4"),
    "crash": ("script-died", "import ctypes; child(ctypes.string_at, 0).join()", "Segmentation fault"),
    "killed": ("script-died", "child(lambda: os.kill(os.getpid(), signal.SIGKILL)).join()", "was killed"),
    "left_waiting": ("child-process", "subprocess.Popen([*python, 'import time; time.sleep(60)'])", "still waiting"),
    "stopped_at_work": ("child-process", "stopped(lambda: work(1))", "was still at work"),
    "stopped_before_a_launch": (
        "child-process",
        "stopped(lambda: (work(0.1), copied(torch.ones(64, device='cuda').half()), time.sleep(60)))",
        "was still launching kernels",
    ),
    "driver_out_of_sight": (
        "device-query",
        "subprocess.run([sys.executable, '-S', '-c', 'import ctypes; ctypes.CDLL(\"libcuda.so.1\")'])",
        "looks for libcuda.so.1",
    ),
    "without_the_hook": (
        "child-process",
        "subprocess.run([sys.executable, '-S', '-c', f'import sys, time; sys.path = {sys.path}; import triton; time.sleep(1)'])",
        "did not load the start-up hook",
    ),
}
ORDINARY = {
    "stopped_by_its_parent": "for how in ('terminate', 'kill'):\n    worker = child(time.sleep, 60); time.sleep(0.3)\n"
    "    getattr(worker, how)(); worker.join()",
    "endless_worker": "def serve():\n    while True: work(0.1)\nstopped(serve)",
    "pool": "with forking.Pool(2) as pool: pool.map(work, [0.01] * 4)",
    "own_gpu_list": "os.environ['CUDA_VISIBLE_DEVICES'] = '3'\n"
    'assert not os.system(sys.executable + """ -c "import os; assert os.environ[\'CUDA_VISIBLE_DEVICES\'] == \'3\'" """)',
    **dict.fromkeys(
        ("fixed_port", "same_port"),
        "import socket\n(server := socket.socket()).bind(('127.0.0.1', 20000 + os.getsid(0) % 9999)); time.sleep(1)",
    ),
}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    bodies = {**FOUND, **ORDINARY, **{name: body for name, (_, body, _) in GAPS.items()}}
    return Batch(tmp_path_factory.mktemp("processes"), {k: HEAD + v for k, v in bodies.items()}, thoroughness="quick")


@pytest.mark.parametrize("name", FOUND)
def test_a_launch_is_found_whichever_process_makes_it_or_decides_on_it(batch, name):
    assert (batch[name].verdict, batch[name].gaps) == ("fails", ()), batch.output[name]
    assert sorted(launch.kernel for launch in batch[name].launches) == ["copy", "matmul"]


@pytest.mark.parametrize("name", GAPS)
def test_a_child_that_dies_or_is_out_of_sight_is_a_gap(batch, name):
    (gap,), (code, _, words) = batch[name].gaps, GAPS[name]
    assert (gap.code, words in gap.message) == (code, True), gap


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_children_leave_no_gap(batch, name):
    assert (batch[name].verdict, batch[name].gaps) == ("fits", ()), batch.output[name]


# Only the function of Ray's that is watched, and its way to find a cluster.
RAY = """\
import os
def canonicalize_bootstrap_address(address):
    found = os.environ["RAY_TMPDIR"] + "/ray/ray_current_cluster"
    return address or os.environ.get("RAY_ADDRESS") or (open(found).read() if os.path.exists(found) else None)
"""
SERVICE = "import socket, sys, triton; s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1], flush=True); input()"


def test_work_that_goes_to_a_process_of_anothers_is_a_gap_even_where_the_network_is_allowed(tmp_path, monkeypatch):
    (tmp_path / "ray/_private").mkdir(parents=True)
    (tmp_path / "ray/_private/services.py").write_text(RAY)
    (tmp_path / "ray/__init__.py").touch()
    head = HEAD + "import socket\nfrom ray._private.services import canonicalize_bootstrap_address as init\n"
    with subprocess.Popen([sys.executable, "-c", SERVICE], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as service:
        port = int(service.stdout.readline())
        (tmp_path / "ray/ray_current_cluster").write_text(f"127.0.0.1:{port}")
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{port}")
        monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
        bodies = {
            "bare": "assert init(None) is None",
            "own": "sys.own = socket.create_server(('127.0.0.1', 0)); init('127.0.0.1:%d' % sys.own.getsockname()[1])",
            "named": f"init('127.0.0.1:{port}')",
            "server": f"socket.create_connection(('127.0.0.1', {port}))",
        }
        bodies = {name: head + body for name, body in bodies.items()}
        runs = Batch(tmp_path, bodies, thoroughness="quick", allow_network=True).runs
        service.kill()
    assert {name: [gap.message.partition(" is not")[0] for gap in run.gaps] for name, run in runs.items()} == {
        "bare": [],
        "own": [],
        "named": [f"the Ray cluster at 127.0.0.1:{port}"],
        "server": [f"the server at port {port}"],
    }


def test_ranks_under_a_launcher_in_a_shell_script(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("import os; os.environ['OWN_HOOK'] = str(os.getpid())")
    launch = f"{sys.executable} -m torch.distributed.run --standalone --nproc-per-node 2 {SCRIPTS}/ranks.py"
    (tmp_path / "job.sh").write_text(f"set -e\n{launch}\n")
    result = cli(
        "check", "-d", "rtx4090", "--quick", "--format", "json", "--", "job.sh", cwd=tmp_path, PYTHONPATH="own"
    )
    (run,) = result.json["runs"]
    assert (result.code, run["gaps"], result.survivors) == (1, [], []), result.err
    assert [(one["kernel"], one["ranks"], one["verdict"]) for one in run["launches"]] == [
        ("copy", [0, 1], "fits"),
        ("matmul", [1], "fails"),
    ]
    assert "starts again" not in result.err


def test_marks_travel_between_ranks(tmp_path):
    script = write_script(
        tmp_path,
        """
        import multiprocessing, torch.distributed as dist
        def work(rank):
            dist.init_process_group("nccl", f"file://{os.environ['TRITON_HOME']}/{os.getppid()}", rank=rank, world_size=2)
            one, two = (torch.full((1,), 5.0, device="cuda") for _ in range(2))
            if rank == 0:
                matmul[(1, 1)](*(ones := torch.ones(2, 16, 16, device="cuda")), two := ones[0].clone(), 16, 16, 16, 16, 16, 16)
                dist.all_reduce(copied(one)); dist.send(two[0, :1], 1)
            else:
                dist.all_reduce(one); dist.recv(two, 0)
                if one == 10 and two == 16 and torch.cuda.device_count() == 3: overflow()
        for rank in range(2): multiprocessing.get_context("fork").Process(target=work, args=(rank,)).start()
        """,
    )
    (run,) = shmemdoctor.check(script, devices="rtx4090", quick=True, gpus=3).runs
    assert (run.gaps, [one.ranks for one in run.launches if one.verdict == "fails"]) == ((), [(1,)])


SERVER = "copied(torch.ones(64, device='cuda'))\nprint('ready')\nwhile True: copied(torch.ones(64, device='cuda'))"


def test_a_command_of_the_settings_is_stopped_when_it_is_quiet(tmp_path):
    """The shell replaces PYTHONPATH, so the hook comes from the installed package."""
    write_script(tmp_path, SERVER)
    command = f"commands = [['sh', '-c', 'PYTHONPATH=. {sys.executable} script.py']]"
    (tmp_path / "pyproject.toml").write_text(f"[tool.shmemdoctor]\ndevices = 'l4'\nuntil-quiet = 1\n{command}")
    result = cli("check", "--write-baseline", "known.json", cwd=tmp_path, COLUMNS=120)
    assert (result.code, result.survivors) == (0, []), result.out
    assert "fits: L4: the one launch seen fits; the program was stopped after 1 s with no new launch" in result.out
    assert '"kernel": "copy"' in (tmp_path / "known.json").read_text()


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupt_leaves_the_report_so_far_and_no_process(tmp_path, number, code):
    body = "import subprocess\nsubprocess.Popen(['sleep', '600'], start_new_session=True)\noverflow()\n"
    environment = marked_environment(TMPDIR=tmp_path)
    with subprocess.Popen(
        [*COMMAND, "check", "-d", "l4", write_script(tmp_path, body + SERVER)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as process:
        lines = (line for line in process.stderr if not line.startswith((b"found: ", b"heal: ")))
        assert b"made up" in next(lines)
        assert next(lines) == b"ready\n"
        assert len(processes_of(environment)) > 4
        process.send_signal(number)
        out, err = process.communicate()
    assert (process.returncode, re.sub(rb"(found|heal): .*\n", b"", err)) == (code, b"")
    assert number == signal.SIGKILL or (b"matmul" in out and b"gap[interrupted]" in out)
    for _ in range(100 if number == signal.SIGKILL else 0):
        time.sleep(0.1 * bool(processes_of(environment)))
    assert processes_of(environment) == []
    assert list(tmp_path.glob("shmemdoctor-*")) == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", "no-such-launcher"], "there is no command or script no-such-launcher"),
        (["--", "A=1", "python"], "env NAME=VALUE"),
        (["sh", "-c", "true"], "put -- before a command"),
        (["--gpus", "0", "--", "sh"], "--gpus must be between 1 and 64"),
        (["--until-quiet", "0", "--", "sh"], "--until-quiet must be a positive number"),
    ],
)
def test_a_wrong_command_is_refused(tmp_path, words, message):
    result = cli("check", "-d", "l4", *words, cwd=tmp_path)
    assert (result.code, message in result.err) == (2, True), result.err


def test_threads_may_all_begin_to_use_torch_at_once(tmp_path):
    """Transformers loads weights so. With a thread pool from before the fork, about every other start would die."""
    body = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        weights, gate = torch.empty(3000, 576, dtype=torch.bfloat16), threading.Barrier(8)
        def load(_): gate.wait(); weights.to(torch.float32); return torch.get_num_threads()
        with ThreadPoolExecutor(8) as pool: assert set(pool.map(load, range(8))) == {1}
        copied(torch.ones(64, device="cuda"))
        """
    runs = Batch(tmp_path, {f"start{number}": body for number in range(20)}, thoroughness="quick").runs
    assert {(run.verdict, run.gaps) for run in runs.values()} == {("fits", ())}

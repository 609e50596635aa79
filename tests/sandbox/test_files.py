"""Ordinary programs work on their files inside the sandbox, and the real ones stay as they were."""

import os
import re
import sqlite3
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import SCRIPTS, enclosed, give_to_plain_user, marked_environment, state_of

from shmemdoctor.sandbox import linux
from shmemdoctor.sandbox.linux import BY_MACHINE

PLACES = ["docker", "plain_user", "docker,no_landlock"]
HEAD = "import os, shutil, subprocess, sys\nfrom pathlib import Path\n"
C_PROGRAM = 'int main(void) { FILE *f = fopen("note", "w"); fputs("from C", f); return fclose(f); }'
# Each prints what it sees, which must be the same with no sandbox.
PYTHON = {
    "sqlite": """
        import sqlite3
        db, other = sqlite3.connect("runs.db"), sqlite3.connect("runs.db")
        db.execute("pragma journal_mode=wal"); db.execute("insert into runs values (2)"); db.commit()
        print(other.execute("select * from runs").fetchall())
        """,
    "safetensors": """
        import numpy, safetensors.numpy as st
        st.save_file({"w": numpy.ones(2)}, "step-1/state"); print(st.load_file("latest/state"))
        """,
    "memory_map": """
        import numpy
        numpy.memmap("note", mode="r+")[:3] = 65; print(Path("note").read_text())
        """,
    "rotation": """
        os.mkdir("tmp"); Path("tmp/state").write_text("new"); os.rename("tmp", "step-3")
        os.rename("step-2", "best"); os.remove("latest"); os.symlink("step-3", "latest"); shutil.rmtree("step-1")
        print(sorted(Path().glob("*/state")), Path("best/state").read_text(), Path("latest/state").read_text())
        """,
    "order_by_time": """
        Path("step-1/state").write_text("new"); os.rename("step-1", "first"); Path("step-2/more").touch()
        print(os.path.getmtime("first"), os.path.getmtime("step-2") > 1000)
        """,
    "generated_module": """
        import colorsys
        Path("made.py").write_text("x = 5"); import made; print(made.x, made.__file__ == os.path.abspath("made.py"))
        """,
    "large_folder": """
        for entry in os.scandir("many"):
            if entry.name[0] != "n":
                os.rename(entry.path, f"many/n{entry.name}")
        print(len(names := os.listdir("many")), len(set(names)), min(names))
        """,
    "processes_and_sockets": """
        import multiprocessing as m
        from multiprocessing.shared_memory import SharedMemory
        with m.Manager() as manager, m.Pool(2) as pool:
            print(manager.list([1]), pool.map(abs, [-1, -2]))
        made = SharedMemory(create=True, size=8); made.buf[0] = 7; again = SharedMemory(made.name); print(again.buf[0]); made.unlink()
        """,
    "file_with_no_name": """
        descriptor = os.open(".", os.O_TMPFILE | os.O_WRONLY); os.write(descriptor, b"x")
        os.link(f"/proc/self/fd/{descriptor}", "named", src_dir_fd=descriptor); print(Path("named").read_text())
        """,
    "leaving_a_removed_folder": """
        for name in ("step-1", "own"):
            os.makedirs(name, exist_ok=True); os.chdir(name); shutil.rmtree(os.getcwd()); os.chdir("..")
        print(sorted(os.listdir()))
        """,
    "threads": """
        from concurrent.futures import ThreadPoolExecutor
        def work(n): Path(f"many/{n}").write_text(str(n)); os.replace(f"many/{n}", f"step-1/{n}")
        list(ThreadPoolExecutor(8).map(work, range(200))); print(sum(int(p.read_text()) for p in Path("step-1").glob("[0-9]*")))
        """,
}
SHELL = {
    "tools": "mkdir s; cp -a step-1 s/; sed -i s/old/new/ note; echo more >> note; mv s u; tar cf a.tar u; rm -r u step-*;"
    " tar xf a.tar; touch -d 2001-01-01 note; chmod -R g+w u; gzip note; zcat note.gz; find u -type f; cd u; /bin/pwd; ls -R",
    "git": "git init -q; git add note; git -c user.name=a -c user.email=a@b commit -qm a; git gc -q; git ls-files",
    "empty_environment": "env -i /bin/sh -c 'echo new > note'; cat note",
    "static_program": f"echo '{C_PROGRAM}' | cc -static -include stdio.h -xc - -o step-1/p; latest/p; cat note",
    "shared_library": f"echo 'int f(void) {{ return 7; }}' | cc -shared -xc - -o l.so; {sys.executable} -c 'import ctypes; print(ctypes.CDLL(\"./l.so\").f())'",
    "script_with_its_own_interpreter": "cp /bin/sh mysh; printf '#!%s/mysh -e\\necho $0 $1' $PWD > s; chmod +x s; ./s word",
    "virtual_environment": f"{sys.executable} -m venv --without-pip v; v/bin/python -c 'import sys; print(sys.prefix)'",
    "pipes": "mkfifo p; echo a > p & cat p; cat <(echo b); echo c > /dev/null; echo d | cat /dev/stdin",
}


def project(folder, where=""):
    for name in ("note", "step-1/state", "step-2/state", *(f"many/{number}" for number in range(1500))):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("old")
    (folder / "latest").symlink_to("step-1")
    database = sqlite3.connect(folder / "runs.db")
    database.executescript("create table runs (loss); insert into runs values (1)")
    database.close()
    for number in (1, 2):
        os.utime(folder / f"step-{number}", (number, number))
    if where == "plain_user":
        give_to_plain_user(folder)
    return folder


def python(code, folder, **options):
    return enclosed(sys.executable, "-c", HEAD + textwrap.dedent(code), cwd=folder, **options)


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("name", [*PYTHON, *SHELL])
def test_a_program_works_and_changes_nothing(tmp_path, name, where):
    command = (
        [sys.executable, "-c", HEAD + textwrap.dedent(PYTHON[name])] if name in PYTHON else ["bash", "-ec", SHELL[name]]
    )
    bare, kept = project(tmp_path / "bare"), project(tmp_path / "kept", where)
    expected, before = subprocess.run(command, cwd=bare, capture_output=True, text=True, check=True), state_of(kept)
    result = enclosed(*command, cwd=kept, where=where, HOME=kept)
    assert (result.code, result.gaps) == (0, []), result.err
    assert result.out == expected.stdout.replace(str(bare), str(kept)) != ""
    assert state_of(kept) == before
    assert result.protection == ("full" if linux.version() and "no_landlock" not in where else "no_wall")


def test_what_was_discarded_is_named_once(tmp_path):
    code = """
        shutil.rmtree("many"); os.makedirs("runs/a/b"); Path("latest/state").write_text("new")
        os.makedirs("step-2", exist_ok=True); Path("draft").touch(); os.remove("draft")
        """
    assert python(code, project(tmp_path)).discarded == ["many", "runs", "step-1/state"]


def test_moving_a_huge_file_copies_nothing_and_a_copy_keeps_its_holes(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.write(b"start")
        file.truncate(1 << 40)
    code = """
        os.rename("huge", "moved"); print(os.stat("moved").st_ino)
        with open("moved", "r+b") as file: print(file.read(5), os.stat("moved").st_size, os.stat("moved").st_blocks < 99)
        """
    assert python(code, tmp_path).out == f"{(tmp_path / 'huge').stat().st_ino}\nb'start' {1 << 40} True\n"


def test_a_plain_user_gains_no_rights(tmp_path):
    code = """
        for change in (lambda: open("/etc/passwd", "a"), lambda: os.mkdir("/usr/x"), lambda: os.chmod("/usr", 0o777)):
            try: change()
            except PermissionError: print("denied")
        """
    result = python(code, tmp_path, where="plain_user")
    assert (result.out.split(), result.gaps) == (["denied"] * 3, [])


def test_a_write_that_cannot_be_redirected_is_a_gap_that_names_the_path(tmp_path):
    os.mkfifo(tmp_path / "orders")
    result = python("open('orders', 'w')", tmp_path)
    ((code, message),) = result.gaps
    assert (code, f"{tmp_path}/orders" in message, "PermissionError" in result.err) == ("refused-write", True, True)


def test_emptying_the_temporary_folder_does_not_reach_the_sandbox(tmp_path):
    (tmp_path / "tmp").mkdir()
    (tmp_path / "tmp/mine").touch()
    result = enclosed("sh", "-ec", "rm -rv tmp/*; touch new; ls -A tmp .", cwd=tmp_path, TMPDIR=tmp_path / "tmp")
    assert result.out.split() == ["removed", "'tmp/mine'", ".:", "new", "tmp", "tmp:"]
    assert os.listdir(tmp_path / "tmp") == ["mine"]


def test_nothing_is_left_in_shared_memory_or_in_the_temporary_folder(tmp_path):
    name = f"/dev/shm/left-{os.getpid()}"
    result = python(
        f"open({name!r}, 'w'); os.makedirs('a/b'); os.chmod('a', 0); print(os.listdir('/dev/shm'))",
        tmp_path,
        TMPDIR=tmp_path,
    )
    assert os.path.basename(name) in result.out
    assert (os.path.exists(name), os.listdir(tmp_path)) == (False, [])


class TestAllowedPaths:
    def test_changes_there_are_real_and_no_others(self, tmp_path):
        code = """
            os.makedirs("runs/a/out"); Path("runs/a/out/x").write_text("1"); Path("runs/a/other").touch()
            Path("draft").write_text("2"); os.replace("draft", "note")
            os.rename("step-1", "runs/a/out/step"); os.remove("runs.db")
            print(sorted(os.listdir("runs/a")), os.path.exists("step-1"))
            """
        result = python(code, project(tmp_path), allow=[tmp_path / "runs/a/out", tmp_path / "note"])
        assert (result.out, result.gaps) == ("['other', 'out'] False\n", []), result.err
        real = {
            name: (tmp_path / name).read_text()
            for name in ("runs/a/out/x", "note", "runs/a/out/step/state", "step-1/state")
        }
        assert list(real.values()) == ["1", "2", "old", "old"]
        assert result.discarded == ["runs.db", "runs/a/other", "step-1"]
        assert os.listdir(tmp_path / "runs/a") == ["out"]

    def test_a_link_does_not_lead_out(self, tmp_path):
        code = "os.symlink('../note', 'step-1/link'); Path('step-1/link').write_text('new')"
        assert python(code, project(tmp_path), allow=[tmp_path / "step-1"]).discarded == ["note"]
        assert (tmp_path / "note").read_text() == "old"

    def test_a_backup_that_would_be_discarded_is_refused(self, tmp_path):
        result = python("shutil.move('step-1', 'backup')", project(tmp_path), allow=[tmp_path / "step-1"])
        assert [(code, "backup" in message) for code, message in result.gaps] == [("refused-write", True)]
        assert (tmp_path / "step-1/state").read_text() == "old"


class TestModelCaches:
    SNAPSHOT = f"snapshots/{'1' * 40}"
    DOWNLOAD = f"""
        repo = Path(os.environ["HF_HOME"], "hub/models--a--b")
        for folder in ("blobs", "refs", "{SNAPSHOT}"): os.makedirs(repo / folder, exist_ok=True)
        (repo / "blobs/e.incomplete").write_text("weights"); shutil.move(repo / "blobs/e.incomplete", repo / "blobs/e")
        (repo / "refs/main").write_text("1"); os.symlink("../../blobs/e", repo / "{SNAPSHOT}/model")
        """
    DAMAGE = f"""
        repo = Path(os.environ["HF_HOME"], "hub/models--a--b")
        (repo / "{SNAPSHOT}/model").write_text("zeros"); (repo / "{SNAPSHOT}/new").touch()
        (repo / "refs/main.1.tmp").write_text("2"); os.replace(repo / "refs/main.1.tmp", repo / "refs/main")
        assert (repo / "refs/main").read_text() == "2"
        os.makedirs(repo / "snapshots/mine"); os.makedirs(repo / "../../datasets/mapped"); shutil.rmtree(repo)
        """

    def test_a_download_is_kept_and_nothing_else_changes_it(self, tmp_path):
        home = tmp_path / "new/home"
        repo = home / "hub/models--a--b"
        result = python(textwrap.dedent(self.DOWNLOAD) + textwrap.dedent(self.DAMAGE), tmp_path, HF_HOME=home)
        assert result.code == 0, result.err
        files = {str(path.relative_to(repo)): path.read_text() for path in home.rglob("*") if path.is_file()}
        assert files == {"blobs/e": "weights", "refs/main": "1", f"{self.SNAPSHOT}/model": "weights"}
        (repo / "blobs/f.incomplete").write_text("half of another download")
        before = state_of(repo)
        assert python(self.DAMAGE, tmp_path, HF_HOME=home).code == 0
        assert {name for name, state in state_of(repo).items() if state != before.pop(name)} == {"refs"}  # its time
        assert before == {}

    def test_torch_keeps_a_download_and_no_model_that_is_saved_beside_it(self, tmp_path):
        code = """
            os.makedirs("hub/checkpoints"); os.chdir("hub/checkpoints"); os.mkdir("run")
            for draft in (f"resnet.{'a' * 32}.partial", "mine.tmp", "mine.partial"):
                Path(draft).touch(); os.replace(draft, draft.partition(".")[0])
            """
        assert python(code, tmp_path, TORCH_HOME=tmp_path).code == 0
        assert os.listdir(tmp_path / "hub/checkpoints") == ["resnet"]

    def test_no_cache_is_made_for_a_program_that_downloads_nothing(self, tmp_path):
        python("os.makedirs('home/datasets')", tmp_path, HF_HOME=tmp_path / "home")
        assert os.listdir(tmp_path) == []


@pytest.mark.skipif(not linux.version(), reason="this kernel has no Landlock")
def test_the_wall_stops_a_write_that_the_tracer_lets_pass(tmp_path):
    blind = "from shmemdoctor.sandbox.file_calls import FileCalls; FileCalls._open = lambda *_: None"
    start = f"{blind}; import runpy; runpy.run_path({str(SCRIPTS / 'enclosed.py')!r})"
    command = [sys.executable, "-c", start, "{}", "sh", "-c", "echo new > note"]
    caches = marked_environment(HF_HOME=tmp_path.parent / "models", TORCH_HOME=tmp_path.parent / "models")
    (tmp_path.parent / "models/hub").mkdir(parents=True, exist_ok=True)
    done = subprocess.run(command, cwd=project(tmp_path), env=caches, capture_output=True, text=True)
    assert ("Permission denied" in done.stderr, (tmp_path / "note").read_text()) == (True, "old")


def test_the_numbers_of_the_system_calls_are_the_kernels():
    headers = [Path("/usr/include/x86_64-linux-gnu/asm/unistd_64.h"), Path("/usr/include/asm-generic/unistd.h")]
    if not all(map(Path.exists, headers)):
        pytest.skip("Linux's headers are not installed")
    texts = [header.read_text().replace("__NR3264_fstatat", "__NR_newfstatat") for header in headers]
    tables = [
        {name: int(number) for name, number in re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", text)}
        for text in texts
    ]
    assert {name: tuple(table.get(name) for table in tables) for name in BY_MACHINE} == BY_MACHINE

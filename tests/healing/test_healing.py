"""`run` heals kernels, with the real compiler and a stand-in for the driver."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import venv

import pytest
from support import SCRIPTS, TRITON, Batch, cli, since_triton, write_script

from shmemdoctor.healing import healer
from shmemdoctor.store.fixes import HealEntry, add_fixes, read_fixes

pytestmark = pytest.mark.xdist_group("healing")
PROGRAM = SCRIPTS / "healed.py"
LIMIT = 101376
KINDS = ("deep", "wide", "direct_run", "loop_depth", "kept_handle", "threads", "hooks", "failing_backend")
KINDS += ("gluon",) if TRITON >= (3, 4) else ()
CHOOSERS = ("no_config_fits", "one_config_fits", "cached_winner", "own_fallback", "last_fallback")
ERROR = "out of resource: shared memory, Required: {}, Hardware limit: 101376"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("healing")


@pytest.fixture(scope="module")
def run(folder):
    own = {"SHMEMDOCTOR_CACHE_DIR": folder / "cache", "TRITON_CACHE_DIR": folder / "triton", "STAND_IN": "rtx4090"}
    return lambda *words, **more: cli(*words, cwd=folder, **own | more)


@pytest.fixture(scope="module")
def ranks(run):
    return run("run", "--", sys.executable, PROGRAM, "ranks")


@pytest.fixture(scope="module")
def healed(run, ranks):
    result = run("run", "--write-fixes", "fixes.toml", PROGRAM, *KINDS, *CHOOSERS)
    assert (result.code, result.survivors) == (0, []), result.err
    return result


def stages(launches):
    return [launch["stages"] for launch in launches]


def said(result, kind):
    """Returns the tool's lines during one kind of launch."""
    section = result.err.partition(f"== {kind}\n")[2].partition("== ")[0]
    return re.findall(r"^shmemdoctor: (.*)", section, re.MULTILINE)


@pytest.mark.each_triton
def test_ranks_that_fail_together_get_the_same_binary(ranks):
    assert (ranks.code, [stages(one) for one in ranks.json]) == (0, [[4, 4, 4]] * 2), ranks.err
    assert len({launch["binary"] for one in ranks.json for launch in one}) == 1


def test_it_says_that_it_has_started_and_then_what_it_did(healed):
    started, done = said(healed, "wide")
    assert re.fullmatch(
        r"matmul at \S+healed.py:\d+ needs 131072 B of shared memory, and the GPU has 101376. Healing it", started
    )
    assert re.fullmatch(
        r"healed matmul: now \d+ B, \d+ B swapped \([\d.]+ MiB of global memory\). `shmemdoctor check` may find a faster edit",
        done,
    )
    assert said(healed, "deep")[1:] == ["healed matmul as remembered: now 98304 B, stages 5 -> 4"]


def test_explain_reads_those_lines_as_a_job_that_went_on(healed, run):
    found = run("explain", "--format", "json", "-", stdin=healed.err.encode()).json["findings"]
    assert {one["fatal"] for one in found} == {False}


@pytest.mark.each_triton
def test_only_the_binary_changes(healed):
    (launch,) = healed.json["wide"]
    assert ([launch[name] for name in ("BM", "BN", "BK", "grid")], launch["shared"] <= LIMIT) == (
        [32, 32, 1024, [8, 8]],
        True,
    )


@pytest.mark.parametrize("kind", ["direct_run", "hooks", "threads"])
@pytest.mark.each_triton
def test_any_way_to_launch_is_healed_once(healed, kind):
    assert (set(stages(healed.json[kind])), len(said(healed, kind))) == ({4}, 2)


@pytest.mark.each_triton
def test_the_depth_of_a_loop_is_lowered_and_its_constexpr_stays(healed):
    (launch,) = healed.json["loop_depth"]
    assert (launch["DEPTH"], said(healed, "loop_depth")[1]) == (6, "healed ranged: now 98304 B, stages 6 -> 4")


@pytest.mark.each_triton
def test_a_handle_is_rebuilt_from_what_was_compiled_and_not_from_todays_globals(healed):
    assert healed.json["kept_handle"][0]["binary"] == healed.json["loop_depth"][0]["binary"]


@since_triton(3, 4)
def test_gluon_is_swapped(healed):
    assert healed.json["gluon"][0]["shared"] <= LIMIT
    assert "B swapped" in said(healed, "gluon")[1]


@pytest.mark.each_triton
def test_an_error_of_the_backend_is_healed(healed):
    assert stages(healed.json["failing_backend"]) == [2]


@pytest.mark.each_triton
def test_an_autotuner_with_no_config_times_the_three_least_and_chooses(healed):
    *timed, chosen = [(one["BM"], one["BN"]) for one in healed.json["no_config_fits"]]
    assert (sorted(timed), chosen in timed) == ([(16, 32), (32, 16), (32, 32)], True)


@pytest.mark.each_triton
def test_an_autotuner_with_a_config_that_fits_is_left_alone(healed):
    assert ({one["BK"] for one in healed.json["one_config_fits"]}, said(healed, "one_config_fits")) == ({64}, [])


@pytest.mark.each_triton
def test_a_cached_winner_is_healed_only_at_the_shape_where_it_overflows(healed):
    assert stages(healed.json["cached_winner"])[-3:] == [5, 4, 5]


@pytest.mark.each_triton
def test_a_librarys_own_fallback_is_left_alone_and_its_last_is_healed(healed):
    assert stages(healed.json["own_fallback"]) == [2]
    assert said(healed, "last_fallback")[-1].endswith("stages 5 -> 4")


@pytest.mark.each_triton
def test_where_the_last_fallback_is_not_known_the_message_gives_the_way(run, healed):
    result = run("run", PROGRAM, "unknown_fallback")
    (line,) = said(result, "unknown_fallback")
    flags = re.search(r"`shmemdoctor run (.*)`", line)[1].split()
    assert (result.code, stages(run("run", *flags, PROGRAM, "unknown_fallback").json["unknown_fallback"])) == (1, [4])


def test_the_next_start_compiles_nothing(run, healed):
    again = run("run", PROGRAM, "without_compiler", "wide", "loop_depth", "no_config_fits")
    assert again.code == 0, again.err
    assert all(again.json[kind] == healed.json[kind] for kind in ("wide", "loop_depth", "no_config_fits"))


def test_tritons_cache_holds_no_heal(folder, healed):
    environment = os.environ | {"TRITON_CACHE_DIR": str(folder / "triton"), "STAND_IN": "rtx4090"}
    done = subprocess.run([sys.executable, PROGRAM, "deep"], env=environment, capture_output=True, text=True)
    assert ERROR.format(131072) in done.stderr


@since_triton(3, 4)  # which brought cache_results
@pytest.mark.each_triton
def test_an_autotune_that_a_crashed_start_has_stored_is_made_again(run, folder):
    environment = os.environ | {"TRITON_CACHE_DIR": str(folder / "triton"), "STAND_IN": "rtx4090"}
    assert subprocess.run([sys.executable, PROGRAM, "stored_winner"], env=environment, capture_output=True).returncode
    assert set(*run("run", PROGRAM, "stored_winner").json["stored_winner"]) == {256, 1024}


@pytest.mark.each_triton
def test_the_error_of_a_signals_handler_reaches_the_program_and_changes_no_heal(run):
    *errors, launch = run("run", PROGRAM, "preempted").json["preempted"]
    assert (errors, launch["stages"]) == (["LookupError", "TimeoutError"], 7)


def test_a_cache_of_bare_binaries_still_gives_the_kernel_that_was_compiled(run, tmp_path):
    found = run("run", PROGRAM, "kept_handle", "loop_depth", TRITON_STORE_BINARY_ONLY=1, TRITON_CACHE_DIR=tmp_path).json
    assert found["kept_handle"] == found["loop_depth"]


CAUGHT = {
    "launch": "try: launch()\nexcept Exception: sum([])",
    "load": "kernel = launch(warmup=True)\ntry: kernel._init_handles()\nexcept triton.OutOfResources: sum([])",
}


@pytest.mark.parametrize("how", CAUGHT)
def test_check_counts_a_caught_overflow_as_healed_only_where_run_would_heal_it(run, tmp_path, how):
    body = (
        "launch = lambda warmup=False: matmul.run(*operands(), 32, 32, 256, num_stages=5, grid=tiles, warmup=warmup)\n"
    )
    check = (
        "check",
        "-d",
        "rtx4090",
        "--quick",
        "--fixes",
        tmp_path / "f.toml",
        write_script(tmp_path, body + CAUGHT[how]),
    )
    for always, code in (("false", 1), ("true", 0)):
        (tmp_path / "f.toml").write_text(f'format = 3\n[[heal]]\nkernel = "matmul"\nalways = {always}\n')
        result = run(*check)
        assert (result.code, "run --always matmul" in result.out) == (code, bool(code)), result.out


@pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in for such a file system is written in C")
def test_a_file_system_without_locks_stops_neither_command(run, healed, tmp_path):
    subprocess.run(["cc", "-shared", "-fPIC", SCRIPTS / "no_locks.c", "-o", tmp_path / "no_locks.so"], check=True)
    (mount := tmp_path / "nolock").mkdir()
    on_it = {"LD_PRELOAD": tmp_path / "no_locks.so", "TMPDIR": mount, "SHMEMDOCTOR_CACHE_DIR": mount}
    script = write_script(tmp_path, "overflow()")
    assert run("check", "-d", "rtx4090", "--write-fixes", mount / "checked.toml", script, **on_it).code == 1
    assert run("run", "--write-fixes", mount / "run.toml", PROGRAM, "deep", **on_it).code == 0
    assert [read_fixes(mount / name).healed for name in ("checked.toml", "run.toml")] == [("matmul",)] * 2


def test_prefer_smallest_takes_the_least_shared_memory(run, healed):
    (launch, *_) = run("run", "--prefer", "smallest", PROGRAM, "deep").json["deep"]
    assert launch["shared"] == 32768


def test_the_debug_log_has_each_attempt(run, healed, tmp_path):
    result = run("run", PROGRAM, "direct_run", SHMEMDOCTOR_CACHE_DIR=tmp_path, SHMEMDOCTOR_DEBUG="search")
    attempts = re.findall(r"debug search \[\d+\]: heal with (\d) stages: (?:it needs|built, now) (\d+) B", result.err)
    assert attempts == [("5", "131072"), ("4", "98304"), ("4", "98304")]


def test_the_api_imports_triton_only_once_it_heals():
    code = "import sys, shmemdoctor.api; print('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stdout == b"False\n"


def test_check_shows_the_heal_that_run_makes(run, healed, tmp_path):
    body = """
        matmul[tiles](*operands(), BM=32, BN=32, BK=256, num_stages=5)
        matmul[(8, 8)](*operands(), BM=32, BN=32, BK=1024, num_stages=1)
    """
    result = run("check", "-d", "rtx4090", "--format", "json", write_script(tmp_path, body))
    deep, wide = result.json["runs"][0]["launches"]
    assert (result.code, deep["verdict"], deep["heal"]["stages"], deep["heal"]["shared"]) == (1, "fails", 4, 98304)
    heal = wide["heal"]
    assert (
        f"now {heal['shared']} B, {heal['swapped']} B swapped ({heal['space'] / 2**20:.1f} MiB"
        in said(healed, "wide")[1]
    )


@since_triton(3, 3)  # before it, a T4 has tensor cores
def test_check_does_not_wait_for_a_heal_that_cannot_be_compiled_in_time(tmp_path):
    body = """
        @triton.jit
        def squared(x):
            at = x + tl.arange(0, 256)[:, None] * 256 + tl.arange(0, 256)[None, :]
            tl.store(at, tl.dot(tl.load(at), tl.load(at)))
        squared[(1,)](operands()[0])
    """
    (launch,) = Batch(tmp_path, {"huge": body}, "t4", heals=True, timeout=10)["huge"].launches
    assert (launch.verdict, "no tensor cores" in launch.unhealed) == ("fails", True)


def test_written_heals_apply_in_every_process_and_heal_nothing_else(run, folder, healed):
    assert [(one.kernel, one.always) for one in read_fixes(folder / "fixes.toml").heals] == [
        ("matmul", False),
        ("ranged", False),
        *([("staged", False)] if "gluon" in KINDS else []),
    ]
    (folder / "one.toml").write_text('format = 3\n[[heal]]\nkernel = "matmul"\n')
    program = f"{sys.executable} {PROGRAM} deep own_fallback && {sys.executable} {PROGRAM} loop_depth"
    result = run("run", "--fixes", "one.toml", "--", "sh", "-c", program)
    assert [stages(launches) for launches in result.json.values()] == [[4, 4, 4], [2]]
    assert (result.code, said(result, "loop_depth"), "OutOfResources" in result.err) == (1, [], True)


@since_triton(3, 5)  # before it, linking needs ROCm
def test_amd_gets_fewer_stages_or_its_error_and_the_way_to_an_edit(run):
    result = run("run", PROGRAM, "deep", "served", STAND_IN="mi300x")
    assert max(one["shared"] for one in result.json["deep"]) <= 65536
    assert [error.partition(", Required")[0] for error in result.json["served"]] == [
        "out of resource: shared memory"
    ] * 2
    (_, reason) = said(result, "served")
    assert re.search("was not healed, because .* only NVIDIA's GPUs have swap. `shmemdoctor check", reason)


@since_triton(3, 4)  # which brought tensor descriptors
def test_hopper_falls_back_to_older_instructions_and_says_so(run):
    result = run("run", PROGRAM, "descriptors", STAND_IN="h100")
    assert result.json["descriptors"][0]["shared"] <= 232448
    assert re.search("older matrix instructions.*The last bits may differ", said(result, "descriptors")[1])


def test_with_no_memory_for_the_swap_space_the_original_error_stands(run, healed):
    result = run("run", PROGRAM, "served", STAND_IN_IS_FULL=1)
    assert result.json["served"] == [ERROR.format(262144)] * 2
    assert re.search(r"with \d+ B of swap space, could not be loaded .*out of memory", said(result, "served")[1])


@since_triton(3, 6)  # the installed torch refuses an older one
def test_inductor_keeps_its_own_ways_and_is_healed_when_they_fail(run):
    result = run("run", SCRIPTS / "inductor_healed.py", "one_fits", "none_fits", "retried")
    assert result.code == 0, result.err
    assert [one[:2] for one in result.json["one_fits"]] == [[64, 2]]
    assert [(size, shared <= LIMIT) for size, _, shared in result.json["none_fits"]] == [(1024, True), (2048, True)]
    (retried,) = result.json["retried"]  # an older torch has no retry of its own
    assert result.err.count("shmemdoctor: healed") == (2 if retried[1] == 1 else 3)


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:900] + b"?" * 9 + data[909:]]
)
def test_a_damaged_store_is_built_again(run, healed, tmp_path, damage):
    run("run", PROGRAM, "direct_run", SHMEMDOCTOR_CACHE_DIR=tmp_path)
    (entry,) = tmp_path.glob("heals-*/*")
    entry.write_bytes(damage(entry.read_bytes()))
    result = run("run", PROGRAM, "direct_run", SHMEMDOCTOR_CACHE_DIR=tmp_path)
    assert (stages(result.json["direct_run"]), "remembered" in result.err) == ([4], False)


def test_no_cache_no_stderr_and_a_locked_fixes_file_stop_no_job(run, healed, tmp_path):
    (tmp_path / "file").touch()  # no cache can be made below a file
    (fixes := tmp_path / "fixes.toml").write_text('format = 3\n[[heal]]\nkernel = "other"\n')
    with fixes.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        program = f"{sys.executable} {PROGRAM} direct_run 2>&-"
        result = run(
            "run", "--write-fixes", fixes, "--", "sh", "-c", program, SHMEMDOCTOR_CACHE_DIR=tmp_path / "file/cache"
        )
    assert (result.code, read_fixes(fixes).heals) == (0, [HealEntry("other")])


def test_a_kernel_that_no_code_of_the_user_has_launched_is_named_without_a_place(capsys):
    thread = threading.Thread(target=healer.tell_started, args=("backward", "needs more"))
    thread.start()
    thread.join()
    assert capsys.readouterr().err == "shmemdoctor: backward needs more. Healing it\n"


def test_a_heal_can_be_added_by_hand_to_a_written_file(tmp_path):
    add_fixes([HealEntry("matmul")], (), fixes := tmp_path / "fixes.toml")
    fixes.write_text(fixes.read_text() + '[[heal]]\nkernel = "decode"\nalways = true\n')
    assert read_fixes(fixes).heals == [HealEntry("matmul"), HealEntry("decode", always=True)]


def test_the_api_heals_and_a_fault_of_the_healer_leaves_the_original_error(folder, healed, tmp_path):
    code = """
        import shmemdoctor, healed, shmemdoctor.healing.building as building
        shmemdoctor.heal()
        print(healed.outcome("deep")[0]["stages"])
        building.build = None
        healed.wide()
    """
    own = {"SHMEMDOCTOR_CACHE_DIR": str(tmp_path), "TRITON_CACHE_DIR": str(folder / "triton"), "STAND_IN": "rtx4090"}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], cwd=SCRIPTS, env=os.environ | own, capture_output=True
    )
    assert done.stdout == b"4\n"
    assert b"healing it failed (TypeError" in done.stderr
    assert done.stderr.splitlines()[-1].startswith(b"triton.runtime.errors.OutOfResources")


def test_cache_lists_and_clears_heals_and_drops_those_of_the_last_release(run, folder, healed):
    (old := folder / "cache/heals-1").mkdir()
    assert "heal: matmul with stages 5 -> 4 (sm_89)" in run("cache", COLUMNS=120).out
    assert "holds nothing" in " ".join(run("cache", "--clear").out.split())
    assert not old.exists()


def test_the_command_is_otherwise_untouched(tmp_path):
    venv.create(tmp_path / "other")
    (tmp_path / "sitecustomize.py").write_text("OWN = 1")
    code = "import os, sys, sitecustomize; print(input(), sitecustomize.OWN, 'shmemdoctor' in sys.modules, flush=True); os.abort()"
    result = cli(
        "run", "--", tmp_path / "other/bin/python", "-c", code, stdin=b"mine\n", cwd=tmp_path, PYTHONPATH=tmp_path
    )
    assert (result.code, result.out, result.err) == (-signal.SIGABRT, "mine 1 False\n", "")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--device", "rtx4090"], "--device needs a GPU"),
        (["--write-fixes", "missing/fixes.toml"], "there is no folder missing"),
        (["--write-fixes", "pyproject.toml"], "'format' is missing"),
    ],
)
def test_wrong_usage_starts_nothing(tmp_path, words, message):
    (tmp_path / "pyproject.toml").write_text("[project]")
    result = cli("run", *words, "--", "touch", "started", cwd=tmp_path)
    assert (result.code, message in result.err, (tmp_path / "started").exists()) == (2, True, False), result.err

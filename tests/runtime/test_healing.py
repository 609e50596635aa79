"""`run` heals launches, with the real compiler and a stand-in for the driver."""

import os
import runpy
import signal
import subprocess
import sys
import textwrap
import venv

import pytest
from support import SCRIPTS, cli

from shmemdoctor.files.fixes import read_fixes
from shmemdoctor.source.handlers import tries_another_setting

pytestmark = pytest.mark.xdist_group("healing")
PROGRAM = SCRIPTS / "healed.py"
KINDS = ("wide", "no_config_fits", "cached_winner", "own_fallback", "hopeless", "failing_backend")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("healing")
    caches = {"SHMEMDOCTOR_CACHE_DIR": folder / "cache", "TRITON_CACHE_DIR": folder / "triton"}
    return lambda *words, **more: cli(*words, cwd=folder, **caches | more)


@pytest.fixture(scope="module")
def ranks(run):
    return run("run", "--", sys.executable, PROGRAM, "ranks")


@pytest.fixture(scope="module")
def healed(run, ranks, tmp_path_factory):
    fixes = tmp_path_factory.mktemp("kept") / "fixes.toml"
    result = run("run", "--write-fixes", fixes, PROGRAM, "deep", *KINDS)
    assert (result.code, result.survivors) == (0, []), result.err
    return result, fixes


def stages(launches):
    return [launch["stages"] for launch in launches]


def test_ranks_that_fail_together_get_one_heal_that_is_told_once(ranks):
    assert (ranks.code, [stages(one) for one in ranks.json]) == (0, [[4, 4, 4]] * 2), ranks.err
    assert ranks.err.count("shmemdoctor:") == 1
    assert (
        "needs 131072 B of shared memory, and the GPU has 101376\n  healed: num_stages 5 -> 4; now 98304 B" in ranks.err
    )


def test_the_next_start_searches_nothing(healed):
    assert stages(healed[0].json["deep"]) == [4, 4, 4]
    assert healed[0].err.splitlines()[1].startswith("  healed as remembered: num_stages 5 -> 4")


def test_a_tile_is_changed_with_its_evidence(healed):
    assert [(one["BM"], one["grid"]) for one in healed[0].json["wide"]] == [(16, [16, 8])]
    assert "BM 32 -> 16; now 98304 B, and the code" in healed[0].err


def test_autotuners(healed):
    assert stages(healed[0].json["no_config_fits"]) == [4]
    assert stages(healed[0].json["cached_winner"]) == [5, 2, 5]


def test_a_librarys_own_fallback_is_left_alone(healed):
    assert stages(healed[0].json["own_fallback"]) == [2]


def test_with_no_safe_setting_the_error_is_raised_and_explained_once(healed):
    assert healed[0].json["hopeless"] == ["OutOfResources"] * 2
    assert healed[0].err.count("and was not healed\n  No safe setting fits") == 1
    assert "WIDTH must cover a whole row" in healed[0].err


def test_an_error_of_the_backend_is_healed(healed):
    assert stages(healed[0].json["failing_backend"]) == [2]


def test_written_heals_apply_in_every_process_and_heal_nothing_else(run, healed, tmp_path):
    assert len(read_fixes(healed[1])) == 5
    program = f"{sys.executable} {PROGRAM} deep hopeless"
    result = run("run", "--fixes", healed[1], "--", "sh", "-c", program, SHMEMDOCTOR_CACHE_DIR=tmp_path)
    assert stages(result.json["deep"]) == [4, 4, 4]
    assert "healed" not in result.err


def test_the_api_heals_and_a_fault_of_the_healer_leaves_the_original_error(healed, tmp_path):
    code = """
        import shmemdoctor, healed, shmemdoctor.runtime.healing as healing
        shmemdoctor.heal()
        print(healed.outcome("deep")[0]["stages"])
        healing.search_for = None
        healed.wide()
    """
    (tmp_path / "file").touch()  # no cache can be made below a file
    environment = {"SHMEMDOCTOR_CACHE_DIR": tmp_path / "file/cache", "TRITON_CACHE_DIR": tmp_path}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], cwd=SCRIPTS, env=os.environ | environment, capture_output=True
    )
    assert done.stdout == b"4\n"
    assert b"healing it failed (TypeError" in done.stderr
    assert done.stderr.splitlines()[-1].startswith(b"triton.runtime.errors.OutOfResources")


def test_cache_lists_and_clears_heals(run, healed):
    assert "heal: matmul with num_stages 5 -> 4 (sm_89" in run("cache", COLUMNS=120).out
    assert "holds nothing" in " ".join(run("cache", "--clear").out.split())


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


@pytest.mark.parametrize(
    ("code", "is_left_alone"),
    [
        ("try: launch()\nexcept OutOfResources: small = True", True),
        ("try: launch()\nexcept OutOfResources: print('no'); raise", False),
        ("for size in (2, 1):\n  try: launch(); break\n  except Exception: continue", True),
        ("try: launch()\nexcept Exception: launch(1)", True),
        ("try: launch()\nexcept Exception as error:\n  if 'shared memory' not in str(error): raise\n  size = 1", True),
        ("for request in (1,):\n  try: print(launch())\n  except Exception as error: print(error)", False),
        ("try: launch()\nexcept OutOfResources as error: print(error)", False),
        ("def serve():\n  try: return launch()\n  except Exception as e: error = str(e)\nserve()", False),
        ("def both():\n  try: return launch()\n  except Exception: pass\n  return launch(1)\nboth()", True),
        ("try: launch()\nexcept ValueError: launch(1)", False),
    ],
)
def test_only_a_handler_that_tries_again_keeps_the_error(tmp_path, code, is_left_alone):
    found = []
    launch = eval(
        compile("lambda: note(ask('OutOfResources'))", "<triton>", "eval"),
        {"note": found.append, "ask": tries_another_setting},
    )
    (path := tmp_path / "script.py").write_text(code)
    runpy.run_path(str(path), {"launch": launch})
    assert found == [is_left_alone]

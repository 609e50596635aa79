"""`run` spares the compiler all work whose result the GPU would refuse, and the program sees no difference."""

import json
import os
import subprocess
import sys

import pytest
from support import SCRIPTS, cli, since_triton

pytestmark = [pytest.mark.xdist_group("compiler-work"), pytest.mark.each_triton]
PROGRAM = SCRIPTS / "compiler_work.py"
UNCHANGED = (
    "fitting",
    "caught",
    "tuned",
    "read_later",
    "read_with_other_variables",
    "other_target",
    "threads",
    "twins",
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")

    def outcomes(*cases, **more):
        result = cli("run", PROGRAM, *cases, SHMEMDOCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=folder / "triton", **more)
        assert result.code == 0, result.err
        return result.json

    return outcomes


@pytest.fixture(scope="module")
def cold(run):
    return run(*UNCHANGED, "healed", "healed_without_loop", "huge")


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("stock"))}
    return json.loads(subprocess.check_output([sys.executable, PROGRAM, *UNCHANGED], env=environment))


@pytest.mark.parametrize("case", UNCHANGED)
def test_the_program_sees_what_it_would_without_run(cold, stock, case):
    assert cold[case]["saw"] == stock[case]["saw"]


@pytest.mark.parametrize(
    ("case", "layouts", "lowerings"),
    [
        ("fitting", 1, 1),
        ("caught", 1, 0),
        ("tuned", 2, 1),
        ("threads", 4, 2),
        ("twins", 3, 1),
        ("healed", 2, 1),
        ("healed_without_loop", 2, 1),
    ],
)
def test_only_what_is_loaded_is_lowered_and_only_once(cold, case, layouts, lowerings):
    assert [cold[case]["work"].get(step, 0) for step in ("layout", "llvm", "ptxas")] == [layouts, lowerings, lowerings]


def test_a_heal_keeps_as_many_stages_as_fit(cold):
    assert cold["healed"]["saw"] == 4


def test_an_autotuner_gets_one_heal_of_a_huge_kernel(cold):
    assert cold["huge"]["saw"] == 1


def test_the_next_start_does_not_measure_again(run, cold):
    cases = ("caught", "tuned", "read_later", "healed")
    assert run(*cases) == {case: {"saw": cold[case]["saw"], "work": {}} for case in cases}


@since_triton(3, 3)  # which lets the folder be named
def test_a_dump_gets_every_stage(run, cold, tmp_path):
    run("caught", TRITON_KERNEL_DUMP=1, TRITON_DUMP_DIR=tmp_path)
    assert list(tmp_path.glob("*/matmul.ptx"))


def test_a_card_that_passes_for_another_gets_its_own_binaries_and_none_from_a_cache(run, cold):
    assert run("on_another_card")["on_another_card"]["saw"] == ["=sm_90", "=sm_90"]

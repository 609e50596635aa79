"""`run` heals long grids, registers and tensor memory, with the real compiler and a stand-in for the driver."""

import json
import re

import pytest
from support import SCRIPTS, TRITON, cli, since_triton

pytestmark = pytest.mark.xdist_group("limits")
PROGRAM = SCRIPTS / "limits_healed.py"
KINDS = ("each_axis", "kept_handle", "autotuned", "own_fallback", "too_many_blocks", "swapped", "registers")
KINDS += ("registers_autotuned", "registers_to_spare", "too_many_threads")
INVALID = "Triton Error [CUDA]: invalid argument"


class Outcome:
    def __init__(self, result):
        assert result.code == 0, result.err[-4000:]
        self.err, self._launches = result.err, json.loads(result.out.splitlines()[-1])

    def __getitem__(self, kind):
        return self._launches[kind]

    def said(self, kind):
        section = self.err.partition(f"== {kind}\n")[2].partition("== ")[0]
        return re.findall(r"^shmemdoctor: (.*)", section, re.MULTILINE)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    own = {"SHMEMDOCTOR_CACHE_DIR": folder / "cache", "TRITON_CACHE_DIR": folder / "triton"}
    own["STAND_IN_COUNTS_REGISTERS"] = 1
    return lambda device, *words: Outcome(cli("run", *words, cwd=folder, STAND_IN=device, **own))


@pytest.fixture(scope="module")
def healed(run):
    return run("rtx4090", PROGRAM, *KINDS)


@pytest.mark.each_triton
def test_each_long_axis_gets_one_binary_and_other_grids_keep_theirs(healed):
    launches = healed["each_axis"]
    grids = [[2, 65535], [70000, 3], [2, 3], [65536, 1], [66000, 3], [70000, 3], [0, 70000]]
    assert [launch["grid"] for launch in launches] == grids
    binaries = [launch["binary"] for launch in launches]
    assert [binaries.index(binary) for binary in binaries] == [0, 1, 0, 1, 4, 1, 0]
    assert healed.said("each_axis")[1::2] == [f"healed note_ids: axis {axis} of its grid folded" for axis in (1, 2)]


@pytest.mark.each_triton
def test_a_kept_kernel_and_every_config_of_an_autotuner_are_folded(healed):
    assert healed["kept_handle"][0]["grid"] == [70000, 1]
    assert len({launch["binary"] for launch in healed["autotuned"]}) == 2
    assert healed["autotuned"][-1]["grid"] == [80000, 1]


@pytest.mark.each_triton
def test_a_swapped_kernel_is_folded_from_what_was_written(healed):
    before, after = healed["swapped"]
    assert (after["grid"], after["shared"]) == ([66000, 1], before["shared"])
    assert "B swapped, axis 1 of its grid folded" in healed.said("swapped")[-1]


def test_a_program_with_a_way_of_its_own_gets_the_error(healed):
    assert [launch["binary"] for launch in healed["own_fallback"]] == [healed["each_axis"][0]["binary"]]
    assert "its caller catches that" in healed.said("own_fallback")[0]


def test_a_grid_that_no_fold_reaches_keeps_its_error_and_gets_the_reason(healed):
    assert healed["too_many_blocks"] == [INVALID]
    assert "more than the 2147483647 blocks" in healed.said("too_many_blocks")[-1]


@pytest.mark.each_triton
def test_registers_are_capped_once_and_only_where_they_are_too_many(healed):
    assert len(healed["registers"]) == 2
    started, done = healed.said("registers")
    assert re.search(r"needs \d+ registers for each of 1024 threads, and the GPU has 64", started)
    assert done.startswith("healed softmax: at most 64 registers a thread")
    assert {launch["binary"] for launch in healed["registers_autotuned"]} == {healed["registers"][0]["binary"]}
    assert (len(healed["registers_to_spare"]), healed.said("registers_to_spare")) == (1, [])


@pytest.mark.each_triton
def test_more_threads_than_any_block_has_keep_their_error(healed):
    (error,) = healed["too_many_threads"]
    assert ("out of resource: threads" if TRITON >= (3, 4) else "too many resources") in error
    assert "no block can have more than 1024 threads" in healed.said("too_many_threads")[-1]


@pytest.mark.download
@pytest.mark.exhaustive
@since_triton(3, 6)
def test_clusters_scratch_specialised_warps_and_tensor_memory_on_blackwell(run):
    healed = run("b200", PROGRAM, "clusters", "scratch", "specialised", "tensor_memory_stages")
    assert healed["clusters"] == [INVALID]
    assert "would break up its clusters" in healed.said("clusters")[-1]
    assert healed["scratch"][0]["grid"] == [70000, 1]
    assert "at most 168 registers a thread" in healed.said("specialised")[-1]
    started, done = healed.said("tensor_memory_stages")
    assert "needs 1024 columns of tensor memory, and the GPU has 512" in started
    assert done.endswith("stages 2 -> 1")


@pytest.mark.download
@pytest.mark.exhaustive
@since_triton(3, 6)
def test_a_total_too_large_for_tensor_memory_gets_older_instructions(run):
    healed = run("b200", PROGRAM, "tensor_memory", "tensor_memory_autotuned")
    for kind in ("tensor_memory", "tensor_memory_autotuned"):
        assert "older matrix instructions. The last bits may differ" in healed.said(kind)[-1]
        assert healed[kind][-1]["binary"]
    compiled = run("b200", SCRIPTS / "limits_static.py", "large_total")
    assert (len(compiled["large_total"]), "older matrix instructions" in compiled.err) == (1, True)


@pytest.mark.download
@pytest.mark.exhaustive
def test_a_heal_of_shared_memory_caps_the_registers_too(run):
    healed = run("rtx4090", PROGRAM, "registers_and_stages")
    assert re.search(r"stages 9 -> \d.*at most 64 registers", healed.said("registers_and_stages")[-1])
    assert healed["registers_and_stages"][0]["binary"]


def test_a_missing_dtype_gets_its_reason_and_no_try(run):
    healed = run("t4", PROGRAM, "fp8", "bf16")
    for kind in ("fp8", "bf16"):
        (line,) = healed.said(kind)
        assert re.match(rf"\w+ has no heal, because the GPU lacks {kind}.*Instead, use torch.float16", line)


def test_inductors_static_launcher_is_folded_and_held_to_tensor_memory(run):
    pytest.importorskip("torch._inductor.runtime.static_triton_launcher")
    healed = run("b200", SCRIPTS / "limits_static.py", "long_grid", "tensor_memory")
    first, ordinary, later = healed["long_grid"]
    assert [first["grid"], ordinary["grid"], later["grid"]] == [[70000, 2], [2, 5], [80000, 2]]
    assert first["binary"] == later["binary"] != ordinary["binary"]
    assert ordinary["way"] == "fast"
    assert healed["tensor_memory"] == [1]

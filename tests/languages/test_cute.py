"""CuTe DSL, with its real compiler. These download: `pytest -m download`.

SHMEMDOCTOR_TEST_CUTE names another release than the first that is known to work.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import SCRIPTS, Batch, cli, edit, line_of, pytest_in, write_script

from shmemdoctor.languages.cute.internals import KNOWN_TO_WORK
from shmemdoctor.model import Report
from shmemdoctor.report import View, render

pytestmark = [pytest.mark.download, pytest.mark.xdist_group("cute")]

VERSION = os.environ.get("SHMEMDOCTOR_TEST_CUTE") or KNOWN_TO_WORK[0]
# Before 4.9, a kernel that allocates too much compiles, and the driver refuses it.
COMPILER_REFUSES = tuple(map(int, VERSION.split(".")[:2])) >= (4, 9)
REFUSAL = "CompilerDiagnosticError" if COMPILER_REFUSES else "DSLCudaRuntimeError"
REQUIREMENTS = [
    *(f"nvidia-cutlass-dsl{part}=={VERSION}" for part in ("", "-libs-base", "-libs-core", "-libs-cu12")),
    *("cuda-bindings==12.9.11", "cuda-pathfinder==1.10.2", "apache-tvm-ffi==0.1.12"),
]
IMPORTS = """
import contextlib
from cute_kernels import *
from cutlass.cute.runtime import *
from cutlass.base_dsl.common import DSLCudaRuntimeError
from cutlass.base_dsl.compiler import CompilerDiagnosticError
t = from_dlpack(x := ones())
fake = make_fake_compact_tensor(cutlass.Float32, (cute.sym_int(),))
"""
# Importing the DSL is the slow part, so each table is one script. A float takes 4 B, and an RTX 4090 has 101376.
FITTING = {
    "flip_rows(t, 2)": [("fits", 280)],
    "flip(t, 25344)": [("fits", 101376)],
    "for _ in range(3): flip(t, 65)": [("fits", 260)],
    "flip(t, 66, 264)": [("fits", 264)],
    "flip_static(t, 2048, 90000)": [("fits", 98192)],
    "cute.compile(flip, t, 67)(t)": [("fits", 268)],
    "u = from_dlpack(x, enable_tvm_ffi=True); cute.compile(flip, u, 68, options='--enable-tvm-ffi')(u)": [
        ("fits", 272)
    ],
    "assert t.memspace.name == 'gmem'; y = ones(); flip(t, 69); assert y.sum() == 64": [("fits", 276)],
}
FAILING = {
    "flip(t, 30000)": [("fails", 120000)],
    "flip(t, 64, 101377)": [("fails", 101377)],
    "flip_static(t, 2048, 100000)": [("fails", 108192)],
    "flip_static(t, 20000)": [("broken", None)],
    "flip_twice(t, 128, 110000)": [("fits", 256), ("fails", 110000)],
    "flip_twice(t, 30001)": [("fails", 120004), ("incomplete", None)]
    if COMPILER_REFUSES
    else [("fits", 256), ("fails", 120004)],
    "cute.compile(flip, t, 64, 110001)(t)": [("fails", 110001)],
    "cute.compile(flip, t, 30002)": [("fails", 120008)],
    "cute.compile(flip, t, 64, 110002)": [("fails", 110002)],
    "cute.compile(flip, fake, 64, 110003, options='--enable-tvm-ffi')(x)": [("fails", 110003)],
    "with contextlib.suppress(Exception): flip(t, 30003)": [("fails", 120012)],
}
if COMPILER_REFUSES:  # the script gets the error, and so never makes the second launch
    CAUGHT = "with contextlib.suppress(CompilerDiagnosticError): flip(t, 30004); flip(t, 64, 110004)"
    FAILING[CAUGHT] = [("fails", 120016)]
ON_H100 = {
    "flip(t, 30000)": [("fits", 120000)],
    "flip_static(t, 2048, 100000)": [("fits", 108192)],
    "flip(t, cutlass.utils.HardwareInfo().get_device_multiprocessor_count())": [("fits", 528)],
    "flip(t, cutlass.utils.HardwareInfo().get_max_active_clusters(2))": [("fits", 264)],
}
REFUSED_ON_H100 = {
    "flip_as(t, 64, how(grid=(16, 1, 1), cluster=(16, 1, 1)))": [("fits", 256)],
    "flip_as(t, 66, how(grid=(3, 1, 1), cluster=(2, 1, 1)))": [("fails", 2)],
    "flip_as(t, 71, how(grid=(1, cutlass.Int32(70000), 1)))": [("fails", 70000)],
    "flip_as(t, 72, how(block=(1, 1, 128)))": [("fails", 128)],
    "flip_as(t, 73, how(grid=(9000, 1, 1), cooperative=True))": [("fails", 9000)],
}
MEASURED = {"fitting": FITTING, "failing": FAILING, "h100": ON_H100, "refused": REFUSED_ON_H100}
# Each line, with words of its gap.
GAPS = {
    "flip_with(t, 4096)": "only known at run time",
    "flip(t, 1000, 100)": "allocates more than the 100 B",
    "cute.compile(flip, t, 64, options='--gpu-arch sm_90a')(t)": "for sm_90a, not sm_89",
    "with contextlib.suppress(Exception): flip(t, 'many')": "since CuTe DSL raised",
    "with contextlib.suppress(Exception): cute.compile(flip, t, 64).dump_to_object('flip')": "dump_to_object",
    "with contextlib.suppress(Exception): cute.runtime.load_module('flip.o')": "compiled earlier",
    "cutlass.cutlass_dsl.CuTeDSL._get_dsl().envar.dryrun = True; flip(t, 64)": "in the usual way",
}
OUTPUTS = """
from shmemdoctor.tensors import marks
a, b, c, unused = (ones() for _ in range(4))
flip(from_dlpack(a), 64)
cute.compile(flip, fake, 64, options="--enable-tvm-ffi")(b)
compiled = cute.compile(flip, packed := from_dlpack(c), 64)
compiled.to(None).run_compiled_program(compiled.generate_execution_args(packed)[0])
print("marked:", [bool(marks.origins_of([marks.storage_of(one)])) for one in (a, b, c, unused)])
if a[0] > 1: overflow()
"""
CACHES = """
import os
print("caches:", os.environ["QUACK_CACHE_ENABLED"], os.environ["FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"])
print("tunes anew:", os.environ["QUACK_FORCE_CACHE_UPDATE"])
"""
FALLBACK = "with contextlib.suppress(DSLCudaRuntimeError): flip(t, 64, 110005); flip(t, 64, 110006)"
MOVED_HOOK = """
from shmemdoctor.languages.cute import internals
internals._HOOKS["cutlass:gone"] = set()
"""
ON_MOVED_HOOK = "flip(t, 64)\ncute.compile(flip, t, 65)(t)\nprint('the end')"


@pytest.fixture(scope="module", autouse=True)
def installed(tmp_path_factory):
    folder = Path(os.environ.get("SHMEMDOCTOR_TEST_DOWNLOADS") or tmp_path_factory.mktemp("dsl"), f"cute-{VERSION}")
    if not folder.exists():
        install = ["-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([sys.executable, *install, *REQUIREMENTS], check=True)
    paths = [folder, folder / "nvidia_cutlass_dsl" / "dsl_packages"]  # its .pth file is not read there
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)), prepend=os.pathsep)
        patch.setenv("CUTE_DSL_CACHE_DIR", str(tmp_path_factory.mktemp("dsl_cache")))
        patch.setenv("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
        yield


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    bodies = {name: "\n".join(lines) + "\n" for name, lines in {**MEASURED, "gaps": GAPS}.items()}
    bodies |= {"outputs": CACHES + FALLBACK + OUTPUTS, "amd": "flip(t, 64)"}
    scripts = {name: IMPORTS + body for name, body in bodies.items()}
    scripts["moved"] = MOVED_HOOK + IMPORTS + ON_MOVED_HOOK
    return Batch(tmp_path_factory.mktemp("cute"), scripts, devices={"h100": "h100", "refused": "h100", "amd": "mi300x"})


def launches_from(batch, name, line):
    caller = f"_script.py:{batch.paths[name].read_text().splitlines().index(line) + 1}"
    return [launch for launch in batch[name].launches if launch.caller.endswith(caller)]


@pytest.mark.parametrize(("name", "line"), [(name, line) for name, lines in MEASURED.items() for line in lines])
def test_each_launch_is_measured_to_the_byte(batch, name, line):
    found = [(launch.verdict, launch.required) for launch in launches_from(batch, name, line)]
    assert found == MEASURED[name][line], batch.output[name]


def test_a_launch_that_is_too_large_has_the_heal_that_run_makes(tmp_path):
    body = IMPORTS + "flip(t, 30000); flip_static(t, 2048, 100000)\n"
    body += "cute.compile(flip, t, 30001, options='--gpu-arch sm_80')(t)"
    allocating, static, for_a100 = Batch(tmp_path, {"large": body}, heals=True)["large"].launches
    assert (allocating.heal.shared, allocating.heal.swapped) == (100544, 19456)
    assert (static.heal, "only its static arrays" in static.unhealed) == (None, True)
    assert (for_a100.heal, "compiled for sm_80" in for_a100.unhealed) == (None, True)


def test_a_grid_that_the_host_works_out_is_named_as_unchecked(batch):
    assert [launch.unchecked for launch in batch["fitting"].launches][:2] == [("grid",), ()]


def test_what_is_measured_leaves_no_gap(batch):
    assert [(batch[name].gaps, batch[name].warnings) for name in MEASURED] == [((), ())] * len(MEASURED)
    assert [batch[name].verdict for name in ("fitting", "h100")] == ["fits", "fits"]


@pytest.mark.parametrize("words", GAPS.values())
def test_what_is_not_measured_is_a_gap(batch, words):
    (gap,) = [gap for gap in batch["gaps"].gaps if words in gap.message]
    assert "\x1b" not in gap.message
    assert (batch["gaps"].verdict, len(batch["gaps"].gaps)) == ("incomplete", len(GAPS))


def test_an_amd_gpu_is_a_gap(batch):
    (gap,) = batch["amd"].gaps
    assert (batch["amd"].verdict, "only for NVIDIA GPUs" in gap.message) == ("incomplete", True)


def test_a_release_whose_hook_has_moved_is_one_gap_that_names_those_that_work(batch):
    (gap,) = batch["moved"].gaps
    assert (batch["moved"].verdict, " or ".join(KNOWN_TO_WORK) in gap.advice) == ("incomplete", True)
    assert "the end" in batch.output["moved"]


def test_a_library_finds_nothing_that_an_earlier_run_has_left(batch):
    assert "caches: 0 0\ntunes anew: 1" in batch.output["outputs"]


def test_a_script_that_catches_the_drivers_error_gets_it(batch):
    (warning,) = batch["outputs"].warnings
    assert (warning.code, "110005" in warning.message) == ("handled-overflow", True)
    assert launches_from(batch, "outputs", FALLBACK) == []


def test_what_a_kernel_may_write_is_not_computed(batch):
    assert "marked: [True, True, True, False]" in batch.output["outputs"]
    assert [gap.code for gap in batch["outputs"].gaps] == ["uncomputed-value"]


def test_a_launch_points_at_its_own_line(batch):
    first, second = launches_from(batch, "failing", "flip_twice(t, 128, 110000)")
    assert first.site.endswith(line_of(SCRIPTS / "cute_kernels.py", "# first"))
    assert second.site.endswith(line_of(SCRIPTS / "cute_kernels.py", "# second"))
    assert (second.kernel, second.language, second.version, second.available) == ("allocating", "cute", VERSION, 101376)


@pytest.mark.parametrize("form", ["text", "markdown", "html", "sarif", "junit", "github"])
def test_a_report_claims_no_search_and_gives_no_advice_for_triton(batch, form):
    text = " ".join(render(Report((batch["failing"],)), form, View()).split())
    assert f"{'allocates' if COMPILER_REFUSES else 'its launch,'} by 18624 B" in text
    assert [word for word in ("num_stages", "OutOfResources", "--triton", "safe setting", "\x1b") if word in text] == []


def test_the_error_is_the_dsls_own(batch):
    error = batch["failing"].launches[0].error
    ending = "120000 exceeds the accessible capacity 101376" if COMPILER_REFUSES else "cudaErrorInvalidValue (1)"
    assert (error.partition(":")[0], error.endswith(ending)) == (REFUSAL, True)


def test_a_sweep_measures_each_value(tmp_path):
    script = write_script(tmp_path, IMPORTS + "import sys\nflip(t, int(sys.argv[1]))")
    flags = "-d", "rtx4090", "--sweep", "N=70,30070", "--format", "json"
    result = cli("check", *flags, script, "{N}", cwd=tmp_path)
    found = [(one["verdict"], one["required"]) for run in result.json["runs"] for one in run["launches"]]
    assert (result.code, found) == (1, [("fits", 280), ("fails", 120280)])


def test_a_second_check_compiles_only_what_has_changed(tmp_path):
    lines = (
        "import pathlib",
        "from cutlass._mlir.passmanager import PassManager",
        "def run(manager, module, run=PassManager.run):",
        "    if 'cute' in str(manager): print(end='.', file=open('passes', 'a'))",
        "    run(manager, module)",
        "PassManager.run = run",
        "same = cute.compile(flip, fake, 71, options='--enable-tvm-ffi')",
        "pathlib.Path('lowered').write_text(str(same.ir_module))",
        "cute.compile(flip_static, t, 1000)(t)",
        "cute.compile(flip, t, 72, options='--opt-level 3')(t)",
        "assert cute.compile(flip, t, 73, options='--keep-ptx --dump-dir .').__ptx__",
    )
    script = write_script(tmp_path, IMPORTS + "\n".join(lines))

    def check():
        (run,) = cli("check", "-d", "rtx4090", "--allow-write=.", "--format=json", script, cwd=tmp_path).json["runs"]
        passes, lowered = ((tmp_path / name).read_text() for name in ("passes", "lowered"))
        for path in (tmp_path / "passes", *tmp_path.glob("*.ptx")):
            path.unlink()
        return run["verdict"], [launch["required"] for launch in run["launches"]], len(passes), lowered

    *first, lowered = check()
    assert first == ["fits", [284, 4000, 288, 292], 4]
    edit(script, "t, 1000", "t, 2000")
    edit(script, "level 3", "level 2")
    assert check() == ("fits", [284, 8000, 288, 292], 3, lowered)  # those two, and the one that writes a file


def test_a_baseline_knows_a_failure_until_it_grows(tmp_path):
    script = write_script(tmp_path, IMPORTS + "flip(t, 64, 110000)\nflip(t, 65, 110001)")
    cli("check", "-d", "rtx4090", "--write-baseline", "known.json", script, cwd=tmp_path)
    edit(script, "110001", "200000")
    result = cli("check", "-d", "rtx4090", "--baseline", "known.json", "--format", "json", script, cwd=tmp_path)
    assert [launch["ruling"]["outcome"] for launch in result.json["runs"][0]["launches"]] == ["known", "grown"]


def test_the_pytest_plugin_fails_each_test_that_makes_the_launch(tmp_path):
    tests = [f"def test_{name}(): flip(t, 64, {smem})\n" for name, smem in (("a", 256), ("b", 110000), ("c", 110000))]
    write_script(tmp_path, IMPORTS + "".join(tests), "test_flips.py")
    result = pytest_in(tmp_path, "--shmem-device", "rtx4090")
    assert (result.code, "2 failed, 1 fit" in result.out) == (1, True), result.out + result.err


def test_run_swaps_what_is_too_large_and_leaves_the_rest(tmp_path):
    command = [sys.executable, SCRIPTS / "cute_healed.py"]
    for start in ("healed allocating: ", "healed allocating as remembered: "):
        done = subprocess.run(
            command, env=os.environ | {"SHMEMDOCTOR_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True
        )
        assert (done.returncode, done.stderr.count(start)) == (0, 4), done.stderr
        seen = json.loads(done.stdout.splitlines()[-1])
        left = [seen.pop(name) for name in ("fits", "caught", "other_target", "undersized")]
        assert left == [[101376], [110001], [110002 + 1024], REFUSAL if COMPILER_REFUSES else [110000]]
        assert seen["second"][0] == 256
        assert all(100000 < needs[-1] <= 101376 for needs in seen.values()), seen
        assert "allocates more than its launch asks for" in done.stderr

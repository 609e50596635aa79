"""Whatever a script or the compiler does: a clear verdict, earlier findings kept, valid JSON, no process left."""

import pytest
from support import Batch, cli, line_of, write_script

ENDINGS = {
    "segfault": ("import ctypes; ctypes.string_at(0)  # here", "SIGSEGV"),
    "exit": ("os._exit(0)  # here", "exited with status 0 before its end"),
    "status": ("sys.exit(4)  # here", "exited with status 4"),
    "hang": ("time.sleep(600)  # here", "did not finish in 8 s"),
    "flood": ("while True: print('{' * 1000)  # here", "did not finish in 8 s"),
    "stdin": ("input()  # here", "EOFError"),
}


def check(script, *options):
    result = cli("check", "-d", "a100", "--format", "json", *options, script.name, cwd=script.parent, stdin=b"mine\n")
    assert result.survivors == []
    return result, result.json["runs"][0]


@pytest.mark.parametrize("name", ENDINGS)
def test_a_script_that_ends_badly(tmp_path, name):
    ending, reason = ENDINGS[name]
    script = write_script(tmp_path, f"copied(torch.ones(64, device='cuda'))\n{ending}")
    result, run = check(script, "--timeout", "8")
    assert (result.code, run["verdict"], [launch["verdict"] for launch in run["launches"]]) == (
        3,
        "incomplete",
        ["fits"],
    )
    (gap,) = run["gaps"]
    assert gap.startswith(line_of(script, "# here"))
    assert reason in gap
    assert len(result.err) < 2 << 20


def test_a_script_that_changes_folder_and_closes_its_descriptors(tmp_path):
    script = write_script(tmp_path, "os.chdir('/')\nos.closerange(3, 1024)\ncopied(torch.ones(64, device='cuda'))")
    result, run = check(script)
    assert (result.code, run["verdict"]) == (0, "fits")


ENDLESS = """
    @triton.jit
    def endless(x):
        for index in tl.static_range(10**8):
            tl.store(x + index, tl.load(x + index) + 1)
    x = torch.ones(64, device="cuda")
    copied(x)
    endless[(1,)](x)
"""


def test_a_kernel_that_hangs_the_compiler(tmp_path):
    result, run = check(write_script(tmp_path, ENDLESS), "--timeout", "8")
    assert (result.code, [launch["verdict"] for launch in run["launches"]]) == (3, ["fits", "incomplete"])
    assert run["launches"][1]["problem"]["kind"] == "timeout"
    assert run["launches"][1]["configs"][0]["shared"] is None


ABORTING = """
    @triton.jit
    def aborting(x, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        value = tl.load(x + at)
        if BLOCK == 256:
            value = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r", [value], tl.float32, True, 1)
        tl.store(x + at, value)
    x = torch.ones(256, device="cuda")
    triton.autotune([triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 256})], key=[])(aborting)[(1,)](x)
"""


def test_a_kernel_that_aborts_the_compiler_late_is_found_by_confirm(tmp_path):
    result, run = check(write_script(tmp_path, ABORTING), "--confirm")
    (launch,) = run["launches"]
    assert (result.code, launch["verdict"], [config["fits"] for config in launch["configs"]]) == (
        1,
        "broken",
        [True, False],
    )
    assert launch["problem"]["stage"] in ("llir", "ptx")
    assert 0 < len(launch["problem"]["message"].splitlines()) < 8


def test_quick_stops_at_the_first_fit_and_says_so(tmp_path):
    (launch,) = (run := Batch(tmp_path, {"quick": ABORTING}, thoroughness="quick")["quick"]).launches
    assert (run.verdict, run.exhaustive) == ("fits", False)
    assert [(config.measured, config.fits) for config in launch.configs] == [("allocation", True), (None, None)]

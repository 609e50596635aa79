"""What a reader is told, and in which order."""

import os
import pty
import re
import subprocess
from dataclasses import replace

import pytest
from support import COMMAND, ROOT, cli, write_script

from shmemdoctor.devices import find_device
from shmemdoctor.model import (
    CaseNote,
    Cause,
    Config,
    Edit,
    Fix,
    Heal,
    Launch,
    Notice,
    Patch,
    Portable,
    Recipe,
    Refusal,
    Report,
    Run,
    Usage,
)
from shmemdoctor.report import View, render

pytestmark = pytest.mark.quick
WRITTEN = {"BM": 128, "num_stages": 7}
HEAL = Heal(98304, 1, 7, swapped=32768, space=4 << 20)
RECIPE = Recipe("product", "a.py", "", "", "", 0, {}, {})


def fix(shared=49152, basis="schedule", **change):
    was = {name: WRITTEN[name] for name in change}
    edits = (Edit("a.py:9", f"pass {change}"),)
    return Fix({**WRITTEN, **change}, shared, "compiled", was, edits=edits, recipe=RECIPE, basis=basis)


def launch(required=131160, closest=None, verdict="fails", **fields):
    resource = fields.pop("resource", "shared_memory" if verdict == "fails" else None)
    fields = {"site": "a.py:9", "search": "complete", "configs": (Config(WRITTEN, required),), **fields}
    return Launch("product", verdict=verdict, resource=resource, required=required, closest=closest, **fields)


def run(name, *launches, **fields):
    device = find_device(name)
    own = tuple(replace(one, available=one.available or device.shared_memory) for one in launches)
    verdict = "fails" if any(one.verdict == "fails" for one in own) else "fits"
    return Run("a.py", device, "3.8.0", verdict, launches=own, **{"command": ("python", "a b.py"), **fields})


def shown(*runs, form="text", verbose=False, **fields):
    return render(Report(runs, **fields), form, View(verbose=verbose))


def flat(text):
    return " ".join(text.split())


@pytest.mark.parametrize("form", ["text", "markdown", "html"])
def test_the_heal_comes_first_then_the_edit_then_the_reasons(form):
    text = shown(run("l4", launch(closest=fix(BM=64), heal=HEAL, causes=(Cause("fp32", "wide tiles"),))), form=form)
    body = flat(text.partition("</header>")[2] or text)
    parts = (
        "run -- python",
        "1 stage instead of 7 and 32 KiB swapped",
        "(?i)faster",
        r"BM 128 (→|&#8594;) 64",
        "Run your tests",
        "wide tiles",
    )
    places = [re.search(part, body).start() for part in parts]
    assert places == sorted(places)


@pytest.mark.parametrize("form", ["text", "github", "junit", "sarif"])
@pytest.mark.parametrize("basis", ["schedule", "option", "code", "code_and_test", "doubted", "test", "vouched"])
def test_no_edit_is_said_to_keep_the_result(form, basis):
    text = flat(shown(run("l4", launch(closest=fix(1, basis, BM=64), heal=HEAL)), form=form))
    assert ("Run your tests" in text, "shmemdoctor run" in text, "the same" in text) == (True, True, False)


def test_a_gpu_with_no_heal_is_not_covered_by_the_heal_of_another():
    text = flat(shown(run("l4", launch(heal=HEAL)), run("mi300x", launch(unhealed="it has no swap"))))
    assert "On L4: The kernel is rebuilt" in text
    assert "cannot heal it on MI300X, because it has no swap" in text


def test_a_kernel_whose_error_is_caught_is_named_in_the_command():
    assert "run --always product -- python" in shown(run("l4", launch(heal=replace(HEAL, is_caught=True))))


def test_a_fix_names_the_config_that_it_starts_from():
    configs = Config({**WRITTEN, "BM": 512}, 900000), Config(WRITTEN, 131160)
    text = flat(shown(run("l4", launch(900000, fix(num_stages=4), configs=configs))))
    assert "fix: num_stages 7 → 4 in the config with BM=128. It then needs 48 KiB." in text


def test_the_command_can_be_pasted():
    assert " shmemdoctor run -- python 'a b.py'\n" in shown(run("l4", launch(heal=HEAL)))


@pytest.mark.parametrize(
    ("heal", "program", "way"), [(None, "a.py", "--retile --write-fixes"), (HEAL, "a.ipynb", "shmemdoctor.heal()")]
)
def test_run_is_advised_only_where_it_heals(heal, program, way):
    text = flat(shown(run("l4", launch(closest=fix(BM=64), heal=heal), program=program)))
    assert (way in text, "run -- " in text) == (True, False)


def test_a_fix_that_only_an_edit_can_make_names_no_command():
    text = shown(run("l4", launch(closest=replace(fix(num_stages=4), recipe=None))))
    assert ("shmemdoctor run" in text, "at a.py:9" in text) == (False, True)


def test_settings_that_were_ruled_out_take_one_line():
    refusals = tuple(Refusal({"BM": n}, {"BM": 128}, 1, "is not safe: reason") for n in range(30))
    failing = run("l4", launch(closest=fix(num_stages=4), rejected=refusals[:20], unproven=refusals[20:]))
    assert ("reason" in shown(failing), "30 settings that were ruled out" in shown(failing)) == (False, True)
    assert shown(failing, verbose=True).count("is not safe: reason") == 30


@pytest.mark.parametrize(("form", "entry"), [("text", "error["), ("markdown", "error["), ("html", "<article")])
def test_one_failure_on_several_gpus_is_one_entry(form, entry):
    runs = [run("t4", launch(closest=fix(num_stages=2))), run("l4", launch(140000, fix(num_stages=4)))]
    text = shown(*runs, run("h100", launch(verdict="fits")), form=form).replace("&#8594;", "→")
    assert text.count(entry) == 1
    assert re.search(r"(?s)T4.{1,200}7 → 2.{1,200}L4.{1,200}7 → 4.{1,200}H100.{1,200}fits as written", text)


def test_a_gpu_with_no_fix_is_not_covered_by_the_fix_of_another():
    text = flat(shown(run("l4", launch(closest=fix(num_stages=4))), run("t4", launch(least=70000))))
    assert "fix: It depends on the GPU." in text
    assert "T4 64 KiB 128.1 KiB no fix was found" in text
    assert "On T4: No safe setting fits. The smallest that was tried needs 68.4 KiB." in text


def test_a_weak_fix_is_marked_beside_a_strong_one():
    text = flat(
        shown(run("l4", launch(closest=fix(num_stages=4))), run("t4", launch(closest=fix(1, "vouched", BM=16))))
    )
    assert ("BM 128 → 16 (NO EVIDENCE)" in text, "confirm each change" in text) == (True, False)


def test_a_size_that_needs_more_than_the_largest_keeps_its_own_fix():
    largest = launch(110000, fix(num_stages=6), grid=(99,), signature="unaligned")
    smaller, needier = launch(105000, fix(num_stages=5), grid=(2,)), launch(200000, fix(num_stages=3), grid=(1,))
    text = flat(shown(run("l4", largest, smaller, needier)))
    assert [f"7 → {stages}" in text for stages in (6, 5, 3)] == [True, False, True]
    assert "needs up to 195.4 KiB" in text


def test_launches_with_other_constants_are_named_by_them():
    launches = (launch(110000 + n, fix(num_stages=n // 64), constants={"HEAD": n}) for n in (128, 256))
    assert re.search(r"HEAD=128 .* 7 → 2.*\n.*HEAD=256 .* 7 → 4", shown(run("l4", *launches)))


def test_a_setting_for_all_gpus_is_that_of_the_launch_that_is_shown():
    def sizes(stages):
        return launch(closest=fix(num_stages=1), grid=(1,)), launch(closest=fix(num_stages=stages), grid=(9,))

    settings = tuple(
        Portable(
            "a.py", "3.8.0", "product", "a.py:9", {**WRITTEN, "num_stages": stages}, {"T4": 1, "L4": 1}, number=number
        )
        for number, stages in enumerate((1, 2))
    )
    text = flat(shown(run("t4", *sizes(2)), run("l4", *sizes(4)), portable=settings))
    assert re.findall(r"One setting fits on all [^:]*: ([^.]*)", text) == ["num_stages 7 → 2"]


def test_a_setting_is_not_said_to_fit_a_gpu_that_never_made_the_launch():
    setting = Portable(
        "a.py", "3.8.0", "product", "a.py:9", {**WRITTEN, "num_stages": 4}, {"L4": 1, "A100": 1}, None, 0
    )
    runs = [run(name, launch(200000, fix(num_stages=4))) for name in ("l4", "a100")]
    assert "The fix fits on L4, A100." in flat(shown(*runs, run("t4"), portable=(setting,)))


def test_each_edit_names_its_own_gpu_and_launch():
    def heads(*stages):
        return [launch(closest=fix(num_stages=n), constants={"H": h}) for h, n in enumerate(stages, 1)]

    text = flat(shown(run("l4", *heads(3, 2)), run("t4", *heads(2, 1))))
    edits = re.findall(r"The edit for (.*?), launch H=(\d), is at a.py:9: pass {'num_stages': (\d)}", text)
    assert (edits, "the other edits" in text) == ([("L4", "1", "3"), ("L4", "2", "2"), ("T4", "1", "2")], True)


def test_a_tile_that_needs_tune_is_not_left_to_run():
    assert "run --fixes fixes.toml" in shown(run("l4", launch(closest=fix(1, "vouched", BM=16))))


@pytest.mark.parametrize(
    ("fields", "warning"),
    [({"closest": fix(1, "vouched", BM=16)}, "NO EVIDENCE"), ({"remedy": "call set_allocator"}, "call set_allocator")],
)
def test_the_largest_size_hides_no_warning_about_a_smaller(fields, warning):
    largest = launch(closest=fix(num_stages=4), grid=(9,))
    assert warning in flat(shown(run("l4", largest, replace(largest, grid=(1,), signature="other", **fields))))


def test_what_holds_for_one_gpu_is_not_said_of_another():
    text = flat(shown(run("l4", launch()), run("t4", launch(search="cut_short"))))
    assert "On L4: No safe setting fits. On T4: The search was cut short" in text
    ran = replace(fix(num_stages=4), evidence="executed")
    assert "ran correctly" not in shown(run("l4", launch(closest=ran)), run("t4", launch(closest=fix(num_stages=4))))


def test_a_launch_with_no_fix_is_never_cut_from_a_long_table():
    launches = [launch(closest=fix(num_stages=4) if n < 20 else None, constants={"H": n}) for n in range(21)]
    text = flat(shown(run("l4", *launches)))
    assert "H=20 99 KiB 128.1 KiB no fix was found" in text
    assert "That still leaves a failure of product (a.py:9) on L4." in text


def test_several_failures_are_listed_first_with_one_command():
    text = shown(run("l4", launch(closest=fix(num_stages=4), heal=HEAL), launch(heal=HEAL, site="a.py:20")))
    head = text.partition("error[")[0]
    assert all(
        part in head
        for part in ("(a.py:9): run heals it; edit: num_stages 7 → 4", "(a.py:20): run heals it\n", "run -- ")
    )
    assert text.count("run -- ") == 1


def test_every_table_gives_a_launch_the_same_figure():
    first = launch(110000, fix(num_stages=4), site="a.py:3")
    runs = [run(name, first, launch(closest=fix(num_stages=n)), sweep={"N": "1"}) for name, n in (("t4", 2), ("l4", 4))]
    text = shown(*runs)
    assert re.search(r"T4 +64 KiB +128.1 KiB", text)
    assert re.search(r"product #2 +✗ 128.1 +✗ 128.1", text)
    assert re.search(r"N=1 +✗ 128.1 +✗ 128.1", text)


@pytest.mark.parametrize("form", ["text", "markdown", "html"])
def test_a_figure_stands_against_its_own_limit(form):
    usage = Usage(0, None, None, None, None, 0)
    static = launch(50000, available=49152, usage=usage, causes=(Cause("static-limit", ""),))
    heap = launch(32 << 20, available=8 << 20, resource="device_heap", usage=usage)
    runs = replace(run("h100", static), subject="static"), replace(run("h100", heap), subject="heap")
    text = flat(shown(*runs, form=form, command="scan")).replace("&#10007;", "✗")
    assert re.findall(r"✗ (\(\w\)|\d+)", text) == ["(a)", "(b)"]
    assert "(a) needs 48.9 KiB, and the limit for arrays of a fixed size is 48 KiB" in text
    assert "(b) needs 32 MiB of heap, and the limit is 8 MiB" in text


def test_a_scan_that_did_not_search_gives_the_cases_own_advice():
    case = CaseNote("a.py", "Title", "", "", "Use fewer stages.")
    text = shown(run("l4", launch(search="skipped")), command="scan", cases=(case,))
    assert ("usual fix: Use fewer stages." in text, "--quick" in text) == (True, False)
    assert "was not compiled in this scan" in text


def test_a_patch_names_the_gpus_on_which_its_kernel_still_fails():
    fixed, patch = run("l4", launch(closest=fix(num_stages=4))), Patch("a.patch", "", ("product",))
    assert "still fails: product on T4, where" in flat(shown(fixed, run("t4", launch()), patch=patch))
    assert "still fails" not in shown(fixed, run("h100", launch(verdict="fits")), patch=patch)


def test_only_a_whole_check_says_that_no_patch_is_needed():
    whole, patch = run("l4", launch(verdict="fits")), Patch("a.patch", "", ())
    cut_short = replace(whole, verdict="incomplete", gaps=(Notice("script-died", "the script died"),))
    assert "because nothing needs a change" in flat(shown(whole, patch=patch))
    assert "no failure was seen, but not everything was checked" in flat(shown(cut_short, patch=patch))


def test_eight_gpus_share_one_table_at_80_columns():
    names = ("t4", "a100", "rtx3090", "l4", "rtx4090", "h100", "b200", "rtx5090")
    text = shown(
        *(replace(run(name, launch(300000)), subject="a-case-with-a-long-name") for name in names), command="scan"
    )
    assert (text.count("available"), max(map(len, text.splitlines())) <= 80) == (1, True)


def test_made_up_numbers_are_named_once_and_first(tmp_path):
    script = write_script(tmp_path, "print('loss 3'); overflow()")
    result = cli("check", "--quick", "-d", "t4,l4", script, "--size", "2")
    assert result.err.count("made up") == 1
    assert result.err.index("made up") < result.err.index("loss 3")


def test_the_command_is_the_one_that_was_checked(tmp_path):
    write_script(tmp_path, "overflow()")
    assert (
        " shmemdoctor run -- python -m script 'a b'\n"
        in cli("check", "-d", "l4", "-m", "script", "a b", cwd=tmp_path).out
    )


def test_scan_fills_its_table_in_a_terminal_as_results_come(tmp_path):
    scan = "import pathlib, shmemdoctor.cli, shmemdoctor.known_cases.registry as r; "
    scan += f"r._shipped = lambda: pathlib.Path({str(ROOT / 'cases/device-heap')!r}); shmemdoctor.cli.main()"
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "80"}
    with subprocess.Popen([COMMAND[0], "-c", scan, "scan", "-o", tmp_path / "out"], stderr=theirs, env=environment):
        os.close(theirs)
        seen = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):
            while True:
                seen += terminal.read(4096)
    rows = [line.count("(a)") for line in seen.decode().splitlines() if "device-heap" in line]
    assert (rows[0], rows == sorted(rows), rows[-1]) == (1, True, (tmp_path / "out").read_text().count("✗(a)"))

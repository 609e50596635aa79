"""Each form of a launch is either edited so that it passes the right values on each GPU, or refused with a reason."""

import textwrap
import types
from dataclasses import replace

import pytest

from shmemdoctor.devices import find_device
from shmemdoctor.model import Config, Fix, Launch, Recipe, Run, Turn, Wiring
from shmemdoctor.patching.drafts import drafts_for, edited_files

pytestmark = pytest.mark.quick
HEAD = "import triton\ndef kernel(x, y, n, HEAD, TILE): pass\n"
WRITTEN = {"TILE": 64, "num_stages": 3}


def failing(
    line, changes, axes=(0,), origin="call", config=None, pre_hook=None, absent=(), reach="kernel", in_place=False
):
    was = {name: WRITTEN[name] for name in changes}
    recipe = Recipe("kernel", "a.py", "", "", "", 0, changes, was, {"HEAD": 256}, config or {}, reach=reach)
    wiring = Wiring(
        tuple(Turn(name, origin, axes * (name == "TILE")) for name in changes), (), pre_hook, absent, in_place
    )
    fix = Fix({**WRITTEN, **changes}, 1, "compiled", was, recipe=recipe, wiring=wiring, basis="code")
    launch = Launch("kernel", f"a.py:{line}", "fails", configs=(Config(WRITTEN),), closest=fix, constants={"HEAD": 256})
    return replace(launch, definition="a.py:2", autotuned=origin == "config")


def patched(tmp_path, body, by_device=None, head=HEAD, **options):
    """Returns the new source, or the reason why there is none."""
    text = head + textwrap.dedent(body)
    (tmp_path / "a.py").write_text(text)
    line = next((number for number, one in enumerate(text.splitlines(), 1) if "launcher[" in one), 1)
    runs = []
    for name, changes in (by_device or {"rtx4090": {"TILE": 16}}).items():
        launch = failing(line, changes, **options)
        launch = launch if changes else replace(launch, verdict="fits", closest=None)
        runs.append(Run("a.py", find_device(name), "3.8.0", launch.verdict, launches=(launch,)))
    drafts, left = drafts_for(runs, tmp_path)
    return left[0].reason if left else next(iter(edited_files(drafts).values())).decode()


def launched(source, device, **given):
    """Runs the patched `host`, and returns the grid and the arguments of its launch."""

    class Launcher:
        def __getitem__(self, grid):
            names = ("x", "y", "n", "HEAD", "TILE")
            return lambda *values, **named: found.update(zip(names, values, strict=False), **named, grid=grid)

    found, gpu, scope = {}, find_device(device), {"launcher": Launcher()}
    driver = types.SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_target=lambda: types.SimpleNamespace(arch=gpu.arch if gpu.is_amd else int(gpu.arch[3:])),
        utils=types.SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": gpu.shared_memory}),
    )
    scope["triton"] = types.SimpleNamespace(
        cdiv=lambda a, b: -(-a // b), runtime=types.SimpleNamespace(driver=types.SimpleNamespace(active=driver))
    )
    scope["driver"] = scope["triton"].runtime.driver
    exec(source.replace("import triton\n", "").replace("from triton.runtime import driver", ""), scope)
    scope["host"](**{"n": 100, "head": 256, **given})
    return {**found, "grid": found["grid"]({}) if callable(found["grid"]) else found["grid"]}


@pytest.mark.parametrize(
    "body",
    [
        "launcher[(triton.cdiv(n, 64), 5)](0, 0, n, head, 64)",
        "grid = (1,)\n    grid = (triton.cdiv(n, 64), 5)\n    launcher[grid](0, 0, n, head, 64)\n    n = grid = 0",
        "tile = 64; grid = ((n + tile - 1) // tile, 5)\n    launcher[grid](0, 0, n, HEAD=head, TILE=tile)",
        "tile = 64\n    grid = lambda meta: (triton.cdiv(n, tile), 5)\n    return launcher[grid](0, 0, n, head, tile)",
        "tile = 64\n    count = triton.cdiv(n, tile)\n    launcher[count, 5](0, 0, n, head, tile)\n    assert (count, tile) == (2, 64)",
        "grid = (triton.cdiv(n, 64), 5)\n    if n:\n        launcher[grid](\n            0, 0, n,\n            head, 64,\n        )",
    ],
)
def test_the_grid_follows_the_tile_only_where_it_is_changed(tmp_path, body):
    source = patched(tmp_path, f"def host(n, head):\n    {body}\n")
    calls = [launched(source, "rtx4090"), launched(source, "h100"), launched(source, "rtx4090", head=64)]
    assert [(call["TILE"], call["grid"]) for call in calls] == [(16, (7, 5)), (64, (2, 5)), (64, (2, 5))]


def test_each_gpu_gets_its_own_answer_and_one_that_fits_keeps_the_authors(tmp_path):
    answers = {
        "t4": {},
        "mi300x": {"num_stages": 1},
        "rtx4090": {"num_stages": 2},
        "a100": {},
        "b200": {"num_stages": 1},
        "h100": {},
    }
    source = patched(tmp_path, "def host(n, head):\n\tlauncher[(1,)](0, 0, n, head, 64)\n", answers)
    assert {name: launched(source, name).get("num_stages") for name in answers} == {
        name: changes.get("num_stages") for name, changes in answers.items()
    }


def test_a_setting_in_a_dictionary_is_overridden_and_left_as_it_was(tmp_path):
    body = """
        def host(n, head, config={"TILE": 64, "num_stages": 3}):
            launcher[(1,)](0, 0, n, head, **config)
            assert config["num_stages"] in (2, 3)
    """
    source = patched(tmp_path, body, {"rtx4090": {"num_stages": 1}})
    assert launched(source, "rtx4090")["num_stages"] == 1
    assert launched(source, "rtx4090", config={"TILE": 64, "num_stages": 2})["num_stages"] == 2


def test_a_tile_is_changed_only_while_the_same_arguments_are_absent(tmp_path):
    source = patched(
        tmp_path, "def host(n, head, y=None):\n    launcher[(1,)](0, y, n, head, 64)\n", axes=(), absent=("y",)
    )
    assert [launched(source, "rtx4090", y=y)["TILE"] for y in (None, 1)] == [16, 64]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("launcher[make_grid(n)](0, 0, n, head, 64)", "not written out"),
        ("launcher[(n >> 6,)](0, 0, n, head, 64)", "does not show where TILE is counted"),
        ("launcher[((n + 63) // 64,)](0, 0, n, head, 64)", "rounds up by a number of its own"),
        ("launcher[(n // 64 * (n // 64),)](0, 0, 64, head, 64)", "does not show where TILE is counted"),
        ("grid = (n // 64,)\n    n = n + 1\n    launcher[grid](0, 0, n, head, 64)", "not written out"),
        ("grid = [n // 64, 1]\n    if n: grid[1] = 4\n    launcher[grid](0, 0, n, head, 64)", "not written out"),
        ("grid = [n // 64]\n    grid.append(4)\n    launcher[grid](0, 0, n, head, 64)", "not written out"),
        ("grid = (n.m // 64,)\n    n.m = 3\n    launcher[grid](0, 0, n, head, 64)", "not written out"),
        (
            "grid = (n // 64,)\n    while n:\n        launcher[grid](0, 0, n, head, 64)\n        n -= 1",
            "not written out",
        ),
        ("grid = (1,)\n    if n:\n        grid = (n // 64,)\n    launcher[grid](0, 0, n, head, 64)", "not written out"),
        ("launcher = a if n else b\n    launcher[(n // 64,)](0, 0, n, head, 64)", "other kernels too"),
        ("launcher[(n // 64,)](0, 0, n, next(head), 64)", "evaluated twice"),
        ("launcher[(n // 64,)](*n, head, 64)", "unpacked arguments"),
        ("run(lambda: launcher[(n // 64,)](0, 0, n, head, 64))", "part of a larger expression"),
        ("if n: launcher[(n // 64,)](0, 0, n, head, 64)", "does not start its line"),
    ],
)
def test_what_cannot_be_edited_safely_is_refused(tmp_path, body, reason):
    assert reason in patched(tmp_path, f"def host(n, head):\n    {body}\n")


@pytest.mark.parametrize(
    ("configs", "expected"),
    [
        (
            "[Config({'TILE': 64}, pre_hook=zero('y'))]",
            "pre_hook=zero('y')), Config({\"TILE\": 16}, num_stages=3, pre_hook=zero('y'))]",
        ),
        ("[Config({'TILE': 32}, pre_hook=f), Config({'TILE': 64}, pre_hook=g)]", "num_stages=3, pre_hook=g)]"),
        (
            "[Config({'TILE': t}, pre_hook=zero('y')) for t in T]",
            "for t in T], Config({\"TILE\": 16}, num_stages=3, pre_hook=zero('y'))]",
        ),
        ("[Config({}, pre_hook=f)] if amd else [Config({}, pre_hook=f)]", "pre_hook=f)]), Config({"),
        ("all_configs()", '[*all_configs(), triton.Config({"TILE": 16}, num_stages=3, pre_hook=hook)]'),
    ],
)
def test_a_config_is_added_with_the_hook_of_the_one_that_it_starts_from(tmp_path, configs, expected):
    head = f"def hook(arguments): pass\n@triton.autotune({configs}, key=[])\ndef kernel(TILE): pass\n"
    assert expected in patched(tmp_path, "", head=head, axes=(), origin="config", config=WRITTEN, pre_hook="hook")


def test_a_hook_that_depends_on_the_loop_is_not_guessed(tmp_path):
    head = "\n@triton.autotune([Config({'TILE': t}, pre_hook=zero(t)) for t in T], key=[])\ndef kernel(TILE): pass\n"
    assert "cannot be named" in patched(
        tmp_path, "", head=head, axes=(), origin="config", config=WRITTEN, pre_hook="<lambda>"
    )


def test_a_tile_that_was_only_tested_at_some_sizes_is_not_patched(tmp_path):
    body = "def host(n, head):\n    launcher[(n // 64,)](0, 0, n, head, 64)\n"
    assert "only at the sizes" in patched(tmp_path, body, reach="sizes")


def test_a_second_config_is_not_given_to_a_kernel_that_works_in_place(tmp_path):
    head = "\n@triton.autotune([Config({'TILE': 64})], key=[])\ndef kernel(TILE): pass\n"
    options = {"head": head, "axes": (), "origin": "config", "config": WRITTEN}
    assert "would run it many times" in patched(tmp_path, "", in_place=True, **options)
    assert '"TILE": 16' in patched(tmp_path, "", **options)


def test_a_new_tile_is_not_offered_to_a_launch_that_may_count_on_the_old_one(tmp_path):
    (tmp_path / "a.py").write_text("\n@triton.autotune([Config({'TILE': 64})], key=[])\ndef kernel(TILE): pass\n")
    launch = failing(8, {"TILE": 16}, axes=(), origin="config", config=WRITTEN)
    launches = launch, replace(launch, site="a.py:9", verdict="fits", closest=None)
    _, (left,) = drafts_for([Run("a.py", find_device("t4"), "3.8.0", "fails", launches=launches)], tmp_path)
    assert "a.py:9 may rely on the one value that TILE has" in left.reason


def test_launches_of_one_line_are_told_apart_by_dtype_and_by_absent_arguments(tmp_path):
    (tmp_path / "a.py").write_text(HEAD + "def host(n, head, x, y):\n    launcher[(1,)](x, y, n, head, 64)\n")
    kinds = {("fp16", ("y",)): 32, ("bf16", ("y",)): 16, ("bf16", ()): 8}
    launches = tuple(
        replace(failing(4, {"TILE": tile}, axes=(), absent=absent), dtypes=(dtype, *absent))
        for (dtype, absent), tile in kinds.items()
    )
    drafts, _ = drafts_for([Run("a.py", find_device("t4"), "3.8.0", "fails", launches=launches)], tmp_path)
    (source,) = edited_files(drafts).values()
    calls = [("float16", None), ("bfloat16", None), ("bfloat16", 1), ("float16", 1)]
    found = [launched(source.decode(), "t4", x=types.SimpleNamespace(dtype=f"torch.{x}"), y=y) for x, y in calls]
    assert [call["TILE"] for call in found] == [32, 16, 8, 64]

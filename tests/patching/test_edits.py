"""Each form of a launch is either edited so that it passes the right values on each GPU, or refused with a reason."""

import builtins
import textwrap
from dataclasses import replace
from types import SimpleNamespace as Space

import pytest

from shmemdoctor.devices import find_device
from shmemdoctor.model import Config, Fix, Launch, Recipe, Run, Survey, Turn, Variation, Wiring
from shmemdoctor.patching.drafts import STYLES, drafts_for, edited_files, root_of
from shmemdoctor.report.patches import headline_of, outcomes_in_words

pytestmark = pytest.mark.quick
HEAD = "import triton\ndef kernel(x, y, n, HEAD, TILE, MASKED=False): pass\n"
WRITTEN = {"TILE": 64, "num_stages": 3}
ARGUMENTS = {"x": "torch.float32", "y": None, "n": 100, "HEAD": 256, "MASKED": False}
NARROW_FITS = (Variation("width", {"HEAD": 64}, fits=True, fits_as_written=True),)


def failing(changes, line=0, axes=(0,), origin="call", variations=NARROW_FITS, hook=None, basis="code", **arguments):
    was = {name: WRITTEN[name] for name in changes}
    recipe = Recipe("kernel", "a.py", "", "", "", 0, changes, was, config=WRITTEN)
    wiring = Wiring(tuple(Turn(name, origin, axes * (name == "TILE")) for name in changes), (), hook)
    fix = Fix({**WRITTEN, **changes}, 1, "compiled", was, recipe=recipe, wiring=wiring, basis=basis, reason="a mask")
    arguments = {**ARGUMENTS, **arguments}
    launch = Launch("kernel", f"a.py:{line}", "fails", definition="a.py:2", autotuned=origin == "config")
    launch = replace(launch, configs=(Config(WRITTEN, 2**17),), constants=arguments, resource="shared_memory")
    if not changes:
        return replace(launch, verdict="fits")
    survey = Survey(fix, {**arguments, **was}, ("x",), tuple(variations))
    return replace(launch, closest=fix, survey=survey, required=512 * arguments["HEAD"], available=101376)


def drafted(folder, body, by_device, head=HEAD, style=STYLES[0]):
    text = head + textwrap.dedent(body)
    (folder / "a.py").write_text(text)
    line = next(
        (number for number, one in enumerate(text.splitlines(), 1) if "](x, " in one or "](\n" in f"{one}\n"), 1
    )
    runs = []
    for name, launches in by_device.items():
        launches = (replace(one, site=f"a.py:{line}") if one.site == "a.py:0" else one for one in launches)
        runs.append(Run("a.py", find_device(name), "3.8.0", "fails", launches=tuple(launches)))
    return drafts_for(runs, folder, {"kernel": style})


def patched(folder, body, by_device=None, head=HEAD, **options):
    """Returns the new source, or the reason why there is none."""
    drafts, left = drafted(folder, body, by_device or {"rtx4090": [failing({"TILE": 16}, **options)]}, head)
    return left[0].reason if left else next(iter(edited_files(drafts).values())).decode()


def host(body, parameters=""):
    return f"def host(x, y, n, head{parameters}):\n    {body}\n"


PLAIN = host("launcher[(1,)](x, y, n, head, 64, masked)", ", masked=False")


def scope_on(device, source, **names):
    """Runs the source with a torch and a Triton that have only this GPU."""
    gpu = find_device(device)
    utils = Space(get_device_properties=lambda _: {"max_shared_mem": gpu.shared_memory})
    triton = Space(cdiv=lambda a, b: -(-a // b), runtime=Space(driver=Space(active=Space(utils=utils))))
    triton.heuristics = lambda table: lambda _: table
    torch = Space(compiler=Space(assume_constant_result=lambda function: function), version=Space(hip=gpu.is_amd))
    vars(torch).update(float32="float32", cuda=Space(get_device_capability=lambda _: gpu.capability))
    modules = {"torch": torch, "triton": triton}
    importing = {"__import__": lambda name, *rest: modules.get(name) or __import__(name, *rest)}
    scope = {"__builtins__": {**vars(builtins), **importing}, **names}
    exec(source, scope)
    return scope


def tensor(dtype="float32", index=0):
    return Space(dtype=dtype, device=Space(index=index))


def launched(source, device="rtx4090", **given):
    """Runs the patched `host`, and returns the grid and the arguments of its last launch."""

    class Launcher:
        def __getitem__(self, grid):
            names = ("x", "y", "n", "HEAD", "TILE", "MASKED")
            return lambda *values, **named: found.update(zip(names, values, strict=False), **named, grid=grid)

    found, launcher = {}, Launcher()
    scope = scope_on(device, source, launcher=launcher, other=Launcher(), wrap_triton=lambda kernel: kernel)
    scope["kernel"] = launcher
    scope["host"](**{"x": tensor(), "y": None, "n": 100, "head": 256, **given})
    return {**found, "grid": found["grid"]({}) if callable(found["grid"]) else found["grid"]}


@pytest.mark.parametrize(
    "body",
    [
        "launcher[(triton.cdiv(n, 64), 5)](x, 0, n, head, 64)",
        "grid = (1,)\n    grid = (triton.cdiv(n, 64), 5)\n    launcher[grid](x, 0, n, head, 64)\n    n = grid = 0",
        "tile = 64; grid = ((n + tile - 1) // tile, 5)\n    launcher[grid](x, 0, n, HEAD=head, TILE=tile)",
        "tile = 64\n    grid = lambda meta: (triton.cdiv(n, tile), 5)\n    return launcher[grid](x, 0, n, head, tile)",
        "tile = 64\n    def grid(meta): return triton.cdiv(n, tile), 5\n    launcher[grid](x, 0, n, head, tile)",
        "tile = 64\n    count = triton.cdiv(n, tile)\n    launcher[count, 5](x, 0, n, head, tile)\n    assert (count, tile) == (triton.cdiv(n, 64), 64)",
        "tile = 64\n    grid = (triton.cdiv(n, tile), 5)\n    wide = head\n    launcher[grid](x, 0, n, wide, tile)",
        "tile = 64\n    for _ in 'ab':\n        assert tile == 64\n        launcher[triton.cdiv(n, tile), 5](x, 0, n, head, tile)",
        "tile = 64\n    size = lambda: tile\n    launcher[triton.cdiv(n, tile), 5](x, 0, n, head, tile)\n    assert size() == 64",
        "grid = (triton.cdiv(n, 64), 5)\n    if n:\n        launcher[grid](\n            x, 0, n,\n            head, 64,\n        )",
        "config = dict(TILE=64)\n    grid = (triton.cdiv(n, config['TILE']), 5)\n    launcher[grid](x, 0, n, head, **config)",
        "if n: launcher[triton.cdiv(n, 64), 5](x, 0, n, head, 64)",
        "if n: m = n; launcher[triton.cdiv(m, 64), 5](x, 0, m, head, 64); m = 0",
        "out = str(wrap_triton(launcher)[triton.cdiv(n, 64), 5](x, 0, n, head, 64))",
    ],
)
def test_the_grid_follows_the_tile_only_where_it_is_changed(tmp_path, body):
    source = patched(tmp_path, host(body))
    calls = [launched(source, n=777, head=512), launched(source, "h100"), launched(source, head=64)]
    assert [(call["TILE"], call["grid"]) for call in calls] == [(16, (49, 5)), (64, (2, 5)), (64, (2, 5))]
    assert launched(source, x=tensor(index=None))["TILE"] == 64


def test_a_variable_is_changed_where_it_is_and_in_the_files_own_style(tmp_path):
    body = "def host(x, y, n, head, tile=64):\n\tgrid = sizes(n, tile, 'rows')\n\tlauncher[grid](x, y, n, head, tile)\n"
    source = patched(tmp_path, body, basis="doubted")
    assert source.startswith("import torch\nimport triton\n\n_SHARED_MEMORY_OF = {None: float('inf')}")
    assert "\treturn _SHARED_MEMORY_OF[index]\n\n\ndef kernel" in source
    assert source.endswith(
        "\tif _max_shared_memory(x.device.index) <= 101376 and head > 64:\n"
        "\t\t# With TILE=64, this needs 131072 bytes of shared memory; the RTX 4090 has\n\t\t# 101376.\n"
        "\t\t# Watch for this: a mask.\n"
        "\t\ttile = min(tile, 16)\n" + body.partition("\n")[2]
    )


def test_an_optional_import_of_triton_stays_optional(tmp_path):
    head = "try: import triton\nexcept ImportError: pass\n"
    launch = replace(failing({"num_stages": 1}), definition="a.py:3")
    source = patched(tmp_path, PLAIN, {"t4": [launch]}, head=head + HEAD.partition("\n")[2])
    assert source.count("import triton") == 1
    assert launched(source, "t4")["num_stages"] == 1


@pytest.mark.parametrize(
    ("body", "is_patched"),
    [
        ("tile = 64\n    rows = tile // head\n    count = n // rows + 1\n    launcher[count,](x, y, n, HEAD=rows, TILE=tile)", True),
        ("c = dict(TILE=64, HEAD=64 // head)\n    count = n // c['HEAD'] + 1\n    launcher[count,](x, y, n, **c)", True),
        ("c = dict(TILE=64, HEAD=64 // head)\n    if n:\n        launcher[n // c['HEAD'] + 1,](x, y, n, **c)\n    else: y(c)", True),
        ("c = choose(n)\n    launcher[c['count'], c['HEAD']](x, y, n, **c)", False),
        ("tile, rows, count = choose(n)\n    launcher[count, rows](x, y, n, rows, tile)", False),
        ("launcher[n // 16 + 1,](x, y, n, 16, 64)", False),
    ],
)  # fmt: skip
def test_what_the_host_derives_from_a_tile_follows_it_or_there_is_no_patch(tmp_path, body, is_patched):
    launch = failing({"TILE": 16}, variations=(), HEAD=16)
    fix = replace(launch.fix, setting={"HEAD": 4, "TILE": 16}, changed_from={"HEAD": 16, "TILE": 64})
    fix = replace(fix, recipe=replace(fix.recipe, leads=("TILE",), followers=("HEAD", "grid")))
    survey = replace(launch.survey, fix=replace(fix, wiring=Wiring((Turn("HEAD", "call"), Turn("TILE", "call")))))
    source = patched(tmp_path, host(body), {"t4": [replace(launch, survey=survey)]})
    assert ("must follow its tile" not in source) == is_patched
    if is_patched:
        calls = [launched(source, "t4", head=head) for head in (4, 2)]
        assert [(call["TILE"], call["HEAD"], call["grid"]) for call in calls] == [(16, 4, (26,)), (64, 32, (4,))]


def test_each_gpu_gets_its_own_answer_and_one_that_fits_keeps_the_authors(tmp_path):
    stages = {"t4": None, "mi300x": 1, "rtx3090": 2, "rtx4090": 2, "a100": None, "b200": 1, "h100": None}
    answers = {name: [failing({"num_stages": value} if value else {})] for name, value in stages.items()}
    source = patched(tmp_path, PLAIN, answers)
    assert {name: launched(source, name).get("num_stages") for name in stages} == stages
    assert source.count("options = {") == 4


def test_equal_branches_are_merged_across_launches_and_gpus(tmp_path):
    narrower = (replace(NARROW_FITS[0], values={"HEAD": 32}),)
    launches = [failing({"num_stages": 1}, n=8), failing({"num_stages": 1}, n=4096, HEAD=128)]
    source = patched(tmp_path, PLAIN, {"t4": [failing({"num_stages": 1}, variations=narrower)], "rtx4090": launches})
    assert "<= 101376 and head > 32:" in source
    assert "elif" not in source


def test_launches_that_need_different_settings_are_told_apart_but_never_by_length(tmp_path):
    variations = (*NARROW_FITS, Variation("dtype", {"x": "torch.float16"}), Variation("length", {"n": 777}))
    launches = [
        failing({"TILE": 8}, axes=(), variations=variations, HEAD=512),
        failing({"TILE": 16}, axes=(), variations=variations),
        failing({"TILE": 32}, axes=(), variations=variations, n=8),
        failing({"TILE": 32}, axes=(), variations=variations, x="torch.float16"),
    ]
    calls = [{"head": 512}, {}, {"n": 8}, {"x": tensor("float16")}, {"head": 64}]
    for style, in_half in zip(STYLES, (16, 32), strict=False):  # at first, launches with one need share an edit
        (source,) = edited_files(drafted(tmp_path, PLAIN, {"rtx4090": launches}, style=style)[0]).values()
        assert [launched(source.decode(), **given)["TILE"] for given in calls] == [8, 16, 16, in_half, 64]


@pytest.mark.parametrize(
    ("variation", "test", "escaping"),
    [
        (Variation("flag", {"MASKED": True}, is_safe=False), "not masked", {"masked": True}),
        (Variation("flag", {"y": "torch.float32"}, is_safe=False), "y is None", {"y": 1}),
        (Variation("width", {"HEAD": 512}, is_safe=False), "head <= 256", {"head": 512}),
        (Variation("width", {"HEAD": 32}, fits=False, fits_as_written=True), "head > 32", {"head": 32}),
        (Variation("length", {"n": 777}, is_safe=False), "n % 64 == 0", {"n": 777}),
        (Variation("dtype", {"x": "torch.float16"}, fits=True, fits_as_written=True), "x.dtype == torch.float32", {"x": tensor("float16")}),
    ],
)  # fmt: skip
def test_a_launch_is_left_alone_where_the_edit_is_unsafe_or_not_needed(tmp_path, variation, test, escaping):
    source = patched(tmp_path, PLAIN, axes=(), variations=[variation], n=128)
    assert f"<= 101376 and {test}:" in source
    assert [launched(source, **{"n": 128, **given})["TILE"] for given in ({}, escaping)] == [16, 64]


def test_a_flag_is_tested_only_to_spare_a_launch_that_the_program_makes(tmp_path):
    flag = Variation("flag", {"MASKED": True, "x": "torch.float16"}, fits=True, fits_as_written=True)
    length = Variation("length", {"n": 1}, fits=False, fits_as_written=False)
    launches = [failing({"num_stages": 1}, variations=[flag, length]), failing({}, MASKED=True)]
    assert "<= 101376:" in patched(tmp_path, PLAIN, {"t4": launches[:1], "rtx4090": launches[:1]})
    (draft,), _ = drafted(tmp_path, PLAIN, {"rtx4090": launches})
    (change,) = draft.changes
    assert change.conditions == ("not masked",)
    assert [(one.is_changed, one.fits) for one in change.outcomes] == [(False, True), (True, False)]


def test_widths_that_fit_only_together_spare_a_launch_and_the_summary_claims_no_more_than_was_seen(tmp_path):
    both = (
        Variation("width", {"HEAD": size, "n": size}, fits=True, fits_as_written=size < 128) for size in (32, 64, 128)
    )
    launch = failing({"num_stages": 1}, variations=[*both, Variation("length", {"y": 777}, fits=True)], n=256)
    (draft,), _ = drafted(tmp_path, PLAIN, {"t4": [launch]})
    assert [headline_of(draft.changes[0], is_whole=False), *outcomes_in_words(draft.changes[0], is_whole=False)] == [
        "kernel on T4: num_stages 3 → 1, where head > 64 or n > 64.",
        "With the same tiles and widths, it fits with lengths at 777.",
        "It also fits with HEAD=n=128.",
        "It leaves alone what fits as written, all else being equal: HEAD=n=32/64.",
    ]


def test_many_tests_are_grouped_and_none_follows_from_another(tmp_path):
    sizes = {"HEAD": 256, "n": 128, "TILE": 64}
    unsafe = [
        Variation("width", {name: own * times // 2}, is_safe=False) for name, own in sizes.items() for times in (1, 4)
    ]
    unsafe += [Variation("flag", {name: True}, is_safe=False) for name in ("y", "MASKED")]
    unsafe += [Variation("dtype", {"x": "torch.float16"}, is_safe=False)]
    launch = failing({"TILE": 16}, axes=(), variations=unsafe, n=128, y=False)
    for size, tests in (
        ("n", "(head, n, tile) == (256, 128, 64)"),
        ("triton.cdiv(head, 2)", "(head, tile) == (256, 64)"),
    ):
        body = host(f"launcher[(1,)](x, y, {size}, head, tile, masked)", ", tile, masked")
        (draft,), _ = drafted(tmp_path, body, {"t4": [launch]})
        assert draft.changes[0].conditions == (tests, "x.dtype != torch.float16", "not (y or masked)")


def test_a_crash_of_amds_compiler_changes_nothing_on_nvidia(tmp_path):
    source = patched(tmp_path, PLAIN, {"gfx1100": [replace(failing({"num_stages": 2}), verdict="broken")]})
    assert [launched(source, name).get("num_stages") for name in ("gfx1100", "t4")] == [2, None]


def test_a_new_variable_is_not_that_of_a_launch_on_the_way(tmp_path):
    body = "tile = 64\n    grid = (triton.cdiv(n, tile),)\n    other[1,](n)\n    launcher[grid](x, y, n, head, tile)"
    assert "**options_kernel" in patched(tmp_path, host(body), {"t4": [failing({"TILE": 16, "num_stages": 1})]})


def test_a_setting_in_a_dictionary_is_only_lowered_and_the_callers_is_left_as_it_was(tmp_path):
    source = patched(
        tmp_path, host("launcher[(1,)](x, 0, n, head, **config)", ", config"), {"t4": [failing({"num_stages": 2})]}
    )
    configs = [{"num_stages": 4}, {"num_stages": 1}, {}]
    assert [launched(source, "t4", config=config)["num_stages"] for config in configs] == [2, 1, 2]
    assert configs == [{"num_stages": 4}, {"num_stages": 1}, {}]


def test_a_line_that_launches_several_kernels_changes_only_the_one(tmp_path):
    source = patched(tmp_path, host("chosen = kernel if n else other\n    chosen[(1,)](x, y, n, head, 64)"), axes=())
    assert [launched(source, n=n)["TILE"] for n in (1, 0)] == [16, 64]


@pytest.mark.parametrize(
    ("query", "is_used"),
    [
        ('@cache\ndef room(device=0):\n    size = driver.properties(device)["max_shared_mem"]\n    return int(size)', True),
        ('def room(gpu):\n    return getattr(of(gpu), "shared_memory_per_block_optin", of(gpu).shared_memory_per_block)', True),
        ("@cache\ndef room(gpu):\n    from package import ops\n    return ops.get_max_shared_memory_per_block(gpu)", True),
        ("@cache\ndef room(gpu):\n    from another import ops\n    return ops.get_max_shared_memory_per_block(gpu)", False),
        ('def room(gpu):\n    return getattr(properties(gpu), "shared_memory_per_block_optin", 65536)', False),  # MI350
        ('@cache\ndef room():\n    return driver.properties(0)["max_shared_mem"]', False),  # of another device
        ('def room(device):\n    return driver.properties(device)["max_shared_mem"]', False),  # slow at each launch
        ("def room(device):\n    return properties(device).shared_memory_per_block_optin", False),  # not on AMD
        ('@cache\ndef room(device):\n    return driver.properties(device)["max_shared_mem"] > 1', False),
    ],
)  # fmt: skip
def test_a_package_is_asked_for_the_gpu_in_its_own_way(tmp_path, query, is_used):
    (folder := tmp_path / "package").mkdir()
    (folder / "__init__.py").touch()
    (folder / "hardware.py").write_text(query)
    source = patched(folder, PLAIN, head=HEAD.replace("import triton", "from package.hardware import cores"), axes=())
    assert ("import cores, room\n" in source and "if x.is_cuda and room(x.device.index) <=" in source) == is_used
    assert ("def _max_shared_memory" in source) != is_used


@pytest.mark.parametrize(("imported", "is_used"), [("from . import sizes", True), ("from .ops.a import host", False)])
def test_a_query_is_found_above_a_folder_that_is_no_package_unless_it_closes_a_cycle(tmp_path, imported, is_used):
    (folder := tmp_path / "package" / "ops").mkdir(parents=True)
    (folder.parent / "__init__.py").touch()
    (folder.parent / "layers.py").write_text(imported)
    query = 'import package.layers\n@cache\ndef room(device):\n    return properties(device)["max_shared_mem"]'
    (folder.parent / "utils.py").write_text(query)
    assert ("from package.utils import room\n" in patched(folder, PLAIN, axes=())) == is_used
    assert root_of(folder / "a.py", tmp_path / "elsewhere") == tmp_path
    (draft,), _ = drafted(folder, PLAIN, {"t4": [failing({"num_stages": 1})]}, style=STYLES[-1])
    assert ("the package's room" in " ".join(outcomes_in_words(draft.changes[0], is_whole=False))) == is_used


@pytest.mark.parametrize(
    "heuristic", ["lambda named: named['HEAD'] // 4", "lambda a: min(a['HEAD'] // 4, 99)", "quarter"]
)
def test_a_heuristic_asks_for_the_gpu_itself(tmp_path, heuristic):
    head = f"import triton\n@triton.heuristics({{'TILE': {heuristic}}})\ndef kernel(x, HEAD, TILE): pass\n"
    source = patched(tmp_path, "", head=head, axes=(), origin="heuristic")
    calls = [("rtx4090", 256), ("rtx4090", 64), ("h100", 256)]
    tables = [scope_on(name, source, quarter=lambda named: named["HEAD"] // 4)["kernel"] for name, _ in calls]
    assert [one["TILE"]({"x": tensor(), "HEAD": head}) for one, (_, head) in zip(tables, calls, strict=True)] == [
        16,
        16,
        64,
    ]
    assert "may rely on the heuristic" in patched(
        tmp_path, "kernel[1]\nkernel[2]", head=head, axes=(), origin="heuristic"
    )


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("launcher[make_grid(n)](x, 0, n, head, 64)", "not written out"),
        ("launcher[(n >> 6,)](x, 0, n, head, 64)", "does not show where TILE is counted"),
        ("launcher[((n + 63) // 64,)](x, 0, n, head, 64)", "rounds up by a number of its own"),
        ("tile = 64\n    launcher[((n + 63) // tile,)](x, 0, n, head, tile)", "rounds up by a number of its own"),
        ("launcher[(n // 64 * (n // 64),)](x, 0, 64, head, 64)", "does not show where TILE is counted"),
        ("grid = (n // 64,)\n    n = n + 1\n    launcher[grid](x, 0, n, head, 64)", "not written out"),
        ("grid = [n // 64, 1]\n    if n: grid[1] = 4\n    launcher[grid](x, 0, n, head, 64)", "not written out"),
        ("grid = [n // 64]\n    grid.append(4)\n    launcher[grid](x, 0, n, head, 64)", "not written out"),
        ("grid = (n.m // 64,)\n    n.m = 3\n    launcher[grid](x, 0, n, head, 64)", "not written out"),
        (
            "grid = (n // 64,)\n    while n:\n        launcher[grid](x, 0, n, head, 64)\n        n -= 1",
            "not written out",
        ),
        ("grid = (1,)\n    if n:\n        grid = (n // 64,)\n    launcher[grid](x, 0, n, head, 64)", "not written out"),
        ("kernel = a if n else b\n    kernel[(n // 64,)](x, 0, n, head, 64)", "other kernels too"),
        ("launcher[(n // 64,)](x, *n, head, 64)", "unpacked arguments"),
        ("run(lambda: launcher[(n // 64,)](x, 0, n, head, 64))", "may not make it at once"),
    ],
)
def test_what_cannot_be_edited_safely_is_refused(tmp_path, body, reason):
    assert reason in patched(tmp_path, host(body))


def test_an_argument_is_never_evaluated_twice(tmp_path):
    body = host("launcher[(1,)](x, 0, n, next(head), 64)")
    assert launched(patched(tmp_path, body, axes=()), head=iter([256]))["TILE"] == 16
    assert "evaluated twice" in patched(tmp_path, body, variations=[Variation("width", {"HEAD": 512}, is_safe=False)])


def tuned(configs):
    return f"import triton\n@triton.autotune({configs}, key=[])\ndef kernel(TILE): pass\ndef hook(arguments): pass\n"


@pytest.mark.parametrize(
    ("configs", "hook"),
    [
        ("[Config({'TILE': 64}, pre_hook=str('y'))]", "y"),
        ("[\n    Config({'TILE': 32}, pre_hook='f'),\n    Config({'TILE': 64}, pre_hook='g'),\n]", "g"),
        ("[Config({'TILE': t}, pre_hook=str('y')) for t in (64, 128)]", "y"),
        ("[Config({}, pre_hook='f')] if triton else [Config({}, pre_hook='f')]", "f"),
        ("tuple(all_configs)", "hook"),
    ],
)
def test_a_config_is_added_with_the_hook_of_the_one_that_it_starts_from(tmp_path, configs, hook):
    source = patched(tmp_path, "", head=tuned(configs), axes=(), origin="config", hook="hook")
    triton = Space(autotune=lambda configs, key: lambda _: configs, Config=lambda tiles, **named: tiles | named)
    scope = {"triton": triton, "Config": triton.Config, "all_configs": [{}], "hook": "hook"}
    exec(source.replace("import triton", ""), scope)
    assert scope["kernel"][1:][-1] == {"TILE": 16, "num_stages": 3, "pre_hook": hook}
    assert "131072 bytes" in source


def test_a_config_is_not_added_where_it_may_do_harm(tmp_path):
    def reason(*launches, configs="[Config({'TILE': 64})]"):
        return patched(tmp_path, "", {"t4": launches}, head=tuned(configs))

    launch = failing({"TILE": 16}, 8, axes=(), origin="config")
    assert "a.py:9 may rely on the one value that TILE has" in reason(launch, failing({}, 9))
    fix = replace(launch.fix, wiring=replace(launch.fix.wiring, is_in_place=True))
    assert "would run it many times" in reason(replace(launch, survey=replace(launch.survey, fix=fix)))
    unsafe = [Variation("flag", {"MASKED": True}, is_safe=False)]
    assert "wrong for another MASKED" in reason(failing({"TILE": 16}, axes=(), origin="config", variations=unsafe))
    hooked = failing({"TILE": 16}, axes=(), origin="config", hook="<lambda>")
    assert "cannot be named" in reason(hooked, configs="[Config({'TILE': t}, pre_hook=zero(t)) for t in T]")


def test_a_tile_that_was_only_tested_at_some_sizes_is_not_patched(tmp_path):
    assert "only at the sizes" in patched(tmp_path, PLAIN, basis="test")

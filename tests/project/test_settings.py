import pytest
from support import cli

from shmemdoctor.errors import UsageError
from shmemdoctor.flags import flags_of
from shmemdoctor.options import Amount, Options
from shmemdoctor.project.settings import Script, Settings, find_settings, parse_sweep, swept
from shmemdoctor.protocol import Plan

pytestmark = pytest.mark.quick


def settings_of(folder, text):
    (folder / "pyproject.toml").write_text(f"[tool.shmemdoctor]\n{text}")
    return find_settings(folder)


def test_every_key(tmp_path):
    settings = settings_of(
        tmp_path,
        """format = 1
        devices = ["t4", "l4,a100"]
        triton = "3.4"
        tune = ["BM"]
        ignore = ["debug_*"]
        headroom = 4096
        max-growth = "2 KiB"
        baseline = "ci/known.json"
        fixes = "fixes.toml"
        timeout = 30
        scripts = ["a.py --name 'x y'", "-m pkg.bench", {module = "b", args = ["--n", 3, "{H}"], sweep = {H = [1, "2"]}}]""",
    )
    assert (settings.devices, settings.triton, settings.tune) == (("t4", "l4", "a100"), ("3.4",), ("BM",))
    assert (settings.headroom, settings.max_growth, settings.timeout) == (Amount(4096), Amount(2048), 30)
    assert (settings.baseline, settings.fixes) == (tmp_path / "ci/known.json", tmp_path / "fixes.toml")
    assert [(one.target, one.is_module, [words for _, words in one.variants()]) for one in settings.scripts] == [
        ("a.py", False, [("--name", "x y")]),
        ("pkg.bench", True, [()]),
        ("b", True, [("--n", "3", "1"), ("--n", "3", "2")]),
    ]
    beaten = settings.with_flags(devices=["h100"], tune=None, ignore=[], headroom="0")
    assert (beaten.devices, beaten.tune, beaten.ignore, beaten.headroom) == (
        ("h100",),
        ("BM",),
        ("debug_*",),
        Amount(0),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('device = ["t4"]', "unknown key 'device'; did you mean devices"),
        ("max_growth = 1", "did you mean max-growth"),
        ("triton = [3.4]", "in quotes"),
        ("devices = 4090", "list of strings"),
        ("headroom = 0.1", "headroom must be whole bytes"),
        ("headroom = -1", "headroom must be"),
        ("headroom = true", "headroom must be"),
        ("format = 2", "format 2 is not known"),
        ("format = 2\nnew-key = 1", "format 2 is not known"),
        ("timeout = true", "'timeout' must be a number, not True"),
        ("gpus = 0", "gpus must be between 1 and 64"),
        ('scripts = ["a.py", {path = 1}]', "[[scripts]] 2: 'path' must be a string"),
        ('scripts = [""]', "names no script"),
        ('scripts = ["a.py \'b"]', "cannot be split"),
        ('scripts = [{path = "a.py", arg = []}]', "did you mean args"),
        ("scripts = [{args = []}]", "either 'path' or 'module'"),
        ('scripts = [{path = "a.py", sweep = {H = [1]}}]', "put {H} in"),
        ('scripts = [{path = "a.py", args = ["{H}"], sweep = {H = []}}]', "needs a list of values"),
        ("devices = [", "not valid TOML"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, text, message):
    with pytest.raises(UsageError) as error:
        settings_of(tmp_path, text)
    assert message in str(error.value)
    assert "pyproject.toml" in str(error.value)


def test_the_nearest_table_is_used_but_none_from_above_the_repository(tmp_path):
    settings_of(tmp_path, 'devices = "t4"')
    (inner := tmp_path / "a/b").mkdir(parents=True)
    (inner / "pyproject.toml").write_text("[broken")
    assert find_settings(inner).devices == ("t4",)
    (tmp_path / "a/.git").mkdir()
    assert find_settings(inner).devices == ()


def test_a_sweep_fills_only_its_own_names_once():
    (script,) = swept([Script("a.py", ("{A}x{B}", '{"k": {C}}'))], parse_sweep(["A={B},1", "B=2", "A=1"]))
    assert [words for _, words in script.variants()] == [("{B}x2", '{"k": {C}}'), ("1x2", '{"k": {C}}')]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a SCRIPT"),
        (["--sweep", "HEAD", "a.py"], "looks like HEAD=64"),
        (["--sweep", "HEAD=1", "a.py"], "put {HEAD} in"),
        (["--headroom", "lots", "a.py"], "--headroom must be"),
        (["--headroom", "100%", "-d", "t4", "a.py"], "leaves nothing"),
        (["--headroom", "1", "--quick", "a.py"], "--quick leaves out"),
        (["--baseline", "a", "--write-baseline", "b", "a.py"], "choose one"),
        (["--write-baseline", "a.py", "a.py"], "would overwrite a.py"),
        (["--write-baseline", "a.py", "--", "true"], "not valid JSON"),
        (["--output", "a.py", "a.py"], "would overwrite a.py"),
        (["--config", "a.py", "a.py"], "has no [tool.shmemdoctor]"),
    ],
)
def test_wrong_usage(tmp_path, arguments, message):
    (tmp_path / "a.py").write_text("x = 1")
    result = cli("check", *arguments, cwd=tmp_path)
    assert (result.code, message in result.err, (tmp_path / "a.py").read_text()) == (2, True, "x = 1")


def test_each_flag_of_the_plugin_and_the_settings_is_an_option():
    keywords = {flag.keyword for place in ("pytest", "settings") for flag in flags_of(place)}
    assert keywords - set(vars(Options())) == {"config", "no_config", "format_name", "output"}


def test_the_options_reach_the_probe_whole(tmp_path):
    settings = settings_of(tmp_path, 'fixes = "f.toml"\nheadroom = "5%"\nallow-write = "out"\nscripts = ["a.py"]')
    Plan((), str(tmp_path), "cache", 1, settings).write()
    assert vars(Plan.read(str(tmp_path)).options) | {"scripts": settings.scripts, "file": settings.file} == vars(
        settings
    )


def test_an_empty_output_flag_is_not_given():
    assert Settings().with_flags(write_baseline="") == Settings()

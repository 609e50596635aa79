import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import jsonschema
import pytest
from markdown_it import MarkdownIt
from support import RELEASED, ROOT, cli, is_within

from shmemdoctor.model import Notice
from shmemdoctor.report import FORMATS, View, ci_formats
from shmemdoctor.report.ci_formats import Location, location_of
from shmemdoctor.report.json_report import read_report, report_schema

pytestmark = pytest.mark.xdist_group("reports")
DATA = Path(__file__).parent / "data"
FIRST_RELEASE = DATA / "schema-1-first-release.json"


def script_of(saved):
    return json.loads(saved.read_text())["runs"][0]["subject"]


def test_github_has_one_command_for_each_remark_on_its_line(rendered, saved):
    error, warning, closing = rendered("github").splitlines()
    fields = dict(field.split("=", 1) for field in error.split("::")[1].removeprefix("error ").split(","))
    assert (unquote(fields["file"]), fields["line"]) == (script_of(saved), "5")
    assert (warning.startswith("::warning file="), closing.startswith("shmemdoctor: 1 kernel fails")) == (True, True)


def test_sarif_is_valid(rendered, saved):
    document = json.loads(rendered("sarif"))
    jsonschema.validate(
        document, json.loads((DATA / "sarif-2.1.0.schema.json").read_text()), format_checker=jsonschema.FormatChecker()
    )
    (run,) = document["runs"]
    failure, gap = run["results"]
    place = failure["locations"][0]["physicalLocation"]
    assert (unquote(place["artifactLocation"]["uri"]), place["region"]["startLine"]) == (script_of(saved), 5)
    assert (failure["level"], gap["level"], run["invocations"][0]["executionSuccessful"]) == ("error", "warning", False)
    assert "[link](" not in gap["message"]["text"]


def test_sarif_places_every_result_and_leaves_out_what_is_excused(monkeypatch):
    monkeypatch.chdir(RELEASED.parents[2])
    report = read_report(RELEASED / "reports/baseline.json")
    assert any(launch.ruling and not launch.is_failure for run in report.runs for launch in run.launches)
    run = replace(report.runs[0], program="some.module", subject="some.module", gaps=(Notice("no-launch", "none"),))
    (results,) = (
        one["results"] for one in json.loads(ci_formats.render_sarif(replace(report, runs=(run,)), View()))["runs"]
    )
    assert not any("suppressions" in one or one.get("baselineState") == "unchanged" for one in results)
    assert results[-1]["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "pyproject.toml"


def test_sarif_doubles_every_brace():
    report = read_report(RELEASED / "reports/check.json")
    run = replace(report.runs[0], gaps=(Notice("no-launch", "Config({'BM': 64}) at {0}"),))
    assert "Config({{'BM': 64}}) at {{0}}" in ci_formats.render_sarif(replace(report, runs=(run,)), View())


def test_junit_counts_failures_and_gaps(rendered):
    root = ElementTree.fromstring(rendered("junit"))
    assert [root.get(name) for name in ("tests", "failures", "errors")] == ["4", "1", "2"]
    assert root.find(".//testcase").get("name").startswith("k<b>|`x`")


def test_markdown_keeps_text_as_text(rendered):
    html = MarkdownIt("commonmark").enable("table").render(rendered("markdown"))
    assert set(re.findall(r"<(\w+)", html)) == {
        "h2",
        "h3",
        "ul",
        "li",
        "strong",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "p",
        "pre",
        "code",
    }
    assert "<code>k&lt;b&gt;|`x` ::error::forged</code>" in html
    assert "num_stages 5 → 4" in html


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_in_a_browser(rendered, tmp_path, scheme):
    from playwright.sync_api import sync_playwright

    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on the PATH")
    (file := tmp_path / "report.html").write_text(rendered("html"))
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page(color_scheme=scheme)
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        assert (requests, page.locator("script, img, h3 b").count()) == ([file.as_uri()], 0)
        assert "<script>alert(1)</script>" in page.inner_text(".source")
        red = int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
        assert (red < 64) == (scheme == "dark")
        memory, source = (page.locator(part).bounding_box() for part in (".map", ".source"))
        assert memory["y"] == source["y"] and memory["x"] + memory["width"] <= source["x"]
        page.click("td.fails a")
        assert "num_stages 5 → 4" in page.inner_text("article:target .fix")
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_the_published_schema_is_current_and_describes_every_field(saved):
    schema = json.loads((ROOT / "docs/report.schema.json").read_text())
    assert schema == report_schema()
    jsonschema.validate(json.loads(FIRST_RELEASE.read_text()), schema)
    for record in (schema, *schema["$defs"].values()):
        record["additionalProperties"] = False
    jsonschema.validate(document := json.loads(saved.read_text()), schema)
    jsonschema.validate(cli("reproduce", "device-heap", "-d", "t4,mi300x", "--format", "json").json, schema)
    document["runs"][0]["launches"][0]["verdict"] = "fine"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document, schema)


def test_a_saved_report_comes_back_whole(rendered, saved):
    assert json.loads(rendered("json")) == json.loads(saved.read_text())


@pytest.mark.parametrize("name", FORMATS)
def test_a_report_of_the_first_release_opens(name):
    result = cli("report", FIRST_RELEASE, "--format", name)
    assert (result.code, "131160" in result.out, "exited with status 4" in result.out) == (3, True, True)
    if name == "json":
        assert is_within(json.loads(FIRST_RELEASE.read_text())["runs"], result.json["runs"])


def test_a_setting_of_the_first_release_is_given_to_its_launch():
    assert [one.number for one in read_report(RELEASED / "reports/check.json").portable] == [0, 0]


def test_merging_joins_devices_and_never_loses_a_failure(saved, tmp_path):
    document = json.loads(saved.read_text())
    ada, hopper = document["runs"]
    shard = {**hopper, "device": ada["device"], "gaps": [], "gap_details": [], "verdict": "fits"}
    for name, run in {"a": ada, "b": hopper, "c": shard}.items():
        (tmp_path / name).write_text(json.dumps({**document, "runs": [run]}))
    merged = cli("report", "c", "a", "b", "b", "--format", "json", cwd=tmp_path).json
    assert [(run["verdict"], len(run["launches"])) for run in merged["runs"]] == [("fails", 2), ("incomplete", 1)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: '{"schema": 1, "findings": []}', "is not a report"),
        (lambda text: text.replace('"schema": 1', '"schema": 2'), "has schema 2"),
        (lambda text: text.replace('"required": 131160', '"required": "x"'), "launches[0].required cannot be 'x'"),
        (lambda text: text.replace('"verdict": "incomplete"', '"verdict": "fits"'), "does not follow"),
    ],
)
def test_a_damaged_report_is_refused(tmp_path, change, message):
    (tmp_path / "r.json").write_text(change(FIRST_RELEASE.read_text()))
    result = cli("report", tmp_path / "r.json")
    assert (result.code, message in result.err) == (2, True)


def test_a_site_is_placed_in_the_repository(tmp_path, monkeypatch):
    for name in ("repo/.git/HEAD", "repo/python/src/lib/k.py", "env/site-packages/lib/k.py", "repo/python/run.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("same")
    monkeypatch.chdir(tmp_path / "repo/python")
    installed = tmp_path / "env/site-packages/lib/k.py"
    assert location_of([f"{installed}:7", "run.py:2"]) == Location("python/src/lib/k.py", 7)
    installed.write_text("another version")
    assert location_of([f"{installed}:7", "run.py:2"]) == Location("python/run.py", 2)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "json"])
def test_a_quick_pass_says_so_in_every_format(saved, tmp_path, name):
    document = json.loads(saved.read_text())
    run = {**document["runs"][1], "gaps": [], "gap_details": [], "verdict": "fits", "exhaustive": False}
    (tmp_path / "r.json").write_text(json.dumps({**document, "runs": [run], "portable": []}))
    result = cli("report", tmp_path / "r.json", "--format", name)
    assert (result.code, "--quick" in result.out) == (0, True)

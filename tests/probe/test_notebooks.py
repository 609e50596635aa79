import json

import pytest
from support import PRELUDE, cli

import shmemdoctor
from shmemdoctor.report.ci_formats import Location, location_of

pytestmark = pytest.mark.quick
KERNEL = """

@triton.jit
def fill(out, SIZE: tl.constexpr):
    tl.store(out, SIZE)
out = torch.zeros(1, device="cuda", dtype=torch.int32)
fill[(1,)](out, 1)
"""
CELLS = [
    PRELUDE + "%env SIZE=2\n!echo from the shell",
    KERNEL,
    "%%time\n\nsize = int(os.environ['SIZE'])\nfill[(1,)](out, size)",
    "import asyncio; await asyncio.sleep(0)\n%time fill[(1,)](out, 3)\nout",
    "count = out.item()",
    "%%capture\nif count == 3:\n    overflow()",
    "%%capture\n1 / 0",
    "fill[(1,)](out, 4)",
]


def notebook(cells, **metadata):
    code = [{"cell_type": "code", "metadata": {}, "source": cell.splitlines(keepends=True)} for cell in cells]
    return {"nbformat": 4, "metadata": metadata, "cells": [{"cell_type": "markdown", "source": "# Title"}, *code]}


def test_a_notebook_runs_cell_by_cell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.ipynb").write_text(json.dumps(notebook(CELLS)), encoding="utf-8-sig")
    (run,) = shmemdoctor.check("book.ipynb", devices="rtx4090", quick=True).runs
    *fills, failing = run.launches
    assert [launch.site for launch in fills] == ["book.ipynb:cell 3:7", "book.ipynb:cell 4:4", "book.ipynb:cell 5:2"]
    assert (failing.verdict, failing.caller) == ("fails", "book.ipynb:cell 7:3")
    assert [(gap.code, gap.site) for gap in run.gaps] == [("script-died", "book.ipynb:cell 8:2")]
    assert location_of([failing.caller]) == Location("book.ipynb", None)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("print(1)", "is not valid JSON"),
        (json.dumps({"nbformat": 3}), "is not a notebook of format 4"),
        (json.dumps(notebook([], kernelspec={"language": "julia"})), "is written in julia"),
        (json.dumps({"nbformat": 4, "cells": [{"cell_type": "code", "source": 1}]}), "cell 1: 'source' must be a list"),
    ],
)
def test_a_damaged_notebook_is_refused(tmp_path, document, message):
    (tmp_path / "book.ipynb").write_text(document)
    result = cli("check", "-d", "l4", "book.ipynb", cwd=tmp_path)
    assert (result.code, message in result.err) == (2, True), result.err

"""What the host derives from a launch's argument is computed anew, however it is passed along."""

import ast
import runpy
import sys
import textwrap

import pytest

from shmemdoctor.source import syntax
from shmemdoctor.source.formulas import HostCall, passed_by

pytestmark = pytest.mark.quick

# Each passes a tile of 64, and a count of 4 that is 7 for a tile of 32. With None, it cannot be computed anew.
HOSTS = {
    "in_the_call": ("tile = 64\nlaunch(tile, -(-200 // tile))", 7),
    "variables": ("tile = 64\nsame = tile\nfull = 200 // same\ncount = full + 1\nlaunch(same, count)", 7),
    "branches": ("tile = 64\nif tile: count = 200 // tile + 1\nif not tile: count = 9 // tile\nlaunch(tile, count)", 7),
    "reassigned": ("tile = 64\ncount = 200 // tile\ncount = max(count + 1, 2)\nlaunch(tile, count)", 7),
    "dictionary": ("c = dict(tile=64)\nc['count'] = 200 // c['tile'] + 1\nlaunch(c['tile'], c['count'])", 7),
    "returned_tuple": (
        "import math\ndef choose(n):\n    t = 64\n    return t, math.ceil(n / t)\n"
        "tile, count = choose(100 + 100)\nlaunch(tile, count)",
        7,
    ),
    "parameter": ("def host(n, tile=64):\n    launch(tile, n // tile + 1)\nhost(200)", 7),
    "own_function": ("def draw(tile):\n    return 4\ntile = 64\nlaunch(tile, draw(tile))", None),
    "changed_in_place": ("tile = 64\ncount = 200 // tile\ncount += 1\nlaunch(tile, count)", None),
}


@pytest.mark.parametrize("name", HOSTS)
def test_a_count_follows_the_tile(name, tmp_path):
    found = []

    def launch(tile, count):
        frame = sys._getframe(1)
        (call,) = [node for node in syntax.running_nodes(frame, "launch") if isinstance(node, ast.Call)]
        host = HostCall(frame, passed_by(call, ["tile", "count"]), {"tile": tile})
        formula = host.formula("count", count.__eq__)
        found.append((host.depends("count"), formula and formula.value(frame, {"tile": 32})))

    source, expected = HOSTS[name]
    path = tmp_path / "host.py"
    path.write_text(textwrap.dedent(source))
    runpy.run_path(str(path), {"launch": launch})
    assert found == [(True, expected)]

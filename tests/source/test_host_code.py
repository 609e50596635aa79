"""What the user's own Python does with a value or an error, as read from its source while it runs."""

import runpy
import sys
import textwrap

import pytest

from shmemdoctor.made_up.checks import check_here
from shmemdoctor.made_up.flow import Reading, use_of_read
from shmemdoctor.source.catching import is_caught, is_expected
from shmemdoctor.source.syntax import parse_file

HOOKS = """
class Hook:
  def log(self): kernel[1]()
class Table(dict):
  def get(self): kernel[1]()
HOOKS, TABLE = [Hook()], Table()
"""


@pytest.fixture
def answer(tmp_path):
    """Runs code in which `x.item()` puts a question about the line that calls it."""

    def run(code, question):
        answers = []

        class Value:
            def item(self):
                answers.append(question(sys._getframe(1)))
                return 1.0

        (path := tmp_path / "script.py").write_text(textwrap.dedent(code))
        runpy.run_path(str(path), {"x": Value(), "OutOfResources": KeyError}, "__main__")
        return answers[0]

    return run


@pytest.mark.parametrize(
    ("code", "use"),
    [
        ("print(x.item())", "shown"),
        ("loss = x.item() * 2\nprint(f'{loss:.3f}')", "shown"),
        ("losses = []\nlosses.append(x.item())\nprint(sum(losses) / len(losses))", "shown"),
        ("def keep(value): keep.value = value\nkeep(x.item())", "kept"),
        ("def keep(value): keep.value = value\nkeep(int(x.item()))", "decides"),
        ("def log(value): print(value)\nlog(int(x.item()))", "shown"),
        ("def print(value): print.value = value\nprint(x.item())", "decides"),
        ("with open(__file__ + '.log', 'w') as file: file.write(str(x.item()))", "filed"),
        ("seen = alias = []\nseen.append(x.item())", "decides"),
        ("if x.item() > 0: print(1)", "shown"),
        ("if x.item() < 0: kernel[1]()", "decides"),
        ("sizes = [1, 2]\nprint(sizes[int(x.item())])", "decides"),
        ("def read(): return x.item()\nwhile read() < 0: pass", "decides"),
        ("assert x.item() > 0", "decides"),
    ],
)
def test_the_use_of_a_number(answer, code, use):
    assert (
        answer(code, lambda frame: use_of_read(frame, Reading("item"), "traced" if use == "kept" else "plain")) == use
    )


def test_a_file_keeps_its_tree_however_many_others_are_read():
    tree = parse_file(__file__)
    for number in range(2000):
        parse_file(f"<{number}>")
    assert parse_file(__file__) is tree


@pytest.mark.parametrize(
    ("code", "is_handled"),
    [
        ("try: x.item()\nexcept OutOfResources: pass", True),
        ("import contextlib\nwith contextlib.suppress(OutOfResources):\n  x.item()", True),
        ("try: x.item()\nexcept Exception: pass", False),
        ("try: pass\nexcept OutOfResources: pass\nx.item()", False),
    ],
)
def test_only_a_handler_that_names_the_error_expects_it(answer, code, is_handled):
    assert answer(code, lambda _: is_expected("OutOfResources")) is is_handled


@pytest.mark.parametrize(
    ("code", "goes_on"),
    [
        ("try: x.item()\nexcept AssertionError: pass", True),
        ("try: x.item()\nexcept AssertionError: raise", False),
        ("try: x.item()\nexcept KeyError: pass", False),
    ],
)
def test_whether_a_failed_assertion_is_survived(answer, code, goes_on):
    assert answer(code, lambda _: is_caught()) is goes_on


@pytest.mark.parametrize(
    ("code", "passes_with"),
    [
        ("assert ask()", True),
        ("assert not ask() is None", False),
        ("if not ask(): raise AssertionError", True),
        ("if ask(): size = 2", "no check"),
        ("size = ask()", "no check"),
        ("import pytest\nif not ask(): pytest.fail('')", True),
        ("def fail(): kernel[1]()\nif not ask(): fail()", "no check"),
        (HOOKS + "def test():\n  if not ask():\n    for hook in HOOKS: hook.log()\ntest()", "no check"),
        (HOOKS + "def test():\n  if not ask(): TABLE.get()\ntest()", "no check"),
        ("try:\n  assert ask()\nexcept AssertionError: pass", "no check"),
    ],
)
def test_whether_a_line_only_checks_a_value(tmp_path, code, passes_with):
    found = []
    # Like one of torch's own functions, this has no frame that counts as the user's.
    ask = eval(compile("lambda: note(check()) or True", "<torch>", "eval"), {"note": found.append, "check": check_here})
    (path := tmp_path / "script.py").write_text(code)
    runpy.run_path(str(path), {"ask": ask})
    assert [check.passes_with if check else "no check" for check in found] == [passes_with]

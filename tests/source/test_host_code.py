"""What the user's own Python does with a value or an error, as read from its source while it runs."""

import importlib
import runpy
import sys
import textwrap
from pathlib import Path

import pytest

from shmemdoctor import virtual_gpu
from shmemdoctor.made_up.branches import check_here
from shmemdoctor.made_up.callers import use_of_read
from shmemdoctor.made_up.decisions import has_fallback
from shmemdoctor.made_up.libraries import Does, look_up
from shmemdoctor.made_up.uses import HostRead
from shmemdoctor.source import sites
from shmemdoctor.source.catching import is_caught, is_expected, is_forgiven
from shmemdoctor.source.syntax import parse_file

pytestmark = pytest.mark.quick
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
        ("sizes = [1, 2]\nprint(sizes[int(x.item())])", "shown"),
        ("steps = [print, exec]\nprint(steps[int(x.item())])", "decides"),
        ("def read(): return x.item()\nwhile read() < 0: pass", "decides"),
        ("assert x.item() > 0", "decides"),
        ("import contextlib\nwith contextlib.suppress(ZeroDivisionError):\n  print(1 / x.item())", "decides"),
        ("def grow(sizes): sizes += [2]\nsizes = [1]\nif x.item() < 0: grow(sizes)", "decides"),
        ("def count(n): n += 1\nif x.item() < 0: count(1)", "shown"),
        ("import torch\nmodel = torch.nn.ReLU()\nif x.item() < 0: list(map(model, []))", "decides"),
        ("import torch\nmodel = torch.nn.ReLU()\nif x.item() < 0: torch.autograd.gradcheck(model, ())", "decides"),
        ("if x.item() < 0: print(list(map(hex, [1])))", "shown"),
    ],
)
def test_the_use_of_a_number(answer, code, use):
    assert (
        answer(code, lambda frame: use_of_read(frame, HostRead("item"), "traced" if use == "kept" else "plain")) == use
    )


SIZE = "class Box: size = 1\nbox = Box()\n"


@pytest.mark.parametrize(
    "code",
    [
        "from torch import set_default_dtype as choose\nif x.item() < 0: choose(None)",
        SIZE + "class Counter:\n  def update(self, n): box.size = n\ntable = {0: Counter()}\ntable[0].update(x.item())",
        "shared = []\ndef zeros(): return shared\nsizes = zeros()\nsizes.append(x.item())",
        SIZE + "box.grad = Box()\nbox.grad.size += x.item()",
        SIZE + "import pathlib\nclass Path(pathlib.PosixPath):\n  def write_text(self, n): box.size = n\n"
        "path = Path()\npath.write_text(x.item())",
    ],
)
def test_no_function_is_trusted_for_its_name(answer, code):
    assert answer(code, lambda frame: use_of_read(frame, HostRead("item"), "plain")) == "decides"


@pytest.mark.parametrize(("folder", "use"), [("site-packages", "shown"), ("project", "decides")])
def test_a_file_of_the_project_is_not_taken_for_the_logger_of_its_name(answer, tmp_path, monkeypatch, folder, use):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "swanlab.py").write_text("def log(size): log.size = size")
    monkeypatch.syspath_prepend(tmp_path / folder)
    code = "import sys, swanlab\ndel sys.modules['swanlab']\nswanlab.log(x.item())"
    assert answer(code, lambda frame: use_of_read(frame, HostRead("item"), "plain")) == use


@pytest.mark.parametrize(
    ("code", "falls_back"),
    [
        ("try: x.item()\nexcept ValueError: kernel[1]()", True),
        ("ERRORS = (KeyError, ValueError)\ntry: x.item()\nexcept ERRORS: kernel[1]()", True),
        ("import contextlib\nwith contextlib.suppress(ValueError): x.item()\nif not x: kernel[1]()", True),
        ("try: x.item()\nexcept ValueError: print('no')", False),
        ("try: x.item()\nexcept ValueError: kernel[1](); raise", False),
        ("try: x.item()\nexcept KeyError: kernel[1]()", False),
    ],
)
def test_whether_an_error_leads_to_another_launch(answer, code, falls_back):
    assert answer(code, lambda _: has_fallback(ValueError)) is falls_back


def test_a_message_names_this_tool_by_any_of_its_modules():
    assert sites.names_own("skipped shmemdoctor.source.sites.frames")
    assert not sites.names_own("shmemdoctor.toml and shmemdoctor._cases.tiles")


def test_the_users_frame_lies_outside_the_libraries_that_are_named(tmp_path, monkeypatch):
    (tmp_path / "asking").mkdir()
    (tmp_path / "asking/__init__.py").write_text("def ask(question, *names): return question(*names).f_code.co_name")
    monkeypatch.syspath_prepend(tmp_path)
    ask = importlib.import_module("asking").ask
    assert ask(sites.user_frame) == "ask"
    assert ask(sites.user_frame, "asking", "not_loaded").startswith("test_")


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
        ("ERRORS = (AssertionError,)\ntry: x.item()\nexcept ERRORS: pass", True),
        ("for _ in [1]:\n  try: x.item()\n  except AssertionError:\n    if x: continue\n    raise", True),
    ],
)
def test_whether_a_failed_assertion_is_survived(answer, code, goes_on):
    assert answer(code, lambda _: is_caught()) is goes_on


@pytest.mark.parametrize(
    ("handling", "is_ready"),
    [
        ("pass", True),
        ("if x: continue\n    raise RuntimeError('out of shared memory')", False),
        ("if 'out of resource' in str(error): continue\n    raise", True),
        ("if isinstance(error, OutOfResources): print(error)\n    raise", False),
    ],
)
def test_a_handler_that_raises_forgives_only_an_overflow_that_it_tests_for(answer, handling, is_ready):
    code = f"for _ in [1]:\n  try: x.item()\n  except Exception as error:\n    {handling}"
    assert answer(code, lambda _: is_forgiven()) is is_ready


@pytest.mark.parametrize("entry", ["watch_compiled_calls", "follow_torch_compile"])
def test_no_stand_in_for_compiled_gpu_code_is_trusted(entry):
    """The table names their modules in a pattern, which a rename would leave behind."""
    (path,) = [one for one in Path(virtual_gpu.__file__).parent.glob("*.py") if f"def {entry}(" in one.read_text()]
    assert Does.NO_HARM not in look_up(f"shmemdoctor.virtual_gpu.{path.stem}", "watched")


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
        ("def near(a):\n  good = ask()\n  print(abs(a))\n  assert good\nnear(1)", None),
        ("import torch\ndef near(a):\n  good = ask()\n  print(a.abs().add(1).max())\nnear(torch.ones(1))", None),
        ("def near(a):\n  good = ask()\n  a.get(0).add(good)\nnear({0: set()})", "no check"),
        ("def near(a):\n  good = ask()\n  a += [good]\nnear([])", "no check"),
        ("def near():\n  if not ask(): raise ValueError\nnear()", "no check"),
        ("import pytest\ndef near():\n  if not ask(): pytest.skip()\nnear()", "no check"),
        ("import pytest\ndef near(m):\n  if not ask(): m.setenv('A', '1')\nnear(pytest.MonkeyPatch())", "no check"),
        ("import os\ndef near():\n  if not ask(): os.environ.setdefault('BIG', '1')\nnear()", "no check"),
        ("import os\ndef near():\n  if not ask(): os.remove('marker')\nnear()", "no check"),
        ("import pathlib\ndef near(p):\n  if not ask(): p.touch()\nnear(pathlib.Path('marker'))", "no check"),
        ("import torch\ndef near(m):\n  if not ask(): m.load_state_dict({})\nnear(torch.nn.ReLU())", "no check"),
        ("def assert_size(is_small): assert_size.size = is_small\nassert_size(not ask())", "no check"),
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

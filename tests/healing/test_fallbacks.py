"""Which of a program's own handlers get the error, and which are known to give up."""

import runpy

import pytest

from shmemdoctor.source.catching import tries_another_way

pytestmark = pytest.mark.quick
DEEP = "def inner(): launch()\ndef middle(): inner()\ndef fast(x): middle()\n"


class OutOfResources(Exception):
    pass


def answers(folder, code, *, fails=False):
    """Returns, for each launch that the code makes, whether the error is left to it."""
    found = []

    def note(answer):
        found.append(answer)
        if fails:
            raise OutOfResources

    launch = eval(
        compile("lambda: note(ask('OutOfResources'))", "<triton>", "eval"), {"note": note, "ask": tries_another_way}
    )
    (path := folder / "script.py").write_text(code)
    try:
        runpy.run_path(str(path), {"launch": launch, "OutOfResources": OutOfResources})
    except Exception as error:
        print(error)
    return found


@pytest.mark.parametrize(
    ("code", "is_left_alone"),
    [
        ("try: launch()\nexcept OutOfResources: small = True", True),
        ("try: launch()\nexcept OutOfResources: print('no'); raise", False),
        ("for size in (2, 1):\n  try: launch(); break\n  except Exception: continue", True),
        ("try: launch()\nexcept Exception: launch(1)", True),
        ("try: launch()\nexcept Exception as error:\n  if 'shared memory' not in str(error): raise\n  size = 1", True),
        ("for request in (1,):\n  try: print(launch())\n  except Exception as error: print(error)", False),
        ("try: launch()\nexcept OutOfResources as error: print(error)", False),
        ("def serve():\n  try: return launch()\n  except Exception as e: error = str(e)\nserve()", False),
        ("def both():\n  try: return launch()\n  except Exception: pass\n  return launch(1)\nboth()", True),
        ("try: launch()\nexcept ValueError: launch(1)", False),
        ("try: launch()\nexcept Exception: result = sum([])", True),
        ("try: launch()\nexcept Exception: has_kernel = False", True),
        ("ERRORS = (KeyError, OutOfResources)\ndef f():\n  try: launch()\n  except ERRORS: return 0\nf()", True),
        ("TooLarge = OutOfResources\ntry: launch()\nexcept TooLarge: small = 1", True),
        ("import contextlib\nwith contextlib.suppress(Exception): launch()", True),
        ("ok = 0\ntry: launch(); ok = 1\nexcept Exception: pass", True),
        (f"{DEEP}def f(x):\n  try: fast(x)\n  except Exception: torch.add(x, x, out=x)\nf(1)", True),
        ("try: launch()\nexcept OutOfResources: raise\nexcept Exception: small = True", False),
        ("try: launch()\nexcept Exception as e: future.set_exception(e)", False),
        ("try: launch()\nexcept Exception as e: sys.stderr.write(f'{type(e).__name__}')", False),
        ("ok = True\ntry: launch()\nexcept Exception: ok = False\nassert ok", False),
        (f"{DEEP}def f(x):\n  try: return fast(x)\n  except Exception: return abs(x)\nf(1)", True),
        (f"{DEEP}def f(x):\n  try: return fast(x)\n  except Exception: pass\n  return abs(x)\nf(1)", True),
        (f"{DEEP}def f(x):\n  try: return fast(x)\n  except Exception as e: return dict(x=x, error=e)\nf(1)", False),
        (f"{DEEP}def f(x):\n  try: return fast(x)\n  except Exception: abs(x)\nf(1)", False),
    ],
)
def test_only_a_handler_that_tries_again_keeps_the_error(tmp_path, code, is_left_alone):
    assert answers(tmp_path, code) == [is_left_alone]


TRY = "  try: launch(); break\n  except OutOfResources as error: last = error\n"


@pytest.mark.parametrize(
    ("code", "is_last_known"),
    [
        (f"for size in (2, 1):\n{TRY}raise last", True),
        (f"for size in range(2, 0, -1):\n{TRY}else:\n  print('none'); raise RuntimeError(last)", True),
        (f"SIZES = [dict(m=2), dict(m=1)]\nfor size in SIZES:\n{TRY}raise last", True),
        (f"for m, n in [(1, 2), (1, 1)]:\n{TRY}raise last", True),
        (f"for size in (1, 1):\n{TRY}raise last", False),
        (f"for size in iter((2, 1)):\n{TRY}raise last", False),
        (f"for size in (2, 1):\n{TRY}else:\n  result = sum([])", False),
        (
            f"def f():\n for size in (2, 1):\n{TRY} raise RuntimeError(last)\ntry: f()\nexcept RuntimeError: x = 1",
            False,
        ),
        (f"SIZES = [2, 1]\nfor size in SIZES:\n  SIZES.extend([])\n{TRY}raise last", False),
    ],
)
def test_the_last_try_is_healed_only_where_the_program_is_sure_to_give_up(tmp_path, code, is_last_known):
    assert answers(tmp_path, code, fails=True) == [True, not is_last_known]

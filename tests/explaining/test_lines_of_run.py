"""`explain` reads every line that `run` can print."""

import ast
import io
import string
import textwrap

import pytest
from support import ROOT

from shmemdoctor import explain
from shmemdoctor.healing import telling
from shmemdoctor.healing.telling import Message

pytestmark = pytest.mark.quick
ERROR = "OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 101376"
FIELDS = {"kernel": "matmul", "place": "matmul at my work/a.py:3", "trouble": telling.overflow(131072, 101376)}
FAILURES = (Message.HEALING, Message.NOT_HEALED)
HEALS = (Message.HEALED, Message.HEALED_AS_REMEMBERED)


def fields_of(message):
    return {field for _, field, _, _ in string.Formatter().parse(message.value) if field}


def line(message, **given):
    """Any other field quotes an error, which is the worst that it can hold."""
    fields = dict.fromkeys(fields_of(message), ERROR) | FIELDS | given
    return f"shmemdoctor: {message.text(**fields)}\n"


def read(log):
    return explain(io.BytesIO(log.encode())).findings


@pytest.mark.parametrize("tell", [telling.say, telling.warn])
@pytest.mark.parametrize("message", Message)
def test_each_message_is_recognised_as_it_is_printed(message, tell, capsys):
    telling.say_once.cache_clear()
    tell(message.text(**dict.fromkeys(fields_of(message), "x") | FIELDS))
    reading = telling.read(" 40%|####  | 4/10" + capsys.readouterr().err)
    assert reading.message is message
    assert reading.kernel == ("matmul" if fields_of(message) & {"kernel", "place"} else None)


@pytest.mark.parametrize("message", Message)
def test_only_a_failure_is_fatal_and_no_message_excuses_the_error_below_it(message):
    assert [found.fatal for found in read(line(message))] == ([True] if message in FAILURES else [])
    assert any(found.fatal for found in read(line(message) + ERROR))


@pytest.mark.parametrize("place", ["matmul at a.py:3", "matmul"])
@pytest.mark.parametrize("between", ["", "[rank1]: step\n", "waiting\n" * 200], ids=["nothing", "a_rank", "much"])
@pytest.mark.parametrize("heal", HEALS)
def test_a_healed_job_is_not_fatal(heal, between, place):
    (found,) = read("[rank0]: step\n" + line(Message.HEALING, place=place) + between + line(heal))
    assert (found.fatal, found.kernel, found.required) == (False, "matmul", 131072)


def test_a_heal_excuses_only_its_own_kernel_and_nothing_after_it():
    assert [found.fatal for found in read(line(Message.HEALING) + line(Message.HEALED, kernel="other"))] == [True]
    log = line(Message.HEALING) + line(Message.HEALED) + line(Message.HEALING)
    assert [found.fatal for found in read(log)] == [True, False]


def test_a_crash_that_was_healed_is_not_fatal():
    complaint = "a.py:9:0: error: Failures have been detected while processing an MLIR pass pipeline\n"
    started = line(Message.HEALING, trouble="does not compile (RuntimeError: PassManager::run failed)")
    assert [found.fatal for found in read(complaint + started + line(Message.HEALED))] == [False]


def test_wrapped_lines_read_the_same():
    def wrapped(*messages):
        return "\n".join(textwrap.fill(line(message, summary="now 9 B", reason="no"), 60) for message in messages)

    assert [found.fatal for found in read(wrapped(Message.HEALING, Message.HEALED))] == [False]
    (found,) = read(wrapped(Message.NOT_HEALED) + "\n" + ERROR)
    assert (found.fatal, found.advice.startswith("It could not be healed")) == (True, True)


def test_the_start_up_hook_prints_its_line_as_the_template_has_it():
    hook = ast.unparse(ast.parse((ROOT / "shmemdoctor/system/startup/sitecustomize.py").read_text()))
    assert Message.NOT_INSTALLED.text(problem="{problem}", python="{sys.executable}") in hook


@pytest.mark.parametrize(
    ("trouble", "kind"),
    [
        ("has the grid (1, 70000, 1), which is too long on axis 1", "grid"),
        (telling.overflow(80, 64, "registers for each of 1024 threads"), "launch_resources"),
        (telling.overflow(640, 512, "columns of tensor memory"), "tensor_memory"),
        (telling.overflow(2048, 1024, "threads in a block"), "threads"),
    ],
)
def test_the_heal_of_every_limit_is_read(trouble, kind):
    started = line(Message.HEALING, trouble=trouble)
    for log, fatal in ((started, True), (started + line(Message.HEALED, summary="changed"), False)):
        assert [(one.kind, one.fatal, one.kernel, one.origin) for one in read(log)] == [
            (kind, fatal, "matmul", "triton")
        ]

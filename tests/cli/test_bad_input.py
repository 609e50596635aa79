import pytest
from support import ROOT, cli

SCRIPT = ROOT / "cases/layer-norm-bwd/standalone.py"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["reproduce", "nope"], "no case named 'nope'"),
        (["scan", "--device", "rtx4099"], "rtx4099"),
        (["scan", "--device", "RTX 6000"], "RTX A6000"),
        (["check", "missing.py"], "no script missing.py"),
        (["check", ROOT], "is a folder"),
        (["check", "-m", "a b"], "not the name of a module"),
        (["check", "--quick", "--confirm", SCRIPT], "choose one"),
        (["check", "--jobs", "0", SCRIPT], "--jobs"),
        (["check", "--timeout", "nan", SCRIPT], "--timeout"),
        (["check", "--output", "/no/such/folder/report", SCRIPT], "no folder /no/such/folder"),
        (["devices", "--output", "/dev/full"], "No space left"),
        (["scan", "--format", "yaml"], "--format must be one of"),
        (["scan", "--cases", "/no/such/folder"], "cannot read cases"),
        (["scan", "--devise", "t4"], "--devise"),
        (["reproduce", "\x1b[2J[bold]x"], r"\x1b[2J[bold]x"),
    ],
)
def test_one_clear_line_and_exit_2(arguments, cause):
    result = cli(*arguments)
    assert result.code == 2
    (line,) = result.err.splitlines()
    assert line.startswith("error: ")
    assert cause in line

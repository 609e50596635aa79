import os
import subprocess
import sys

import pytest

ASK = """
eval "$(shmemdoctor --show-completion)"
COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
$(complete -p shmemdoctor | sed -E 's/.*-F ([^ ]+).*/\\1/') shmemdoctor
printf '%s\\n' "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("rep", {"reproduce", "report"}),
        ("check --write-", {"--write-baseline", "--write-fixes", "--write-patch"}),
        ("check --device t4,mi300", {"t4,mi300x", "t4,mi300a"}),
        ("report --format s", {"sarif"}),
        ("explain --format j", {"json"}),
        ("reproduce ring", {"ring-attention-bwd"}),
    ],
)
def test_bash_completes(line, expected):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    command = ["bash", "-c", ASK, "bash", "shmemdoctor", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PATH": path})
    assert set(done.stdout.split()) == expected

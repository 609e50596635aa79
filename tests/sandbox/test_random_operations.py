"""After any sequence of file operations, the program has seen what it would have, and the real tree is as it was."""

import os
import runpy
import subprocess
import sys

import pytest
from support import SCRIPTS, enclosed, give_to_plain_user, restricted, state_of

pytestmark = pytest.mark.quick
SEQUENCES = int(os.environ.get("SHMEMDOCTOR_TEST_SEQUENCES", 150))
OPERATIONS = SCRIPTS / "file_operations.py"


@pytest.mark.parametrize(("where", "number"), [("docker", 0), ("plain_user", 1), ("docker,no_landlock", 2)])
def test_the_program_sees_what_it_would_have_seen(tmp_path, where, number):
    seeds, plant = range(number * SEQUENCES, (number + 1) * SEQUENCES), runpy.run_path(str(OPERATIONS))["plant"]
    for copy in ("bare", "kept"):
        for seed in seeds:
            plant(f"{tmp_path}/{copy}/{seed}", seed)
    if where == "plain_user":
        give_to_plain_user(tmp_path)
    before, limits = state_of(tmp_path / "kept"), [str(seeds.start), str(seeds.stop)]

    bare = [*restricted(where), sys.executable, OPERATIONS, tmp_path / "bare", *limits]
    expected = subprocess.run(bare, capture_output=True, text=True, check=True).stdout.splitlines()
    result = enclosed(sys.executable, OPERATIONS, tmp_path / "kept", *limits, cwd=tmp_path, where=where)

    assert (result.code, result.gaps) == (0, []), result.err
    differences = {
        want.split()[0]: (want, got)
        for want, got in reversed(list(zip(expected, result.out.splitlines(), strict=True)))
        if want != got
    }
    assert list(differences.values()) == []
    assert state_of(tmp_path / "kept") == before
    assert len(result.discarded) > SEQUENCES  # so the operations did change things

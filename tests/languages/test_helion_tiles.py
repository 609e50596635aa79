"""Which of Helion's block sizes may be turned. These download Helion: `pytest -m download`."""

import json
import os
import subprocess
import sys

import pytest
from support import SCRIPTS, install_helion, marked_environment

from shmemdoctor.languages.helion.tiles import REGISTERED

pytestmark = [pytest.mark.download, pytest.mark.xdist_group("helion_tiles")]


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder = install_helion(tmp_path_factory.mktemp("helion"))
    path = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    environment = marked_environment(PYTHONPATH=path, TRITON_INTERPRET=1, TORCHINDUCTOR_CACHE_DIR=folder / "code")
    done = subprocess.run([sys.executable, SCRIPTS / "helion_tiled.py"], capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def surprises(kernels, key):
    """The script gives what it has found beside what its table expects."""
    return {name: one[key] for name, one in kernels.items() if one[key][0] != one[key][1]}


def test_the_table_says_what_the_interpreter_shows(kernels):
    assert surprises(kernels, "changing") == {}


def test_each_size_that_changes_the_result_is_doubted_and_few_others(kernels):
    assert surprises(kernels, "doubted") == {}


def test_no_doubt_comes_from_an_unreadable_trace(kernels):
    assert [name for name, one in kernels.items() if "could not be read" in str(one["reasons"])] == []


def test_only_a_size_that_the_host_uses_counts_as_registered(kernels):
    assert [name for name, one in kernels.items() if REGISTERED in one["reasons"]] == ["tiles_counted_by_the_host"]

import json

import pytest
from support import cli, write_script

FOLDER = "a b,c:<i>%0A`|&é"
BODY = """
matmul[tiles](*operands(64), BM=64, BN=64, BK=128, num_stages=5)  # </td><script>alert(1)</script> ``` ]]>
raise RuntimeError("\\x1b[2J\\x00\\n::error::forged <img src=x> [link](http://x) ```")
"""
KERNEL = "k<b>|`x`\n::error::forged"


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A real report, with markup of every kind in its paths, source, messages and kernel name."""
    root = tmp_path_factory.mktemp("reports")
    (root / FOLDER).mkdir()
    write_script(root / FOLDER, BODY)
    result = cli("check", "-d", "rtx4090,h100", "--format", "json", f"{FOLDER}/script.py", cwd=root)
    (path := root / "report.json").write_text(result.out.replace('"matmul"', json.dumps(KERNEL)))
    return path


@pytest.fixture
def rendered(saved):
    return lambda name: cli("report", saved, "--format", name, cwd=saved.parent).out

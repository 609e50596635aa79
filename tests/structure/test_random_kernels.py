import json
import subprocess
import sys
from pathlib import Path


def test_an_accepted_tile_gives_the_same_result_at_unseen_sizes():
    script = Path(__file__).with_name("random_kernels.py")
    done = subprocess.run([sys.executable, script, "0", "50"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["wrong"] == []
    counts = found["counts"]
    # Refusing everything would pass the first check.
    assert counts["pure kernel, accepted"] > 2 * counts.get("pure kernel, refused", 0)
    assert counts["impure kernel, refused"] >= 25
    assert counts["unseen launches"] > 150

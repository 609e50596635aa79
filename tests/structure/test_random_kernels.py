import json
import subprocess
import sys
from pathlib import Path


def test_an_accepted_tile_gives_the_same_result_at_unseen_sizes():
    script = Path(__file__).with_name("random_kernels.py")
    done = subprocess.run([sys.executable, script, "0", "66"], capture_output=True, text=True)  # each form once
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["wrong"] == []
    # Refusing everything would pass the first check. Only a flag that the new tile flips may be doubted.
    assert [missed for missed in found["missed"] if "even_flag" not in missed] == []
    assert found["counts"]["unseen launches"] > 150

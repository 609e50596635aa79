import subprocess
import sys

from support import ROOT, write_script


def test_the_stock_baseline_compiles_each_launch(tmp_path):
    """It is built from the probe's insides, so a change there can break it."""
    script = write_script(tmp_path, "x = torch.ones(8, device='cuda'); copied(x); copied(x, 16)")
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks/baselines.py", "stock", script], capture_output=True, text=True
    )
    assert done.stdout.split() == ["2"], done.stderr

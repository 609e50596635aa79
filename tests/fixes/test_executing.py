"""`--execute` makes the very launches that `run --fixes` makes of the same edits."""

import json
import subprocess
import sys

from support import cli, marked_environment, write_script

SCRIPT = """
    import json
    if "STAND_IN_FIXES" in os.environ:
        import stand_in_executing
    if "STAND_IN" in os.environ:
        from stand_in_gpu import launches
    device = "cpu" if "STAND_IN" in os.environ else "cuda"

    tuned = triton.autotune([tile(16, 16, 256, 9), tile(16, 16, 256, 10, pre_hook=lambda _: None)], key=[])(matmul)
    for size in (1024, 2048):
        fixed_grid = (size // 32, size // 32)
        matmul[fixed_grid](*operands(size, device=device), BM=32, BN=32, BK=1024, num_stages=1)
        tuned[tiles](*operands(size, device=device))
    zeroing = triton.autotune(tuned.configs, key=["M"], reset_to_zero=["c"])(matmul)
    a, b, c, *sizes = operands(1024, device=device)
    zeroing[tiles](a, b, c.fill_(1), *sizes)
    if device == "cpu":
        print(json.dumps([launches, tuned.best_config.num_stages, "kept" if c.any() else "zeroed"]))
"""


def test_an_edit_reaches_the_gpu_by_the_route_of_run(tmp_path):
    script, fixes = write_script(tmp_path, SCRIPT), tmp_path / "f.toml"
    written = cli("check", "-d", "rtx4090", "--prefer", "smallest", "--retile", "--write-fixes", fixes, script)
    assert "wrote 2 fixes" in written.err
    stand_in = {"STAND_IN": "rtx4090", "TRITON_CACHE_DIR": tmp_path / "triton"}
    applied = cli("run", "--fixes", fixes, script, **stand_in)
    environment = marked_environment(**stand_in, STAND_IN_FIXES=fixes)
    executed = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert (executed.returncode, executed.stderr) == (0, "")
    assert json.loads(executed.stdout) == applied.json
    assert [launch["grid"] for launch in applied.json[0][:4:2]] == [[64, 64], [128, 128]]
    assert applied.json[2] == "zeroed"

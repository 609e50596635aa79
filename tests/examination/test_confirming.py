"""A real autotuner compiles an oversized config to the end before it skips it, and so does `--confirm`."""

from support import Batch

# No small kernel crashes every Triton late in compilation, so the script makes the last stage do it.
SCRIPT = """
    from triton.backends.nvidia.compiler import CUDABackend
    assemble = CUDABackend.make_cubin
    CUDABackend.make_cubin = lambda self, code, meta, *rest: os.abort() if meta["shared"] > 101376 else assemble(self, code, meta, *rest)
    triton.autotune([tile(16, 16, 16, 1), tile(64, 64, 128, 5)], key=[])(matmul)[tiles](*operands())
"""


def test_confirm_finds_an_oversized_config_that_crashes_the_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("SHMEMDOCTOR_CACHE_DIR", str(tmp_path / "cache"))
    runs = [Batch(tmp_path, {"late": SCRIPT}, thoroughness=depth)["late"] for depth in ("default", "confirm")]
    assert [run.verdict for run in runs] == ["fits", "broken"]
    assert runs[1].launches[0].closest.setting["BM"] == 16

import os
import textwrap

import pytest
from support import Batch

from shmemdoctor.model import Footprint
from shmemdoctor.store.cache import FootprintCache
from shmemdoctor.system.cuobjdump import tools

SCRIPT = """
    import settings
    @triton.jit
    def turn(x):
        at = tl.arange(0, settings.SIDE)
        tile = tl.load(x + at[:, None] * 256 + at[None, :])
        tl.store(x + at[:, None] * 256 + at[None, :], settings.finish(tile))
    turn[(1,)](torch.ones(256, 256, device="cuda"))
"""
SETTINGS = """
    import triton, triton.language as tl
    SIDE = tl.constexpr({side})
    @triton.jit
    def finish(tile):
        return {result}
"""


def test_the_key_holds_all_that_a_footprint_depends_on(tmp_path, monkeypatch):
    monkeypatch.setenv("SHMEMDOCTOR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def measure(side=32, result="tl.dot(tile, tile)", device="rtx4090"):
        (tmp_path / "settings.py").write_text(textwrap.dedent(SETTINGS).format(side=side, result=result))
        run = Batch(tmp_path, {"cached": SCRIPT}, device)["cached"]
        return run.launches[0].required, run.compilations

    need, compilations = measure()
    assert need > 0
    assert compilations > 0
    assert measure(device="l4") == (need, 0)
    assert measure(side=64)[0] > need
    assert measure(result="tile")[0] == 0
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    assert measure()[1] > 0


KILLABLE = """#!/bin/sh
case "$*" in {pattern}) [ -e "$0.doomed" ] && kill -KILL {victim};; esac
exec {ptxas} "$@"
"""


@pytest.mark.parametrize(
    ("pattern", "victim"), [("*--gpu-name*", "$$"), ("--version", "$$"), ("*--gpu-name*", "$PPID")]
)
def test_a_killed_ptxas_or_compiler_is_neither_a_verdict_nor_cached(tmp_path, monkeypatch, pattern, victim):
    (ptxas := tmp_path / "ptxas").write_text(KILLABLE.format(pattern=pattern, victim=victim, ptxas=tools("ptxas")[0]))
    ptxas.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas))
    monkeypatch.setenv("SHMEMDOCTOR_CACHE_DIR", str(tmp_path / "cache"))
    script = {"copy": "copied(torch.ones(64, device='cuda'))"}
    (doomed := tmp_path / "ptxas.doomed").touch()
    run = Batch(tmp_path, script)["copy"]
    assert (run.verdict, run.gaps, run.launches[0].problem.kind) == ("incomplete", (), "fault")
    assert "killed" in run.launches[0].problem.message
    doomed.unlink()
    assert Batch(tmp_path, script)["copy"].verdict == "fits"


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data.replace(b"4096", b"1024"), lambda _: b""])
def test_a_damaged_entry_is_a_miss(tmp_path, damage):
    store = FootprintCache(str(tmp_path / "cache"), str(tmp_path))
    store.put("abcdef", Footprint(4096))
    assert store.get("abcdef") == Footprint(4096)
    (entry,) = tmp_path.rglob("abcdef")
    entry.write_bytes(damage(entry.read_bytes()))
    assert store.get("abcdef") is None


def test_another_ptxas_at_the_same_path_has_another_key(tmp_path, monkeypatch):
    from shmemdoctor.languages.triton import compiler_shims

    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas := tmp_path / "ptxas"))
    keys = []
    for release in ("12.4", "12.9.1", "12.4"):
        ptxas.write_text(release)
        keys.append(compiler_shims.compiler_environment())
    assert keys[0] == keys[2] != keys[1]


def test_a_cache_that_cannot_be_written_still_serves_one_command(tmp_path):
    store = FootprintCache("/proc/no-such-cache", str(tmp_path))
    store.put("abcdef", Footprint(4096))
    assert store.get("abcdef") == Footprint(4096)


def test_a_reinstalled_triton_is_the_same_build_and_an_edited_one_is_not(tmp_path, monkeypatch):
    from shmemdoctor.languages.triton import compiler_shims

    monkeypatch.setattr("triton.__file__", str(source := tmp_path / "__init__.py"))
    source.write_text("a = 1")
    (binary := tmp_path / "libtriton.so").write_bytes(bytes(1 << 20))
    first = compiler_shims.build_identity()
    os.utime(binary, (0, 0))
    assert compiler_shims.build_identity() == first
    source.write_text("a = 2")
    second = compiler_shims.build_identity()
    binary.write_bytes(b"1" + bytes((1 << 20) - 1))
    assert len({first, second, compiler_shims.build_identity()}) == 3

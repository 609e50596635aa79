"""Assemble PTX with the ptxas that Triton itself would use."""

import re
import subprocess
import tempfile
from pathlib import Path

from triton.backends.nvidia import compiler


def assemble(ptx, arch, level=3):
    """The cubin for sm_`arch`, whatever the target that the PTX was written for."""
    target = f"sm_{arch}{'a' * (arch >= 90)}"
    if hasattr(compiler, "get_ptxas"):
        tool = compiler.get_ptxas(*[arch][: compiler.get_ptxas.__code__.co_argcount])
    else:
        tool = compiler._path_to_binary("ptxas")
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(re.sub(r"\.target \w+", f".target {target}", ptx))
        command = [getattr(tool, "path", None) or tool[0], f"--gpu-name={target}", f"-O{level}", source, "-o", cubin]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return cubin.read_bytes()

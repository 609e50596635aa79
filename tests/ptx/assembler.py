"""Assemble PTX with the ptxas that Triton itself would use."""

import inspect
import re
import subprocess
import tempfile
from pathlib import Path

from triton.backends.nvidia import compiler


def ptxas(arch):
    """The program's path, which each release of Triton gives in its own way."""
    if not hasattr(compiler, "get_ptxas"):
        return compiler._path_to_binary("ptxas")[0]
    tool = compiler.get_ptxas(arch) if inspect.signature(compiler.get_ptxas).parameters else compiler.get_ptxas()
    return tool[0] if isinstance(tool, tuple) else tool.path


def assemble(ptx, arch, level=3):
    """The cubin for sm_`arch`, whatever the target that the PTX was written for."""
    target = f"sm_{arch}{'a' * (arch >= 90)}"
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(re.sub(r"\.target \w+", f".target {target}", ptx))
        command = [ptxas(arch), f"--gpu-name={target}", f"-O{level}", source, "-o", cubin]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return cubin.read_bytes()
